"""The cases that tune some of an artifact's jobs."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

from infc.build_cache.store import BuildCache
from infc.compiler.backends.cuda.backend import CudaHarness
from infc.compiler.backends.cuda.triton_pool import TritonPool
from infc.compiler.tuning.search import tune
from infc.host.processor import worker_threads
from infc.runtime.devices.cuda.discovery import describe_cards
from infc.runtime.loading.migration import open_artifact
from infc.selftest.fixtures.hardware import cards_for
from infc.selftest.tasks import CaseSkipped, CheckSummary, SpeedFigure, TaskContext


def jobs(ctx: TaskContext, pattern: str = "*") -> Iterator[CheckSummary | SpeedFigure]:
    """Tunes the launches that match the pattern and have no record yet. A simulated card tunes only one."""
    artifact, (found, drivers) = open_artifact(ctx.artifact), cards_for(ctx)
    [(real, card)] = describe_cards([found[ctx.ordinal]]).items()
    names = (launch.name for kernels in artifact.manifest.cards.values() for launch in kernels.launches)
    only: Sequence[str] = [name for name in names if fnmatch(name, pattern)][: None if ctx.is_real else 1]
    if not only:
        raise CaseSkipped(f"No job is named like {pattern}.")
    assert drivers
    with worker_threads() as pool, closing(TritonPool(BuildCache())) as triton:
        harness = CudaHarness(artifact, real, card, drivers, not ctx.is_real, triton, pool)
        for outcome in tune(artifact, harness, Path(ctx.records), 8 if ctx.is_real else 2, only):
            record = outcome.record
            if record.timings:
                gain = f"{record.gain:.2f} times as fast as the estimate's" if record.gain else ""
                detail = " ".join([gain, *record.changes])
                yield SpeedFigure("tuning", record.job, record.ranked()[0].seconds, detail=detail)
            if outcome.is_new and (record.wrong or not record.timings):
                wrong = tuple(f"{config} gives wrong numbers" for config in record.wrong)
                summary = f"{record.tried} configurations tried"
                yield CheckSummary(record.job, record.tried, summary, wrong or ("none gives right numbers",))
