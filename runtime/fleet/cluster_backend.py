"""The interface to the machines on which workers run, and this process as a cluster of one machine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from infc.artifact.reader import Artifact
from infc.runtime.config import EngineConfig
from infc.runtime.devices.base import Platform
from infc.runtime.devices.registry import Driver, select_platform
from infc.runtime.executor.base import Executor
from infc.runtime.fleet.messages import WorkerConfig, WorkerHandle
from infc.runtime.fleet.placement import DeviceAssignment, Machine, survey
from infc.runtime.fleet.worker import Worker
from infc.runtime.loading.loader import load_executor
from infc.utils.progress import Progress


class ClusterBackend(Protocol):
    def platform(self, artifact: Artifact) -> Platform: ...

    def machines(self, taken: Sequence[DeviceAssignment]) -> list[Machine]: ...

    def start(self, artifact: Artifact, config: WorkerConfig, progress: Progress) -> WorkerHandle: ...

    def close(self) -> None: ...


class LocalCluster:
    def __init__(self, config: EngineConfig, driver: Driver | None) -> None:
        self._choice = config.device, driver, config.cpu_fallback
        self._platforms: dict[Artifact, Platform] = {}

    def platform(self, artifact: Artifact) -> Platform:
        if artifact not in self._platforms:
            self._platforms[artifact] = select_platform(artifact, *self._choice)
        return self._platforms[artifact]

    def machines(self, taken: Sequence[DeviceAssignment]) -> list[Machine]:
        return [survey(self._platforms.values(), taken)]

    def start(self, artifact: Artifact, config: WorkerConfig, progress: Progress) -> WorkerHandle:
        load = loader_for(artifact, config.assignments, self.platform(artifact), progress)
        return Worker(artifact, config, load)

    def close(self) -> None:
        """Its workers hold all that there is to give back."""


def loader_for(
    artifact: Artifact, assignments: Sequence[DeviceAssignment], platform: Platform, progress: Progress
) -> Callable[..., Executor]:
    """The function that loads the executor of a worker whose stages are all in this process."""
    ordinals = {each.card.ordinal for each in assignments if each.card}
    threads = sum(each.threads for each in assignments if not each.card) or assignments[0].threads
    sharers = -(-assignments[0].sharers // len(assignments))
    return partial(
        load_executor,
        artifact,
        platform,
        threads=threads,
        progress=progress,
        ordinals=ordinals,
        sharers=sharers,
    )
