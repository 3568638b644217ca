"""Drafts with a drafter that predicts a whole block of tokens in one step, such as DFlash."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import accumulate
from operator import mul
from typing import cast

from infc.artifact.step import Chunk, Step
from infc.runtime.executor.base import Executor
from infc.runtime.generation.request_state import ChoiceState
from infc.runtime.scheduling.cost_model import BatchShape, CostModel
from infc.runtime.scheduling.scheduler import DecodeBatch
from infc.runtime.scheduling.sequence import Draft, ScheduledChunk, Sequence
from infc.runtime.speculation.proposer import (
    COST_MARGIN,
    HOST_SECONDS,
    AcceptanceRate,
    DraftCost,
    Offers,
    Wait,
    max_draft_length,
)

_PRIOR = 0.65


class BlockProposer:
    """Runs the drafter on a sequence's newest token and a mask for each draft token, just before the model's step.

    The model's own steps write the drafter's keys and values, so it never has to catch up. Those of a block lie in the
    slots that the next step overwrites.
    """

    def __init__(self, executor: Executor, costs: CostModel) -> None:
        self._executor, self._costs, self._model = executor, costs, executor.program.model
        self._rate = AcceptanceRate([_PRIOR])
        self._rates: defaultdict[Sequence, AcceptanceRate] = defaultdict(self._rate.for_one_request)

    def offer(self, batch: DecodeBatch, min_chance: float | None) -> Offers:
        offers = {}
        for sequence in batch.sequences:
            if (length := min(self._model.block_size - 1, max_draft_length(sequence))) > 0:
                offers[sequence] = list(accumulate(self._rates[sequence].chances * length, mul))
        return offers

    def cost(self, sequences: Collection[Sequence]) -> DraftCost:
        count, context = len(sequences), sum(len(each.tokens) for each in sequences)
        shape, longest = BatchShape(count, 0, context), self._model.block_size - 1
        fixed, whole = (
            self._costs.seconds(shape),
            self._costs.seconds(shape, count * longest, context / count),
        )
        return DraftCost(COST_MARGIN * fixed + HOST_SECONDS, COST_MARGIN * (whole - fixed) / longest)

    def propose(self, lengths: Mapping[Sequence, int], batch: DecodeBatch) -> dict[Sequence, Draft]:
        return {sequence: Draft([0] * length, self) for sequence, length in lengths.items()}

    def fill(self, chunks: list[ScheduledChunk], wait: Wait) -> None:
        if not (chunks := [chunk for chunk in chunks if chunk.draft.tokens]):
            return
        shape, handle = BatchShape(), self._executor.prepare(Step(list(map(self._block, chunks))))
        handle.submit()
        for chunk in chunks:
            shape.add(chunk.start, 1 + len(chunk.draft.tokens), len(chunk.draft.tokens))
        tokens = iter(wait(handle))
        for chunk in chunks:
            chunk.draft.tokens[:] = [max(0, next(tokens)) for _ in chunk.draft.tokens]
        self._costs.observe(shape, max(handle.stage_seconds()))

    def _block(self, chunk: ScheduledChunk) -> Chunk:
        """Each mask predicts the token at its own position. A grammar's mask is known only for the first."""
        choice, count = cast(ChoiceState, chunk.sequence), len(chunk.draft.tokens)
        tokens = choice.tokens[chunk.start : chunk.end] + array("i", [self._model.mask_token] * count)
        samplings = [choice.sampling_at(chunk.end)]
        samplings += [choice.unmasked_sampling_at(chunk.end + ahead) for ahead in range(1, count)]
        return Chunk(tokens, chunk.start, choice.pages, samplings[-1], samplings[:-1])

    def observe(self, chunk: ScheduledChunk, accepted: int) -> None:
        if rate := self._rates.get(chunk.sequence):
            for index in range(min(accepted + 1, len(chunk.draft.tokens))):
                rate.record(0, index < accepted)

    def release(self, sequence: Sequence) -> None:
        self._rates.pop(sequence, None)
        self._rate.fade(0)
