"""The configurations of the C templates. None of them changes the order of a sum, and so a bit of a result."""

from collections.abc import Iterable, Iterator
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
    """In registers."""
    tile_rows: int = 24
    """Those that share one reading of the cache."""
    pages_ahead: int = 2


def cpu_jobs_for(kernel: Kernel) -> Iterator[TuningJob]:
    """There is no model of a processor, so the default is first, and then whatever is most like it."""

    def job(
        part: str,
        rows: tuple[int, int],
        loads: Iterable[TuningShape],
        default: KernelConfig,
        space: Iterable[KernelConfig],
    ) -> TuningJob:
        return TuningJob(
            kernel,
            part,
            rows,
            tuple(loads),
            tuple(sorted(space, key=default.differences)),
            templates_digest("c"),
        )

    if isinstance(kernel, Linear):
        # Dense weights are multiplied four tiles at a time.
        dense = [isinstance(format, DenseFormat) for format in kernel.formats]
        # An expert sees only a share of a step's tokens.
        spread = kernel.routing.experts // kernel.routing.choices if kernel.routing else 1
        for part, fewer, most, typical in (
            ("few", 0, 4 * spread, 1),
            ("some", 4 * spread, 24 * spread, 16 * spread),
            ("many", 24 * spread, CPU_TRAITS.max_step_tokens, 128 * spread),
        ):
            if fewer >= CPU_TRAITS.max_step_tokens:
                break
            rows, typical = (
                (fewer + 1, min(most, CPU_TRAITS.max_step_tokens)),
                min(typical, CPU_TRAITS.max_step_tokens),
            )
            many = part == "many"
            default = (
                TaskConfig(streams=4, prefetch_bytes=1024)
                if all(dense)
                else TaskConfig(streams=4 if many else 1)
            )
            space = (
                TaskConfig(task_rows=task_rows, task_tokens=tokens, streams=streams, prefetch_bytes=ahead)
                for task_rows, tokens, streams, ahead in product(
                    (32, MAX_TASK_ROWS),
                    (64, 32, MAX_TASK_TOKENS) if many else (64,),
                    (4,) if all(dense) else (1, 2, 4, 8),
                    (default.prefetch_bytes,) if many else (2048, 8192, 4096, 1024, 16384),
                )
                if 8 * streams <= task_rows
            )
            yield job(part, rows, [shape_of(kernel, typical)], default, space)
    elif isinstance(kernel, Attention):
        context = min(2048, kernel.max_context)
        tiles = (
            CpuAttentionConfig(query_rows=query_rows, tile_rows=tile_rows, pages_ahead=ahead)
            for query_rows, tile_rows, ahead in product((6, 4), (24, 12, 48), (2, 1, 4))
        )
        loads = TuningShape(decodes=2, context=context), TuningShape(prompt=64, context=context)
        yield job("", (1, CPU_TRAITS.max_step_tokens), loads, CpuAttentionConfig(), tiles)
