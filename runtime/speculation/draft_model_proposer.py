"""Runs the draft model, on the first device and just ahead of the step that checks its tokens."""

from array import array
from collections.abc import Callable, Mapping

from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.executor.base import Executor
from infc.runtime.generation.request_state import ChoiceState
from infc.runtime.scheduling.cost_model import BatchShape
from infc.runtime.scheduling.sequence import ScheduledChunk, Sequence
from infc.runtime.speculation.policy import DraftModel


class DraftModelProposer:
    """The draft shares the model's noise, so where the two agree on the odds they draw the same token.

    Its vocabulary may be padded to another size than the model's, so ids are checked in both directions.
    """

    def __init__(self, pipeline: Executor, model: DraftModel, own_vocabulary: int, vocabulary: int) -> None:
        self._pipeline, self._model = pipeline, model
        self._own_vocabulary, self._vocabulary = own_vocabulary, vocabulary

    def fill(
        self,
        works: list[ScheduledChunk],
        choices: Mapping[Sequence, ChoiceState],
        wait: Callable[..., list[int]],
    ) -> None:
        chunks = []
        for work in works:
            sequence, until = work.sequence, work.draft.model_until
            first = min(sequence.drafted, until - 1)
            how = self._narrowed(choices[sequence].at(until)) if work.draft.tokens else None
            tokens = array(
                "i", [token * (token < self._own_vocabulary) for token in sequence.tokens[first:until]]
            )
            chunks.append(Chunk(tokens, first, sequence.pages, how))
            # Accepted drafts may have completed the page before.
            pages = sequence.pages[max(0, first // PAGE_TOKENS - 1) : until // PAGE_TOKENS]
            self._model.pool.with_draft.update(pages)
            sequence.drafted = until
        done = 0
        while chunks:
            works = [work for work in works if len(work.draft.tokens) > done]
            for work, token in zip(works, self._run(chunks, wait), strict=True):
                work.draft.tokens[done] = token if 0 <= token < self._vocabulary else 0
            done += 1
            chunks = [
                self._next(work, done, choices[work.sequence])
                for work in works
                if len(work.draft.tokens) > done
            ]

    def _next(self, work: ScheduledChunk, done: int, generation: ChoiceState) -> Chunk:
        drafts, position = work.draft.tokens[:done], work.end + done
        how = self._narrowed(generation.at(position, drafts))
        return Chunk(array("i", drafts[-1:]), position - 1, work.sequence.pages, how)

    def _narrowed(self, how: SamplingMetadata) -> SamplingMetadata:
        if self._own_vocabulary > self._vocabulary:
            return how._replace(mask=None)
        if self._own_vocabulary == self._vocabulary:
            return how
        known = how.adjusted < self._own_vocabulary
        return how._replace(
            top_k=how.top_k * (how.top_k < self._own_vocabulary),
            adjusted=how.adjusted[known],
            penalties=how.penalties[known],
            biases=how.biases[known],
        )

    def _run(self, chunks: list[Chunk], wait: Callable[..., list[int]]) -> list[int]:
        load = BatchShape()
        for chunk in chunks:
            load.add(chunk.first_position, len(chunk.tokens), chunk.sampling is not None)
        flight = self._pipeline.prepare(Step(tuple(chunks)))
        flight.submit()
        tokens = wait(flight)
        self._model.costs.observe(load, max(flight.stage_seconds()))
        return tokens
