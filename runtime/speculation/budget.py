"""Keeps what a proposer's drafts lose within a small share of the time, however wrong the predictions are."""

from collections import defaultdict
from collections.abc import Collection

from infc.runtime.scheduling.sequence import Sequence

ALLOWANCE = 0.01
"""The share of the time of steps without drafts that one proposer may lose."""
_FIRST_STEPS, _ALLOWED_STEPS, _SAVED_STEPS = 1.5, 2, 16
"""In steps without drafts: the credit at the start, and the most that the allowance and that savings bring it to."""


class DraftBudget:
    """The seconds that a proposer has saved, less those that it has spent, plus an allowance with which to try again.

    It may draft only as far as this credit would pay for if every token were rejected.
    """

    def __init__(self) -> None:
        self._credit, self._step_seconds = 0.0, 0.0
        self._lent: defaultdict[Sequence, float] = defaultdict(float)
        """What it took to catch up with each sequence. That is charged at its end, unless its drafts have paid."""

    def credit(self, step_seconds: float) -> float:
        """What may be risked, now that a step without drafts takes this long."""
        if not self._step_seconds:
            self._credit = _FIRST_STEPS * step_seconds
        self._step_seconds = step_seconds
        self._credit = min(self._credit, _SAVED_STEPS * step_seconds)
        return self._credit

    @property
    def has_spare(self) -> bool:
        """Whether it has more than it started with."""
        return self._credit > _FIRST_STEPS * self._step_seconds

    def allow(self) -> None:
        """Count a step that it has not drafted for."""
        if self._credit < _ALLOWED_STEPS * self._step_seconds:
            self._credit += ALLOWANCE * self._step_seconds

    def spend(self, seconds: float) -> None:
        self._credit -= seconds

    def lend(self, sequences: Collection[Sequence], seconds: float) -> None:
        for sequence in sequences:
            self._lent[sequence] += seconds / len(sequences)

    def save(self, sequence: Sequence, seconds: float) -> None:
        """Half of what a sequence saves repays its catching up, so that the rest can pay for its next drafts."""
        if repaid := min(seconds / 2, self._lent.get(sequence, 0)):
            self._lent[sequence] -= repaid
        self._credit += seconds - repaid

    def release(self, sequence: Sequence) -> None:
        self._credit -= self._lent.pop(sequence, 0)
