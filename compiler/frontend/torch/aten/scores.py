"""Attention that a model spells out, from the product of queries and keys to that of the softmax and the values."""

import math
from dataclasses import dataclass, replace
from typing import Any

from infc.compiler.frontend.builder import IRBuilder, Operand, PartialValue, RuleTable, Shape, UnsupportedOp
from infc.compiler.frontend.torch.aten import views
from infc.compiler.frontend.torch.attention import CausalMask, emit_attention

_LOWEST = -1e30


@dataclass(frozen=True)
class AttentionScores(PartialValue):
    query: Operand
    keys: Operand
    scale: float = 1.0
    mask: CausalMask | None = None
    normalized: bool = False
    problem = "changes attention's scores by more than a scale and a causal mask"


RULES = RuleTable()
"""The rules for ops with an operand or a result that has a number for each pair of tokens."""
rule = RULES.register


def _by_head(build: IRBuilder, x: Any) -> Operand:
    *outer, tokens, width = x.shape
    if tokens != build.tokens or len(build.row_shape(tuple(outer))) > 1:
        raise UnsupportedOp(AttentionScores.problem)
    return views.view(build, (1, math.prod(outer), tokens, width), x)


@rule("matmul", "bmm")
def product(build: IRBuilder, shape: Shape, left: Any, right: Any) -> Operand:
    if not isinstance(left, AttentionScores):
        keys = views.transpose(build, (*right.shape[:-2], *right.shape[:-3:-1]), right, -2, -1)
        return AttentionScores(shape, _by_head(build, left), _by_head(build, keys))
    if not (left.normalized and left.mask):
        raise UnsupportedOp("mixes values by scores that had no causal mask or no softmax")
    mixed = emit_attention(build, left.query, left.keys, _by_head(build, right), left.mask, left.scale)
    _, tokens, heads, width = mixed.shape
    return views.view(build, shape, views.transpose(build, (1, heads, tokens, width), mixed, 1, 2))


@rule("baddbmm")
def scaled_product(
    build: IRBuilder, shape: Shape, bias: Any, left: Any, right: Any, beta: float = 1, alpha: float = 1
) -> Operand:
    if beta and build.fill_value(bias) != 0:
        raise UnsupportedOp("adds a bias to attention's scores")
    return scale(build, shape, product(build, shape, left, right), alpha)


@rule("mul")
def scale(build: IRBuilder, shape: Shape, scores: Any, factor: Any) -> Operand:
    factor = build.fill_value(factor)
    if not isinstance(scores, AttentionScores) or scores.normalized or not factor or factor < 0:
        raise UnsupportedOp(AttentionScores.problem)
    return replace(scores, scale=scores.scale * factor)


RULES["div"] = lambda build, shape, scores, by: scale(build, shape, scores, 1 / (build.fill_value(by) or -1))


@rule("add")
def add_mask(build: IRBuilder, shape: Shape, scores: Any, mask: Any) -> Operand:
    if (
        not (isinstance(scores, AttentionScores) and isinstance(mask, CausalMask))
        or scores.mask
        or scores.normalized
    ):
        raise UnsupportedOp(AttentionScores.problem)
    return replace(scores, mask=mask)


@rule("max", "maximum")
def keep_finite(build: IRBuilder, shape: Shape, scores: Any, floor: Any) -> Operand:
    if not isinstance(scores, AttentionScores) or (build.fill_value(floor) or 0) > _LOWEST:
        raise UnsupportedOp(AttentionScores.problem)
    return scores


@rule("softmax", "_softmax")
def softmax(build: IRBuilder, shape: Shape, scores: Any, dim: int, dtype: object = None) -> Operand:
    if not isinstance(scores, AttentionScores) or scores.normalized or dim % len(shape) != len(shape) - 1:
        raise UnsupportedOp(AttentionScores.problem)
    return replace(scores, normalized=True)


@rule("view", "_unsafe_view", "reshape", "alias", "detach", "clone", "_to_copy", "slice", "expand")
def same_pairs(build: IRBuilder, shape: Shape, pairs: Any, *unused: object, **options: Any) -> Operand:
    """A view that keeps both token axes last, and repeats nothing."""
    is_whole = shape[-2:] == pairs.shape[-2:] and math.prod(shape) == math.prod(pairs.shape)
    if (fill := build.fill_value(pairs)) is not None:
        return build.filled(shape, fill)
    is_float = getattr(options.get("dtype"), "is_floating_point", True)
    if not (isinstance(pairs, AttentionScores | CausalMask) and is_whole and is_float):
        raise UnsupportedOp("rearranges attention's scores or its mask")
    return replace(pairs, shape=shape)
