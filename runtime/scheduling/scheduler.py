"""Chooses the tokens of each step, by one rule.

A sequence has tokens that are known and tokens that are computed, and each step closes that gap within a time
budget, decodes first. Chunked prefill, prefix hits, resuming and verifying drafts all follow from that.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple, Protocol

from infc.artifact.step import MAX_SEQUENCES, heap_words
from infc.formats.kv_cache import pages_for
from infc.runtime.scheduling.cost_model import BatchShape, CostModel
from infc.runtime.scheduling.fairness import FairShare, next_in, queues_of, record_turn
from infc.runtime.scheduling.kv_cache_manager import KVCacheManager
from infc.runtime.scheduling.sequence import NO_DRAFT, Draft, ScheduledChunk, Sequence

MIXED_STEP_RATIO = 2.85
"""A step that also prefills takes this many times as long as its decodes alone."""
_PREFILL_STEP_RATIO = 32
"""With nothing to decode, a step takes this many times as long as one token: long enough to be efficient, and
short enough for a new request. A pipeline takes shorter steps, so that one prompt fills it."""
_MAX_MIXED_STEPS = 50
_MAX_PROMPT_LOGITS = 64
"""Each prompt logprob in a step sends a row of logits to the host, which every stream then waits for."""


@dataclass(frozen=True)
class SchedulerLimits:
    step_tokens: int
    heap_words: int
    stages: int = 1
    step_budget: float | None = None
    """In seconds. With None, it follows the measured steps."""


@dataclass(slots=True)
class SchedulerOutput:
    """The chunks of one step, and how much room the step has left."""

    rows_left: int
    words_left: int
    chunks: list[ScheduledChunk] = field(default_factory=list)
    shape: BatchShape = field(default_factory=BatchShape)
    drafting: list[ScheduledChunk] = field(default_factory=list)
    """The chunks that have a draft."""


class DecodeBatch(NamedTuple):
    """The decodes of a step, to which drafts may be added."""

    sequences: list[Sequence]
    shape: BatchShape
    """The step's shape without drafts."""
    max_rows: int
    """For all drafts together."""
    budget: float | None = None
    is_growing: bool = False
    """Whether prompts are in prefill, so that more sequences are about to join."""


class DraftPlanner(Protocol):
    def propose(self, batch: DecodeBatch) -> dict[Sequence, Draft]: ...


