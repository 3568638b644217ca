"""The executor for stages that are actors. Each takes the result of the one before, so only the last is awaited."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, pairwise, repeat
from typing import Any

import numpy as np
import ray

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.program import Program
from infc.artifact.schema.stages import StagePlan, by_stage
from infc.artifact.step import Step, token_words
from infc.errors import InfcError
from infc.runtime.cache.base import PageCopier, PageCopy
from infc.runtime.cluster.actors import SIDE_THREADS, ActorRef, MonitoredActor
from infc.runtime.cluster.files import RemoteArtifact
from infc.runtime.cluster.machines import PlatformFactory
from infc.runtime.devices.base import Device, Platform, StageCards
from infc.runtime.devices.registry import open_device
from infc.runtime.executor.base import StageInfo, input_rows
from infc.runtime.executor.experts.statistics import ExpertStatistics
from infc.runtime.fleet.placement import DeviceAssignment
from infc.runtime.loading.loader import load_stages
from infc.runtime.loading.sizing import LoadPlanner, StageCapacity

_RESERVED_BYTES = 64 << 20
"""RAM is reserved in pieces of this size, as a call for each slot would hold up the steps."""


def load_remote_executor(
    manifest: Manifest,
    platform: Platform,
    actors: Sequence[ActorRef],
    assignments: Sequence[DeviceAssignment],
    overlap: bool,
    **sizes: Any,
) -> "RemoteExecutor":
    """`sizes` are for `LoadPlanner`."""
    planner, planned = LoadPlanner(manifest, **sizes), platform.stages(manifest)
    cards = {stage: each.card for stage, each in zip(planned, assignments, strict=True) if each.card}

    def load() -> RemoteExecutor:
        # A load that ran out of memory has left its devices open.
        _call_each(actors, "unload")
        opened = _call_each(actors, "open", [(stage, cards, overlap) for stage in by_stage(planned)])
        stages, pools = planner.fit(planned, [capacity for own in opened for capacity in own])
        loaded = _call_each(actors, "load", [(planner, stage, pools) for stage in by_stage(stages)])
        draft, words = None, planner.table_words
        for actor, (_, *drafts) in zip(actors, loaded, strict=True):
            if drafts and planner.draft:
                draft = RemoteExecutor(planner.draft, [actor], drafts, pools, words)
        return RemoteExecutor(manifest.program, actors, [infos[0] for infos in loaded], pools, words, draft)

    return planner.retrying(load)


def _call_each(
    actors: Sequence[ActorRef], method: str, arguments: Iterable[tuple[object, ...]] = repeat(())
) -> list[Any]:
    results = [actor.start(method, *own) for actor, own in zip(actors, arguments, strict=False)]
    return list(map(ActorRef.get, actors, results))


class RemoteExecutor:
    def __init__(
        self,
        program: Program,
        actors: Sequence[ActorRef],
        stage_infos: list[StageInfo],
        pools: Mapping[CacheKind, int],
        table_words: int,
        draft: "RemoteExecutor | None" = None,
    ) -> None:
        self.program, self.actors, self.stage_infos, self.pools = program, actors, stage_infos, pools
        self.table_words, self.draft = table_words, draft
        self.step_tokens = min(stage.step_tokens for stage in stage_infos)
        # A step is sent as a copy of its table, so all steps are prepared in one.
        self._table, self._copier_numbers = np.zeros(table_words, np.int32), count()
        self._table_parts = bool(program.window), program.has_states
        self.experts = ExpertStatistics()
        """As the last step brought them."""

    def prepare(
        self, step: Step, logit_rows: Sequence[int] = (), inputs: Mapping[str, np.ndarray] | None = None
    ) -> "RemoteStepHandle":
        values = [rows.tobytes() for rows in input_rows(self.program, step, inputs)]
        words = step.encode(self._table, *self._table_parts)
        return RemoteStepHandle(self, self._table, words, logit_rows, values)

    def page_copier(self, slots: int, kind: CacheKind) -> "RemotePageCopier":
        sizes = [stage.page_bytes(kind) for stage in self.stage_infos]
        return RemotePageCopier(self.actors, next(self._copier_numbers), slots, kind, sizes)

    def expert_statistics(self) -> ExpertStatistics:
        return self.experts

    def check_weights(self) -> None:
        _call_each(self.actors, "check_weights")

    def close(self) -> None:
        """Whoever made the actors ends them."""


@dataclass
class RemoteStepHandle:
    executor: RemoteExecutor
    table: np.ndarray
    words: int
    logit_rows: Sequence[int]
    inputs: list[bytes]

    def set_token(self, row: int, token: int) -> None:
        token_words(self.table)[row] = token

    def submit(self) -> None:
        step: Any = StagePayload(self.table[: self.words].tobytes(), tuple(self.logit_rows), self.inputs)
        is_draft = self.executor.program.task == "draft"
        self._results = [step := actor.start("run", is_draft, step) for actor in self.executor.actors]

    def wait(self) -> list[int]:
        actors = self.executor.actors
        try:
            self._finished: StagePayload = actors[-1].get(self._results[-1])
        except InfcError:
            # The first stage to fail is the cause.
            for actor, result in zip(actors, self._results, strict=True):
                actor.get(result)
            raise
        self.executor.experts = self._finished.experts
        return self._finished.tokens

    def logits(self) -> dict[int, np.ndarray]:
        rows = (np.frombuffer(value, np.float32) for value in self._finished.values)
        return dict(zip(self.logit_rows, rows, strict=False))

    def outputs(self) -> list[np.ndarray]:
        pairs = zip(self._finished.values, self.executor.program.outputs.values(), strict=True)
        return [np.frombuffer(data, np.float32).reshape(-1, value.row_bytes // 4) for data, value in pairs]

    def stage_seconds(self) -> list[float]:
        return self._finished.seconds


@dataclass(frozen=True)
class RemoteCopyBatch:
    actors: Sequence[ActorRef]
    results: list[Any]

    def done(self) -> bool:
        return not (self.results and ray.wait(self.results, num_returns=len(self.results), timeout=0)[1])

    def finish(self) -> None:
        for actor, result in zip(self.actors, self.results, strict=False):
            actor.get(result)


class RemotePageCopier:
    """Each stage keeps its part of a slot in its own machine's RAM. Copies take their turn among its steps."""

    def __init__(
        self, actors: Sequence[ActorRef], number: int, slots: int, kind: CacheKind, sizes: Sequence[int]
    ) -> None:
        self.slots, self.slot_bytes, self._parts = slots, sum(sizes), list(pairwise([0, *accumulate(sizes)]))
        self._actors, self._number, self._reserved = actors, number, 0
        self._call_all("add_copier", slots, kind)

    def _call_all(self, method: str, *arguments: object) -> list[Any]:
        return _call_each(self._actors, method, repeat((self._number, *arguments)))

    def reserve(self, slot: int) -> bool:
        if slot == self._reserved:
            end = min(self.slots, slot + 1 + _RESERVED_BYTES // max(1, self.slot_bytes))
            self._reserved = min(self._call_all("reserve", range(slot, end)))
        return slot < self._reserved

    def load(self, slot: int) -> np.ndarray:
        return np.frombuffer(b"".join(self._call_all("load_slot", slot)), np.uint8)

    def store(self, slot: int, data: np.ndarray) -> None:
        parts = [(self._number, slot, data[start:end].tobytes()) for start, end in self._parts]
        _call_each(self._actors, "store_slot", parts)

    def move(self, copies: Sequence[PageCopy], before_next_step: bool) -> RemoteCopyBatch:
        results = [actor.start("move", self._number, copies) for actor in self._actors if copies]
        return RemoteCopyBatch(self._actors, results)


@dataclass
class StagePayload:
    """A step, as it passes from stage to stage. It holds bytes, which Ray carries far quicker than arrays."""

    table: bytes
    logit_rows: tuple[int, ...]
    values: Sequence[bytes]
    """The next stage's inputs, or after a head the rows of logits."""
    seconds: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    experts: ExpertStatistics = field(default_factory=ExpertStatistics)


class StageActor(MonitoredActor):
    """Holds one stage, on any machine. Its calls run in the order in which the engine made them."""

    def __init__(
        self, artifact: RemoteArtifact, platforms: PlatformFactory, assignments: Sequence[DeviceAssignment]
    ) -> None:
        super().__init__()
        self._artifact, self._platform = artifact, platforms.make(artifact.manifest)
        self._assignments, self._held = assignments, ExitStack()
        self._copiers: dict[int, PageCopier] = {}

    def unload(self) -> None:
        self._held.close()

    def open(self, plans: Sequence[StagePlan], cards: StageCards, overlap: bool) -> list[StageCapacity]:
        self._devices: list[Device] = []
        capacities = []
        for plan, own in zip(plans, self._assignments, strict=True):
            device = open_device(self._platform, self._artifact, plan, cards, own.threads, overlap)
            self._devices.append(self._held.enter_context(closing(device)))
            capacities.append(StageCapacity.of(device, own.sharers)._replace(device=self._named(device.name)))
        return capacities

    def _named(self, device: str) -> str:
        return f"{device} on {self._assignments[0].machine_name}"

    def load(
        self, planner: LoadPlanner, plans: Sequence[StagePlan], pools: Mapping[CacheKind, int]
    ) -> list[StageInfo]:
        """Returns the model's stage, and the draft's if that is here too."""
        threads = self._assignments[0].threads
        self._executor = executor = load_stages(
            self._artifact, planner, plans, self._devices, pools, threads, self._held, True, self.report
        )
        infos = executor.stage_infos + (executor.draft.stage_infos if executor.draft else [])
        return [replace(info, device=self._named(info.device)) for info in infos]

    def run(self, is_draft: bool, step: StagePayload) -> StagePayload:
        executor = self._executor.draft if is_draft else self._executor
        assert executor
        handle, table = executor.idle_handle(), np.frombuffer(step.table, np.int32)
        has_head = executor.stages[0].has_head
        inputs = [np.frombuffer(value, np.float32) for value in step.values]
        handle.table[: len(table)] = table
        handle.begin(len(table), step.logit_rows * has_head, inputs).submit()
        tokens, seconds = handle.wait(), step.seconds + handle.stage_seconds()
        values = [array.tobytes() for array in (handle.logits().values() if has_head else handle.outputs())]
        experts = step.experts + executor.expert_statistics()
        return StagePayload(
            b"" if has_head else step.table, step.logit_rows, values, seconds, tokens, experts
        )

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
