"""What the scheduler knows of a request, and what it answers with."""

import sys
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from infc.artifact.step import heap_words
from infc.runtime.cache.keys import extend_keys


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: "array[int]"
    """Those that are known: the prompt, then the answer so far."""
    end: int
    """The most tokens that it can come to."""
    seed: bytes = b""
    tenant: str | None = None
    priority: int = 0
    adjusted: int = 0
    """The logits that its sampling adjusts."""
    mask_words: int = 0
    """The size of the mask that each of its samples may have."""
    penalised: bool = False
    """Whether the settings for a token depend on the token before, as with penalties or a grammar."""
    scoring: bool = False
    """Whether logits are still wanted for the prompt's own tokens, so that no cached page can stand in."""
    keys: list[bytes] = field(default_factory=list)
    adapter: int = 0
    landmarks: tuple[int, ...] = ()
    """The counts of tokens after which another prompt is likely to part from this one."""
    prompt_length: int = field(init=False)

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    scheduled: int = 0
    """The positions that are computed, or are in a step that is on its way."""
    computed: int = 0
    drafted: int = 0
    """The positions that the draft model has computed."""
    flights: int = 0
    running: bool = False
    spoiled: bool = False
    """Its logits were not finite, so its pages may hold anything."""

    arrival: int = 0
    last_step: int = 0
    passed: int = 0
    """How many times in a row a later sequence has gone first."""
    reached: int = 0
    """The most positions that it has ever had."""
    cached: int = 0
    """The prompt tokens that it never had to compute."""
    most_cached: int = sys.maxsize
    """What a prefill worker has just computed for it does not count as cached."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        extend_keys(self.keys, self.seed, self.tokens)

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.scheduled

    def heap_words(self, pages: int, more_adjusted: int = 0) -> int:
        """What a chunk with one sample takes of a step's table."""
        return heap_words(pages, 1, self.adjusted + more_adjusted, self.mask_words)

    @property
    def rank(self) -> tuple[int, int]:
        """Who keeps its pages. It never changes, so the best can always finish."""
        return self.priority, self.arrival


class Draft(NamedTuple):
    tokens: list[int]
    """Guesses at what follows the known tokens. The draft model fills its own in before the step starts."""
    model_until: int = 0
    """If the draft model takes part, the position up to which it first reads the known tokens."""


NO_DRAFT = Draft([])


class StateSlots(NamedTuple):
    """The last fields of a step's chunk."""

    window: "tuple[int, array[int]]"
    state: int
    saves: list[tuple[int, int]]


class ScheduledChunk(NamedTuple):
    """One sequence's part of a step: positions from `first` to `end`, then its draft."""

    sequence: Sequence
    first: int
    end: int
    answers: bool
    """Whether it reaches the last token, so that what is sampled belongs to the answer."""
    draft: Draft = NO_DRAFT
    tail: StateSlots | None = None
