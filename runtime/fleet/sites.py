"""Where workers run: what a fleet needs of a cluster, and this process as a cluster of one machine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from infc.artifact.reader import Artifact
from infc.progress import Progress
from infc.runtime.devices.driver import Driver
from infc.runtime.fleet.letters import AnyWorker, Charter
from infc.runtime.fleet.placement import Machine, Seat, survey
from infc.runtime.fleet.worker import Worker
from infc.runtime.loading import driver_for, load_pipeline
from infc.runtime.protocols import AnyPipeline

DriverMaker = Callable[[Sequence[Artifact]], Driver]
"""Called on each machine, with each worker's artifact."""


class Site(Protocol):
    def runs_on_cpu(self, artifact: Artifact) -> bool: ...

    def machines(self, taken: Sequence[Seat]) -> list[Machine]: ...

    def start(self, artifact: Artifact, charter: Charter, progress: Progress) -> AnyWorker: ...

    def close(self) -> None: ...


class ThisProcess:
    def __init__(self, on_cpu: bool, driver: Driver | None, cpu_fallback: bool) -> None:
        self._on_cpu, self._driver, self._cpu_fallback = on_cpu, driver, cpu_fallback
        self._has_cards = False

    def runs_on_cpu(self, artifact: Artifact) -> bool:
        if self._on_cpu or not (driver := driver_for(artifact, self._driver, self._cpu_fallback)):
            return True
        self._driver, self._has_cards = driver, True
        return False

    def machines(self, taken: Sequence[Seat]) -> list[Machine]:
        return [survey(self._driver if self._has_cards else None, taken)]

    def start(self, artifact: Artifact, charter: Charter, progress: Progress) -> AnyWorker:
        return Worker(artifact, charter, loader_for(artifact, charter.seats, self._driver, progress))

    def close(self) -> None:
        """Its workers hold all that there is to give back."""


def loader_for(
    artifact: Artifact, seats: Sequence[Seat], driver: Driver | None, progress: Progress
) -> Callable[..., AnyPipeline]:
    """For a worker whose stages are all in this process."""
    ordinals = {seat.card.ordinal for seat in seats if seat.card}
    return partial(
        load_pipeline,
        artifact,
        on_cpu=not ordinals,
        driver=driver,
        threads=sum(seat.threads for seat in seats if not seat.card) or seats[0].threads,
        cpu_fallback=False,
        progress=progress,
        ordinals=ordinals,
        sharers=-(-seats[0].sharers // len(seats)),
    )
