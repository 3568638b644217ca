"""The executor for stages in this process. One stage passes its values to the next through pinned host memory."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from infc.artifact.schema.caches import CacheKind
from infc.artifact.step import MAX_SEQUENCES, Step, token_words
from infc.errors import DeviceError
from infc.files.weight_files import WeightFileWatcher
from infc.runtime.cache.base import PageCopy
from infc.runtime.devices.base import DriverError, Event
from infc.runtime.executor.base import input_rows, slot_bytes
from infc.runtime.executor.experts.statistics import ExpertStatistics
from infc.runtime.executor.stage import HostRows, Stage, host_allocator
from infc.utils.sizes import format_size

_BLOCK_BYTES = 32 << 20
"""Pinning is slow, so RAM is taken a block at a time, as it fills."""
_STUCK_SECONDS = 2


class _StageStep(NamedTuple):
    """A stage, with the arrays that it reads and writes, and the events around its work."""

    stage: Stage
    inputs: Sequence[np.ndarray]
    outputs: HostRows
    begin: Event
    ends: Sequence[Event]
    """One for each of its devices."""


class LocalStepHandle:
    """The host memory and the events of one step. Its executor uses it for one step after another."""

    def __init__(self, executor: "LocalExecutor") -> None:
        stages, self._watcher, self._last = executor.stages, executor.watcher, executor.stages[-1]
        self._allocate = allocate = executor.allocate_host
        self.in_flight, self.table = False, allocate(4 * executor.table_words).view(np.int32)
        self._tokens, self._logits = allocate(4 * MAX_SEQUENCES).view(np.int32), np.empty((0, 0), np.float32)
        # Single words are far quicker through these than through NumPy.
        self._counts, self._input_tokens = self.table.data, token_words(self.table)
        self._output_tokens = self._tokens.data
        rows = executor.step_tokens
        arrays = [
            [allocate(rows * value.row_bytes).view(np.float32).reshape(rows, -1) for value in values]
            for values in (
                *(stage.inputs for stage in stages),
                () if self._last.has_head else self._last.outputs,
            )
        ]
        self._inputs, self._outputs = arrays[0], arrays[-1]
        self._dispatcher, self._dispatched = executor.dispatcher, Future[None]()
        self._stages = [
            _StageStep(
                stage,
                inputs,
                list(zip(map(stage.address, stage.outputs), outputs, strict=False)),
                stage.device.event(),
                [device.event() for device in stage.devices],
            )
            for stage, (inputs, outputs) in zip(stages, pairwise(arrays), strict=True)
        ]
        self.ends = [end for each in self._stages for end in each.ends]
        self._groups = [each for each in self._stages if each.stage.mailboxes]

    def begin(self, words: int, logit_rows: Sequence[int], inputs: Sequence[np.ndarray]) -> "LocalStepHandle":
        """Take up the step in the first `words` of the table. `inputs` are the first stage's."""
        self._words, self._logit_rows = words, logit_rows
        self._rows, _, self._samples = self._counts[:3]
        if inputs:
            for array, given in zip(self._inputs, inputs, strict=True):
                array[: self._rows] = given.reshape(self._rows, -1)
        if len(logit_rows) > len(self._logits):
            rows, size = 1 << (len(logit_rows) - 1).bit_length(), self._last.outputs[1].row_bytes
            self._logits = self._allocate(rows * size).view(np.float32).reshape(rows, -1)
        return self

    def set_token(self, row: int, token: int) -> None:
        self._input_tokens[row] = token

    def submit(self) -> None:
        self.in_flight = True
        if self._dispatcher:
            self._dispatched = self._dispatcher.submit(self._queue)
        else:
            self._queue()

    def _queue(self) -> None:
        table, previous = self.table[: self._words], None
        try:
            for stage, inputs, outputs, begin, ends in self._stages:
                if previous:
                    for rank in stage.members:
                        rank.device.wait(previous)
                begin.record()
                stage.run(table, self._rows, inputs, outputs)
                if stage.has_head and self._samples:
                    stage.head(self._samples)
                    tokens, logits = stage.outputs
                    stage.device.read(stage.address(tokens), self._tokens[: self._samples])
                    for index, row in enumerate(self._logit_rows):
                        stage.device.read(stage.address(logits) + row * logits.row_bytes, self._logits[index])
                for end in ends:
                    end.record()
                previous = ends[0]
        except BaseException:
            if stage.mailboxes:
                stage.mailboxes.abort()
            raise

    def wait(self) -> list[int]:
        if self._dispatcher:
            self._dispatched.result()
        for group in self._groups:
            group.stage.finish(group.ends)
        # The last stage has waited for all the others.
        self._stages[-1].ends[0].synchronize()
        self.in_flight = False
        self._watcher.check()
        return self._output_tokens[: self._samples].tolist()

    def logits(self) -> dict[int, np.ndarray]:
        return dict(zip(self._logit_rows, self._logits, strict=False)) if self._logit_rows else {}

    def outputs(self) -> list[np.ndarray]:
        return [array[: self._rows] for array in self._outputs]

    def stage_seconds(self) -> list[float]:
        return [each.ends[0].seconds_since(each.begin) for each in self._stages]


