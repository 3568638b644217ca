"""One device's share of a stage: its step table, weights, buffers and caches."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.program import BufferSpec, KernelCall
from infc.files.weight_files import WeightFile
from infc.formats.weights import round_up
from infc.runtime.devices.base import BoundCall, Device, Segment, StoredWeight
from infc.targets.traits import LARGE_PAGE


@dataclass(frozen=True)
class CacheGroup:
    """Caches with pages of one size, in one allocation shaped [cache, page, page_bytes]."""

    address: int
    caches: int
    page_bytes: int
    pitch: int
    """The bytes from one cache to the next."""
    kind: CacheKind


class Rank:
    """A device as a member of a stage's group, with the address of each argument that it uses."""

    def __init__(self, device: Device, table_words: int) -> None:
        self.device, self.table = device, device.allocate(4 * table_words)
        self.addresses: dict[str, int] = {}
        self.host_buffers: dict[str, np.ndarray] = {}
        """The buffers that lie in host memory, which other devices copy from and to directly."""
        self.cache_groups: list[CacheGroup] = []
        self.mapped_files: list[WeightFile | None] = []
        """The files that its kernels read in every step."""

    def load_weights(
        self, weights: Mapping[str, StoredWeight], uploads: ExitStack, on_loaded: Callable[[int], None]
    ) -> None:
        """The weights have their addresses at once, and have arrived when `uploads` ends."""
        if self.device.traits.shares_host_memory:
            self.mapped_files += [weight.open() for weight in weights.values()]
        addresses = uploads.enter_context(self.device.loading(list(weights.values()), on_loaded))
        self.addresses.update(zip(weights, addresses, strict=True))

    def allocate_buffer(
        self, name: str, buffer: BufferSpec, allocate_host: Callable[[int], np.ndarray]
    ) -> None:
        device, size = self.device, self.device.traits.buffer_bytes(buffer)
        if device.traits.shares_host_memory:
            self.host_buffers[name] = allocate_host(size)
            self.addresses["buffer:" + name] = device.place(self.host_buffers[name])
        else:
            self.addresses["buffer:" + name] = device.allocate(size)

    def allocate_caches(
        self, groups: Mapping[tuple[CacheKind, int], list[str]], pools: Mapping[CacheKind, int]
    ) -> None:
        for (kind, page_bytes), names in groups.items():
            pitch = pools[kind] * page_bytes
            if self.device.traits.shares_host_memory and pitch > 8 * LARGE_PAGE:
                # Host memory is taken in large pages as it is used, so each cache starts on one.
                pitch = round_up(pitch, LARGE_PAGE)
            address = self.device.allocate(len(names) * pitch)
            self.cache_groups.append(CacheGroup(address, len(names), page_bytes, pitch, kind))
            for index, name in enumerate(names):
                self.addresses["cache:" + name] = address + index * pitch

    def segment(self, calls: Iterable[KernelCall]) -> Segment:
        bound = [
            BoundCall(call.kernel, tuple(self.addresses[name] for name in call.arguments)) for call in calls
        ]
        return self.device.segment(self.table, bound)
