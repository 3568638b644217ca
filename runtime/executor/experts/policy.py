"""Decides which experts have a slot on the card. It holds no weights and reads no clock."""

from collections.abc import Sequence

import numpy as np

Move = tuple[int, int]
"""An expert, by its number over all layers, and the slot that it goes to."""
_RECENT_DECAY, _LASTING_DECAY = 0.95, 0.998
"""For each token. An expert's heat is the sum of two moving averages of its use."""
_MARGIN = 0.1
"""An expert replaces one only if it is this much hotter, since a move costs the RAM as much as three misses."""
_MAX_WEIGHT = 16
"""A step counts for at most this many tokens, so that one prompt does not undo what the answers have shown."""
_SPARE_SHARE, _MAX_SPARE = 64, 64


class ExpertPolicy:
    """A few slots stay empty, so that an expert can arrive before its victim leaves.

    A victim's slot is retired, and is free again only after `release`, since a step in flight may still read it.
    """

    def __init__(self, exists: np.ndarray, slots: int, remembered: np.ndarray | None = None) -> None:
        """`exists` is [layer, expert], as layers may differ in their experts. `remembered` is an earlier `lasting`."""
        self.slots, self._exists = slots, exists.ravel()
        self.slot_of = np.full(exists.size, -1, np.int32)
        self.lasting = (
            np.zeros(exists.size, np.float32) if remembered is None else remembered.astype(np.float32)
        )
        self._recent = self.lasting.copy()
        # With nothing known, every layer gets its first experts.
        self._order = np.broadcast_to(
            np.arange(exists.shape[1], dtype=np.float32) * -1e-9, exists.shape
        ).ravel()
        self._free, self._retired = list(range(slots)), list[int]()
        self.lent = 0
        """How many of the last slots are out of its use."""
        self._spare = (
            0 if slots >= exists.sum() else min(max(1, slots // _SPARE_SHARE), _MAX_SPARE, slots // 2)
        )

    @property
    def heat(self) -> np.ndarray:
        return np.where(self._exists, self._recent + self.lasting + self._order, -np.inf)

    def observe(self, uses: np.ndarray, rows: int) -> None:
        """Takes note of how many of a step's rows chose each expert."""
        weight = min(rows, _MAX_WEIGHT)
        for average, decay in (self._recent, _RECENT_DECAY), (self.lasting, _LASTING_DECAY):
            average += np.float32(1 - decay**weight) * (uses / np.float32(rows) - average)

    def choose(self) -> list[Move]:
        """Takes free slots for the hottest experts that have none. They count as absent until `enter`."""
        heat, absent = self.heat, np.flatnonzero(self._exists & (self.slot_of < 0))
        incoming = _first(absent, -heat, len(self._free))
        vacant = max(0, len(self._free) + len(self._retired) - self._spare)
        victims = _first(np.flatnonzero(self.slot_of >= 0), heat, max(0, len(incoming) - vacant))
        gains = heat[incoming[vacant : vacant + len(victims)]] - heat[victims]
        # The last slots are lent to prompts, so the hottest experts get the first.
        incoming, self._free = incoming[: vacant + int((gains > _MARGIN).sum())], sorted(self._free)
        slots, self._free = self._free[: len(incoming)], self._free[len(incoming) :]
        return list(zip(incoming.tolist(), slots, strict=True))

    def enter(self, moves: Sequence[Move]) -> None:
        """The experts have arrived. The coldest leave, until enough slots are empty again."""
        for expert, slot in moves:
            self.slot_of[expert] = slot
        surplus = self._spare - len(self._free) - len(self._retired)
        self._retire(_first(np.flatnonzero(self.slot_of >= 0), self.heat, max(0, surplus)))

    def release(self) -> None:
        """Says that no step will read the retired slots by the time that anything is written to them."""
        self._free, self._retired = self._free + self._retired, []

    def lend(self, count: int) -> None:
        """Empties the last `count` slots, and keeps them out of use. Those that were lent beyond them come back."""
        first = self.slots - count
        self._retired += range(self.slots - self.lent, first)
        self.slot_of[self.slot_of >= first] = -1
        self._free, self._retired = (
            [slot for slot in each if slot < first] for each in (self._free, self._retired)
        )
        self.lent = count

    def clear(self) -> None:
        self._retire(np.flatnonzero(self.slot_of >= 0))

    def _retire(self, experts: np.ndarray) -> None:
        self._retired += self.slot_of[experts].tolist()
        self.slot_of[experts] = -1


def _first(experts: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """The `count` of these experts that have the lowest keys, in that order."""
    if 0 < count < len(experts):
        experts = experts[np.argpartition(keys[experts], count - 1)[:count]]
    return experts[np.argsort(keys[experts], kind="stable")][:count]
