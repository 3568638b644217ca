"""The actions that a stage runs in each step. An action names devices by their rank in the stage's group."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from infc.artifact.schema.program import Block, BoundaryValue, KernelCall
from infc.runtime.executor.rank import Rank

_FIRST, _EXPERTS = 0, 1


class Action(Protocol):
    def arguments(self, rank: int) -> list[str]:
        """The weights, buffers and caches that it needs on a device, spelt as a call's arguments are."""

    def bind(self, ranks: Sequence[Rank], max_rows: int) -> Callable[[int], None]:
        """The function that queues it for a step of some rows."""


@dataclass(frozen=True)
class RunSegment:
    """Runs some calls on one device."""

    rank: int
    calls: Sequence[KernelCall]

    def arguments(self, rank: int) -> list[str]:
        return [name for call in self.calls for name in call.arguments] if rank == self.rank else []

    def bind(self, ranks: Sequence[Rank], max_rows: int) -> Callable[[int], None]:
        segment = ranks[self.rank].segment(self.calls)
        segment.prepare(max_rows)
        return segment.run


@dataclass(frozen=True)
class CopyValues:
    """Copies values between two devices, one of which has them in host memory. The target's later work waits."""

    source: int
    target: int
    values: Sequence[BoundaryValue]

    def arguments(self, rank: int) -> list[str]:
        return ["buffer:" + value.buffer for value in self.values if rank in (self.source, self.target)]

    def bind(self, ranks: Sequence[Rank], max_rows: int) -> Callable[[int], None]:
        source, target = ranks[self.source], ranks[self.target]
        host, other = (source, target) if source.host_buffers else (target, source)
        copies = [
            (other.addresses["buffer:" + value.buffer], host.host_buffers[value.buffer], value.row_bytes)
            for value in self.values
        ]
        reads, writes = ([], copies) if host is source else (copies, [])
        event = source.device.event()

        def run(rows: int) -> None:
            for address, array, row_bytes in reads:
                source.device.read(address, array[: rows * row_bytes])
            event.record()
            target.device.wait(event)
            for address, array, row_bytes in writes:
                target.device.write(address, array[: rows * row_bytes])

        return run


def plan_actions(blocks: Iterable[tuple[Block, bool]]) -> list[Action]:
    """The first device runs the blocks. Each comes with whether the second computes its experts."""
    actions: list[Action] = []
    pending: list[KernelCall] = []
    for block, is_offloaded in blocks:
        done = 0
        for experts in block.experts if is_offloaded else ():
            first, end = experts.calls
            actions += [
                RunSegment(_FIRST, [*pending, *block.calls[done:first]]),
                CopyValues(_FIRST, _EXPERTS, experts.inputs),
                RunSegment(_EXPERTS, block.calls[first:end]),
                CopyValues(_EXPERTS, _FIRST, experts.outputs),
            ]
            pending, done = [], end
        pending += block.calls[done:]
    return [*actions, RunSegment(_FIRST, pending)] if pending else actions
