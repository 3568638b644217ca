"""The CPU as a device: an artifact's shared library, run by its own thread pool."""

import ctypes
import mmap
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_int, c_size_t, c_void_p
from functools import partial

import numpy as np

from infc.artifact.formats import round_up
from infc.artifact.manifest import CpuLibrary
from infc.artifact.reader import Artifact
from infc.errors import DeviceError
from infc.runtime.devices.base import BoundCall, Pace
from infc.runtime.devices.cpu_queue import CpuQueue
from infc.runtime.devices.processor import physical_memory, processor_features

_NO_RESERVE = 0x4000
_HUGE_FROM = 32 << 20
_LOADED: dict[str, ctypes.CDLL] = {}
"""By content. Each stays loaded, and keeps its descriptor, until the process ends."""


def usable_libraries(artifact: Artifact) -> list[CpuLibrary]:
    """The builds that this processor can run, the fastest first."""
    libraries = artifact.manifest.cpu.libraries
    usable = [
        library
        for library in libraries
        if library.machine == platform.machine() and processor_features().issuperset(library.features)
    ]
    if not usable:
        raise DeviceError(
            f"The artifact's CPU kernels are for {libraries[0].machine}, and this machine is "
            f"{platform.machine()}. Compile it on a machine like this one."
        )
    return usable


def _load(artifact: Artifact, name: str) -> ctypes.CDLL:
    """The loader knows a library by its path, so it would give an artifact that was rebuilt the old kernels."""
    path, content = artifact.file(name), artifact.manifest.files[name].sha256
    if content not in _LOADED:
        _LOADED[content] = ctypes.CDLL(f"/proc/self/fd/{os.open(path, os.O_RDONLY)}")
    return _LOADED[content]


class CpuDevice(CpuQueue):
    is_card = False
    pace = Pace(15e9, 8)
    step_tokens = 512

    def __init__(
        self, artifact: Artifact, threads: int, room: int | None = None, library: CpuLibrary | None = None
    ) -> None:
        library = library or usable_libraries(artifact)[0]
        self.name = f"cpu ({library.name})"
        self.room = room or physical_memory()
        try:
            self._library = _load(artifact, library.file)
        except OSError as error:
            raise DeviceError(
                f"The CPU kernels do not load: {error}. Compile the artifact on this machine."
            ) from None
        self._library.infc_open.argtypes, self._library.infc_open.restype = (
            [c_int, c_void_p, c_size_t],
            c_void_p,
        )
        self._library.infc_run.argtypes = [c_void_p, c_void_p, c_int, c_void_p, c_void_p]
        self._library.infc_close.argtypes = [c_void_p]
        self._held: dict[int, np.ndarray] = {}
        kernels = artifact.manifest.cpu.kernels.values()
        own = round_up(max(kernel.thread_scratch_bytes for kernel in kernels), 64)
        self._shared = self.allocate(self.step_tokens * max(kernel.row_scratch_bytes for kernel in kernels))
        self._pool = self._library.infc_open(threads, self.allocate(threads * own), own)
        super().__init__()
        self._queues: list[CpuQueue] = [self]

    def trial_rows(self, kernel: str) -> list[int]:
        return [1, 8, 70]

    def footprint(self, size: int) -> int:
        return size

    def allocate(self, size: int) -> int:
        return self.place(self.host_array(size))

    def place(self, data: np.ndarray) -> int:
        # Kernels read a mapped file where it lies.
        data = np.ascontiguousarray(data)
        self._held[data.ctypes.data] = data
        self.room -= data.nbytes
        return data.ctypes.data

    def free(self, address: int) -> None:
        self.room += self._held.pop(address).nbytes

    def host_array(self, size: int) -> np.ndarray:
        # Pages take memory only once they are written, so a large pool costs nothing until it is used.
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
        if size >= _HUGE_FROM:
            # Attention reads a few kilobytes from each KV page, and would wait for the TLB at every one.
            with suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)

    def segment(self, table: int, calls: Sequence[BoundCall]) -> "_Segment":
        arguments = [np.array(call.addresses, np.uintp) for call in calls]
        functions = [ctypes.cast(self._library[call.kernel], c_void_p).value for call in calls]
        listing = np.array([functions, [each.ctypes.data for each in arguments]], np.uintp).T.copy()
        return _Segment(self, table, listing, arguments)

    def side_queue(self) -> CpuQueue:
        self._queues.append(queue := CpuQueue())
        return queue

    def drain(self) -> None:
        while self._queues:
            self._queues.pop().stop()

    def close(self) -> None:
        self.drain()
        if self._pool:
            self._library.infc_close(self._pool)
        self._pool = None
        self._held.clear()


class _Segment:
    """One native call, which releases the GIL."""

    def __init__(
        self, device: CpuDevice, table: int, listing: np.ndarray, arguments: list[np.ndarray]
    ) -> None:
        self._device, self._kept = device, [listing, *arguments]
        job = device._pool, listing.ctypes.data, len(listing), table, device._shared
        self._call = partial(device._library.infc_run, *job)

    def run(self, rows: int) -> None:
        self._device.put(self._call)

    def close(self) -> None:
        self._kept.clear()
