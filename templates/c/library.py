"""Renders a model's CPU kernels and the quantiser as C, with the operands and arithmetic of their matmuls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from infc.artifact.libraries import PROBE_UNITS
from infc.artifact.schema.kernels import CpuKernel
from infc.formats.kv_cache import PAGE_TOKENS
from infc.formats.weights import DenseFormat, QuantizedFormat, WeightFormat, round_up
from infc.templates.c import printer
from infc.templates.c.configs import MAX_TASK_ROWS, MAX_TASK_TOKENS
from infc.templates.jobs import KernelConfig, TuningJob
from infc.templates.kernels import (
    Attention,
    DeltaRule,
    Embedding,
    Indexer,
    Kernel,
    Linear,
    PooledAttention,
    Sample,
)
from infc.templates.render import power_of_two, render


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


def multiplied_formats(kernels: Iterable[Kernel]) -> list[WeightFormat]:
    return list(dict.fromkeys(f for each in kernels if isinstance(each, Linear) for f in each.formats))


def multiplies_bytes(kernels: Iterable[Kernel]) -> bool:
    return any(operand_of(format).block for format in multiplied_formats(kernels))


class IntegerMatmul:
    """The variables of `multiply_quantized.c.j2`. A quad is four columns, and a unit is 32."""

    def __init__(self, format: QuantizedFormat) -> None:
        self.block_type = operand_of(format).name
        self.units = format.span // 32
        self.digits = 2 if max(format.levels) > 127 else 1
        """Levels that would overflow a 16-bit lane are multiplied as two nibbles."""
        self.quads = min(format.group, 32) // 4
        """The quads of a unit that share a scale."""
        largest = 15 if self.digits == 2 else max(format.levels)
        self.run = min(self.quads, power_of_two(32767 // (254 * largest) + 1) // 2)
        """The quads whose products fit a 16-bit lane."""
        self.plane = format.group_offsets if format.has_offset else format.group_scales
        """The group scales or offsets that multiply each group's sum of inputs."""


def multiply_source(format: WeightFormat) -> str:
    """The C function that multiplies a task's rows of a matrix by a batch of tokens."""
    if isinstance(format, DenseFormat) or format.is_fp8:
        kind = "dense" if isinstance(format, DenseFormat) else "fp8"
        return render(f"c/multiply_{kind}.c.j2", format=format, name=format.name)
    return render("c/multiply_quantized.c.j2", IntegerMatmul(format), format=format, name=format.name)


@dataclass(frozen=True)
class ConfiguredKernel:
    """A kernel, with one configuration for each of its jobs."""

    kernel: Kernel
    configs: dict[TuningJob, KernelConfig]
    is_measured: bool = False
    """Whether all of them come from current tuning records."""


def score_stride(kernel: Attention) -> int:
    """The floats of one row of scores. The spare page keeps rows from competing for the same cache sets."""
    longest = kernel.longest_list if isinstance(kernel, PooledAttention) else kernel.max_context
    return round_up(longest, PAGE_TOKENS) + PAGE_TOKENS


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
    elif isinstance(kernel, Indexer):
        own = 4 * kernel.max_blocks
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
    multiplied = multiplied_formats(kernels)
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
        printer=printer,
        PROBE_UNITS=PROBE_UNITS,
        MAX_TASK_ROWS=MAX_TASK_ROWS,
        MAX_TASK_TOKENS=MAX_TASK_TOKENS,
    )


def render_quantizer(formats: Sequence[QuantizedFormat]) -> str:
    return render("c/quantize.c.j2", formats=formats)
