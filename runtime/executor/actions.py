"""A card's layers, with the experts of some of them computed on the CPU from mapped RAM."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from infc.artifact.schema.program import Block, ExpertCalls, KernelCall, Program, argument_names
from infc.runtime.devices.base import BoundCall, Device, Segment, StoredWeight
from infc.targets.memory import buffer_bytes


@dataclass(frozen=True)
class _Visit:
    """What the card does first, and then the CPU."""

    on_card: Segment
    experts: ExpertCalls
    on_host: Segment


class OffloadedBody:
    """A segment that takes turns between two devices. The CPU's buffers are pinned, for the card's copies."""

    def __init__(
        self,
        program: Program,
        blocks: Sequence[tuple[Block, bool]],
        card: Device,
        host: Device,
        addresses: dict[str, int],
        segment: Callable[[Iterable[KernelCall]], Segment],
        stored: Callable[[str], StoredWeight],
        table_words: int,
        loaded: Callable[[int], None],
    ) -> None:
        """Each block comes with whether its experts are in RAM. `addresses` and `segment` are the card's."""
        self._card, self._host, self._addresses = card, host, addresses
        self._table, self._events = host.allocate(4 * table_words), (card.event(), host.event())
        theirs = tuple(block.parted()[1] for block, in_ram in blocks if in_ram)
        self._buffers = {
            name: card.allocate_host(buffer_bytes(program.buffers[name], on_card=False))
            for name in argument_names(theirs, "buffer")
        }
        places = {"buffer:" + name: array.ctypes.data for name, array in self._buffers.items()}
        names = argument_names(theirs, "weight")
        with host.loading(list(map(stored, names)), loaded) as mapped:
            places |= {"weight:" + name: address for name, address in zip(names, mapped, strict=True)}

        self._visits: list[_Visit] = []
        waiting: list[KernelCall] = []
        for block, in_ram in blocks:
            done = 0
            for experts in block.experts * in_ram:
                (first, end), calls = experts.calls, block.calls
                bound = [
                    BoundCall(call.kernel, tuple(map(places.__getitem__, call.arguments)))
                    for call in calls[first:end]
                ]
                self._visits.append(
                    _Visit(segment([*waiting, *calls[done:first]]), experts, host.segment(self._table, bound))
                )
                waiting, done = [], end
            waiting += block.calls[done:]
        self._rest = [segment(waiting)] if waiting else []

    def write_table(self, table: np.ndarray) -> None:
        self._host.write(self._table, table)

    def prepare(self, most_rows: int) -> None:
        for segment in (*(visit.on_card for visit in self._visits), *self._rest):
            segment.prepare(most_rows)

    def run(self, rows: int) -> None:
        """A stream cannot wait for the CPU, so this returns only once the last experts are done."""
        card, host, (sent, computed) = self._card, self._host, self._events
        for visit in self._visits:
            visit.on_card.run(rows)
            for value in visit.experts.inputs:
                card.read(
                    self._addresses["buffer:" + value.buffer],
                    self._buffers[value.buffer][: rows * value.row_bytes],
                )
            sent.record()
            host.wait(sent)
            visit.on_host.run(rows)
            computed.record()
            card.wait(computed)
            for value in visit.experts.outputs:
                card.write(
                    self._addresses["buffer:" + value.buffer],
                    self._buffers[value.buffer][: rows * value.row_bytes],
                )
        for segment in self._rest:
            segment.run(rows)

    def close(self) -> None:
        for segment in (
            *(each for visit in self._visits for each in (visit.on_card, visit.on_host)),
            *self._rest,
        ):
            segment.close()
