"""The RAM tier's memory, and the copies between it and the devices.

A slot holds one page or state: stage after stage, and in each its caches in groups of equal size. The draft's caches
stay behind, as they are cheap to compute again.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from infc.artifact.schema.caches import CacheKind
from infc.errors import DeviceError
from infc.runtime.cache.tiers import PageCopy
from infc.runtime.devices.base import Event
from infc.runtime.executor.base import slot_bytes
from infc.utils.sizes import format_size

if TYPE_CHECKING:
    from infc.runtime.executor.local import LocalExecutor

_BLOCK_BYTES = 32 << 20
"""Pinning is slow, so RAM is taken a block at a time, as it fills."""


@dataclass(frozen=True)
class LocalCopyBatch:
    events: list[Event]
    spare: list[list[Event]]

    def done(self) -> bool:
        return all(event.done() for event in self.events)

    def finish(self) -> None:
        for event in self.events:
            event.synchronize()
        self.spare.append(self.events)


class LocalPageCopier:
    def __init__(self, pipeline: "LocalExecutor", slots: int, kind: CacheKind) -> None:
        self.slots, self.slot_bytes, self._pipeline, self._kind = (
            slots,
            slot_bytes(pipeline, kind),
            pipeline,
            kind,
        )
        # The pages of a model that has only windows are empty.
        self._block_slots = max(1, _BLOCK_BYTES // max(1, self.slot_bytes))
        self._blocks: list[np.ndarray] = []
        self._queues = [stage.device.copy_queue() for stage in pipeline.stages] if slots else []
        self._spare_events: list[list[Event]] = []

    def back(self, slot: int) -> bool:
        if slot // self._block_slots == len(self._blocks):
            count = min(self._block_slots, self.slots - slot)
            try:
                size = count * self.slot_bytes
                self._blocks.append(
                    self._pipeline.allocate_host(size or 1, True)[:size].reshape(count, self.slot_bytes)
                )
            except (DeviceError, OSError):
                logging.getLogger("infc").warning(
                    "No more RAM can be pinned, so the RAM cache stays at %s.",
                    format_size(slot * self.slot_bytes),
                )
                return False
        return True

    def load(self, slot: int) -> np.ndarray:
        return self._blocks[slot // self._block_slots][slot % self._block_slots]

    def store(self, slot: int, data: np.ndarray) -> None:
        self.load(slot)[:] = data

    def move(self, copies: Sequence[PageCopy], before_next_step: bool) -> LocalCopyBatch:
        events = self._spare_events.pop() if self._spare_events else [queue.event() for queue in self._queues]
        start = 0
        for stage, queue, event in zip(self._pipeline.stages, self._queues, events, strict=True):
            for group in (group for group in stage.cache_groups if group.kind == self._kind):
                end = start + group.caches * group.page_bytes
                for page, slot, to_device in copies:
                    rows = self.load(slot)[start:end].reshape(group.caches, group.page_bytes)
                    (queue.write if to_device else queue.read)(
                        group.address + page * group.page_bytes, rows, group.pitch
                    )
                start = end
            event.record()
            if before_next_step:
                stage.device.wait(event)
        return LocalCopyBatch(events, self._spare_events)
