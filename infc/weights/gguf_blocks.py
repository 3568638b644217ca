"""GGUF's block types. A tensor's data is bytes, with one row of blocks for each row of the matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from infc.formats.packing import QuantizedFields
from infc.formats.weights import FORMATS, QuantizedFormat


@dataclass(frozen=True)
class BlockType:
    bytes: int
    format: str
    read: Callable[[np.ndarray], QuantizedFields]
    """From [blocks, bytes] to fields with a row for each block."""
    is_widened: bool = False


def _f16_at(blocks: np.ndarray, at: int) -> np.ndarray:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("f2")


def _split(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpack codes that lie in runs of bytes. Each run gives its lowest `bits` first, then the next, and so on."""
    runs = np.ascontiguousarray(data).reshape(len(data), -1, 1, run)
    # Whole words take the same steps in a quarter of the time.
    kind, ones = ("u4", 0x01010101) if run % 4 == 0 else ("u1", 1)
    parts = runs.view(kind) >> np.arange(0, 8, bits, dtype=kind)[:, None] & (2**bits - 1) * ones
    return parts.view("u1").reshape(len(data), -1)


def _q4_or_5(blocks: np.ndarray, has_minimum: bool = False, has_fifth: bool = False) -> QuantizedFields:
    codes = _split(blocks[:, -16:], 4, 16)
    if has_fifth:
        codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") * np.uint8(16)
    return QuantizedFields(codes, _f16_at(blocks, 0), -_f16_at(blocks, 2 * has_minimum))


def _q2_k(blocks: np.ndarray) -> QuantizedFields:
    codes, groups = _split(blocks[:, 16:80], 2, 32), blocks[:, :16]
    return QuantizedFields(codes, _f16_at(blocks, 80), _f16_at(blocks, 82), groups & 15, groups >> 4)


def _q3_k(blocks: np.ndarray) -> QuantizedFields:
    codes = _split(blocks[:, 32:96], 2, 32) | _split(blocks[:, :32], 1, 32) * np.uint8(4)
    group_scales = _split(blocks[:, 96:104], 4, 8) | _split(blocks[:, 104:108], 2, 4) << 4
    return QuantizedFields(codes, _f16_at(blocks, 108), group_scales=group_scales)


def _q4_or_5_k(blocks: np.ndarray) -> QuantizedFields:
    codes = _split(blocks[:, -128:], 4, 32)
    if blocks.shape[1] > 144:
        codes |= _split(blocks[:, 16:48], 1, 32) * np.uint8(16)
    scales, offsets, shared = (blocks[:, first : first + 4] for first in (4, 8, 12))
    group_scales = np.hstack([scales & 63, shared & 15 | scales >> 6 << 4])
    group_offsets = np.hstack([offsets & 63, shared >> 4 | offsets >> 6 << 4])
    return QuantizedFields(codes, _f16_at(blocks, 0), _f16_at(blocks, 2), group_scales, group_offsets)


def _q6_k(blocks: np.ndarray) -> QuantizedFields:
    codes = _split(blocks[:, :128], 4, 64) | _split(blocks[:, 128:192], 2, 32) * np.uint8(16)
    return QuantizedFields(codes, _f16_at(blocks, 208), group_scales=blocks[:, 192:208] ^ 128)


def _iq4_xs(blocks: np.ndarray) -> QuantizedFields:
    group_scales = _split(blocks[:, 4:8], 4, 1) | _split(blocks[:, 2:4], 2, 1) << 4
    return QuantizedFields(_split(blocks[:, 8:], 4, 16), _f16_at(blocks, 0), group_scales=group_scales)


def _nvfp4(blocks: np.ndarray) -> QuantizedFields:
    """The group scales have no sign, and the code for NaN counts as zero."""
    group_scales = (blocks[:, :4] & 127) % 127
    return QuantizedFields(_split(blocks[:, 4:], 4, 8), group_scales=group_scales)


def _with_unit_scale(name: str, blocks: np.ndarray, at: int) -> np.ndarray:
    import gguf

    blocks = blocks.copy()
    blocks[:, at : at + 2] = np.ones(1, "f2").view("u1")
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])


def _ternary(name: str, blocks: np.ndarray) -> QuantizedFields:
    at, ones = blocks.shape[1] - 2, np.ones((len(blocks), 16), np.uint8)
    codes = (_with_unit_scale(name, blocks, at) + 1).astype("u1")
    return QuantizedFields(codes, _f16_at(blocks, at), _f16_at(blocks, at), ones, ones)


