"""The layouts of quantised safetensors checkpoints.

| Encoding | Codes | Scales | Zero points |
|---|---|---|---|
| gptq | [inputs in words, outputs] | [groups, outputs] | [groups, outputs in words] |
| awq | [inputs, outputs in words] | [groups, outputs] | [groups, outputs in words] |
| integers | [outputs, inputs in words], or int8 | [bands, groups] | [bands in words, groups], or int8 |
| fp8 | [outputs, inputs] | [bands, groups] | |
| fp4 | [outputs, inputs in bytes] | a byte for each group, and for NVFP4 a `global` float | |

The settings are `bits`, the inputs in a `group` and the outputs in a `band` that share a scale, `less_one`
for zero points that are stored so, and `divides` for a global scale that is a divisor.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from infc.errors import InfcError
from infc.formats.packing import QuantizedFields
from infc.weights.encodings.base import EncodedMatrix, Encoding

_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
"""Where in its word each of eight neighbours lies."""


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
    """Some neighbouring numbers of each row of 32-bit words."""
    first, end = items.min() // 32, items.max() // 32 + 1
    words = words[:, first * bits : end * bits].view("u4")
    if less_one and bits != 3:
        # The writer subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
        words = words + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    numbers = unpack_bits(words, bits).take(items - 32 * first, axis=1)
    return (numbers + 1) & 7 if less_one and bits == 3 else numbers


def has_zero_points(words: np.ndarray, settings: Mapping[str, int], outputs: int, value: int) -> bool:
    """Whether all of GPTQ's or AWQ's are this one."""
    first = _pick(words[:1], settings["bits"], np.arange(outputs), settings.get("less_one", 0))
    return bool((first == value).all() and (words == words[0]).all())


def _by_block(matrix: EncodedMatrix, by_group: np.ndarray) -> np.ndarray:
    return by_group.take(np.arange(0, matrix.columns, matrix.format.block) // matrix.settings["group"], 1)


def _by_input(
    matrix: EncodedMatrix, codes: np.ndarray, first: int, end: int, items: np.ndarray
) -> QuantizedFields:
    zeros = _pick(matrix.parts["zeros"], matrix.settings["bits"], items, matrix.settings.get("less_one", 0))
    scales = matrix.parts["scales"][:, first:end].astype(np.float32)
    return QuantizedFields(codes, _by_block(matrix, scales.T), zeros=_by_block(matrix, zeros.T))


def _gptq(matrix: EncodedMatrix, first: int, end: int) -> QuantizedFields:
    codes = unpack_bits(matrix.data[:, first:end].T, matrix.settings["bits"])[:, : matrix.columns]
    return _by_input(matrix, codes, first, end, np.arange(first, end))


def _awq(matrix: EncodedMatrix, first: int, end: int) -> QuantizedFields:
    rows = np.arange(first, end)
    items = rows // 8 * 8 + _AWQ_NIBBLES[rows % 8]
    return _by_input(matrix, _pick(matrix.data, 4, items).T, first, end, items)


def _banded(matrix: EncodedMatrix, part: str, first: int, end: int) -> np.ndarray:
    grid = matrix.parts[part].reshape(-1, -(-matrix.columns // matrix.settings["group"]))
    bands = np.arange(first, end) // matrix.settings["band"]
    in_words = grid.dtype == np.int32
    return _by_block(matrix, _pick(grid.T, matrix.settings["bits"], bands).T if in_words else grid[bands])


def _unsigned(numbers: np.ndarray, bits: int) -> np.ndarray:
    """Numbers from words have had half their range added already."""
    if numbers.dtype == np.int8:
        numbers = numbers.view("u1") + np.uint8(1 << bits - 1)
        if int(numbers.max()) >> bits:
            raise InfcError(f"The checkpoint has integers of over {bits} bits. Mend num_bits in config.json.")
    return numbers


def _integers(matrix: EncodedMatrix, first: int, end: int) -> QuantizedFields:
    bits, rows = matrix.settings["bits"], matrix.data[first:end]
    codes = _unsigned(rows if rows.dtype == np.int8 else unpack_bits(rows, bits)[:, : matrix.columns], bits)
    scales = _banded(matrix, "scales", first, end).astype(np.float32)
    if "zeros" not in matrix.parts:
        return QuantizedFields(codes, scales)
    return QuantizedFields(codes, scales, zeros=_unsigned(_banded(matrix, "zeros", first, end), bits))


def _fp8(matrix: EncodedMatrix, first: int, end: int) -> QuantizedFields:
    scales = _banded(matrix, "scales", first, end)
    if scales.dtype == np.uint8:
        scales = np.where(scales == 255, np.nan, np.exp2(scales - 127.0))
    return QuantizedFields(matrix.data[first:end].view("u1"), scales.astype(np.float32))


def _fp4(matrix: EncodedMatrix, first: int, end: int) -> QuantizedFields:
    codes, groups = (
        unpack_bits(matrix.data[first:end].reshape(end - first, -1), 4),
        matrix.parts["scales"][first:end].view("u1"),
    )
    whole = matrix.parts.get("global")
    # Packing looks for NaN in the scales alone, so one among the group scales is passed on to them.
    one = np.float32(np.nan if (groups == 255 if whole is None else groups & 127 == 127).any() else 1)
    if whole is None:
        return QuantizedFields(codes, np.full((len(codes), 1), one), group_scales=groups)
    if (groups > 127).any():
        # Kernels read no sign in a group scale, so it moves to the codes.
        codes, groups = codes ^ (groups >> 4 & 8).repeat(16, axis=1)[:, : matrix.columns], groups & 127
    # The codebook is twice fp4. A divisor of 0 is refused with the other scales that are not finite.
    with np.errstate(divide="ignore"):
        half = one / 2 / whole if matrix.settings.get("divides") else one / 2 * whole
    blocks = -(-matrix.columns // matrix.format.block)
    return QuantizedFields(codes, np.full((len(codes), blocks), half.item(), np.float32), group_scales=groups)


def _gptq_embedding(
    data: np.ndarray, parts: Mapping[str, np.ndarray], settings: Mapping[str, int], first: int, end: int
) -> np.ndarray:
    """Tokens are its inputs, so its groups run down the columns, where no format has them."""
    tokens, bits = np.arange(first, end), settings["bits"]
    groups = parts["groups"][tokens] if "groups" in parts else tokens // settings["group"]
    zeros = _pick(parts["zeros"][groups], bits, np.arange(data.shape[1]), settings.get("less_one", 0))
    return (_pick(data.T, bits, tokens).T.astype(np.float32) - zeros) * parts["scales"][groups].astype("f4")


ENCODINGS: dict[str, Encoding] = {"gptq": _gptq, "awq": _awq, "integers": _integers, "fp8": _fp8, "fp4": _fp4}
FLOAT_ENCODINGS: dict[str, Callable[..., np.ndarray]] = {"gptq_embedding": _gptq_embedding}
"""These give floats, and their recipes have no format."""
