"""Predicts the time of a step, from the steps that have been measured."""

from bisect import bisect_right
from collections import OrderedDict
from dataclasses import dataclass, replace
from operator import mul
from typing import NamedTuple

import numpy as np

_MAX_BUCKETS = 64
_REFIT_EVERY = 32
_HALF_LIFE = 500
"""In measurements. One unlucky measurement must not rule a kind of step out for ever."""
_PRIOR_WEIGHT = 0.003
_STALE_AFTER = 100


@dataclass(slots=True)
class BatchShape:
    """The sizes of a step that decide how long it takes."""

    rows: int = 0
    samples: int = 0
    context: int = 0
    """The cached tokens that attention reads."""
    pairs: int = 0
    """The products of attention, beyond the first row of each sequence."""

    def add(self, start: int, count: int, samples: int = 1) -> None:
        self.rows += count
        self.samples += samples
        self.context += start + count
        self.pairs += (count - 1) * (start + count // 2)

    def plus(self, start: int, count: int) -> "BatchShape":
        bigger = replace(self)
        bigger.add(start, count)
        return bigger


@dataclass(slots=True)
class _Bucket:
    """The running mean of steps that are about alike."""

    terms: list[float]
    seconds: float
    count: int
    last_seen: int


class ExpertCost(NamedTuple):
    """The share of a mixture's experts that one token takes, and the seconds of a step that reads all of them."""

    share: float = 1
    seconds: float = 0


_NO_EXPERTS = ExpertCost()


def _bucket_key(shape: BatchShape, drafts: int = 0) -> tuple[int, ...]:
    # Kernels change after a power of two of rows, so a bucket ends there.
    rows, samples = shape.rows + drafts, shape.samples + drafts
    return (rows**2 - 1).bit_length(), (samples - 1).bit_length(), (shape.context >> 8).bit_length()


class CostModel:
    """A linear model of a step's seconds in seven terms. Its weights start from a prior and are fitted to steps."""

    def __init__(
        self,
        weight_seconds: float,
        head_share: float,
        token_seconds: float,
        free_rows: int,
        experts: ExpertCost = _NO_EXPERTS,
    ) -> None:
        """The prior is the time to read one token's weights, the head's share of it, and that of a cached token."""
        row = weight_seconds / free_rows
        self._free_rows, self._missed = free_rows, 1 - experts.share
        per_row = 0.4 * row, 0.6 * row, head_share * row + 1e-7
        attention = token_seconds, 4 * token_seconds / free_rows
        self._prior = np.array([weight_seconds, *per_row, *attention, experts.seconds])
        self._weights: list[float] = self._prior.tolist()
        self._buckets: OrderedDict[tuple[int, ...], _Bucket] = OrderedDict()
        self._steps = self._run_length = self._last_rows = 0

    def _terms(self, shape: BatchShape) -> list[float]:
        paid_rows = max(0, shape.rows - self._free_rows)
        return [1, shape.rows, paid_rows, shape.samples, shape.context, shape.pairs, self._woken(shape.rows)]

    def _woken(self, rows: int) -> float:
        """The share of the experts that the rows after the first add, if all are as likely. Each adds fewer."""
        return self._missed - self._missed ** max(1, rows)

    def seconds(self, shape: BatchShape, drafts: int = 0, depth: float = 0) -> float:
        """The predicted time, with `drafts` more sampled rows in sequences that are `depth` tokens long."""
        fixed, row, paid_row, sample, token, pair, experts = self._weights
        rows = shape.rows + drafts
        return (
            fixed
            + row * rows
            + (paid_row * (rows - self._free_rows) if rows > self._free_rows else 0)
            + sample * (shape.samples + drafts)
            + token * shape.context
            + pair * (shape.pairs + drafts * depth)
            + (experts and experts * self._woken(rows))
        )

    def typical_seconds(self, shape: BatchShape) -> float:
        """Like `seconds`, less the error that it has on measured steps of this kind."""
        bucket = self._buckets.get(_bucket_key(shape))
        if not bucket or bucket.count < 2:
            return self.seconds(shape)
        return self.seconds(shape) * bucket.seconds / sum(map(mul, self._weights, bucket.terms))

    def draft_seconds(self, shape: BatchShape, drafts: int) -> float:
        """The time of a step of decodes with that many draft tokens, less the error on such steps of late.

        No line fits the jumps from one class of kernels to the next, and a few draft tokens often cross one.
        """
        seconds = self.seconds(shape, drafts, shape.context / shape.rows)
        bucket = self._buckets.get(_bucket_key(shape, drafts))
        if not bucket or bucket.count < 2:
            return seconds
        error = bucket.seconds / sum(map(mul, self._weights, bucket.terms))
        return seconds * error ** (0.5 ** ((self._steps - bucket.last_seen) / _HALF_LIFE))

    def needs_measuring(self, shape: BatchShape) -> bool:
        """Whether steps are being measured, and too few of this kind have been of late."""
        bucket = self._buckets.get(_bucket_key(shape))
        if not bucket or bucket.count < 2:
            return self._steps > 0
        return self._steps - bucket.last_seen > _STALE_AFTER

    def max_chunk(self, shape: BatchShape, start: int, limit: int, budget: float) -> int:
        """The longest chunk from position `start` that keeps the step within the budget."""
        counts = range(1, limit + 1)
        return bisect_right(counts, budget, key=lambda count: self.seconds(shape.plus(start, count)))

    def should_measure(self, shape: BatchShape) -> bool:
        """Whether to measure this step. In a run of like steps, one in eight is enough."""
        self._run_length = self._run_length + 1 if shape.rows == self._last_rows else 0
        self._last_rows = shape.rows
        return self._run_length < 4 or self._run_length % 8 == 0

    def observe(self, shape: BatchShape, seconds: float) -> None:
        self._steps += 1
        terms, seconds = self._terms(shape), max(seconds, 1e-7)
        key = _bucket_key(shape)
        bucket = self._buckets.setdefault(key, _Bucket(terms, seconds, 0, 0))
        bucket.count, bucket.last_seen = bucket.count + 1, self._steps
        # The first of its kind may have paid for page faults or a graph's capture, so the second replaces it.
        rate = 1 / min(max(1, bucket.count - 1), 8)
        bucket.terms = [old + rate * (new - old) for old, new in zip(bucket.terms, terms, strict=True)]
        bucket.seconds += rate * (min(seconds, 2 * bucket.seconds) - bucket.seconds)
        self._buckets.move_to_end(key)
        if len(self._buckets) > _MAX_BUCKETS:
            self._buckets.popitem(last=False)
        if bucket.count in (1, 2, 4) or self._steps % _REFIT_EVERY == 0:
            self._fit()

    def _fit(self) -> None:
        """The least relative error with no negative weight. What the steps leave open follows the scaled prior."""
        buckets = self._buckets.values()
        shares = np.array([bucket.terms for bucket in buckets]) * self._prior
        shares /= np.array([bucket.seconds for bucket in buckets])[:, None]
        ages, counts = np.array([(self._steps - bucket.last_seen, bucket.count) for bucket in buckets]).T
        trust = np.minimum(counts, 8) / 8 * np.maximum(0.5 ** (ages / _HALF_LIFE), 0.05)
        scale = np.exp(-np.average(np.log(shares.sum(1)), weights=trust))
        shares *= scale
        gram = (shares.T * trust) @ shares + _PRIOR_WEIGHT * np.eye(len(self._prior))
        goal = trust @ shares + _PRIOR_WEIGHT
        # A weight that comes out below zero is held there, and the others are fitted again.
        while (factors := np.linalg.solve(gram, goal)).min() < 0:
            worst = factors.argmin()
            gram[worst], gram[:, worst], goal[worst] = 0, 0, 0
            gram[worst, worst] = 1
        self._weights = (np.maximum(factors, 0.01) * scale * self._prior).tolist()
