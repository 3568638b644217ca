"""The arithmetic of the function that gives a matmul one turn's tile of weights."""

from dataclasses import dataclass

from infc.formats.weights import Plane, QuantizedFormat, WeightFormat
from infc.templates.render import render
from infc.templates.triton.matmul.configs import MatmulConfig


@dataclass(frozen=True)
class Decoder:
    """Reads weights as they are stored: floats, or codes for tensor cores that take fp8 or fp4."""

    format: WeightFormat
    matrix_columns: int
    config: MatmulConfig
    template: str

    @property
    def rows(self) -> int:
        """The rows of the tile. Warps that share rows have them as rows of their own, which start further along."""
        return self.config.tile_rows * self.config.warp_splits

    @property
    def stride(self) -> int:
        """The words from one tile of eight rows to the next."""
        return self.matrix_columns // self.format.span * self.format.words * 8

    def source(self) -> str:
        return render(f"triton/matmul/decoders/{self.template}.py.j2", self, **vars(self.config))


@dataclass(frozen=True)
class QuantizedDecoder(Decoder):
    """Decodes records to fp16, or to int8 with a scale for each row."""

    format: QuantizedFormat
    is_int8: bool
    in_wgmma_order: bool

    @property
    def records(self) -> int:
        """The records that a turn reads of each row."""
        return max(1, self.config.tile_columns // self.format.span)

    @property
    def parts(self) -> int:
        """The turns that share a record."""
        return max(1, self.format.span // self.config.tile_columns)

    @property
    def groups(self) -> int:
        return max(1, self.config.tile_columns // self.format.group)

    @property
    def max_level(self) -> int:
        return max(self.format.levels) - self.format.zero

    @property
    def max_magnitude(self) -> int:
        """The largest magnitude of a level less its zero. The template allows for a zero of each block's own."""
        lowest = 0 if self.format.zeros.words else min(self.format.levels) - self.format.zero
        return max(-lowest, self.max_level)

    @property
    def codebook_words(self) -> str:
        """The 16 levels, as four literals of 32 bits."""
        table = bytes(self.format.levels if self.format.codebook else ())
        return ", ".join("0x" + table[at : at + 4][::-1].hex().upper() for at in range(0, len(table), 4))

    @staticmethod
    def shifted(bits: int) -> str:
        """The operator and operand that shift left by a signed number of bits."""
        return f" << {bits}" if bits > 0 else f" >> {-bits}" if bits else ""

    def part_offset(self, plane: Plane) -> str:
        """The term that moves an address to this turn's part of a plane."""
        if self.parts == 1 or plane.words == 1:
            return ""
        if plane.words >= self.parts:
            return f" + part * {8 * plane.words // self.parts}"
        return f" + part // {self.parts // plane.words} * 8"
