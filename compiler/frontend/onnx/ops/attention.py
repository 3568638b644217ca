"""Recognises attention that is spelled out, and turns attention in any form into the IR's one op."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infc.compiler.frontend.builder import Rule, Shape, TracedTensor, UnsupportedOp
from infc.compiler.frontend.onnx.ops import rules
from infc.compiler.frontend.onnx.ops.rules import scalar
from infc.compiler.frontend.onnx.ops.symbolic import KVOperand, OnnxBuilder
from infc.ir.graph import Value

_MASKED = -1e4
"""The highest score that exporters mask a key with."""
_CHANGES_SCORES = "changes the attention scores by more than a scale and a mask"


@dataclass(frozen=True, eq=False)
class AttentionScores:
    """The products of queries and keys."""

    query: TracedTensor
    keys: KVOperand
    shape: Shape
    scale: float = 1.0
    masks: tuple[np.ndarray, ...] = ()
    normalized: bool = False


@dataclass(frozen=True)
class NeverTrue:
    """The result of IsNaN on attention's probabilities, which is true only in rows of padding."""

    shape: Shape


def attend(
    build: OnnxBuilder,
    query: TracedTensor,
    keys: KVOperand,
    values: KVOperand,
    scale: float,
    masks: Sequence[np.ndarray] = (),
    window: int | None = None,
) -> TracedTensor:
    """Emit attention on operands of [1, heads, tokens, width]. Given a `window`, the op is causal itself."""
    *batch, heads, tokens, width = query.shape
    if math.prod(batch) != 1 or tokens != build.tokens:
        raise UnsupportedOp("has queries that are not [batch, heads, tokens, width]")
    if keys.length != build.past + tokens or values.length != keys.length:
        raise UnsupportedOp("does not attend to the past and the new tokens together")
    if keys.new.type.size != values.new.type.size or values.shape[-1] != width or width % 8 or width > 512:
        raise UnsupportedOp("needs heads of one width, a multiple of 8 up to 512")
    if masks or window is None:
        build.has_masks = True
        window = min(filter(None, (window, _window(build, masks, window is not None))), default=0)
    cached = [_grouped(build, kv, heads, width) for kv in (keys, values)]
    queries, factor = _unscaled(build, query.value)
    scale *= factor * keys.scale
    if not 0 < scale < math.inf:
        raise UnsupportedOp(f"scales its scores by {scale}")
    # The square of a root that was rounded to fp32 misses the usual scale by a bit or two.
    usual = width**-0.5, float(f"{scale:.5g}")
    scale = next((each for each in usual if math.isclose(scale, each, rel_tol=3e-7)), scale)
    queries = build.reshape(TracedTensor(queries, ()), (heads, width))
    result = TracedTensor(build.emit("attention", queries, *cached, scale=scale, window=window), query.shape)
    return build.traced(build.mul(result, values.scale))


