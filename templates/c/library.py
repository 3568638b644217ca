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
class ChosenConfig:
    job: TuningJob
    config: KernelConfig
    measured: bool = False


@dataclass(frozen=True)
class ConfiguredKernel:
    """A kernel, with a choice for each of its jobs."""

    kernel: Kernel
    choices: tuple[ChosenConfig, ...]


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


def describe(configured: ConfiguredKernel) -> CpuKernel:
    """With the scratch memory that the kernel's template uses."""
    kernel, choices, shared, own = configured.kernel, configured.choices, 0, 0
    config = {
        f"{choice.job.part}_{name}".lstrip("_"): value
        for choice in choices
        for name, value in choice.config.settings.items()
    }
    if isinstance(kernel, Linear):
        # No form is larger than floats.
        shared = (
            4
            * kernel.columns
            * len(operands_of(kernel.formats))
            * (kernel.routing.choices if kernel.routing else 1)
        )
    elif isinstance(kernel, Attention):
        # The spare page keeps rows from competing for the same cache sets.
        own = 4 * config["tile_rows"] * (round_up(kernel.max_context, PAGE_TOKENS) + PAGE_TOKENS)
    elif isinstance(kernel, Delta):
        own = 4 * kernel.key_width * kernel.width
    elif isinstance(kernel, Sample):
        own = 2 * 4 * round_up(kernel.vocabulary, 8)
    measured = choices and all(choice.measured for choice in choices)
    return CpuKernel(
        row_scratch_bytes=shared,
        thread_scratch_bytes=own,
        config=config,
        tuned="measured" if measured else "estimated",
    )


def render_library(configured: Sequence[ConfiguredKernel]) -> str:
    kernels = [each.kernel for each in configured]
    multiplied = list(
        dict.fromkeys(f for kernel in kernels if isinstance(kernel, Linear) for f in kernel.formats)
    )
    looked_up = [kernel.format for kernel in kernels if isinstance(kernel, Embedding)]
    return render(
        "c/library.c.j2",
        kernels=[(type(each.kernel).__name__.lower(), each.kernel, each.choices) for each in configured],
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