class Scheduler:
    def __init__(
        self,
        kv_manager: KVCacheManager,
        costs: CostModel,
        limits: SchedulerLimits,
        planner: DraftPlanner | None,
    ) -> None:
        self.kv_manager, self.costs, self.limits, self._planner = kv_manager, costs, limits, planner
        self._shares = FairShare()
        self._steps = self._mixed_steps = 0
        self._decode_seconds = 0.0

    def schedule(self, after: SchedulerOutput | None = None) -> SchedulerOutput | None:
        """Choose the next step, if there is work that can start.

        With `after`, choose the step that will start once that one completes. Its decodes are scheduled without
        their tokens, so there is none if the choice would depend on them.
        """
        manager, awaited = self.kv_manager, []
        if after:
            chunks = [chunk for chunk in after.chunks if chunk.generates and chunk.sequence.running]
            if not chunks or [each for each in chunks if each.draft.tokens or each.sequence.needs_last_token]:
                return None
            awaited = [chunk.sequence for chunk in chunks if chunk.end + 1 < chunk.sequence.max_length]
        if manager.may_admit:
            manager.admit()
        prefills = [each for each in manager.running if len(each.tokens) - each.num_scheduled > 1]
        if prefills:
            prefills = [each for each in manager.skip_cached(prefills) if each.num_unscheduled > 1]
        gaps = [len(each.tokens) - each.num_scheduled for each in manager.running]
        decodes = [each for each, gap in zip(manager.running, gaps, strict=True) if gap == 1]
        decodes += [each for each in awaited if each.running]
        streams = len([gap for gap in gaps if gap <= 1])

        output = SchedulerOutput(self.limits.step_tokens, self.limits.heap_words)
        self._steps += 1
        # Streams are spread over the steps in flight, so that every stage has some.
        decodes = self._fit_decodes(decodes, -(-streams // self.limits.stages), output)
        # Each running sequence keeps its right to a sampled row.
        drafts, rows = {}, min(output.rows_left - 1, MAX_SEQUENCES - len(manager.running))
        if self._planner and decodes and rows > 0:
            batch = DecodeBatch(decodes, output.shape, rows, self.limits.step_budget, streams < len(gaps))
            drafts = self._planner.propose(batch)
        if after and drafts:
            return None
        self._add_decodes(decodes, drafts, output)
        if prefills and not self._should_decode_alone(output, prefills):
            self._add_prefills(prefills, output, streams)
        return output if output.chunks else None

    def _fit_decodes(self, decodes: list[Sequence], limit: int, output: SchedulerOutput) -> list[Sequence]:
        """Reserve room for as many decodes as fit. Those that have waited longest go first."""
        # Pages come first, or a stream that can get none would take the place of one that can go on.
        if full := self.kv_manager.without_room(decodes):
            for sequence in sorted(full, key=attrgetter("rank")):
                if sequence.running:
                    self.kv_manager.allocate(sequence, sequence.num_scheduled + 1)
            stuck = self.kv_manager.without_room([each for each in full if each.running])
            decodes = [each for each in decodes if each.running and each not in stuck]
        pages = sum([len(each.pages) + 1 + each.mask_words for each in decodes])
        words = heap_words(pages, 1, sum([each.num_adjusted for each in decodes]))
        if len(decodes) > (limit := min(limit, output.rows_left)) or words > output.words_left:
            decodes = sorted(decodes, key=attrgetter("last_step"))[:limit]
            totals = list(accumulate(each.heap_words(len(each.pages) + 1) for each in decodes))
            del decodes[bisect_right(totals, output.words_left) :]
            words = totals[len(decodes) - 1] if decodes else 0
        output.rows_left, output.words_left = output.rows_left - len(decodes), output.words_left - words
        context = sum([each.num_scheduled + 1 for each in decodes])
        output.shape = BatchShape(len(decodes), len(decodes), context)
        return decodes

    def _add_decodes(
        self, decodes: list[Sequence], drafts: dict[Sequence, Draft], output: SchedulerOutput
    ) -> None:
        mark_scheduled = self.kv_manager.mark_scheduled
        for sequence in decodes:
            start, sequence.last_step = sequence.num_scheduled, self._steps
            draft = self._fit_draft(sequence, drafts[sequence], output) if sequence in drafts else NO_DRAFT
            chunk = mark_scheduled(ScheduledChunk(sequence, start, start + 1, True, draft))
            output.chunks.append(chunk)
            if draft.proposer:
                output.drafting.append(chunk)

    def _fit_draft(self, sequence: Sequence, draft: Draft, output: SchedulerOutput) -> Draft:
        """Reserve room for a draft, and cut it to what fits."""
        count = len(draft.tokens)
        row_words = sequence.heap_words(1, count * sequence.needs_last_token)
        count = self.kv_manager.allocate_drafts(sequence, min(count, output.words_left // row_words))
        output.rows_left -= count
        output.words_left -= count * row_words
        output.shape.rows += count
        output.shape.samples += count
        output.shape.pairs += count * sequence.num_scheduled
        return draft._replace(tokens=draft.tokens[:count])

    def _should_decode_alone(self, output: SchedulerOutput, prefills: list[Sequence]) -> bool:
        """The budget follows the time of decodes alone, which a long prompt would never let be measured."""
        self._mixed_steps += bool(output.chunks)
        is_due = self._mixed_steps >= _MAX_MIXED_STEPS and output.chunks
        if not (is_due and all(each.num_scheduled for each in prefills)):
            return False
        self._mixed_steps = 0
        return not self.limits.step_budget

    def _budget(self, output: SchedulerOutput, streams: int, depth: int) -> float:
        if self.limits.step_budget:
            return self.limits.step_budget
        if output.chunks:
            self._decode_seconds = self.costs.typical_seconds(output.shape)
        one_token = self.costs.seconds(BatchShape().plus(depth, 1))
        if streams:
            return MIXED_STEP_RATIO * (self._decode_seconds or one_token)
        return max(4, _PREFILL_STEP_RATIO / self.limits.stages**2) * one_token

    def _add_prefills(self, prefills: list[Sequence], output: SchedulerOutput, streams: int) -> None:
        self._shares.keep_only({sequence.tenant for sequence in prefills})
        manager, budget, is_first = self.kv_manager, None, True
        for queue in queues_of(prefills, self._shares.seconds.__getitem__):
            left = queue.copy()
            while left:
                left.remove(sequence := next_in(left))
                # It may have lost its pages, or another's chunk in this step may be about to give it more.
                if not (sequence.running and manager.needs_computing(sequence)):
                    continue
                start, before = sequence.num_scheduled, self.costs.seconds(output.shape)
                budget = budget or self._budget(output, streams, start)
                # One token goes in whatever the budget, so that a prompt always advances.
                if not (count := self._chunk_length(sequence, output, budget, minimum=int(is_first))):
                    return
                if (end := manager.allocate(sequence, start + count)) <= start:
                    continue
                if len(left) == len(queue) - 1:
                    record_turn(queue, sequence)
                is_first = False
                chunk = ScheduledChunk(sequence, start, end, end == len(sequence.tokens))
                output.chunks.append(manager.mark_scheduled(chunk))
                output.shape.add(start, end - start, end - start if sequence.wants_prompt_logits else 1)
                output.rows_left -= end - start
                output.words_left -= sequence.heap_words(len(sequence.pages))
                self._shares.seconds[sequence.tenant] += self.costs.seconds(output.shape) - before
                if end == start + count < len(sequence.tokens):
                    return

    def _chunk_length(self, sequence: Sequence, output: SchedulerOutput, budget: float, minimum: int) -> int:
        if sequence.heap_words(pages_for(len(sequence.tokens))) > output.words_left:
            return 0
        limit = min(sequence.num_unscheduled, output.rows_left)
        if sequence.wants_prompt_logits:
            spare = min(_MAX_PROMPT_LOGITS, MAX_SEQUENCES - len(self.kv_manager.running))
            limit = min(limit, 1 + max(0, spare - output.shape.samples + len(output.chunks)))
        affordable = self.costs.max_chunk(output.shape, sequence.num_scheduled, limit, budget)
        return min(limit, max(minimum, affordable))
