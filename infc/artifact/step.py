"""One step's ragged batch, and the table of 32-bit words through which kernels read it."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from infc.formats.kv_cache import PAGE_TOKENS, pages_for

MAX_STEP_TOKENS = 2048
MAX_SEQUENCES = 256
MAX_BIASES = 1024
MASKED = 1 << 30
RECORD_WORDS = 24


class TableHeader(IntEnum):
    """A table is a header, a record for each token, and a heap. Only that much is copied to a device.

    These offsets are compiled into kernels.
    """

    TOKEN_COUNT = 0
    SEQUENCE_COUNT = 1
    SAMPLE_COUNT = 2
    RAMP = 4
    """0, 1, 2, 3. Triton decodes weights in registers only if every input of the decode is a load."""
    RECORDS = 8


class RecordField(IntEnum):
    """The words of record i, which describes token i, sequence i and sample i, as far as the step has them."""

    TOKENS = 0
    POSITIONS = 1
    SLOTS = 2
    """Page number * PAGE_TOKENS + place in the page."""
    OWNERS = 3
    """The token's sequence."""
    ADAPTERS = 4
    """The token's adapter, counted from 1."""
    WINDOW_SLOTS = 5
    """As SLOTS, for the layers with a window."""
    SAVES = 6
    """The slot that gets the recurrent state after the token, or -1."""

    STARTS = 8
    """The sequence's first token."""
    ENDS = 9
    """The token after its last."""
    PAGE_LISTS = 10
    """Where in this table its page numbers are."""
    WINDOW_LISTS = 11
    """As PAGE_LISTS, for the layers with a window. A list is there only from the first page still held."""
    STATES = 12
    """The slot of its recurrent state. At position 0 it is not read."""

    SAMPLED = 15
    """The token whose logits the sample is drawn from."""
    SAMPLING = 16
    """Eight words: temperature, top-k, top-p, min-p, two key words, and where and how many adjustments it has.
    Adjustments are that many token ids, then penalties, then biases. If their count has the bit MASKED, a mask
    follows them."""

    def at(self, record: int = 0) -> int:
        return TableHeader.RECORDS + RECORD_WORDS * record + self


MAX_FIXED_WORDS = TableHeader.RECORDS + RECORD_WORDS * MAX_STEP_TOKENS
"""The size of the header and the records in the largest step."""

# An enum's members are slow to look up.
_TOKENS, _POSITIONS, _SLOTS, _OWNERS, _ADAPTERS, _WINDOW_SLOTS, _SAVES = map(
    RecordField.at, list(RecordField)[:7]
)
_STARTS, _, _, _WINDOW_LISTS, _STATES, _SAMPLED = map(RecordField.at, list(RecordField)[7:13])
_pack_header, _pack_token, _pack_sequence, _pack_sample = (
    struct.Struct(words).pack_into for words in ("8i", "5i", "3i", "ififfIIii")
)
_TYPICAL_HEAP_WORDS = 2 << 20
_NO_TOKENS, _NO_NUMBERS = np.empty(0, np.int32), np.empty(0, np.float32)
_MIN_NUMPY_TOKENS = 24
"""A plain loop is quicker for chunks shorter than this, which nearly all are."""


class SamplingMetadata(NamedTuple):
    """How to choose one token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: tuple[int, int] = (0, 0)
    """The key of the random number generator."""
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
    sampling: SamplingMetadata | None = None
    earlier: Sequence[SamplingMetadata] = ()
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
    def samplings(self) -> tuple[SamplingMetadata, ...]:
        return (*self.earlier, self.sampling) if self.sampling else ()

    @property
    def saved_states(self) -> Sequence[tuple[int, int]]:
        return self.saves or [(self.end, self.state)]

    def slots(self, first: int, in_window: bool = False) -> np.ndarray:
        """The cache slots of the positions from `first` to the chunk's end."""
        positions = np.arange(first, self.end)
        skipped, pages = (in_window and self.window) or (0, self.pages)
        places = positions // PAGE_TOKENS
        return (np.take(pages, places - skipped) - places) * PAGE_TOKENS + positions


