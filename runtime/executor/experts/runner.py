"""Runs the layers of a card that has an expert cache, in whichever of three ways suits a step.

A small step is one graph, in which the CPU computes the misses while the card computes the hits. For a large one, all
that the card lacks streams into a ring of slots, a layer ahead. A deterministic artifact never lets the CPU compute an
expert, since it rounds in another way, and so fetches a small step's misses once each layer has chosen.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.schema.program import KernelCall
from infc.artifact.schema.stages import StagePlan
from infc.artifact.step import MAX_STEP_TOKENS
from infc.build_cache.check_cache import record_path
from infc.runtime.executor.experts.cache import ExpertCache
from infc.runtime.executor.experts.layout import ExpertLayout
from infc.runtime.executor.experts.mover import ExpertMover, wait_for
from infc.runtime.executor.experts.statistics import ExpertStatistics
from infc.runtime.executor.rank import Rank
from infc.targets.experts import ExpertSizes
from infc.targets.traits import CPU_TRAITS

_RING_LAYERS = 2


@dataclass
class _StepMemory:
    """The pinned memory of a step in flight, and what is needed to count its hits."""

    table: np.ndarray
    choices: np.ndarray
    rows: int = 0
    is_shared: bool = False
    """Whether the CPU computes its misses."""
    cached: np.ndarray | None = None


class ExpertRunner:
    def __init__(self, artifact: Artifact, plan: StagePlan, card: Rank, host: Rank) -> None:
        """It gives both ranks the addresses of their tables. The host's weights must be loaded."""
        manifest, self._card, self._host = artifact.manifest, card, host
        self._layout = layout = ExpertLayout(card.program, host.program, plan.layers)
        self._total, self._is_exact = int(layout.exists.sum()), manifest.deterministic
        self._slots = min(self._total, plan.expert_cache // layout.slot_bytes)
        self._is_complete = self._slots == self._total
        self._ring_layers = 0 if self._is_complete else min(_RING_LAYERS, self._slots // layout.most_experts)
        sizes, size = ExpertSizes.of(manifest.program, plan.layers), self._slots * layout.slot_bytes
        self.miss_seconds = sizes.miss_seconds(size, manifest.planning.machine)
        self.break_even = sizes.break_even(size, manifest.planning.machine)
        """The fewest rows of a step whose experts are streamed."""
        self.step_tokens = (
            MAX_STEP_TOKENS if self._ring_layers or self._is_complete else CPU_TRAITS.max_step_tokens
        )

        stacks = {stack.name: host.host_weights["weight:" + stack.name] for _, stack in layout.stacks}
        self._mover = ExpertMover(card.device, layout, self._slots, stacks)
        reserved = layout.most_experts * (self._is_exact and not self._is_complete)
        file = record_path("experts-v1", (artifact.checksum, plan.layers))
        self.cache = ExpertCache(card.device, layout, self._mover, self._slots, reserved, file)
        self._place_tables()
        self._ring_read = [card.device.event() for _ in range(_RING_LAYERS)]
        self._idle: list[_StepMemory] = []
        self._in_flight: deque[_StepMemory] = deque()
        self._counts = ExpertStatistics(slots=self._slots, experts=self._total)

    def _place_tables(self) -> None:
        card, host, layout, row_bytes = self._card, self._host, self._layout, 4 * self._layout.width
        self._card_table = card.device.allocate(max(1, row_bytes * len(layout.layers)))
        self._host_table = host.device.allocate(max(1, row_bytes * len(layout.stacks)))
        for index, (layer, stack) in enumerate(layout.stacks):
            card.addresses["slots:" + stack.name] = self._mover.address + stack.offset
            card.addresses["places:" + stack.name] = self._card_table + layer * row_bytes
            host.addresses["places:" + stack.name] = self._host_table + index * row_bytes
        # One copy brings back the choices of every layer.
        self._choice_words = max((layer.choices_per_token for layer in layout.layers), default=1)
        self._choices_pitch = 4 * self._choice_words * self.step_tokens
        self._choices = card.device.allocate(max(1, self._choices_pitch * len(layout.layers)))
        for index, each in enumerate(layout.layers):
            card.addresses["buffer:" + each.choices] = self._choices + index * self._choices_pitch
        self._choice_counts = np.array([layer.choices_per_token for layer in layout.layers], int)[:, None]

    def prepare(self) -> None:
        """Makes the segments, and fills the cache."""
        card, host = self._card, self._host
        alone = [call for call in card.body if not _is_for_experts(card, call)]
        parts = [alone] if self._is_complete else self._layout.cut_before_experts(alone)
        is_alone = self._is_complete or self._ring_layers
        self._parts = [card.prepared(calls, self.step_tokens) for calls in parts if is_alone]
        self._lookups = host.prepared(list(_lookup_calls(host)), self.step_tokens)
        if not (self._is_complete or self._is_exact):
            self._shared = [rank.prepared(rank.body, CPU_TRAITS.max_step_tokens) for rank in (host, card)]
        self.cache.start()

    def run(self, rows: int) -> None:
        """Queues the layers. It waits for the card while it streams, so it is not for the engine's thread."""
        card, layout = self._card.device, self._layout
        step = self._idle.pop() if self._idle else self._new_memory()
        self._in_flight.append(step)
        streams = bool(self._ring_layers) and rows >= self.break_even
        step.rows, step.is_shared = rows, not (streams or self._is_exact or self._is_complete)
        if step.is_shared:
            self.cache.take_back()
            host_table = self._begin(step)
            self._host.device.write(self._host_table, host_table)
            card.write(self._card_table, step.table)
            for segment in self._shared:
                segment(rows)
        elif self._is_complete:
            self._lookups(rows)
            self._begin(step)
            if layout.layers:
                card.write(self._card_table, step.table)
            self._parts[0](rows)
        else:
            self._lookups(rows)
            with self.cache.lending(layout.most_experts * (self._ring_layers if streams else 1)):
                self._begin(step)
                (self._stream if streams else self._fetch)(step)
        if layout.layers:
            card.read(self._choices, self._chosen_bytes(step), self._choices_pitch)

    def _new_memory(self) -> _StepMemory:
        allocate, layout = self._card.device.allocate_host, self._layout
        table = allocate(4 * layout.exists.size or 4).view(np.int32)[: layout.exists.size]
        return _StepMemory(
            table.reshape(layout.exists.shape), allocate(self._choices_pitch * len(layout.layers) or 4)
        )

    def _begin(self, step: _StepMemory) -> np.ndarray:
        """Takes the card's table for a step, and returns the CPU's."""
        step.cached, host_table = self.cache.tables()
        step.table[:] = step.cached
        return host_table

    def _chosen_bytes(self, step: _StepMemory) -> np.ndarray:
        shape = len(self._layout.layers), 4 * step.rows * self._choice_words
        return step.choices[: shape[0] * shape[1]].reshape(shape)

    def _into_ring(
        self, step: _StepMemory, layer: int, experts: np.ndarray, part: int
    ) -> list[tuple[int, int]]:
        """Gives some experts the slots of one layer's part of the ring, in the step's table."""
        layout = self._layout
        slots = self._slots - (part + 1) * layout.most_experts + np.arange(len(experts), dtype=np.int32)
        step.table[layer, experts] = layout.places(slots)
        return list(zip((layer * layout.width + experts).tolist(), slots.tolist(), strict=True))

    def _stream(self, step: _StepMemory) -> None:
        card, missing = self._card.device, self._layout.exists & (step.table < 0)
        moves = [
            self._into_ring(step, layer, np.flatnonzero(own), layer % self._ring_layers)
            for layer, own in enumerate(missing)
        ]
        card.write(self._card_table, step.table)
        for event in self._ring_read:
            event.record()
        self._parts[0](step.rows)
        for layer, segment in enumerate(self._parts[1:]):
            last_read = self._ring_read[layer % self._ring_layers]
            for arrival in self._mover.copy(moves[layer], last_read):
                card.wait(arrival)
            segment(step.rows)
            last_read.record()

    def _fetch(self, step: _StepMemory) -> None:
        card, has_chosen = self._card.device, self._ring_read[0]
        self._parts[0](step.rows)
        for index, (layer, segment) in enumerate(zip(self._layout.layers, self._parts[1:], strict=True)):
            chosen = step.choices.view(np.float32)[: step.rows * layer.choices_per_token]
            card.read(self._choices + index * self._choices_pitch, chosen)
            has_chosen.record()
            wait_for(has_chosen)
            experts = np.unique(chosen).astype(int)
            moves = self._into_ring(step, index, experts[step.table[index, experts] < 0], 0)
            for arrival in self._mover.copy(moves, has_chosen):
                card.wait(arrival)
            card.write(self._card_table + 4 * index * self._layout.width, step.table[index])
            segment(step.rows)

    def finish(self) -> None:
        """Counts the oldest step, which has ended. An expert counts once for a step, however many rows chose it."""
        step, layout, counts = self._in_flight.popleft(), self._layout, self._counts
        assert step.cached is not None
        numbers = self._chosen_bytes(step).view(np.float32).astype(np.int32)
        numbers += layout.width * np.arange(len(numbers), dtype=np.int32)[:, None]
        chosen = numbers[np.arange(numbers.shape[1]) < step.rows * self._choice_counts]
        is_chosen = np.zeros(layout.exists.size, bool)
        is_chosen[chosen] = True
        hits = int(np.count_nonzero(is_chosen & (step.cached.ravel() >= 0)))
        misses = int(np.count_nonzero(is_chosen)) - hits
        counts.hits, counts.misses = counts.hits + hits, counts.misses + misses
        counts.computed_on_cpu += misses * step.is_shared
        if not self._is_complete:
            self.cache.observe(chosen, step.rows)
        self._idle.append(step)

    def statistics(self) -> ExpertStatistics:
        cached = int(np.count_nonzero(self.cache.policy.slot_of >= 0))
        return self._counts + ExpertStatistics(cached=cached, bytes_moved=self._mover.bytes_moved)


def _is_for_experts(rank: Rank, call: KernelCall) -> bool:
    names = (argument.removeprefix("mailbox:") for argument in call.arguments)
    return any(name in rank.mailboxes and rank.mailboxes[name].for_experts for name in names)


def _lookup_calls(host: Rank) -> Iterator[KernelCall]:
    """The CPU's calls, but for those from each message about experts to its answer."""
    is_inside = False
    for call in host.body:
        if _is_for_experts(host, call):
            is_inside = not is_inside
        elif not is_inside:
            yield call
