"""Builds IR from tensors of any rank, and defines what a tensor can stand for while a model is traced.

A traced tensor is an IR value and a PyTorch shape. The token axis is the dimension whose size is the
traced token count, a prime that no model has as a width. The value holds the remaining dimensions in
order, so a view that only moves the token axis or dimensions of size 1 costs no op.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod, reduce
from typing import Any, ClassVar

import numpy as np

from infc.compiler.frontend.rearranged import Rearranged, materialize
from infc.ir.graph import STATES, Op, Value
from infc.ir.ops.base import OPS, Trait, has_trait, make_op
from infc.ir.ops.elementwise import ElementwiseOp
from infc.ir.ops.recurrent import RecurrentOp


class UnsupportedOp(Exception):
    """Says what an op does that the IR cannot express."""


MIXES_TOKENS = "mixes tokens outside attention"
_MAX_UNROLLED = 16
Shape = tuple[int, ...]
Rule = Callable[..., Any]


class RuleTable(dict[str, Rule]):
    """The functions that translate a frontend's ops into IR, by the ops' names."""

    def register(self, *names: str) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return add


@dataclass(frozen=True)
class UntracedValue:
    """Stands for a tensor that has no IR. It is an error only if the logits depend on it."""

    reason: str


def first_untraced(operands: Iterable[object]) -> UntracedValue | None:
    return next((operand for operand in operands if isinstance(operand, UntracedValue)), None)


@dataclass(frozen=True)
class TracedTensor:
    """An IR value, with the shape that the model's code sees."""

    value: Value
    shape: Shape


@dataclass(frozen=True)
class Parameter:
    """A view of a checkpoint tensor. It becomes a weight op where it is used."""

    name: str
    shape: Shape
    transposed: bool = False


@dataclass(frozen=True)
class HeadStack:
    """A weight that stacks some rows of each head of a checkpoint's matrix, or their transpose."""

    name: str
    parameter: str
    heads: int
    rows_per_head: int
    rows: range
    """Its rows among those of a head."""
    columns: int
    transposed: bool

    @property
    def is_whole(self) -> bool:
        """Whether it has all of the matrix, as it is."""
        return len(self.rows) == self.rows_per_head and not self.transposed


@dataclass(frozen=True)
class TokenIds:
    shape: Shape


@dataclass(frozen=True)
class PartialValue:
    """A tensor that only certain ops can go on with. Any other op fails with the `problem`."""

    shape: Shape
    problem: ClassVar[str]


Operand = TracedTensor | Rearranged | Parameter | TokenIds | PartialValue | np.ndarray | float


def are_choices(table: np.ndarray, count: int) -> bool:
    """Whether each row has distinct whole numbers from 0 to below `count`."""
    return table.ndim == 2 and bool(np.isin(table, np.arange(count)).all() and np.diff(np.sort(table)).all())


