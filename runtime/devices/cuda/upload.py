"""Streams weights to a card. Several threads each read a file, through pinned memory and a stream of their own."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue

import numpy as np

from infc.errors import WeightsChanged
from infc.files.weight_files import WeightFileWatcher
from infc.runtime.devices.base import StoredWeight
from infc.runtime.devices.cuda.queue import CudaQueue

_READERS = 4
"""A fast disk needs several reads under way, and one thread hashes more slowly than it delivers."""
_PIECE_BYTES = 16 << 20


@contextmanager
def uploading(
    device: CudaQueue, weights: Sequence[tuple[StoredWeight, int]], on_loaded: Callable[[int], None]
) -> Iterator[None]:
    """Copies each weight to its address while the block runs, and ends once all have arrived."""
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