def _on_lattice(format: str, levels: np.ndarray, scales: np.ndarray, sizes: np.ndarray) -> QuantizedFields:
    """Recover codes from `levels`, each of which is an odd group scale times an entry of the codebook."""
    holder = FORMATS[format]
    assert isinstance(holder, QuantizedFormat)
    group_scales = (2 * sizes + 1).astype("u1").repeat(holder.block // holder.group // sizes.shape[1], axis=1)
    codes = np.zeros(256, np.uint8)
    codes[list(holder.codebook)] = range(16)
    entries = levels.reshape(len(levels), -1, holder.group) / group_scales[:, :, None]
    indices = entries.astype(np.int8).view("u1").reshape(len(levels), -1)
    return QuantizedFields(codes[indices], scales, group_scales=group_scales)


def _lattice(
    name: str, size: int, format: str, unit: int, sizes: Callable[[np.ndarray], np.ndarray]
) -> BlockType:
    def read(blocks: np.ndarray) -> QuantizedFields:
        scales = _f16_at(blocks, 0).astype(np.float32) / unit
        return _on_lattice(format, _with_unit_scale(name, blocks, 0) * unit, scales, sizes(blocks))

    return BlockType(size, format, read, is_widened=True)


def _iq1_m(blocks: np.ndarray) -> QuantizedFields:
    """Its scale is spread over the top nibbles of the four words that hold the group scales."""
    import gguf

    words, nibbles = np.ascontiguousarray(blocks[:, 48:]).view("u2"), np.arange(0, 16, 4, dtype="u2")
    scales = (words >> 12 << nibbles).sum(1, dtype="u2", keepdims=True).view("f2").astype(np.float32) / 8
    unit = words & 0xFFF | np.ones(1, "f2").view("u2") >> nibbles << 12
    unscaled = np.hstack([blocks[:, :48], unit.view("u1")])
    levels = gguf.quants.dequantize(unscaled, gguf.GGMLQuantizationType.IQ1_M)
    sizes = words[:, :, None] >> np.arange(0, 12, 3, dtype="u2") & 7
    return _on_lattice("iq1_wide", levels * 8, scales, sizes.reshape(len(blocks), -1))


BLOCK_TYPES = {
    "Q8_0": BlockType(34, "q8_0", lambda blocks: QuantizedFields(blocks[:, 2:] ^ 128, _f16_at(blocks, 0))),
    "Q4_0": BlockType(18, "q4_0", _q4_or_5),
    "Q4_1": BlockType(20, "q4_1", partial(_q4_or_5, has_minimum=True)),
    "Q5_0": BlockType(22, "q5_0", partial(_q4_or_5, has_fifth=True)),
    "Q5_1": BlockType(24, "q5_1", partial(_q4_or_5, has_minimum=True, has_fifth=True)),
    "Q2_K": BlockType(84, "q2_k", _q2_k),
    "Q3_K": BlockType(110, "q3_k", _q3_k),
    "Q4_K": BlockType(144, "q4_k", _q4_or_5_k),
    "Q5_K": BlockType(176, "q5_k", _q4_or_5_k),
    "Q6_K": BlockType(210, "q6_k", _q6_k),
    "IQ4_NL": BlockType(18, "iq4_nl", _q4_or_5),
    "IQ4_XS": BlockType(136, "iq4_xs", _iq4_xs),
    "MXFP4": BlockType(
        17, "mxfp4", lambda blocks: QuantizedFields(_split(blocks[:, 1:], 4, 16), group_scales=blocks[:, :1])
    ),
    "NVFP4": BlockType(36, "nvfp4", _nvfp4),
    "TQ1_0": BlockType(54, "q2_k", partial(_ternary, "TQ1_0"), is_widened=True),
    "TQ2_0": BlockType(66, "q2_k", partial(_ternary, "TQ2_0"), is_widened=True),
    "IQ1_M": BlockType(56, "iq1_wide", _iq1_m, is_widened=True),
    "IQ1_S": _lattice("IQ1_S", 50, "iq1_wide", 8, lambda blocks: blocks[:, 35::2] >> 4 & 7),
    "IQ2_XXS": _lattice("IQ2_XXS", 66, "iq2_wide", 8, lambda blocks: blocks[:, 9::8] >> 4),
    "IQ2_XS": _lattice("IQ2_XS", 74, "iq2_wide", 8, lambda blocks: _split(blocks[:, -8:], 4, 1)),
    "IQ2_S": _lattice("IQ2_S", 82, "iq2_wide", 8, lambda blocks: _split(blocks[:, -8:], 4, 1)),
    "IQ3_XXS": _lattice("IQ3_XXS", 98, "iq3_xxs_wide", 4, lambda blocks: blocks[:, 69::4] >> 4),
    "IQ3_S": _lattice("IQ3_S", 110, "iq3_s_wide", 1, lambda blocks: _split(blocks[:, -4:], 4, 1)),
}
"""By GGUF's name. The encoding of each is `gguf.NAME`."""
