"""Lowers row-wise ops to expressions, with one function for each op.

Reshapes, slices and concatenations vanish here. Each value is asked for at an index that is affine in
the output's group and column, and a row is cut into spans wherever a concatenation changes parts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn, TypeVar

from infc.errors import InfcError
from infc.ir.graph import Function, Op, Shape, Value, producers, walk
from infc.ir.ops.base import OPS, Trait, has_trait
from infc.ir.ops.elementwise import ElementwiseOp
from infc.templates.expressions import (
    Address,
    Apply,
    Constant,
    Expression,
    Load,
    Product,
    Row,
    Span,
    Sum,
    varies,
)

_Result = TypeVar("_Result")


def unsupported(what: str) -> InfcError:
    return InfcError(f"Unsupported op: the model has a {what}. Choose a family that docs/models.md lists.")


class Lowerings(dict[str, Callable[..., _Result]]):
    """A table of lowerings, by the names under which their ops are defined."""

    def register(self, *kinds: str) -> Callable[[Callable[..., _Result]], None]:
        return lambda lowering: self.update(dict.fromkeys(kinds, lowering))

    def __missing__(self, kind: str) -> NoReturn:
        raise unsupported(f"{kind} that no pass could fuse, and that has no lowering of its own")


EXPRESSIONS = Lowerings[Expression]()
"""For the ops inside a kernel. An elementwise op needs none, as its definition has its code."""


@dataclass(frozen=True)
class AffineIndex:
    """A place along one axis: `offset`, plus the output's group and column times these factors."""

    offset: int = 0
    group: int = 0
    column: int = 0
    pick: Load | None = None
    """A stored index, which adds `pick_stride` for each one."""
    pick_stride: int = 0

    def times(self, factor: int) -> "AffineIndex":
        terms = self.offset * factor, self.group * factor, self.column * factor
        return AffineIndex(*terms, self.pick, self.pick_stride * factor)

    def __add__(self, other: "AffineIndex") -> "AffineIndex":
        if self.pick and other.pick:
            raise unsupported("row that is looked up along two axes at once")
        terms = self.offset + other.offset, self.group + other.group, self.column + other.column
        return AffineIndex(*terms, self.pick or other.pick, self.pick_stride + other.pick_stride)

    @property
    def follows_columns(self) -> bool:
        return bool(self.column or (self.pick and varies(self.pick)))

    def within(self, pointer: str, row_stride: int = 0, through: str | None = None) -> Load:
        place = self.offset, self.group, self.column
        return Load(pointer, row_stride, *place, through, self.pick, self.pick_stride)


Index = tuple[AffineIndex, ...]


class _SpanEnds(Exception):
    """The span that is being lowered has to end after this many columns."""

    def __init__(self, width: int) -> None:
        self.width = width


class RowLowering:
    """Gives the expressions for the values inside one kernel."""

    def __init__(self, kernel: Function) -> None:
        self.producer = producers(walk(kernel.ops))
        self.pointers = {value: f"input{index}" for index, value in enumerate(kernel.parameters)}
        self.pointers |= {value: f"output{index}" for index, value in enumerate(kernel.results)}
        self.matmuls: list[Op] = []
        """Those that the expressions so far read, in the order of their `Product`s."""

    def row(self, value: Value) -> Row:
        *outer, width = value.type.shape or (1,)
        if sum(size > 1 for size in outer) > 1:
            raise unsupported("row with more than two dimensions")
        index = tuple(AffineIndex(group=int(size > 1)) for size in outer)
        return Row(math.prod(outer), width, self.spans(value, index))

    def spans(self, value: Value, outer: Index) -> tuple[Span, ...]:
        """A value along its last axis."""
        width = value.type.shape[-1] if value.type.shape else 1
        spans, start, end = [], 0, width
        while start < width:
            try:
                index = *outer, AffineIndex(start, column=1)
                spans.append(Span(start, end - start, self.at(value, index, end - start)))
                start, end = end, width
            except _SpanEnds as cut:
                end = start + cut.width
        return tuple(spans)

    def at(self, value: Value, index: Index, width: int) -> Expression:
        """A value's numbers at an index, for a span of `width` columns."""
        shape = value.type.shape
        # An axis of length 1, like a missing one, stretches.
        index = tuple(part if size > 1 else AffineIndex() for part, size in zip(index, shape, strict=False))
        if self.is_in_memory(value):
            return self.load(value, _flatten(index, shape))
        op = self.producer[value]
        if has_trait(op, Trait.ELEMENTWISE):
            return _apply(op.kind, *(self.at(each, index, width) for each in op.operands))
        return EXPRESSIONS[op.kind](self, op, index, width)

    def is_in_memory(self, value: Value) -> bool:
        """Whether it is a parameter, or rows of one."""
        return value not in self.producer or self.producer[value].kind == "gather"

    def load(self, value: Value, place: AffineIndex) -> Load:
        gather = self.producer.get(value)
        table, through = (gather.operands[0], gather["by"]) if gather else (value, None)
        row_stride = value.type.size if value.type.axis else 0
        return place.within(self.pointers[table], row_stride, through)


