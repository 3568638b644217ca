"""The ops that pool each block of tokens into one entry, and that attend to such entries."""

from dataclasses import replace

import numpy as np

from infc.artifact.step import Step
from infc.formats.kv_cache import PAGE_TOKENS
from infc.ir.graph import PAGED, SLOTS, TOKENS, Attributes, Op, Shape, Type
from infc.ir.ops.attention import READS_PAGES, SparseAttentionOp, contexts_of, page_layout
from infc.ir.ops.base import EvalContext, Trait, register, require
from infc.ir.ops.recurrent import RecurrentOp


@register("pool", Trait.MIXES_TOKENS, arity=[4])
@register("overlapped_pool", Trait.MIXES_TOKENS, arity=[4], title="pool")
class PoolOp(RecurrentOp):
    """Each channel's mean over the token's block so far, weighted by a softmax of gates plus a bias for each place.

    In `overlapped_pool`, the result is of the second half of the channels, and also takes in the first half of the
    block before. The state is each channel's mean, and the logarithm of its weights' sum.
    """

    def infer_shapes(self, values: Type, gates: Type, biases: Type) -> tuple[Shape, Shape]:
        halves = 1 if self.name == "pool" else 2
        require(values == gates == Type("f32", (values.size,), TOKENS), "each value has a gate")
        require(not biases.axis and biases.shape[1:] == values.shape, "each place of a block has its biases")
        require(values.size % halves == 0, "the channels have two halves")
        return (2, values.size), (values.size // halves,)

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        with_positions = replace(op, operands=(op.operands[0], *op.operands))
        return super().evaluate(with_positions, context, context.step.positions, *operands)

    def advance(self, state: np.ndarray, *operands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (position, values, gates, biases), (means, log_sums) = operands, state
        place, carried = position % len(biases), 0 if self.name == "pool" else len(values) // 2
        if place == 0:
            means, log_sums = np.zeros_like(means), np.full_like(log_sums, -np.inf)
            if position and carried:
                means[carried:], log_sums[carried:] = state[:, :carried]
        total = np.logaddexp(log_sums, gates := gates + biases[place])
        means = means + (values - means) * np.exp(gates - total)
        return np.stack([means, total]), means[carried:]


@register("pooled_attention", READS_PAGES, arity=[3, 4, 5], title="attention")
class PooledAttentionOp(SparseAttentionOp):
    """One softmax over each head's sink, a window of latents, and pooled entries. Each is both key and value.

    The operands are the queries, latents, sinks, any entries and any selection. A block's entry is that of its last
    token. A query sees those of all whole blocks, or of the ones that `select_tokens` chose.
    """

    def infer_type(self, attributes: Attributes, *operands: Type) -> Type:
        query, latents, sinks, *others = operands
        require(query.axis == TOKENS and len(query.shape) == 2, "queries have heads")
        require(
            latents.axis in (TOKENS, *PAGED) and latents.shape == (1, query.shape[1]), "latents have one head"
        )
        require(sinks == Type("f32", query.shape[:1]), "each head has a sink")
        require(min(attributes["window"], attributes["block"]) > 0, "there is a window and a block size")
        entries = replace(latents, axis=TOKENS if latents.axis == TOKENS else SLOTS)
        require(others[:1] in ([], [entries]), "entries are like latents, and no window frees them")
        for chosen in others[1:]:
            require(chosen == Type("f32", (chosen.size,), TOKENS), "a selection is a row of positions")
            require((chosen.size + 1) % attributes["block"] == 0, "it has room for a block's tail")
        return query

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        (queries, _, sinks), step, block = operands[:3], context.step, op["block"]
        (latents, *entries), outputs = contexts_of(op, step, operands), []
        ends = np.array([chunk.end for chunk in step.chunks])
        starts = np.repeat(np.cumsum(ends) - ends, np.diff(step.starts))
        counts = _entry_counts(op, step.positions)
        for row, (start, position, count) in enumerate(zip(starts, step.positions, counts, strict=True)):
            seen = [latents[start + max(0, position + 1 - op["window"]) : start + position + 1]]
            lasts = np.arange(1, count + 1) * block - 1
            if len(operands) > 4:
                lasts = operands[4][row, lasts].astype(int).clip(0, position)
            keys = np.concatenate(seen + [each[start + lasts] for each in entries])[:, 0]
            scores = np.column_stack([queries[row] @ keys.T * np.float32(op["scale"]), sinks])
            shares = np.exp(scores - scores.max(1, keepdims=True))
            outputs.append(shares[:, :-1] / shares.sum(1, keepdims=True) @ keys)
        return np.stack(outputs)

    def cost(self, op: Op, step: Step, rows: int) -> tuple[int, int]:
        pairs = int((np.minimum(step.positions + 1, op["window"]) + _entry_counts(op, step.positions)).sum())
        firsts, token_bytes = np.array([chunk.first_position for chunk in step.chunks]), 0
        earlier = int(
            (np.minimum(firsts, op["window"]) + firsts // op["block"] * (len(op.operands) > 3)).sum()
        )
        if (cache := op.operands[1].type).axis in PAGED:
            token_bytes = page_layout(cache).page_bytes // PAGE_TOKENS
        return min(earlier, pairs) * token_bytes, 2 * op.result.type.size * pairs

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        """The sinks are large enough to count beside hundreds of scores."""
        if index == 2:
            return generator.uniform(-2, 6, shape)
        return super().random_operand(op, index, shape, generator) if index == 4 else None


def _entry_counts(op: Op, positions: np.ndarray) -> np.ndarray:
    blocks = (positions + 1) // op["block"] * (len(op.operands) > 3)
    return np.minimum(blocks, op.operands[4].type.size // op["block"]) if len(op.operands) > 4 else blocks
