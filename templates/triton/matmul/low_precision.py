"""Decides which narrower arithmetic a matmul may use for many tokens, and where its operand lies in scratch memory."""

from dataclasses import dataclass

from infc.artifact.step import MAX_STEP_TOKENS
from infc.formats.arithmetic import ARITHMETIC_BITS, SCALE_BLOCK, Arithmetic
from infc.formats.weights import QuantizedFormat
from infc.targets.cuda.card import Card
from infc.templates.kernels import Linear


@dataclass(frozen=True)
class LowPrecisionOperand:
    """A second form of a matmul's operand, in 8 or 4 bits. Its offsets in scratch memory count 32-bit words."""

    arithmetic: Arithmetic
    block: int
    """The activations that share a scale."""
    scale_type: str
    tile_columns: int
    codes_at: int
    scales_at: int
    end: int

    @property
    def is_nvfp4(self) -> bool:
        return self.scale_type == "e4m3"

    @property
    def bits(self) -> int:
        return ARITHMETIC_BITS[self.arithmetic]


def _is_for_prompts(kernel: Linear) -> bool:
    """An expert sees too few tokens to gain, and float weights have no error of their own to hide another behind."""
    is_quantized = all(isinstance(format, QuantizedFormat) for format in kernel.formats)
    return is_quantized and kernel.axis == "tokens" and not kernel.routing


def accumulates_in_f16(kernel: Linear, card: Card) -> bool:
    return _is_for_prompts(kernel) and card.speedup("f16acc") > 1


def low_precision_operand(kernel: Linear, card: Card, bits: int, start: int) -> LowPrecisionOperand | None:
    """The form that `bits` allows, if any. fp8 and fp4 take weights that are stored so, and int8 the others."""
    if bits > 8 or not _is_for_prompts(kernel) or kernel.columns % SCALE_BLOCK:
        return None
    formats = [format for format in kernel.formats if isinstance(format, QuantizedFormat)]
    first, alike = formats[0], len(formats) == 1
    arithmetic: Arithmetic
    if bits == 4 and card.has_fp4 and alike and first.is_fp4:
        arithmetic, block, scale_type, turn = "fp4", first.group, str(first.group_scale_type), first.span
    elif card.has_fp8 and alike and first.is_fp8:
        arithmetic, block, scale_type, turn = "fp8", SCALE_BLOCK, "f32", SCALE_BLOCK
    elif not any(format.is_fp8 for format in formats):
        arithmetic, block, scale_type, turn = "int8", SCALE_BLOCK, "f32", SCALE_BLOCK
    else:
        return None
    scales_at = start + MAX_STEP_TOKENS * kernel.columns * ARITHMETIC_BITS[arithmetic] // 32
    end = scales_at + MAX_STEP_TOKENS * kernel.columns // block // (1 if scale_type == "f32" else 4)
    return LowPrecisionOperand(arithmetic, block, scale_type, turn, start, scales_at, end)
