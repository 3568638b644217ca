"""The layout of the mailboxes through which the devices of one stage send each other rows, in the middle of a step.

A message is cut into cells, and each cell has a place of its own in a mailbox: a flag, and room for two messages, which
alternate. The sender counts its messages for each cell, writes the data, and then raises the flag to that count. The
receiver keeps the same count, and waits for it. So nothing is ever reset, and no atomic crosses the bus.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from infc.formats.weights import round_up

FLAG_WORDS = 32
"""A flag has a cache line to itself."""
_CELL_WORDS = 1024


class Control(IntEnum):
    """The words of a stage's control block. A receiver that has waited `PATIENCE` ticks of `CLOCK` sets `FAILED`."""

    FAILED = 0
    CLOCK = 1
    PATIENCE = 2


@dataclass(frozen=True)
class MessageLayout:
    """Where a row of `groups` x `width` words lies in its mailbox. No cell holds parts of two groups."""

    groups: int
    width: int

    @property
    def tile(self) -> int:
        """The words of a message that a cell holds."""
        return min(_CELL_WORDS, max(FLAG_WORDS, 1 << (self.width - 1).bit_length()))

    @property
    def tiles(self) -> int:
        return round_up(self.width, self.tile) // self.tile

    @property
    def cells(self) -> int:
        return self.groups * self.tiles

    @property
    def cell_words(self) -> int:
        return FLAG_WORDS + 2 * self.tile

    def places(self, counts: np.ndarray) -> tuple[np.ndarray, ...]:
        """The index, into a mailbox, of each word of the messages that have these numbers."""
        column = np.arange(self.width)
        cell = np.arange(self.groups)[:, None] * self.tiles + column // self.tile
        rows = np.arange(len(counts))[:, None, None]
        return rows, cell, FLAG_WORDS + counts[:, cell] % 2 * self.tile + column % self.tile
