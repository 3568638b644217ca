"""Drafts with a smaller model, or with the model's own draft head, one token after another."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import cast

from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.cache.pool import PagePool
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

_MAX_TOKENS, _FORCED_TOKENS = 7, 4
_PRIOR = 0.65
_MIN_CATCH_UP, _HORIZON = 64, 256


class DraftModelProposer:
    """Runs the draft model just before the step that verifies its tokens. Its KV cache shares the model's pages.

    It samples with the model's noise, so where the two agree on the probabilities they draw the same token.
    Its vocabulary may be padded to another size than the model's, so ids are checked in both directions.
    """

    def __init__(
        self,
        executor: Executor,
        costs: CostModel,
        target_costs: CostModel,
        pool: PagePool,
        target_vocabulary: int,
    ) -> None:
        self._executor, self._costs, self._target_costs, self._pool = executor, costs, target_costs, pool
        self._model, self._target_vocabulary = executor.program.model, target_vocabulary
        self._rate = AcceptanceRate([_PRIOR])
        self._rates: defaultdict[Sequence, AcceptanceRate] = defaultdict(self._rate.for_one_request)

    def offer(self, batch: DecodeBatch, min_chance: float | None) -> Offers:
        offers, lengths = {}, range(1, 1 + (_MAX_TOKENS if min_chance else _FORCED_TOKENS))
        for sequence in batch.sequences:
            is_near_end = len(sequence.tokens) + _MAX_TOKENS >= self._model.max_context
            if is_near_end or max_draft_length(sequence) < 1:
                continue
            self._skip_cached(sequence)
            [chance] = self._rates[sequence].chances
            # Prefilling a prompt again is wasted if the batch then fills up, as it does at the start of a burst.
            is_early = batch.is_growing or len(sequence.tokens) < sequence.prompt_length + 3
            if not (min_chance and is_early and _behind(sequence) > PAGE_TOKENS):
                offers[sequence] = [chance**length for length in lengths]
        return offers

    def _skip_cached(self, sequence: Sequence) -> None:
        page = sequence.num_draft_computed // PAGE_TOKENS
        while page < sequence.num_computed // PAGE_TOKENS and sequence.pages[page] in self._pool.with_draft:
            page += 1
            sequence.num_draft_computed = page * PAGE_TOKENS

    def cost(self, sequences: Collection[Sequence]) -> DraftCost:
        shape = BatchShape(len(sequences), len(sequences), sum(len(each.tokens) for each in sequences))
        # Computing the tokens that it has missed pays off over the rest of the answer.
        catching_up = sum(
            self._costs.seconds(BatchShape().plus(each.num_draft_computed, behind))
            / min(_HORIZON, max_draft_length(each))
            for each in sequences
            if (behind := _behind(each)) > PAGE_TOKENS
        )
        return DraftCost(2 * catching_up, COST_MARGIN * self._costs.seconds(shape) + HOST_SECONDS)

    def propose(self, lengths: Mapping[Sequence, int], batch: DecodeBatch) -> dict[Sequence, Draft]:
        """A sequence that the draft model is far behind on gets no tokens until it has caught up, a piece a step."""
        drafts, prefill, budget = {}, BatchShape(), 1.5 * self._target_costs.seconds(batch.shape)
        for sequence in sorted(lengths, key=_behind):
            start, known = min(sequence.num_draft_computed, len(sequence.tokens) - 1), len(sequence.tokens)
            count = min(known - start, self._executor.step_tokens - prefill.rows)
            if count > 2:
                affordable = self._costs.max_chunk(prefill, start, count, budget)
                count = min(count, max(affordable, _MIN_CATCH_UP - prefill.rows))
            if count > 0:
                prefill.add(start, count)
                length = min(lengths[sequence], max_draft_length(sequence)) if start + count == known else 0
                drafts[sequence] = Draft([0] * length, self, start + count)
        return drafts

    def fill(self, chunks: list[ScheduledChunk], wait: Wait) -> None:
        inputs, done = list(map(self._catch_up, chunks)), 0
        while inputs:
            drafts = [chunk.draft.tokens for chunk in chunks if len(chunk.draft.tokens) > done]
            for draft, token in zip(drafts, self._run(inputs, wait), strict=True):
                draft[done] = token if 0 <= token < self._target_vocabulary else 0
            done += 1
            inputs = [self._decode(chunk, done) for chunk in chunks if len(chunk.draft.tokens) > done]

    def _catch_up(self, chunk: ScheduledChunk) -> Chunk:
        sequence, end = chunk.sequence, chunk.draft.prefill_end
        start, sequence.num_draft_computed = min(sequence.num_draft_computed, end - 1), end
        # Accepted drafts may have completed the page before.
        self._pool.with_draft.update(sequence.pages[max(0, start // PAGE_TOKENS - 1) : end // PAGE_TOKENS])
        vocabulary = self._model.vocabulary
        tokens = array("i", [token * (token < vocabulary) for token in sequence.tokens[start:end]])
        return Chunk(tokens, start, sequence.pages, self._sampling(chunk, 0) if chunk.draft.tokens else None)

    def _decode(self, chunk: ScheduledChunk, done: int) -> Chunk:
        token = array("i", [chunk.draft.tokens[done - 1]])
        return Chunk(token, chunk.end + done - 1, chunk.sequence.pages, self._sampling(chunk, done))

    def _sampling(self, chunk: ScheduledChunk, done: int) -> SamplingMetadata:
        sampling = cast(ChoiceState, chunk.sequence).sampling_at(chunk.end + done, chunk.draft.tokens[:done])
        if (vocabulary := self._model.vocabulary) > self._target_vocabulary:
            return sampling._replace(mask=None)
        if vocabulary == self._target_vocabulary:
            return sampling
        known = sampling.adjusted < vocabulary
        return sampling._replace(
            top_k=sampling.top_k * (sampling.top_k < vocabulary),
            adjusted=sampling.adjusted[known],
            penalties=sampling.penalties[known],
            biases=sampling.biases[known],
        )

    def _run(self, inputs: list[Chunk], wait: Wait) -> list[int]:
        shape, handle = BatchShape(), self._executor.prepare(Step(inputs))
        handle.submit()
        for chunk in inputs:
            shape.add(chunk.first_position, len(chunk.tokens), chunk.sampling is not None)
        tokens = wait(handle)
        self._costs.observe(shape, max(handle.stage_seconds()))
        return tokens

    def observe(self, chunk: ScheduledChunk, accepted: int) -> None:
        if rate := self._rates.get(chunk.sequence):
            # A draft head reads the model's hidden states, so it computes accepted tokens again with the true ones.
            if not self._executor.program.borrowed:
                chunk.sequence.num_draft_computed += min(accepted, len(chunk.draft.tokens) - 1)
            for index in range(min(accepted + 1, len(chunk.draft.tokens))):
                rate.record(0, index < accepted)

    def release(self, sequence: Sequence) -> None:
        self._rates.pop(sequence, None)
        if len(sequence.tokens) > sequence.prompt_length + PAGE_TOKENS:
            self._rate.fade(0)


def _behind(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.num_draft_computed
