"""Expressions that describe row ops, with all their reshapes, slices and concatenations turned into addresses.

An expression gives one number for a row (a token), a group (a head) and a column.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

from infc.errors import InfcError


@dataclass(frozen=True)
class Constant:
    value: float


@dataclass(frozen=True)
class Load:
    """`pointer[row * row_stride + offset + group * group_stride + column * column_stride]`."""

    pointer: str
    row_stride: int
    offset: int
    group_stride: int
    column_stride: int
    through: str | None = None
    """The field of the step table that maps the row: "tokens", "positions", "adapters" or "sampled"."""
    pick: "Load | None" = None
    """A stored index, which moves the address by `pick_stride` for each one."""
    pick_stride: int = 0


@dataclass(frozen=True)
class Address:
    """The offset that a load would read at, as a number."""

    load: Load


@dataclass(frozen=True)
class Product:
    """The accumulator of one of a linear output's matrices."""

    index: int


@dataclass(frozen=True)
class Apply:
    """An elementwise op."""

    kind: str
    operands: tuple["Expression", ...]
    code: Mapping[str, str] = field(compare=False)
    """Its definition's expression in each language, with `{}` for each operand."""

    def format(self, language: str, operands: Iterable[str]) -> str:
        if language not in self.code:
            raise InfcError(
                f"The op {self.kind} has no `{language}` expression. Add one in infc/ir/ops/elementwise.py."
            )
        return self.code[language].format(*operands)


@dataclass(frozen=True)
class Span:
    """Part of a row, inside which `column` counts from 0."""

    start: int
    width: int
    value: "Expression"


@dataclass(frozen=True)
class Sum:
    """The sum over all the columns of some spans."""

    spans: tuple[Span, ...]
    largest: bool = False
    """Whether it is the largest of the terms instead."""


Expression = Constant | Load | Address | Product | Apply | Sum


@dataclass(frozen=True)
class Row:
    """One token's values: `groups` times `width` of them."""

    groups: int
    width: int
    spans: tuple[Span, ...]

    @property
    def summed_width(self) -> int:
        """The most terms of any sum in it."""
        return max(_widest_sum(span.value) for span in self.spans)


@cache
def varies(expression: Expression) -> bool:
    """Whether the value differs from column to column."""
    match expression:
        case Load():
            return expression.column_stride != 0 or bool(expression.pick and varies(expression.pick))
        case Address(load):
            return varies(load)
        case Apply():
            return any(map(varies, expression.operands))
    return isinstance(expression, Product)


@cache
def _widest_sum(expression: Expression) -> int:
    match expression:
        case Apply(_, operands):
            return max(map(_widest_sum, operands))
        case Sum(spans):
            return max(sum(span.width for span in spans), *(_widest_sum(span.value) for span in spans))
    return 0


def subexpressions(expression: Expression) -> Iterator[Expression]:
    """Yields it and all that it is computed from, but for the terms of sums."""
    yield expression
    if isinstance(expression, Apply):
        for operand in expression.operands:
            yield from subexpressions(operand)


def address(load: Load, row: str, group: str, column: str, pick: str) -> str:
    """The sum that both C and Triton index with."""
    terms = [
        (row, load.row_stride),
        (group, load.group_stride),
        (column, load.column_stride),
        (pick, load.pick_stride),
    ]
    parts = [name if stride == 1 else f"{name} * {stride}" for name, stride in terms if stride]
    return " + ".join(parts + [str(load.offset)] * (load.offset != 0 or not parts))
