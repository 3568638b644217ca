"""Takes other programs' quantised tensors apart, into the fields of a format that holds them exactly.

| Encoding | Codes | Scales | Zero points |
|---|---|---|---|
| gptq | [inputs in words, outputs] | [groups, outputs] | [groups, outputs in words] |
| awq | [inputs, outputs in words] | [groups, outputs] | [groups, outputs in words] |
| integers | [outputs, inputs in words], or int8 | [bands, groups] | [bands in words, groups], or int8 |
| fp8 | [outputs, inputs] | [bands, groups] | |
| fp4 | [outputs, inputs in bytes] | a byte for each group, and for NVFP4 a `global` float | |

The settings of these are `bits`, the inputs in a `group` and the outputs in a `band` that share a scale, `less_one`
for zero points that are stored so, and `divides` for a global scale that is a divisor.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from infc.errors import InfcError
from infc.formats.packing import QuantizedFields
from infc.formats.weights import QuantizedFormat
from infc.weights.gguf_blocks import BLOCK_TYPES, BlockType

_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
"""Where in its word each of eight neighbours lies."""


@dataclass(frozen=True)
class EncodedMatrix:
    """A matrix of [outputs, inputs], as its files hold it. The arrays are mapped, so read only what is asked."""

    format: QuantizedFormat
    columns: int
    data: np.ndarray
    parts: Mapping[str, np.ndarray]
    settings: Mapping[str, int]


def unpack_bits(words: np.ndarray, bits: int) -> np.ndarray:
    """Reads the last axis as one little-endian stream of numbers of 2, 3, 4 or 8 bits, which may straddle words."""
    data, run = np.ascontiguousarray(words).view("u1"), bits // math.gcd(bits, 8)
    count = 8 * data.shape[-1] // bits
    if run > 1:
        data = np.pad(data, (*[(0, 0)] * (data.ndim - 1), (0, -data.shape[-1] % run)))
        data = np.bitwise_or.reduce([data[..., byte::run].astype("u4") << 8 * byte for byte in range(run)])
    numbers = np.empty((*data.shape, 8 * run // bits), np.uint8)
    for index in range(numbers.shape[-1]):
        numbers[..., index] = data >> index * bits & (1 << bits) - 1
    return numbers.reshape(*data.shape[:-1], -1)[..., :count]


def _pick(words: np.ndarray, bits: int, items: np.ndarray, less_one: int = 0) -> np.ndarray:
    """Unpack the numbers at `items` from each row of 32-bit words."""
    first, end = items.min() // 32, items.max() // 32 + 1
    words = words[:, first * bits : end * bits].view("u4")
    if less_one and bits != 3:
        # The writer subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
        words = words + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    numbers = unpack_bits(words, bits).take(items - 32 * first, axis=1)
    return (numbers + 1) & 7 if less_one and bits == 3 else numbers


def has_zero_points(words: np.ndarray, settings: Mapping[str, int], outputs: int, value: int) -> bool:
    """Whether all the zero points of a GPTQ or AWQ matrix have this value."""
    first = _pick(words[:1], settings["bits"], np.arange(outputs), settings.get("less_one", 0))
    return bool((first == value).all() and (words == words[0]).all())


def _by_block(matrix: EncodedMatrix, by_group: np.ndarray) -> np.ndarray:
    return by_group.take(np.arange(0, matrix.columns, matrix.format.block) // matrix.settings["group"], 1)


def _by_input(
    matrix: EncodedMatrix, codes: np.ndarray, rows: np.ndarray, items: np.ndarray
) -> QuantizedFields:
    zeros = _pick(matrix.parts["zeros"], matrix.settings["bits"], items, matrix.settings.get("less_one", 0))
    scales = matrix.parts["scales"][:, rows].astype(np.float32)
    return QuantizedFields(codes, _by_block(matrix, scales.T), zeros=_by_block(matrix, zeros.T))


def _gptq(matrix: EncodedMatrix, rows: np.ndarray) -> QuantizedFields:
    codes = unpack_bits(matrix.data[:, rows].T, matrix.settings["bits"])[:, : matrix.columns]
    return _by_input(matrix, codes, rows, rows)


def _awq(matrix: EncodedMatrix, rows: np.ndarray) -> QuantizedFields:
    items = rows // 8 * 8 + _AWQ_NIBBLES[rows % 8]
    return _by_input(matrix, _pick(matrix.data, 4, items).T, rows, items)


def _banded(matrix: EncodedMatrix, part: str, rows: np.ndarray) -> np.ndarray:
    grid = matrix.parts[part].reshape(-1, -(-matrix.columns // matrix.settings["group"]))
    bands = rows // matrix.settings["band"]
    in_words = grid.dtype == np.int32
    return _by_block(matrix, _pick(grid.T, matrix.settings["bits"], bands).T if in_words else grid[bands])


def _unsigned(numbers: np.ndarray, bits: int) -> np.ndarray:
    """Add half their range to int8 numbers. Those that were packed in words have had it added already."""
    if numbers.dtype == np.int8:
        numbers = numbers.view("u1") + np.uint8(1 << bits - 1)
        if int(numbers.max()) >> bits:
            raise InfcError(f"The checkpoint has integers of over {bits} bits. Mend num_bits in config.json.")
    return numbers


def _integers(matrix: EncodedMatrix, rows: np.ndarray) -> QuantizedFields:
    bits, data = matrix.settings["bits"], matrix.data[rows]
    codes = _unsigned(data if data.dtype == np.int8 else unpack_bits(data, bits)[:, : matrix.columns], bits)
    scales = _banded(matrix, "scales", rows).astype(np.float32)
    if "zeros" not in matrix.parts:
        return QuantizedFields(codes, scales)
    return QuantizedFields(codes, scales, zeros=_unsigned(_banded(matrix, "zeros", rows), bits))


def _fp8(matrix: EncodedMatrix, rows: np.ndarray) -> QuantizedFields:
    scales = _banded(matrix, "scales", rows)
    if scales.dtype == np.uint8:
        scales = np.where(scales == 255, np.nan, np.exp2(scales - 127.0))
    return QuantizedFields(matrix.data[rows].view("u1"), scales.astype(np.float32))


def _fp4(matrix: EncodedMatrix, rows: np.ndarray) -> QuantizedFields:
    codes = unpack_bits(matrix.data[rows].reshape(len(rows), -1), 4)
    groups, global_scale = matrix.parts["scales"][rows].view("u1"), matrix.parts.get("global")
    # Packing looks for NaN in the scales alone, so one among the group scales is passed on to them.
    one = np.float32(np.nan if (groups == 255 if global_scale is None else groups & 127 == 127).any() else 1)
    if global_scale is None:
        return QuantizedFields(codes, np.full((len(codes), 1), one), group_scales=groups)
    if (groups > 127).any():
        # Kernels read no sign in a group scale, so it moves to the codes.
        codes, groups = codes ^ (groups >> 4 & 8).repeat(16, axis=1)[:, : matrix.columns], groups & 127
    # The codebook is twice fp4. A divisor of 0 is refused with the other scales that are not finite.
    with np.errstate(divide="ignore"):
        half = one / 2 / global_scale if matrix.settings.get("divides") else one / 2 * global_scale
    blocks = -(-matrix.columns // matrix.format.block)
    return QuantizedFields(codes, np.full((len(codes), blocks), half.item(), np.float32), group_scales=groups)


def decode_gptq_embedding(
    data: np.ndarray, parts: Mapping[str, np.ndarray], settings: Mapping[str, int], tokens: np.ndarray
) -> np.ndarray:
    """Decodes an embedding. Tokens are its inputs, so its groups run down the columns, where no format has them."""
    bits = settings["bits"]
    groups = parts["groups"][tokens] if "groups" in parts else tokens // settings["group"]
    zeros = _pick(parts["zeros"][groups], bits, np.arange(data.shape[1]), settings.get("less_one", 0))
    return (_pick(data.T, bits, tokens).T.astype(np.float32) - zeros) * parts["scales"][groups].astype("f4")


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


def _nbits(matrix: EncodedMatrix, rows: np.ndarray) -> QuantizedFields:
    """Decode the blocks of ONNX's MatMulNBits, GatherBlockQuantized and DequantizeLinear.

    Codes and zero points are runs of bytes, each holding its items from the lowest bits up. The settings are:

        block         the columns that share a scale, a multiple of the format's
        stride        the items in a stored row of codes, padding included
        zero_stride   the same for the zero points
        signed        whether the items are in two's complement
        by_column     whether all three tensors are stored as [inputs, outputs]
    """
    settings, format = matrix.settings, matrix.format
    blocks = -(-matrix.columns // settings["block"])
    block_of = np.arange(0, matrix.columns, format.block) // settings["block"]
    stored = matrix.parts["scales"]
    scales = stored.reshape(blocks, -1).T if settings["by_column"] else stored.reshape(-1, blocks)
    scales = scales[rows].take(block_of, 1).astype(np.float32)
    zeros = np.zeros(scales.shape, np.uint8)
    if "zeros" in matrix.parts:
        zeros = _items(matrix, matrix.parts["zeros"], settings["zero_stride"], rows).take(block_of, 1)
    codes = _items(matrix, matrix.data, settings["stride"], rows)[:, : matrix.columns]
    return QuantizedFields(np.ascontiguousarray(codes), scales, zeros=zeros)


def _gguf(kind: BlockType, matrix: EncodedMatrix, rows: np.ndarray) -> QuantizedFields:
    found = vars(kind.read(matrix.data[rows].reshape(-1, kind.bytes)))
    fields = {name: array.reshape(len(rows), -1) for name, array in found.items() if array.size}
    if matrix.format.group_scale_type == "e4m3":
        # The codebook holds twice the numbers of fp4.
        scale = float(matrix.parts.get("global", [1])[0]) / 2
        fields["scales"] = np.full((len(rows), -(-matrix.columns // matrix.format.block)), scale, np.float32)
    return QuantizedFields(**fields)


ENCODINGS: dict[str, Callable[[EncodedMatrix, np.ndarray], QuantizedFields]] = {
    f"gguf.{name}": partial(_gguf, kind) for name, kind in BLOCK_TYPES.items()
} | {"gptq": _gptq, "awq": _awq, "integers": _integers, "fp8": _fp8, "fp4": _fp4, "nbits": _nbits}
"""Each gives the fields of the rows with these indices. With `g_idx`, the codes stay in the file's order."""
