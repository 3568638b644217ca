"""A matmul's operand: which arithmetic it may have, and the launch that writes it to scratch memory.

Scratch holds each row's scale, the fp16 operand and the experts' lists, then a low-precision form or partial sums.
Offsets count 32-bit words.
"""

from dataclasses import dataclass

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_STEP_TOKENS
from infc.formats.arithmetic import ARITHMETIC_BITS, SCALE_BLOCK, Arithmetic
from infc.formats.weights import QuantizedFormat
from infc.targets.cuda.card import Card
from infc.templates.kernels import Linear
from infc.templates.triton.jobs import SOME_TOKENS, max_rows
from infc.templates.triton.printer import PrintedTile
from infc.templates.triton.rows import RowCandidate


def lists_offset(kernel: Linear, rows: int) -> int:
    return (MAX_STEP_TOKENS + rows * kernel.columns // 2) * kernel.input_rows


def operand_end(kernel: Linear, rows: int) -> int:
    if not kernel.routing:
        return lists_offset(kernel, rows)
    # One prologue serves all classes of tile, so the lists lie past the longest operand.
    return lists_offset(kernel, MAX_STEP_TOKENS) + (1 + kernel.routing.experts) * MAX_STEP_TOKENS


class LowPrecisionOperand:
    """A second form of a matmul's operand, in 8 or 4 bits. In 4 it is scaled as the weights' `format` is."""

    def __init__(self, kernel: Linear, arithmetic: Arithmetic, format: QuantizedFormat) -> None:
        is_fp4, size = arithmetic == "fp4", MAX_STEP_TOKENS * kernel.columns
        self.arithmetic, self.bits = arithmetic, ARITHMETIC_BITS[arithmetic]
        self.is_nvfp4 = is_fp4 and format.group_scale_type == "e4m3"
        self.tile_columns = format.span if is_fp4 else SCALE_BLOCK
        self.block = format.group if is_fp4 else SCALE_BLOCK
        """The activations that share a scale, which is a byte for fp4 and otherwise a float."""
        self.codes_at = operand_end(kernel, max_rows(kernel))
        self.scales_at = self.codes_at + size * self.bits // 32
        self.end = self.scales_at + size // self.block // (4 if is_fp4 else 1)


def _is_for_prompts(kernel: Linear) -> bool:
    """An expert sees too few tokens to gain, and float weights have no error of their own to hide another behind."""
    is_quantized = all(isinstance(format, QuantizedFormat) for format in kernel.formats)
    return is_quantized and kernel.axis == "tokens" and not kernel.routing


def accumulates_in_f16(kernel: Linear, card: Card) -> bool:
    return _is_for_prompts(kernel) and card.speedup("f16acc") > 1


def low_precision_operand(kernel: Linear, card: Card, bits: int) -> LowPrecisionOperand | None:
    """The form that `bits` allows, if any. fp8 and fp4 take weights that are stored so, and int8 the others."""
    if bits > 8 or not _is_for_prompts(kernel) or kernel.columns % SCALE_BLOCK:
        return None
    formats = [format for format in kernel.formats if isinstance(format, QuantizedFormat)]
    first, alike = formats[0], len(formats) == 1
    if bits == 4 and card.has_fp4 and alike and first.is_fp4:
        return LowPrecisionOperand(kernel, "fp4", first)
    if card.has_fp8 and alike and first.is_fp8:
        return LowPrecisionOperand(kernel, "fp8", first)
    return None if any(format.is_fp8 for format in formats) else LowPrecisionOperand(kernel, "int8", first)


@dataclass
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

    def __post_init__(self) -> None:
        kernel, rows = self.kernel, max_rows(self.kernel)
        self.grid = LaunchGrid(
            second=1 + bool(kernel.routing and kernel.routing.pointer), choices=kernel.input_rows
        )
        self.lists_at = lists_offset(kernel, rows)
        self.scratch_bytes = 4 * (self.low_precision.end if self.low_precision else operand_end(kernel, rows))

    def place_of(self, tile: PrintedTile) -> str:
        """The expression for where in the operand a tile's columns go."""
        place = f"{tile.start} + {tile.columns}"
        if is_scattered := self.kernel.places and tile.start < self.kernel.real_columns:
            place = f"tl.load({self.kernel.places} + {place}, {tile.mask}, 0.0).to(tl.int32)"
        if not self.wgmma_from:
            return place
        place = f"place_of({place}, count)"
        if is_scattered or tile.start % 2:
            return place
        return f"tl.max_contiguous(tl.multiple_of({place}, [1, 2]), [1, 2])"
