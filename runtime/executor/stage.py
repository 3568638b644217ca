"""A stage is some consecutive layers of a program, loaded on a group of devices."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.program import BoundaryValue, Program
from infc.artifact.schema.stages import StagePlan
from infc.artifact.step import MAX_SEQUENCES
from infc.errors import WeightsChanged
from infc.files.weight_files import WeightFileWatcher
from infc.formats.packing import PackedMatrix
from infc.runtime.devices.base import Device, Event, StoredWeight
from infc.runtime.executor.base import StageInfo
from infc.runtime.executor.experts.runner import ExpertRunner
from infc.runtime.executor.mailboxes import Mailboxes
from infc.runtime.executor.rank import Rank
from infc.weights.cuts import cut_weight
from infc.weights.loader import load_weight, open_weight_file

HostRows = Sequence[tuple[int, np.ndarray]]
"""For each of some values: its address on a device, and a host array with its rows."""


def weight_data(weight: PackedMatrix | np.ndarray) -> np.ndarray:
    return weight.whole() if isinstance(weight, PackedMatrix) else weight


def host_allocator(devices: Iterable[Device]) -> Callable[..., np.ndarray]:
    """Allocates host memory that suits all these devices. One with memory of its own needs it pinned."""
    return min(devices, key=lambda device: device.traits.shares_host_memory).allocate_host


class Stage:
    """Each device runs its own shard of the layers, and they meet through mailboxes. The first has the outputs.

    The members of a tensor-parallel stage all take its inputs. The CPU beside a card's expert cache is no member.
    """

    def __init__(
        self,
        artifact: Artifact,
        program_name: str,
        plans: Sequence[StagePlan],
        devices: Sequence[Device],
        pools: Mapping[CacheKind, int],
        table_words: int,
        on_loaded: Callable[[int], None],
        lender: "Stage | None" = None,
    ) -> None:
        """`plans` are the members'. A built-in draft borrows weights and caches from its `lender`."""
        manifest, plan = artifact.manifest, plans[0]
        self.program = program = manifest.programs[program_name]
        shards = [manifest.shards[each.shard] if each.shard else program for each in plans]
        shards += [manifest.shards[plan.host_shard]] if plan.host_shard else []
        self.ranks = [Rank(*each, plan.layers, table_words) for each in zip(devices, shards, strict=True)]
        self.devices, self.device, self.members = devices, devices[0], self.ranks[: len(plans)]
        self.addresses, self.segment = self.ranks[0].addresses, self.ranks[0].segment
        if lender:
            self.addresses |= {name: at for name, at in lender.addresses.items() if name in program.borrowed}
        first, end = plan.layers
        self.inputs = program.stage_inputs(first)
        is_last = end == len(program.layers)
        self.outputs = tuple(program.outputs.values()) if is_last else program.layers[end - 1].outputs
        self.has_head = is_last and program.head is not None
        self.experts: ExpertRunner | None = None
        self.mailboxes: Mailboxes | None = None

        with ExitStack() as undo:
            undo.callback(self.close)
            with ExitStack() as uploads:
                for rank in self.ranks:
                    rank.load_weights(
                        partial(_stored_weight, artifact, program_name, rank.program), uploads, on_loaded
                    )
                if plan.host_shard:
                    self.experts = ExpertRunner(artifact, plan, *self.ranks)
                rows = self.experts.step_tokens if self.experts else self.device.traits.max_step_tokens
                if devices[1:]:
                    self.mailboxes = Mailboxes(self.ranks, host_allocator(devices), rows)
                for rank in self.ranks:
                    rank.allocate(self.inputs if rank in self.members else (), rows, pools)
                # Graphs need only addresses, so they are captured while the weights are on their way.
                self._prepare(rows)
            undo.pop_all()
        self.info = self._describe(plan, rows)

    def _prepare(self, rows: int) -> None:
        if self.experts:
            self.experts.prepare()
        self._bodies = (
            [self.experts.run] if self.experts else [each.prepared(each.body, rows) for each in self.ranks]
        )
        self._heads = [rank.prepared(rank.head, MAX_SEQUENCES) for rank in self.members if rank.head]

    def _describe(self, plan: StagePlan, rows: int) -> StageInfo:
        cuts = [[name for name, each in rank.program.weights.items() if each.cut] for rank in self.members]
        return StageInfo(
            " + ".join(rank.device.name for rank in self.members),
            self.device.traits,
            rows,
            plan.layers,
            plan.experts_in_ram,
            self.experts.miss_seconds if self.experts else 0.0,
            tuple(cache for rank in self.members for cache in rank.caches),
            hashlib.sha256(repr(cuts).encode()).hexdigest() if cuts[1:] else "",
            sum(rank.program.weight_bytes(*plan.layers) for rank in self.members) + plan.expert_cache,
            len(self.members),
        )

    def address(self, value: BoundaryValue) -> int:
        return self.addresses["buffer:" + value.buffer]

    def run(self, table: np.ndarray, rows: int, inputs: Sequence[np.ndarray], outputs: HostRows) -> None:
        """Queues a step's layers on every device."""
        for rank in self.ranks:
            rank.device.write(rank.table, table)
        for value, array in zip(self.inputs, inputs, strict=True):
            for rank in self.members:
                rank.device.write(rank.addresses["buffer:" + value.buffer], array[:rows])
        for body in self._bodies:
            body(rows)
        for address, array in outputs:
            self.device.read(address, array[:rows])

    def head(self, samples: int) -> None:
        """Queues the head, which runs on a step's sampled rows."""
        for head in self._heads:
            head(samples)

    def finish(self, ends: Sequence[Event]) -> None:
        """Waits for the oldest step of a stage of several devices, given each one's event at its end."""
        assert self.mailboxes
        self.mailboxes.wait(ends)
        if self.experts:
            self.experts.finish()

    def close(self) -> None:
        """Ends its threads. Its devices stay open."""
        if self.experts:
            self.experts.cache.close()
        if self.mailboxes:
            self.mailboxes.close()


def _stored_weight(artifact: Artifact, program_name: str, program: Program, name: str) -> StoredWeight:
    weight, whole = program.weights[name], program.weights[name].whole or name
    owner = artifact.manifest.main_name if "weight:" + name in program.borrowed else program_name
    open_file = partial(open_weight_file, artifact, whole, owner)

    def read() -> np.ndarray:
        while weight.cut:
            # A cut may be a copy, which must not be of a file in mid-write.
            watcher, part = (
                WeightFileWatcher([open_file()]),
                cut_weight(load_weight(artifact, whole, owner), weight.cut),
            )
            with suppress(WeightsChanged):
                watcher.check()
                return weight_data(part)
        return weight_data(load_weight(artifact, name, owner))

    return StoredWeight(
        weight.file or name, weight.bytes, read, open_file, bool(weight.cut) and not weight.is_mapped
    )
