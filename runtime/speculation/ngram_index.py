"""Finds where a text last had the same few tokens, in constant time."""

from array import array
from typing import Any

import numpy as np

ORDERS = 2, 4, 8
"""The lengths of the n-grams that are indexed."""
BREAK = -1
"""Stands between unrelated texts."""
_MULTIPLIER = 0x9E3779B1
_BULK_FROM = 20
_PIECE = 1 << 20


def hashes(tail: "array[int]") -> list[tuple[int, int]]:
    """Each order and the 32-bit hash of that many last tokens, the longest first."""
    found, state, length = [], 0, 0
    for token in reversed(tail):
        state, length = ((state ^ state >> 15) + token + 2) * _MULTIPLIER & 0xFFFFFFFF, length + 1
        if length in ORDERS:
            found.append((length, state))
    return found[::-1]


def table_size(tokens: int) -> int:
    """At most half full, up to 256 MB."""
    return 1 << min(26, max(12, (2 * len(ORDERS) * tokens).bit_length()))


class NgramIndex:
    """A hash table from an n-gram to the place of the token after it. Later places overwrite earlier ones.

    The text may grow. A given table must be complete.
    """

    def __init__(self, text: Any, table: np.ndarray | None = None) -> None:
        self.text, self._indexed = text, 0 if table is None else len(text)
        self._use(np.zeros(table_size(0), np.int32) if table is None else table)

    def __reduce__(self) -> tuple[Any, ...]:
        return NgramIndex, (array("i", bytes(self.text)), np.array(self.table))

    def _use(self, table: np.ndarray) -> None:
        self.table, self._places, self._shift = table, table.data, 33 - len(table).bit_length()

    def update(self) -> None:
        text = self.text
        if self._indexed == len(text):
            return
        if table_size(len(text)) > len(self._places):
            self._use(np.zeros(table_size(len(text)), np.int32))
            self._indexed = 0
        if len(text) - self._indexed < _BULK_FROM:
            for place in range(self._indexed, len(text)):
                for _, state in hashes(text[max(0, place - ORDERS[-1]) : place]):
                    self._places[state >> self._shift] = place
        else:
            for first in range(self._indexed, len(text), _PIECE):
                self._add_many(first, min(first + _PIECE, len(text)))
        self._indexed = len(text)

    def _add_many(self, first: int, end: int) -> None:
        start = max(0, first - ORDERS[-1])
        lacking = np.full(ORDERS[-1] - (first - start), BREAK, np.int32)
        window = np.concatenate([lacking, np.array(self.text[start:end], np.int32)]).view(np.uint32)
        states = np.zeros(end - first, np.uint32)
        for length in range(1, ORDERS[-1] + 1):
            tokens = window[ORDERS[-1] - length : -length]
            states = ((states ^ states >> 15) + tokens + np.uint32(2)) * np.uint32(_MULTIPLIER)
            if length in ORDERS:
                self.table[states >> np.uint32(self._shift)] = np.arange(first, end, dtype=np.int32)

    def find(
        self, tail: "array[int]", hashed: list[tuple[int, int]], longer_than: int
    ) -> tuple[int, int] | None:
        """The length of the longest match for the tail's end, and the place of the token that followed it."""
        for length, state in hashed:
            if length <= longer_than:
                break
            place = self._places[state >> self._shift]
            if length <= place < len(self.text) and self.text[place - length : place] == tail[-length:]:
                return length, place
        return None
