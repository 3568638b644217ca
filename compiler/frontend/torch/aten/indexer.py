"""The scores by which sparse attention's indexer chooses tokens: a weighted sum over heads of relu(query · key)."""

import math
from dataclasses import dataclass, replace
from typing import Any

from infc.compiler.frontend.builder import IRBuilder, Operand, PartialValue, RuleTable, Shape, UnsupportedOp
from infc.ir.graph import Value


@dataclass(frozen=True)
class IndexScores(PartialValue):
    """Only their order matters, so positive factors are dropped."""

    queries: Value
    keys: Value
    weights: Value | None = None
    rectified: bool = False
    summed: bool = False
    problem = "computes an indexer's scores as something other than a weighted sum of relu(query · key)"


RULES = RuleTable()
rule = RULES.register


def applies_to(build: IRBuilder, operands: tuple) -> bool:
    """Whether an op on pairs of tokens takes such scores, or makes them of [1, tokens, heads, width] and one key."""
    shapes: list[Shape] = [getattr(operand, "shape", ()) for operand in operands]
    starts = len(shapes) == 2 and shapes[0][:2] == (1, build.tokens) and len(shapes[0]) == 4
    is_product = starts and shapes[1] == (1, 1, shapes[0][-1], build.tokens)
    return is_product or any(isinstance(operand, IndexScores) for operand in operands)


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedOp(IndexScores.problem)


@rule("matmul")
def product(build: IRBuilder, shape: Shape, left: Any, right: Any) -> Operand:
    if isinstance(right, IndexScores):
        _require(not right.weights)
        _require(right.rectified and not right.summed and left.shape[1:-1] == (build.tokens, 1))
        return replace(
            right, shape=shape, weights=build.reshape(build.traced(left), left.shape[-1:]), summed=True
        )
    heads, width = left.shape[2:]
    return IndexScores(
        shape,
        build.reshape(build.traced(left), (heads, width)),
        build.reshape(build.traced(right), (1, width)),
    )


@rule("relu")
def rectify(build: IRBuilder, shape: Shape, scores: IndexScores) -> Operand:
    _require(not scores.summed)
    return replace(scores, rectified=True)


@rule("mul")
def weigh(build: IRBuilder, shape: Shape, scores: Any, factor: Any) -> Operand:
    if not isinstance(scores, IndexScores) or build.fill_value(factor) is not None:
        return scale(build, shape, scores, factor)
    _require(scores.rectified and not scores.summed and not scores.weights)
    _require(factor.shape == (*scores.shape[:-1], 1))
    return replace(scores, weights=build.reshape(build.traced(factor), factor.shape[2:3]))


@rule("div")
def scale(build: IRBuilder, shape: Shape, scores: Any, factor: Any) -> Operand:
    _require(isinstance(scores, IndexScores) and (build.fill_value(factor) or 0) > 0)
    return scores


@rule("sum")
def sum_heads(
    build: IRBuilder, shape: Shape, scores: IndexScores, dim: list[int], **unused: object
) -> Operand:
    _require(scores.rectified and not scores.summed and dim in ([-2], [2]))
    return replace(scores, shape=shape, summed=True)


@rule("squeeze", "unsqueeze", "_to_copy")
def same_scores(
    build: IRBuilder, shape: Shape, scores: IndexScores, *unused: object, **options: Any
) -> Operand:
    _require(
        getattr(options.get("dtype"), "is_floating_point", True) and (scores.summed or shape == scores.shape)
    )
    _require(math.prod(shape) == math.prod(scores.shape))
    return replace(scores, shape=shape)
