"""Renders a model's CPU kernels, and the quantiser, as C."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from infc.artifact.libraries import PROBE_UNITS
from infc.artifact.schema.kernels import CpuKernel
from infc.formats.kv_cache import PAGE_TOKENS
from infc.formats.weights import DenseFormat, QuantizedFormat, WeightFormat, round_up
from infc.templates.c import printer
from infc.templates.c.configs import MOST_TASK_ROWS, MOST_TASK_TOKENS
from infc.templates.jobs import KernelConfig, TuningJob
from infc.templates.kernels import Attention, Delta, Embedding, Kernel, Linear, Sample
from infc.templates.render import render


@dataclass(frozen=True)
class ConfiguredKernel:
    """A kernel, with one configuration for each of its jobs."""

    kernel: Kernel
    configs: dict[TuningJob, KernelConfig]
    is_measured: bool = False
    """Whether all of them come from current tuning records."""


@dataclass(frozen=True)
class Operand:
    """The form of activations that some weight formats multiply: int8 blocks, or floats if `block` is 0."""

    block: int
    group: int

    @property
    def name(self) -> str:
        return f"int8_{self.block}_{self.group}" if self.block else "floats"


def operand_of(format: WeightFormat) -> Operand:
    if isinstance(format, DenseFormat) or format.is_fp8:
        return Operand(0, 0)
    return Operand(format.activation_block, min(format.group, 32))


def operands_of(formats: Sequence[WeightFormat]) -> list[Operand]:
    return list(dict.fromkeys(map(operand_of, formats)))


def multiplies_bytes(kernels: Iterable[Kernel]) -> bool:
    return any(operand_of(f).block for each in kernels if isinstance(each, Linear) for f in each.formats)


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
        # The spare page keeps rows from competing for the same cache sets.
        own = 4 * config["tile_rows"] * (round_up(kernel.max_context, PAGE_TOKENS) + PAGE_TOKENS)
    elif isinstance(kernel, Delta):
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
        kernels=[(type(each.kernel).__name__.lower(), each.kernel, each.configs) for each in configured],
        formats=list(dict.fromkeys(multiplied + looked_up)),
        multiplied=multiplied,
        operand_of=operand_of,
        operands_of=operands_of,
        fill=printer.fill,
        fill_tile=printer.fill_tile,
        PROBE_UNITS=PROBE_UNITS,
        MOST_TASK_ROWS=MOST_TASK_ROWS,
        MOST_TASK_TOKENS=MOST_TASK_TOKENS,
    )


def render_quantizer(formats: Sequence[QuantizedFormat]) -> str:
    return render("c/quantize.c.j2", formats=formats)
