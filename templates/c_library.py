"""Renders a model's CPU kernels, and the quantiser, as C."""

from collections.abc import Sequence
from dataclasses import dataclass

from infc.artifact.formats import Dense, Format, Quantized, round_up
from infc.artifact.manifest import CpuKernel
from infc.artifact.pages import PAGE_TOKENS
from infc.templates import c_rows
from infc.templates.kernels import Attention, Embedding, Kernel, Linear, Sample
from infc.templates.render import render

TASK_ROWS, TASK_TOKENS = 32, 64
ATTENTION_ROWS, ATTENTION_TILE = 6, 12
"""The query rows in registers, and those that share one reading of the cache."""


@dataclass(frozen=True)
class Operand:
    """The form of activations that some weight formats multiply: int8 blocks, or floats if `block` is 0."""

    block: int
    group: int

    @property
    def name(self) -> str:
        return f"int8_{self.block}_{self.group}" if self.block else "floats"


def operand_of(format: Format) -> Operand:
    return Operand(0, 0) if isinstance(format, Dense) else Operand(format.block, format.group)


def operands_of(formats: Sequence[Format]) -> list[Operand]:
    return list(dict.fromkeys(map(operand_of, formats)))


def describe(kernel: Kernel) -> CpuKernel:
    """The scratch memory that a kernel's template uses."""
    shared, own, config = 0, 0, {}
    if isinstance(kernel, Linear):
        # No form is larger than floats.
        shared = 4 * kernel.columns * len(operands_of(kernel.formats))
        config = {"task_rows": TASK_ROWS, "task_tokens": TASK_TOKENS}
    elif isinstance(kernel, Attention):
        # The spare page keeps rows from competing for the same cache sets.
        own = 4 * ATTENTION_TILE * (round_up(kernel.max_context, PAGE_TOKENS) + PAGE_TOKENS)
        config = {"query_rows": ATTENTION_ROWS, "tile_rows": ATTENTION_TILE}
    elif isinstance(kernel, Sample):
        own = 2 * 4 * round_up(kernel.vocabulary, 8)
    return CpuKernel(row_scratch_bytes=shared, thread_scratch_bytes=own, config=config)


def render_library(kernels: Sequence[Kernel]) -> str:
    multiplied = list(
        dict.fromkeys(f for kernel in kernels if isinstance(kernel, Linear) for f in kernel.formats)
    )
    looked_up = [kernel.format for kernel in kernels if isinstance(kernel, Embedding)]
    return render(
        "c/library.c.j2",
        kernels=[(type(kernel).__name__.lower(), kernel) for kernel in kernels],
        formats=list(dict.fromkeys(multiplied + looked_up)),
        multiplied=multiplied,
        operand_of=operand_of,
        operands_of=operands_of,
        fill=c_rows.fill,
        fill_tile=c_rows.fill_tile,
        TASK_ROWS=TASK_ROWS,
        TASK_TOKENS=TASK_TOKENS,
        ATTENTION_ROWS=ATTENTION_ROWS,
        ATTENTION_TILE=ATTENTION_TILE,
    )


def render_quantizer(formats: Sequence[Quantized]) -> str:
    return render("c/quantize.c.j2", formats=formats)
