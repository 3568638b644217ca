"""Causal attention, and the ops that write and read paged caches."""

from dataclasses import replace

import numpy as np

from infc.artifact.step import Chunk, Step
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS, PageLayout
from infc.ir.graph import CONTEXT, PAGED, SAMPLES, SLOTS, TOKENS, WINDOW, Attributes, IRError, Op, Type
from infc.ir.ops.base import EvalContext, OpDef, Trait, register, require


def page_layout(cache: Type, transposed: bool = False) -> PageLayout:
    return PageLayout(CACHE_FORMATS[cache.dtype], cache.shape[0], cache.shape[1], transposed)


def cached_slots(chunk: Chunk, cache: Type) -> np.ndarray:
    """The slots of the latest positions that a cache holds for a chunk: all, but for those that a window has left."""
    in_window = cache.axis == WINDOW
    return chunk.slots(chunk.window[0] * PAGE_TOKENS if in_window and chunk.window else 0, in_window)


def attention_in(kernel: Op) -> Op | None:
    """A kernel's attention, which may be all of it or the end of its body."""
    last = (kernel, *kernel.body)[-1]
    return last if last.kind == "paged_attention" else None


@register("kv_write", Trait.STORE)
class KVWriteOp(OpDef):
    """Writes the step's keys or values to their slots. Its result is the whole cache."""

    def infer_type(self, attributes: Attributes, heads: Type) -> Type:
        require(heads.axis in (TOKENS, SAMPLES) and len(heads.shape) == 2, "a cache holds heads")
        return Type(attributes["format"], heads.shape, WINDOW if attributes.get("window") else SLOTS)

    def evaluate(self, op: Op, context: EvalContext, heads: np.ndarray) -> np.ndarray:
        cache, slots = context.cache(op), context.step.slots(op.result.type.axis == WINDOW)
        slots = slots[context.step.sampled] if op.operands[0].type.axis == SAMPLES else slots
        cache[slots] = CACHE_FORMATS[op["format"]].rounded(heads)
        return cache


@register("kv_gather", Trait.DECODES)
class KVGatherOp(OpDef):
    """Each chunk's whole context in turn. What a window has left behind reads as zeros."""

    def infer_type(self, attributes: Attributes, cache: Type) -> Type:
        require(cache.axis in PAGED, "kv_gather reads a cache")
        return replace(cache, axis=CONTEXT)

    def evaluate(self, op: Op, context: EvalContext, cache: np.ndarray) -> np.ndarray:
        return _gather_contexts(context.step, cache, op.operands[0].type)


@register("recall", Trait.MIXES_TOKENS | Trait.DECODES)
class RecallOp(OpDef):
    """Reads what was written for the position before each token's. Before the first there are zeros."""

    def infer_type(self, attributes: Attributes, cache: Type) -> Type:
        require(cache.axis == SLOTS and cache.dtype == "f16" and cache.shape[0] == 1, "recall reads f16 rows")
        return Type("f32", cache.shape[1:], TOKENS)

    def evaluate(self, op: Op, context: EvalContext, cache: np.ndarray) -> np.ndarray:
        parts = []
        for chunk in context.step.chunks:
            parts += [np.zeros_like(cache[:1])] * (chunk.first_position == 0)
            parts.append(cache[chunk.slots(max(0, chunk.first_position - 1))[:-1]])
        return np.concatenate(parts)[:, 0]


@register("attention", Trait.MIXES_TOKENS, arity=[3, 4])
@register("attend", Trait.MIXES_TOKENS, arity=[3, 4])
@register("paged_attention", Trait.MIXES_TOKENS | Trait.DOT | Trait.DECODES, arity=[3, 4], title="attention")
class AttentionOp(OpDef):
    """Causal attention over the step's own keys, as models trace to it, over `kv_gather`'s, or over a cache's pages.

    A `cap` bounds the scores softly. A fourth operand gives each head a sink, which is a score with no value. With
    `skips_first`, position 0 is seen only by itself.
    """

    def infer_type(self, attributes: Attributes, query: Type, keys: Type, values: Type, *sinks: Type) -> Type:
        axes = {"attention": (TOKENS,), "attend": (CONTEXT,), "paged_attention": PAGED}[self.name]
        require(query.axis == TOKENS and keys.axis == values.axis in axes, f"keys go by {axes[0]}")
        require(sinks in ((), (Type("f32", (query.size // keys.shape[-1],)),)), "each head may have a sink")
        require(len(keys.shape) == 2 and keys.shape == values.shape, "keys and values are alike")
        require(query.size % keys.size == 0, "each key head serves a whole group of queries")
        return replace(query, shape=(query.size // keys.shape[1], keys.shape[1]))

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        (query, keys, values, *sinks), step, cache = operands, context.step, op.operands[1].type
        if cache.axis in PAGED:
            keys, values = _gather_contexts(step, keys, cache), _gather_contexts(step, values, cache)
        elif cache.axis == TOKENS and any(chunk.first_position for chunk in step.chunks):
            raise IRError("attention without a cache needs whole sequences")
        heads, width = cache.shape
        outputs, start = [], 0
        for chunk, rows in zip(step.chunks, np.split(query, step.starts[1:-1]), strict=True):
            own, start = slice(start, start + chunk.end), start + chunk.end
            grouped = rows.reshape(len(rows), heads, -1, width).transpose(1, 2, 0, 3)
            scores = grouped @ keys[own].transpose(1, 2, 0)[:, None] * np.float32(op["scale"])
            if cap := op.attributes.get("cap"):
                scores = np.float32(cap) * np.tanh(scores / np.float32(cap))
            distance = np.arange(chunk.first_position, chunk.end)[:, None] - np.arange(chunk.end)
            scores[..., (distance < 0) | (distance >= (op["window"] or chunk.end))] = -np.inf
            if op.attributes.get("skips_first"):
                scores[..., distance[:, 0] > 0, 0] = -np.inf
            top = scores.max(-1, keepdims=True)
            shares = np.exp(scores - top)
            sunk = sum(np.exp(sink.reshape(heads, -1, 1, 1) - top) for sink in sinks)
            mixed = shares / (shares.sum(-1, keepdims=True) + sunk) @ values[own].swapaxes(0, 1)[:, None]
            outputs.append(mixed.transpose(2, 0, 1, 3).reshape(len(rows), -1, width))
        return np.concatenate(outputs)

    def cost(self, op: Op, step: Step, rows: int) -> tuple[int, int]:
        window = op["window"] or max(chunk.end for chunk in step.chunks)
        earlier = sum(min(chunk.first_position, window - 1) for chunk in step.chunks)
        page_bytes = sum(page_layout(cache.type).page_bytes for cache in op.operands[1:3])
        pairs = int(np.minimum(step.positions + 1, window).sum())
        return earlier * page_bytes // PAGE_TOKENS, 2 * op.result.type.size * pairs


# Row-wise ops and stores, and then a `paged_attention` that gives the last result.
register("rows_attention", Trait.GROUP, title="attention")(OpDef)


def _gather_contexts(step: Step, cache: np.ndarray, type: Type) -> np.ndarray:
    parts = []
    for chunk in step.chunks:
        held = cache[cached_slots(chunk, type)]
        parts += [np.zeros((chunk.end - len(held), *type.shape), np.float32), held]
    return np.concatenate(parts)
