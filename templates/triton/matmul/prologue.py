"""The launch that writes a matmul's operand to scratch memory.

Scratch holds each row's scale, the fp16 operand and the experts' lists, then a low-precision form or partial sums.
Offsets count 32-bit words.
"""

from dataclasses import dataclass

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_STEP_TOKENS
from infc.templates.kernels import Linear
from infc.templates.triton.configs import SOME_TOKENS
from infc.templates.triton.jobs import max_rows
from infc.templates.triton.matmul.low_precision import LowPrecisionOperand
from infc.templates.triton.printer import PrintedTile
from infc.templates.triton.rows import RowCandidate


def lists_offset(kernel: Linear, rows: int) -> int:
    return (MAX_STEP_TOKENS + rows * kernel.columns // 2) * kernel.input_rows


def operand_end(kernel: Linear, rows: int) -> int:
    if not kernel.routing:
        return lists_offset(kernel, rows)
    # One prologue serves all classes of tile, so the lists lie past the longest operand.
    return lists_offset(kernel, MAX_STEP_TOKENS) + (1 + kernel.routing.experts) * MAX_STEP_TOKENS


@dataclass(frozen=True)
class PrologueCandidate(RowCandidate):
    kernel: Linear
    low_precision: LowPrecisionOperand | None
    f16acc: bool
    """Whether it leaves room to accumulate in fp16."""
    wgmma_from: int
    """The fewest tokens for which the operand is stored in wgmma's order, or 0 if it never is."""

    template = "matmul/prologue"
    many_from = SOME_TOKENS + 1
    """The fewest tokens for which `low_precision` and `f16acc` hold."""

    @property
    def grid(self) -> LaunchGrid:
        return LaunchGrid(second=1 + bool(self.kernel.routing), choices=self.kernel.input_rows)

    @property
    def lists_at(self) -> int:
        return lists_offset(self.kernel, max_rows(self.kernel))

    def place_of(self, tile: PrintedTile) -> str:
        """The expression for where in the operand a tile's columns go."""
        place = f"{tile.start} + {tile.columns}"
        if is_scattered := self.kernel.places and tile.start < self.kernel.real_columns:
            place = f"tl.load({self.kernel.places} + {place}, {tile.mask}, 0.0).to(tl.int32)"
        if not self.wgmma_from:
            return place
        place = f"place_of({place}, count)"
        return (
            place
            if is_scattered or tile.start % 2
            else f"tl.max_contiguous(tl.multiple_of({place}, [1, 2]), [1, 2])"
        )

    @property
    def scratch_bytes(self) -> int:
        return 4 * (
            self.low_precision.end if self.low_precision else operand_end(self.kernel, max_rows(self.kernel))
        )
