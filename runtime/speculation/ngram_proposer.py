"""One request's n-gram guesses, from its own text, its tenant's earlier answers and the corpus."""

from array import array
from collections import OrderedDict
from typing import Any

from infc.runtime.speculation.acceptance import AcceptanceRate
from infc.runtime.speculation.ngram_index import BREAK, ORDERS, NgramIndex, hashes

_BY_LENGTH = [0.25, 0.45, 0.65, 0.8, 0.9]
"""A first guess at the odds after a match of 2, 4, 8, 16 and 32 tokens or more."""
_SOURCES = 3
FIRST_ODDS = _BY_LENGTH * _SOURCES
_KIND_OF_LENGTH = [max(0, length.bit_length() - 2) for length in range(33)]
_MOST_SCORED = 32
_HISTORY_TOKENS, _HISTORIES = 1 << 18, 64


class Histories:
    """The latest answers of the latest tenants. No tenant's text is ever a guess for another."""

    def __init__(self) -> None:
        self._indexes: OrderedDict[str | None, NgramIndex] = OrderedDict()

    def of(self, tenant: str | None) -> NgramIndex | None:
        return self._indexes.get(tenant)

    def add(self, tenant: str | None, answer: "array[int]") -> None:
        index = self._indexes.pop(tenant, None) or NgramIndex(array("i"))
        index.text.extend(answer)
        index.text.append(BREAK)
        if len(index.text) > _HISTORY_TOKENS:
            index = NgramIndex(index.text[-_HISTORY_TOKENS // 2 :])
        self._indexes[tenant] = index
        if len(self._indexes) > _HISTORIES:
            self._indexes.popitem(last=False)


class Guesser:
    """Follows one place in one text for as long as it predicts the tokens.

    Every prediction is scored, whether or not it was drafted, so the odds cost no device time to learn.
    """

    def __init__(self, tokens: "array[int]", odds: AcceptanceRate) -> None:
        self._tokens, self._own, self._odds = tokens, NgramIndex(tokens), odds
        self._seen = 0
        self._text: Any = None
        self._place = self._length = self._first_kind = 0

    def follow(self, history: NgramIndex | None, corpus: NgramIndex | None) -> None:
        """Catch up with the tokens."""
        tokens = self._tokens
        if self._seen == len(tokens):
            return
        if len(tokens) - self._seen > _MOST_SCORED:
            self._text, self._length = None, 0
        for position in range(self._seen, len(tokens)):
            if self._text is None:
                break
            hit = self._place < len(self._text) and self._text[self._place] == tokens[position]
            self._odds.note(self._kind(0), hit)
            self._place, self._length = self._place + 1, self._length + 1
            if not hit:
                self._text, self._length = None, 0
        self._seen = len(tokens)
        if self._length >= ORDERS[-1]:
            return
        tail = tokens[-ORDERS[-1] :]
        hashed = hashes(tail)
        for source, index in enumerate((self._own, history, corpus)):
            if index is None:
                continue
            index.update()
            if found := index.find(tail, hashed, self._length):
                self._text, (self._length, self._place) = index.text, found
                self._first_kind = source * len(_BY_LENGTH)

    def has_nothing_for(self, tokens: int) -> bool:
        """Whether it looked within that many tokens, and found no match."""
        return self._text is None and self._seen > max(0, len(self._tokens) - tokens)

    def _kind(self, ahead: int) -> int:
        return self._first_kind + _KIND_OF_LENGTH[min(self._length + ahead, 32)]

    def guesses(self, most: int, least_chance: float) -> tuple[list[int], list[float]]:
        """Tokens, each with the chance that it and all before it are right."""
        tokens: list[int] = []
        chances, chance, text = [], 1.0, self._text
        while text is not None and len(tokens) < most:
            chance *= self._odds.chances[self._kind(len(tokens))]
            place = self._place + len(tokens)
            if chance < least_chance or (place >= len(text) and text is not self._tokens):
                break
            # A match that overlaps its own continuation is a repeating pattern.
            if (token := text[place] if place < len(text) else tokens[place - len(text)]) < 0:
                break
            tokens.append(token)
            chances.append(chance)
        return tokens, chances
