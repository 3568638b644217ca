"""The ops of drafters, which read a model's hidden states and may predict a block of tokens in one step."""

import numpy as np

from infc.artifact.step import SamplingMetadata, Step
from infc.ir.graph import SAMPLES, TOKENS, Attributes, Op, Shape, Type
from infc.ir.ops.base import EvalContext, OpDef, Trait, register, require
from infc.ir.ops.sampling import uniforms


@register("tap", Trait.ROW_WISE)
class TapOp(OpDef):
    """Its operand, marked as the input of the layer `layer`. It is gone before kernels are made."""

    def infer_type(self, attributes: Attributes, hidden: Type) -> Type:
        require(hidden.axis == TOKENS and attributes["layer"] >= 0, "a tap marks a layer's input")
        return hidden

    def evaluate(self, op: Op, context: EvalContext, hidden: np.ndarray) -> np.ndarray:
        return hidden


@register("shift", Trait.MIXES_TOKENS)
class ShiftOp(OpDef):
    """The row that lies `distance` before each token's in its chunk. Before the chunk there are zeros."""

    def infer_type(self, attributes: Attributes, rows: Type) -> Type:
        require(rows.axis == TOKENS and attributes["distance"] > 0, "shift reads earlier tokens")
        return rows

    def evaluate(self, op: Op, context: EvalContext, rows: np.ndarray) -> np.ndarray:
        starts, sources = context.step.starts, np.arange(len(rows)) - op["distance"]
        is_inside = sources >= np.repeat(starts[:-1], np.diff(starts))
        shifted = np.zeros_like(rows)
        shifted[is_inside] = rows[sources[is_inside]]
        return shifted


@register("top_tokens", title="candidates")
class TopTokensOp(OpDef):
    """The `count` tokens with the highest logits, the best first, and then the first token of the row's chunk."""

    def infer_type(self, attributes: Attributes, logits: Type) -> Type:
        require(logits.axis in (TOKENS, SAMPLES) and len(logits.shape) == 1, "top_tokens takes logits")
        require(0 < attributes["count"] <= logits.size, "it lists some of the tokens")
        return Type("i32", (attributes["count"] + 1,), logits.axis)

    def evaluate(self, op: Op, context: EvalContext, logits: np.ndarray) -> np.ndarray:
        step, best = context.step, np.argsort(-logits, kind="stable")[:, : op["count"]]
        firsts = step.tokens[step.starts[_owners(op, step)]]
        return np.column_stack([best, firsts]).astype(np.int32)


@register("choose_path", Trait.DECODES, arity=[5], title="selector")
class ChoosePathOp(OpDef):
    """Chooses one of the candidates of `top_tokens` for each of a chunk's rows in turn, as DFlash2's selector does.

    The last two operands hold each listed token's vector as a predecessor and as a successor. A candidate scores its
    logit, plus the sum of its vector times the row's gates times the vector of the token before. Before the first
    row comes the chunk's first token. Of a row's sampling it follows the temperature, the noise and the mask.
    """

    def infer_type(
        self, attributes: Attributes, logits: Type, listed: Type, gates: Type, *vectors: Type
    ) -> Type:
        axis = logits.axis
        require(axis in (TOKENS, SAMPLES) and logits == Type("f32", (logits.size,), axis), "it takes logits")
        require(listed == Type("i32", (listed.size,), axis) and listed.size > 1, "it takes a list of tokens")
        require(gates == Type("f32", (gates.size,), axis), "each row has its gates")
        require(
            set(vectors) == {Type("f32", (listed.size * gates.size,), axis)}, "each token has two vectors"
        )
        return Type("i32", (), axis)

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        (logits, listed, gates, *vectors), step = operands, context.step
        predecessors, successors = (each.reshape(*listed.shape, -1) for each in vectors)
        owners, chosen, place = _owners(op, step), np.empty(len(logits), np.int32), -1
        samplings = step.samplings if op.result.type.axis == SAMPLES else [SamplingMetadata()] * len(logits)
        for row, sampling in enumerate(samplings):
            is_first = row == 0 or owners[row] != owners[row - 1]
            before, tokens = predecessors[(row, -1) if is_first else (row - 1, place)], listed[row, :-1]
            scores = logits[row, tokens] + successors[row, :-1] @ (before * gates[row])
            if sampling.temperature:
                scores -= sampling.temperature * np.log(
                    -np.log(uniforms(sampling.key, tokens.max() + 1)[tokens])
                )
            if sampling.mask is not None:
                scores[sampling.mask[tokens // 32] >> tokens % 32 & 1 == 0] = -np.inf
            chosen[row] = tokens[place := int(scores.argmax())]
        return chosen

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        """Vectors of small integers give the same scores in any order of arithmetic."""
        if index == 1:
            return generator.integers(0, op.operands[0].type.size, shape)
        return generator.integers(-2, 3, shape) / 2 if index else None


def _owners(op: Op, step: Step) -> np.ndarray:
    """The chunk of each of an op's rows."""
    owners = np.repeat(np.arange(len(step.chunks)), np.diff(step.starts))
    return owners[step.sampled] if op.result.type.axis == SAMPLES else owners
