"""Weight formats as data. Packing, the quantiser and both back ends' decoders come from these.

A quantised weight is

    scale * group_scale * (level - zero) - offset * group_offset

with a scale and an offset for each block of columns, and a byte of group scale and of group offset for each
group. Formats whose block is a single group have no second level. A level is the code itself, its entry in a
codebook, or its value as fp8. The zero is a constant, or a byte for each block.

Every device reads one layout. A row's share of `span` columns is a list of 32-bit words, made of the
planes below. Eight rows are interleaved word by word into a record, so that 32 bytes are one AVX2
vector with a row in each lane, and 128 bytes are one word for each thread of a tensor-core warp.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

PLACE_BYTES = 256
"""The unit in which a table says where an expert's matrix starts. Every matrix is a whole number of them."""
LANES = 8
"""The number of rows in a record."""
ROW_MULTIPLE = 64
"""Rows are padded to this, so that no kernel masks its weight loads."""
ACTIVATION_SHIFT = 3
"""On the CPU, each 32 activations of a longer block may halve its scale this often, so that outliers harm few."""
BYTE_ORDER = (0, 2, 1, 3)
"""The byte of a word that holds each of four neighbours: `word & 0x00FF00FF` is the first two."""


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Plane:
    """A run of words in a row's part of a record."""

    first: int
    words: int


@dataclass(frozen=True)
class CodePlane(Plane):
    """Bits `shift` to `shift + bits` of every code.

    Each 32 columns take `bits` words. Their quad q (columns 4q to 4q + 3) is field `q // bits` in the
    four bytes of word `q % bits`.
    """

    bits: int
    shift: int

    @property
    def code_mask(self) -> int:
        return (1 << self.bits) - 1 << self.shift


@dataclass(frozen=True)
class GroupPlane(Plane):
    """Bits `shift` to `shift + bits` of one byte for each group, in BYTE_ORDER."""

    bits: int
    shift: int = 0

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1


@dataclass(frozen=True)
class DenseFormat:
    """Plain floats, stored as [rows / 8][columns][8]."""

    name: str
    bits: int
    span: int = 64

    @property
    def words(self) -> int:
        return self.span * self.bits // 32


