"""The simulated driver. It implements `Driver`, and refuses what the real one refuses."""

import re
import threading
import time
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self, TypeVar

import numpy as np

from infc.artifact.reader import Artifact
from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda.driver import MAX_PITCH, MIN_OVERLAP_DRIVER, CudaError, Driver, host_bytes
from infc.simulator.counters import Counters
from infc.simulator.executor import INSTRUCTION_LIMIT, SimulatedLaunch, load_program
from infc.simulator.memory import POISON, SPACING_BITS, Allocation, base_of, span
from infc.simulator.modules import ModuleImage, images_of
from infc.simulator.queues import Event, Executable, Graph, Stream, Work
from infc.targets.catalog import targets_of
from infc.targets.cuda.card import Card
from infc.targets.cuda.cubin import runs_on

_Object = TypeVar("_Object")
_GRID_LIMITS = 2**31 - 1, 65535, 65535
_REGISTER_FILE = 65536
_CALLS = {name for name in vars(Driver) if not name.startswith("_")}


@dataclass(eq=False)
class _Module:
    context: int
    image: ModuleImage
    allowed_shared: int = 48 * 1024


def simulated_card(card: Card) -> PhysicalCard:
    return PhysicalCard(
        0,
        f"simulated {card.title}",
        card.capability,
        card.multiprocessors,
        card.shared_bytes_per_block,
        card.memory,
        int(card.l2_mb * 2**20),
        int(card.clock_ghz * 1e6),
        int(card.bandwidth_gb_per_second * 1e9),
    )


def _require(condition: object, code: str, detail: str) -> None:
    if not condition:
        raise CudaError(f"CUDA_ERROR_{code}", detail)


