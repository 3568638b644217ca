"""One device's share of a stage: its step table, weights, buffers and caches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.program import BoundaryValue, KernelCall, Program, argument_names
from infc.files.weight_files import WeightFile
from infc.formats.weights import PLACE_BYTES, round_up
from infc.runtime.devices.base import BoundCall, Device, Segment, StoredWeight, host_bytes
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
    """A device as a member of a stage's group, with its calls and the address of each argument that they use."""

    def __init__(self, device: Device, program: Program, layers: tuple[int, int], table_words: int) -> None:
        self.device, self.program, self.table = device, program, device.allocate(4 * table_words)
        self._blocks, self._cache_groups = program.stage_blocks(*layers), program.cache_groups(*layers)
        self.body = [call for block in self._blocks if block.kind != "head" for call in block.calls]
        self.head = [call for block in self._blocks if block.kind == "head" for call in block.calls]
        self.calls = self.body + self.head
        self.mailboxes = {name: program.mailboxes[name] for name in argument_names(self._blocks, "mailbox")}
        self.caches = [
            (name, program.caches[name]) for names in self._cache_groups.values() for name in names
        ]
        """In the order in which a page holds them."""
        self.addresses: dict[str, int] = {}
        self.cache_groups: list[CacheGroup] = []
        self.host_weights: dict[str, np.ndarray] = {}
        """The bytes of the weights that lie in host memory."""
        self.mapped_files: list[WeightFile | None] = []
        """The files that its kernels read in every step."""

    def _lacking(self, kind: str) -> list[str]:
        return [name for name in argument_names(self._blocks, kind) if f"{kind}:{name}" not in self.addresses]

    def load_weights(
        self, find: Callable[[str], StoredWeight], uploads: ExitStack, on_loaded: Callable[[int], None]
    ) -> None:
        """The weights have their addresses at once, and have arrived when `uploads` ends."""
        weights = {"weight:" + name: find(name) for name in self._lacking("weight")}
        addresses = uploads.enter_context(self.device.loading(list(weights.values()), on_loaded))
        self.addresses.update(zip(weights, addresses, strict=True))
        if self.device.traits.shares_host_memory:
            self.mapped_files += [weight.open() for weight in weights.values()]
            self.host_weights = {
                name: host_bytes(self.addresses[name], each.bytes) for name, each in weights.items()
            }

    def allocate(
        self, inputs: Iterable[BoundaryValue], step_tokens: int, pools: Mapping[CacheKind, int]
    ) -> None:
        """Allocates the buffers, tables and caches that have no address yet. An input may cross the stage unread."""
        program, device = self.program, self.device
        for name in dict.fromkeys([*self._lacking("buffer"), *(value.buffer for value in inputs)]):
            self.addresses["buffer:" + name] = device.allocate(program.buffers[name].size(step_tokens))
        for name in self._lacking("places"):
            (first, end), table = (
                program.places[name].held,
                np.full(program.places[name].experts, -1, np.int32),
            )
            table[first:end] = np.arange(end - first) * (
                program.weights[name].bytes // (end - first) // PLACE_BYTES
            )
            self.addresses["places:" + name] = device.place(table)
        self._allocate_caches(pools)

    def _allocate_caches(self, pools: Mapping[CacheKind, int]) -> None:
        for (kind, page_bytes), names in self._cache_groups.items():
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

    def prepared(self, calls: Sequence[KernelCall], max_rows: int) -> Callable[[int], None]:
        """The function that queues some calls, for a step of up to this many rows."""
        if not calls:
            return lambda rows: None
        segment = self.segment(calls)
        segment.prepare(max_rows)
        return segment.run
