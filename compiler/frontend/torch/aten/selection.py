"""Comparisons, conditions, and the ops that choose among a token's numbers."""

import math
from dataclasses import dataclass
from typing import Any

from infc.compiler.frontend.builder import (
    IRBuilder,
    Operand,
    PartialValue,
    RuleTable,
    Shape,
    TracedTensor,
    UnsupportedOp,
)
from infc.compiler.frontend.torch.aten import views

RULES = RuleTable()
rule = RULES.register
_MAX_SORTED = 4


@dataclass(frozen=True)
class GroupIndices(PartialValue):
    """Where the largest numbers of each of a token's groups are."""

    problem = "uses the places of the largest numbers in each of several groups"


RULES["lt"] = lambda build, shape, x, y: build.apply("less", x, y)
RULES["le"] = lambda build, shape, x, y: build.apply("less_equal", x, y)
RULES["gt"] = lambda build, shape, x, y: build.apply("less", y, x)
RULES["ge"] = lambda build, shape, x, y: build.apply("less_equal", y, x)
RULES["eq"] = lambda build, shape, x, y: build.apply("equal", x, y)
RULES["ne"] = lambda build, shape, x, y: build.sub(1.0, build.apply("equal", x, y))
RULES["sign"] = lambda build, shape, x: build.sub(build.apply("less", 0.0, x), build.apply("less", x, 0.0))
RULES["where"] = lambda build, shape, condition, x, y: build.apply("where", condition, x, y)
RULES["masked_fill"] = lambda build, shape, x, mask, value: build.apply("where", mask, value, x)

ON_BOOLEANS = RuleTable()
"""The rules that hold only where every operand is 1 or 0."""
ON_BOOLEANS.register("logical_not", "bitwise_not")(lambda build, shape, x: build.sub(1.0, x))
ON_BOOLEANS.register("logical_and", "bitwise_and")(lambda build, shape, x, y: build.mul(x, y))
ON_BOOLEANS.register("logical_or", "bitwise_or", "add")(
    lambda build, shape, x, y: build.apply("maximum", x, y)
)


@rule("topk")
def topk(
    build: IRBuilder,
    shapes: list[Shape],
    x: Operand,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> list[Operand]:
    scores = build.rows(x, dim)
    if not largest or not scores.type.axis or (len(scores.type.shape) > 1 and k > _MAX_SORTED):
        raise UnsupportedOp("picks something other than the largest of each token's row")
    if len(scores.type.shape) > 1:
        return [views.cat(build, shapes[0], _largest(build, x, k, dim), dim), GroupIndices(shapes[1])]
    build.topk_indices.add(choices := build.emit("top", scores, count=k))
    return [TracedTensor(build.emit("take", scores, choices), shapes[0]), TracedTensor(choices, shapes[1])]


def _largest(build: IRBuilder, x: Operand, count: int, dim: int) -> list[Operand]:
    """The largest numbers along a dimension, in order. One that occurs twice is there twice."""
    found: list[Operand] = [build.reduce(x, dim, "max")]
    while len(found) < count:
        reached = build.reduce(build.apply("less_equal", found[-1], x), dim)
        below = build.reduce(
            build.apply("where", build.apply("less", x, found[-1]), x, -math.inf), dim, "max"
        )
        found.append(build.apply("where", build.apply("less", len(found), reached), found[-1], below))
    return found


@rule("max")
def max_(build: IRBuilder, shapes: Any, x: Any, dim: Any, keepdim: bool = False) -> Operand | list[Operand]:
    if not isinstance(dim, int):
        return build.apply("maximum", x, dim)
    kept = (*x.shape[: dim % len(x.shape)], 1, *x.shape[dim % len(x.shape) + 1 :])
    values, indices = topk(build, [kept, kept], x, 1, dim)
    is_partial = isinstance(indices, PartialValue)
    return [
        views.view(build, shapes[0], values),
        indices if is_partial else views.view(build, shapes[1], indices),
    ]


def take(build: IRBuilder, shape: Shape, x: Any, dim: int, index: Any) -> Operand:
    """Looks up the results of topk in each token's row, or in a list."""
    if not build.is_choice(index, x.shape[dim]) or len((row := build.rows(x, dim)).type.shape) != 1:
        raise UnsupportedOp("picks by something other than the results of topk")
    return TracedTensor(build.emit("take", row, index.value), shape)


@rule("scatter")
def scatter(build: IRBuilder, shape: Shape, x: Operand, dim: int, index: Any, source: Any) -> Operand:
    if not build.is_topk_indices(index) or len((row := build.rows(x, dim)).type.shape) != 1:
        raise UnsupportedOp("writes to places other than the results of topk")
    if (fill := build.fill_value(source)) is not None and index.value.type.size == row.type.size:
        return build.filled(shape, fill)
    if fill is None and source.shape != index.shape:
        raise UnsupportedOp("writes only some of the values that it is given")
    values = build.rows(source, dim) if fill is None else build.traced(fill).value
    return TracedTensor(build.emit("scatter", row, index.value, values), shape)
