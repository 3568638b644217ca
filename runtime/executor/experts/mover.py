"""Copies experts from their mapped files to the card's slots, beside the card's other work.

The files are not pinned, since a host may pin little, and a file may be larger than its RAM. So threads gather the
experts into pinned memory, while the piece before crosses the bus.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from infc.runtime.devices.base import Device, Event
from infc.runtime.executor.experts.layout import ExpertLayout
from infc.runtime.executor.experts.policy import Move

_LANES = 4
"""One core copies at about half the rate of a fast bus."""
_PIECE_BYTES = 8 << 20
_POLL_SECONDS = 1.0


def wait_for(event: Event) -> None:
    """The driver's own wait would keep a core busy, which the CPU's experts need."""
    while not event.wait(_POLL_SECONDS):
        pass


class _Lane:
    """A queue of the card, and two pinned buffers that take turns."""

    def __init__(self, card: Device, piece: tuple[int, int]) -> None:
        self.queue = card.copy_queue()
        buffers = (card.allocate_host(piece[0] * piece[1]).reshape(piece) for _ in range(2))
        self.buffers = deque((buffer, self.queue.event()) for buffer in buffers)


class ExpertMover:
    """One thread at a time may use it."""

    def __init__(
        self, card: Device, layout: ExpertLayout, slots: int, stacks: Mapping[str, np.ndarray]
    ) -> None:
        """`stacks` are the bytes of the weights in RAM, by name."""
        self._layout, self._stacks, self.bytes_moved = layout, stacks, 0
        self.address = card.allocate(max(1, slots * layout.slot_bytes))
        self._piece_slots = max(1, min(slots, _PIECE_BYTES // layout.slot_bytes))
        self._lanes = [_Lane(card, (self._piece_slots, layout.slot_bytes)) for _ in range(_LANES)]
        self._threads = ThreadPoolExecutor(_LANES, "infc-experts")

    def copy(self, moves: Sequence[Move], after: Event, in_parallel: bool = True) -> list[Event]:
        """Queues copies, which start once the slots' last reader has reached `after`. Returns their ends."""
        pieces = list(self._pieces(moves))
        lanes = self._lanes[: min(len(pieces), _LANES if in_parallel else 1)]
        self.bytes_moved += len(moves) * self._layout.slot_bytes
        shares = [pieces[index :: len(lanes)] for index in range(len(lanes))]
        return list(
            (self._threads.map if lanes[1:] else map)(self._send, lanes, shares, [after] * len(lanes))
        )

    def _pieces(self, moves: Sequence[Move]) -> Iterator[Sequence[Move]]:
        """Runs of neighbouring slots, each of which is one copy."""
        first = 0
        for end in range(1, len(moves) + 1):
            if (
                end == len(moves)
                or moves[end][1] != moves[end - 1][1] + 1
                or end - first == self._piece_slots
            ):
                yield moves[first:end]
                first = end

    def _send(self, lane: _Lane, pieces: Sequence[Sequence[Move]], after: Event) -> Event:
        layout = self._layout
        lane.queue.wait(after)
        for piece in pieces:
            lane.buffers.rotate()
            buffer, sent = lane.buffers[0]
            wait_for(sent)
            for slot, (number, _) in zip(buffer, piece, strict=False):
                layer, expert = divmod(number, layout.width)
                for stack in layout.layers[layer].stacks:
                    size = stack.expert_bytes
                    slot[stack.offset : stack.offset + size] = self._stacks[stack.name][expert * size :][
                        :size
                    ]
            lane.queue.write(self.address + piece[0][1] * layout.slot_bytes, buffer[: len(piece)])
            sent.record()
        return lane.buffers[0][1]

    def close(self) -> None:
        self._threads.shutdown()
