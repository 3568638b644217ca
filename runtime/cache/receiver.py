"""Pages and states that a prefill worker has sent, until their request takes them."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from infc.runtime.cache.base import PageCopier, PageName


class KVReceiver:
    """A tier that holds them in this process's memory. Any thread may put and remove."""

    def __init__(self, capacity: int, sender: str) -> None:
        """`sender` stands for the prefill artifact, on which the pages' bytes then depend too."""
        self.capacity, self.sender = capacity, sender
        self.held: dict[PageName, np.ndarray] = {}
        self._used, self._lock = 0, threading.Lock()
        # A slot's memory may be on other machines.
        self._storer = ThreadPoolExecutor(1, "infc-kv-receiver")

    def put(self, name: PageName, data: np.ndarray) -> bool:
        """Keep a page, and say whether there was room."""
        with self._lock:
            if name not in self.held and self._used + len(data) <= self.capacity:
                self.held[name] = data
                self._used += len(data)
            return name in self.held

    def __contains__(self, name: PageName) -> bool:
        return name in self.held

    def remove(self, *names: PageName) -> None:
        with self._lock:
            self._used -= sum(len(self.held.pop(name, ())) for name in names)

    def read(self, name: PageName, ram: PageCopier, slot: int) -> Future[bool]:
        def store() -> bool:
            if (data := self.held.get(name)) is not None:
                ram.store(slot, data)
            return data is not None

        return self._storer.submit(store)

    def close(self) -> None:
        self._storer.shutdown()
