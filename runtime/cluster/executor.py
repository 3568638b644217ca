"""A pipeline whose stages are actors. Each takes the one before's result, so the engine waits only for the last."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, pairwise
from typing import Any

import numpy as np
import ray

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.program import Program
from infc.artifact.step import Step, token_words
from infc.errors import InfcError
from infc.runtime.cache.tiers import PageCopy
from infc.runtime.cluster.actors import ActorRef
from infc.runtime.cluster.stages import Loaded, StagePayload
from infc.runtime.executor.base import StageInfo
from infc.runtime.fleet.placement import DeviceAssignment
from infc.runtime.loading.sizing import LoadPlanner, stages_of

_BACKED_BYTES = 64 << 20
"""RAM is asked for in pieces of this size, as a call for each slot would hold up the steps."""


def load_remote_executor(
    manifest: Manifest,
    hosts: Sequence[ActorRef],
    assignments: Sequence[DeviceAssignment],
    *,
    max_batch: int,
    kv_memory: int | None,
    with_draft: bool,
    scheduled: bool,
    overlap: bool,
) -> "RemoteExecutor":
    sizing = LoadPlanner(manifest, max_batch, kv_memory, None, with_draft, scheduled)
    return sizing.retrying(lambda: _load(sizing, hosts, assignments, overlap))


def _load(
    sizing: LoadPlanner, hosts: Sequence[ActorRef], assignments: Sequence[DeviceAssignment], overlap: bool
) -> "RemoteExecutor":
    manifest = sizing.manifest
    # What a load that ran out of memory has left.
    _ask_each(hosts, "unload", [()] * len(hosts))
    planned = stages_of(manifest, not any(assignment.card for assignment in assignments))
    cards = {
        stage: assignment.card
        for stage, assignment in zip(planned, assignments, strict=True)
        if assignment.card
    }
    stages = sizing.split(
        planned, _ask_each(hosts, "open_card", [(stage, cards, overlap) for stage in planned])
    )
    rooms = _ask_each(hosts, "open", [(stage,) for stage in stages])
    named = [
        room._replace(device=_on(room.device, assignment))
        for room, assignment in zip(rooms, assignments, strict=True)
    ]
    stages, pools = sizing.fit(stages, named)
    loaded: list[Loaded] = _ask_each(hosts, "load", [(sizing, stage, pools) for stage in stages])
    draft = None
    for host, each in zip(hosts, loaded, strict=True):
        if each.draft and sizing.draft:
            draft = RemoteExecutor(sizing.draft, [host], [each.draft], pools, sizing.words, is_draft=True)
    facts = [replace(each.model, device=room.device) for each, room in zip(loaded, named, strict=True)]
    return RemoteExecutor(manifest.program, hosts, facts, pools, sizing.words, draft)


def _on(device: str, assignment: DeviceAssignment) -> str:
    return f"{device} on {assignment.machine_name}"


def _ask_each(hosts: Sequence[ActorRef], method: str, arguments: Sequence[tuple[object, ...]]) -> list[Any]:
    results = [host.start(method, *own) for host, own in zip(hosts, arguments, strict=True)]
    return list(map(ActorRef.get, hosts, results))


class RemoteExecutor:
    def __init__(
        self,
        program: Program,
        hosts: Sequence[ActorRef],
        facts: list[StageInfo],
        pools: Mapping[CacheKind, int],
        table_words: int,
        draft: "RemoteExecutor | None" = None,
        is_draft: bool = False,
    ) -> None:
        self.program, self.hosts, self.facts, self.pools = program, hosts, facts, pools
        self.table_words, self.draft, self.is_draft = table_words, draft, is_draft
        self.step_tokens = min(stage.step_tokens for stage in facts)
        self.spare_flights: list[RemoteStepHandle] = []
        self._mover_numbers = count()

    def flight(self) -> "RemoteStepHandle":
        return self.spare_flights.pop() if self.spare_flights else RemoteStepHandle(self)

    def mover(self, slots: int, kind: CacheKind) -> "RemotePageCopier":
        return RemotePageCopier(self, next(self._mover_numbers), slots, kind)

    def check_weights(self) -> None:
        _ask_each(self.hosts, "check_weights", [()] * len(self.hosts))

    def close(self) -> None:
        """Whoever made the actors ends them."""


class RemoteStepHandle:
    _landed: StagePayload

    def __init__(self, pipeline: RemoteExecutor) -> None:
        self._pipeline, self._table = pipeline, np.zeros(pipeline.table_words, np.int32)

    def prepare(self, step: Step, logit_rows: Sequence[int] = ()) -> None:
        program = self._pipeline.program
        self._words = step.encode(self._table, bool(program.window), program.has_states)
        self._logit_rows = tuple(logit_rows)

    def fill(self, row: int, token: int) -> None:
        token_words(self._table)[row] = token

    def submit(self) -> None:
        load: Any = StagePayload(self._table[: self._words].tobytes(), self._logit_rows)
        self._results = [
            load := host.start("run", self._pipeline.is_draft, load) for host in self._pipeline.hosts
        ]

    def wait(self) -> list[int]:
        hosts, results = self._pipeline.hosts, self._results
        try:
            self._landed = hosts[-1].get(results[-1])
        except InfcError:
            # The first stage to fail is the cause.
            for host, result in zip(hosts, results, strict=True):
                host.get(result)
            raise
        self._results = []
        return self._landed.tokens

    def logits(self) -> dict[int, np.ndarray]:
        rows = (np.frombuffer(value, np.float32) for value in self._landed.values)
        return dict(zip(self._logit_rows, rows, strict=True))

    def stage_seconds(self) -> list[float]:
        return self._landed.seconds


@dataclass(frozen=True)
class RemoteCopyBatch:
    hosts: Sequence[ActorRef]
    results: list[Any]

    def done(self) -> bool:
        return not (self.results and ray.wait(self.results, num_returns=len(self.results), timeout=0)[1])

    def finish(self) -> None:
        for host, result in zip(self.hosts, self.results, strict=False):
            host.get(result)


class RemotePageCopier:
    """Each stage keeps its part of a slot in its own machine's RAM. Copies take their turn among its steps."""

    def __init__(self, pipeline: RemoteExecutor, number: int, slots: int, kind: CacheKind) -> None:
        sizes = [pipeline.program.page_bytes(*stage.layers, kind) for stage in pipeline.facts]
        self.slots, self.slot_bytes, self._parts = (
            slots,
            sum(sizes),
            list(pairwise(accumulate(sizes, initial=0))),
        )
        self._hosts, self._number, self._backed = pipeline.hosts, number, 0
        self._ask_all("add_mover", slots, kind)

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        return _ask_each(self._hosts, method, [(self._number, *arguments)] * len(self._hosts))

    def back(self, slot: int) -> bool:
        if slot == self._backed:
            end = min(self.slots, slot + 1 + _BACKED_BYTES // max(1, self.slot_bytes))
            self._backed = min(self._ask_all("back", range(slot, end)))
        return slot < self._backed

    def load(self, slot: int) -> np.ndarray:
        return np.frombuffer(b"".join(self._ask_all("load_slot", slot)), np.uint8)

    def store(self, slot: int, data: np.ndarray) -> None:
        parts = [(self._number, slot, data[start:end].tobytes()) for start, end in self._parts]
        _ask_each(self._hosts, "store_slot", parts)

    def move(self, copies: Sequence[PageCopy], before_next_step: bool) -> RemoteCopyBatch:
        return RemoteCopyBatch(
            self._hosts, [host.start("move", self._number, copies) for host in self._hosts if copies]
        )
