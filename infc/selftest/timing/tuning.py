"""The cases that tune some of an artifact's jobs."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

from infc.build_cache.store import BuildCache
from infc.compiler.backends.cuda.harness import CudaHarness
from infc.compiler.backends.cuda.triton_pool import TritonPool
from infc.compiler.tuning.search import tune
from infc.host.processor import worker_threads
from infc.runtime.devices.cuda.discovery import describe_cards
from infc.runtime.loading.migration import open_artifact
from infc.selftest.fixtures.hardware import cards_at
from infc.selftest.tasks import Check, Figure, Skipped, TaskContext


def jobs(place: TaskContext, pattern: str = "*") -> Iterator[Check | Figure]:
    """Jobs that have a record are not measured again. A rehearsal takes one job."""
    artifact, (found, drivers) = open_artifact(place.artifact), cards_at(place)
    [(real, card)] = describe_cards([found[place.ordinal]]).items()
    names = (launch.name for kernels in artifact.manifest.cards.values() for launch in kernels.launches)
    only: Sequence[str] = [name for name in names if fnmatch(name, pattern)][: None if place.is_real else 1]
    if not only:
        raise Skipped(f"No job is named like {pattern}.")
    assert drivers
    with worker_threads() as pool, closing(TritonPool(BuildCache())) as triton:
        harness = CudaHarness(artifact, real, card, drivers, not place.is_real, triton, pool)
        for outcome in tune(artifact, harness, Path(place.records), 8 if place.is_real else 2, only):
            record = outcome.record
            if record.timings:
                best, gain = (
                    record.ranked()[0],
                    f"{record.gain:.2f} times as fast as the estimate's" if record.gain else "",
                )
                yield Figure("tuning", record.job, best.seconds, detail=" ".join([gain, *record.changes]))
            if outcome.is_new and (record.wrong or not record.timings):
                failures = [f"{config} gives wrong numbers" for config in record.wrong] or [
                    "none gives right numbers"
                ]
                yield Check(record.job, record.tried, f"{record.tried} configurations tried", tuple(failures))
