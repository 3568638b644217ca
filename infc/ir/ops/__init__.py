"""Every kind of op, and the type of its result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from infc.formats.weights import ROW_MULTIPLE, round_up
from infc.ir.graph import CONTEXT, PAGED, SAMPLES, SLOTS, STATES, TOKENS, WINDOW, Op, Type, Value

UNARY = frozenset({"exp", "log", "rsqrt", "erf", "cos", "sin"})
BINARY = frozenset({"add", "sub", "mul", "div", "maximum", "minimum"})
ELEMENTWISE = UNARY | BINARY
ROW_OPS = ELEMENTWISE | {"constant", "gather", "take", "sum", "max", "reshape", "slice", "concat"}
"""The ops that the fuser can compute inside any kernel, since each token's row stands alone."""
GROUPS = frozenset({"linear", "rows", "rows_attention"})
DECLARATIONS = frozenset({"weight", "cache"})
"""They name memory, and compute nothing."""
PRODUCTS = frozenset({"quantized_matmul", "quantized_expert_matmul"})
RECURRENT = frozenset({"convolve", "delta_rule"})
"""Their last operand is a cache of states, which they read and write."""
_TAKE_FLOATS = (
    ROW_OPS | RECURRENT | {"matmul", "expert_matmul", "top", "attention", "attend", "kv_write", "sample"}
)


class IRError(Exception):
    """Malformed IR, which is a fault of infc and not of its user."""


def make_op(kind: str, *operands: Value, **attributes: Any) -> Op:
    result = Value(result_type(kind, [operand.type for operand in operands], attributes))
    return Op(kind, operands, (result,), attributes)


def matrix_of(product: Op) -> Value:
    return product.operands[1 + (product.kind == "quantized_expert_matmul")]


def attention_in(kernel: Op) -> Op | None:
    """A kernel's attention, which may be all of it or the end of its body."""
    last = (kernel, *kernel.body)[-1]
    return last if last.kind == "paged_attention" else None


def _require(condition: bool, expectation: str) -> None:
    if not condition:
        raise IRError(expectation)


