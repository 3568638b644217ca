"""Drafts by n-gram lookup: in a request's own tokens, in its tenant's earlier answers and in the corpus."""

from array import array
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

from infc.runtime.scheduling.scheduler import DecodeBatch
from infc.runtime.scheduling.sequence import Draft, ScheduledChunk, Sequence
from infc.runtime.speculation.ngram_index import BREAK, ORDERS, NgramIndex, hashes
from infc.runtime.speculation.proposer import AcceptanceRate, Offers, Wait, max_draft_length

_MAX_TOKENS, _FORCED_CHANCE = 15, 0.1
_SEARCHES_PER_STEP = 6
"""In a large batch, sequences with no match take turns to look for one, which bounds the host's time."""
_PRIOR_BY_LENGTH = [0.25, 0.45, 0.65, 0.8, 0.9]
"""The acceptance rate after a match of 2, 4, 8, 16 and 32 tokens or more. Each source learns its own."""
_SOURCES = 3
_KIND_OF_LENGTH = [max(0, length.bit_length() - 2) for length in range(33)]
_MAX_CATCH_UP = 32
_HISTORY_TOKENS, _MAX_HISTORIES = 1 << 18, 64


class NgramProposer:
    def __init__(self, corpus: NgramIndex | None) -> None:
        self._corpus, self._rate = corpus, AcceptanceRate(_PRIOR_BY_LENGTH * _SOURCES)
        self._matchers: dict[Sequence, NgramMatcher] = {}
        self._histories: OrderedDict[str | None, NgramIndex] = OrderedDict()
        """The latest answers of the latest tenants. No tenant's text is ever a draft for another."""

    def offer(self, batch: DecodeBatch, min_chance: float | None) -> Offers:
        offers, interval = {}, len(batch.sequences) // _SEARCHES_PER_STEP if min_chance else 0
        for sequence in batch.sequences:
            if not (matcher := self._matchers.get(sequence)):
                matcher = self._matchers[sequence] = NgramMatcher(sequence.tokens, self._rate)
            if not (interval and matcher.found_nothing_within(interval)):
                matcher.update(self._histories.get(sequence.tenant), self._corpus)
                limit = min(_MAX_TOKENS, max_draft_length(sequence))
                offers[sequence] = matcher.predict(limit, min_chance or _FORCED_CHANCE)
        return offers

    def cost(self, sequences: Collection[Sequence]) -> None:
        """Lookups are free."""

    def propose(self, lengths: Mapping[Sequence, int], batch: DecodeBatch) -> dict[Sequence, Draft]:
        return {
            each: Draft(self._matchers[each].predicted[:length], self) for each, length in lengths.items()
        }

    def fill(self, chunks: list[ScheduledChunk], wait: Wait) -> None:
        """Its drafts have no placeholders."""

    def observe(self, chunk: ScheduledChunk, accepted: int) -> None:
        """The matchers learn from the sequence's tokens instead."""

    def release(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)
        if len(sequence.tokens) <= sequence.prompt_length + 1:
            return
        history = self._histories.pop(sequence.tenant, None) or NgramIndex(array("i"))
        history.text.extend(sequence.tokens[max(0, sequence.prompt_length - ORDERS[-1]) :])
        history.text.append(BREAK)
        if len(history.text) > _HISTORY_TOKENS:
            history = NgramIndex(history.text[-_HISTORY_TOKENS // 2 :])
        self._histories[sequence.tenant] = history
        if len(self._histories) > _MAX_HISTORIES:
            self._histories.popitem(last=False)


class NgramMatcher:
    """Follows one match in one text for as long as it predicts a sequence's tokens.

    Every prediction is checked, whether or not it was drafted, so the acceptance rate costs no device time to learn.
    """

    def __init__(self, tokens: "array[int]", rate: AcceptanceRate) -> None:
        self._tokens, self._own, self._rate = tokens, NgramIndex(tokens), rate.for_one_request()
        self._text: Any = None
        self._seen = self._place = self._length = self._first_kind = 0
        self.predicted: list[int] = []

    def update(self, history: NgramIndex | None, corpus: NgramIndex | None) -> None:
        """Check the match against the new tokens, and look for a longer one."""
        tokens = self._tokens
        if self._seen == len(tokens):
            return
        if len(tokens) - self._seen > _MAX_CATCH_UP:
            self._text, self._length = None, 0
        for position in range(self._seen, len(tokens)):
            if self._text is None:
                break
            hit = self._place < len(self._text) and self._text[self._place] == tokens[position]
            self._rate.record(self._kind(0), hit)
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
                self._first_kind = source * len(_PRIOR_BY_LENGTH)

    def found_nothing_within(self, tokens: int) -> bool:
        """Whether it looked within that many tokens, and found no match."""
        return self._text is None and self._seen > max(0, len(self._tokens) - tokens)

    def _kind(self, ahead: int) -> int:
        return self._first_kind + _KIND_OF_LENGTH[min(self._length + ahead, 32)]

    def predict(self, limit: int, min_chance: float) -> list[float]:
        """Set `predicted`, and return for each of its tokens the chance that it and all before it are right."""
        tokens = self.predicted = list[int]()
        chances, chance, text = [], 1.0, self._text
        while text is not None and len(tokens) < limit:
            chance *= self._rate.chances[self._kind(len(tokens))]
            place = self._place + len(tokens)
            if chance < min_chance or (place >= len(text) and text is not self._tokens):
                break
            # A match that overlaps its own continuation is a repeating pattern.
            if (token := text[place] if place < len(text) else tokens[place - len(text)]) < 0:
                break
            tokens.append(token)
            chances.append(chance)
        return chances
