"""Predicts the time of a step, from the steps that have been measured."""

from bisect import bisect_right
from collections import OrderedDict
from dataclasses import dataclass, replace
from operator import mul

import numpy as np

_SHAPES_KEPT = 64
_REFIT_EVERY = 32
_HALF_LIFE = 500
"""In measurements. One unlucky measurement must not rule a kind of step out for ever."""
_TRUST_IN_GUESS = 0.003


@dataclass(slots=True)
class BatchShape:
    rows: int = 0
    samples: int = 0
    context: int = 0
    """The cached tokens that attention reads."""
    pairs: int = 0
    """The products of attention, beyond the first row of each sequence."""

    def add(self, first: int, count: int, samples: int = 1) -> None:
        self.rows += count
        self.samples += samples
        self.context += first + count
        self.pairs += (count - 1) * (first + count // 2)

    def plus(self, first: int, count: int) -> "BatchShape":
        bigger = replace(self)
        bigger.add(first, count)
        return bigger


@dataclass(slots=True)
class _Shape:
    """The running mean of steps that are about alike."""

    terms: list[float]
    seconds: float
    count: int
    last_seen: int


def _kind(load: BatchShape) -> tuple[int, ...]:
    return (load.rows**2).bit_length(), load.samples.bit_length(), (load.context >> 8).bit_length()


class CostModel:
    """Seconds are a sum of six terms, with weights that start as a guess from the model's size."""

    def __init__(
        self, weight_seconds: float, head_share: float, token_seconds: float, free_rows: int
    ) -> None:
        """The guesses: the time to read the weights, the head's share of it, and the time to read a cached token."""
        row = weight_seconds / free_rows
        self._free_rows = free_rows
        self._guess = np.array(
            [
                weight_seconds,
                0.4 * row,
                0.6 * row,
                head_share * row + 1e-7,
                token_seconds,
                4 * token_seconds / free_rows,
            ]
        )
        self._weights: list[float] = self._guess.tolist()
        self._shapes: OrderedDict[tuple[int, ...], _Shape] = OrderedDict()
        self._steps = self._alike = self._last_rows = 0

    def _terms(self, load: BatchShape) -> list[float]:
        return [1, load.rows, max(0, load.rows - self._free_rows), load.samples, load.context, load.pairs]

    def seconds(self, load: BatchShape, drafts: int = 0, depth: float = 0) -> float:
        """With that many more sampled rows, of sequences that deep."""
        fixed, row, dear_row, sample, token, pair = self._weights
        rows = load.rows + drafts
        return (
            fixed
            + row * rows
            + (dear_row * (rows - self._free_rows) if rows > self._free_rows else 0)
            + sample * (load.samples + drafts)
            + token * load.context
            + pair * (load.pairs + drafts * depth)
        )

    def typical_seconds(self, load: BatchShape) -> float:
        """Like `seconds`, less the error that it has on measured steps of this kind."""
        shape = self._shapes.get(_kind(load))
        if not shape or shape.count < 2:
            return self.seconds(load)
        return self.seconds(load) * shape.seconds / sum(map(mul, self._weights, shape.terms))

    def most_tokens(self, load: BatchShape, first: int, most: int, budget: float) -> int:
        """The longest chunk from position `first` that keeps the step within the budget."""
        return bisect_right(
            range(1, most + 1), budget, key=lambda count: self.seconds(load.plus(first, count))
        )

    def is_curious(self, load: BatchShape) -> bool:
        """Whether to measure this step. In a run of like steps, one in eight is enough."""
        self._alike = self._alike + 1 if load.rows == self._last_rows else 0
        self._last_rows = load.rows
        return self._alike < 4 or self._alike % 8 == 0

    def observe(self, load: BatchShape, seconds: float) -> None:
        self._steps += 1
        terms, seconds = self._terms(load), max(seconds, 1e-7)
        key = _kind(load)
        shape = self._shapes.setdefault(key, _Shape(terms, seconds, 0, 0))
        shape.count, shape.last_seen = shape.count + 1, self._steps
        # The first of its kind may have paid for page faults or a graph's capture, so the second replaces it.
        rate = 1 / min(max(1, shape.count - 1), 8)
        shape.terms = [old + rate * (new - old) for old, new in zip(shape.terms, terms, strict=True)]
        shape.seconds += rate * (min(seconds, 2 * shape.seconds) - shape.seconds)
        self._shapes.move_to_end(key)
        if len(self._shapes) > _SHAPES_KEPT:
            self._shapes.popitem(last=False)
        if shape.count in (1, 2, 4) or self._steps % _REFIT_EVERY == 0:
            self._fit()

    def _fit(self) -> None:
        """The least relative error with no negative weight. What the steps leave open follows the scaled guess."""
        shapes = self._shapes.values()
        shares = np.array([shape.terms for shape in shapes]) * self._guess
        shares /= np.array([shape.seconds for shape in shapes])[:, None]
        ages, counts = np.array([(self._steps - shape.last_seen, shape.count) for shape in shapes]).T
        trust = np.minimum(counts, 8) / 8 * np.maximum(0.5 ** (ages / _HALF_LIFE), 0.05)
        scale = np.exp(-np.average(np.log(shares.sum(1)), weights=trust))
        shares *= scale
        gram = (shares.T * trust) @ shares + _TRUST_IN_GUESS * np.eye(len(self._guess))
        goal = trust @ shares + _TRUST_IN_GUESS
        # A weight that comes out below zero is held there, and the others are fitted again.
        while (factors := np.linalg.solve(gram, goal)).min() < 0:
            worst = factors.argmin()
            gram[worst], gram[:, worst], goal[worst] = 0, 0, 0
            gram[worst, worst] = 1
        self._weights = (np.maximum(factors, 0.01) * scale * self._guess).tolist()
