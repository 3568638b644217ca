"""An NVIDIA card as a device: an artifact's cubins, and a CUDA graph for each token bucket."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import get_args

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import KernelLaunch
from infc.artifact.step import MAX_STEP_TOKENS
from infc.formats.arithmetic import Arithmetic
from infc.runtime.devices.base import BoundCall, Device, PeakRates, PhysicalCard, StoredWeight
from infc.runtime.devices.cuda.discovery import describe_card, desktop_headroom
from infc.runtime.devices.cuda.driver import MIN_OVERLAP_DRIVER, CudaError, Driver
from infc.runtime.devices.cuda.queue import CudaQueue, uploading
from infc.targets.memory import MIN_HEADROOM, headroom
from infc.targets.traits import CUDA_TRAITS

_DEFAULT_SHARED_LIMIT = 48 * 1024
_PROMPT_ROWS = 64
DRIVERS_CARVEOUT = -1
"""With this carve-out, the driver chooses one for each kernel."""


@dataclass(frozen=True)
class LaunchOptions:
    overlap: bool = True
    """Whether a launch may start before the one before it ends, where the card and the driver allow."""
    carveout: int = 100
    """The percentage of the most shared memory that overlapping kernels ask for, out of the L1 cache.

    A multiprocessor changes its carve-out only when it is empty, so kernels that differ in it cannot overlap there.
    """


DEFAULT_LAUNCH_OPTIONS = LaunchOptions()


def bucket_of(rows: int) -> int:
    """The size of the graph that runs a step of these rows."""
    return 1 << (rows - 1).bit_length()


class CudaDevice(CudaQueue):
    traits = CUDA_TRAITS

    def __init__(
        self,
        driver: Driver,
        card: PhysicalCard,
        artifact: Artifact,
        target: str,
        cap: int | None = None,
        share: float = 1.0,
        from_ptx: bool = False,
        options: LaunchOptions = DEFAULT_LAUNCH_OPTIONS,
    ) -> None:
        """Use at most `cap` bytes, and `share` of the card's free memory. PTX lets a card run older kernels."""
        self.card, self.name = card, card.title
        self._kernels = artifact.manifest.cards[target]
        self._has_pinned_all = True
        self._sizes: dict[int, int] = {}
        self._segments: set[CudaSegment] = set()
        with ExitStack() as undo:
            context = driver.retain_context(card.ordinal)
            undo.callback(driver.release_context, card.ordinal)
            super().__init__(driver, context, undo)
            self._queues: list[CudaQueue] = [self]
            launches = self._kernels.launches
            self._functions: dict[str, int] = {}
            for launch in launches:
                image = artifact.ptx(launch) if from_ptx else artifact.read(launch.cubin)
                self._functions[launch.cubin] = self._load(launch, image)
            self.options = LaunchOptions(overlap=False)
            self.set_launch_options(options)
            free, usual = driver.free_memory(), headroom(card.memory) + desktop_headroom(card)
            self.free_bytes = min(int((free - usual) * share), cap or free)
            self.spare_bytes = min(int((free - MIN_HEADROOM) * share), cap or free) - self.free_bytes
            undo.callback(self._free_all)
            self._scratch_bytes = max(1, *(launch.scratch_bytes for launch in launches))
            self._scratch = self.allocate(self._scratch_bytes)
            # Kernels leave every counter at zero.
            self._zeros = np.zeros(max(1, *(launch.counters for launch in launches)), np.int32)
            self._counters = self.place(self._zeros)
            self._undo = undo.pop_all()

    def _load(self, launch: KernelLaunch, image: bytes) -> int:
        module = self.current.load_module(image)
        self._undo.callback(self.driver.unload_module, module)
        function = self.driver.get_function(module, launch.name)
        if launch.shared_bytes > _DEFAULT_SHARED_LIMIT:
            self.driver.allow_shared_memory(function, launch.shared_bytes)
        return function

    def set_launch_options(self, options: LaunchOptions) -> None:
        """The device must be idle. Its graphs are captured again as they are needed."""
        driver = self.current
        overlap = options.overlap and driver.version() >= MIN_OVERLAP_DRIVER
        for segment in self._segments:
            segment.destroy_graphs()
        for launch in self._kernels.launches:
            if launch.overlaps and (overlap or self.options.overlap):
                carveout = options.carveout if overlap else DRIVERS_CARVEOUT
                driver.prefer_carveout(self._functions[launch.cubin], carveout)
        self.options = LaunchOptions(overlap, options.carveout)

    @property
    def overlaps(self) -> bool:
        return self.options.overlap and any(launch.overlaps for launch in self._kernels.launches)

    def fingerprint(self) -> tuple[object, ...]:
        return type(self.driver).__name__, self.driver.version(), str(self.card), self.overlaps

    def peak_rates(self) -> PeakRates | None:
        if not (card := describe_card(self.card)):
            return None
        rates = {kind: card.fp16_tflops * 1e12 / 2 * card.speedup(kind) for kind in get_args(Arithmetic)}
        return PeakRates(card.bandwidth_gb_per_second * 1e9, rates)

    def has_kernel(self, kernel: str) -> bool:
        return kernel in self._kernels.kernels

    def launch_names(self, kernel: str, rows: int) -> list[str]:
        return [launch.name for launch in self.launches(kernel, rows)]

    def launches(self, kernel: str, rows: int) -> list[KernelLaunch]:
        return [launch for launch in self._kernels.kernels[kernel] if launch.serves(bucket_of(rows))]

    def check_sizes(self, kernel: str) -> list[int]:
        buckets: dict[tuple[str, ...], list[int]] = {}
        for bucket in (1 << power for power in range(MAX_STEP_TOKENS.bit_length())):
            if launches := self.launches(kernel, bucket):
                buckets.setdefault(tuple(launch.cubin for launch in launches), []).append(bucket)
        sizes = {1}
        for first, last in ((own[0], own[-1]) for own in buckets.values()):
            # Where the range has room, a step fills one tile and ends in the next, and has a prompt of some length.
            tile = max(launch.grid.rows_per_program for launch in self.launches(kernel, first))
            whole = max(first // 2, tile, _PROMPT_ROWS * (first > _PROMPT_ROWS // 4))
            sizes.add(min(whole + 7, last - (last > 2)))
        return sorted(rows for rows in sizes if self.launches(kernel, rows))

    def arithmetic(self, kernel: str, rows: int) -> Arithmetic:
        return self.launches(kernel, rows)[-1].arithmetic

    def reset_scratch(self) -> bool:
        left, blank = np.empty_like(self._zeros), np.full(self._scratch_bytes, 0xFF, np.uint8)
        self.read(self._counters, left)
        self.write(self._counters, self._zeros)
        self.write(self._scratch, blank)
        self.synchronize()
        return not left.any()

    def allocate(self, size: int) -> int:
        address = self.current.allocate(size)
        self._sizes[address] = self.traits.footprint(size)
        self.free_bytes -= self._sizes[address]
        return address

    def place(self, data: np.ndarray) -> int:
        data = np.ascontiguousarray(data)
        address = self.allocate(data.nbytes)
        self.write(address, data)
        self.synchronize()
        return address

    @contextmanager
    def loading(
        self, weights: Sequence[StoredWeight], on_loaded: Callable[[int], None]
    ) -> Iterator[list[int]]:
        addresses = [self.allocate(weight.bytes) for weight in weights]
        with uploading(self, list(zip(weights, addresses, strict=True)), on_loaded):
            yield addresses

    def free(self, address: int) -> None:
        self.current.free(address)
        self.free_bytes += self._sizes.pop(address)

    def _free_all(self) -> None:
        for address in list(self._sizes):
            self.free(address)

    def allocate_host(self, size: int, must_pin: bool = False) -> np.ndarray:
        if (array := self.pin(size, self._undo, must_pin)) is not None:
            return array
        if self._has_pinned_all:
            logging.getLogger("infc").warning(
                "No more RAM can be pinned, so steps wait for their copies. A smaller --ram-cache leaves more."
            )
        self._has_pinned_all = False
        return np.empty(size, np.uint8)

    def map_host(self, memory: np.ndarray) -> int:
        return self.current.map_pinned(memory.ctypes.data)

    def reach(self, other: Device) -> bool:
        if not isinstance(other, CudaDevice):
            return False
        if other.card.ordinal == self.card.ordinal:
            return True
        # A driver may run out of peers, or of the memory that maps them.
        with suppress(CudaError):
            if self.driver.can_access_peer(self.card.ordinal, other.card.ordinal):
                self.current.enable_peer_access(other._context)
                return True
        return False

    def segment(self, table: int, calls: Sequence[BoundCall]) -> "CudaSegment":
        self._segments.add(segment := CudaSegment(self, table, calls))
        return segment

    def capture(self, table: int, calls: Sequence[BoundCall], bucket: int) -> int:
        """An executable graph of some calls, with grids for up to `bucket` rows."""
        driver = self.current
        # The first launch follows a copy or another graph, and the rest may start early.
        may_overlap = False
        driver.begin_capture(self.stream)
        try:
            for call in calls:
                # Triton appends two scratch pointers of its own, which these kernels do not use.
                arguments = table, self._counters, self._scratch, *call.addresses, 0, 0
                for launch in self.launches(call.kernel, bucket):
                    function, overlaps = self._functions[launch.cubin], may_overlap and launch.overlaps
                    sizes = launch.grid.at(bucket), 32 * launch.warps, launch.shared_bytes
                    driver.launch(function, *sizes, self.stream, arguments, overlaps)
                    may_overlap = self.options.overlap
        except BaseException:
            with suppress(CudaError):
                driver.destroy_graph(driver.end_capture(self.stream))
            raise
        graph = driver.end_capture(self.stream)
        try:
            return driver.instantiate_graph(graph)
        finally:
            driver.destroy_graph(graph)

    def copy_queue(self) -> CudaQueue:
        self._queues.append(queue := self.sibling())
        return queue

    def drain(self) -> None:
        while self._queues:
            with suppress(CudaError):
                self._queues.pop().synchronize()

    def close(self) -> None:
        self.drain()
        # After a fault every call fails, and releasing the context is what frees the card.
        with suppress(CudaError), self._undo:
            self.driver.set_context(self._context)
            for segment in list(self._segments):
                segment.close()


class CudaSegment:
    """Some calls as CUDA graphs, one for each bucket: a power of two of rows."""

    def __init__(self, device: CudaDevice, table: int, calls: Sequence[BoundCall]) -> None:
        self._device, self._table, self._calls = device, table, calls
        self._graphs: dict[int, int] = {}

    def _graph(self, rows: int) -> int:
        bucket = bucket_of(rows)
        if bucket not in self._graphs:
            self._graphs[bucket] = self._device.capture(self._table, self._calls, bucket)
        return self._graphs[bucket]

    def prepare(self, max_rows: int) -> None:
        for power in range((max_rows - 1).bit_length() + 1):
            self._graph(1 << power)

    def run(self, rows: int) -> None:
        graph = self._graph(rows)
        self._device.current.launch_executable(graph, self._device.stream)

    def close(self) -> None:
        self._device._segments.discard(self)
        self.destroy_graphs()

    def destroy_graphs(self) -> None:
        while self._graphs:
            self._device.current.destroy_executable(self._graphs.popitem()[1])
