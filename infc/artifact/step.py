"""One step's ragged batch, and the table of 32-bit words through which kernels read it."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

import numpy as np

from infc.artifact.pages import PAGE_TOKENS

MOST_TOKENS = 2048
MOST_SEQUENCES = 256
SAMPLING_WORDS = 8
MOST_BIASES = 1024


class Table(IntEnum):
    """Where each field starts. These offsets are compiled into kernels."""

    TOKEN_COUNT = 0
    SEQUENCE_COUNT = 1
    SAMPLE_COUNT = 2
    RAMP = 4
    """0, 1, 2, 3. Triton decodes weights in registers only if every input of the decode is a load."""
    TOKENS = 16
    POSITIONS = TOKENS + MOST_TOKENS
    SLOTS = POSITIONS + MOST_TOKENS
    """Page number * PAGE_TOKENS + place in the page."""
    OWNERS = SLOTS + MOST_TOKENS
    """The sequence of each token."""
    STARTS = OWNERS + MOST_TOKENS
    """The first token of each sequence, then the token count."""
    PAGE_LISTS = STARTS + MOST_SEQUENCES + 16
    """Where in this table each sequence's page numbers are."""
    SAMPLED = PAGE_LISTS + MOST_SEQUENCES
    """The tokens whose logits are wanted."""
    SAMPLING = SAMPLED + MOST_SEQUENCES
    """For each sample: temperature, top-k, top-p, min-p, two key words, and where and how many
    adjustments it has. Adjustments are that many token ids, then penalties, then biases."""
    HEAP = SAMPLING + SAMPLING_WORDS * MOST_SEQUENCES


@dataclass(frozen=True)
class Sampling:
    """How to choose one token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: tuple[int, int] = (0, 0)
    """Selects the noise."""
    adjusted: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    """Distinct tokens whose logit is shrunk by its penalty, then moved by its bias."""
    penalties: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    biases: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence. With `sampling`, the token after the last one is chosen."""

    tokens: np.ndarray
    first_position: int
    pages: np.ndarray
    sampling: Sampling | None = None

    @property
    def end(self) -> int:
        return self.first_position + len(self.tokens)

    def slots(self, first: int) -> np.ndarray:
        """The cache slots of the positions from `first` to the chunk's end."""
        positions = np.arange(first, self.end)
        return self.pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS


@dataclass(frozen=True)
class Step:
    chunks: tuple[Chunk, ...]

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.concatenate([chunk.tokens for chunk in self.chunks])

    @cached_property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(chunk.first_position, chunk.end) for chunk in self.chunks])

    @cached_property
    def slots(self) -> np.ndarray:
        return np.concatenate([chunk.slots(chunk.first_position) for chunk in self.chunks])

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *(len(chunk.tokens) for chunk in self.chunks)])

    @cached_property
    def sampled(self) -> np.ndarray:
        return self.starts[1:][[chunk.sampling is not None for chunk in self.chunks]] - 1

    @cached_property
    def samplings(self) -> list[Sampling]:
        return [chunk.sampling for chunk in self.chunks if chunk.sampling]

    def encode(self, table: np.ndarray) -> int:
        """Fill an int32 table, and return the number of words that a device needs."""

        def put(start: int, values: np.ndarray | list[int]) -> int:
            table[start : start + len(values)] = values
            return start + len(values)

        put(Table.TOKEN_COUNT, [len(self.tokens), len(self.chunks), len(self.samplings), 0, 0, 1, 2, 3])
        put(Table.TOKENS, self.tokens)
        put(Table.POSITIONS, self.positions)
        put(Table.SLOTS, self.slots)
        put(Table.OWNERS, np.repeat(np.arange(len(self.chunks)), np.diff(self.starts)))
        put(Table.STARTS, self.starts)
        put(Table.SAMPLED, self.sampled)
        end: int = Table.HEAP
        for index, chunk in enumerate(self.chunks):
            table[Table.PAGE_LISTS + index] = end
            end = put(end, chunk.pages)
        for index, how in enumerate(self.samplings):
            record = table[Table.SAMPLING + SAMPLING_WORDS * index :][:SAMPLING_WORDS]
            record.view("f4")[:4] = how.temperature, 0, how.top_p, how.min_p
            record[1] = how.top_k
            record.view("u4")[4:] = *how.key, end, len(how.adjusted)
            for values in how.adjusted, how.penalties.view("i4"), how.biases.view("i4"):
                end = put(end, values)
        return end


def table_words(pages: int) -> int:
    """The largest table over a pool: every page is listed, and every token in it or biased is adjusted."""
    return Table.HEAP + pages * (1 + 3 * PAGE_TOKENS) + 3 * MOST_BIASES * min(pages, MOST_SEQUENCES)
