"""Chooses, for each sequence and step, whether to draft, with which proposer and how far.

It looks for the least time per token, summed over the step's sequences. So a sequence that could gain does not
slow many others by more than it saves.
"""

import math
from collections import Counter
from itertools import zip_longest
from typing import NamedTuple

from infc.runtime.scheduling.cost_model import BatchShape, CostModel
from infc.runtime.scheduling.scheduler import DecodeBatch
from infc.runtime.scheduling.sequence import Draft, ScheduledChunk, Sequence
from infc.runtime.speculation.proposer import COST_MARGIN, HOST_SECONDS, Offers, Proposer, Wait

_HOST_SECONDS_PER_ROW = 3e-5
_PAID_MUST_SAVE = 0.88
"""A proposer with a cost is paid before its acceptance rate is known, so a narrow gain is not worth the risk."""
_PATIENCE = 8
"""The search ends after this many extensions in a row that gain nothing."""

_Token = tuple[float, int]
"""What a draft token adds to the steps per token, which is negative, and the index of its sequence."""


class DraftDecision(NamedTuple):
    seconds_per_token: float
    drafts: dict[Sequence, Draft]
    gains: dict[Sequence, float]
    """The tokens that each draft is expected to add."""


class SpeculationPolicy:
    def __init__(self, proposers: list[Proposer], costs: CostModel, is_forced: bool = False) -> None:
        """Cheaper proposers come first. If `is_forced`, there is one, and it drafts whatever that costs."""
        self._proposers, self._costs, self._is_forced = proposers, costs, is_forced

    def propose(self, batch: DecodeBatch) -> dict[Sequence, Draft]:
        if self._is_forced:
            [proposer] = self._proposers
            offers = proposer.offer(batch, None)
            lengths = {each: min(len(own), batch.max_rows // len(offers)) for each, own in offers.items()}
            return proposer.propose({each: length for each, length in lengths.items() if length}, batch)

        shape, count = batch.shape, len(batch.sequences)
        plain = self._costs.seconds(shape)
        row_share = self._added_seconds(shape, plain, 1) / plain * count
        # A sequence's first draft token takes chance / (1 + chance) off its time per token, which is at most a half.
        if row_share >= 0.48:
            return {}
        best, min_chance = DraftDecision(plain * count, {}, {}), max(0.03, row_share / (1 - row_share))
        for proposer in self._proposers:
            # A proposer serves the sequences for which it promises more than the ones before it.
            offers = proposer.offer(batch, min_chance)
            offers = {each: own for each, own in offers.items() if sum(own[:2]) > best.gains.get(each, 0)}
            if offers:
                best = self._improve(best, proposer, offers, batch)
        return best.drafts

    def fill(self, chunks: list[ScheduledChunk], wait: Wait) -> None:
        for proposer in self._proposers:
            proposer.fill([chunk for chunk in chunks if chunk.draft.proposer is proposer], wait)

    def observe(self, chunk: ScheduledChunk, accepted: int) -> None:
        if chunk.draft.proposer:
            chunk.draft.proposer.observe(chunk, accepted)

    def release(self, sequence: Sequence) -> None:
        for proposer in self._proposers:
            proposer.release(sequence)

    def _improve(
        self, best: DraftDecision, proposer: Proposer, offers: Offers, batch: DecodeBatch
    ) -> DraftDecision:
        """Take as many of a proposer's offered tokens as give the least time per token, if that beats `best`."""
        sequences, cost = list(offers), proposer.cost(offers)
        extensions, (fixed, per_token) = _extensions(offers, is_batched=bool(cost)), cost or (0.0, 0.0)
        drafts = {each: draft for each, draft in best.drafts.items() if each not in offers}
        gains = {each: gain for each, gain in best.gains.items() if each not in offers}
        rows = sum(len(draft.tokens) for draft in drafts.values())
        steps_per_token = len(batch.sequences) + sum(1 / (1 + gain) - 1 for gain in gains.values())
        lowest, taken = best.seconds_per_token * (_PAID_MUST_SAVE if cost else 1), 0
        plain = self._costs.seconds(batch.shape)
        fixed += plain + HOST_SECONDS + _HOST_SECONDS_PER_ROW * batch.shape.rows
        for count, tokens in enumerate(extensions, 1):
            rows += len(tokens)
            steps_per_token += sum([change for change, _ in tokens])
            seconds = fixed + per_token * count + self._added_seconds(batch.shape, plain, rows)
            if rows > batch.max_rows or seconds > (batch.budget or math.inf) or count > taken + _PATIENCE:
                break
            if seconds * steps_per_token < lowest:
                lowest, taken = seconds * steps_per_token, count
        if not taken:
            return best
        lengths = Counter(sequences[index] for tokens in extensions[:taken] for _, index in tokens)
        gains |= {each: sum(offers[each][:length]) for each, length in lengths.items()}
        return DraftDecision(lowest, drafts | proposer.propose(lengths, batch), gains)

    def _added_seconds(self, shape: BatchShape, plain: float, drafts: int) -> float:
        """A cautious estimate of what that many draft tokens add to a step that takes `plain` seconds."""
        return COST_MARGIN * (self._costs.seconds(shape, drafts, shape.context / shape.rows) - plain)


def _extensions(offers: Offers, is_batched: bool) -> list[list[_Token]]:
    """The order in which to lengthen drafts: all by one token if a model computes them together, else the best one."""
    by_sequence: list[list[_Token]] = []
    for index, chances in enumerate(offers.values()):
        by_sequence.append(tokens := [])
        expected = 1.0
        for chance in chances:
            tokens.append((1 / (expected + chance) - 1 / expected, index))
            expected += chance
    if is_batched:
        return [list(filter(None, tokens)) for tokens in zip_longest(*by_sequence)]
    # Within a sequence each token saves less than the one before, so any first part of this order is whole drafts.
    return [[token] for token in sorted(token for tokens in by_sequence for token in tokens)]
