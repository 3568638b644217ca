"""The RAM tier's memory, and the copies between it and the devices of this process.

A slot holds one page or state: stage after stage, and in each its caches in groups of equal size. The draft's caches
are left out, as they are cheap to compute again.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from infc.artifact.schema.caches import CacheKind
from infc.errors import DeviceError
from infc.runtime.cache.base import PageCopy
from infc.runtime.devices.base import Event
from infc.runtime.executor.rank import Rank
from infc.utils.sizes import format_size

_BLOCK_BYTES = 32 << 20
"""Pinning is slow, so RAM is taken a block at a time, as it fills."""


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
    def __init__(
        self,
        ranks: Sequence[Rank],
        kind: CacheKind,
        slots: int,
        slot_bytes: int,
        allocate_host: Callable[[int, bool], np.ndarray],
    ) -> None:
        self.slots, self.slot_bytes, self._ranks, self._kind = slots, slot_bytes, ranks, kind
        # The pages of a model that has only windows are empty.
        self._allocate_host, self._block_slots = allocate_host, max(1, _BLOCK_BYTES // max(1, slot_bytes))
        self._blocks: list[np.ndarray] = []
        self._queues = [rank.device.copy_queue() for rank in ranks] if slots else []
        self._free_events: list[list[Event]] = []

    def reserve(self, slot: int) -> bool:
        if slot // self._block_slots == len(self._blocks):
            count = min(self._block_slots, self.slots - slot)
            size = count * self.slot_bytes
            try:
                self._blocks.append(
                    self._allocate_host(size or 1, True)[:size].reshape(count, self.slot_bytes)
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
