"""One step's ragged batch, and the table of 32-bit words through which kernels read it."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from infc.artifact.pages import PAGE_TOKENS, pages_for

MOST_TOKENS = 2048
MOST_SEQUENCES = 256
SAMPLING_WORDS = 8
MOST_BIASES = 1024
MASKED = 1 << 30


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
    adjustments it has. Adjustments are that many token ids, then penalties, then biases. If their
    count has the bit MASKED, a mask follows them."""
    ADAPTERS = SAMPLING + SAMPLING_WORDS * MOST_SEQUENCES
    """Each token's adapter, counted from 1."""
    WINDOW_SLOTS = ADAPTERS + MOST_TOKENS
    WINDOW_LISTS = WINDOW_SLOTS + MOST_TOKENS
    """As SLOTS and PAGE_LISTS, for the layers with a window. A list is there only from the first page still held."""
    STATES = WINDOW_LISTS + MOST_SEQUENCES
    """The slot of each sequence's recurrent state. At position 0 it is not read."""
    SAVES = STATES + MOST_SEQUENCES
    """The slot that gets the state after each token, or -1."""
    HEAP = SAVES + MOST_TOKENS


# An enum's members are slow to look up.
_TOKENS, _POSITIONS, _SLOTS, _OWNERS, _STARTS, _PAGE_LISTS, _SAMPLED, _SAMPLING = map(int, list(Table)[4:12])
_ADAPTERS, _WINDOW_SLOTS, _WINDOW_LISTS, _STATES, _SAVES, _HEAP = map(int, list(Table)[12:])
_USUAL_HEAP = 2 << 20
_RECORD = struct.Struct("fiffIIii")
_NO_TOKENS, _NO_NUMBERS = np.empty(0, np.int32), np.empty(0, np.float32)
_NUMPY_FROM = 24
"""A plain loop is quicker for chunks shorter than this, which nearly all are."""


class Sampling(NamedTuple):
    """How to choose one token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: tuple[int, int] = (0, 0)
    """Selects the noise."""
    adjusted: np.ndarray = _NO_TOKENS
    """Distinct tokens whose logit is shrunk by its penalty, then moved by its bias."""
    penalties: np.ndarray = _NO_NUMBERS
    biases: np.ndarray = _NO_NUMBERS
    mask: np.ndarray | None = None
    """A bit for each token, from the lowest of the first int32. Only those that are set can be chosen."""


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. With `sampling`, the token after the last one is chosen."""

    tokens: "np.ndarray | array[int]"
    first_position: int
    pages: "np.ndarray | array[int]"
    sampling: Sampling | None = None
    earlier: Sequence[Sampling] = ()
    """The samplings of the tokens just before the last one, which check drafts."""
    adapter: int = 0
    window: "tuple[int, np.ndarray | array[int]] | None" = None
    """The first page that the window layers still hold, and their pages from there on. None means `pages`."""
    state: int = 0
    """The slot of the recurrent state before these tokens."""
    saves: Sequence[tuple[int, int]] = ()
    """Each is a count of tokens, and the slot for the state after them. With none, `state` is brought up to date."""

    @property
    def end(self) -> int:
        return self.first_position + len(self.tokens)

    @property
    def samplings(self) -> tuple[Sampling, ...]:
        return (*self.earlier, self.sampling) if self.sampling else ()

    @property
    def saved_states(self) -> Sequence[tuple[int, int]]:
        return self.saves or [(self.end, self.state)]

    def slots(self, first: int, in_window: bool = False) -> np.ndarray:
        """The cache slots of the positions from `first` to the chunk's end."""
        positions, (skipped, pages) = (
            np.arange(first, self.end),
            (in_window and self.window) or (0, self.pages),
        )
        return np.take(pages, positions // PAGE_TOKENS - skipped) * PAGE_TOKENS + positions % PAGE_TOKENS


@dataclass(frozen=True)
class Step:
    chunks: Sequence[Chunk]

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.concatenate([chunk.tokens for chunk in self.chunks])

    @cached_property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(chunk.first_position, chunk.end) for chunk in self.chunks])

    @cached_property
    def adapters(self) -> np.ndarray:
        return np.repeat([chunk.adapter for chunk in self.chunks], np.diff(self.starts))

    def slots(self, in_window: bool = False) -> np.ndarray:
        return np.concatenate([chunk.slots(chunk.first_position, in_window) for chunk in self.chunks])

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *(len(chunk.tokens) for chunk in self.chunks)])

    @cached_property
    def sampled(self) -> np.ndarray:
        ends = zip(self.chunks, self.starts[1:].tolist(), strict=True)
        return np.array([row for chunk, end in ends for row in range(end - len(chunk.samplings), end)], int)

    @cached_property
    def samplings(self) -> list[Sampling]:
        return [how for chunk in self.chunks for how in chunk.samplings]

    def encode(self, table: np.ndarray, windows: bool = False, states: bool = False) -> int:
        """Fill an int32 table, for a model that may have those. Returns the number of words that a device needs."""
        words: Any = table.data
        row, sample, end, pack = 0, 0, _HEAP, _RECORD.pack_into
        for index, chunk in enumerate(self.chunks):
            tokens, position, pages, sampling, earlier, adapter = chunk[:6]
            words[_STARTS + index], words[_PAGE_LISTS + index] = row, end
            words[end : (end := end + len(pages))] = pages
            if windows:
                end = _encode_window(chunk, table, index, row, end)
            if states:
                words[_STATES + index] = chunk.state
                table[_SAVES + row : _SAVES + row + len(tokens)] = -1
                for count, slot in chunk.saved_states:
                    words[_SAVES + row + count - 1 - position] = slot
            if len(tokens) < _NUMPY_FROM:
                for token in tokens:
                    page, place = divmod(position, PAGE_TOKENS)
                    words[_TOKENS + row], words[_POSITIONS + row] = token, position
                    words[_SLOTS + row], words[_OWNERS + row] = pages[page] * PAGE_TOKENS + place, index
                    words[_ADAPTERS + row] = adapter
                    row, position = row + 1, position + 1
            else:
                columns = tokens, np.arange(position, chunk.end), chunk.slots(position), index, adapter
                starts = _TOKENS, _POSITIONS, _SLOTS, _OWNERS, _ADAPTERS
                for start, values in zip(starts, columns, strict=True):
                    table[start + row : start + row + len(tokens)] = values
                row += len(tokens)
            if sampling is None:
                continue
            sampled = row - 1 - len(earlier)
            for how in (*earlier, sampling):
                temperature, top_k, top_p, min_p, (low, high), adjusted, _, _, mask = how
                words[_SAMPLED + sample], count = sampled, len(adjusted)
                place = 4 * (_SAMPLING + SAMPLING_WORDS * sample)
                extras = count if mask is None else count | MASKED
                pack(words, place, temperature, top_k, top_p, min_p, low, high, end, extras)
                sample, sampled = sample + 1, sampled + 1
                if count:
                    for values in how.adjusted, how.penalties.view("i4"), how.biases.view("i4"):
                        table[end : (end := end + count)] = values
                if mask is not None:
                    table[end : (end := end + len(mask))] = mask
        words[_STARTS + len(self.chunks)] = row
        words[:8] = array("i", (row, len(self.chunks), sample, 0, 0, 1, 2, 3))
        return end


