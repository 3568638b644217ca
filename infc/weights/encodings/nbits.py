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
from infc.weights.encodings.base import EncodedMatrix, Encoding


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    items = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(items, -1).reshape(*packed.shape[:-1], -1)


def _rows(matrix: EncodedMatrix, packed: np.ndarray, stride: int, first: int, end: int) -> np.ndarray:
    bits, by_column = matrix.format.bits, matrix.settings["by_column"]
    each = 8 // bits
    if stride % each:
        items = _unpacked(packed, bits)
        items = items[: len(items) // stride * stride].reshape(-1, stride)
        items = (items.T if by_column else items)[first:end]
    elif by_column:
        part = packed.reshape(-1, stride // each)[:, first // each : -(-end // each)]
        items = _unpacked(part, bits).T[first % each :][: end - first]
    else:
        items = _unpacked(packed.reshape(-1, stride // each)[first:end], bits)
    return items ^ (matrix.settings["signed"] << bits - 1)


def _fields(matrix: EncodedMatrix, first: int, end: int) -> QuantizedFields:
    settings, format = matrix.settings, matrix.format
    stored_blocks = -(-matrix.columns // settings["block"])
    block_of = np.arange(0, matrix.columns, format.block) // settings["block"]
    scales = matrix.parts["scales"]
    scales = (
        scales.reshape(stored_blocks, -1).T if settings["by_column"] else scales.reshape(-1, stored_blocks)
    )
    scales = scales[first:end].take(block_of, 1).astype(np.float32)
    zeros = np.zeros(scales.shape, np.uint8)
    if "zeros" in matrix.parts:
        zeros = _rows(matrix, matrix.parts["zeros"], settings["zero_stride"], first, end).take(block_of, 1)
    codes = _rows(matrix, matrix.data, settings["stride"], first, end)[:, : matrix.columns]
    return QuantizedFields(np.ascontiguousarray(codes), scales, zeros=zeros)


ENCODINGS: dict[str, Encoding] = {"nbits": _fields}
