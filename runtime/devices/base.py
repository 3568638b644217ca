"""What a stage needs from a device.

A device is a queue. `write`, `read`, `wait` and a segment's `run` take effect in order, at some time
before `synchronize` returns, so the host arrays given to them must be left alone until then.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class BoundCall:
    kernel: str
    addresses: tuple[int, ...]


class Segment(Protocol):
    """A list of calls that is started as one."""

    def run(self, rows: int) -> None: ...

    def close(self) -> None: ...


class Event(Protocol):
    def synchronize(self) -> None: ...


class Device(Protocol):
    name: str
    is_card: bool
    step_tokens: int
    """The most tokens in one step."""
    room: int
    """The bytes that may still be allocated."""

    def trial_rows(self, kernel: str) -> list[int]:
        """Step sizes that between them reach all of a kernel's code."""

    def footprint(self, size: int) -> int:
        """The room that an allocation of this size takes."""

    def allocate(self, size: int) -> int: ...

    def place(self, data: np.ndarray) -> int:
        """The address of a read-only copy."""

    def free(self, address: int) -> None: ...

    def host_array(self, size: int) -> np.ndarray:
        """Bytes that any device can copy from and to while the host does other work."""

    def write(self, address: int, data: np.ndarray) -> None: ...

    def read(self, address: int, into: np.ndarray) -> None: ...

    def segment(self, table: int, calls: Sequence[BoundCall]) -> Segment: ...

    def signal(self) -> Event | None:
        """An event for the work queued so far, or None if that work is already done."""

    def wait(self, event: Event) -> None: ...

    def synchronize(self) -> None: ...

    def close(self) -> None: ...
