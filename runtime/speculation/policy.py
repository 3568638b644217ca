"""Chooses, for each stream and step, whether to draft, from which source and how far.

`auto` looks for the least time per token, summed over the step's streams. So a stream that could gain does not
slow many others by more than it saves.
"""

from dataclasses import dataclass, field
from typing import Literal

from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.cache.pool import PagePool
from infc.runtime.scheduling.cost_model import BatchShape, CostModel
from infc.runtime.scheduling.sequence import Draft, ScheduledChunk, Sequence
from infc.runtime.speculation.acceptance import AcceptanceRate
from infc.runtime.speculation.ngram_index import ORDERS, NgramIndex
from infc.runtime.speculation.ngram_proposer import FIRST_ODDS, Guesser, Histories

Mode = Literal["auto", "off", "ngram", "draft"]
MOST_NGRAM_TOKENS, MOST_MODEL_TOKENS = 15, 7
_FORCED_CHANCE, _FORCED_MODEL_TOKENS = 0.1, 4
"""What `ngram` and `draft` do, whatever it costs."""
_CAUTION = 1.15
"""Drafts are taken to cost this much more than predicted."""
_MODEL_MUST_SAVE = 0.88
"""The draft model is paid before its odds for a request are known, so a narrow gain is not worth the risk."""
_HOST_SECONDS, _HOST_SECONDS_A_STREAM = 2e-4, 3e-5
"""A step with drafts cannot be prepared while the one before it runs."""
_MODEL = len(FIRST_ODDS)
"""The draft model's kind, in the odds."""
_SEARCHES_A_STEP = 6
"""In a large batch, streams with no match take turns to look for one, which bounds the host's time."""
_LEAST_CATCH_UP, _HORIZON = 64, 256


@dataclass(frozen=True)
class DraftModel:
    costs: CostModel
    max_context: int
    step_tokens: int
    pool: PagePool
    is_builtin: bool = False
    """Then it reads the model's hidden states, so it goes over accepted drafts again with the true ones."""


@dataclass(slots=True)
class _Stream:
    odds: AcceptanceRate
    guesser: Guesser


@dataclass(slots=True)
class _Choice:
    seconds_per_token: float
    drafts: dict[Sequence, Draft] = field(default_factory=dict)
    gains: dict[Sequence, float] = field(default_factory=dict)
    """The tokens that each draft is expected to add."""


