"""Translations of the ONNX ops that work on each token's row, mostly into PyTorch's ops of the same meaning.

Each rule takes the builder, the node's inputs in order (None if left out) and its attributes by name. So an
attribute that a rule does not know is an error.
"""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from infc.compiler.frontend.builder import (
    MIXES_TOKENS,
    Parameter,
    RuleTable,
    Shape,
    TokenIds,
    TracedTensor,
    UnsupportedOp,
)
from infc.compiler.frontend.interface import FLOAT_FORMATS
from infc.compiler.frontend.onnx.graph import type_name
from infc.compiler.frontend.onnx.ops.constant_folding import VIEWS, integers, ranges, stand_in
from infc.compiler.frontend.onnx.ops.symbolic import KVOperand, MergedHeads, OnnxBuilder, PastCache
from infc.compiler.frontend.torch import aten
from infc.compiler.frontend.torch.aten import arithmetic, lookups, products, views

RMS_NORMS = "RMSNormalization", "SimplifiedLayerNormalization"
RULES = RuleTable()
rule = RULES.register


def scalar(operand: object) -> float | None:
    return float(operand.item()) if isinstance(operand, np.ndarray) and operand.size == 1 else None


def view(build: OnnxBuilder, x: Any, shape: Shape) -> Any:
    x = x.unmerged if isinstance(x, MergedHeads) else x
    if isinstance(x, KVOperand):
        return x.reshaped(shape)
    if isinstance(x, TracedTensor) and build.tokens in x.shape and build.tokens not in shape:
        for axis, size in enumerate(shape[:-1]):
            if size % build.tokens == 0:
                unmerged = (*shape[:axis], build.tokens, size // build.tokens, *shape[axis + 1 :])
                return MergedHeads(view(build, x, unmerged), shape)
    return build.settled(views.view(build, shape, x))


def _view(op: str, build: OnnxBuilder, x: Any, *operands: Any, **attributes: Any) -> Any:
    shape = VIEWS[op](stand_in(x.shape), *operands, **attributes).shape
    if math.prod(shape) != math.prod(x.shape):
        return build.kv_operand(x).expanded(shape)
    return view(build, x, shape)


RULES.update({op: partial(_view, op) for op in VIEWS})
RULES["Identity"] = lambda build, x: x


@rule("Cast")
def cast(build: OnnxBuilder, x: Any, to: int, saturate: int = 1, round_mode: bytes = b"up") -> Any:
    whole = isinstance(x, TokenIds) or build.is_positions(x)
    if type_name(to) not in (*FLOAT_FORMATS, *(("I32", "I64") if whole else ())):
        raise UnsupportedOp(f"rounds to {type_name(to)}")
    return x


@rule("Transpose")
def transpose(build: OnnxBuilder, x: Any, perm: Shape | None = None) -> Any:
    order = perm or tuple(reversed(range(len(x.shape))))
    if isinstance(x, KVOperand):
        return x.permuted(order)
    return build.settled(views.permute(build, stand_in(x.shape).transpose(order).shape, x, order))


def cut(build: OnnxBuilder, x: Any, axis: int, part: slice) -> Any:
    start, stop, step = part.indices(size := x.shape[axis])
    if step != 1:
        raise UnsupportedOp("takes a strided slice")
    if (start, stop) == (0, size):
        return x
    if isinstance(x, KVOperand):
        build.trims_cache |= axis == x.axis
        raise UnsupportedOp("leaves out some of the keys or values")
    shape = list(x.shape)
    shape[axis] = max(0, stop - start)
    if isinstance(x, TracedTensor) and (start + 1, stop, size) == (build.tokens,) * 3:
        # The runtime chooses the rows for the head by itself.
        build.last_rows.append(build.emit("reshape", x.value, shape=x.value.type.shape))
        return TracedTensor(build.last_rows[-1], tuple(shape))
    return views.slice_(build, tuple(shape), x, axis, start, stop)


@rule("Slice")
def sliced(build: OnnxBuilder, x: Any, *bounds: Any) -> Any:
    for axis, part in enumerate(ranges(len(x.shape), *bounds)):
        x = cut(build, x, axis, part)
    return x


@rule("Split")
def split(build: OnnxBuilder, x: Any, sizes: Any = None, *, num_outputs: int, axis: int = 0) -> list[Any]:
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if sizes is None else integers(sizes)
    ends = np.cumsum(sizes).tolist()
    return [cut(build, x, axis, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


@rule("Concat")
def concatenate(build: OnnxBuilder, *parts: Any, axis: int) -> Any:
    parts = tuple(part for part in parts if not isinstance(part, np.ndarray) or part.size)
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    axis %= len(shape)
    if isinstance(parts[0], PastCache) and len(parts) == axis == 2:
        return build.append_to_cache(*parts)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return build.settled(views.cat(build, tuple(shape), parts, axis))


@rule("Gather")
def gather(build: OnnxBuilder, table: Any, index: Any, axis: int = 0) -> Any:
    axis %= len(table.shape)
    shape = (*table.shape[:axis], *index.shape, *table.shape[axis + 1 :])
    if scalar(index) is not None:
        first = range(table.shape[axis])[index.item()]
        return view(build, cut(build, table, axis, slice(first, first + 1)), shape)
    if axis or (isinstance(index, TokenIds) and not isinstance(table, Parameter)):
        raise UnsupportedOp("does not look up rows of a matrix that is raw data in the model's files")
    if isinstance(index, TokenIds):
        build.embedding = table
    return lookups.embedding(build, shape, table, index)


def linear(build: OnnxBuilder, x: Any, matrix: Any, bias: Any = None) -> Any:
    """Multiply by a matrix of [outputs, inputs]. One that equals the embedding is replaced by it."""
    if isinstance(matrix, Parameter) and build.embedding and build.weights.are_tied(build.embedding, matrix):
        matrix = build.embedding
    return products.linear(build, (*x.shape[:-1], matrix.shape[0]), x, matrix, bias)


def product(build: OnnxBuilder, left: Any, right: Any) -> Any:
    if left.shape[-1] == 1 and len(right.shape) > 1:
        return build.mul(left, right)
    if not isinstance(right, Parameter) or len(right.shape) != 2:
        raise UnsupportedOp("does not multiply by a matrix that is raw data in the model's files")
    return linear(build, left, transpose(build, right))


@rule("Gemm")
def gemm(
    build: OnnxBuilder,
    x: Any,
    matrix: Any,
    bias: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    if transA:
        raise UnsupportedOp(MIXES_TOKENS)
    result = build.mul(product(build, x, transpose(build, matrix) if transB else matrix), alpha)
    return result if bias is None else build.add(result, build.mul(bias, beta))


def _commuting(kind: str, build: OnnxBuilder, *operands: Any) -> Any:
    """Apply a commutative op with any bias or factor second, where the passes expect it."""
    first, *others = sorted(operands, key=lambda operand: not isinstance(operand, TracedTensor | KVOperand))
    if isinstance(first, KVOperand) and kind == "mul" and (factor := scalar(others[0])) is not None:
        return replace(first, scale=first.scale * factor)
    return reduce(partial(build.apply, kind), others, first)


@rule("Div")
def divide(build: OnnxBuilder, top: Any, bottom: Any) -> Any:
    if divisor := scalar(bottom):
        return _commuting("mul", build, top, np.full(bottom.shape, 1 / divisor))
    op = build.producers[bottom.value] if isinstance(bottom, TracedTensor) else None
    # A square root is the reciprocal of rsqrt.
    if op and op.kind == "div" and build.constant(op.operands[0]) == 1:
        return _commuting("mul", build, top, TracedTensor(op.operands[1], bottom.shape))
    return build.div(top, bottom)


def _like_aten(name: str, build: OnnxBuilder, x: Any) -> Any:
    return aten.RULES[name](build, x.shape, x)


for _op, _kind in {"Add": "add", "Sum": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum"}.items():
    RULES[_op] = partial(_commuting, _kind)
for _op in ("Exp", "Log", "Erf", "Cos", "Sin", "Neg", "Sqrt", "Relu", "Sigmoid", "Tanh"):
    RULES[_op] = partial(_like_aten, _op.lower())
RULES["Sub"] = lambda build, left, right: build.sub(left, right)
RULES["Reciprocal"] = lambda build, x: divide(build, np.ones(()), x)
RULES["Pow"] = lambda build, x, exponent: arithmetic.pow_(build, x.shape, x, scalar(exponent))
RULES["Clip"] = lambda build, x, low=None, high=None: arithmetic.clamp(build, x.shape, x, low, high)
RULES["Swish"] = lambda build, x, alpha=1.0: build.mul(x, _like_aten("sigmoid", build, build.mul(x, alpha)))
RULES["com.microsoft.QuickGelu"] = partial(RULES["Swish"], alpha=1.702)


@rule("Gelu", "com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(build: OnnxBuilder, x: Any, bias: Any = None, approximate: bytes = b"none") -> Any:
    return arithmetic.gelu(build, x.shape, x if bias is None else build.add(x, bias), approximate.decode())


RULES["com.microsoft.FastGelu"] = partial(gelu, approximate=b"tanh")


def _reduce(
    name: str, build: OnnxBuilder, x: Any, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    over = [axis % len(x.shape) for axis in integers(axes)]
    shape = [1 if axis in over else size for axis, size in enumerate(x.shape) if keepdims or axis not in over]
    return aten.RULES[name](build, tuple(shape), x, over)


RULES["ReduceSum"], RULES["ReduceMean"] = partial(_reduce, "sum"), partial(_reduce, "mean")


def _normalize(
    centred: bool,
    build: OnnxBuilder,
    x: Any,
    gain: Any,
    bias: Any = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    if axis not in (-1, len(x.shape) - 1):
        raise UnsupportedOp("reduces over several dimensions")
    if isinstance(x, MergedHeads):
        return replace(x, unmerged=_normalize(centred, build, x.unmerged, gain, bias, epsilon=epsilon))
    if centred:
        return arithmetic.layer_norm(build, x.shape, x, x.shape[-1:], gain, bias, epsilon)
    return arithmetic.rms_norm(build, x.shape, x, x.shape[-1:], gain, epsilon)


def _skip_norm(
    centred: bool, build: OnnxBuilder, x: Any, skip: Any, gain: Any, *biases: Any, epsilon: float = 1e-12
) -> list[Any]:
    shift, bias = (*([] if centred else [None]), *biases, None, None)[:2]
    total = build.add(x, skip)
    total = total if bias is None else build.add(total, bias)
    return [_normalize(centred, build, total, gain, shift, epsilon=epsilon), None, None, total]


RULES["LayerNormalization"] = partial(_normalize, True)
rms_norm = rule(*RMS_NORMS)(partial(_normalize, False))
RULES["com.microsoft.SkipLayerNormalization"] = partial(_skip_norm, True)
RULES["com.microsoft.SkipSimplifiedLayerNormalization"] = partial(_skip_norm, False)
