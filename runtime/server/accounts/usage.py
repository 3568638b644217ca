"""Counts what one key's requests have used. It looks at them only when asked, so that a token costs nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from infc.runtime.core.statistics import Histogram
from infc.runtime.generation.request_state import RequestState
from infc.runtime.requests.outputs import Usage


@dataclass
class KeyUsage:
    """One key's totals, under the names that the engine's `Statistics` has for the whole server."""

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
        return sum(state.num_unfinished for state in self.open if state.first_step_time)

    @property
    def waiting(self) -> int:
        return sum(state.num_unfinished for state in self.open if not state.first_step_time)

    def track(self, states: Sequence[RequestState]) -> None:
        self.open.update({state: _Counted() for state in states})

    def settle(self, states: Sequence[RequestState]) -> None:
        for state in states:
            self._count(state, self.open.pop(state))

    def update(self) -> None:
        for state, counted in self.open.items():
            self._count(state, counted)

    def _count(self, state: RequestState, counted: "_Counted") -> None:
        """Adds what the request has done since it was last counted."""
        usage, before, choices = state.usage(), counted.usage, state.request.n
        prefilled = usage.prompt_tokens if state.first_token_time else state.choices[0].max_computed
        computed = max(counted.computed, min(prefilled, usage.prompt_tokens) - usage.cached_tokens)
        self.computed_prompt_tokens += computed - counted.computed
        counted.computed = computed
        if not state.first_token_time:
            return
        if not counted.time:
            counted.time = state.first_token_time
            self.first_token.add(state.first_token_time - state.arrival_time)
            self.prompt_tokens += usage.prompt_tokens
            self.cached_tokens += usage.cached_tokens
        last = max(counted.time, *(each.last_token_time for each in state.choices))
        # A choice's first token follows no other.
        gaps = usage.completion_tokens - max(before.completion_tokens, choices)
        if gaps > 0 and last > counted.time:
            self.token_gaps.add((last - counted.time) * choices / gaps, gaps)
        self.answered_tokens += usage.completion_tokens - before.completion_tokens
        self.drafted_tokens += usage.drafted_tokens - before.drafted_tokens
        self.accepted_tokens += usage.accepted_tokens - before.accepted_tokens
        counted.time, counted.usage = last, usage


class _Counted:
    """How much of one open request is in the totals."""

    usage, computed, time = Usage(0, 0, 0, 0, 0), 0, 0.0
