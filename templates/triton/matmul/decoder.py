"""The arithmetic of the function that gives a matmul one turn's tile of weights."""

import struct
from dataclasses import dataclass

from infc.formats.arithmetic import Arithmetic
from infc.formats.weights import DenseFormat, Plane, WeightFormat
from infc.templates.render import render
from infc.templates.triton.matmul.configs import MatmulConfig


@dataclass
class Decoder:
    """Reads floats, and codes for tensor cores that take fp8 or fp4, as they are stored.

    It decodes other records to fp16, or to int8 with a scale for each row.
    """

    format: WeightFormat
    matrix_columns: int
    config: MatmulConfig
    arithmetic: Arithmetic
    in_wgmma_order: bool

    def __post_init__(self) -> None:
        format, columns = self.format, self.config.tile_columns
        self.rows = self.config.tile_rows * self.config.warp_splits
        """The rows of the tile. Warps that share rows have them as rows of their own, which start further along."""
        self.stride = self.matrix_columns // format.span * format.words * 8
        """The words from one tile of eight rows to the next."""
        if isinstance(format, DenseFormat) or self.arithmetic in ("fp8", "fp4"):
            self.template = "dense" if isinstance(format, DenseFormat) else "native"
            return

        self.template = "quantized"
        self.is_int8 = self.arithmetic == "int8"
        self.records = max(1, columns // format.span)
        """The records that a turn reads of each row."""
        self.parts = max(1, format.span // columns)
        """The turns that share a record."""
        self.groups = max(1, columns // format.group)
        self.max_level = max(format.levels) - format.zero
        lowest = 0 if format.zeros.words else min(format.levels) - format.zero
        self.max_magnitude = max(-lowest, self.max_level)
        """The largest magnitude of a level less its zero. The template allows for a zero of each block's own."""
        table = bytes(format.levels if format.codebook else ())
        self.codebook_words = ", ".join(f"0x{word:08X}" for (word,) in struct.iter_unpack("<I", table))
        """The 16 levels, as four literals of 32 bits."""

    def helpers(self) -> list[str]:
        """The sections of `decoders/helpers.py.j2` that it calls."""
        if isinstance(format := self.format, DenseFormat):
            return []
        if self.template == "native":
            return ["words", "bytes"]
        optional = {
            "bytes": self.is_int8,
            "int8": self.is_int8,
            "int8 offsets": self.is_int8 and format.has_offset,
            "fp8": format.is_fp8 or format.group_scale_type == "e4m3",
            "codebook": format.codebook,
        }
        return ["words", "f16", *(name for name, is_needed in optional.items() if is_needed)]

    def source(self) -> str:
        return render(f"triton/matmul/decoders/{self.template}.py.j2", self, **vars(self.config))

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
