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
from infc.ir.ops.base import OPS
from infc.ir.ops.elementwise import ElementwiseOp
from infc.templates.expressions import Apply, Constant, Expression, Load, Product, Row, Span, Sum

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
        if isinstance(definition := OPS[op.kind], ElementwiseOp):
            return Apply(op.kind, tuple(self.at(each, index, width) for each in op.operands), definition.code)
        return EXPRESSIONS[op.kind](self, op, index, width)

    def is_in_memory(self, value: Value) -> bool:
        """Whether it is a parameter, or rows of one."""
        return value not in self.producer or self.producer[value].kind == "gather"

    def load(self, value: Value, place: AffineIndex) -> Load:
        gather = self.producer.get(value)
        table, through = (gather.operands[0], gather["by"]) if gather else (value, None)
        row_stride = value.type.size if value.type.axis else 0
        return Load(self.pointers[table], row_stride, place.offset, place.group, place.column, through)


def _flatten(index: Index, shape: Shape) -> AffineIndex:
    terms = [(part, math.prod(shape[axis + 1 :])) for axis, part in enumerate(index)]
    return AffineIndex(
        sum(part.offset * stride for part, stride in terms),
        sum(part.group * stride for part, stride in terms),
        sum(part.column * stride for part, stride in terms),
    )


@EXPRESSIONS.register("constant")
def _constant(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    return Constant(op["value"])


@EXPRESSIONS.register("quantized_matmul", "quantized_expert_matmul")
def _matmul(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    if op not in rows.matmuls:
        rows.matmuls.append(op)
    return Product(rows.matmuls.index(op))


@EXPRESSIONS.register("take")
def _take(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    (table, choices), entry = op.operands, op.result.type.shape[1:]
    load = rows.load(table, _flatten(index[1:], entry))
    return replace(load, pick=rows.load(choices, index[0]), pick_stride=math.prod(entry))


@EXPRESSIONS.register("sum", "max")
def _reduce(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    if any(part.column for part in index):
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
    moved = replace(index[axis], offset=index[axis].offset + op["start"])
    return rows.at(op.operands[0], (*index[:axis], moved, *index[axis + 1 :]), width)


@EXPRESSIONS.register("concat")
def _concat(rows: RowLowering, op: Op, index: Index, width: int) -> Expression:
    *outer, last = index
    if last.group:
        raise unsupported("concatenation of heads")
    offset, parts = last.offset, iter(op.operands)
    while offset >= (size := (part := next(parts)).type.shape[-1]):
        offset -= size
    if last.column and offset + width > size:
        raise _SpanEnds(size - offset)
    return rows.at(part, (*outer, replace(last, offset=offset)), width)
