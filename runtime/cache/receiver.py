"""Pages and states that a prefill worker has sent, until their request takes them."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from infc.artifact.schema.caches import CacheKind
from infc.runtime.cache.tiers import PageCopier

PageName = tuple[CacheKind, bytes]


class KVReceiver:
    """Any thread may put and drop."""

    def __init__(self, capacity: int, sender: str) -> None:
        """`sender` stands for the prefill artifact, on which the pages' bytes then depend too."""
        self.capacity, self.sender = capacity, sender
        self.held: dict[PageName, np.ndarray] = {}
        self._used, self._lock = 0, threading.Lock()
        # A slot's memory may be on other machines.
        self._storer = ThreadPoolExecutor(1, "infc-inbox")

    def put(self, name: PageName, data: np.ndarray) -> bool:
        """Whether there was room."""
        with self._lock:
            if name not in self.held and self._used + len(data) <= self.capacity:
                self.held[name] = data
                self._used += len(data)
            return name in self.held

    def drop(self, names: Iterable[PageName]) -> None:
        with self._lock:
            self._used -= sum(len(self.held.pop(name, ())) for name in names)

    def read(self, name: PageName, ram: PageCopier, slot: int) -> "Future[bool]":
        def store() -> bool:
            if (data := self.held.get(name)) is not None:
                ram.store(slot, data)
            return data is not None

        return self._storer.submit(store)

    def close(self) -> None:
        self._storer.shutdown()


class ReceiverView:
    """The inbox as one pool sees it."""

    def __init__(self, inbox: KVReceiver, ram: PageCopier, kind: CacheKind, wake: Callable[[], None]) -> None:
        self._inbox, self._ram, self._kind, self._wake = inbox, ram, kind, wake

    def __contains__(self, key: bytes) -> bool:
        return (self._kind, key) in self._inbox.held

    def read(self, key: bytes, slot: int) -> "Future[bool]":
        future = self._inbox.read((self._kind, key), self._ram, slot)
        future.add_done_callback(lambda _: self._wake())
        return future

    def remove(self, key: bytes) -> None:
        self._inbox.drop([(self._kind, key)])
