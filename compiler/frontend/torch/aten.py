"""Translations of PyTorch's ops into primitives. Ops that are not here are decomposed by PyTorch first.

To support another op, add one rule here. It takes the builder, the shape of the op's result and the op's own
arguments, and returns what stands for the result. The ONNX frontend uses these rules too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from infc.compiler.frontend.builder import (
    MIXES_TOKENS,
    IRBuilder,
    Operand,
    Parameter,
    PartialValue,
    RuleTable,
    Shape,
    TokenIds,
    TracedTensor,
    UnsupportedOp,
)

MAX_TAPS = 8
RULES = RuleTable()
rule = RULES.register


@dataclass(frozen=True)
class MultiAxisPositions(PartialValue):
    """Copies of the positions, as models that also take images have one for each axis."""

    problem = "computes with several kinds of position"


@dataclass(frozen=True)
class PaddedConvolution(PartialValue):
    """A causal convolution, before the outputs past the last token are cut off."""

    unpadded: TracedTensor
    problem = MIXES_TOKENS


@dataclass(frozen=True)
class RepeatedHeads(PartialValue):
    """Heads that were repeated to match another number of heads."""

    distinct: TracedTensor
    problem = "uses repeated heads"


@dataclass(frozen=True)
class FusedGateUp(PartialValue):
    """The products with an expert's gate and up matrices, which the model's code treats as one tensor."""

    parts: tuple[tuple[range, TracedTensor], ...]
    problem = "does not take the experts' gate and up products apart"


@rule("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "expand", "alias", "detach", "clone")
def view(build: IRBuilder, shape: Shape, operand: Operand, *unused: object, **options: object) -> Operand:
    if isinstance(operand, Parameter) and operand.shape == shape:
        return operand
    if isinstance(operand, MultiAxisPositions) or build.is_positions(operand):
        return _positions(build, shape)
    viewed = operand if isinstance(operand, TokenIds) else build.traced(operand)
    build.check_view(viewed.shape, shape)
    return replace(viewed, shape=shape)


def _positions(build: IRBuilder, shape: Shape) -> Operand:
    if build.tokens not in shape:
        raise UnsupportedOp(MIXES_TOKENS)
    return MultiAxisPositions(shape) if build.row_shape(shape) else TracedTensor(build.positions, shape)


@rule("_to_copy")
def to_copy(
    build: IRBuilder, shape: Shape, operand: Operand, dtype: Any = None, **options: object
) -> Operand:
    is_index = build.is_positions(operand) or build.is_topk_indices(operand)
    whole = is_index or isinstance(operand, TokenIds | MultiAxisPositions)
    if dtype is not None and not dtype.is_floating_point and not whole:
        raise UnsupportedOp("rounds to integers")
    return operand


@rule("permute")
def permute(build: IRBuilder, shape: Shape, operand: Operand, order: Sequence[int]) -> Operand:
    order = [axis % len(shape) for axis in order]
    if isinstance(operand, Parameter) and order == [1, 0]:
        return Parameter(operand.name, shape, not operand.transposed)
    moved = [axis for axis, size in zip(order, shape, strict=True) if size not in (1, build.tokens)]
    if moved != sorted(moved):
        raise UnsupportedOp("reorders the dimensions of a token's row")
    return TracedTensor(build.traced(operand).value, shape)


@rule("transpose", "t")
def transpose(build: IRBuilder, shape: Shape, operand: Operand, first: int = 0, second: int = -1) -> Operand:
    order = list(range(len(shape)))
    order[first], order[second] = order[second], order[first]
    return permute(build, shape, operand, order)


@rule("slice")
def slice_(
    build: IRBuilder,
    shape: Shape,
    operand: Any,
    axis: int = 0,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
) -> Operand:
    if operand.shape == shape:
        return operand
    axis %= len(shape)
    taken = range(operand.shape[axis])[start:stop:step]
    match operand:
        case MultiAxisPositions():
            return _positions(build, shape)
        case PaddedConvolution() if shape == operand.unpadded.shape and taken == range(build.tokens):
            return operand.unpadded
        case FusedGateUp() if axis == len(shape) - 1 and taken in dict(operand.parts):
            return dict(operand.parts)[taken]
    traced = build.traced(operand)
    if traced.shape[axis] == build.tokens:
        raise UnsupportedOp(MIXES_TOKENS)
    if step != 1:
        raise UnsupportedOp("takes a strided slice")
    if not shape[axis]:
        return np.empty(shape)
    whole = build.reshape(traced, build.row_shape(traced.shape))
    inner_axis = len(build.row_shape(traced.shape[:axis]))
    part = build.emit("slice", whole, axis=inner_axis, start=taken.start, stop=taken.stop)
    return TracedTensor(part, shape)


@rule("select")
def select(build: IRBuilder, shape: Shape, operand: Any, axis: int, index: int) -> Operand:
    axis %= len(operand.shape)
    index, kept = index % operand.shape[axis], (*shape[:axis], 1, *shape[axis:])
    return view(build, shape, slice_(build, kept, operand, axis, index, index + 1))


@rule("repeat_interleave")
def repeat_interleave(
    build: IRBuilder, shape: Shape, x: Any, times: object = None, dim: int | None = None, **unused: object
) -> Operand:
    if not isinstance(times, int) or dim not in (-2, len(shape) - 2) or shape[-2] == build.tokens:
        raise UnsupportedOp("repeats something other than heads")
    return RepeatedHeads(shape, build.traced(x))


@rule("split", "split_with_sizes")
def split(
    build: IRBuilder, shapes: list[Shape], operand: Operand, sizes: object, dim: int = 0
) -> list[Operand]:
    bounds = pairwise(accumulate((shape[dim] for shape in shapes), initial=0))
    return [slice_(build, shape, operand, dim, *each) for shape, each in zip(shapes, bounds, strict=True)]


@rule("cat")
def cat(build: IRBuilder, shape: Shape, parts: Sequence[Any], dim: int = 0) -> Operand:
    parts = [part for part in parts if math.prod(part.shape)]
    if len(parts) == 1:
        return parts[0]
    return TracedTensor(build.emit("concat", *(build.rows(part, dim) for part in parts)), shape)


@rule("embedding")
def embedding(build: IRBuilder, shape: Shape, table: Operand, index: Operand, *unused: object) -> Operand:
    if not isinstance(index, TokenIds) and not build.is_positions(index):
        raise UnsupportedOp("looks rows up by something other than token ids or positions")
    by = "tokens" if isinstance(index, TokenIds) else "positions"
    return TracedTensor(build.emit("gather", build.traced(table).value, by=by), shape)


@rule("linear")
def linear(
    build: IRBuilder, shape: Shape, inputs: Operand, weights: Operand, bias: Operand | None = None
) -> Operand:
    rows = build.rows(inputs)
    if not isinstance(weights, Parameter) or len(rows.type.shape) != 1 or not rows.type.axis:
        raise UnsupportedOp("is not the product of each token's row with a matrix from the checkpoint")
    product = TracedTensor(build.emit("matmul", rows, build.weight(weights)), shape)
    return product if bias is None else build.add(product, bias)


@rule("mm", "bmm", "matmul")
def matmul(build: IRBuilder, shape: Shape, left: Any, right: Any) -> Operand:
    if left.shape[-1] == 1:
        return build.mul(left, right)
    if shape.count(build.tokens) > 1 or left.shape[-1] == build.tokens:
        raise UnsupportedOp(MIXES_TOKENS)
    flipped = transpose(build, right.shape[::-1], right) if isinstance(right, Parameter) else right
    return linear(build, shape, left, flipped)


@rule("addmm")
def addmm(build: IRBuilder, shape: Shape, bias: Operand, left: Operand, right: Operand) -> Operand:
    return build.add(matmul(build, shape, left, right), bias)


@rule("conv1d")
def conv1d(
    build: IRBuilder,
    shape: Shape,
    x: Any,
    weights: Any,
    bias: Operand | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Operand:
    channels, _, taps = weights.shape
    is_causal = (*stride, *padding, *dilation) == (1, taps - 1, 1)
    if not is_causal or x.shape != (1, groups, build.tokens) or channels != groups:
        raise UnsupportedOp(f"{MIXES_TOKENS} in a way other than a causal convolution of each channel")
    if not 2 <= taps <= MAX_TAPS:
        raise UnsupportedOp(f"has {taps} taps, not 2 to {MAX_TAPS}")
    inputs, weights = build.reshape(build.traced(x), (channels,)), build.traced(weights).value
    whole = TracedTensor(build.recurrent("convolve", inputs, weights), x.shape)
    if bias is not None:
        whole = build.add(whole, replace(build.traced(bias), shape=(channels, 1)))
    return PaddedConvolution(shape, whole)


def elementwise(kind: str, build: IRBuilder, shape: Shape, *operands: Operand, alpha: float = 1) -> Operand:
    if alpha != 1:
        operands = operands[0], build.mul(operands[1], alpha)
    return build.apply(kind, *operands)


for _kind in ("exp", "log", "rsqrt", "erf", "cos", "sin", "add", "sub", "mul", "div", "maximum", "minimum"):
    RULES[_kind] = partial(elementwise, _kind)
RULES["neg"] = lambda build, shape, x: build.mul(x, -1.0)
RULES["rsub"] = lambda build, shape, x, other: build.sub(other, x)
RULES["reciprocal"] = lambda build, shape, x: build.div(1.0, x)
RULES["sqrt"] = lambda build, shape, x: build.div(1.0, build.apply("rsqrt", x))
RULES["relu"] = lambda build, shape, x: build.apply("maximum", x, 0.0)
RULES["sigmoid"] = lambda build, shape, x: _logistic(build, 1.0, x)
RULES["silu"] = lambda build, shape, x: _logistic(build, x, x)
RULES["tanh"] = lambda build, shape, x: build.sub(_logistic(build, 2.0, x, 2.0), 1.0)


def _logistic(build: IRBuilder, top: Operand, x: Operand, slope: float = 1.0) -> Operand:
    return build.div(top, build.add(build.apply("exp", build.mul(x, -slope)), 1.0))


@rule("softplus")
def softplus(build: IRBuilder, shape: Shape, x: Operand, beta: float = 1, threshold: float = 20) -> Operand:
    """This form cannot overflow, and so needs no threshold."""
    x = build.mul(x, beta)
    small = build.apply("exp", build.apply("minimum", x, build.mul(x, -1.0)))
    whole = build.add(build.apply("maximum", x, 0.0), build.apply("log", build.add(small, 1.0)))
    return build.mul(whole, 1 / beta)


@rule("softmax", "_softmax")
def softmax(build: IRBuilder, shape: Shape, x: Operand, dim: int, dtype: object = None) -> Operand:
    shares = build.apply("exp", build.sub(x, build.reduce(x, dim, "max")))
    return build.div(shares, build.reduce(shares, dim))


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
    if not largest or len(scores.type.shape) != 1 or not scores.type.axis:
        raise UnsupportedOp("picks something other than the largest of each token's row")
    build.topk_indices.add(choices := build.emit("top", scores, count=k))
    return [TracedTensor(build.emit("take", scores, choices), shapes[0]), TracedTensor(choices, shapes[1])]


@rule("gather")
def gather(build: IRBuilder, shape: Shape, x: Operand, dim: int, index: Any, **unused: object) -> Operand:
    if not build.is_topk_indices(index) or len((row := build.rows(x, dim)).type.shape) != 1:
        raise UnsupportedOp("picks by something other than the results of topk")
    return TracedTensor(build.emit("take", row, index.value), shape)


@rule("index")
def index_list(build: IRBuilder, shape: Shape, table: Any, indices: Sequence[Any]) -> Operand:
    if len(indices) != 1 or len(table.shape) != 1:
        raise UnsupportedOp("picks from something other than a list")
    return gather(build, shape, table, 0, indices[0])


@rule("pow")
def pow_(build: IRBuilder, shape: Shape, base: Operand, exponent: Any) -> Operand:
    if not isinstance(exponent, int | float) or exponent not in (1, 2, 3, 4, -0.5):
        raise UnsupportedOp("has an exponent other than -0.5, 1, 2, 3 or 4")
    if exponent == -0.5:
        return build.apply("rsqrt", base)
    return reduce(build.mul, [base] * int(exponent))


@rule("clamp")
def clamp(
    build: IRBuilder, shape: Shape, x: Operand, min: Operand | None = None, max: Operand | None = None
) -> Operand:
    x = x if min is None else build.apply("maximum", x, min)
    return x if max is None else build.apply("minimum", x, max)


@rule("gelu")
def gelu(build: IRBuilder, shape: Shape, x: Operand, approximate: str = "none") -> Operand:
    if approximate == "tanh":
        inner = build.add(x, build.mul(pow_(build, shape, x, 3), 0.044715))
        return _logistic(build, x, inner, 2 * math.sqrt(2 / math.pi))
    share = build.add(build.apply("erf", build.mul(x, 0.5**0.5)), 1.0)
    return build.mul(build.mul(x, 0.5), share)


@rule("sum")
def sum_(
    build: IRBuilder, shape: Shape, x: Any, dim: Sequence[int] = (), *unused: object, dtype: object = None
) -> Operand:
    if len(dim) != 1:
        raise UnsupportedOp("reduces over several dimensions")
    return replace(build.reduce(x, dim[0]), shape=shape)


@rule("mean")
def mean(
    build: IRBuilder, shape: Shape, x: Any, dim: Sequence[int] = (), *unused: object, dtype: object = None
) -> Operand:
    return build.mul(sum_(build, shape, x, dim), 1 / x.shape[dim[0]])


@rule("rms_norm")
def rms_norm(
    build: IRBuilder,
    shape: Shape,
    x: Operand,
    over: Sequence[int],
    gain: Operand | None = None,
    eps: float | None = None,
) -> Operand:
    variance = mean(build, (*shape[:-1], 1), build.mul(x, x), range(-len(over), 0))
    normal = build.mul(x, build.apply("rsqrt", build.add(variance, 2**-23 if eps is None else eps)))
    return normal if gain is None else build.mul(normal, gain)


@rule("layer_norm")
def layer_norm(
    build: IRBuilder,
    shape: Shape,
    x: Operand,
    over: Sequence[int],
    gain: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    *unused: object,
) -> Operand:
    centred = build.sub(x, mean(build, (*shape[:-1], 1), x, range(-len(over), 0)))
    normal = rms_norm(build, shape, centred, over, gain, eps)
    return normal if bias is None else build.add(normal, bias)