def _encode_window(chunk: Chunk, table: np.ndarray, index: int, row: int, end: int) -> int:
    words: Any = table.data
    (skipped, pages), position = chunk.window or (0, chunk.pages), chunk.first_position
    words[_WINDOW_LISTS + index] = end - skipped
    words[end : end + len(pages)] = pages
    if (count := len(chunk.tokens)) == 1:
        page, place = divmod(position, PAGE_TOKENS)
        words[_WINDOW_SLOTS + row] = pages[page - skipped] * PAGE_TOKENS + place
    else:
        table[_WINDOW_SLOTS + row : _WINDOW_SLOTS + row + count] = chunk.slots(position, in_window=True)
    return end + len(pages)


def _spans(rows: int, sequences: int, samples: int) -> list[tuple[int, int]]:
    """Where each field starts, and how much of it a step fills."""
    return [
        (0, _TOKENS),
        *(
            (start, rows)
            for start in (_TOKENS, _POSITIONS, _SLOTS, _OWNERS, _ADAPTERS, _WINDOW_SLOTS, _SAVES)
        ),
        *((start, sequences) for start in (_PAGE_LISTS, _WINDOW_LISTS, _STATES)),
        (_STARTS, sequences + 1),
        (_SAMPLED, samples),
        (_SAMPLING, SAMPLING_WORDS * samples),
    ]


def pack_table(table: np.ndarray) -> np.ndarray:
    """For the network: only the words that the step fills, which for decodes are a hundredth of them."""
    fields = (table[start : start + size] for start, size in _spans(*table[:3].tolist()))
    return np.concatenate([*fields, table[_HEAP:]])


def unpack_table(packed: np.ndarray, table: np.ndarray) -> int:
    """Returns the number of words that a device needs."""
    at = 0
    for start, size in _spans(*packed[:3].tolist()):
        table[start : start + size] = packed[at : (at := at + size)]
    table[_HEAP : (end := _HEAP + len(packed) - at)] = packed[at:]
    return end


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def heap_words(pages: int, samples: int, adjusted: int, mask: int = 0) -> int:
    """What one chunk takes of the table's heap."""
    return pages + samples * (3 * adjusted + mask)


def table_words(context: int, vocabulary: int, windows: bool = False) -> int:
    """A table in which the largest chunk fits alone, and a full batch of usual ones together.

    The lists of a model with windows take at most as much again.
    """
    pages = pages_for(context)
    largest = heap_words(pages, 1, min(vocabulary, context + MOST_BIASES), mask_words(vocabulary))
    return Table.HEAP + (1 + windows) * max(largest, min(MOST_SEQUENCES * largest, _USUAL_HEAP))
