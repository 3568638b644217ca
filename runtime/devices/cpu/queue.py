"""The CPU's queue, which is a thread that does its work in order, and its events."""

import ctypes
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import numpy as np

from infc.runtime.devices.base import Event

_copy = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.pythonapi)
)
"""A `memmove` that keeps the GIL, which would take far longer to win back than a step's table takes to copy."""


def _rows_at(address: int, like: np.ndarray, pitch: int) -> np.ndarray:
    memory = (ctypes.c_uint8 * (pitch * len(like))).from_address(address)
    return np.ndarray(like.shape, np.uint8, memoryview(memory), strides=(pitch, 1))


class CpuQueue:
    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.put = self._work.put
        self.fault: Exception | None = None
        self._thread = threading.Thread(target=self._serve, name="infc-cpu", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while work := self._work.get():
            try:
                work()
            except Exception as fault:
                self.fault = fault

    def write(self, address: int, data: np.ndarray, pitch: int | None = None) -> None:
        if pitch:
            self.put(partial(np.copyto, _rows_at(address, data, pitch), data))
        else:
            self.put(lambda: _copy(address, data.ctypes.data, data.nbytes))

    def read(self, address: int, into: np.ndarray, pitch: int | None = None) -> None:
        if pitch:
            self.put(partial(np.copyto, into, _rows_at(address, into, pitch)))
        else:
            self.put(lambda: _copy(into.ctypes.data, address, into.nbytes))

    def event(self) -> "_CpuEvent":
        return _CpuEvent(self)

    def wait(self, event: Event) -> None:
        self.put(event.waiter() if isinstance(event, _CpuEvent) else event.synchronize)

    def synchronize(self) -> None:
        event = self.event()
        event.record()
        event.synchronize()

    def stop(self) -> None:
        self.put(None)
        self._thread.join()


class _CpuEvent:
    """Each record is a lock, which the queue releases when it gets there."""

    def __init__(self, queue: CpuQueue) -> None:
        self._queue, self._lock, self._time = queue, threading.Lock(), 0.0

    def record(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()
        self._queue.put(partial(self._signal, self._lock))

    def _signal(self, lock: threading.Lock) -> None:
        self._time = time.perf_counter()
        lock.release()

    def waiter(self) -> Callable[[], None]:
        return partial(self._wait_for, self._lock)

    def _wait_for(self, lock: threading.Lock) -> None:
        with lock:
            if self._queue.fault:
                raise self._queue.fault

    def done(self) -> bool:
        return not self._lock.locked()

    def wait(self, seconds: float) -> bool:
        if is_done := (lock := self._lock).acquire(timeout=seconds):
            lock.release()
        return is_done

    def synchronize(self) -> None:
        self._wait_for(self._lock)

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, _CpuEvent)
        return self._time - earlier._time
