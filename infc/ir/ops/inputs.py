"""The ops with no operands: weights, caches, constants and the tokens' positions."""

import numpy as np

from infc.ir.graph import TOKENS, Attributes, Op, Type
from infc.ir.ops.base import EvalContext, OpDef, Tensor, Trait, register


@register("weight", Trait.DECLARATION, arity=[0])
class WeightOp(OpDef):
    def infer_type(self, attributes: Attributes) -> Type:
        return Type(attributes["dtype"], tuple(attributes["shape"]))

    def evaluate(self, op: Op, context: EvalContext) -> Tensor:
        assert context.read_weight
        return context.read_weight(op)


@register("cache", Trait.DECLARATION, arity=[0])
class CacheOp(OpDef):
    """Memory that lasts from step to step: a recurrent state, or pages that another op writes."""

    def infer_type(self, attributes: Attributes) -> Type:
        return Type(attributes["format"], tuple(attributes["shape"]), attributes["axis"])

    def evaluate(self, op: Op, context: EvalContext) -> np.ndarray:
        return context.cache(op)


@register("constant", Trait.ROW_WISE, arity=[0])
class ConstantOp(OpDef):
    def infer_type(self, attributes: Attributes) -> Type:
        return Type("f32", ())

    def evaluate(self, op: Op, context: EvalContext) -> np.float32:
        return np.float32(op["value"])


@register("positions", arity=[0])
class PositionsOp(OpDef):
    def infer_type(self, attributes: Attributes) -> Type:
        return Type("f32", (), TOKENS)

    def evaluate(self, op: Op, context: EvalContext) -> np.ndarray:
        return context.step.positions.astype(np.float32)
