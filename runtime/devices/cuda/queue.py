"""A card's queue, which is one CUDA stream, and its events."""

from contextlib import ExitStack, suppress

import numpy as np

from infc.runtime.devices.base import Event
from infc.runtime.devices.cuda.driver import MAX_PITCH, CudaError, Driver, host_bytes


class CudaQueue:
    def __init__(self, driver: Driver, context: int, undo: ExitStack) -> None:
        self.driver, self._context, self._undo = driver, context, undo
        self.stream = self.current.create_stream()
        undo.callback(driver.destroy_stream, self.stream)

    @property
    def current(self) -> Driver:
        """The driver, with this card's context made current: each thread has its own, and stages change it."""
        self.driver.set_context(self._context)
        return self.driver

    def sibling(self) -> "CudaQueue":
        """Another stream on this card, which lives as long as this one."""
        return CudaQueue(self.driver, self._context, self._undo)

    def pin(self, size: int, owner: ExitStack, must_pin: bool = False) -> np.ndarray | None:
        """Pinned host memory that lasts as long as `owner`. None if the driver has no more, unless it `must_pin`."""
        try:
            address = self.current.allocate_pinned(size)
        except CudaError as error:
            if must_pin or not error.is_out_of_memory:
                raise
            return None
        owner.callback(self._unpin, address)
        return host_bytes(address, size)

    def _unpin(self, address: int) -> None:
        with suppress(CudaError):
            self.current.free_pinned(address)

    def write(self, address: int, data: np.ndarray, pitch: int | None = None) -> None:
        if not pitch:
            self.current.copy_to_device(address, data.ctypes.data, data.nbytes, self.stream)
        elif pitch <= MAX_PITCH:
            self.current.copy_rows(True, address, pitch, data.ctypes.data, data.shape, self.stream)
        else:
            for index, row in enumerate(data):
                self.write(address + index * pitch, row)

    def read(self, address: int, into: np.ndarray, pitch: int | None = None) -> None:
        if not pitch:
            self.current.copy_to_host(into.ctypes.data, address, into.nbytes, self.stream)
        elif pitch <= MAX_PITCH:
            self.current.copy_rows(False, address, pitch, into.ctypes.data, into.shape, self.stream)
        else:
            for index, row in enumerate(into):
                self.read(address + index * pitch, row)

    def event(self) -> "_CudaEvent":
        handle = self.current.create_event()
        self._undo.callback(self.driver.destroy_event, handle)
        return _CudaEvent(self, handle)

    def wait(self, event: Event) -> None:
        if isinstance(event, _CudaEvent):
            self.current.wait_event(self.stream, event.handle)
        else:
            # A stream cannot wait for the CPU, so the host does. The card still has its earlier steps to run.
            event.synchronize()

    def synchronize(self) -> None:
        self.current.synchronize_stream(self.stream)


class _CudaEvent:
    def __init__(self, queue: CudaQueue, handle: int) -> None:
        self._queue, self.handle = queue, handle

    def record(self) -> None:
        self._queue.current.record_event(self.handle, self._queue.stream)

    def done(self) -> bool:
        return self._queue.current.query_event(self.handle)

    def synchronize(self) -> None:
        self._queue.current.synchronize_event(self.handle)

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, _CudaEvent)
        return self._queue.current.elapsed_milliseconds(earlier.handle, self.handle) / 1000
