"""Turns the scheduler's output into a step of tokens, pages and sampling settings, and gives it to the executor."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple, cast

from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.errors import WeightsChanged
from infc.runtime.cache.tiers import TieredCache, TieredCacheGroup
from infc.runtime.core.statistics import StatsCollector
from infc.runtime.executor.base import Executor, StepHandle
from infc.runtime.generation.request_state import ChoiceState, RequestState
from infc.runtime.scheduling.scheduler import SchedulerOutput
from infc.runtime.speculation.policy import SpeculationPolicy

_CHECK_ONLY = SamplingMetadata()
"""Every chunk samples, even in mid-prompt: finite logits show that its pages are fit to be shared."""
_PLACEHOLDER = array("i", [0])


class PreparedStep(NamedTuple):
    """A step that the executor has encoded, and which of its rows belong to which choice."""

    output: SchedulerOutput
    handle: StepHandle
    sampled_rows: dict[ChoiceState, int]
    """For each chunk in turn, the sampled row of its last known token. Those of its drafts follow."""
    prompt_rows: dict[ChoiceState, range]
    """The sampled rows of the prompts whose logprobs are wanted."""
    placeholders: dict[ChoiceState, int]
    """The input rows whose tokens the step before has yet to sample."""


class ModelRunner:
    """Prepares and submits steps, and keeps those that are in flight."""

    def __init__(
        self,
        executor: Executor,
        transfers: TieredCache | TieredCacheGroup,
        speculation: SpeculationPolicy,
        stats: StatsCollector,
        request_of: Mapping[ChoiceState, RequestState],
        send_outputs: Callable[[], None],
    ) -> None:
        """A choice that is not in `request_of` has ended since it was scheduled."""
        self._executor, self._transfers, self._speculation = executor, transfers, speculation
        self._stats, self._request_of, self._send_outputs = stats, request_of, send_outputs
        self.in_flight: deque[PreparedStep] = deque()

    @property
    def has_free_stage(self) -> bool:
        return len(self.in_flight) < len(self._executor.stage_infos)

    def execute(self, output: SchedulerOutput) -> None:
        self.submit(self.prepare(output))

    def prepare(self, output: SchedulerOutput) -> PreparedStep:
        self._transfers.flush()
        if output.drafting:
            self._speculation.fill(output.drafting, self._wait_for_draft)
        chunks, row, sample = [], 0, 0
        sampled_rows, prompt_rows, placeholders = {}, {}, {}
        logit_rows: list[int] = []
        for sequence, start, end, generates, (drafts, _, _), slots in output.chunks:
            choice, tokens = cast(ChoiceState, sequence), sequence.tokens[start:end]
            sampling, earlier = _CHECK_ONLY, []
            if state := self._request_of.get(choice):
                state.first_step_time = state.first_step_time or time.monotonic()
                if not tokens:
                    placeholders[choice] = row
                if choice.wants_prompt_logits:
                    earlier = [_CHECK_ONLY] * (end - start - 1)
                    prompt_rows[choice] = range(sample, sample + end - start)
                if choice.wants_prompt_logits or (generates and choice.wants_logits):
                    logit_rows += range(sample, sample + len(earlier) + len(drafts) + 1)
                if drafts:
                    earlier = [choice.sampling_at(end + n, drafts[:n]) for n in range(len(drafts))]
                    tokens.extend(drafts)
                if generates:
                    sampling = choice.sampling_at(end + len(drafts), drafts)
            sample += len(earlier) + 1
            sampled_rows[choice] = sample - len(drafts) - 1
            tokens = tokens or _PLACEHOLDER
            chunks.append(Chunk(tokens, start, choice.pages, sampling, earlier, choice.adapter, *slots or ()))
            row += len(tokens)
        handle = self._executor.prepare(Step(chunks), logit_rows)
        return PreparedStep(output, handle, sampled_rows, prompt_rows, placeholders)

    def submit(self, step: PreparedStep) -> None:
        step.handle.submit()
        self.in_flight.append(step)
        totals = self._stats.totals
        totals.steps += 1
        totals.most_steps_in_flight = max(totals.most_steps_in_flight, len(self.in_flight))

    def submit_ahead(
        self, step: PreparedStep, previous: PreparedStep, tokens: list[int]
    ) -> Literal["submitted", "stale", "finished"]:
        """Fill in the tokens that the previous step has sampled, and submit a step that was prepared without them.

        It is not submitted if they finish all its choices, or make it stale by changing a grammar's mask.
        """
        finished, is_stale = 0, False
        for choice, row in step.placeholders.items():
            token = max(0, tokens[previous.sampled_rows[choice]])
            step.handle.set_token(row, token)
            finished += token in choice.stop_tokens
            is_stale = is_stale or bool(choice.grammar_state and choice.parser.may_change_mask(token))
        if finished == len(step.output.chunks):
            return "finished"
        if is_stale:
            return "stale"
        self.submit(step)
        self._stats.totals.steps_prepared_ahead += 1
        return "submitted"

    def wait(self, handle: StepHandle) -> list[int]:
        # A wait for a card spins.
        began = time.thread_time()
        tokens = handle.wait()
        self._stats.seconds_waited += time.thread_time() - began
        return tokens

    def drain(self) -> list[PreparedStep]:
        """Wait for the steps in flight, whose results will not be used, and return them."""
        steps, self.in_flight = list(self.in_flight), deque()
        for step in steps:
            with suppress(WeightsChanged):
                step.handle.wait()
        return steps

    def _wait_for_draft(self, handle: StepHandle) -> list[int]:
        """The last step's tokens go out first, so that drafting does not delay them."""
        self._send_outputs()
        return self.wait(handle)
