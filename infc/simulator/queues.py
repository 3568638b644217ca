"""Streams and events. Work runs only when something waits for it, so a missing wait gives stale data."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

Work = Callable[[], None]
"""An operation that is queued on a stream."""


@dataclass(eq=False)
class SimulatedStream:
    context: int
    pending: deque[Work] = field(default_factory=deque)
    done: int = 0
    captured: list[Work] | None = None
    """The graph that is being captured, if one is."""

    def add(self, work: Work) -> None:
        (self.pending if self.captured is None else self.captured).append(work)

    def marker(self) -> Work:
        """Work that finishes everything queued here so far."""
        goal = self.done + len(self.pending)

        def catch_up() -> None:
            while self.done < goal:
                self.done += 1
                self.pending.popleft()()

        return catch_up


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
