"""The CPU as a device: an artifact's shared library, run by its own thread pool."""

import ctypes
import mmap
import platform
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_void_p

import numpy as np

from infc.artifact.formats import round_up
from infc.artifact.manifest import CpuLibrary
from infc.artifact.reader import Artifact
from infc.errors import DeviceError
from infc.runtime.devices.base import BoundCall, Event
from infc.runtime.devices.processor import physical_memory, processor_features

_NO_RESERVE = 0x4000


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


class CpuDevice:
    is_card = False
    step_tokens = 512

    def __init__(
        self, artifact: Artifact, threads: int, room: int | None = None, library: CpuLibrary | None = None
    ) -> None:
        library = library or usable_libraries(artifact)[0]
        self.name = f"cpu ({library.name})"
        self.room = room or physical_memory()
        try:
            self._library = ctypes.CDLL(str(artifact.file(library.file).absolute()))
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
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE), np.uint8)

    def write(self, address: int, data: np.ndarray) -> None:
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def read(self, address: int, into: np.ndarray) -> None:
        ctypes.memmove(into.ctypes.data, address, into.nbytes)

    def segment(self, table: int, calls: Sequence[BoundCall]) -> "_Segment":
        arguments = [np.array(call.addresses, np.uintp) for call in calls]
        functions = [ctypes.cast(self._library[call.kernel], c_void_p).value for call in calls]
        listing = np.array([functions, [each.ctypes.data for each in arguments]], np.uintp).T.copy()
        return _Segment(self, table, listing, arguments)

    def signal(self) -> None:
        return None

    def wait(self, event: Event) -> None:
        event.synchronize()

    def synchronize(self) -> None:
        """Work is done by the time its call returns."""

    def close(self) -> None:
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
        self._job = listing.ctypes.data, len(listing), table, device._shared

    def run(self, rows: int) -> None:
        self._device._library.infc_run(self._device._pool, *self._job)

    def close(self) -> None:
        self._kept.clear()
