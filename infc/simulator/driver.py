"""The simulated driver. It implements `Driver`, and refuses what the real one refuses."""

import time
from collections import ChainMap
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Literal, Self

import numpy as np

from infc.artifact.reader import Artifact
from infc.runtime.devices.base import PhysicalCard, host_bytes
from infc.runtime.devices.cuda.driver import MAX_PITCH
from infc.simulator.contexts import (
    ContextState,
    SimulatedEvent,
    SimulatedExecutable,
    SimulatedGraph,
    SimulatedStream,
    require,
)
from infc.simulator.counters import Counters
from infc.simulator.executor import SimulatedLaunch, load_program
from infc.simulator.memory import POISON, SPACING_BITS, Allocation, base_of, span
from infc.simulator.modules import SimulatedModule, images_of
from infc.targets.catalog import targets_of
from infc.targets.cuda.card import Card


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


class SimulatedDriver(ContextState):
    """The memory, streams, kernels and graphs of some simulated cards."""

    def __init__(
        self, found: Sequence[PhysicalCard], artifacts: Sequence[Artifact] = (), version: int = 13010
    ) -> None:
        """The artifacts supply the PTX of the modules that may be loaded."""
        super().__init__(found, version)
        self.images = {data: image for artifact in artifacts for data, image in images_of(artifact).items()}
        self._memory: dict[int, dict[int, Allocation]] = {context: {} for context in self._retained}
        self._pinned: dict[int, np.ndarray] = {}
        self._mapped: dict[int, dict[int, Allocation]] = {context: {} for context in self._retained}
        self._peers: dict[int, set[int]] = {context: set() for context in self._retained}
        self.peer_memory: Literal["absent", "working", "broken"] = "absent"
        """Whether the driver lets cards write to each other, and whether those writes then arrive."""
        self.copies_run_at_once = False
        """Whether a stream with no kernels copies as early as its waits allow. Otherwise it is as late as can be."""
        self._order = np.random.default_rng(0)
        self._nanoseconds = count(0, 10**9 + 1)
        self.counters = Counters()
        self.instruction_limit = 500_000_000
        """A program whose warps run more is taken to be endless."""

    @classmethod
    def for_artifact(cls, artifact: Artifact) -> Self:
        """A driver with the cards that it was compiled for."""
        return cls.for_artifacts([artifact])

    @classmethod
    def for_artifacts(cls, artifacts: Sequence[Artifact]) -> Self:
        """A driver with cards for all of the artifacts at once."""
        slots = (slot for artifact in artifacts for slot in targets_of(artifact.manifest))
        return cls([simulated_card(slot.card) for slot in slots if isinstance(slot.card, Card)], artifacts)

    @property
    def is_idle(self) -> bool:
        """Whether everything that was taken has been given back."""
        return not any((self._objects, self._pinned, *self._memory.values(), *self._retained.values()))

    # Memory.

    def free_memory(self) -> int:
        return self._enter().memory - sum(len(each.data) for each in self._memory[self._context].values())

    def allocate(self, size: int) -> int:
        self._enter(while_capturing=False)
        require(size > 0, "INVALID_VALUE", "an allocation cannot be empty.")
        require(size <= self.free_memory(), "OUT_OF_MEMORY", f"{size} bytes are not free.")
        address = next(self._numbers) << SPACING_BITS
        self._memory[self._context][address] = Allocation(np.full(size, POISON, np.uint8))
        return address

    def free(self, address: int) -> None:
        self._finish_context()
        require(self._memory[self._context].pop(address, None), "INVALID_VALUE", "not an allocation.")

    def allocate_pinned(self, size: int) -> int:
        self._enter(while_capturing=False)
        data = np.full(size, POISON, np.uint8)
        self._pinned[data.ctypes.data] = data
        return data.ctypes.data

    def free_pinned(self, address: int) -> None:
        self._finish_context()
        require(self._pinned.pop(address, None) is not None, "INVALID_VALUE", "not a pinned allocation.")
        for mapped in self._mapped.values():
            for base in [base for base, each in mapped.items() if each.pointers[0] == address]:
                del mapped[base]

    def map_pinned(self, address: int) -> int:
        """Each context has an address of its own for it."""
        self._enter()
        require(address in self._pinned, "INVALID_VALUE", "not a pinned allocation.")
        mapped = next(self._numbers) << SPACING_BITS
        self._mapped[self._context][mapped] = Allocation(self._pinned[address])
        return mapped

    def can_access_peer(self, ordinal: int, peer: int) -> bool:
        cards = self._cards[ordinal], self._cards[peer]
        return self.peer_memory != "absent" and cards[0] is not cards[1]

    def enable_peer_access(self, context: int) -> None:
        card = self._enter(while_capturing=False)
        require(
            self.can_access_peer(card.ordinal, context - 1),
            "PEER_ACCESS_UNSUPPORTED",
            "there is no such link.",
        )
        self._peers[self._context].add(context)

    def _reachable(self, context: int, addresses: Sequence[int]) -> dict[int, Allocation]:
        """The allocations of a launch's arguments. What it writes over a broken link goes to a copy."""
        own, found = ChainMap(self._memory[context], self._mapped[context]), {}
        peers = ChainMap(*(self._memory[peer] for peer in self._peers[context]))
        for base in map(base_of, addresses):
            if base in own or base in peers:
                is_lost = base not in own and self.peer_memory == "broken"
                found[base] = Allocation(peers[base].data.copy()) if is_lost else own.get(base) or peers[base]
        return found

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
        queue, target = self._find(stream, SimulatedStream), span(self._memory[self._context], address, size)
        # Pinned memory is read when the copy runs. Other memory is staged at once.
        pinned = self._pinned_bytes(host, size)
        source = host_bytes(host, size).copy() if pinned is None else pinned

        def copy() -> None:
            np.copyto(target, source)
            self.counters.bytes_to_device += size

        queue.add(copy)
        if self.copies_run_at_once and not queue.has_kernels:
            self.synchronize_stream(stream)

    def copy_to_host(self, host: int, address: int, size: int, stream: int) -> None:
        queue, source = self._find(stream, SimulatedStream), span(self._memory[self._context], address, size)
        pinned = self._pinned_bytes(host, size)

        def copy() -> None:
            np.copyto(host_bytes(host, size) if pinned is None else pinned, source)
            self.counters.bytes_to_host += size

        queue.add(copy)
        if pinned is None:
            self.synchronize_stream(stream)

    def copy_on_device(self, target: int, source: int, size: int, stream: int) -> None:
        queue, memory = self._find(stream, SimulatedStream), self._memory[self._context]
        spans = span(memory, target, size), span(memory, source, size)
        queue.add(lambda: np.copyto(*spans))

    def copy_rows(
        self, to_device: bool, address: int, pitch: int, host: int, shape: tuple[int, ...], stream: int
    ) -> None:
        rows, width = shape
        require(width <= pitch <= MAX_PITCH, "INVALID_VALUE", f"the pitch {pitch} is out of range.")
        for row in range(rows):
            if to_device:
                self.copy_to_device(address + row * pitch, host + row * width, width, stream)
            else:
                self.copy_to_host(host + row * width, address + row * pitch, width, stream)

    # Streams and events.

    def create_stream(self) -> int:
        return self._create(SimulatedStream)

    def destroy_stream(self, stream: int) -> None:
        self._drop(stream, SimulatedStream)

    def synchronize_stream(self, stream: int) -> None:
        self._finish(self._find(stream, SimulatedStream).marker())

    def create_event(self) -> int:
        return self._create(SimulatedEvent)

    def destroy_event(self, event: int) -> None:
        self._drop(event, SimulatedEvent)

    def record_event(self, event: int, stream: int) -> None:
        self._enter(while_capturing=False)
        queue, found = self._find(stream, SimulatedStream), self._find(event, SimulatedEvent)
        found.times = times = []
        queue.add(lambda: times.append(time.perf_counter()))
        found.reach, found.queries = queue.marker(), 0

    def wait_event(self, stream: int, event: int) -> None:
        queue = self._find(stream, SimulatedStream)
        require(
            queue.captured is None, "STREAM_CAPTURE_ISOLATION", "a graph cannot wait for work outside it."
        )
        queue.add(self._find(event, SimulatedEvent, any_context=True).reach)

    def synchronize_event(self, event: int) -> None:
        self._finish(self._find(event, SimulatedEvent, any_context=True).reach)

    def query_event(self, event: int) -> bool:
        """The first two queries find the work unfinished, so that a caller that does not poll is caught."""
        found = self._find(event, SimulatedEvent, any_context=True)
        found.queries += 1
        if found.queries > 2:
            self._finish(found.reach)
        return found.times != []

    def elapsed_milliseconds(self, start: int, end: int) -> float:
        first, last = (self._find(event, SimulatedEvent).times for event in (start, end))
        require(first and last, "NOT_READY", "an event has not been reached.")
        assert first and last
        return 1000 * (last[0] - first[0])

    # Kernels. A module holds one function, and the two share a handle.

    def load_module(self, image: bytes) -> int:
        card = self._enter(while_capturing=False)
        require(image in self.images, "INVALID_IMAGE", "the image is not a kernel of a known artifact.")
        self.images[image].check_loadable(card, self._version)
        return self._create(SimulatedModule, self.images[image])

    def unload_module(self, module: int) -> None:
        self._find(module, SimulatedModule)
        self._drop(module, SimulatedModule)

    def get_function(self, module: int, name: str) -> int:
        entry = self._find(module, SimulatedModule).image.cubin.entry
        require(entry == name, "NOT_FOUND", f"the module has no {name}.")
        return module

    def allow_shared_memory(self, function: int, size: int) -> None:
        limit = self._enter().shared_bytes_per_block
        require(size <= limit, "INVALID_VALUE", f"the card lacks {size} shared bytes.")
        self._find(function, SimulatedModule).allowed_shared = size

    def prefer_carveout(self, function: int, percent: int) -> None:
        self._find(function, SimulatedModule)
        require(-1 <= percent <= 100, "INVALID_VALUE", f"{percent} is not a carve-out.")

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
        module, queue = self._find(function, SimulatedModule), self._find(stream, SimulatedStream)
        image, cubin, context = module.image, module.image.cubin, self._context
        how = SimulatedLaunch(grid, threads, shared, tuple(arguments), overlapping)
        module.check_launch(how, self._version)
        card = self._enter()
        program = load_program(image.ptx, card.capability, cubin.entry)

        def run() -> None:
            reachable, clock = self._reachable(context, how.arguments), next(self._nanoseconds)
            self.counters.kernels[cubin.entry] += program.run(
                how,
                card,
                reachable,
                self._order,
                clock,
                self.instruction_limit,
                partial(self._let_others_run, queue),
            )

        mapped, queue.has_kernels = self._mapped[context], True
        queue.shared.update(
            mapped[base].pointers[0] for base in map(base_of, how.arguments) if base in mapped
        )
        queue.add(run)

    # Graphs.

    def begin_capture(self, stream: int) -> None:
        queue = self._find(stream, SimulatedStream)
        require(queue.captured is None, "ILLEGAL_STATE", "the stream is already being captured.")
        queue.captured, self._thread.capturing = [], True

    def end_capture(self, stream: int) -> int:
        queue = self._find(stream, SimulatedStream)
        work, queue.captured, self._thread.capturing = queue.captured, None, False
        require(work is not None, "ILLEGAL_STATE", "the stream is not being captured.")
        return self._create(SimulatedGraph, work or [])

    def instantiate_graph(self, graph: int) -> int:
        return self._create(SimulatedExecutable, self._find(graph, SimulatedGraph).work)

    def destroy_graph(self, graph: int) -> None:
        self._drop(graph, SimulatedGraph)

    def launch_executable(self, executable: int, stream: int) -> None:
        for work in self._find(executable, SimulatedExecutable).work:
            self._find(stream, SimulatedStream).add(work)

    def destroy_executable(self, executable: int) -> None:
        self._drop(executable, SimulatedExecutable)
