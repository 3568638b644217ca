"""Renders a model's CPU kernels, and the quantiser, as C."""

from collections.abc import Sequence
from dataclasses import dataclass

from infc.artifact.libraries import PROBE_UNITS
from infc.artifact.schema.kernels import CpuKernel
from infc.formats.kv_cache import PAGE_TOKENS
from infc.formats.weights import QuantizedFormat, round_up
from infc.templates.c import printer
from infc.templates.c.configs import MAX_TASK_ROWS, MAX_TASK_TOKENS
from infc.templates.c.matmul import multiply_source, operand_of, operands_of
from infc.templates.jobs import KernelConfig, TuningJob
from infc.templates.kernels import Attention, DeltaRule, Embedding, Kernel, Linear, Sample
from infc.templates.render import render


@dataclass(frozen=True)
class ConfiguredKernel:
    """A kernel, with one configuration for each of its jobs."""

    kernel: Kernel
    configs: dict[TuningJob, KernelConfig]
    is_measured: bool = False
    """Whether all of them come from current tuning records."""


def score_stride(kernel: Attention) -> int:
    """The floats of one row of scores. The spare page keeps rows from competing for the same cache sets."""
    return round_up(kernel.max_context, PAGE_TOKENS) + PAGE_TOKENS


def row_scratch_bytes(kernel: Kernel) -> int:
    """The shared scratch memory for each row of a step. It holds a matmul's operands, which are at most floats."""
    if not isinstance(kernel, Linear):
        return 0
    choices = kernel.routing.choices if kernel.routing else 1
    return 4 * kernel.columns * len(operands_of(kernel.formats)) * choices


def describe(configured: ConfiguredKernel) -> CpuKernel:
    """The kernel's entry in the manifest, with the scratch memory that its template uses."""
    kernel, own = configured.kernel, 0
    config = {
        f"{job.part}_{name}".lstrip("_"): value
        for job, each in configured.configs.items()
        for name, value in each.settings.items()
    }
    if isinstance(kernel, Attention):
        own = 4 * config["tile_rows"] * score_stride(kernel)
    elif isinstance(kernel, DeltaRule):
        own = 4 * kernel.key_width * kernel.width
    elif isinstance(kernel, Sample):
        own = 2 * 4 * round_up(kernel.vocabulary, 8)
    return CpuKernel(
        row_scratch_bytes=row_scratch_bytes(kernel),
        thread_scratch_bytes=own,
        config=config,
        tuned="measured" if configured.is_measured else "estimated",
    )


def render_library(configured: Sequence[ConfiguredKernel]) -> str:
    kernels = [each.kernel for each in configured]
    multiplied = list(
        dict.fromkeys(f for kernel in kernels if isinstance(kernel, Linear) for f in kernel.formats)
    )
    looked_up = [kernel.format for kernel in kernels if isinstance(kernel, Embedding)]
    return render(
        "c/library.c.j2",
        kernels=configured,
        formats=list(dict.fromkeys(multiplied + looked_up)),
        multiplied=multiplied,
        multiply_source=multiply_source,
        score_stride=score_stride,
        operand_of=operand_of,
        operands_of=operands_of,
        fill=printer.fill,
        fill_tile=printer.fill_tile,
        PROBE_UNITS=PROBE_UNITS,
        MAX_TASK_ROWS=MAX_TASK_ROWS,
        MAX_TASK_TOKENS=MAX_TASK_TOKENS,
    )


def render_quantizer(formats: Sequence[QuantizedFormat]) -> str:
    return render("c/quantize.c.j2", formats=formats)
