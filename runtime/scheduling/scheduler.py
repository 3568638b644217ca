"""One rule: a sequence has tokens that are known and tokens that are computed, and each step closes that gap
within a time budget, decodes first. Prefill, chunking, prefix hits, resuming and checking drafts all follow.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

from infc.artifact.step import MAX_SEQUENCES, heap_words
from infc.formats.kv_cache import pages_for
from infc.runtime.scheduling.cost_model import BatchShape, CostModel
from infc.runtime.scheduling.fairness import FairShare, lines_of, note_turn, take_next
from infc.runtime.scheduling.kv_cache_manager import KVCacheManager
from infc.runtime.scheduling.sequence import NO_DRAFT, Draft, ScheduledChunk, Sequence

MIXED_STEP_RATIO = 2.85
"""A step that also reads prompts takes this many times as long as its decodes alone."""
_MIXED_STEPS = 50
_SCORED_A_STEP = 64
"""Each scored prompt token sends a row of logits to the host, which every stream then waits for."""
_LONE_STRETCH = 32
"""With nothing to decode, a step takes this many times as long as one token: long enough to be efficient, and
short enough for a newcomer. A pipeline takes shorter steps, so that one prompt fills it."""


@dataclass(frozen=True)
class SchedulerLimits:
    step_tokens: int
    heap_words: int
    stages: int = 1
    step_budget: float | None = None
    """Seconds. None follows the measured steps."""


@dataclass(slots=True)
class SchedulerOutput:
    rows_left: int
    words_left: int
    work: list[ScheduledChunk] = field(default_factory=list)
    load: BatchShape = field(default_factory=BatchShape)


class DraftPlanner(Protocol):
    def propose(
        self,
        decoders: list[Sequence],
        load: BatchShape,
        rows: int,
        budget: float | None,
        growing: bool = False,
    ) -> dict[Sequence, Draft]:
        """Drafts of that many rows in all, for a step that has this load without them.

        `growing` says that prompts are being read, so that more streams are about to join.
        """


class Scheduler:
    def __init__(
        self,
        kv_manager: KVCacheManager,
        costs: CostModel,
        limits: SchedulerLimits,
        speculator: DraftPlanner | None = None,
    ) -> None:
        self.kv_manager, self.costs, self.limits, self.speculator = kv_manager, costs, limits, speculator
        self._shares = FairShare()
        self._steps = self._mixed_steps = 0
        self._decode_seconds = 0.0

    def plan(self, after: SchedulerOutput | None = None) -> SchedulerOutput | None:
        """The next step, if there is work that can start.

        With `after`, the step that will start once that one lands. Its decodes are planned without their tokens,
        which is impossible if the plan would depend on them.
        """
        kv_manager, awaited = self.kv_manager, []
        if after:
            answering = [work for work in after.work if work.answers and work.sequence.running]
            if not answering or [work for work in answering if work.draft.tokens or work.sequence.penalised]:
                return None
            awaited = [work.sequence for work in answering if work.end + 1 < work.sequence.end]
        if kv_manager.may_admit:
            kv_manager.admit()
        prompts = [each for each in kv_manager.running if len(each.tokens) - each.scheduled > 1]
        if prompts:
            prompts = [each for each in kv_manager.skip_cached(prompts) if each.gap > 1]
        gaps = [len(each.tokens) - each.scheduled for each in kv_manager.running]
        decoders = [each for each, gap in zip(kv_manager.running, gaps, strict=True) if gap == 1]
        decoders += [each for each in awaited if each.running]
        streams = len([gap for gap in gaps if gap <= 1])

        plan = SchedulerOutput(self.limits.step_tokens, self.limits.heap_words)
        self._steps += 1
        # Streams are spread over the steps in flight, so that every stage has some.
        decoders = self._that_fit(decoders, -(-streams // self.limits.stages), plan)
        drafts = self._drafts(decoders, plan, growing=streams < len(gaps))
        if after and drafts:
            return None
        self._add_decodes(decoders, drafts, plan)
        if prompts and not self._measures_decodes(plan, prompts):
            self._add_prompts(prompts, plan, streams)
        return plan if plan.work else None

    def _that_fit(self, decoders: list[Sequence], most: int, plan: SchedulerOutput) -> list[Sequence]:
        # Pages come first, or a stream that can get none would take the place of one that can go on.
        if full := self.kv_manager.lacking(decoders):
            for sequence in sorted(full, key=lambda each: each.rank):
                if sequence.running:
                    self.kv_manager.grow(sequence, sequence.scheduled + 1)
            stuck = self.kv_manager.lacking([each for each in full if each.running])
            decoders = [each for each in decoders if each.running and each not in stuck]
        words = heap_words(
            sum([len(each.pages) + 1 + each.mask_words for each in decoders]),
            1,
            sum([each.adjusted for each in decoders]),
        )
        if len(decoders) > min(most, plan.rows_left) or words > plan.words_left:
            decoders = sorted(decoders, key=_last_step)[: min(most, plan.rows_left)]
            totals = list(accumulate(each.heap_words(len(each.pages) + 1) for each in decoders))
            del decoders[bisect_right(totals, plan.words_left) :]
            words = totals[len(decoders) - 1] if decoders else 0
        plan.rows_left, plan.words_left = plan.rows_left - len(decoders), plan.words_left - words
        plan.load = BatchShape(len(decoders), len(decoders), sum([each.scheduled + 1 for each in decoders]))
        return decoders

    def _drafts(
        self, decoders: list[Sequence], plan: SchedulerOutput, growing: bool
    ) -> dict[Sequence, Draft]:
        # Each running sequence keeps its right to a sampled row.
        rows = min(plan.rows_left - 1, MAX_SEQUENCES - len(self.kv_manager.running))
        if not self.speculator or not decoders or rows < 1:
            return {}
        return self.speculator.propose(decoders, plan.load, rows, self.limits.step_budget, growing)

    def _add_decodes(
        self, decoders: list[Sequence], drafts: dict[Sequence, Draft], plan: SchedulerOutput
    ) -> None:
        start, load = self.kv_manager.start, plan.load
        for sequence in decoders:
            first, draft = sequence.scheduled, NO_DRAFT
            if sequence in drafts:
                draft = self._trimmed(sequence, drafts[sequence], plan)
                count = len(draft.tokens)
                plan.rows_left -= count
                load.rows, load.samples, load.pairs = (
                    load.rows + count,
                    load.samples + count,
                    load.pairs + count * first,
                )
            sequence.last_step = self._steps
            plan.work.append(start(ScheduledChunk(sequence, first, first + 1, True, draft)))

    def _trimmed(self, sequence: Sequence, draft: Draft, plan: SchedulerOutput) -> Draft:
        count = len(draft.tokens)
        row_words = sequence.heap_words(1, count * sequence.penalised)
        count = self.kv_manager.grow_drafts(sequence, min(count, plan.words_left // row_words))
        plan.words_left -= count * row_words
        return draft._replace(tokens=draft.tokens[:count])

    def _measures_decodes(self, plan: SchedulerOutput, prompts: list[Sequence]) -> bool:
        """The budget follows the time of decodes alone, which a long prompt would never let be measured."""
        self._mixed_steps += bool(plan.work)
        if self._mixed_steps < _MIXED_STEPS or not plan.work or not all(each.scheduled for each in prompts):
            return False
        self._mixed_steps = 0
        return not self.limits.step_budget

    def _budget(self, plan: SchedulerOutput, streams: int, depth: int) -> float:
        if self.limits.step_budget:
            return self.limits.step_budget
        if plan.work:
            self._decode_seconds = self.costs.typical_seconds(plan.load)
        one_token = self.costs.seconds(BatchShape().plus(depth, 1))
        if streams:
            return MIXED_STEP_RATIO * (self._decode_seconds or one_token)
        return max(4, _LONE_STRETCH / self.limits.stages**2) * one_token

    def _add_prompts(self, prompts: list[Sequence], plan: SchedulerOutput, streams: int) -> None:
        self._shares.keep_only({sequence.tenant for sequence in prompts})
        budget, is_first = None, True
        for line in lines_of(prompts, self._shares.seconds.__getitem__):
            left = line.copy()
            while left:
                left.remove(sequence := take_next(left))
                # It may have lost its pages, or another's chunk in this step may be about to give it more.
                if not (sequence.running and self.kv_manager.needs_computing(sequence)):
                    continue
                budget = budget or self._budget(plan, streams, sequence.scheduled)
                before = self.costs.seconds(plan.load)
                # One token goes in whatever the budget, so that a prompt always advances.
                count = self._chunk_length(sequence, plan, budget, least=int(is_first))
                if not count:
                    return
                first = sequence.scheduled
                if (end := self.kv_manager.grow(sequence, first + count)) <= first:
                    continue
                if len(left) == len(line) - 1:
                    note_turn(line, sequence)
                is_first = False
                plan.work.append(
                    self.kv_manager.start(ScheduledChunk(sequence, first, end, end == len(sequence.tokens)))
                )
                plan.load.add(first, end - first, end - first if sequence.scoring else 1)
                plan.rows_left -= end - first
                plan.words_left -= sequence.heap_words(len(sequence.pages))
                self._shares.seconds[sequence.tenant] += self.costs.seconds(plan.load) - before
                if end == first + count < len(sequence.tokens):
                    return

    def _chunk_length(self, sequence: Sequence, plan: SchedulerOutput, budget: float, least: int) -> int:
        if sequence.heap_words(pages_for(len(sequence.tokens))) > plan.words_left:
            return 0
        most = min(sequence.gap, plan.rows_left)
        if sequence.scoring:
            spare = min(_SCORED_A_STEP, MAX_SEQUENCES - len(self.kv_manager.running))
            most = min(most, 1 + max(0, spare - plan.load.samples + len(plan.work)))
        return min(most, max(least, self.costs.most_tokens(plan.load, sequence.scheduled, most, budget)))


def _last_step(sequence: Sequence) -> int:
    return sequence.last_step
