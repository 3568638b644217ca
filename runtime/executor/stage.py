"""Some consecutive layers of a program on one device, with their weights, buffers and share of every page."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.program import Block, BoundaryValue, KernelCall, Program, argument_names
from infc.artifact.step import MAX_SEQUENCES
from infc.files.weight_files import WeightFile
from infc.formats.packing import PackedMatrix
from infc.formats.weights import round_up
from infc.runtime.devices.base import BoundCall, Device, Segment, StoredWeight
from infc.runtime.executor.actions import OffloadedBody
from infc.runtime.executor.base import StageInfo
from infc.targets.memory import LARGE_PAGE, buffer_bytes


@dataclass(frozen=True)
class Placement:
    role: str
    """The program's name in the manifest."""
    program: Program
    layers: tuple[int, int]
    device: Device
    host: Device | None = None
    """The CPU, if it computes the experts of these layers."""
    experts_in_ram: tuple[int, ...] = ()

    def blocks(self) -> list[tuple[Block, bool]]:
        """Each, and whether its experts are in RAM."""
        first = self.layers[0] or -1
        blocks = enumerate(self.program.stage_blocks(*self.layers), first)
        return [(block, index in self.experts_in_ram) for index, block in blocks]

    def own_blocks(self) -> tuple[Block, ...]:
        return tuple(block.parted()[0] if in_ram else block for block, in_ram in self.blocks())

    def names(self, kind: str) -> list[str]:
        return argument_names(self.own_blocks(), kind)


@dataclass(frozen=True)
class CacheGroup:
    """Bytes shaped [cache, page, page_bytes]."""

    address: int
    caches: int
    page_bytes: int
    pitch: int
    """From one cache to the next."""
    kind: CacheKind


def weight_data(weight: PackedMatrix | np.ndarray) -> np.ndarray:
    return weight.whole() if isinstance(weight, PackedMatrix) else weight


class Stage:
    def __init__(
        self,
        artifact: Artifact,
        placed: Placement,
        pools: Mapping[CacheKind, int],
        table_words: int,
        loaded: Callable[[int], None],
        lender: "Stage | None" = None,
    ) -> None:
        """A built-in draft uses what its `lender` has on the device already."""
        program, device = placed.program, placed.device
        self.placement, self.device, self.table = placed, device, device.allocate(4 * table_words)
        self.step_tokens = (placed.host or device).step_tokens
        self.facts = StageInfo(
            device.name, device.is_card, device.pace, self.step_tokens, placed.layers, placed.experts_in_ram
        )
        self.inputs: tuple[BoundaryValue, ...] = (
            program.layers[placed.layers[0] - 1].outputs if placed.layers[0] else ()
        )
        self.addresses: dict[str, int] = {
            name: lender.addresses[name] for name in program.borrowed if lender and name in lender.addresses
        }

        self.mapped_files: list[WeightFile | None] = []
        """Those that the CPU's kernels read in every step."""

        def stored(name: str) -> StoredWeight:
            weight, role = (
                program.weights[name],
                "model" if "weight:" + name in program.borrowed else placed.role,
            )
            open_file = partial(artifact.weight_file, name, role)
            # The experts in RAM are not among a card's own weights.
            if not device.is_card or name not in names:
                self.mapped_files.append(open_file())
            return StoredWeight(
                weight.file or name, weight.bytes, lambda: weight_data(artifact.weight(name, role)), open_file
            )

        names = [name for name in placed.names("weight") if "weight:" + name not in self.addresses]
        with device.loading(list(map(stored, names)), loaded) as addresses:
            self.addresses |= {
                "weight:" + name: address for name, address in zip(names, addresses, strict=True)
            }
            # Graphs need only addresses, so they are captured while the weights are on their way.
            self._allocate(pools)
            blocks, is_last = placed.blocks(), placed.layers[1] == len(program.layers)
            self.outputs: tuple[BoundaryValue, ...] = blocks[-1][0].outputs
            self.head = self.segment(blocks.pop()[0].calls) if is_last else None
            self._offloaded = placed.host and OffloadedBody(
                program,
                blocks,
                device,
                placed.host,
                self.addresses,
                self.segment,
                stored,
                table_words,
                loaded,
            )
            self.body: Segment = self._offloaded or self.segment(
                call for block, _ in blocks for call in block.calls
            )
            self.body.prepare(self.step_tokens)
            if self.head:
                self.head.prepare(MAX_SEQUENCES)

    def _allocate(self, pools: Mapping[CacheKind, int]) -> None:
        placed, program, device = self.placement, self.placement.program, self.device
        for name in argument_names(program.stage_blocks(*placed.layers), "buffer"):
            self.addresses["buffer:" + name] = device.allocate(
                buffer_bytes(program.buffers[name], device.is_card)
            )
        self.cache_groups: list[CacheGroup] = []
        for (kind, page_bytes), names in program.cache_groups(*placed.layers).items():
            pitch = pools[kind] * page_bytes
            if not device.is_card and pitch > 8 * LARGE_PAGE:
                # The CPU's memory is taken in large pages as it is used, so each cache starts on one.
                pitch = round_up(pitch, LARGE_PAGE)
            address = device.allocate(len(names) * pitch)
            self.cache_groups.append(CacheGroup(address, len(names), page_bytes, pitch, kind))
            for index, name in enumerate(names):
                self.addresses["cache:" + name] = address + index * pitch

    def write_table(self, table: np.ndarray) -> None:
        self.device.write(self.table, table)
        if self._offloaded:
            self._offloaded.write_table(table)

    def segment(self, calls: Iterable[KernelCall]) -> Segment:
        bound = [
            BoundCall(call.kernel, tuple(self.addresses[name] for name in call.arguments)) for call in calls
        ]
        return self.device.segment(self.table, bound)

    def address(self, value: BoundaryValue) -> int:
        return self.addresses["buffer:" + value.buffer]
