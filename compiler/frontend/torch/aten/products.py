"""Products with the checkpoint's matrices, small products within a token's row, and convolutions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from infc.compiler.frontend.builder import (
    MIXES_TOKENS,
    IRBuilder,
    Operand,
    Parameter,
    RuleTable,
    Shape,
    TracedTensor,
    UnsupportedOp,
)
from infc.compiler.frontend.torch.aten.views import PaddedConvolution, transpose, view

MAX_TAPS, _MAX_REACH = 8, 16
_MAX_MIXED = 8
"""The most streams that a product of two activations may add up."""
RULES = RuleTable()
rule = RULES.register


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
    if isinstance(right, Parameter):
        return linear(build, shape, left, transpose(build, right.shape[::-1], right))
    if left.shape[-1] > _MAX_MIXED or min(len(left.shape), len(right.shape)) < 2:
        return linear(build, shape, left, right)
    columns = view(build, (*right.shape[:-2], 1, *right.shape[-2:]), right)
    return view(build, shape, build.reduce(build.mul(view(build, (*left.shape, 1), left), columns), -2))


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
    reach = (taps - 1) * dilation[0]
    is_causal = (*stride, *padding) == (1, reach)
    if not is_causal or x.shape != (1, groups, build.tokens) or channels != groups:
        raise UnsupportedOp(f"{MIXES_TOKENS} in a way other than a causal convolution of each channel")
    if not 2 <= taps <= MAX_TAPS or reach > _MAX_REACH:
        raise UnsupportedOp(
            f"has {taps} taps over {reach} earlier tokens, not 2 to {MAX_TAPS} over up to {_MAX_REACH}"
        )
    settings = {"dilation": dilation[0]} if dilation[0] > 1 else {}
    inputs, weights = build.reshape(build.traced(x), (channels,)), build.traced(weights).value
    whole: Operand = TracedTensor(build.recurrent("convolve", inputs, weights, **settings), x.shape)
    if bias is not None:
        whole = build.add(whole, replace(build.traced(bias), shape=(channels, 1)))
    return PaddedConvolution(shape, whole)
