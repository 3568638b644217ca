"""The part of the simulated driver that every call goes through: contexts, sticky errors, and their objects."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeVar

from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda.driver import CudaError, Driver

Work = Callable[[], None]
"""An operation that is queued on a stream."""
_CPU_TURN_SECONDS = 1e-4
_Object = TypeVar("_Object")
_CALLS = {name for name in vars(Driver) if not name.startswith("_")}


def require(condition: object, code: str, detail: str) -> None:
    if not condition:
        raise CudaError(f"CUDA_ERROR_{code}", detail)


@dataclass(eq=False)
class SimulatedStream:
    """Its work runs only when something waits for it, so a missing wait gives stale data."""

    context: int
    pending: deque[Work] = field(default_factory=deque)
    done: int = 0
    captured: list[Work] | None = None
    """The graph that is being captured, if one is."""
    is_busy: bool = False
    has_kernels: bool = False
    shared: set[int] = field(default_factory=set)
    """The host memory that its kernels use, through which they may wait for another stream's."""

    def add(self, work: Work) -> None:
        (self.pending if self.captured is None else self.captured).append(work)

    def marker(self) -> "Marker":
        return Marker(self, self.done + self.is_busy + len(self.pending))

    def run_next(self) -> None:
        require(
            not self.is_busy,
            "LAUNCH_TIMEOUT",
            "a kernel waits for work that cannot start until it has ended.",
        )
        self.is_busy = True
        try:
            self.pending.popleft()()
        finally:
            self.is_busy, self.done = False, self.done + 1

    def advance(self) -> bool:
        """Runs one operation that brings it further, which may be another stream's. Returns whether there was one."""
        if self.is_busy or not self.pending:
            return False
        if isinstance(wait := self.pending[0], Marker) and wait.stream.done < wait.goal:
            return wait.stream.advance()
        self.run_next()
        return True


@dataclass(frozen=True)
class Marker:
    """Work that finishes all that was queued on a stream before it."""

    stream: SimulatedStream
    goal: int

    def __call__(self) -> None:
        while self.stream.done < self.goal:
            self.stream.run_next()


@dataclass(eq=False)
class SimulatedEvent:
    context: int
    reach: Work = lambda: None
    times: list[float] | None = None
    """Empty from its record until the stream gets there."""
    queries: int = 0


@dataclass(eq=False)
class SimulatedGraph:
    context: int
    work: list[Work]


class SimulatedExecutable(SimulatedGraph):
    """An instantiated graph, which has a handle of its own."""


class ContextState:
    """The cards, their contexts, and the objects that handles stand for. After a fault, every call fails."""

    def __init__(self, found: Sequence[PhysicalCard], version: int) -> None:
        self._cards = [replace(card, ordinal=ordinal) for ordinal, card in enumerate(found)]
        self._version = version
        # A context's handle is its card's ordinal plus one.
        self._retained = dict.fromkeys(range(1, len(found) + 1), 0)
        self._objects: dict[int, Any] = {}
        self._numbers, self._turns = count(100), count()
        self._thread = threading.local()
        self._lock = threading.RLock()
        self._fault: CudaError | None = None
        self.runs_first: int | None = None
        """The ordinal of a card that runs all that it can, before any other that is waited for."""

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

    def _enter(self, while_capturing: bool = True) -> PhysicalCard:
        """The checks that every call makes. Returns the current card."""
        if self._fault:
            raise self._fault
        require(self._retained.get(self._context), "INVALID_CONTEXT", "no context is current.")
        capturing = getattr(self._thread, "capturing", False)
        require(while_capturing or not capturing, "STREAM_CAPTURE_UNSUPPORTED", "a graph is being captured.")
        return self._cards[self._context - 1]

    def _create(self, kind: type, *fields: object) -> int:
        """Makes an object in the current context, and returns its handle."""
        self._enter()
        self._objects[handle := next(self._numbers)] = kind(self._context, *fields)
        return handle

    def _find(self, handle: int, kind: type[_Object], any_context: bool = False) -> _Object:
        self._enter()
        name = kind.__name__.removeprefix("Simulated")
        item: Any = self._objects.get(handle)
        require(type(item) is kind, "INVALID_HANDLE", f"{handle} is not a live {name}.")
        is_usable = any_context or item.context == self._context
        require(is_usable, "INVALID_HANDLE", f"the {name} is another context's.")
        return item

    def _drop(self, handle: int, kind: type) -> None:
        self._find(handle, kind, any_context=True)
        del self._objects[handle]

    def _finish(self, work: Work) -> None:
        self._enter(while_capturing=False)
        try:
            for stream in self._streams() if self.runs_first is not None else ():
                if stream.context - 1 == self.runs_first:
                    stream.marker()()
            work()
        except CudaError as fault:
            self._fault = fault
            raise

    def _streams(self) -> list[SimulatedStream]:
        return [item for item in self._objects.values() if isinstance(item, SimulatedStream)]

    def _finish_context(self) -> None:
        for stream in self._streams():
            if stream.context == self._context:
                self._finish(stream.marker())

    def _let_others_run(self, waiting: SimulatedStream) -> None:
        """A kernel waits for another device. Those of its stage take turns at one operation, or the CPU gets time."""
        others = [each for each in self._streams() if each is not waiting and each.shared & waiting.shared]
        turn = next(self._turns) % max(1, len(others))
        if not any(each.advance() for each in others[turn:] + others[:turn]):
            time.sleep(_CPU_TURN_SECONDS)

    def version(self) -> int:
        return self._version

    def cards(self) -> list[PhysicalCard]:
        return list(self._cards)

    def retain_context(self, ordinal: int) -> int:
        require(ordinal + 1 in self._retained, "INVALID_DEVICE", f"there is no card {ordinal}.")
        self._retained[ordinal + 1] += 1
        return ordinal + 1

    def release_context(self, ordinal: int) -> None:
        require(self._retained.get(ordinal + 1), "INVALID_CONTEXT", "the context was not retained.")
        self._retained[ordinal + 1] -= 1

    def set_context(self, context: int) -> None:
        self._thread.context = context
