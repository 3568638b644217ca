"""Where workers run: what a fleet needs of a cluster, and this process as a cluster of one machine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from infc.artifact.reader import Artifact
from infc.runtime.devices.cuda.driver import Driver
from infc.runtime.executor.base import Executor
from infc.runtime.fleet.messages import WorkerConfig, WorkerHandle
from infc.runtime.fleet.placement import DeviceAssignment, Machine, survey
from infc.runtime.fleet.worker import Worker
from infc.runtime.loading.loader import driver_for, load_executor
from infc.utils.progress import Progress

DriverMaker = Callable[[Sequence[Artifact]], Driver]
"""Called on each machine, with each worker's artifact."""


class ClusterBackend(Protocol):
    def runs_on_cpu(self, artifact: Artifact) -> bool: ...

    def machines(self, taken: Sequence[DeviceAssignment]) -> list[Machine]: ...

    def start(self, artifact: Artifact, worker_config: WorkerConfig, progress: Progress) -> WorkerHandle: ...

    def close(self) -> None: ...


class LocalCluster:
    def __init__(self, on_cpu: bool, driver: Driver | None, cpu_fallback: bool) -> None:
        self._on_cpu, self._driver, self._cpu_fallback = on_cpu, driver, cpu_fallback
        self._has_cards = False

    def runs_on_cpu(self, artifact: Artifact) -> bool:
        if self._on_cpu or not (driver := driver_for(artifact, self._driver, self._cpu_fallback)):
            return True
        self._driver, self._has_cards = driver, True
        return False

    def machines(self, taken: Sequence[DeviceAssignment]) -> list[Machine]:
        return [survey(self._driver if self._has_cards else None, taken)]

    def start(self, artifact: Artifact, worker_config: WorkerConfig, progress: Progress) -> WorkerHandle:
        return Worker(
            artifact, worker_config, loader_for(artifact, worker_config.assignments, self._driver, progress)
        )

    def close(self) -> None:
        """Its workers hold all that there is to give back."""


def loader_for(
    artifact: Artifact, assignments: Sequence[DeviceAssignment], driver: Driver | None, progress: Progress
) -> Callable[..., Executor]:
    """For a worker whose stages are all in this process."""
    ordinals = {assignment.card.ordinal for assignment in assignments if assignment.card}
    return partial(
        load_executor,
        artifact,
        on_cpu=not ordinals,
        driver=driver,
        threads=sum(assignment.threads for assignment in assignments if not assignment.card)
        or assignments[0].threads,
        cpu_fallback=False,
        progress=progress,
        ordinals=ordinals,
        sharers=-(-assignments[0].sharers // len(assignments)),
    )
