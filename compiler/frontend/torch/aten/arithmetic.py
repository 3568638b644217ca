"""Elementwise arithmetic, reductions and norms."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from infc.compiler.frontend.builder import IRBuilder, Operand, RuleTable, Shape, UnsupportedOp

RULES = RuleTable()
rule = RULES.register


def elementwise(kind: str, build: IRBuilder, shape: Shape, *operands: Operand, alpha: float = 1) -> Operand:
    if alpha != 1:
        operands = operands[0], build.mul(operands[1], alpha)
    return build.apply(kind, *operands)


for _kind in ("exp", "log", "rsqrt", "erf", "cos", "sin", "floor", "add", "sub", "mul", "maximum", "minimum"):
    RULES[_kind] = partial(elementwise, _kind)
RULES["neg"] = lambda build, shape, x: build.mul(x, -1.0)
RULES["rsub"] = lambda build, shape, x, other: build.sub(other, x)
RULES["reciprocal"] = lambda build, shape, x: build.div(1.0, x)
RULES["sqrt"] = lambda build, shape, x: build.div(1.0, build.apply("rsqrt", x))
RULES["relu"] = lambda build, shape, x: build.apply("maximum", x, 0.0)
RULES["abs"] = lambda build, shape, x: build.apply("maximum", x, build.mul(x, -1.0))
RULES["ceil"] = lambda build, shape, x: build.mul(build.apply("floor", build.mul(x, -1.0)), -1.0)
RULES["log1p"] = lambda build, shape, x: build.apply("log", build.add(x, 1.0))
RULES["expm1"] = lambda build, shape, x: build.sub(build.apply("exp", x), 1.0)
RULES["min"] = lambda build, shape, x, other: build.apply("minimum", x, _not_a_dimension(other))
RULES["clamp_min"], RULES["clamp_max"] = RULES["maximum"], RULES["minimum"]
RULES["sigmoid"] = lambda build, shape, x: _logistic(build, 1.0, x)
RULES["silu"] = lambda build, shape, x: _logistic(build, x, x)
RULES["tanh"] = lambda build, shape, x: build.sub(_logistic(build, 2.0, x, 2.0), 1.0)


def _not_a_dimension(other: Operand) -> Operand:
    if isinstance(other, int):
        raise UnsupportedOp("has no kernel")
    return other


@rule("trunc")
def trunc(build: IRBuilder, shape: Shape, x: Operand) -> Operand:
    return build.apply("where", x, build.apply("floor", x), RULES["ceil"](build, shape, x))


@rule("div")
def div(build: IRBuilder, shape: Shape, x: Operand, y: Operand, rounding_mode: str | None = None) -> Operand:
    quotient = build.div(x, y)
    if rounding_mode and not build.follows_positions(quotient):
        # Those are computed ahead of time. A card's division may fall just short of a whole number.
        raise UnsupportedOp("rounds a quotient of something other than positions")
    return RULES[rounding_mode](build, shape, quotient) if rounding_mode else quotient


RULES["floor_divide"] = partial(div, rounding_mode="floor")
RULES["remainder"] = lambda build, shape, x, y: build.sub(x, build.mul(div(build, shape, x, y, "floor"), y))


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


@rule("pow")
def pow_(build: IRBuilder, shape: Shape, base: Operand, exponent: Any) -> Operand:
    if not isinstance(exponent, int | float) or exponent not in (1, 2, 3, 4, 0.5, -0.5):
        raise UnsupportedOp("has an exponent other than -0.5, 0.5, 1, 2, 3 or 4")
    if abs(exponent) == 0.5:
        return RULES["rsqrt" if exponent < 0 else "sqrt"](build, shape, base)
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


@rule("var")
def variance(
    build: IRBuilder,
    shape: Shape,
    x: Any,
    dim: Any = (),
    unbiased: bool = True,
    *unused: object,
    **options: Any,
) -> Operand:
    if not isinstance(dim, list) or len(dim) != 1:
        raise UnsupportedOp("reduces over several dimensions")
    size, correction = x.shape[dim[0]], options.get("correction")
    centred = build.sub(x, build.mul(build.reduce(x, dim[0]), 1 / size))
    count = size - (unbiased if correction is None else correction)
    return build.mul(sum_(build, shape, build.mul(centred, centred), dim), 1 / count)


RULES["std"] = lambda build, shape, *given, **options: RULES["sqrt"](
    build, shape, variance(build, shape, *given, **options)
)


@rule("amax")
def amax(build: IRBuilder, shape: Shape, x: Any, dim: Sequence[int] = (), *unused: object) -> Operand:
    if len(dim) != 1:
        raise UnsupportedOp("reduces over several dimensions")
    return replace(build.reduce(x, dim[0], "max"), shape=shape)


@rule("linalg_vector_norm")
def vector_norm(
    build: IRBuilder,
    shape: Shape,
    x: Any,
    order: float = 2,
    dim: Any = None,
    *unused: object,
    dtype: object = None,
) -> Operand:
    if order != 2:
        raise UnsupportedOp("is not the Euclidean norm")
    return RULES["sqrt"](build, shape, sum_(build, shape, build.mul(x, x), dim or ()))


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