class LocalExecutor:
    """An `Executor` for loaded stages. It owns their devices, and closes them."""

    def __init__(
        self,
        stages: Sequence[Stage],
        pools: Mapping[CacheKind, int],
        table_words: int,
        draft: "LocalExecutor | None" = None,
    ) -> None:
        self.stages, self.pools, self.table_words, self.draft = list(stages), pools, table_words, draft
        self.program, self.stage_infos = stages[0].program, [stage.info for stage in stages]
        self.pages, self.step_tokens = pools["pages"], min(stage.info.step_tokens for stage in stages)
        self.allocate_host = host_allocator(stage.device for stage in stages)
        # The model checks every drafted token, so the draft's files are watched with the model's steps.
        watched = [] if self.program.task == "draft" else [*stages, *(draft.stages if draft else ())]
        self._ranks = [rank for stage in watched for rank in stage.ranks]
        self.watcher = WeightFileWatcher(file for rank in self._ranks for file in rank.mapped_files)
        self._table_parts = bool(self.program.window), self.program.has_states
        self._handles: list[LocalStepHandle] = []
        self._experts = [stage.experts for stage in stages if stage.experts]
        self.dispatcher = ThreadPoolExecutor(1, "infc-dispatch") if self._experts else None
        """Queues the steps of stages with an expert cache, which may wait for their card meanwhile."""

    def idle_handle(self) -> LocalStepHandle:
        for handle in self._handles:
            if not handle.in_flight:
                return handle
        self._handles.append(LocalStepHandle(self))
        return self._handles[-1]

    def prepare(
        self, step: Step, logit_rows: Sequence[int] = (), inputs: Mapping[str, np.ndarray] | None = None
    ) -> LocalStepHandle:
        rows = input_rows(self.program, step, inputs) if inputs or self.program.inputs else ()
        handle = self.idle_handle()
        return handle.begin(step.encode(handle.table, *self._table_parts), logit_rows, rows)

    def page_copier(self, slots: int, kind: CacheKind) -> "LocalPageCopier":
        return LocalPageCopier(self, slots, kind)

    def check_weights(self) -> None:
        self.watcher.check_again()
        for experts in self._experts:
            experts.cache.reload()

    def expert_statistics(self) -> ExpertStatistics:
        return sum((experts.statistics() for experts in self._experts), ExpertStatistics())

    def run(self, step: Step, inputs: Mapping[str, np.ndarray] | None = None) -> list[int]:
        """Run one step from start to end."""
        self._last_run = self.prepare(step, (), inputs)
        self._last_run.submit()
        return self._last_run.wait()

    def output(self, name: str) -> np.ndarray:
        """A named output of the last `run`, of a program with no head."""
        return dict(zip(self.program.outputs, self._last_run.outputs(), strict=True))[name].copy()

    def logits(self, sample: int) -> np.ndarray:
        """One row of the raw logits of the last `run`."""
        last = self.stages[-1]
        value = last.outputs[1]
        row = np.empty(value.row_bytes // 4, np.float32)
        last.device.read(last.address(value) + sample * value.row_bytes, row)
        last.device.synchronize()
        return row

    def close(self) -> None:
        stages, self.stages = self.stages, []
        self.watcher.close()
        devices = dict.fromkeys(device for stage in stages for device in reversed(stage.devices))
        # Each driver call would wait for a card that hangs, so only the end of the process frees those.
        if (
            any(stage.mailboxes and stage.mailboxes.has_failed for stage in stages)
            and not self._cards_are_idle()
        ):
            return
        if self.dispatcher:
            self.dispatcher.shutdown()
        for stage in stages:
            stage.close()
        # Any queue may still use the pinned memory of another device.
        for device in devices:
            device.drain()
        for device in reversed(devices):
            device.close()
        for rank in self._ranks:
            rank.mapped_files.clear()
            rank.host_weights.clear()

    def _cards_are_idle(self) -> bool:
        ends = (end for handle in self._handles for end in handle.ends)
        try:
            return all(end.wait(_STUCK_SECONDS) for end in ends)
        except DriverError:
            return True


@dataclass(frozen=True)
class LocalCopyBatch:
    events: list[Event]
    free_events: list[list[Event]]

    def done(self) -> bool:
        return all(event.done() for event in self.events)

    def finish(self) -> None:
        for event in self.events:
            event.synchronize()
        self.free_events.append(self.events)


class LocalPageCopier:
    """The RAM tier's memory, and the copies between it and the devices.

    A slot holds one page or state: stage after stage, and in each its caches in groups of equal size. The draft's
    caches are left out, as they are cheap to compute again.
    """

    def __init__(self, executor: LocalExecutor, slots: int, kind: CacheKind) -> None:
        self.slots, self.slot_bytes, self._kind = slots, slot_bytes(executor, kind), kind
        self._ranks = [rank for stage in executor.stages for rank in stage.ranks if rank.cache_groups]
        self._allocate_host = executor.allocate_host
        # The pages of a model that has only windows are empty.
        self._block_slots = max(1, _BLOCK_BYTES // max(1, self.slot_bytes))
        self._blocks: list[np.ndarray] = []
        self._queues = [rank.device.copy_queue() for rank in self._ranks] if slots else []
        self._free_events: list[list[Event]] = []

    def reserve(self, slot: int) -> bool:
        if slot // self._block_slots == len(self._blocks):
            count = min(self._block_slots, self.slots - slot)
            size = count * self.slot_bytes
            try:
                block = self._allocate_host(size or 1, True)
            except (DeviceError, OSError):
                logging.getLogger("infc").warning(
                    "No more RAM can be pinned, so the RAM cache stays at %s.",
                    format_size(slot * self.slot_bytes),
                )
                return False
            self._blocks.append(block[:size].reshape(count, self.slot_bytes))
        return True

    def load(self, slot: int) -> np.ndarray:
        return self._blocks[slot // self._block_slots][slot % self._block_slots]

    def store(self, slot: int, data: np.ndarray) -> None:
        self.load(slot)[:] = data

    def move(self, copies: Sequence[PageCopy], before_next_step: bool) -> LocalCopyBatch:
        events = self._free_events.pop() if self._free_events else [queue.event() for queue in self._queues]
        start = 0
        for rank, queue, event in zip(self._ranks, self._queues, events, strict=True):
            for group in (group for group in rank.cache_groups if group.kind == self._kind):
                end = start + group.caches * group.page_bytes
                for page, slot, to_device in copies:
                    rows = self.load(slot)[start:end].reshape(group.caches, group.page_bytes)
                    copy = queue.write if to_device else queue.read
                    copy(group.address + page * group.page_bytes, rows, group.pitch)
                start = end
            event.record()
            if before_next_step:
                rank.device.wait(event)
        return LocalCopyBatch(events, self._free_events)
