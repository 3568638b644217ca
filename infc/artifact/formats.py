"""Weight formats as data. Packing, the quantiser and both back ends' decoders come from these.

A quantised weight is

    scale * (group_scale - scale_zero) * (code - zero) - offset * group_offset

with one fp16 scale and offset per block of columns, and one byte of group scale and group offset
per group. Formats whose block is a single group have no second level.

Every device reads one layout. A row's share of `span` columns is a list of 32-bit words, made of the
planes below. Eight rows are interleaved word by word into a record, so that 32 bytes are one AVX2
vector with a row in each lane, and 128 bytes are one word for each thread of a tensor-core warp.
"""

from dataclasses import dataclass
from functools import cached_property

LANES = 8
"""Rows in a record."""
ROW_MULTIPLE = 64
"""Rows are padded to this, so that no kernel masks its weight loads."""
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


@dataclass(frozen=True)
class Dense:
    """Plain floats, stored as [rows / 8][columns][8]."""

    name: str
    bits: int
    span: int = 64

    @property
    def words(self) -> int:
        return self.span * self.bits // 32


@dataclass(frozen=True)
class Quantized:
    """Integer codes with scales."""

    name: str
    bits: int
    zero: int = 0
    has_offset: bool = False
    block: int = 32
    group: int = 32
    scale_zero: int = 0
    largest_group_scale: int = 0
    narrow: str | None = None
    """The format for rows that `block` does not divide."""

    @property
    def two_level(self) -> bool:
        return self.block > self.group

    @property
    def span(self) -> int:
        """Columns in a record. Small blocks go in pairs, so that their fp16 scales fill a word."""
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
    def group_scales(self) -> Plane:
        """One byte per group, in BYTE_ORDER."""
        return Plane(self.bits * self.span // 32, self.span // self.group // 4 if self.two_level else 0)

    @cached_property
    def group_offsets(self) -> Plane:
        before = self.group_scales
        return Plane(before.first + before.words, before.words if self.has_offset else 0)

    @cached_property
    def halves(self) -> Plane:
        """The fp16 values: each block's scale, then its offset if it has one."""
        count = self.span // self.block * (1 + self.has_offset)
        return Plane(self.group_offsets.first + self.group_offsets.words, -(-count // 2))

    @property
    def words(self) -> int:
        return self.halves.first + self.halves.words


Format = Dense | Quantized

_DESCRIPTIONS: tuple[Format, ...] = (
    Dense("f32", 32),
    Dense("f16", 16),
    Dense("bf16", 16),
    Quantized("q8_0", 8, zero=128),
    Quantized(
        "q6_k", 6, zero=32, block=256, group=16, scale_zero=128, largest_group_scale=127, narrow="q8_0"
    ),
    Quantized("q5_k", 5, has_offset=True, block=256, largest_group_scale=63, narrow="q5_1"),
    Quantized("q4_k", 4, has_offset=True, block=256, largest_group_scale=63, narrow="q5_0"),
    Quantized("q5_1", 5, has_offset=True),
    Quantized("q5_0", 5, zero=16),
    Quantized("q4_1", 4, has_offset=True),
    Quantized("q4_0", 4, zero=8),
)
FORMATS = {description.name: description for description in _DESCRIPTIONS}


def format_for(name: str, columns: int) -> Format:
    """The named format, or the nearest one whose blocks divide a row of this length."""
    wanted = FORMATS[name]
    if isinstance(wanted, Dense) or columns % wanted.block == 0:
        return wanted
    return format_for(wanted.narrow or "f16", columns)


def packed_shape(format: Format, rows: int, columns: int) -> tuple[int, int, int, int]:
    """The shape of a matrix's array of words: row tiles, records, words and lanes."""
    return round_up(rows, ROW_MULTIPLE) // LANES, -(-columns // format.span), format.words, LANES


def packed_bytes(format: Format, rows: int, columns: int) -> int:
    tiles, records, words, lanes = packed_shape(format, rows, columns)
    return 4 * tiles * records * words * lanes
