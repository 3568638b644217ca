"""A plan made into a step that the devices can run."""

import time
from array import array
from collections.abc import Mapping
from typing import Literal

from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.runtime.executor.base import Executor
from infc.runtime.generation.request_state import ChoiceState
from infc.runtime.scheduling.scheduler import SchedulerOutput
from infc.runtime.scheduling.sequence import Sequence

_ONLY_A_CHECK = SamplingMetadata()
"""Every chunk samples, even in mid-prompt: finite logits show that its pages are fit to be shared."""
_AWAITED = array("i", [0])


class PreparedStep:
    def __init__(
        self, plan: SchedulerOutput, executor: Executor, choices: Mapping[Sequence, ChoiceState]
    ) -> None:
        """A sequence with no generation has ended since it was planned."""
        self.plan = plan
        self.samples: dict[Sequence, int] = {}
        """The sampled row of each sequence's last known token. Those of its drafts follow."""
        self.scored: dict[Sequence, range] = {}
        """The sampled rows of the prompts whose logprobs are wanted."""
        self._awaited: list[tuple[int, ChoiceState]] = []
        """The rows whose tokens the step before will give."""
        chunks, row, sample = [], 0, 0
        logit_rows: list[int] = []
        for sequence, first, end, answers, (drafts, _), tail in plan.work:
            generation, tokens = choices.get(sequence), sequence.tokens[first:end]
            how, earlier = _ONLY_A_CHECK, []
            if generation:
                generation.job.first_step = generation.job.first_step or time.monotonic()
                if not tokens:
                    self._awaited.append((row, generation))
                if sequence.scoring:
                    earlier = [_ONLY_A_CHECK] * (end - first - 1)
                    self.scored[sequence] = range(sample, sample + end - first)
                if sequence.scoring or (answers and generation.wants_logits):
                    logit_rows += range(sample, sample + len(earlier) + len(drafts) + 1)
                if answers:
                    how = generation.at(end)
                if drafts:
                    tokens.extend(drafts)
                    *earlier, how = (
                        how,
                        *(generation.at(end + n, drafts[:n]) for n in range(1, len(drafts) + 1)),
                    )
            sample += len(earlier) + 1
            self.samples[sequence] = sample - len(drafts) - 1
            chunks.append(
                Chunk(
                    tokens or _AWAITED, first, sequence.pages, how, earlier, sequence.adapter, *(tail or ())
                )
            )
            row += len(tokens) or 1
        self.flight = executor.prepare(Step(chunks), logit_rows)

    def complete(self, before: "PreparedStep", sampled: list[int]) -> Literal["ready", "stale", "useless"]:
        """Give the step the tokens that it awaited. It is stale if one of them may change what can follow it."""
        ended, may_change_mask = 0, False
        for row, generation in self._awaited:
            token = max(0, sampled[before.samples[generation.sequence]])
            self.flight.set_token(row, token)
            ended += token in generation.stop_tokens
            may_change_mask = may_change_mask or bool(
                generation.guide and generation.reader.may_change_mask(token)
            )
        return "useless" if ended == len(self.plan.work) else "stale" if may_change_mask else "ready"
