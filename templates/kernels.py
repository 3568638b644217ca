"""Descriptions of what kernels compute, with nothing about any device. Every back end has templates for each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from infc.artifact.schema.program import RowAxis
from infc.formats.kv_cache import PageLayout
from infc.formats.weights import ROW_MULTIPLE, WeightFormat, round_up
from infc.templates.expressions import Expression, Load, Row, Span


@dataclass(frozen=True)
class Pointer:
    """One argument of a kernel."""

    name: str
    element: Literal["f32", "i32", "words", "bytes"]


@dataclass(frozen=True)
class Kernel:
    """One fused op, which a step calls with the addresses of its pointers."""

    name: str
    axis: RowAxis
    pointers: tuple[Pointer, ...]

    @property
    def kind(self) -> str:
        """The stem of its templates' names: delta_rule for a DeltaRule."""
        return re.sub(r"\B[A-Z]", r"_\g<0>", type(self).__name__).lower()

    @property
    def pointer_names(self) -> list[str]:
        return [pointer.name for pointer in self.pointers]


@dataclass(frozen=True)
class MatrixPointer:
    pointer: str
    format: WeightFormat
    places: str | None = None
    """A table of where each expert starts, in a stack that may lack some."""


@dataclass(frozen=True)
class LinearOutput:
    """One output of a linear kernel: an epilogue over the products with some matrices of equal shape."""

    pointer: str
    rows: int
    matrices: tuple[MatrixPointer, ...]
    epilogue: Expression

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, ROW_MULTIPLE)

    @property
    def formats(self) -> tuple[WeightFormat, ...]:
        return tuple(matrix.format for matrix in self.matrices)


def stacked(outputs: Sequence[LinearOutput]) -> list[tuple[int, LinearOutput]]:
    """Pairs each output with its first row, where their padded rows are numbered one after another."""
    return list(zip(accumulate((each.padded_rows for each in outputs), initial=0), outputs, strict=False))


@dataclass(frozen=True)
class Routing:
    """The experts of a linear kernel. Each token has `choices` rows of output, each from its expert's matrices."""

    pointer: str | None
    """Holds each token's choices. With None, every token takes all the experts in their order."""
    experts: int
    choices: int
    inputs: int
    """The prologue's rows for each token: one that its choices share, or one for each."""

    @property
    def choices_per_input(self) -> int:
        return self.choices // self.inputs

    def reached(self, rows: int) -> float:
        """The experts that some tokens choose between them, if all are as likely."""
        return self.experts * (1 - (1 - self.choices / self.experts) ** rows)


@dataclass(frozen=True)
class Linear(Kernel):
    """Matmuls of one input with packed weights, with the row ops that come before and after them."""

    prologue: Row
    """The input, padded with zeros to whole records."""
    outputs: tuple[LinearOutput, ...]
    real_columns: int
    places: str | None
    """A table of where each column is in the matrices, if they are stored in another order."""
    routing: Routing | None = None

    @property
    def lacks_experts(self) -> bool:
        return self.outputs[0].matrices[0].places is not None

    @property
    def input_rows(self) -> int:
        return self.routing.inputs if self.routing else 1

    @property
    def columns(self) -> int:
        return self.prologue.width

    @property
    def padded_rows(self) -> int:
        return sum(output.padded_rows for output in self.outputs)

    @property
    def formats(self) -> tuple[WeightFormat, ...]:
        return tuple(dict.fromkeys(format for output in self.outputs for format in output.formats))


@dataclass(frozen=True)
class Sinkhorn:
    """Divisions of a square row by its columns' sums and by its groups' in turn, each plus `epsilon`."""

    steps: int
    epsilon: float


@dataclass(frozen=True)
class RowOutput:
    """One result of fused row ops, which is stored in a buffer or in the pages of a cache."""

    pointer: str
    row: Row
    cache: PageLayout | None = None
    is_keys: bool = False
    in_window: bool = False
    top: int = 0
    """If not 0, what is stored is the indices of that many of the row's largest values."""
    sinkhorn: Sinkhorn | None = None


@dataclass(frozen=True)
class Rows(Kernel):
    """Fused ops that each stay within a token's row."""

    outputs: tuple[RowOutput, ...]


@dataclass(frozen=True)
class Embedding(Kernel):
    """Looks up each token's row of a matrix. Its last pointers are the matrix and the output."""

    format: WeightFormat
    columns: int
    listed: int = 0
    """If not 0, each token takes this many rows, which the first pointer lists, in place of its id's."""
    held: range | None = None
    """The ids whose rows it has, if not all. The others get zeros."""


@dataclass(frozen=True)
class NgramHash(Kernel):
    """Hashes each token's latest ids to a row for each head. Its pointers are the ids and the output."""

    multipliers: tuple[int, ...]
    lengths: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]

    def heads_of_length(self, length: int) -> list[tuple[int, int, int]]:
        """The number, size and offset of each head that hashes this many ids."""
        heads = zip(range(len(self.sizes)), self.sizes, self.offsets, strict=True)
        return [head for head in heads if self.lengths[head[0]] == length]


@dataclass(frozen=True)
class ExtraScores:
    """Further queries, and a cache of further keys, whose products add to an attention's scores."""

    queries: str
    keys: str
    cache: PageLayout


