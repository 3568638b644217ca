"""Arithmetic on each number alone. One call of `define_elementwise` is all that such an op needs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from infc.ir.graph import Attributes, Op, Type
from infc.ir.ops.base import EvalContext, OpDef, Trait, register, require


@dataclass(frozen=True, kw_only=True)
class ElementwiseOp(OpDef):
    reference: Callable[..., np.ndarray]
    code: Mapping[str, str]

    def infer_type(self, attributes: Attributes, *operands: Type) -> Type:
        return reduce(_broadcast, operands)

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        # A per-token scalar has to line up with the leading axis, not the last one.
        column = (-1,) + (1,) * len(op.result.type.shape)
        aligned = (
            data.reshape(column) if value.type.axis and not value.type.shape else data
            for value, data in zip(op.operands, operands, strict=True)
        )
        return self.reference(*aligned).astype(np.float32, copy=False)


def _broadcast(left: Type, right: Type) -> Type:
    """Operands have one rank or none, and an axis of length 1 stretches."""
    require(not (left.axis and right.axis) or left.axis == right.axis, "the leading axes differ")
    require(not (left.shape and right.shape) or len(left.shape) == len(right.shape), "the ranks differ")
    require(all(a == b or 1 in (a, b) for a, b in zip(left.shape, right.shape, strict=False)), "shapes clash")
    return Type("f32", np.broadcast_shapes(left.shape, right.shape), left.axis or right.axis)


def define_elementwise(name: str, arity: int, reference: Callable[..., np.ndarray], **code: str) -> None:
    """Define an op by a NumPy function, and an expression in each back end's language with `{}` for each operand."""
    traits = Trait.ROW_WISE | Trait.ELEMENTWISE
    register(name, traits, arity=[arity], reference=reference, code=code)(ElementwiseOp)


define_elementwise("exp", 1, np.exp, c="exponential({})", triton="tl.exp({})")
define_elementwise("log", 1, np.log, c="logf({})", triton="tl.log({})")
define_elementwise("rsqrt", 1, lambda x: 1 / np.sqrt(x), c="1.0f / sqrtf({})", triton="tl.rsqrt({})")
define_elementwise("erf", 1, np.vectorize(math.erf, otypes=[np.float32]), c="erff({})", triton="tl.erf({})")
define_elementwise("cos", 1, np.cos, c="cosf({})", triton="tl.cos({})")
define_elementwise("sin", 1, np.sin, c="sinf({})", triton="tl.sin({})")
define_elementwise("add", 2, np.add, c="{} + {}", triton="{} + {}")
define_elementwise("sub", 2, np.subtract, c="{} - {}", triton="{} - {}")
define_elementwise("mul", 2, np.multiply, c="{} * {}", triton="{} * {}")
define_elementwise("div", 2, np.divide, c="{} / {}", triton="{} / {}")
define_elementwise("maximum", 2, np.maximum, c="larger({}, {})", triton="tl.maximum({}, {})")
define_elementwise("minimum", 2, np.minimum, c="smaller({}, {})", triton="tl.minimum({}, {})")
define_elementwise("floor", 1, np.floor, c="floorf({})", triton="tl.floor({})")
# A comparison gives 1 or 0, and a condition holds if it is positive.
define_elementwise("less", 2, np.less, c="{} < {}", triton="tl.where({} < {}, 1.0, 0.0)")
define_elementwise("less_equal", 2, np.less_equal, c="{} <= {}", triton="tl.where({} <= {}, 1.0, 0.0)")
define_elementwise("equal", 2, np.equal, c="{} == {}", triton="tl.where({} == {}, 1.0, 0.0)")


def _where(condition: np.ndarray, chosen: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.where(condition > 0, chosen, other)


define_elementwise("where", 3, _where, c="{} > 0 ? {} : {}", triton="tl.where({} > 0, {}, {})")
