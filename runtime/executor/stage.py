"""A stage is some consecutive layers of a program, loaded on a group of devices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.program import BoundaryValue
from infc.artifact.schema.stages import StagePlan
from infc.artifact.step import MAX_SEQUENCES
from infc.formats.packing import PackedMatrix
from infc.runtime.devices.base import Device, StoredWeight
from infc.runtime.executor.actions import RunSegment, plan_actions
from infc.runtime.executor.base import StageInfo
from infc.runtime.executor.rank import Rank
from infc.weights.loader import load_weight, open_weight_file

HostRows = Sequence[tuple[int, np.ndarray]]
"""For each of some values: its address on a stage's first device, and a host array with its rows."""


def weight_data(weight: PackedMatrix | np.ndarray) -> np.ndarray:
    return weight.whole() if isinstance(weight, PackedMatrix) else weight


def host_allocator(devices: Iterable[Device]) -> Callable[..., np.ndarray]:
    """Allocates host memory that suits all these devices. One with memory of its own needs it pinned."""
    return min(devices, key=lambda device: device.traits.shares_host_memory).allocate_host


class Stage:
    """Runs a list of actions on its devices. The first device takes its inputs, and has its caches and outputs."""

    def __init__(
        self,
        artifact: Artifact,
        program_name: str,
        plan: StagePlan,
        devices: Sequence[Device],
        pools: Mapping[CacheKind, int],
        table_words: int,
        on_loaded: Callable[[int], None],
        lender: "Stage | None" = None,
    ) -> None:
        """A built-in draft borrows weights and caches from its `lender`. `on_loaded` is told of each weight's bytes."""
        self.program = program = artifact.manifest.programs[program_name]
        self.devices, self.device = devices, devices[0]
        self.ranks = [Rank(device, table_words) for device in devices]
        self.addresses, self.segment = self.ranks[0].addresses, self.ranks[0].segment
        if lender:
            self.addresses |= {name: at for name, at in lender.addresses.items() if name in program.borrowed}
        step_tokens = min(device.traits.max_step_tokens for device in devices)
        self.info = StageInfo(
            self.device.name, self.device.traits, step_tokens, plan.layers, plan.experts_in_ram
        )

        (first, end), blocks = plan.layers, list(program.stage_blocks(*plan.layers))
        self.inputs = program.stage_inputs(first)
        self.outputs = tuple(program.outputs.values()) if end == len(program.layers) else blocks[-1].outputs
        head = [RunSegment(0, blocks.pop().calls)] if blocks[-1].kind == "head" else []
        numbered = enumerate(blocks, first - (blocks[0].kind == "embedding"))
        body = plan_actions((block, layer in plan.experts_in_ram) for layer, block in numbered)
        segments = [action for action in (*body, *head) if isinstance(action, RunSegment)]
        self.calls = [call for segment in segments if segment.rank == 0 for call in segment.calls]
        """All that the first device runs."""
        with ExitStack() as uploads:
            for index, rank in enumerate(self.ranks):
                used = dict.fromkeys(name for action in (*body, *head) for name in action.arguments(index))
                weights = {
                    name: _stored_weight(artifact, program_name, name)
                    for name in used
                    if name.startswith("weight:") and name not in rank.addresses
                }
                rank.load_weights(weights, uploads, on_loaded)
                # A value may cross a stage that never reads it.
                crossing = [value.buffer for value in self.inputs if index == 0]
                for name, buffer in program.buffers.items():
                    if "buffer:" + name in used or name in crossing:
                        rank.allocate_buffer(name, buffer, host_allocator(devices))
            self.ranks[0].allocate_caches(program.cache_groups(first, end), pools)
            # Graphs need only addresses, so they are captured while the weights are on their way.
            self.actions = [action.bind(self.ranks, step_tokens) for action in body]
            self.head = head[0].bind(self.ranks, MAX_SEQUENCES) if head else None
            """Runs on a step's sampled rows."""

    def address(self, value: BoundaryValue) -> int:
        return self.addresses["buffer:" + value.buffer]

    def run(self, table: np.ndarray, rows: int, inputs: HostRows, outputs: HostRows) -> None:
        """Queue a step. A card cannot wait for the CPU, so this blocks until the last experts in RAM are done."""
        for rank in self.ranks:
            rank.device.write(rank.table, table)
        for address, array in inputs:
            self.device.write(address, array[:rows])
        for action in self.actions:
            action(rows)
        for address, array in outputs:
            self.device.read(address, array[:rows])


def _stored_weight(artifact: Artifact, program_name: str, argument: str) -> StoredWeight:
    program, name = artifact.manifest.programs[program_name], argument.removeprefix("weight:")
    weight = program.weights[name]
    owner = artifact.manifest.main_name if argument in program.borrowed else program_name
    open_file = partial(open_weight_file, artifact, name, owner)
    return StoredWeight(
        weight.file or name, weight.bytes, lambda: weight_data(load_weight(artifact, name, owner)), open_file
    )