def _apply(kind: str, *operands: Expression) -> Apply:
    definition = OPS[kind]
    assert isinstance(definition, ElementwiseOp)
    return Apply(kind, operands, definition.code)


def _flatten(index: Index, shape: Shape) -> AffineIndex:
    return sum((part.times(math.prod(shape[axis + 1 :])) for axis, part in enumerate(index)), AffineIndex())


@EXPRESSIONS.register("constant")
def _constant(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    return Constant(op["value"])


@EXPRESSIONS.register("quantized_matmul", "quantized_expert_matmul", "quantized_grouped_matmul")
def _matmul(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    if op not in rows.matmuls:
        rows.matmuls.append(op)
    return Product(rows.matmuls.index(op))


@EXPRESSIONS.register("take")
def _take(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    (table, choices), entry = op.operands, op.result.type.shape[1:]
    chosen = AffineIndex(pick=rows.load(choices, index[0]), pick_stride=math.prod(entry))
    return rows.load(table, chosen + _flatten(index[1:], entry))


@EXPRESSIONS.register("scatter")
def _scatter(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    row, choices, values = op.operands
    result, place = rows.at(row, index, width), Address(index[0].within(""))
    for choice in ((AffineIndex(number),) for number in range(choices.type.size)):
        is_chosen = _apply("equal", place, rows.at(choices, choice, width))
        result = _apply("where", is_chosen, rows.at(values, choice, width), result)
    return result


@EXPRESSIONS.register("sum", "max")
def _reduce(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    if any(part.follows_columns for part in index):
        raise unsupported("row made of sums")
    return Sum(rows.spans(op.operands[0], index[:-1]), op.kind == "max")


@EXPRESSIONS.register("reshape")
def _reshape(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    [source], new = op.operands, op.result.type.shape
    if rows.is_in_memory(source):
        return rows.load(source, _flatten(index, new))
    if len(old := source.type.shape) == 1:
        return rows.at(source, (_flatten(index, new),), width)
    if [size for size in old if size > 1] != [size for size in new if size > 1]:
        raise unsupported("reshape of a computed constant")
    parts = (part for part, size in zip(index, new, strict=True) if size > 1)
    return rows.at(source, tuple(next(parts) if size > 1 else AffineIndex() for size in old), width)


@EXPRESSIONS.register("slice")
def _slice(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    axis = op["axis"]
    moved = index[axis].times(op.attributes.get("step", 1)) + AffineIndex(op["start"])
    return rows.at(op.operands[0], (*index[:axis], moved, *index[axis + 1 :]), width)


@EXPRESSIONS.register("broadcast")
def _broadcast(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    return rows.at(op.operands[0], index, width)


@EXPRESSIONS.register("index_select")
def _index_select(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    (row, places), axis = op.operands, op["axis"]
    listed = AffineIndex(pick=rows.load(places, index[axis]), pick_stride=1)
    return rows.at(row, (*index[:axis], listed, *index[axis + 1 :]), width)


@EXPRESSIONS.register("concat")
def _concat(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    *outer, last = index
    if last.group or last.pick:
        raise unsupported("concatenation of heads")
    offset, parts = last.offset, iter(op.operands)
    while offset >= (size := (part := next(parts)).type.shape[-1]):
        offset -= size
    if last.column and offset + (width - 1) * last.column >= size:
        raise _SpanEnds(-((offset - size) // last.column))
    return rows.at(part, (*outer, replace(last, offset=offset)), width)