class SpeculationPolicy:
    def __init__(
        self, mode: Mode, costs: CostModel, corpus: NgramIndex | None, model: DraftModel | None
    ) -> None:
        self._mode, self._costs, self._corpus, self._model = mode, costs, corpus, model
        self._odds, self._histories = AcceptanceRate([*FIRST_ODDS, 0.65]), Histories()
        self._streams: dict[Sequence, _Stream] = {}

    def propose(
        self,
        decoders: list[Sequence],
        load: BatchShape,
        rows: int,
        budget: float | None,
        growing: bool = False,
    ) -> dict[Sequence, Draft]:
        if self._mode == "ngram":
            most = min(MOST_NGRAM_TOKENS, rows // len(decoders))
            guessed = {each: self._guesses(each, most, _FORCED_CHANCE)[0] for each in decoders}
            return {each: Draft(tokens) for each, tokens in guessed.items() if tokens}
        if self._mode == "draft":
            able = self._able(decoders)
            return self._model_drafts(able, min(_FORCED_MODEL_TOKENS, rows // max(1, len(able))), load)

        plain = self._costs.seconds(load)
        row_share = (
            _CAUTION * (self._costs.seconds(load, 1, load.context / load.rows) / plain - 1) * len(decoders)
        )
        # A stream's first draft takes chance / (1 + chance) off its time per token, which is at most a half.
        if row_share >= 0.48:
            return {}
        best = self._best_ngrams(decoders, load, rows, budget, max(0.03, row_share / (1 - row_share)))
        if self._model:
            # Reading a prompt again is wasted if the batch then fills up, as it does at the start of a burst.
            able = [
                each
                for each in self._able(decoders)
                if _behind(each) <= PAGE_TOKENS or not (growing or len(each.tokens) < each.prompt_length + 3)
            ]
            best = self._best_model(decoders, able, load, rows, budget, best)
        return best.drafts

    def learn(self, work: ScheduledChunk, accepted: int) -> None:
        """From a draft that has been checked. N-grams need no word, as the tokens themselves tell."""
        if work.draft.model_until and work.draft.tokens and (stream := self._streams.get(work.sequence)):
            if self._model and not self._model.is_builtin:
                work.sequence.drafted += min(accepted, len(work.draft.tokens) - 1)
            for index in range(min(accepted + 1, len(work.draft.tokens))):
                stream.odds.note(_MODEL, index < accepted)

    def leave(self, sequence: Sequence) -> None:
        self._streams.pop(sequence, None)
        if len(sequence.tokens) > sequence.prompt_length + PAGE_TOKENS:
            self._odds.fade(_MODEL)
        if self._mode != "draft" and len(sequence.tokens) > sequence.prompt_length + 1:
            self._histories.add(
                sequence.tenant, sequence.tokens[max(0, sequence.prompt_length - ORDERS[-1]) :]
            )

    def _stream(self, sequence: Sequence) -> _Stream:
        if sequence not in self._streams:
            odds = self._odds.for_one_request()
            self._streams[sequence] = _Stream(odds, Guesser(sequence.tokens, odds))
        return self._streams[sequence]

    def _seconds(self, load: BatchShape, drafts: int) -> float:
        plain, more = self._costs.seconds(load), self._costs.seconds(load, drafts, load.context / load.rows)
        return plain + _CAUTION * (more - plain) + _HOST_SECONDS + _HOST_SECONDS_A_STREAM * load.rows

    # N-grams.

    def _guesses(self, sequence: Sequence, most: int, least_chance: float) -> tuple[list[int], list[float]]:
        guesser = self._stream(sequence).guesser
        guesser.follow(self._histories.of(sequence.tenant), self._corpus)
        return guesser.guesses(min(most, _room(sequence)), least_chance)

    def _best_ngrams(
        self, decoders: list[Sequence], load: BatchShape, rows: int, budget: float | None, least_chance: float
    ) -> _Choice:
        guessed, offers, rest = {}, [], len(decoders) // _SEARCHES_A_STEP
        for number, sequence in enumerate(decoders):
            if rest and self._stream(sequence).guesser.has_nothing_for(rest):
                continue
            guessed[number], chances = self._guesses(sequence, MOST_NGRAM_TOKENS, least_chance)
            tokens = 1.0
            for chance in chances:
                offers.append((1 / (tokens + chance) - 1 / tokens, number, chance))
                tokens += chance
        # Within a stream each token saves less than the one before, so any first part of this order is whole drafts.
        offers.sort()
        steps_per_token = float(len(decoders))
        best, taken = _Choice(self._costs.seconds(load) * steps_per_token), 0
        for count, (change, _, _) in enumerate(offers[:rows], 1):
            steps_per_token, seconds = steps_per_token + change, self._seconds(load, count)
            if (budget and seconds > budget) or (count > taken + 8):
                break
            if seconds * steps_per_token < best.seconds_per_token:
                best.seconds_per_token, taken = seconds * steps_per_token, count
        for _, number, chance in offers[:taken]:
            tokens_so_far = best.drafts.setdefault(sequence := decoders[number], Draft([])).tokens
            tokens_so_far.append(guessed[number][len(tokens_so_far)])
            best.gains[sequence] = best.gains.get(sequence, 0) + chance
        return best

    # The draft model.

    def _able(self, decoders: list[Sequence]) -> list[Sequence]:
        assert self._model
        able = [
            each
            for each in decoders
            if _room(each) > 0 and len(each.tokens) + MOST_MODEL_TOKENS < self._model.max_context
        ]
        for sequence in able:
            self._stream(sequence)
            page = sequence.drafted // PAGE_TOKENS
            while (
                page < sequence.computed // PAGE_TOKENS
                and sequence.pages[page] in self._model.pool.with_draft
            ):
                page += 1
                sequence.drafted = page * PAGE_TOKENS
        return able

    def _best_model(
        self,
        decoders: list[Sequence],
        able: list[Sequence],
        load: BatchShape,
        rows: int,
        budget: float | None,
        ngrams: _Choice,
    ) -> _Choice:
        """The draft model serves the streams for which it promises more than their n-grams."""
        assert self._model
        chances = {each: self._streams[each].odds.chances[_MODEL] for each in able}
        chances = {
            each: chance for each, chance in chances.items() if ngrams.gains.get(each, 0) < chance + chance**2
        }
        if not chances:
            return ngrams
        kept = {each: draft for each, draft in ngrams.drafts.items() if each not in chances}
        kept_rows = sum(len(draft.tokens) for draft in kept.values())
        others = sum(1 / (1 + ngrams.gains.get(each, 0)) for each in decoders if each not in chances)
        one_round = self._model.costs.seconds(
            BatchShape(len(chances), len(chances), sum(len(each.tokens) for each in chances))
        )
        # Reading what it has missed pays off over the rest of the answer.
        catching_up = sum(
            self._model.costs.seconds(BatchShape().plus(each.drafted, behind))
            * 2
            / min(_HORIZON, _room(each))
            for each in chances
            if (behind := _behind(each)) > PAGE_TOKENS
        )
        best, best_length, tokens = float("inf"), 0, dict.fromkeys(chances, 1.0)
        for length in range(1, min(MOST_MODEL_TOKENS, (rows - kept_rows) // len(chances)) + 1):
            tokens = {each: tokens[each] + chance**length for each, chance in chances.items()}
            seconds = self._seconds(load, kept_rows + length * len(chances))
            seconds += length * (_CAUTION * one_round + _HOST_SECONDS) + catching_up
            per_token = seconds * (others + sum(1 / count for count in tokens.values()))
            if per_token >= best or (budget and seconds > budget):
                break
            best, best_length = per_token, length
        if best >= _MODEL_MUST_SAVE * ngrams.seconds_per_token:
            return ngrams
        return _Choice(best, kept | self._model_drafts(list(chances), best_length, load))

    def _model_drafts(
        self, sequences: list[Sequence], length: int, load: BatchShape
    ) -> dict[Sequence, Draft]:
        """A stream that the draft model is far behind on gets no draft until it has caught up, a piece a step."""
        assert self._model
        drafts, reading, seconds = {}, BatchShape(), 1.5 * self._costs.seconds(load)
        for sequence in sorted(sequences, key=_behind) if length else ():
            first, known = min(sequence.drafted, len(sequence.tokens) - 1), len(sequence.tokens)
            count = most = min(known - first, self._model.step_tokens - reading.rows)
            if most > 2:
                affordable = self._model.costs.most_tokens(reading, first, most, seconds)
                count = min(most, max(affordable, _LEAST_CATCH_UP - reading.rows))
            if count > 0:
                reading.add(first, count)
                tokens = [0] * min(length, _room(sequence)) if first + count == known else []
                drafts[sequence] = Draft(tokens, first + count)
        return drafts


def _room(sequence: Sequence) -> int:
    """The drafts that could still be part of the answer."""
    return sequence.end - len(sequence.tokens) - 1


def _behind(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.drafted
