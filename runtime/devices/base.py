"""What a stage needs from a device.

A queue's calls take effect in order, at some time before `synchronize` returns, so the host arrays given
to them must be left alone until then. Queues run beside each other and beside the host.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from infc.errors import StuckError
from infc.files.weight_files import WeightFile
from infc.formats.arithmetic import Arithmetic


class Cleanup(ExitStack):
    """Gives nothing back once a kernel hangs, since the driver would wait for that kernel at each call."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if isinstance(error, StuckError):
            self.pop_all()
        return super().__exit__(kind, error, traceback)


@dataclass(frozen=True)
class BoundCall:
    kernel: str
    addresses: tuple[int, ...]


@dataclass(frozen=True)
class StoredWeight:
    file: str
    """Those of one file are read by one thread."""
    bytes: int
    read: Callable[[], np.ndarray]
    open: Callable[[], WeightFile | None]
    """Its file, unless the weight is random."""


@dataclass(frozen=True)
class Pace:
    """A rough guess at a device's speed, which serves until steps have been measured."""

    bytes_per_second: float
    free_rows: int
    """The rows whose arithmetic hides behind reading the weights."""


class Segment(Protocol):
    """A list of calls that is started as one, on its device's own queue."""

    def prepare(self, most_rows: int) -> None:
        """Do now what the first run of each size would have to do."""

    def run(self, rows: int) -> None: ...

    def close(self) -> None: ...


class Event(Protocol):
    """A place in one queue."""

    def record(self) -> None:
        """Move to the end of the work queued so far."""

    def done(self) -> bool: ...

    def synchronize(self) -> None: ...

    def seconds_since(self, earlier: "Event") -> float:
        """Both must be done, and of one queue."""


class Queue(Protocol):
    def write(self, address: int, data: np.ndarray, pitch: int | None = None) -> None:
        """With a pitch, the rows of a matrix of bytes lie that far apart on the device."""

    def read(self, address: int, into: np.ndarray, pitch: int | None = None) -> None: ...

    def event(self) -> Event: ...

    def wait(self, event: Event) -> None:
        """Later work waits for any device's event, where it stands now."""

    def synchronize(self) -> None: ...


class Device(Queue, Protocol):
    name: str
    is_card: bool
    pace: Pace
    step_tokens: int
    """The most tokens in one step."""
    room: int
    """The bytes that may still be allocated."""
    spare: int
    """The part of its headroom that a model may take if it has to."""

    def copy_queue(self) -> Queue:
        """A queue for copies that overlap the kernels."""

    def check_sizes(self, kernel: str) -> list[int]:
        """Step sizes that between them reach all of a kernel's code."""

    def arithmetic(self, kernel: str, rows: int) -> Arithmetic:
        """In what a kernel multiplies for a step of this size."""

    def reset_scratch(self) -> bool:
        """Wipe what kernels left for each other. Returns whether their counters were at zero, as they must be."""

    def allocate(self, size: int) -> int: ...

    def place(self, data: np.ndarray) -> int:
        """The address of a read-only copy."""

    def loading(
        self, weights: Sequence[StoredWeight], loaded: Callable[[int], None]
    ) -> AbstractContextManager[list[int]]:
        """Gives their addresses at once. They hold the weights when the block ends. `loaded` is told of bytes."""

    def free(self, address: int) -> None: ...

    def allocate_host(self, size: int, must_pin: bool = False) -> np.ndarray:
        """Bytes that any device can copy from and to. Where they can be pinned, the host does other work meanwhile."""

    def segment(self, table: int, calls: Sequence[BoundCall]) -> Segment: ...

    def drain(self) -> None:
        """Finish the work of every queue, whether or not it fails."""

    def close(self) -> None: ...
