"""The interface between the speculation policy and a source of draft tokens, and what those sources share."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

from infc.runtime.executor.base import StepHandle
from infc.runtime.scheduling.scheduler import DecodeBatch
from infc.runtime.scheduling.sequence import Draft, ScheduledChunk, Sequence

COST_MARGIN = 1.15
"""Drafts are taken to cost this much more than predicted."""
HOST_SECONDS = 2e-4
"""What the host adds to a step that it cannot prepare while the one before runs."""

Offers = dict[Sequence, list[float]]
"""For each draft token of a sequence, the chance that it and all before it are accepted."""
Wait = Callable[[StepHandle], list[int]]
_PRIOR_WEIGHT = 3
_OWN_DECAY, _SHARED_DECAY = 0.95, 0.995


class DraftCost(NamedTuple):
    """The seconds that it takes to draft for a batch: a fixed part, and a part for each token of the drafts' length."""

    fixed: float
    per_token: float


class Proposer(Protocol):
    """A source of drafts. `offer`, `cost` and `propose` run within the scheduler, so they touch no device."""

    def offer(self, batch: DecodeBatch, min_chance: float | None) -> Offers:
        """Say what it could draft. A token under `min_chance` is not worth a row. With None, all will be taken."""

    def cost(self, sequences: Collection[Sequence]) -> DraftCost | None:
        """What drafting for these together would cost, or None if it is free."""

    def propose(self, lengths: Mapping[Sequence, int], batch: DecodeBatch) -> dict[Sequence, Draft]:
        """Make drafts of at most these lengths, from the last offer. They may be shortened, or never run."""

    def fill(self, chunks: list[ScheduledChunk], wait: Wait) -> None:
        """Replace any placeholders in its drafts, just before their step. It waits for its own steps with `wait`."""

    def observe(self, chunk: ScheduledChunk, accepted: int) -> None:
        """Hear how many tokens of one of its drafts were accepted."""

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has ended."""


def max_draft_length(sequence: Sequence) -> int:
    """The most draft tokens that could still be part of the answer."""
    return sequence.max_length - len(sequence.tokens) - 1


class AcceptanceRate:
    """A moving average of hits, for each kind of draft token. A request starts from that of all requests."""

    def __init__(self, prior: list[float], shared: "AcceptanceRate | None" = None) -> None:
        self._shared, self._decay = shared, _OWN_DECAY if shared else _SHARED_DECAY
        self._start = [_PRIOR_WEIGHT * chance for chance in prior]
        self._hits, self._tries = [0.0] * len(prior), [0.0] * len(prior)
        self.chances = prior.copy()

    def for_one_request(self) -> "AcceptanceRate":
        return AcceptanceRate(self.chances, self)

    def record(self, kind: int, hit: bool) -> None:
        hits = self._hits[kind] = self._hits[kind] * self._decay + hit
        tries = self._tries[kind] = self._tries[kind] * self._decay + 1
        self.chances[kind] = (hits + self._start[kind]) / (tries + _PRIOR_WEIGHT)
        if self._shared:
            self._shared.record(kind, hit)

    def fade(self, kind: int) -> None:
        """Drift back to the prior, so that a proposer which did badly gets another try some day."""
        self._hits[kind] *= 0.97
        self._tries[kind] *= 0.97
        self.chances[kind] = (self._hits[kind] + self._start[kind]) / (self._tries[kind] + _PRIOR_WEIGHT)
