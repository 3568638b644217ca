"""The ops that look rows up in a table: by token, by position, or by a fixed list."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from infc.artifact.step import Chunk, Step
from infc.compiler.frontend.builder import (
    MIXES_TOKENS,
    IRBuilder,
    Operand,
    Parameter,
    RuleTable,
    Shape,
    TokenIds,
    TracedTensor,
    UnsupportedOp,
)
from infc.compiler.frontend.torch.aten.selection import take
from infc.ir.evaluator import Evaluator
from infc.ir.graph import Function
from infc.passes.rewrite import backward_slice

RULES = RuleTable()
rule = RULES.register
LOOKUPS = "embedding", "gather", "index", "index_select"


@rule("arange")
def arange(build: IRBuilder, shape: Shape, *bounds: float, **unused: object) -> Operand:
    """A model's code sees a whole sequence, so counting its tokens gives their positions."""
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if shape != (build.tokens,) or step != 1:
        raise UnsupportedOp("counts something other than the tokens")
    positions = TracedTensor(build.positions, shape)
    return build.add(positions, start) if start else positions


@rule("cumsum")
def cumsum(build: IRBuilder, shape: Shape, x: Operand, dim: int, **unused: object) -> Operand:
    if (fill := build.fill_value(x)) is None or shape[dim] != build.tokens or build.row_shape(shape):
        raise UnsupportedOp("has no kernel")
    return build.mul(build.add(TracedTensor(build.positions, shape), 1.0), fill)


def _by_position(build: IRBuilder, index: Any, count: int) -> np.ndarray | None:
    """An index at the first `count` positions, if it is one number that depends on nothing else."""
    if not build.follows_positions(index) or build.row_shape(index.shape):
        return None
    value = build.traced(index).value
    ops = backward_slice(build.ops, [value])
    step = Step((Chunk(np.zeros(count, np.int32), 0, np.empty(0, np.int32)),))
    evaluator = Evaluator(lambda op: build.constants[op["name"]])
    [values] = evaluator.call(Function("index", (), tuple(ops), (value,)), [], step)
    return np.broadcast_to(np.ravel(values), count).astype(int)


@rule("embedding")
def embedding(build: IRBuilder, shape: Shape, table: Any, index: Operand, *unused: object) -> Operand:
    if isinstance(index, TokenIds):
        return TracedTensor(build.emit("gather", build.traced(table).value, by="tokens"), shape)
    rows = _by_position(build, index, max(table.shape[0], build.max_context or 0))
    if rows is None or not 0 <= (first := int(rows[0])) < table.shape[0]:
        raise UnsupportedOp("looks rows up by something other than token ids or positions")
    is_fixed = (rows == first).all()
    if not is_fixed and (np.diff(rows) != 1).any():
        raise UnsupportedOp("looks rows up by something other than consecutive positions")
    count = 1 if is_fixed else table.shape[0] - first
    if isinstance(table, Parameter):
        part = build.weight(table, range(first, first + count))
    elif isinstance(table, np.ndarray):
        if (table == table.flat[0]).all():
            return build.filled(shape, table.flat[0])
        part = build.table(table[first : first + count][: build.max_context].reshape(-1, table[0].size))
    else:
        raise UnsupportedOp("looks rows up in a table that is computed")
    if is_fixed:
        return build.expanded(TracedTensor(part, tuple(table.shape[1:])), shape)
    return TracedTensor(build.emit("gather", part, by="positions"), shape)


@rule("index_select")
def index_select(build: IRBuilder, shape: Shape, x: Any, dim: int, index: Any) -> Operand:
    if isinstance(index, np.ndarray):
        if x.shape[dim] == build.tokens or build.tokens in index.shape:
            raise UnsupportedOp(MIXES_TOKENS)
        return build.rearranged(x).moved(shape, lambda places: places.take(index.astype(int), dim))
    if dim % len(x.shape):
        raise UnsupportedOp("picks along a dimension other than the first, by indices that are computed")
    if build.is_topk_indices(index) and build.tokens not in x.shape:
        return TracedTensor(build.emit("take", build.reshape(build.traced(x), x.shape), index.value), shape)
    return embedding(build, shape, x, index)


@rule("index")
def index_(build: IRBuilder, shape: Shape, table: Any, indices: Sequence[Any]) -> Operand:
    if len(given := [axis for axis, each in enumerate(indices) if each is not None]) != 1:
        raise UnsupportedOp("picks along several dimensions at once")
    return index_select(build, shape, table, given[0], indices[given[0]])


@rule("gather")
def gather(build: IRBuilder, shape: Shape, x: Any, dim: int, index: Any, **unused: object) -> Operand:
    if isinstance(x, np.ndarray) and x.size == x.shape[dim] and not build.is_topk_indices(index):
        return embedding(build, shape, x.ravel(), index)
    return take(build, shape, x, dim, index)
