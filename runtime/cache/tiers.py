"""The index of cached pages. It knows which tier holds each key, and decides every move between the tiers.

Pages leave the devices for RAM slots when they are evicted. With a disk, a request's pages also pass through
RAM to the disk as soon as it ends, so that a killed process loses next to nothing.

Copies between devices and RAM run in the order they were queued, so they need no locks among themselves. The
disk's threads and the kernels do not follow that order: the disk gets a slot only once the slot's last copy is
done, and a step waits for the copies out of any page that it will write.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice

from infc.artifact.schema.caches import CacheKind
from infc.runtime.cache.base import CacheTier, CopyBatch, PageCopier, PageCopy, WritableTier
from infc.runtime.cache.pool import PagePool

MAX_COPIES = 64
"""The most pages on their way in one direction. It bounds how long a step can wait behind copies."""


class TieredCache:
    """The pages of one pool, in every tier. Only the engine's thread may use it."""

    def __init__(
        self,
        kind: CacheKind,
        pages: int,
        copier: PageCopier,
        disk: WritableTier | None,
        receiver: CacheTier | None,
        wake: Callable[[], None],
    ) -> None:
        """The `receiver` holds what a prefill worker has computed. Any thread calls `wake` when there is news."""
        self.pool, self.disk, self._kind, self._copier, self._wake = PagePool(pages), disk, kind, copier, wake
        self._sources = [source for source in (receiver, disk) if source]
        self.in_ram: OrderedDict[bytes, int] = OrderedDict()
        """Slots by key, the longest unused first."""
        self.counts: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        self.evictions: Counter[str] = Counter()
        """Pages by tier, as are the hits."""
        self._origins: dict[bytes, str] = {}
        """The tier of each page that was fetched, until a request takes it."""
        self.arriving: dict[bytes, int] = {}
        """The page of each key that is being copied to the devices."""
        self._pinned: set[bytes] = set()
        """Keys that a lookup has found, which keep their slots until they are restored."""
        self._unsaved: OrderedDict[bytes, None] = OrderedDict()
        """Keys that wait to be written to the disk."""
        self._deleted: deque[bytes] = deque()
        self._free_slots: list[int] = []
        self._reserved, self._slots = 0, copier.slots

        self._copies: list[PageCopy] = []
        self._callbacks: list[Callable[[], None]] = []
        self._batches: deque[tuple[CopyBatch, list[Callable[[], None]]]] = deque()
        self._batches_done = 0
        self._slot_batch: dict[int, int] = {}
        self._page_batch: dict[int, int] = {}
        """The number of the last batch that copies out of a page."""
        self._step_must_wait = self._has_evicted = False

        self._reading: dict[bytes, tuple[int, Future[bool], CacheTier]] = {}
        self._writing: dict[int, tuple[bytes, Future[bool] | None]] = {}
        """By slot. There is no future until the page has reached the slot."""

    @property
    def capacity(self) -> int:
        return self.pool.size + self._slots

    # What the scheduler asks for.

    def take(self) -> int:
        """Allocate an available page, for the next step to write."""
        page = self._take_page()
        self._step_must_wait |= self._page_batch.get(page, 0) > self._batches_done
        return page

    def pin(self, keys: Iterable[bytes]) -> None:
        """Keep in RAM the run of these keys that some tier holds."""
        for key in keys:
            if key in self.in_ram:
                self.in_ram.move_to_end(key)
            elif key not in self.pool.by_key and not self._source_of(key):
                return
            self._pinned.add(key)

    def holds(self, key: bytes) -> bool:
        is_in_memory = key in self.pool.by_key or key in self.in_ram or key in self.arriving
        return is_in_memory or bool(self._source_of(key))

    def _source_of(self, key: bytes) -> CacheTier | None:
        for source in self._sources:
            if (self._kind, key) in source:
                return source
        return None

    def share(self, key: bytes) -> int:
        self._pinned.discard(key)
        self.hits[self._origins.pop(key, "device")] += 1
        return self.pool.share(key)

    def fetch(self, keys: Sequence[bytes]) -> bool:
        """Start to bring back a run of keys, and say whether the first is worth waiting for."""
        for key in keys:
            if key in self.pool.by_key or key in self.arriving or key in self._reading:
                continue
            if key in self.in_ram:
                started = len(self.arriving) < MAX_COPIES and self.pool.available and self._restore(key)
            elif source := self._source_of(key):
                started = len(self._reading) < MAX_COPIES and self._read(source, key, urgent=key is keys[0])
            else:
                return key is not keys[0]
            if not started:
                return key is not keys[0] or self.is_moving
        return True

    def release(self, pages: Sequence[int], keys: Sequence[bytes]) -> None:
        """Release a sequence's pages. Its last is evicted first, since a page is no use without those before it."""
        self._pinned.difference_update(keys)
        for page in reversed(pages):
            self.pool.release(page)
        for key in reversed(keys[: len(pages)] if self.disk else ()):
            if key in self.pool.by_key:
                self._unsaved[key] = None
                self._unsaved.move_to_end(key)

    def forget(self, keys: Iterable[bytes]) -> None:
        """Remove keys from every tier, even while their pages are being moved."""
        for key in keys:
            self.pool.forget(key)
            self.arriving.pop(key, None)
            self._origins.pop(key, None)
            self._unsaved.pop(key, None)
            if (slot := self.in_ram.pop(key, None)) is not None and slot not in self._writing:
                self._free_slots.append(slot)
            for source in self._sources:
                source.remove((self._kind, key))

    # What the engine's loop calls.

    @property
    def is_moving(self) -> bool:
        return bool(self._copies or self._callbacks or self._batches or self._reading or self._writing)

    def flush(self) -> None:
        """Start the copies that were asked for. It must come between scheduling a step and submitting it."""
        if self._has_evicted:
            self._save_ahead()
        while self._deleted:
            self._save_again(self._deleted.popleft())
        if self._unsaved:
            self._write_behind()
        if self._copies or self._callbacks or self._step_must_wait:
            self._batches.append((self._copier.move(self._copies, self._step_must_wait), self._callbacks))
            self._copies, self._callbacks, self._step_must_wait = [], [], False

    def poll(self) -> bool:
        """Take note of finished moves, and say whether there were any."""
        changed = False
        while self._batches and self._batches[0][0].done():
            changed = self.finish_batch()
        for key in [key for key, (_, future, _) in self._reading.items() if future.done()]:
            changed = True
            self._finish_read(key)
        for slot in [slot for slot, (_, future) in self._writing.items() if future and future.done()]:
            changed = True
            self._finish_write(slot)
        return changed

    def finish_batch(self) -> bool:
        """Wait for the oldest copies, if there are any."""
        if not self._batches:
            return False
        batch, callbacks = self._batches.popleft()
        batch.finish()
        self._batches_done += 1
        for callback in callbacks:
            callback()
        return True

    # Devices and RAM.

    def _take_page(self) -> int:
        page, evicted = self.pool.take()
        if evicted:
            self.evictions["device"] += 1
            self._origins.pop(evicted, None)
        if evicted and self._slots:
            self._has_evicted = True
            self._save(evicted, page)
        if evicted and evicted not in self.in_ram:
            self._unsaved.pop(evicted, None)
        return page

    def _take_slot(self, for_disk: bool = False, urgent: bool = False) -> int | None:
        def usable(slot: int) -> bool:
            return slot not in self._writing and not (for_disk and self._is_copying(slot))

        if self._free_slots and usable(self._free_slots[-1]):
            return self._free_slots.pop()
        if self._reserved < self._slots:
            if self._copier.reserve(self._reserved):
                self._reserved += 1
                return self._reserved - 1
            self._slots = self._reserved
        for keep_pinned in (True, False)[: 1 + urgent]:
            for key, slot in self.in_ram.items():
                if usable(slot) and not (keep_pinned and key in self._pinned):
                    del self.in_ram[key]
                    self.evictions["ram"] += 1
                    if key not in self.pool.by_key:
                        self._unsaved.pop(key, None)
                        self._origins.pop(key, None)
                    return slot
        return None

    def _is_copying(self, slot: int) -> bool:
        return self._slot_batch.get(slot, 0) > self._batches_done

    def _queue(self, copy: PageCopy) -> None:
        self._copies.append(copy)
        self._slot_batch[copy.slot] = self._batches_done + len(self._batches) + 1
        if not copy.to_device:
            self._page_batch[copy.page] = self._slot_batch[copy.slot]

    def _save(self, key: bytes, page: int) -> None:
        if key in self.in_ram:
            self.in_ram.move_to_end(key)
        elif key not in self._reading and (slot := self._take_slot()) is not None:
            self.in_ram[key] = slot
            self._queue(PageCopy(page, slot, to_device=False))

    def _save_ahead(self) -> None:
        """Copy the pages that will be evicted next, so that no step has to wait for them."""
        self._has_evicted = False
        for page in islice(self.pool.idle, min(2 * MAX_COPIES, self._slots // 8)):
            if (key := self.pool.key_of[page]) not in self.in_ram:
                self._save(key, page)

    def _restore(self, key: bytes) -> bool:
        # The page that makes room must not be saved over the one that is coming.
        self._pinned.add(key)
        self.arriving[key] = page = self._take_page()
        self._pinned.discard(key)
        self._queue(PageCopy(page, self.in_ram[key], to_device=True))
        self._callbacks.append(partial(self._finish_restore, key, page))
        return True

    def _finish_restore(self, key: bytes, page: int) -> None:
        if self.arriving.get(key) == page:
            del self.arriving[key]
            self.pool.publish(page, key)
            self.counts["restored"] += 1
            self._origins.setdefault(key, "ram")
        self.pool.release(page)

    # RAM and disk.

    def _wake_after(self, future: Future[bool]) -> Future[bool]:
        future.add_done_callback(lambda _: self._wake())
        return future

    def _read(self, source: CacheTier, key: bytes, urgent: bool) -> bool:
        if (slot := self._take_slot(for_disk=True, urgent=urgent)) is None:
            return False
        self._pinned.add(key)
        future = source.read((self._kind, key), self._copier, slot)
        self._reading[key] = slot, self._wake_after(future), source
        return True

    def _finish_read(self, key: bytes) -> None:
        slot, future, source = self._reading.pop(key)
        if not (future.result() and (self._kind, key) in source):
            source.remove((self._kind, key))
            self._free_slots.append(slot)
        elif source is self.disk:
            self.in_ram[key], self._origins[key] = slot, "disk"
            self.counts["read"] += 1
        else:
            self.in_ram[key], self._origins[key] = slot, "prefill"
            source.remove((self._kind, key))

    def _write_behind(self) -> None:
        assert self.disk
        # Half of the slots are always left for reads.
        while self._unsaved and len(self._writing) < max(1, min(MAX_COPIES, self._slots // 2)):
            key, _ = self._unsaved.popitem(last=False)
            if (self._kind, key) in self.disk:
                self._callbacks.append(partial(self._touch, key))
                continue
            if key in self.pool.by_key:
                self._save(key, self.pool.by_key[key])
            if (slot := self.in_ram.get(key)) is None and self.is_moving:
                self._unsaved[key] = None
                self._unsaved.move_to_end(key, last=False)
                return
            if slot is not None and slot not in self._writing:
                self._writing[slot] = key, None
                self._callbacks.append(partial(self._write, key, slot))

    def _touch(self, key: bytes) -> None:
        """Refresh a key's file, or save it again if the writes before this have evicted it."""
        assert self.disk
        if (self._kind, key) in self.disk:
            self.disk.touch((self._kind, key), partial(self._on_deleted, key))
        elif key in self.pool.by_key:
            self._unsaved[key] = None

    def _on_deleted(self, key: bytes) -> None:
        self._deleted.append(key)
        self._wake()

    def _save_again(self, key: bytes) -> None:
        assert self.disk
        self.disk.remove((self._kind, key))
        if key in self.pool.by_key:
            self._unsaved[key] = None

    def _write(self, key: bytes, slot: int) -> None:
        assert self.disk
        if self.in_ram.get(key) == slot:
            future = self.disk.write((self._kind, key), self._copier, slot)
            self._writing[slot] = key, self._wake_after(future)
        else:
            self._finish_write(slot)

    def _finish_write(self, slot: int) -> None:
        assert self.disk
        key, future = self._writing.pop(slot)
        if future and not future.result():
            self.disk.remove((self._kind, key))
        if self.in_ram.get(key) != slot:
            self._free_slots.append(slot)


class TieredCacheGroup:
    """The caches of several pools, as the engine's loop sees one."""

    def __init__(self, members: Sequence[TieredCache]) -> None:
        self._members = members

    @property
    def is_moving(self) -> bool:
        return any(cache.is_moving for cache in self._members)

    def flush(self) -> None:
        for cache in self._members:
            cache.flush()

    def poll(self) -> bool:
        return sum(cache.poll() for cache in self._members) > 0

    def finish_batch(self) -> bool:
        return any(cache.finish_batch() for cache in self._members)
