"""The ops with no operands: weights, caches, constants and the tokens' positions."""

import numpy as np

from infc.ir.graph import TOKENS, Attributes, Op, Type
from infc.ir.ops.base import EvalContext, OpDef, Tensor, Trait, register


@register("weight")
class WeightOp(OpDef):
    traits, arity = Trait.DECLARATION, (0,)

    def infer_type(self, attributes: Attributes) -> Type:
        return Type(attributes["dtype"], tuple(attributes["shape"]))

    def evaluate(self, op: Op, context: EvalContext) -> Tensor:
        assert context.read_weight
        return context.read_weight(op)


@register("cache")
class CacheOp(OpDef):
    """Memory that lasts from step to step: a recurrent state, or pages that another op writes."""

    traits, arity = Trait.DECLARATION, (0,)

    def infer_type(self, attributes: Attributes) -> Type:
        return Type(attributes["format"], tuple(attributes["shape"]), attributes["axis"])

    def evaluate(self, op: Op, context: EvalContext) -> np.ndarray:
        return context.cache(op)


@register("constant")
class ConstantOp(OpDef):
    traits, arity = Trait.ROW_WISE, (0,)

    def infer_type(self, attributes: Attributes) -> Type:
        return Type("f32", ())

    def evaluate(self, op: Op, context: EvalContext) -> np.float32:
        return np.float32(op["value"])


@register("positions")
class PositionsOp(OpDef):
    arity = (0,)

    def infer_type(self, attributes: Attributes) -> Type:
        return Type("f32", (), TOKENS)

    def evaluate(self, op: Op, context: EvalContext) -> np.ndarray:
        return context.step.positions.astype(np.float32)
