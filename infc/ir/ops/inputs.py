"""The ops with no operands: weights, caches, constants and the tokens' positions."""

import numpy as np

from infc.artifact.schema.caches import CacheSpec
from infc.ir.graph import STATES, TOKENS, Attributes, Op, Type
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

    def cache_spec(self, op: Op) -> CacheSpec:
        return cache_spec_of(op.result.type, op.attributes.get("window", 0))


def cache_spec_of(type: Type, window: int) -> CacheSpec:
    """A cache keeps one state for each sequence, the latest `window` tokens, or else every token."""
    return CacheSpec(
        kind="state" if type.axis == STATES else "window" if window else "pages",
        format=type.dtype,
        heads=type.shape[0],
        width=type.size // type.shape[0],
        window=window,
    )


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