@dataclass(frozen=True)
class Attention(Kernel):
    """Paged attention. Its last pointer is the output."""

    queries: str
    keys: str
    values: str
    sinks: str | None
    outputs: tuple[RowOutput, ...]
    """What the row ops before it store: any of the queries, keys and values, and others with a group for each query."""
    cache: PageLayout
    group: int
    """Query heads for each head of the cache."""
    scale: float
    window: int
    max_context: int
    in_window: bool = False
    """Whether its pages are those of the window layers' pool."""
    cap: float = 0
    """The soft cap on scores, if not 0."""
    skips_first: bool = False
    """Whether position 0 is hidden from all later ones."""
    chunked: bool = False
    """Whether windows start at multiples of their length, in place of sliding."""
    bidirectional: bool = False
    """Whether a token also sees the later ones of its chunk."""
    extra: ExtraScores | None = None
    """Latent attention has these, if it has a rotary embedding."""

    @property
    def is_latent(self) -> bool:
        """Whether its `keys` are its `values`. They then have one head, in the layout of values."""
        return self.keys == self.values

    @property
    def output(self) -> str:
        return self.pointers[-1].name

    @property
    def query(self) -> Row:
        """How to get a token's queries before the row ops have stored them."""
        heads, width = self.cache.heads * self.group, self.cache.width
        stored = Row(heads, width, (Span(0, width, Load(self.queries, heads * width, 0, width, 1)),))
        return next((output.row for output in self.outputs if output.pointer == self.queries), stored)


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attention):
    """Attention to the positions that an `Indexer` listed for each token. All its caches have the layout of values."""

    selection: str
    selection_width: int
    block: int

    @property
    def longest_list(self) -> int:
        return self.selection_width

    def selected_count(self, position: str, least: str, divide: str) -> str:
        """How many places of a token's list are used, given a language's minimum and its integer division."""
        blocks = f"{least}(({position} + 1) {divide} {self.block}, {self.selection_width // self.block})"
        return f"{blocks} * {self.block} + ({position} + 1) % {self.block}"


@dataclass(frozen=True, kw_only=True)
class PooledAttention(SparseAttention):
    """Latent attention whose list is a window's tokens, and then the entries of blocks: all, or those selected."""

    entries: str | None
    """A cache like the latents', in which a block's entry is at its last token. It is never in the window pool."""

    @property
    def max_entries(self) -> int:
        return (self.selection_width or self.max_context) // self.block if self.entries else 0

    @property
    def longest_list(self) -> int:
        return min(self.window, self.max_context) + self.max_entries

    def selected_count(self, position: str, least: str, divide: str) -> str:
        entries = f" + {least}(({position} + 1) {divide} {self.block}, {self.max_entries})"
        return f"{least}({position} + 1, {self.window}){entries if self.entries else ''}"


@dataclass(frozen=True)
class PoolBlocks(Kernel):
    """Pools blocks of tokens by a softmax. Its pointers are the values, gates, biases, states and output."""

    width: int
    block: int
    halves: int
    """With 2, the inputs are twice as wide, and their first half goes to the next block's result."""


@dataclass(frozen=True)
class Indexer(Kernel):
    """Lists the positions of each token's best blocks. Its pointers are the queries, keys, any weights and output."""

    heads: int
    width: int
    block: int
    count: int
    max_context: int

    @property
    def has_weights(self) -> bool:
        return len(self.pointers) > 3

    @property
    def selection_width(self) -> int:
        return (self.count + 1) * self.block - 1

    @property
    def max_blocks(self) -> int:
        return round_up(self.max_context // self.block + 1, 16)


@dataclass(frozen=True)
class Convolution(Kernel):
    """A causal convolution of each channel. Its pointers are the inputs, taps, states and output."""

    channels: int
    taps: int
    dilation: int = 1

    @property
    def reach(self) -> int:
        """The earlier tokens that its state holds."""
        return (self.taps - 1) * self.dilation


@dataclass(frozen=True)
class DeltaRule(Kernel):
    """The gated delta rule. Its pointers are the queries, keys, values, decays, any rates, states and output."""

    heads: int
    key_heads: int
    key_width: int
    width: int
    corrects: bool = True
    """Whether it learns, at a rate, what the state gets wrong. Otherwise it adds each value whole, as Mamba2 does."""
    decays_by_channel: bool = False


@dataclass(frozen=True)
class Recall(Kernel):
    """Reads what was cached for the position before each token. Its pointers are the cache and the output."""

    width: int


@dataclass(frozen=True)
class Shift(Kernel):
    """Copies the row `distance` before each token's in its chunk. Its pointers are the rows and the output."""

    width: int
    distance: int


@dataclass(frozen=True)
class TopTokens(Kernel):
    """Lists a row's likeliest tokens, then its chunk's first. Its pointers are the logits and the list."""

    vocabulary: int
    count: int


@dataclass(frozen=True)
class ChoosePath(Kernel):
    """Chooses among listed tokens. Its pointers are the logits, list, gates, predecessors, successors and output."""

    vocabulary: int
    count: int
    rank: int


@dataclass(frozen=True)
class Sample(Kernel):
    """Chooses the next tokens. Its pointers are the logits and the chosen tokens."""

    vocabulary: int
