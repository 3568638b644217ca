"""The op with which sparse attention's indexer chooses the tokens to attend to."""

import numpy as np

from infc.artifact.step import Step
from infc.ir.graph import SLOTS, TOKENS, Attributes, Op, Shape, Type
from infc.ir.ops.attention import contexts_of
from infc.ir.ops.base import EvalContext, OpDef, Trait, register, require


@register("select_tokens", Trait.MIXES_TOKENS | Trait.DECODES, arity=[2, 3], title="indexer")
class SelectTokensOp(OpDef):
    """The positions of a token's best `count` blocks in their order, then those after its last whole block, then zeros.

    A block's key is that of its last token. Its score is the sum over heads of relu(query · key), times each head's
    weight if there is a third operand. Of equal scores the earlier block wins.
    """

    def infer_type(self, attributes: Attributes, queries: Type, keys: Type, *weights: Type) -> Type:
        (heads, width), block = queries.shape, attributes["block"]
        require(
            queries.axis == TOKENS and min(block, attributes["count"]) > 0, "each token chooses some blocks"
        )
        require(
            keys in (Type("f32", (1, width), TOKENS), Type("f16", (1, width), SLOTS)),
            "there is one key in f16",
        )
        require(weights in ((), (Type("f32", (heads,), TOKENS),)), "each head may have a weight")
        return Type("f32", ((attributes["count"] + 1) * block - 1,), TOKENS)

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        (queries, _, *weights), step, block = operands, context.step, op["block"]
        [keys], result = (
            contexts_of(op, step, operands),
            np.zeros((len(queries), op.result.type.size), np.float32),
        )
        rows, start = iter(range(len(queries))), 0
        for chunk in step.chunks:
            for end, row in zip(range(chunk.first_position + 1, chunk.end + 1), rows, strict=False):
                products = np.maximum(keys[start : start + end][block - 1 :: block, 0] @ queries[row].T, 0)
                scores = products @ weights[0][row] if weights else products.sum(1)
                best = np.sort(np.argsort(-scores, kind="stable")[: op["count"]])
                chosen = [*(best[:, None] * block + np.arange(block)).ravel(), *range(end - end % block, end)]
                result[row, : len(chosen)] = chosen
            start += chunk.end
        return result

    def cost(self, op: Op, step: Step, rows: int) -> tuple[int, int]:
        queries, block = op.operands[0].type, op["block"]
        earlier = sum(chunk.first_position // block for chunk in step.chunks)
        return 2 * queries.shape[1] * earlier, queries.size * int(((step.positions + 1) // block).sum())

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        """Small integers give the same scores in any order of arithmetic, so no rounding decides a choice."""
        return generator.integers(-2, 3, shape)