class SimulatedDriver:
    def __init__(
        self, found: Sequence[PhysicalCard], artifacts: Sequence[Artifact] = (), version: int = 13010
    ) -> None:
        """The artifacts supply the PTX of the modules that may be loaded."""
        self._cards = [replace(card, ordinal=ordinal) for ordinal, card in enumerate(found)]
        self._version = version
        self.images = {data: image for artifact in artifacts for data, image in images_of(artifact).items()}
        # A context's handle is its card's ordinal plus one.
        self._retained = dict.fromkeys(range(1, len(found) + 1), 0)
        self._memory: dict[int, dict[int, Allocation]] = {context: {} for context in self._retained}
        self._pinned: dict[int, np.ndarray] = {}
        self._objects: dict[int, Any] = {}
        self._numbers = count(100)
        self._thread = threading.local()
        self._lock = threading.RLock()
        self._fault: CudaError | None = None
        self._order = np.random.default_rng(0)
        self._nanoseconds = count(0, 10**9 + 1)
        self.counters = Counters()
        self.instruction_limit = INSTRUCTION_LIMIT

    @classmethod
    def for_artifact(cls, artifact: Artifact) -> Self:
        """With the cards that it was compiled for."""
        return cls.for_artifacts([artifact])

    @classmethod
    def for_artifacts(cls, artifacts: Sequence[Artifact]) -> Self:
        """With cards for all of them at once."""
        slots = (slot for artifact in artifacts for slot in targets_of(artifact.manifest))
        return cls([simulated_card(slot.card) for slot in slots if slot.card], artifacts)

    def __getattribute__(self, name: str) -> Any:
        """Any thread may call the driver, and one at a time does."""
        found = super().__getattribute__(name)
        if name not in _CALLS:
            return found

        def locked(*arguments: object, **keywords: object) -> Any:
            with self._lock:
                return found(*arguments, **keywords)

        return locked

    @property
    def _context(self) -> int:
        return getattr(self._thread, "context", 0)

    @property
    def is_idle(self) -> bool:
        """Whether everything that was taken has been given back."""
        return not (
            self._objects or self._pinned or any(self._memory.values()) or any(self._retained.values())
        )

    def _enter(self, while_capturing: bool = True) -> PhysicalCard:
        """The checks that every call makes. Returns the current card."""
        if self._fault:
            raise self._fault
        _require(self._retained.get(self._context), "INVALID_CONTEXT", "no context is current.")
        capturing = getattr(self._thread, "capturing", False)
        _require(while_capturing or not capturing, "STREAM_CAPTURE_UNSUPPORTED", "a graph is being captured.")
        return self._cards[self._context - 1]

    def _keep(self, item: object) -> int:
        self._objects[handle := next(self._numbers)] = item
        return handle

    def _find(self, handle: int, kind: type[_Object], any_context: bool = False) -> _Object:
        self._enter()
        item: Any = self._objects.get(handle)
        _require(type(item) is kind, "INVALID_HANDLE", f"{handle} is not a live {kind.__name__}.")
        _require(
            any_context or item.context == self._context,
            "INVALID_HANDLE",
            f"the {kind.__name__} is another context's.",
        )
        return item

    def _drop(self, handle: int, kind: type) -> None:
        self._find(handle, kind, any_context=True)
        del self._objects[handle]

    def _finish(self, work: Work) -> None:
        self._enter(while_capturing=False)
        try:
            work()
        except CudaError as fault:
            self._fault = fault
            raise

    def _finish_context(self) -> None:
        for item in list(self._objects.values()):
            if isinstance(item, Stream) and item.context == self._context:
                self._finish(item.marker())

    # Cards and contexts.

    def version(self) -> int:
        return self._version

    def cards(self) -> list[PhysicalCard]:
        return list(self._cards)

    def retain_context(self, ordinal: int) -> int:
        _require(ordinal + 1 in self._retained, "INVALID_DEVICE", f"there is no card {ordinal}.")
        self._retained[ordinal + 1] += 1
        return ordinal + 1

    def release_context(self, ordinal: int) -> None:
        _require(self._retained.get(ordinal + 1), "INVALID_CONTEXT", "the context was not retained.")
        self._retained[ordinal + 1] -= 1

    def set_context(self, context: int) -> None:
        self._thread.context = context

    # Memory.

    def free_memory(self) -> int:
        return self._enter().memory - sum(len(each.data) for each in self._memory[self._context].values())

    def allocate(self, size: int) -> int:
        self._enter(while_capturing=False)
        _require(size > 0, "INVALID_VALUE", "an allocation cannot be empty.")
        _require(size <= self.free_memory(), "OUT_OF_MEMORY", f"{size} bytes are not free.")
        address = next(self._numbers) << SPACING_BITS
        self._memory[self._context][address] = Allocation(np.full(size, POISON, np.uint8))
        return address

    def free(self, address: int) -> None:
        self._finish_context()
        _require(
            self._memory[self._context].pop(address, None) is not None, "INVALID_VALUE", "not an allocation."
        )

    def allocate_pinned(self, size: int) -> int:
        self._enter(while_capturing=False)
        data = np.full(size, POISON, np.uint8)
        self._pinned[data.ctypes.data] = data
        return data.ctypes.data

    def free_pinned(self, address: int) -> None:
        self._finish_context()
        _require(self._pinned.pop(address, None) is not None, "INVALID_VALUE", "not a pinned allocation.")

    def device_bytes(self, address: int, size: int) -> np.ndarray:
        """A view of any card's memory, for planting faults."""
        return span(ChainMap(*self._memory.values()), address, size)

    def _pinned_bytes(self, host: int, size: int) -> np.ndarray | None:
        for start, data in self._pinned.items():
            if start <= host < start + len(data):
                return span({0: Allocation(data)}, host - start, size)
        self._enter(while_capturing=False)
        return None

    def copy_to_device(self, address: int, host: int, size: int, stream: int) -> None:
        queue, target = self._find(stream, Stream), span(self._memory[self._context], address, size)
        # Pinned memory is read when the copy runs. Other memory is staged at once.
        pinned = self._pinned_bytes(host, size)
        source = host_bytes(host, size).copy() if pinned is None else pinned

        def copy() -> None:
            np.copyto(target, source)
            self.counters.bytes_to_device += size

        queue.add(copy)

    def copy_to_host(self, host: int, address: int, size: int, stream: int) -> None:
        queue, source = self._find(stream, Stream), span(self._memory[self._context], address, size)
        pinned = self._pinned_bytes(host, size)

        def copy() -> None:
            np.copyto(host_bytes(host, size) if pinned is None else pinned, source)
            self.counters.bytes_to_host += size

        queue.add(copy)
        if pinned is None:
            self.synchronize_stream(stream)

    def copy_on_device(self, target: int, source: int, size: int, stream: int) -> None:
        queue, memory = self._find(stream, Stream), self._memory[self._context]
        spans = span(memory, target, size), span(memory, source, size)
        queue.add(lambda: np.copyto(*spans))

    def copy_rows(
        self, to_device: bool, address: int, pitch: int, host: int, shape: tuple[int, ...], stream: int
    ) -> None:
        rows, width = shape
        _require(width <= pitch <= MAX_PITCH, "INVALID_VALUE", f"the pitch {pitch} is out of range.")
        for row in range(rows):
            if to_device:
                self.copy_to_device(address + row * pitch, host + row * width, width, stream)
            else:
                self.copy_to_host(host + row * width, address + row * pitch, width, stream)

    # Streams and events.

    def create_stream(self) -> int:
        self._enter()
        return self._keep(Stream(self._context))

    def destroy_stream(self, stream: int) -> None:
        self._drop(stream, Stream)

    def synchronize_stream(self, stream: int) -> None:
        self._finish(self._find(stream, Stream).marker())

    def create_event(self) -> int:
        self._enter()
        return self._keep(Event(self._context))

    def destroy_event(self, event: int) -> None:
        self._drop(event, Event)

    def record_event(self, event: int, stream: int) -> None:
        self._enter(while_capturing=False)
        queue, found = self._find(stream, Stream), self._find(event, Event)
        found.times = times = []
        queue.add(lambda: times.append(time.perf_counter()))
        found.reach, found.queries = queue.marker(), 0

    def wait_event(self, stream: int, event: int) -> None:
        queue = self._find(stream, Stream)
        _require(
            queue.captured is None, "STREAM_CAPTURE_ISOLATION", "a graph cannot wait for work outside it."
        )
        queue.add(self._find(event, Event, any_context=True).reach)

    def synchronize_event(self, event: int) -> None:
        self._finish(self._find(event, Event, any_context=True).reach)

    def query_event(self, event: int) -> bool:
        """Work is late: it is not done when first asked about, though it must be in the end."""
        found = self._find(event, Event, any_context=True)
        found.queries += 1
        if found.queries > 2:
            self._finish(found.reach)
        return found.times != []

    def elapsed_milliseconds(self, start: int, end: int) -> float:
        first, last = (self._find(event, Event).times for event in (start, end))
        _require(first and last, "NOT_READY", "an event has not been reached.")
        assert first and last
        return 1000 * (last[0] - first[0])

    # Kernels. A module holds one function, and the two share a handle.

    def load_module(self, image: bytes) -> int:
        card, known = self._enter(while_capturing=False), self.images.get(image)
        _require(known, "INVALID_IMAGE", "the image is not a kernel of a known artifact.")
        assert known
        built_for = known.cubin.capability
        # PTX compiles for any later card, unless it has the instructions that end with one architecture.
        fits = runs_on(built_for, card.capability) or (known.is_ptx and built_for < min(90, card.capability))
        _require(
            fits, "NO_BINARY_FOR_GPU", f"{known.cubin.entry} is for sm_{built_for}, and the card is {card}."
        )
        _require(known.min_driver <= self._version, "INVALID_IMAGE", "the image needs a newer driver.")
        # Unlike a cubin, PTX needs a driver as new as its toolkit. PTX 8.7 came with CUDA 12.8, and 9.1 with 13.1.
        if ptx := known.is_ptx and re.search(rb"\.version (\d+)\.(\d+)", image):
            major, minor = int(ptx[1]) + 4, int(ptx[2])
            needed = 1000 * major + 10 * (minor + (major == 12 and minor > 5))
            _require(needed <= self._version, "UNSUPPORTED_PTX_VERSION", "the PTX needs a newer driver.")
        return self._keep(_Module(self._context, known))

    def unload_module(self, module: int) -> None:
        self._find(module, _Module)
        self._drop(module, _Module)

    def get_function(self, module: int, name: str) -> int:
        _require(
            self._find(module, _Module).image.cubin.entry == name, "NOT_FOUND", f"the module has no {name}."
        )
        return module

    def allow_shared_memory(self, function: int, size: int) -> None:
        _require(
            size <= self._enter().shared_bytes_per_block,
            "INVALID_VALUE",
            f"the card lacks {size} shared bytes.",
        )
        self._find(function, _Module).allowed_shared = size

    def prefer_carveout(self, function: int, percent: int) -> None:
        self._find(function, _Module)
        _require(-1 <= percent <= 100, "INVALID_VALUE", f"{percent} is not a carve-out.")

    def launch(
        self,
        function: int,
        grid: tuple[int, int, int],
        threads: int,
        shared: int,
        stream: int,
        arguments: Sequence[int],
        overlapping: bool = False,
    ) -> None:
        module, queue = self._find(function, _Module), self._find(stream, Stream)
        image, cubin, memory = module.image, module.image.cubin, self._memory[self._context]
        checks = (
            (
                all(0 < size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)),
                f"the grid {grid} is out of range",
            ),
            (threads == cubin.threads, f"it needs {cubin.threads} threads, not {threads}"),
            (threads * cubin.registers <= _REGISTER_FILE, "its block has too many registers"),
            (shared <= module.allowed_shared, f"{shared} bytes of shared memory were not asked for"),
            (shared >= image.shared_bytes, f"it needs {image.shared_bytes} bytes of shared memory"),
            (
                (8,) * len(arguments) == cubin.parameter_sizes,
                f"it takes {len(cubin.parameter_sizes)} pointers",
            ),
            (not any(address % 16 for address in arguments), "it was promised pointers that 16 divides"),
            (not overlapping or cubin.capability >= 90, "it cannot wait for the launch that it overlaps"),
            (not overlapping or self._version >= MIN_OVERLAP_DRIVER, "this driver cannot overlap it"),
        )
        for holds, problem in checks:
            _require(holds, "INVALID_VALUE", f"{cubin.entry}: {problem}.")
        card = self._enter()
        program = load_program(image.ptx, card.capability, cubin.entry)
        how = SimulatedLaunch(grid, threads, shared, tuple(arguments), overlapping)

        def run() -> None:
            reachable = {base: memory[base] for base in map(base_of, how.arguments) if base in memory}
            self.counters.kernels[cubin.entry] += program.run(
                how, card, reachable, self._order, next(self._nanoseconds), self.instruction_limit
            )

        queue.add(run)

    # Graphs.

    def begin_capture(self, stream: int) -> None:
        queue = self._find(stream, Stream)
        _require(queue.captured is None, "ILLEGAL_STATE", "the stream is already being captured.")
        queue.captured, self._thread.capturing = [], True

    def end_capture(self, stream: int) -> int:
        queue = self._find(stream, Stream)
        work, queue.captured, self._thread.capturing = queue.captured, None, False
        _require(work is not None, "ILLEGAL_STATE", "the stream is not being captured.")
        return self._keep(Graph(self._context, work or []))

    def instantiate_graph(self, graph: int) -> int:
        return self._keep(Executable(self._context, self._find(graph, Graph).work))

    def destroy_graph(self, graph: int) -> None:
        self._drop(graph, Graph)

    def launch_executable(self, executable: int, stream: int) -> None:
        for work in self._find(executable, Executable).work:
            self._find(stream, Stream).add(work)

    def destroy_executable(self, executable: int) -> None:
        self._drop(executable, Executable)
