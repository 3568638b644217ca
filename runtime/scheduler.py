"""Decides what each step computes. It touches no device.

A sequence has tokens that are known and tokens that are computed, and each step closes that gap,
decodes first. Prefill, chunking and resuming after preemption are all that one rule.
"""

from bisect import insort
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from infc.artifact.pages import PAGE_TOKENS


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    priority: int = 0
    computed: int = 0
    pages: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    arrival: int = 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def pages_lacking(self) -> int:
        return -(-len(self.tokens) // PAGE_TOKENS) - len(self.pages)


def _rank(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.arrival


class Scheduler:
    """Every sequence must fit the empty pool, so that the first in rank can always go on."""

    def __init__(self, pages: int, max_batch: int, step_tokens: int) -> None:
        self.max_batch, self.step_tokens = max_batch, step_tokens
        # A stack, so that few distinct pages are ever touched.
        self.free_pages = list(range(pages))[::-1]
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, for finished, failed and cancelled sequences alike."""
        for queue in self.waiting, self.running:
            if sequence in queue:
                queue.remove(sequence)
        self.free_pages += sequence.pages[::-1].tolist()
        sequence.pages, sequence.computed = sequence.pages[:0], 0

    def plan(self) -> list[tuple[Sequence, int]]:
        """The sequences of the next step, and how many tokens each one advances."""
        for sequence in self.running[:]:
            while sequence.pages_lacking > len(self.free_pages) and sequence in self.running:
                self.remove(last := self.running[-1])
                insort(self.waiting, last, key=_rank)
            if sequence.pages_lacking and sequence in self.running:
                self._give_pages(sequence)
        # A newcomer leaves a page for each running sequence, or it would soon be preempted.
        while (
            self.waiting
            and len(self.running) < self.max_batch
            and self.waiting[0].pages_lacking + len(self.running) <= len(self.free_pages)
        ):
            self._give_pages(newcomer := self.waiting.pop(0))
            insort(self.running, newcomer, key=_rank)

        planned, budget = [], self.step_tokens
        for sequence in sorted(self.running, key=lambda sequence: sequence.gap > 1):
            if tokens := min(sequence.gap, budget):
                planned.append((sequence, tokens))
                budget -= tokens
        return planned

    def _give_pages(self, sequence: Sequence) -> None:
        taken = [self.free_pages.pop() for _ in range(sequence.pages_lacking)]
        sequence.pages = np.concatenate([sequence.pages, np.array(taken, np.int32)])