@dataclass(frozen=True)
class Step:
    """The chunks that one forward pass computes together."""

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
    def samplings(self) -> list[SamplingMetadata]:
        return [params for chunk in self.chunks for params in chunk.samplings]

    def encode(self, table: np.ndarray, windows: bool = False, states: bool = False) -> int:
        """Fills an int32 table, with the fields for windows and states if asked. Returns the words that it used."""
        words: Any = table.data
        rows = 0
        for chunk in self.chunks:
            rows += len(chunk.tokens)
        row, sample, end = 0, 0, _TOKENS + RECORD_WORDS * rows
        for index, chunk in enumerate(self.chunks):
            tokens, position, pages, sampling, earlier, adapter = chunk[:6]
            length = len(tokens)
            _pack_sequence(words, 4 * (_STARTS + RECORD_WORDS * index), row, row + length, end)
            words[end : (end := end + len(pages))] = pages
            if windows:
                end = _encode_window(chunk, table, index, row, end)
            if states:
                words[_STATES + RECORD_WORDS * index] = chunk.state
                _column(table, _SAVES, row, length)[:] = -1
                for count, slot in chunk.saved_states:
                    words[_SAVES + RECORD_WORDS * (row + count - 1 - position)] = slot
            if length < _MIN_NUMPY_TOKENS:
                for token in tokens:
                    slot = pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
                    _pack_token(
                        words, 4 * (_TOKENS + RECORD_WORDS * row), token, position, slot, index, adapter
                    )
                    row, position = row + 1, position + 1
            else:
                columns = tokens, np.arange(position, chunk.end), chunk.slots(position), index, adapter
                for first, values in zip(
                    (_TOKENS, _POSITIONS, _SLOTS, _OWNERS, _ADAPTERS), columns, strict=True
                ):
                    _column(table, first, row, length)[:] = values
                row += length
            if sampling is None:
                continue
            sampled = row - 1 - len(earlier)
            for params in (*earlier, sampling):
                temperature, top_k, top_p, min_p, (low, high), adjusted, _, _, mask = params
                place, count = 4 * (_SAMPLED + RECORD_WORDS * sample), len(adjusted)
                extras = count if mask is None else count | MASKED
                _pack_sample(words, place, sampled, temperature, top_k, top_p, min_p, low, high, end, extras)
                sample, sampled = sample + 1, sampled + 1
                if count:
                    for values in params.adjusted, params.penalties.view("i4"), params.biases.view("i4"):
                        table[end : (end := end + count)] = values
                if mask is not None:
                    table[end : (end := end + len(mask))] = mask
        _pack_header(words, 0, rows, len(self.chunks), sample, 0, 0, 1, 2, 3)
        return end


def _column(table: np.ndarray, first: int, row: int, count: int) -> np.ndarray:
    """One field of some tokens. `first` is its place in record 0."""
    return table[first + RECORD_WORDS * row : first + RECORD_WORDS * (row + count) : RECORD_WORDS]


def _encode_window(chunk: Chunk, table: np.ndarray, index: int, row: int, end: int) -> int:
    words: Any = table.data
    (skipped, pages), position = chunk.window or (0, chunk.pages), chunk.first_position
    words[_WINDOW_LISTS + RECORD_WORDS * index] = end - skipped
    words[end : end + len(pages)] = pages
    if (count := len(chunk.tokens)) == 1:
        page, place = divmod(position, PAGE_TOKENS)
        words[_WINDOW_SLOTS + RECORD_WORDS * row] = pages[page - skipped] * PAGE_TOKENS + place
    else:
        _column(table, _WINDOW_SLOTS, row, count)[:] = chunk.slots(position, in_window=True)
    return end + len(pages)


def token_words(table: np.ndarray) -> memoryview:
    """A table's tokens by row, for those that are known only after it is encoded."""
    return table.data[_TOKENS::RECORD_WORDS]


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def heap_words(pages: int, samples: int, adjusted: int, mask: int = 0) -> int:
    """The words that one chunk takes of the table's heap."""
    return pages + samples * (3 * adjusted + mask)


def table_words(context: int, vocabulary: int, windows: bool = False) -> int:
    """The size of a table in which the largest chunk fits alone, and a full batch of typical ones.

    The lists of a model with windows take at most as much again.
    """
    pages = pages_for(context)
    largest = heap_words(pages, 1, min(vocabulary, context + MAX_BIASES), mask_words(vocabulary))
    return MAX_FIXED_WORDS + (1 + windows) * max(largest, min(MAX_SEQUENCES * largest, _TYPICAL_HEAP_WORDS))
