"""The interfaces through which a `TieredCache` has pages moved. It holds no tensors itself."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np

from infc.artifact.schema.caches import CacheKind

PageName = tuple[CacheKind, bytes]
"""A page's pool and key. All pools have the same keys."""


class PageCopy(NamedTuple):
    page: int
    slot: int
    to_device: bool


class CopyBatch(Protocol):
    def done(self) -> bool: ...

    def finish(self) -> None:
        """Wait for it. It may not be used afterwards."""


class PageCopier(Protocol):
    """The RAM tier's slots, and the copies between them and the devices' pages."""

    slots: int
    slot_bytes: int

    def reserve(self, slot: int) -> bool:
        """Find memory for a slot, and say whether there was any. Slots are first used in rising order."""

    def move(self, copies: Sequence[PageCopy], before_next_step: bool) -> CopyBatch: ...

    def load(self, slot: int) -> np.ndarray:
        """Any thread may load or store a slot that no copy is using."""

    def store(self, slot: int, data: np.ndarray) -> None: ...


class CacheTier(Protocol):
    """A tier behind RAM, which all pools share. It reads into RAM slots on threads of its own."""

    def __contains__(self, name: PageName) -> bool: ...

    def read(self, name: PageName, ram: PageCopier, slot: int) -> Future[bool]: ...

    def remove(self, name: PageName, /) -> None: ...


class WritableTier(CacheTier, Protocol):
    used: int
    evictions: int

    def write(self, name: PageName, ram: PageCopier, slot: int) -> Future[bool]: ...

    def touch(self, name: PageName, on_missing: Callable[[], None]) -> None:
        """Mark a page as just used. `on_missing` is called, on any thread, if someone has deleted its file."""