def _grouped(build: OnnxBuilder, kv: KVOperand, heads: int, width: int) -> Value:
    """The new keys or values as [heads, width]. Each stored head must serve a run of neighbouring query heads."""
    stored, present = kv.new.type.size // width, kv.shape[-3]
    wanted = np.arange(stored * width).reshape(stored, 1, width).repeat(present // stored, 0)
    if (
        kv.axis != kv.index.ndim - 2
        or heads % present
        or not np.array_equal(kv.index.reshape(kv.index.shape[-3:]), wanted)
    ):
        raise UnsupportedOp("does not share each key head among neighbouring query heads")
    return build.reshape(TracedTensor(kv.new, ()), (stored, width))


def _unscaled(build: OnnxBuilder, value: Value) -> tuple[Value, float]:
    op = build.producers[value]
    factor = build.constant(op.operands[1]) if op.kind == "mul" else None
    return (op.operands[0], factor) if factor and factor > 0 else (value, 1.0)


def _window(build: OnnxBuilder, masks: Sequence[np.ndarray], causal: bool) -> int:
    """How many keys the masks let a query see, or 0 if they hide only the future."""
    key = "window", causal, *map(id, masks)
    if key not in build.memo:
        length = build.past + build.tokens
        distance = np.arange(build.past, length, dtype=np.int32)[:, None] - np.arange(length, dtype=np.int32)
        visible = (distance >= 0) | (not causal)
        for mask in masks:
            if mask.dtype != bool and not ((mask == 0) | (mask <= _MASKED)).all():
                raise UnsupportedOp("adds a bias to the attention scores")
            visible = visible & (mask if mask.dtype == bool else mask == 0)
        window = int(visible.reshape(-1, length)[-1].sum())
        if not window or (visible != (distance >= 0) & (distance < window)).any():
            raise UnsupportedOp("has an attention mask that is neither causal nor a sliding window")
        # The masks are kept so that their identities are not used again.
        build.memo[key] = window % length, masks
    return build.memo[key][0]


def matmul(build: OnnxBuilder, left: Any, right: Any) -> Any:
    """Translate a MatMul: with a weight, of queries with keys, or of scores with values."""
    if isinstance(left, AttentionScores):
        if not left.normalized:
            raise UnsupportedOp("mixes values by scores that had no softmax")
        return attend(build, left.query, left.keys, build.kv_operand(right), left.scale, left.masks)
    is_traced = isinstance(right, TracedTensor) and right.shape[-1] == build.tokens and left.shape[-1] > 1
    if not (isinstance(left, TracedTensor) and (is_traced or isinstance(right, KVOperand))):
        return rules.product(build, left, right)
    keys, rank = build.kv_operand(right), len(right.shape)
    if is_traced:
        new, factor = _unscaled(build, keys.new)
        keys = replace(keys, new=new, scale=factor)
    keys = keys.permuted((*range(rank - 2), rank - 1, rank - 2))
    return AttentionScores(left, keys, (*left.shape[:-1], keys.length))


def _with_known(first: Any, second: Any) -> tuple[AttentionScores, np.ndarray]:
    scores, known = (first, second) if isinstance(first, AttentionScores) else (second, first)
    if not isinstance(scores, AttentionScores) or scores.normalized or not isinstance(known, np.ndarray):
        raise UnsupportedOp(_CHANGES_SCORES)
    return scores, known


def _multiply(build: OnnxBuilder, first: Any, second: Any) -> AttentionScores:
    scores, known = _with_known(first, second)
    factor = scalar(known)
    if factor is None or scores.masks:
        raise UnsupportedOp(_CHANGES_SCORES)
    return replace(scores, scale=scores.scale * factor)


def _add(build: OnnxBuilder, first: Any, second: Any) -> AttentionScores:
    scores, mask = _with_known(first, second)
    return replace(scores, masks=(*scores.masks, mask))


def _maximum(build: OnnxBuilder, first: Any, second: Any) -> AttentionScores:
    scores, floor = _with_known(first, second)
    if floor.max() > _MASKED:
        raise UnsupportedOp("clips the attention scores")
    return scores


def _where(build: OnnxBuilder, condition: Any, chosen: Any, other: Any) -> Any:
    if isinstance(condition, NeverTrue):
        return other
    scores, filler = _with_known(chosen, other)
    if not isinstance(condition, np.ndarray) or filler.max() > _MASKED:
        raise UnsupportedOp(_CHANGES_SCORES)
    return replace(scores, masks=(*scores.masks, condition if scores is chosen else ~condition))


def _softmax(build: OnnxBuilder, scores: AttentionScores, axis: int = -1) -> AttentionScores:
    if scores.normalized or axis not in (-1, len(scores.shape) - 1):
        raise UnsupportedOp("does not normalise the attention scores over the keys")
    return replace(scores, normalized=True)


def _capped(build: OnnxBuilder, scores: AttentionScores) -> None:
    raise UnsupportedOp("puts a soft cap on the attention scores")


ON_SCORES: dict[str, Rule] = {
    "MatMul": matmul,
    "Mul": _multiply,
    "Div": lambda build, scores, divisor: _multiply(build, scores, np.asarray(1 / divisor.astype(float))),
    "Add": _add,
    "Max": _maximum,
    "Where": _where,
    "Softmax": _softmax,
    "Tanh": _capped,
    "IsNaN": lambda build, scores: NeverTrue(scores.shape),
    "Cast": rules.cast,
    "Identity": rules.RULES["Identity"],
}
