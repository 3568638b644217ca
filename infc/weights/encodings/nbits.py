"""The blocks of ONNX's MatMulNBits, GatherBlockQuantized and DequantizeLinear.

Codes and zero points are runs of bytes, each holding its items from the lowest bits up. The settings are:

    block         the columns that share a scale, a multiple of the format's
    stride        the items in a stored row of codes, padding included
    zero_stride   the same for the zero points
    signed        whether the items are in two's complement
    by_column     whether all three tensors are stored as [inputs, outputs]
"""

import numpy as np

from infc.formats.packing import QuantizedFields
from infc.weights.encodings.base import Decoder, EncodedMatrix, unpack_bits


def _items(matrix: EncodedMatrix, packed: np.ndarray, stride: int, rows: np.ndarray) -> np.ndarray:
    bits, by_column = matrix.format.bits, matrix.settings["by_column"]
    each = 8 // bits
    if stride % each:
        items = unpack_bits(packed, bits)
        items = items[: len(items) // stride * stride].reshape(-1, stride)
        items = (items.T if by_column else items)[rows]
    elif by_column:
        items = packed.reshape(-1, stride // each).T[rows // each]
        items = items >> (rows % each * bits).astype("u1")[:, None] & (1 << bits) - 1
    else:
        items = unpack_bits(packed.reshape(-1, stride // each)[rows], bits)
    return items ^ (matrix.settings["signed"] << bits - 1)


def _decode(matrix: EncodedMatrix, rows: np.ndarray) -> QuantizedFields:
    settings, format = matrix.settings, matrix.format
    stored_blocks = -(-matrix.columns // settings["block"])
    block_of = np.arange(0, matrix.columns, format.block) // settings["block"]
    scales = matrix.parts["scales"]
    scales = (
        scales.reshape(stored_blocks, -1).T if settings["by_column"] else scales.reshape(-1, stored_blocks)
    )
    scales = scales[rows].take(block_of, 1).astype(np.float32)
    zeros = np.zeros(scales.shape, np.uint8)
    if "zeros" in matrix.parts:
        zeros = _items(matrix, matrix.parts["zeros"], settings["zero_stride"], rows).take(block_of, 1)
    codes = _items(matrix, matrix.data, settings["stride"], rows)[:, : matrix.columns]
    return QuantizedFields(np.ascontiguousarray(codes), scales, zeros=zeros)


ENCODINGS: dict[str, Decoder] = {"nbits": _decode}
