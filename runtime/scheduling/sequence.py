"""A sequence as the scheduler sees it, and the chunks of it that the scheduler puts into steps."""

import sys
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from infc.artifact.step import heap_words
from infc.runtime.cache.keys import extend_keys


@dataclass(eq=False, slots=True)
class Sequence:
    """The tokens of one answer, its KV pages, and how many of its positions have been computed."""

    tokens: "array[int]"
    """The prompt, then the answer so far."""
    max_length: int
    cache_seed: bytes = b""
    """The start of the chain of hashes in `keys`."""
    tenant: str | None = None
    priority: int = 0
    num_adjusted: int = 0
    """How many logits its sampling penalises or biases."""
    mask_words: int = 0
    """The size of the mask that each of its samples may have."""
    needs_last_token: bool = False
    """Whether a token's sampling settings depend on the token before, as with penalties or a grammar."""
    wants_prompt_logits: bool = False
    """Whether logits are still wanted for the prompt's own tokens, so that no cached page can stand in."""
    keys: list[bytes] = field(default_factory=list)
    """The prefix cache's key for each full page."""
    adapter: int = 0
    checkpoints: tuple[int, ...] = ()
    """The counts of tokens after which another prompt is likely to diverge from this one."""
    prompt_length: int = field(init=False)

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    num_scheduled: int = 0
    """The positions that are computed, or are in a step in flight."""
    num_computed: int = 0
    num_draft_computed: int = 0
    """The positions that a draft model has computed, in its share of the same pages."""
    steps_in_flight: int = 0
    running: bool = False
    invalid: bool = False
    """Whether its logits were not finite, so that its pages may hold anything."""

    arrival: int = 0
    last_step: int = 0
    times_overtaken: int = 0
    """How many times in a row a later sequence has gone first."""
    max_computed: int = 0
    num_cached: int = 0
    """The prompt tokens that it never had to compute."""
    max_cached: int = sys.maxsize
    """A cap on that count, since what a prefill worker has just computed does not count as cached."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        extend_keys(self.keys, self.cache_seed, self.tokens)

    @property
    def num_unscheduled(self) -> int:
        return len(self.tokens) - self.num_scheduled

    def heap_words(self, pages: int, more_adjusted: int = 0) -> int:
        """The words of a step's table that a chunk with one sample takes."""
        return heap_words(pages, 1, self.num_adjusted + more_adjusted, self.mask_words)

    @property
    def rank(self) -> tuple[int, int]:
        """The order in which sequences keep their pages. It never changes, so the first can always finish."""
        return self.priority, self.arrival


class Draft(NamedTuple):
    """Tokens that may follow a sequence's known ones, for a step to verify."""

    tokens: list[int]
    """They may be placeholders, which the proposer fills before the step starts."""
    proposer: Any = None
    """The `Proposer` that made it. The scheduler only carries it."""
    prefill_end: int = 0
    """The position up to which that proposer's model must first compute the known tokens."""


NO_DRAFT = Draft([])


class StateSlots(NamedTuple):
    """Where a chunk's sliding-window pages and recurrent states are. These are the last fields of `Chunk`."""

    window: "tuple[int, array[int]]"
    state: int
    saves: list[tuple[int, int]]


class ScheduledChunk(NamedTuple):
    """One sequence's part of a step: the positions from `start` to `end`, then its draft."""

    sequence: Sequence
    start: int
    end: int
    generates: bool
    """Whether it reaches the last known token, so that what is sampled belongs to the answer."""
    draft: Draft = NO_DRAFT
    slots: StateSlots | None = None