def result_type(kind: str, operands: Sequence[Type], attributes: Mapping[str, Any]) -> Type:
    if kind in _TAKE_FLOATS:
        _require(all(operand.dtype == "f32" for operand in operands), f"{kind} takes f32")
    match kind, operands:
        case "weight", []:
            return Type(attributes["dtype"], tuple(attributes["shape"]))
        case "cache", []:
            return Type(attributes["format"], tuple(attributes["shape"]), attributes["axis"])
        case "constant", []:
            return Type("f32", ())
        case "positions", []:
            return Type("f32", (), TOKENS)
        case "gather", [table] if attributes["by"] == "sampled":
            _require(table.axis == TOKENS, "only tokens can be sampled")
            return replace(table, axis=SAMPLES)
        case (("gather" | "quantized_gather"), [table]):
            _require(table.axis is None and len(table.shape) > 1, "a table has fixed rows")
            _require(
                attributes["by"] in ("tokens", "positions", "adapters"), "rows go by a field of the step"
            )
            return Type("f32", table.shape[1:], TOKENS)
        case "top", [scores]:
            _require(len(scores.shape) == 1 and attributes["count"] <= scores.size, "top picks from a row")
            return replace(scores, shape=(attributes["count"],))
        case "take", [table, choices]:
            _require(
                bool(choices.axis and table.shape) and len(choices.shape) == 1, "choices are a row of indices"
            )
            _require(table.axis in (None, choices.axis), "the leading axes differ")
            return replace(choices, shape=(*choices.shape, *table.shape[1:]))
        case (("expert_matmul" | "quantized_expert_matmul"), [inputs, choices, stack]):
            rows = attributes["experts"] * round_up(attributes["rows"], ROW_MULTIPLE)
            _require(stack.shape == (rows, inputs.shape[-1]), "a stack holds each expert's rows, padded")
            _require(inputs.shape[:-1] in ((), choices.shape), "the choices share a row, or have one each")
            return replace(choices, shape=(*choices.shape, attributes["rows"]))
        case "convolve", [inputs, taps, states]:
            _require(inputs.axis == TOKENS and inputs.shape == taps.shape[:1], "each channel has its taps")
            _require(
                states == Type("f32", (taps.shape[1] - 1, inputs.size), STATES), "a state is the last inputs"
            )
            return inputs
        case "delta_rule", [query, keys, values, decays, rates, states]:
            (heads, width), (key_heads, key_width) = values.shape, keys.shape
            _require(query == keys and heads % key_heads == 0, "each key head serves a whole group of values")
            _require(decays == rates == Type("f32", (heads,), TOKENS), "each head has a decay and a rate")
            _require(
                states == Type("f32", (heads, key_width, width), STATES), "a state is a matrix for each head"
            )
            return values
        case "recall", [cache]:
            _require(
                cache.axis == SLOTS and cache.dtype == "f16" and cache.shape[0] == 1, "recall reads f16 rows"
            )
            return Type("f32", cache.shape[1:], TOKENS)
        case (("quantized_matmul" | "dequantize"), [*others, matrix, places]) if len(others) == (
            kind != "dequantize"
        ):
            _require(places == Type("f32", matrix.shape[1:]), "each column has a place in the matrix")
            return result_type(kind, [*others, matrix], attributes)
        case (("matmul" | "quantized_matmul"), [inputs, weights]):
            _require(weights.axis is None and len(weights.shape) == 2, "weights are a fixed matrix")
            _require(bool(inputs.axis) and inputs.shape == weights.shape[1:], "the columns must agree")
            return replace(inputs, shape=weights.shape[:1])
        case _, [only] if kind in UNARY:
            return only
        case _, [left, right] if kind in BINARY:
            return _broadcast(left, right)
        case (("sum" | "max"), [only]):
            _require(bool(only.shape), f"{kind} needs an axis")
            return replace(only, shape=(*only.shape[:-1], 1))
        case "reshape", [only]:
            result = replace(only, shape=tuple(attributes["shape"]))
            _require(result.size == only.size, "reshape keeps the size")
            return result
        case "slice", [only]:
            axis, start, stop = attributes["axis"], attributes["start"], attributes["stop"]
            _require(0 <= start < stop <= only.shape[axis], "a slice lies inside its operand")
            return replace(only, shape=(*only.shape[:axis], stop - start, *only.shape[axis + 1 :]))
        case "concat", [first, *_]:
            _require(len({(part.axis, part.shape[:-1]) for part in operands}) == 1, "parts differ in shape")
            return replace(first, shape=(*first.shape[:-1], sum(part.shape[-1] for part in operands)))
        case (("attention" | "attend" | "paged_attention"), [query, keys, values, *sinks]):
            axes = {"attention": (TOKENS,), "attend": (CONTEXT,), "paged_attention": PAGED}[kind]
            _require(query.axis == TOKENS and keys.axis == values.axis in axes, f"keys go by {axes[0]}")
            _require(
                sinks in ([], [Type("f32", (query.size // keys.shape[-1],))]), "each head may have a sink"
            )
            _require(len(keys.shape) == 2 and keys.shape == values.shape, "keys and values are alike")
            _require(query.size % keys.size == 0, "each key head serves a whole group of queries")
            return replace(query, shape=(query.size // keys.shape[1], keys.shape[1]))
        case "kv_write", [only]:
            _require(only.axis in (TOKENS, SAMPLES) and len(only.shape) == 2, "a cache holds heads")
            return Type(attributes["format"], only.shape, WINDOW if attributes.get("window") else SLOTS)
        case "kv_gather", [cache]:
            _require(cache.axis in PAGED, "kv_gather reads a cache")
            return replace(cache, axis=CONTEXT)
        case "dequantize", [only]:
            return replace(only, dtype="f32")
        case "sample", [logits]:
            _require(logits.axis == SAMPLES and len(logits.shape) == 1, "sample takes sampled logits")
            return Type("i32", (), SAMPLES)
    raise IRError(f"there is no op {kind} with {len(operands)} operands")


def _broadcast(left: Type, right: Type) -> Type:
    """Operands have one rank or none, and an axis of length 1 stretches."""
    _require(not (left.axis and right.axis) or left.axis == right.axis, "the leading axes differ")
    _require(not (left.shape and right.shape) or len(left.shape) == len(right.shape), "the ranks differ")
    _require(
        all(1 in pair or pair[0] == pair[1] for pair in zip(left.shape, right.shape, strict=False)),
        "shapes clash",
    )
    return Type("f32", np.broadcast_shapes(left.shape, right.shape), left.axis or right.axis)
