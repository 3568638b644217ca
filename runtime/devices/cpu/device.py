"""The CPU as a device: an artifact's shared library, run by its own thread pool."""

import ctypes
import mmap
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from ctypes import c_int, c_size_t, c_void_p
from functools import partial

import numpy as np

from infc.artifact.libraries import PROBE_UNITS, load_library, usable_libraries
from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import HOST, CpuLibrary
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import StagePlan
from infc.artifact.step import TableHeader
from infc.formats.arithmetic import Arithmetic
from infc.formats.weights import round_up
from infc.host.processor import last_level_cache_bytes, running_on, sockets, usable_cores, usable_memory
from infc.runtime.devices.base import (
    BoundCall,
    Device,
    PeakRates,
    Platform,
    StageCards,
    StoredWeight,
    time_segment,
)
from infc.runtime.devices.cpu.queue import CpuQueue
from infc.targets.traits import CPU_TRAITS

_MAP_NORESERVE = 0x4000
_MIN_HUGE_PAGE_BYTES = 32 << 20
_PROBE_ROUNDS, _ARITHMETIC_TASKS = 5, 400


class CpuDevice(CpuQueue):
    traits, spare_bytes = CPU_TRAITS, 0

    def __init__(
        self, artifact: Artifact, threads: int, library: CpuLibrary | None = None, cpus: Collection[int] = ()
    ) -> None:
        """With `cpus`, its threads stay on those, and its share of the weights in the memory nearest to them."""
        self._cpus, self._kernels = cpus, artifact.manifest.cpu.kernels
        library = library or usable_libraries(artifact.manifest.cpu.libraries)[0]
        self.name = f"cpu ({library.name})"
        self.free_bytes = usable_memory()
        self._library = load_library(artifact.read(library.file))
        self._library.infc_open.argtypes = [c_int, c_void_p, c_size_t]
        self._library.infc_open.restype = c_void_p
        self._library.infc_run.argtypes = [c_void_p, c_void_p, c_int, c_void_p, c_void_p]
        self._library.infc_close.argtypes = [c_void_p]
        self._held: dict[int, np.ndarray] = {}
        kernels = self._kernels.values()
        thread_bytes = round_up(max(kernel.thread_scratch_bytes for kernel in kernels), 64)
        row_bytes = max(kernel.row_scratch_bytes for kernel in kernels)
        self._scratch = self.allocate(self.traits.max_step_tokens * row_bytes)
        with running_on(cpus):
            self._pool = self._library.infc_open(threads, self.allocate(threads * thread_bytes), thread_bytes)
            super().__init__()
        self._queues: list[CpuQueue] = [self]

    def fingerprint(self) -> tuple[object, ...]:
        return ()

    def peak_rates(self) -> PeakRates:
        """The best of a few runs of the library's own probes, on all its threads."""
        memory_tasks = min(8 * last_level_cache_bytes(), 1 << 30) // PROBE_UNITS + 1
        data = np.full(memory_tasks * PROBE_UNITS // 4, 0.5, np.float32)
        table = np.zeros(TableHeader.RECORDS, np.int32)
        addresses = self.place(data), self.place(table)

        def rate(probe: str, tasks: int) -> float:
            table[TableHeader.TOKEN_COUNT] = tasks
            with closing(self.segment(addresses[1], [BoundCall(probe, addresses[:1])])) as segment:
                return tasks * PROBE_UNITS / min(time_segment(self, segment, 1, _PROBE_ROUNDS))

        try:
            probes = {"int8": "probe_integers", "f32": "probe_floats"}
            rates = {kind: rate(probe, _ARITHMETIC_TASKS) for kind, probe in probes.items()}
            return PeakRates(rate("probe_memory", memory_tasks), rates)
        finally:
            for address in addresses:
                self.free(address)

    def has_kernel(self, kernel: str) -> bool:
        return kernel in self._kernels

    def launch_names(self, kernel: str, rows: int) -> list[str]:
        return [kernel]

    def check_sizes(self, kernel: str) -> list[int]:
        return [1, 8, 135]

    def arithmetic(self, kernel: str, rows: int) -> Arithmetic:
        return "int8"

    def reset_scratch(self) -> bool:
        self.synchronize()
        self._held[self._scratch].fill(0xFF)
        return True

    def allocate(self, size: int) -> int:
        return self.place(self.allocate_host(size))

    def place(self, data: np.ndarray) -> int:
        # Kernels read a mapped file where it lies.
        data = np.ascontiguousarray(data)
        self._held[data.ctypes.data] = data
        self.free_bytes -= data.nbytes
        return data.ctypes.data

    @contextmanager
    def loading(
        self, weights: Sequence[StoredWeight], on_loaded: Callable[[int], None]
    ) -> Iterator[list[int]]:
        addresses = []
        for weight in weights:
            addresses.append(self.place(self._near_copy(weight) if weight.is_share else weight.read()))
            on_loaded(weight.bytes)
        yield addresses

    def _near_copy(self, weight: StoredWeight) -> np.ndarray:
        """A page lies in the memory of the socket that first writes it."""
        with running_on(self._cpus):
            copy = self.allocate_host(weight.bytes)
            copy[:] = np.ascontiguousarray(weight.read()).reshape(-1).view(np.uint8)
        return copy

    def free(self, address: int) -> None:
        self.free_bytes += self._held.pop(address).nbytes

    def allocate_host(self, size: int, must_pin: bool = False) -> np.ndarray:
        # Pages take memory only once they are written, so a large pool costs nothing until it is used.
        memory = mmap.mmap(-1, max(1, size), mmap.MAP_PRIVATE | _MAP_NORESERVE)
        if size >= _MIN_HUGE_PAGE_BYTES:
            # Attention reads a few kilobytes from each KV page, and would wait for the TLB at every one.
            with suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)

    def map_host(self, memory: np.ndarray) -> int:
        return self.place(memory)

    def reach(self, other: Device) -> bool:
        return isinstance(other, CpuDevice)

    def segment(self, table: int, calls: Sequence[BoundCall]) -> "CpuSegment":
        return CpuSegment(self, table, calls)

    def copy_queue(self) -> CpuQueue:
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


