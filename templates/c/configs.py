"""The configurations of the C templates. None of them changes the order of a sum, so all give the same bits."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from infc.formats.weights import ROW_MULTIPLE, DenseFormat
from infc.targets.traits import CPU_TRAITS
from infc.templates.jobs import KernelConfig, TuningJob, TuningShape, shape_of, templates_digest
from infc.templates.kernels import Attention, Kernel, Linear

MAX_TASK_ROWS, MAX_TASK_TOKENS = ROW_MULTIPLE, 128


@dataclass(frozen=True, kw_only=True)
class TaskConfig(KernelConfig):
    """A thread multiplies this many rows of a matrix by this many tokens at a time."""

    task_rows: int = 32
    task_tokens: int = 64
    streams: int = 1
    """The tiles of eight rows that are read side by side. More of them use each input more while it is in L1."""
    prefetch_bytes: int = 2048


@dataclass(frozen=True, kw_only=True)
class CpuAttentionConfig(KernelConfig):
    query_rows: int = 6
    """The rows of queries that are in registers at once."""
    tile_rows: int = 24
    """The rows that share one reading of the cache."""
    pages_ahead: int = 2


def cpu_jobs_for(kernel: Kernel) -> Iterator[TuningJob]:
    """Yields a kernel's jobs. No model estimates a processor, so each has its default first, and then the nearest."""
    limit, templates = CPU_TRAITS.max_step_tokens, templates_digest("c")
    if isinstance(kernel, Linear):
        # An expert sees only a share of a step's tokens.
        spread = kernel.routing.experts // kernel.routing.choices if kernel.routing else 1
        for part, after, last, typical in (
            ("few", 0, 4, 1),
            ("some", 4, 24, 16 * spread),
            ("many", 24, limit, 128 * spread),
        ):
            if after * spread < limit:
                rows = after * spread + 1, min(last * spread, limit)
                shapes: tuple[TuningShape, ...] = (shape_of(kernel, min(typical, limit)),)
                yield TuningJob(kernel, part, rows, shapes, _task_configs(kernel, part == "many"), templates)
    elif isinstance(kernel, Attention):
        context = min(2048, kernel.max_context)
        shapes = TuningShape(decodes=2, context=context), TuningShape(prompt=64, context=context)
        configs = (
            CpuAttentionConfig(query_rows=query_rows, tile_rows=tile_rows, pages_ahead=ahead)
            for query_rows, tile_rows, ahead in product((6, 4), (24, 12, 48), (2, 1, 4))
        )
        nearest = tuple(sorted(configs, key=CpuAttentionConfig().differences))
        yield TuningJob(kernel, "", (1, limit), shapes, nearest, templates)


def _task_configs(kernel: Linear, many: bool) -> tuple[TaskConfig, ...]:
    # Dense weights are multiplied four tiles at a time.
    dense = all(isinstance(format, DenseFormat) for format in kernel.formats)
    default = TaskConfig(streams=4, prefetch_bytes=1024) if dense else TaskConfig(streams=4 if many else 1)
    configs = (
        TaskConfig(task_rows=task_rows, task_tokens=tokens, streams=streams, prefetch_bytes=ahead)
        for task_rows, tokens, streams, ahead in product(
            (32, MAX_TASK_ROWS),
            (64, 32, MAX_TASK_TOKENS) if many else (64,),
            (4,) if dense else (1, 2, 4, 8),
            (default.prefetch_bytes,) if many else (2048, 8192, 4096, 1024, 16384),
        )
        if 8 * streams <= task_rows
    )
    return tuple(sorted(configs, key=default.differences))
