"""The actor that holds one stage, on any machine. Its calls run in the order in which the engine made them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

import numpy as np
import ray

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.stages import StagePlan
from infc.runtime.cache.base import PageCopier, PageCopy
from infc.runtime.cluster.actors import SIDE_THREADS, MonitoredActor
from infc.runtime.cluster.files import ArtifactHandle, RemoteArtifact
from infc.runtime.cluster.machines import PlatformFactory
from infc.runtime.devices.base import StageCards
from infc.runtime.devices.registry import open_device
from infc.runtime.executor.base import StageInfo
from infc.runtime.fleet.placement import DeviceAssignment
from infc.runtime.loading.loader import load_stages
from infc.runtime.loading.sizing import LoadPlanner, StageCapacity


@dataclass
class StagePayload:
    """A step, as it passes from stage to stage. It holds bytes, which Ray carries far quicker than arrays."""

    table: bytes
    logit_rows: tuple[int, ...]
    values: Sequence[bytes]
    """The next stage's inputs, or after a head the rows of logits."""
    seconds: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


class StageActor(MonitoredActor):
    def __init__(
        self, handle: ArtifactHandle, platforms: PlatformFactory, assignment: DeviceAssignment
    ) -> None:
        super().__init__()
        self._artifact, self._platform = RemoteArtifact(handle), platforms.make(handle.manifest)
        self._assignment, self._held = assignment, ExitStack()
        self._copiers: dict[int, PageCopier] = {}

    def unload(self) -> None:
        self._held.close()

    def open(self, stage: StagePlan, cards: StageCards, overlap: bool) -> StageCapacity:
        own = self._assignment
        device = open_device(self._platform, self._artifact, stage, cards, own.threads, overlap)
        self._device = self._held.enter_context(closing(device))
        self._name = f"{device.name} on {own.machine_name}"
        return StageCapacity.of(device, own.sharers)._replace(device=self._name)

    def load(self, planner: LoadPlanner, stage: StagePlan, pools: Mapping[CacheKind, int]) -> list[StageInfo]:
        """Returns the model's stage, and the draft's if that is here too."""
        threads = self._assignment.threads
        self._executor = executor = load_stages(
            self._artifact, planner, [stage], [self._device], pools, threads, self._held, True, self.report
        )
        infos = executor.stage_infos + (executor.draft.stage_infos if executor.draft else [])
        return [replace(info, device=self._name) for info in infos]

    def run(self, is_draft: bool, step: StagePayload) -> StagePayload:
        executor = self._executor.draft if is_draft else self._executor
        assert executor
        handle, table = executor.idle_handle(), np.frombuffer(step.table, np.int32)
        has_head, inputs = (
            bool(executor.stages[0].head),
            [np.frombuffer(value, np.float32) for value in step.values],
        )
        handle.table[: len(table)] = table
        handle.begin(len(table), step.logit_rows * has_head, inputs).submit()
        tokens, seconds = handle.wait(), step.seconds + handle.stage_seconds()
        values = [array.tobytes() for array in (handle.logits().values() if has_head else handle.outputs())]
        return StagePayload(b"" if has_head else step.table, step.logit_rows, values, seconds, tokens)

    def check_weights(self) -> None:
        self._executor.check_weights()

    # Its part of each RAM slot.

    def add_copier(self, number: int, slots: int, kind: CacheKind) -> None:
        self._copiers[number] = self._executor.page_copier(slots, kind)

    def move(self, number: int, copies: Sequence[PageCopy]) -> None:
        self._copiers[number].move(copies, before_next_step=False).finish()

    @ray.method(concurrency_group=SIDE_THREADS)
    def reserve(self, number: int, slots: range) -> int:
        """Returns the number of slots that it has memory for."""
        return next((slot for slot in slots if not self._copiers[number].reserve(slot)), slots.stop)

    @ray.method(concurrency_group=SIDE_THREADS)
    def load_slot(self, number: int, slot: int) -> bytes:
        return self._copiers[number].load(slot).tobytes()

    @ray.method(concurrency_group=SIDE_THREADS)
    def store_slot(self, number: int, slot: int, data: bytes) -> None:
        self._copiers[number].store(slot, np.frombuffer(data, np.uint8))