class IRBuilder:
    """Collects the ops of one trace, which has this many tokens."""

    def __init__(self, tokens: int, max_context: int | None = None) -> None:
        self.tokens, self.max_context = tokens, max_context
        self.head_stacks: dict[str, HeadStack] = {}
        self._positional: set[Value] = set()
        self.ops: list[Op] = []
        self.producers: dict[Value, Op] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.positions = self.emit("positions")
        self.topk_indices: set[Value] = set()
        self._states = 0

    def emit(self, kind: str, *operands: Value, **attributes: Any) -> Value:
        self.ops.append(op := make_op(kind, *operands, **attributes))
        self.producers[op.result] = op
        is_given = kind == "positions" or attributes.get("name") in self.constants
        if is_given or (
            has_trait(op, Trait.ROW_WISE) and kind != "gather" and self._positional.issuperset(operands)
        ):
            self._positional.add(op.result)
        return op.result

    def match(self, value: Value, kind: str) -> Op | None:
        """The op that produced a value, if it is of this kind."""
        return op if (op := self.producers[value]).kind == kind else None

    def constant(self, value: Value) -> float | None:
        return op["value"] if (op := self.match(value, "constant")) else None

    def recurrent(self, kind: str, *operands: Value, **attributes: Any) -> Value:
        """Emit a recurrent op, with a new cache for the states that its definition asks for."""
        definition = OPS[kind]
        assert isinstance(definition, RecurrentOp)
        shape, _ = definition.infer_shapes(*(operand.type for operand in operands), **attributes)
        states = self.emit("cache", cache=f"state.{self._states}", format="f32", shape=shape, axis=STATES)
        self._states += 1
        return self.emit(kind, *operands, states, **attributes)

    def is_positions(self, operand: object) -> bool:
        return isinstance(operand, TracedTensor) and operand.value is self.positions

    def follows_positions(self, operand: object) -> bool:
        """Whether it is computed from nothing but the position and constants."""
        if isinstance(operand, Rearranged):
            return self._positional.issuperset(operand.used_sources())
        return isinstance(operand, TracedTensor) and operand.value in self._positional

    def is_topk_indices(self, operand: object) -> bool:
        return isinstance(operand, TracedTensor) and operand.value in self.topk_indices

    def is_choice(self, operand: object, count: int) -> bool:
        """Whether it is distinct places among `count`: topk's, or a token's row of a fixed table that has only such."""
        if not isinstance(operand, TracedTensor) or not (lookup := self.match(operand.value, "gather")):
            return self.is_topk_indices(operand)
        table = self.constants.get(self.producers[lookup.operands[0]].attributes.get("name", ""))
        return lookup["by"] == "tokens" and table is not None and are_choices(table, count)

    def unflattened(self, shape: Sequence[int]) -> Shape:
        """The shape in which a dimension that holds several rows of every token counts as two."""
        tokens = self.tokens
        parts = (
            (tokens, size // tokens) if size > tokens and size % tokens == 0 else (size,) for size in shape
        )
        return tuple(size for part in parts for size in part)

    def row_shape(self, shape: Shape) -> Shape:
        """The IR's shape for one token: without the token axis, or any dimension of size 1."""
        return tuple(size for size in shape if size not in (1, self.tokens))

    def weight(self, parameter: Parameter, rows: range | None = None) -> Value:
        """A parameter, or some rows of a matrix."""
        name, first = parameter.name + ".T" * parameter.transposed, 0
        shape = parameter.shape if len(parameter.shape) == 2 else self.row_shape(parameter.shape)
        if rows and len(rows) < shape[0]:
            name, shape, first = f"{name}[{rows.start}:{rows.stop}]", (len(rows), *shape[1:]), rows.start
        source = {"tensor": parameter.name, "transposed": parameter.transposed, "first_row": first}
        return self.emit("weight", name=name, dtype="f32", shape=shape, **source)

    def traced(self, operand: Operand) -> TracedTensor:
        """Give any operand an IR value, by emitting its weight or its constant."""
        match operand:
            case TracedTensor():
                return operand
            case Rearranged() if operand.shape.count(self.tokens) > 1:
                raise UnsupportedOp(MIXES_TOKENS)
            case Rearranged():
                places = operand.places.reshape(self.row_shape(operand.shape))
                return TracedTensor(materialize(self, operand.sources, places), operand.shape)
            case Parameter():
                return TracedTensor(self.weight(operand), operand.shape)
            case TokenIds():
                raise UnsupportedOp("computes with token ids")
            case PartialValue():
                raise UnsupportedOp(operand.problem)
        data = np.asarray(operand, np.float32)
        if self.tokens in data.shape:
            raise UnsupportedOp("depends on a token's place in the batch")
        if data.size == 1:
            return TracedTensor(self.emit("constant", value=float(data.item())), data.shape)
        return TracedTensor(self.table(data.reshape(self.row_shape(data.shape))), data.shape)

    def settled(self, operand: Operand) -> Operand:
        """The operand, with an IR value if it was only rearranged."""
        return self.traced(operand) if isinstance(operand, Rearranged) else operand

    def one_token(self, shape: Shape) -> Shape:
        return tuple(1 if size == self.tokens else size for size in shape)

    def rearranged(self, operand: Operand) -> Rearranged:
        """Any operand in the form that views work on."""
        if isinstance(operand, Rearranged):
            return operand
        traced = self.traced(operand)
        places = np.arange(traced.value.type.size).reshape(self.one_token(traced.shape))
        return Rearranged((traced.value,), places, traced.shape)

    def filled(self, shape: Shape, value: float) -> Rearranged:
        return Rearranged(
            (self.emit("constant", value=float(value)),), np.zeros(self.one_token(shape), int), shape
        )

    def fill_value(self, operand: Operand) -> float | None:
        """The number that fills all of an operand, if one does."""
        if isinstance(operand, int | float):
            return operand
        if isinstance(operand, np.ndarray):
            return float(operand.flat[0]) if operand.size == 1 else None
        if isinstance(operand, Rearranged):
            first, *others = map(self.constant, operand.used_sources())
            return first if all(each == first for each in others) else None
        return self.constant(operand.value) if isinstance(operand, TracedTensor) else None

    def table(self, data: np.ndarray) -> Value:
        same = (name for name, known in self.constants.items() if np.array_equal(known, data))
        name = next(same, f"constant.{len(self.constants)}")
        self.constants[name] = data.copy()
        return self.emit("weight", name=name, dtype="f32", shape=data.shape)

    def reshape(self, operand: TracedTensor, shape: Shape) -> Value:
        if operand.value.type.shape == shape:
            return operand.value
        return self.emit("reshape", operand.value, shape=shape)

    def rows(self, operand: Operand, axis: int = -1) -> Value:
        """The value, with the dimension `axis` last."""
        traced = self.traced(operand)
        axis %= len(traced.shape)
        if traced.shape[axis] == self.tokens:
            raise UnsupportedOp(MIXES_TOKENS)
        if self.row_shape(traced.shape[axis + 1 :]):
            raise UnsupportedOp("works along a dimension other than the last")
        return self.reshape(traced, (*self.row_shape(traced.shape[:axis]), traced.shape[axis]))

    def apply(self, kind: str, *operands: Operand) -> TracedTensor | Rearranged:
        """An elementwise op, with PyTorch's broadcasting."""
        shape = np.broadcast_shapes(*(getattr(operand, "shape", ()) for operand in operands))
        if shape.count(self.tokens) > 1:
            raise UnsupportedOp(MIXES_TOKENS)
        fills = [self.fill_value(operand) for operand in operands]
        if None not in fills:
            definition = OPS[kind]
            assert isinstance(definition, ElementwiseOp)
            with np.errstate(all="ignore"):
                return self.filled(shape, float(definition.reference(*np.array(fills, np.float32))))
        if kind == "where" and fills[0] is not None:
            return self.expanded(operands[1 if fills[0] > 0 else 2], shape)
        parts = [
            self.traced(each if fill is None else fill) for each, fill in zip(operands, fills, strict=True)
        ]
        own = np.broadcast_shapes((1,) * len(shape), *(part.shape for part in parts))
        kept = [axis for axis, size in enumerate(own) if size not in (1, self.tokens)]
        values = []
        for part in parts:
            aligned = (1,) * (len(shape) - len(part.shape)) + part.shape
            scalar = not part.value.type.shape
            values.append(part.value if scalar else self.reshape(part, tuple(aligned[axis] for axis in kept)))
        return self.expanded(TracedTensor(self.emit(kind, *values), own), shape)

    add, sub = partialmethod(apply, "add"), partialmethod(apply, "sub")
    mul, div = partialmethod(apply, "mul"), partialmethod(apply, "div")

    def expanded(self, operand: Operand, shape: Shape) -> TracedTensor | Rearranged:
        """The operand, broadcast to a shape."""
        if isinstance(operand, TracedTensor | Rearranged) and operand.shape == shape:
            return operand
        source = self.rearranged(operand)
        return Rearranged(source.sources, np.broadcast_to(source.places, self.one_token(shape)), shape)

    def reduce(self, operand: Operand, axis: int, kind: str = "sum") -> TracedTensor:
        """The sum or the maximum along an axis, which keeps length 1."""
        traced = self.traced(operand)
        axis %= len(traced.shape)
        shape, size = (*traced.shape[:axis], 1, *traced.shape[axis + 1 :]), traced.shape[axis]
        if not self.row_shape(traced.shape[axis + 1 :]) or size > _MAX_UNROLLED:
            return TracedTensor(self.emit(kind, self.rows(traced, axis)), shape)
        # A few streams or copies are taken one by one.
        whole, inner_axis = (
            self.reshape(traced, self.row_shape(traced.shape)),
            len(self.row_shape(shape[:axis])),
        )
        parts = (self.emit("slice", whole, axis=inner_axis, start=at, stop=at + 1) for at in range(size))
        total = (
            reduce(partial(self.emit, "add" if kind == "sum" else "maximum"), parts) if size > 1 else whole
        )
        return TracedTensor(total, shape)

    def check_view(self, old: Shape, new: Shape) -> None:
        """Refuse a reshape that divides the token axis, or changes which elements come before it."""
        if math.prod(old) != math.prod(new):
            raise UnsupportedOp("repeats its operand")
        if self.tokens in old and (
            self.tokens not in new
            or math.prod(old[: old.index(self.tokens)]) != math.prod(new[: new.index(self.tokens)])
        ):
            raise UnsupportedOp("merges the token axis with another")