@dataclass(frozen=True)
class QuantizedFormat:
    """A format of small codes with scales. The module's docstring has the formula that its fields describe."""

    name: str
    bits: int
    zero: int = 0
    codebook: tuple[int, ...] = ()
    """The signed number that each of 16 codes stands for. A level is that plus `zero`, and so fits a byte."""
    is_fp8: bool = False
    has_offset: bool = False
    block: int = 32
    group: int = 32
    scale_type: Literal["f16", "f32", "spread f16", "none"] = "f16"
    """A "spread f16" scale lies in the top two bits of the first eight group scales."""
    zero_points: Literal["none", "in scale", "apart"] = "none"
    """Zero points "in scale" take the lowest byte of an fp32 scale, which is clear if that was made from 16 bits."""
    group_scale_type: Literal["int", "e4m3", "e8m0"] = "int"
    """An e8m0 byte stands for 2 ** (byte - 128)."""
    group_scale_bits: int = 8
    """The bits of a group scale. Four leave the rest of its byte to the group offset."""
    scale_zero: int = 0
    """This is subtracted from an integer group scale."""
    largest_group_scale: int = 0
    narrow: str | None = None
    """The format for rows that `block` does not divide. With none, they are padded."""

    @property
    def two_level(self) -> bool:
        return self.block > self.group

    @property
    def is_fp4(self) -> bool:
        """Whether its codes and group scales are the ones that fp4 tensor cores read."""
        return self.codebook == _TWICE_FP4

    @property
    def has_integer_groups(self) -> bool:
        """Whether a whole block's sum is exact in integers."""
        return self.two_level and self.group_scale_type == "int"

    @property
    def activation_block(self) -> int:
        """The columns of activations that share an int8 scale on the CPU. 0 if they stay floats."""
        return 0 if self.is_fp8 else self.block if self.has_integer_groups else 32

    @property
    def levels(self) -> tuple[int, ...]:
        return tuple(entry + self.zero for entry in self.codebook) or tuple(range(1 << self.bits))

    @property
    def span(self) -> int:
        """The number of columns in a record. Small blocks go in pairs, so that their fp16 scales fill a word."""
        return max(self.block, 64)

    @cached_property
    def code_planes(self) -> tuple[CodePlane, ...]:
        planes: list[CodePlane] = []
        shift = 0
        for bits in (8, 4, 2, 1):
            if self.bits & bits:
                planes.append(CodePlane(shift * self.span // 32, bits * self.span // 32, bits, shift))
                shift += bits
        return tuple(planes)

    @cached_property
    def group_scales(self) -> GroupPlane:
        words = self.span // self.group // 4 * self.two_level
        return GroupPlane(self.bits * self.span // 32, words, self.group_scale_bits)

    @cached_property
    def group_offsets(self) -> GroupPlane:
        scales, words = self.group_scales, self.group_scales.words * self.has_offset
        if self.group_scale_bits == 4:
            return GroupPlane(scales.first, words, 4, 4)
        return GroupPlane(scales.first + scales.words, words, 8)

    @cached_property
    def factors(self) -> Plane:
        """Each block's scale, then its offset if it has one."""
        halves = {"f16": 1 + self.has_offset, "f32": 2}.get(self.scale_type, 0) * self.span // self.block
        first = max(plane.first + plane.words for plane in (self.group_scales, self.group_offsets))
        return Plane(first, -(-halves // 2))

    @cached_property
    def zeros(self) -> Plane:
        """The zero points, each in the lowest byte of one word for each block."""
        factors = self.factors
        if self.zero_points == "in scale":
            return factors
        return Plane(factors.first + factors.words, factors.words * (self.zero_points == "apart"))

    @property
    def words(self) -> int:
        return self.zeros.first + self.zeros.words


WeightFormat = DenseFormat | QuantizedFormat


def _codebook_format(name: str, *entries: int, **fields: Any) -> QuantizedFormat:
    return QuantizedFormat(
        name, 4, zero=-min(entries), codebook=(*entries, *[0] * (16 - len(entries))), **fields
    )


def _lattice_format(name: str, group: int, *sizes: int) -> QuantizedFormat:
    """A format that holds the values of one of GGUF's lattice types exactly, as a sign and a size."""
    entries = sorted((*sizes, *(-size for size in sizes)))
    return _codebook_format(name, *entries, block=256, group=group, scale_type="f32", largest_group_scale=31)


def integer_format(
    bits: int, block: int, zero_points: Literal["none", "in scale", "apart"]
) -> QuantizedFormat:
    """The format in which AWQ, GPTQ and their like store weights. Without zero points the codes are centred."""
    name = f"int{bits}_g{block}" + {"none": "", "in scale": "z", "apart": "zw"}[zero_points]
    zero = (1 << bits - 1) * (zero_points == "none")
    return QuantizedFormat(
        name, bits, zero, block=block, group=block, scale_type="f32", zero_points=zero_points
    )


_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_TWICE_FP4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
_SIX_BIT_SCALES: dict[str, Any] = {
    "block": 256,
    "scale_zero": 32,
    "largest_group_scale": 31,
    "narrow": "iq4_nl",
}
_QUANT_TARGETS: tuple[WeightFormat, ...] = (
    DenseFormat("f32", 32),
    DenseFormat("f16", 16),
    DenseFormat("bf16", 16),
    QuantizedFormat("q8_0", 8, zero=128),
    QuantizedFormat(
        "q6_k", 6, zero=32, block=256, group=16, scale_zero=128, largest_group_scale=127, narrow="q8_0"
    ),
    QuantizedFormat("q5_k", 5, has_offset=True, block=256, largest_group_scale=63, narrow="q5_1"),
    QuantizedFormat("q4_k", 4, has_offset=True, block=256, largest_group_scale=63, narrow="q5_0"),
    QuantizedFormat(
        "q3_k", 3, zero=4, group=16, scale_type="spread f16", group_scale_bits=6, **_SIX_BIT_SCALES
    ),
    QuantizedFormat(
        "q2_k",
        2,
        has_offset=True,
        block=256,
        group=16,
        group_scale_bits=4,
        largest_group_scale=15,
        narrow="iq4_nl",
    ),
    QuantizedFormat("q5_1", 5, has_offset=True),
    QuantizedFormat("q5_0", 5, zero=16),
    QuantizedFormat("q4_1", 4, has_offset=True),
    QuantizedFormat("q4_0", 4, zero=8),
    _codebook_format("iq4_nl", *_IQ4),
    _codebook_format("iq4_xs", *_IQ4, **_SIX_BIT_SCALES),
    QuantizedFormat("fp8", 8, is_fp8=True, block=128, group=128, scale_type="f32"),
    _codebook_format("nvfp4", *_TWICE_FP4, block=256, group=16, scale_type="f32", group_scale_type="e4m3"),
    _codebook_format("mxfp4", *_TWICE_FP4, block=128, scale_type="none", group_scale_type="e8m0"),
)
_IMPORT_ONLY = (
    _lattice_format("iq1_wide", 16, 1, 7, 9),
    _lattice_format("iq2_wide", 16, 8, 25, 43),
    _lattice_format("iq3_xxs_wide", 32, 4, 12, 20, 28, 36, 44, 52, 62),
    _lattice_format("iq3_s_wide", 32, 1, 3, 5, 7, 9, 11, 13, 15),
    *(
        integer_format(bits, block, zero_points)
        for bits in (2, 3, 4, 8)
        for block in (32, 64, 128, 256)
        for zero_points in ("none", "in scale", "apart")
    ),
)
FORMATS = {description.name: description for description in (*_QUANT_TARGETS, *_IMPORT_ONLY)}
QUANT_TARGETS = tuple(description.name for description in _QUANT_TARGETS)
"""The formats that infc can quantise to. The others only hold what files bring."""


def format_for(name: str, columns: int) -> WeightFormat:
    """The named format, or the nearest one whose blocks divide a row of this length."""
    wanted = FORMATS[name]
    if isinstance(wanted, DenseFormat) or columns % (wanted.block if wanted.narrow else 32) == 0:
        return wanted
    return format_for(wanted.narrow or "f16", columns)


def packed_shape(format: WeightFormat, rows: int, columns: int) -> tuple[int, int, int, int]:
    """The shape of a matrix's array of words: row tiles, records, words and lanes."""
    return round_up(rows, ROW_MULTIPLE) // LANES, -(-columns // format.span), format.words, LANES


def packed_bytes(format: WeightFormat, rows: int, columns: int) -> int:
    tiles, records, words, lanes = packed_shape(format, rows, columns)
    return 4 * tiles * records * words * lanes
