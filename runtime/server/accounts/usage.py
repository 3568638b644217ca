"""What one key's requests have used. It is read from their jobs when it is wanted, so that a token costs nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from infc.runtime.core.statistics import Histogram
from infc.runtime.generation.request_state import RequestState


@dataclass
class KeyUsage:
    """Its fields have the names of the engine's `Statistics`."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_prompt_tokens: int = 0
    answered_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    first_token: Histogram = field(default_factory=Histogram)
    token_gaps: Histogram = field(default_factory=Histogram)
    responses: Counter[tuple[str, ...]] = field(default_factory=Counter)
    open: dict[RequestState, "_Counted"] = field(default_factory=dict)

    @property
    def running(self) -> int:
        return sum(job.num_unfinished for job in self.open if job.first_step_time)

    @property
    def waiting(self) -> int:
        return sum(job.num_unfinished for job in self.open if not job.first_step_time)

    def begin(self, jobs: Sequence[RequestState]) -> None:
        self.open.update({job: _Counted() for job in jobs})

    def end(self, jobs: Sequence[RequestState]) -> None:
        for job in jobs:
            self._count(job, self.open.pop(job))

    def update(self) -> None:
        for job, counted in self.open.items():
            self._count(job, counted)

    def _count(self, job: RequestState, counted: "_Counted") -> None:
        """Add what the job has done since it was last counted."""
        usage, sequence = job.usage(), job.choices[0]
        read = (
            usage.prompt_tokens if job.first_token_time else min(sequence.max_computed, usage.prompt_tokens)
        )
        computed = max(counted.computed, read - usage.cached_tokens)
        self.computed_prompt_tokens += computed - counted.computed
        counted.computed = computed
        if not job.first_token_time:
            return
        if not counted.time:
            counted.time = job.first_token_time
            self.first_token.add(job.first_token_time - job.arrival_time)
            self.prompt_tokens += usage.prompt_tokens
            self.cached_tokens += usage.cached_tokens
        last = max(each.last_token_time for each in job.choices)
        # A choice's first token follows no other.
        gaps = usage.completion_tokens - max(counted.answered, job.request.n)
        if gaps > 0 and last > counted.time:
            self.token_gaps.add((last - counted.time) * job.request.n / gaps, gaps)
        self.answered_tokens += usage.completion_tokens - counted.answered
        self.drafted_tokens += usage.drafted_tokens - counted.drafted
        self.accepted_tokens += usage.accepted_tokens - counted.accepted
        counted.time, counted.answered = max(last, counted.time), usage.completion_tokens
        counted.drafted, counted.accepted = usage.drafted_tokens, usage.accepted_tokens


@dataclass
class _Counted:
    computed: int = 0
    answered: int = 0
    drafted: int = 0
    accepted: int = 0
    time: float = 0.0