class CpuSegment:
    """Some calls as one call into the library, which releases the GIL."""

    def __init__(self, device: CpuDevice, table: int, calls: Sequence[BoundCall]) -> None:
        arguments = [np.array(call.addresses, np.uintp) for call in calls]
        functions = [ctypes.cast(device._library[call.kernel], c_void_p).value for call in calls]
        call_list = np.array([functions, [each.ctypes.data for each in arguments]], np.uintp).T.copy()
        self._device, self._kept = device, [call_list, *arguments]
        job = device._pool, call_list.ctypes.data, len(call_list), table, device._scratch
        self._call = partial(device._library.infc_run, *job)

    def prepare(self, max_rows: int) -> None:
        """One call serves every size."""

    def run(self, rows: int) -> None:
        self._device.put(self._call)

    def close(self) -> None:
        self._kept.clear()


class CpuPlatform(Platform):
    """It has no cards, and any number of stages share it."""

    def stages(self, manifest: Manifest) -> tuple[StagePlan, ...]:
        """An artifact for cards is one stage here."""
        program = manifest.program
        if all(stage.target == HOST for stage in program.stages):
            return program.stages
        return (StagePlan(target=HOST, memory=None, layers=(0, len(program.layers)), kv_tokens=None),)

    def open(
        self, artifact: Artifact, stage: StagePlan, cards: StageCards, threads: int, overlap: bool
    ) -> CpuDevice:
        ranks, found = 1 + max(each.rank for each in artifact.manifest.program.stages), sockets()
        is_spread = stage.shard and len(found) % ranks == 0
        return CpuDevice(
            artifact, threads, cpus=set[int]().union(*found[stage.rank :: ranks]) if is_spread else ()
        )

    def open_all(self, artifact: Artifact) -> Iterator[CpuDevice]:
        for library in usable_libraries(artifact.manifest.cpu.libraries):
            yield CpuDevice(artifact, usable_cores(), library)
