"""Chooses, for each sequence and step, whether to draft, with which proposer and how far.

It looks for the least time per token, summed over the step's sequences. So a sequence that could gain does not
slow many others by more than it saves. Predictions can be wrong, so each proposer also has a `DraftBudget`.
"""

import math
from collections import Counter
from copy import copy
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.executor.base import StepHandle
from infc.runtime.scheduling.cost_model import BatchShape, CostModel
from infc.runtime.scheduling.scheduler import DecodeBatch
from infc.runtime.scheduling.sequence import Draft, ScheduledChunk, Sequence
from infc.runtime.speculation.budget import ALLOWANCE, DraftBudget
from infc.runtime.speculation.proposer import COST_MARGIN, HOST_SECONDS, DraftCost, Offers, Proposer, Wait

_HOST_SECONDS_PER_ROW = 3e-5
_PAID_MUST_SAVE = 0.88
"""A proposer with a cost is paid before its acceptance rate is known, so a narrow gain is not worth the risk."""
_PATIENCE = 8
"""The search ends after this many extensions in a row that gain nothing, and two more for each sequence if they
are of one token each."""
_LONG_DRAFT = 15
_UNEVEN_GAINS = 0.5
"""In a large batch, drafts must still pay if they add this much more to the step."""
_REST = 8
"""A proposer with a cost learns nothing while it is not used, so it is asked only once in this many steps."""
_LOOKUP_SECONDS, _MAX_FREE_REST = 4e-5, 4
"""The host's time to look for one sequence's drafts, and half its time to decide. Where that is over the allowance of
a step, any proposer that gave no draft skips some."""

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
        self._costs, self._is_forced = costs, is_forced
        self._budgets = {proposer: DraftBudget() for proposer in proposers}
        self._shape, self._plain, self._turn = BatchShape(1, 1), 0.0, 0
        """The last proposal's step and its seconds, both without drafts, and the count of proposals."""
        self._token_seconds = 0.0
        """What an accepted token saves."""
        self._refused: dict[Proposer, tuple[int, int]] = {}
        """For one that gave no draft, the count of sequences that there were, and the steps between its turns."""

    def propose(self, batch: DecodeBatch) -> dict[Sequence, Draft]:
        if self._is_forced:
            [proposer] = self._budgets
            offers = proposer.offer(batch, None)
            lengths = {each: min(len(own), batch.max_rows // len(offers)) for each, own in offers.items()}
            return proposer.propose({each: length for each, length in lengths.items() if length}, batch)

        count = len(batch.sequences)
        awake = [each for each in self._budgets if not self._is_resting(each, count)]
        # Drafts are judged against the step without them, which would never be measured if they went on.
        if awake and self._costs.needs_measuring(batch.shape) and not batch.is_growing:
            return {}
        drafts = self._decide(batch, awake) if awake else {}
        self._turn += 1
        drafting = {draft.proposer for draft in drafts.values()}
        for proposer, budget in self._budgets.items():
            if proposer in drafting:
                # The step cannot be prepared while the one before runs, even if it has no drafts in the end.
                budget.spend(_host_seconds(count) / len(drafting))
            else:
                budget.allow()
        return drafts

    def _is_resting(self, proposer: Proposer, count: int) -> bool:
        refused_at, rest = self._refused.get(proposer, (0, 1))
        return refused_at == count and self._turn % rest > 0

    def _decide(self, batch: DecodeBatch, proposers: list[Proposer]) -> dict[Sequence, Draft]:
        count, plain = len(batch.sequences), self._costs.draft_seconds(batch.shape, 0)
        self._shape, self._plain = copy(batch.shape), plain
        # Each row wakes fewer experts than the one before, so those of a long draft may be the cheapest.
        row_seconds = min(self._added_seconds(rows) / rows for rows in (1, _LONG_DRAFT * count))
        # A stream that ends early spares the others only its row, so in a batch a token counts for less than its share.
        self._token_seconds = plain if count == 1 else (plain / count + min(row_seconds, plain / count)) / 2
        row_share = count * COST_MARGIN * row_seconds / (plain + COST_MARGIN * row_seconds)
        best = DraftDecision(plain * count, {}, {})
        rest = min(_MAX_FREE_REST, 1 + int((2 + count) * _LOOKUP_SECONDS / (ALLOWANCE * plain)))
        for proposer in proposers:
            self._refused[proposer] = count, rest
            can_pay = self._budgets[proposer].credit(plain) >= _host_seconds(count) + row_seconds
            # A sequence's first draft token takes chance / (1 + chance) off its time per token: at most a half.
            if can_pay and row_share < 0.48:
                best = self._consult(best, proposer, batch, max(0.03, row_share / (1 - row_share)))
        return best.drafts

    def fill(self, chunks: list[ScheduledChunk], wait: Wait) -> None:
        """Complete the drafts of the last proposal, and charge each proposer for its steps and its rows."""
        rows = sum(len(chunk.draft.tokens) for chunk in chunks)
        row_seconds = self._added_seconds(rows) / rows if rows and not self._is_forced else 0
        for proposer, budget in self._budgets.items():
            own = [chunk for chunk in chunks if chunk.draft.proposer is proposer]
            behind = [each.sequence for each in own if _catches_up(each)]
            budget.spend(row_seconds * sum(len(chunk.draft.tokens) for chunk in own))
            proposer.fill(own, partial(_charging, wait, budget, behind))

    def observe(self, chunk: ScheduledChunk, accepted: int) -> None:
        if proposer := chunk.draft.proposer:
            proposer.observe(chunk, accepted)
            self._budgets[proposer].save(chunk.sequence, accepted * self._token_seconds)

    def release(self, sequence: Sequence) -> None:
        for proposer, budget in self._budgets.items():
            proposer.release(sequence)
            budget.release(sequence)

    def _consult(
        self, best: DraftDecision, proposer: Proposer, batch: DecodeBatch, min_chance: float
    ) -> DraftDecision:
        """A proposer serves the sequences for which it promises more than the ones before it."""
        offers = proposer.offer(batch, min_chance)
        offers = {each: own for each, own in offers.items() if sum(own[:2]) > best.gains.get(each, 0)}
        if not offers:
            return best
        cost = proposer.cost(offers)
        better = self._improve(best, proposer, offers, cost, batch)
        # Only drafting can show that its last tokens were unlucky, so spare credit goes to a hopeful try.
        # That takes two turns, since a step that is scheduled ahead is scheduled again if it has drafts.
        if cost and better is best and self._budgets[proposer].has_spare and self._turn % _REST < 2:
            hoped = {each: list(map(math.sqrt, own)) for each, own in offers.items()}
            better = self._improve(best, proposer, hoped, cost, batch)
        if better is not best:
            del self._refused[proposer]
        elif cost:
            self._refused[proposer] = len(batch.sequences), _REST
        return better

    def _improve(
        self,
        best: DraftDecision,
        proposer: Proposer,
        offers: Offers,
        cost: DraftCost | None,
        batch: DecodeBatch,
    ) -> DraftDecision:
        """Take as many of a proposer's offered tokens as give the least time per token, if that beats `best`."""
        sequences, credit = list(offers), self._budgets[proposer].credit(self._plain)
        extensions, (fixed, per_token) = _extensions(offers, is_batched=bool(cost)), cost or (0.0, 0.0)
        drafts = {each: draft for each, draft in best.drafts.items() if each not in offers}
        gains = {each: gain for each, gain in best.gains.items() if each not in offers}
        rows = sum(len(draft.tokens) for draft in drafts.values())
        steps_per_token = len(batch.sequences) + sum(1 / (1 + gain) - 1 for gain in gains.values())
        lowest, taken = best.seconds_per_token * (_PAID_MUST_SAVE if cost else 1), 0
        limit = min(
            batch.budget or math.inf, self._plain + COST_MARGIN * (self._added_seconds(rows) + credit)
        )
        patience = _PATIENCE if cost else _PATIENCE + 2 * len(sequences)
        fixed += self._plain + _host_seconds(batch.shape.rows)
        for count, tokens in enumerate(extensions, 1):
            rows += len(tokens)
            steps_per_token += sum([change for change, _ in tokens])
            seconds = fixed + per_token * count + COST_MARGIN * self._added_seconds(rows)
            if rows > batch.max_rows or seconds > limit or count > taken + patience:
                break
            if seconds * steps_per_token < lowest and self._helps_most(seconds, steps_per_token):
                lowest, taken = seconds * steps_per_token, count
        if not taken:
            return best
        lengths = Counter(sequences[index] for tokens in extensions[:taken] for _, index in tokens)
        gains |= {each: sum(offers[each][:length]) for each, length in lengths.items()}
        return DraftDecision(lowest, drafts | proposer.propose(lengths, batch), gains)

    def _helps_most(self, seconds: float, steps_per_token: float) -> bool:
        """Every stream of a batch pays for a longer step, and some gain nothing. So a narrow gain is not taken."""
        count = self._shape.rows
        cautious = seconds + _UNEVEN_GAINS * (1 - 1 / count) * (seconds - self._plain)
        return cautious * steps_per_token < self._plain * count

    def _added_seconds(self, drafts: int) -> float:
        """What that many draft tokens add to the step of the last proposal. A lucky measurement makes none free."""
        shape, costs = self._shape, self._costs
        fitted = costs.seconds(shape, drafts, shape.context / shape.rows) - costs.seconds(shape)
        return max(costs.draft_seconds(shape, drafts) - self._plain, fitted / 2)


def _host_seconds(count: int) -> float:
    return HOST_SECONDS + _HOST_SECONDS_PER_ROW * count


def _catches_up(chunk: ScheduledChunk) -> bool:
    return chunk.draft.prefill_end - chunk.sequence.num_draft_computed > PAGE_TOKENS


def _charging(wait: Wait, budget: DraftBudget, behind: list[Sequence], handle: StepHandle) -> list[int]:
    """Wait for a proposer's step, and charge for it. Its first is the one that catches up."""
    tokens, seconds = wait(handle), max(handle.stage_seconds()) + HOST_SECONDS
    if behind:
        budget.lend(behind, seconds)
        behind.clear()
    else:
        budget.spend(seconds)
    return tokens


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
