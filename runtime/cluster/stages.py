"""One stage in a process of its own, on any machine. Its calls run in the order in which the engine made them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import ray

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.stages import StagePlan
from infc.runtime.cache.tiers import PageCopy
from infc.runtime.cluster.actors import SIDE, MonitoredActor
from infc.runtime.cluster.files import ArtifactHandle, RemoteArtifact
from infc.runtime.cluster.machines import DriverFactory
from infc.runtime.devices.base import Device
from infc.runtime.devices.cuda.driver import PhysicalCard
from infc.runtime.executor.base import StageInfo
from infc.runtime.executor.page_copier import LocalPageCopier
from infc.runtime.fleet.placement import DeviceAssignment
from infc.runtime.loading.loader import load_stages, open_card, open_cpu, room_of
from infc.runtime.loading.sizing import LoadPlanner, StageCapacity


@dataclass
class StagePayload:
    """A step, as it passes from stage to stage. Only bytes, which Ray carries far quicker than arrays."""

    table: bytes
    logit_rows: tuple[int, ...]
    values: Sequence[bytes] = ()
    """What the stage before gave."""
    seconds: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


class Loaded(NamedTuple):
    model: StageInfo
    draft: StageInfo | None


class StageActor(MonitoredActor):
    _device: Device

    def __init__(self, sent: ArtifactHandle, outfit: DriverFactory, assignment: DeviceAssignment) -> None:
        super().__init__()
        self._artifact, self._outfit, self._seat = RemoteArtifact(sent), outfit, assignment
        self._movers: dict[int, LocalPageCopier] = {}
        self._held = ExitStack()

    # Loading, in the steps of `load_pipeline`.

    def unload(self) -> None:
        self._held.close()

    def open_card(
        self, stage: StagePlan, cards: Mapping[StagePlan, PhysicalCard], overlap: bool
    ) -> int | None:
        """Returns its room, or None for a stage on the CPU."""
        if stage not in cards:
            return None
        driver = self._outfit.driver()
        assert driver
        self._device = self._held.enter_context(
            closing(open_card(self._artifact, driver, stage, cards, overlap))
        )
        return self._device.room

    def open(self, stage: StagePlan) -> StageCapacity:
        if not self._seat.card:
            self._device = open_cpu(self._artifact, stage, self._seat.threads, self._seat.sharers)
            self._held.callback(self._device.close)
        return room_of(self._device)

    def load(self, sizing: LoadPlanner, stage: StagePlan, pools: Mapping[CacheKind, int]) -> Loaded:
        own = load_stages(
            self._artifact,
            sizing,
            [stage],
            [self._device],
            pools,
            self._seat.threads,
            self._held,
            True,
            self.report,
        )
        self._pipeline = own
        return Loaded(own.facts[0], own.draft.facts[0] if own.draft else None)

    # Steps.

    def run(self, is_draft: bool, load: StagePayload) -> StagePayload:
        pipeline = self._pipeline.draft if is_draft else self._pipeline
        assert pipeline
        flight, is_last = pipeline.flight(), bool(pipeline.stages[0].head)
        inputs = [np.frombuffer(value, np.uint8) for value in load.values]
        flight.take_over(np.frombuffer(load.table, np.int32), inputs, load.logit_rows * is_last)
        flight.submit()
        tokens, seconds = flight.wait(), load.seconds + flight.stage_seconds()
        values = [array.tobytes() for array in (flight.logits().values() if is_last else flight.outputs())]
        pipeline.spare_flights.append(flight)
        return (
            StagePayload(b"", (), values, seconds, tokens)
            if is_last
            else StagePayload(load.table, load.logit_rows, values, seconds)
        )

    def check_weights(self) -> None:
        self._pipeline.check_weights()

    # Its part of each RAM slot.

    def add_mover(self, number: int, slots: int, kind: CacheKind) -> None:
        self._movers[number] = self._pipeline.mover(slots, kind)

    def move(self, number: int, copies: Sequence[PageCopy]) -> None:
        self._movers[number].move(copies, before_next_step=False).finish()

    @ray.method(concurrency_group=SIDE)
    def back(self, number: int, slots: range) -> int:
        """Returns the slots that it has memory for."""
        return next((slot for slot in slots if not self._movers[number].back(slot)), slots.stop)

    @ray.method(concurrency_group=SIDE)
    def load_slot(self, number: int, slot: int) -> bytes:
        return self._movers[number].load(slot).tobytes()

    @ray.method(concurrency_group=SIDE)
    def store_slot(self, number: int, slot: int, data: bytes) -> None:
        self._movers[number].store(slot, np.frombuffer(data, np.uint8))
