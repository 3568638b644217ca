"""A card's queue, which is one CUDA stream, its events, and the upload of weights on several streams at once."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue

import numpy as np

from infc.errors import WeightsChanged
from infc.files.weight_files import WeightFileWatcher
from infc.runtime.devices.base import Event, StoredWeight, host_bytes
from infc.runtime.devices.cuda.driver import MAX_PITCH, CudaError, Driver
from infc.runtime.timeouts import Timeout

_READERS = 4
"""A fast disk needs several reads under way, and one thread hashes more slowly than it delivers."""
_PIECE_BYTES = 16 << 20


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

    def wait(self, seconds: float) -> bool:
        """It polls, since the driver's own waits have no time limit."""
        if self.done():
            return True
        timeout = Timeout(seconds)
        while not self.done():
            if (waited := timeout.elapsed()) > seconds:
                return False
            time.sleep(min(waited / 16, 0.05))
        return True

    def synchronize(self) -> None:
        self._queue.current.synchronize_event(self.handle)

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, _CudaEvent)
        return self._queue.current.elapsed_milliseconds(earlier.handle, self.handle) / 1000


@contextmanager
def uploading(
    device: CudaQueue, weights: Sequence[tuple[StoredWeight, int]], on_loaded: Callable[[int], None]
) -> Iterator[None]:
    """Copies each weight to its address while the block runs, and ends once all have arrived.

    Several threads each read a file, through pinned memory and a stream of their own.
    """
    files: dict[str, list[tuple[StoredWeight, int]]] = {}
    for weight, address in weights:
        files.setdefault(weight.file, []).append((weight, address))
    size = min(_PIECE_BYTES, max((weight.bytes for weight, _ in weights), default=1))
    lanes: SimpleQueue[tuple[CudaQueue, np.ndarray]] = SimpleQueue()

    def copy(listed: list[tuple[StoredWeight, int]], queue: CudaQueue, pinned: np.ndarray) -> None:
        for weight, address in listed:
            data = np.ascontiguousarray(weight.read()).reshape(-1).view(np.uint8)
            for start in range(0, len(data), size):
                piece = pinned[: len(data) - start]
                np.copyto(piece, data[start : start + size])
                queue.write(address + start, piece)
                queue.synchronize()

    def send(listed: list[tuple[StoredWeight, int]]) -> int:
        """A file that changed meanwhile is checked and copied again. Later writes cannot reach the card."""
        lane = lanes.get()
        try:
            while True:
                watch = WeightFileWatcher([listed[0][0].open()])
                copy(listed, *lane)
                with suppress(WeightsChanged):
                    watch.check()
                    return sum(weight.bytes for weight, _ in listed)
        finally:
            lanes.put(lane)

    with ExitStack() as held:
        for _ in range(min(_READERS, len(files))):
            pinned = device.pin(size, held)
            lanes.put((device.sibling(), np.empty(size, np.uint8) if pinned is None else pinned))
        pool = ThreadPoolExecutor(_READERS, "infc-upload")
        held.callback(pool.shutdown, cancel_futures=True)
        sending = [pool.submit(send, listed) for listed in files.values()]
        yield
        for sent in as_completed(sending):
            on_loaded(sent.result())
