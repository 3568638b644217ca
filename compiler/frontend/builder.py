"""Builds IR from tensors of any rank, and defines what a tensor can stand for while a model is traced.

A traced tensor is an IR value and a PyTorch shape. The token axis is the dimension whose size is the
traced token count, a prime that no model has as a width. The value holds the remaining dimensions in
order, so a view that only moves the token axis or dimensions of size 1 costs no op.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, ClassVar

import numpy as np

from infc.ir.graph import STATES, Op, Value
from infc.ir.ops.base import OPS, make_op
from infc.ir.ops.recurrent import RecurrentOp


class UnsupportedOp(Exception):
    """Says what an op does that the IR cannot express."""


MIXES_TOKENS = "mixes tokens outside attention"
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
class TokenIds:
    shape: Shape


@dataclass(frozen=True)
class PartialValue:
    """A tensor that only certain ops can go on with. Any other op fails with the `problem`."""

    shape: Shape
    problem: ClassVar[str]


Operand = TracedTensor | Parameter | TokenIds | PartialValue | np.ndarray | float


class IRBuilder:
    """Collects the ops of one trace, which has this many tokens."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.ops: list[Op] = []
        self.constants: dict[str, np.ndarray] = {}
        self.positions = self.emit("positions")
        self.topk_indices: set[Value] = set()
        self._states = 0

    def emit(self, kind: str, *operands: Value, **attributes: Any) -> Value:
        self.ops.append(make_op(kind, *operands, **attributes))
        return self.ops[-1].result

    def recurrent(self, kind: str, *operands: Value) -> Value:
        """Emit a recurrent op, with a new cache for the states that its definition asks for."""
        definition = OPS[kind]
        assert isinstance(definition, RecurrentOp)
        shape, _ = definition.infer_shapes(*(operand.type for operand in operands))
        states = self.emit("cache", cache=f"state.{self._states}", format="f32", shape=shape, axis=STATES)
        self._states += 1
        return self.emit(kind, *operands, states)

    def is_positions(self, operand: object) -> bool:
        return isinstance(operand, TracedTensor) and operand.value is self.positions

    def is_topk_indices(self, operand: object) -> bool:
        return isinstance(operand, TracedTensor) and operand.value in self.topk_indices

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

    def weight(self, parameter: Parameter) -> Value:
        name = parameter.name + ".T" * parameter.transposed
        shape = parameter.shape if len(parameter.shape) == 2 else self.row_shape(parameter.shape)
        source = {"tensor": parameter.name, "transposed": parameter.transposed, "first_row": 0}
        return self.emit("weight", name=name, dtype="f32", shape=shape, **source)

    def traced(self, operand: Operand) -> TracedTensor:
        """Give any operand an IR value, by emitting its weight or its constant."""
        match operand:
            case TracedTensor():
                return operand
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

    def apply(self, kind: str, *operands: Operand) -> TracedTensor:
        """An elementwise op, with PyTorch's broadcasting."""
        parts = [self.traced(operand) for operand in operands]
        shape = np.broadcast_shapes(*(part.shape for part in parts))
        if shape.count(self.tokens) > 1:
            raise UnsupportedOp(MIXES_TOKENS)
        kept = [axis for axis, size in enumerate(shape) if size not in (1, self.tokens)]
        values = []
        for part in parts:
            aligned = (1,) * (len(shape) - len(part.shape)) + part.shape
            scalar = not part.value.type.shape
            values.append(part.value if scalar else self.reshape(part, tuple(aligned[axis] for axis in kept)))
        return TracedTensor(self.emit(kind, *values), shape)

    add, sub = partialmethod(apply, "add"), partialmethod(apply, "sub")
    mul, div = partialmethod(apply, "mul"), partialmethod(apply, "div")

    def reduce(self, operand: Operand, axis: int, kind: str = "sum") -> TracedTensor:
        traced = self.traced(operand)
        shape = list(traced.shape)
        shape[axis] = 1
        return TracedTensor(self.emit(kind, self.rows(traced, axis)), tuple(shape))

    def check_view(self, old: Shape, new: Shape) -> None:
        """Refuse a reshape that divides the token axis, or changes which elements come before it."""
        if math.prod(old) != math.prod(new):
            raise UnsupportedOp("repeats its operand")
        if self.tokens in old and (
            self.tokens not in new
            or math.prod(old[: old.index(self.tokens)]) != math.prod(new[: new.index(self.tokens)])
        ):
            raise UnsupportedOp("merges the token axis with another")
