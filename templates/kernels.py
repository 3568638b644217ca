"""What a kernel computes, with nothing about any device. Each kind has a C and a Triton template."""

from dataclasses import dataclass
from typing import Literal

from infc.artifact.schema.program import RowAxis
from infc.formats.kv_cache import PageLayout
from infc.formats.weights import ROW_MULTIPLE, WeightFormat, round_up
from infc.templates.expressions import Expression, Load, Row, Span


@dataclass(frozen=True)
class Pointer:
    name: str
    element: Literal["f32", "i32", "words", "bytes"]


@dataclass(frozen=True)
class Kernel:
    name: str
    axis: RowAxis
    pointers: tuple[Pointer, ...]


@dataclass(frozen=True)
class PackedMatrix:
    pointer: str
    format: WeightFormat


@dataclass(frozen=True)
class LinearOutput:
    """One output of a linear kernel: an epilogue over the products with some matrices of equal shape."""

    pointer: str
    rows: int
    matrices: tuple[PackedMatrix, ...]
    epilogue: Expression

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, ROW_MULTIPLE)


@dataclass(frozen=True)
class Routing:
    """Each token has `choices` rows of output, each from the part of the matrices that is its expert's."""

    pointer: str
    experts: int
    choices: int
    inputs: int
    """The prologue's rows for each token: one that its choices share, or one for each."""

    def reached(self, rows: int) -> float:
        """The experts that some tokens choose between them, if all are as likely."""
        return self.experts * (1 - (1 - self.choices / self.experts) ** rows)


@dataclass(frozen=True)
class Linear(Kernel):
    prologue: Row
    """Padded with zeros to whole records."""
    sections: tuple[LinearOutput, ...]
    real_columns: int
    places: str | None
    """A table of where each column is in the matrices, if they are stored in another order."""
    routing: Routing | None = None

    @property
    def input_rows(self) -> int:
        return self.routing.inputs if self.routing else 1

    @property
    def columns(self) -> int:
        return self.prologue.width

    @property
    def formats(self) -> tuple[WeightFormat, ...]:
        return tuple(dict.fromkeys(matrix.format for section in self.sections for matrix in section.matrices))


@dataclass(frozen=True)
class RowOutput:
    pointer: str
    row: Row
    cache: PageLayout | None = None
    is_keys: bool = False
    in_window: bool = False
    top: int = 0
    """If so, what is stored is the places of that many of the row's largest values."""


@dataclass(frozen=True)
class Rows(Kernel):
    outputs: tuple[RowOutput, ...]


@dataclass(frozen=True)
class Embedding(Kernel):
    """Its pointers are the matrix and the output."""

    format: WeightFormat
    columns: int


@dataclass(frozen=True)
class Attention(Kernel):
    """Its last pointer is the output."""

    queries: str
    keys: str
    values: str
    sinks: str | None
    outputs: tuple[RowOutput, ...]
    """Of the row ops that come first: any of the queries, keys and values, and others with a group for each query."""
    cache: PageLayout
    group: int
    """Query heads for each head of the cache."""
    scale: float
    window: int
    max_context: int
    in_window: bool = False
    """Whether its pages are those of the window layers' pool."""
    cap: float = 0
    skips_first: bool = False

    @property
    def output(self) -> str:
        return self.pointers[-1].name

    @property
    def query(self) -> Row:
        """How to get a token's queries before the row ops have stored them."""
        heads, width = self.cache.heads * self.group, self.cache.width
        stored = Row(heads, width, (Span(0, width, Load(self.queries, heads * width, 0, width, 1)),))
        return next((output.row for output in self.outputs if output.pointer == self.queries), stored)


@dataclass(frozen=True)
class Convolution(Kernel):
    """Its pointers are the inputs, taps, states and output."""

    channels: int
    taps: int


@dataclass(frozen=True)
class Delta(Kernel):
    """Its pointers are the queries, keys, values, decays, rates, states and output."""

    heads: int
    key_heads: int
    key_width: int
    width: int


@dataclass(frozen=True)
class Recall(Kernel):
    """Its pointers are the cache and the output."""

    width: int


@dataclass(frozen=True)
class Sample(Kernel):
    """Its pointers are the logits and the chosen tokens."""

    vocabulary: int
