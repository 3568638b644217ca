"""Causal attention, and the ops that write and read paged caches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from infc.artifact.step import Chunk, Step
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS, PageLayout
from infc.ir.graph import (
    CONTEXT,
    PAGED,
    SAMPLES,
    SLOTS,
    TOKENS,
    WINDOW,
    Attributes,
    IRError,
    Op,
    Shape,
    Type,
)
from infc.ir.ops.base import OPS, EvalContext, OpDef, Trait, register, require

READS_PAGES = Trait.MIXES_TOKENS | Trait.DOT | Trait.DECODES


def page_layout(cache: Type, transposed: bool = False) -> PageLayout:
    return PageLayout(CACHE_FORMATS[cache.dtype], cache.shape[0], cache.shape[1], transposed)


def cached_slots(chunk: Chunk, cache: Type) -> np.ndarray:
    """The slots of the latest positions that a cache holds for a chunk: all, but for those that a window has left."""
    in_window = cache.axis == WINDOW
    return chunk.slots(chunk.window[0] * PAGE_TOKENS if in_window and chunk.window else 0, in_window)


def attention_in(kernel: Op) -> Op | None:
    """A kernel's attention, which may be all of it or the end of its body."""
    last = (kernel, *kernel.body)[-1]
    kinds = "paged_attention", "latent_attention", "sparse_attention", "pooled_attention"
    return last if last.kind in kinds else None


def cached_operands(op: Op) -> dict[int, str]:
    """Which operands of an op come from earlier tokens too, with the role of each one's cache.

    A device may keep "keys" transposed. What is read as values too, or a token at a time, has the role "values".
    """
    if op.kind == "select_tokens":
        return {1: "index"}
    keys = "values" if "block" in op.attributes else "keys"
    if op.kind in ("latent_attention", "pooled_attention"):
        return {3: keys, 1: "values"} if len(op.operands) > 3 else {1: "values"}
    return {1: keys, 2: "values"} if isinstance(OPS[op.kind], AttentionOp) else {}


def selected_counts(positions: np.ndarray, block: int, width: int) -> np.ndarray:
    """How many places of a selection of this width are used: whole blocks, and the tokens after the last of them."""
    return np.minimum((positions + 1) // block, width // block) * block + (positions + 1) % block


def first_visible(attention: Op, positions: np.ndarray) -> np.ndarray:
    """The oldest position that a query at each of these sees."""
    if not (window := attention["window"]):
        return np.zeros_like(positions)
    is_chunked = attention.attributes.get("chunked")
    return positions // window * window if is_chunked else np.maximum(positions + 1 - window, 0)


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
@register("paged_attention", READS_PAGES, arity=[3, 4], title="attention")
class AttentionOp(OpDef):
    """Causal attention over the step's own keys, as models trace to it, over `kv_gather`'s, or over a cache's pages.

    A query sees the last `window` positions, or if it is `chunked`, those of its own run of that many. A `cap` bounds
    the scores softly. A fourth operand gives each head a sink, which is a score with no value. With `skips_first`,
    position 0 is seen only by itself. If it is `bidirectional`, a query also sees the later tokens of its chunk.
    """

    def infer_type(self, attributes: Attributes, query: Type, keys: Type, values: Type, *sinks: Type) -> Type:
        axes = {"attention": (TOKENS,), "attend": (CONTEXT,), "paged_attention": PAGED}[self.name]
        require(query.axis == TOKENS and keys.axis == values.axis in axes, f"keys go by {axes[0]}")
        require(sinks in ((), (Type("f32", (query.size // keys.shape[-1],)),)), "each head may have a sink")
        require(len(keys.shape) == 2 and keys.shape == values.shape, "keys and values are alike")
        require(query.size % keys.size == 0, "each key head serves a whole group of queries")
        return replace(query, shape=(query.size // keys.shape[1], keys.shape[1]))

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        keys, values = contexts_of(op, context.step, operands)
        return _attend(op, context.step, operands[0], keys, values, operands[3:])

    def cost(self, op: Op, step: Step, rows: int) -> tuple[int, int]:
        read, pairs = _reads(op, step)
        return read, 2 * op.result.type.size * pairs


@register("sparse_attention", READS_PAGES, arity=[4], title="attention")
class SparseAttentionOp(AttentionOp):
    """Attention to the positions that `select_tokens` gave as its last operand, in blocks of `block`.

    It reads the step's own keys, or a cache's. A position past the token's own counts as that one.
    """

    def infer_type(
        self, attributes: Attributes, query: Type, keys: Type, values: Type, *chosen: Type
    ) -> Type:
        _require_selection(attributes, chosen)
        return OPS["attention" if keys.axis == TOKENS else "paged_attention"].infer_type(
            {}, query, keys, values
        )

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        keys, values = contexts_of(op, context.step, operands)
        return _attend_selected(op, context.step, operands[0], keys, values, operands[-1])

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        """Early positions are likelier, so that short sequences see several."""
        is_selection = "block" in op.attributes and index == len(op.operands) - 1
        return np.floor(600 ** generator.random(shape)) - 1 if is_selection else None


@register("latent_attention", READS_PAGES, arity=[3, 4, 5], title="attention")
class LatentAttentionOp(SparseAttentionOp):
    """Attention in which all heads share one latent, as both key and value. It reads the step's own, or a cache's.

    The other two operands are further queries and one further key, whose products add to the scores. They carry the
    rotary embedding. With a `block`, it is sparse and has a selection too, and may lack those two.
    """

    def infer_type(self, attributes: Attributes, *operands: Type) -> Type:
        if len(operands) == 3:
            require(operands[0].shape[1:] == (operands[1].size,), "all heads share the latent")
            return super().infer_type(attributes, operands[0], operands[1], *operands[1:])
        query, latent, extra, key, *chosen = operands
        _require_selection(attributes, chosen)
        require(query.axis == extra.axis == TOKENS, "queries go by tokens")
        require(latent.axis == key.axis in (TOKENS, *PAGED), "keys go by tokens or by slots")
        require(len(query.shape) == len(extra.shape) == 2, "queries have heads")
        require(query.shape[0] == extra.shape[0], "each head has both queries")
        require((latent.shape, key.shape) == ((1, query.shape[1]), (1, extra.shape[1])), "keys have one head")
        return query

    def evaluate(self, op: Op, context: EvalContext, *operands: np.ndarray) -> np.ndarray:
        latents, *extra = contexts_of(op, context.step, operands)
        query = np.concatenate(operands[:3:2], -1) if extra else operands[0]
        keys = np.concatenate([latents, *extra], -1)
        if "block" in op.attributes:
            return _attend_selected(op, context.step, query, keys, latents, operands[-1])
        return _attend(op, context.step, query, keys, latents, [])

    def cost(self, op: Op, step: Step, rows: int) -> tuple[int, int]:
        read, pairs = _reads(op, step)
        extra = op.operands[2].type.size if len(op.operands) > 3 else 0
        return read, (2 * op.result.type.size + extra) * pairs


# Row-wise ops and stores, and then a `paged_attention` that gives the last result.
register("rows_attention", Trait.GROUP, title="attention")(OpDef)


def contexts_of(op: Op, step: Step, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """An op's cached operands, with each chunk's whole context in turn."""
    places, type = sorted(cached_operands(op)), op.operands[1].type
    if type.axis in PAGED:
        return [_gather_contexts(step, operands[index], op.operands[index].type) for index in places]
    if type.axis == TOKENS and any(chunk.first_position for chunk in step.chunks):
        raise IRError("attention without a cache needs whole sequences")
    return [operands[index] for index in places]


def _attend(
    op: Op, step: Step, query: np.ndarray, keys: np.ndarray, values: np.ndarray, sinks: Sequence[np.ndarray]
) -> np.ndarray:
    heads, outputs, start = keys.shape[1], [], 0
    for chunk, rows in zip(step.chunks, np.split(query, step.starts[1:-1]), strict=True):
        own, start = slice(start, start + chunk.end), start + chunk.end
        grouped = rows.reshape(len(rows), heads, -1, keys.shape[2]).transpose(1, 2, 0, 3)
        scores = grouped @ keys[own].transpose(1, 2, 0)[:, None] * np.float32(op["scale"])
        if cap := op.attributes.get("cap"):
            scores = np.float32(cap) * np.tanh(scores / np.float32(cap))
        positions, every = np.arange(chunk.first_position, chunk.end)[:, None], np.arange(chunk.end)
        last = chunk.end if op.attributes.get("bidirectional") else positions
        scores[..., (every > last) | (every < first_visible(op, positions))] = -np.inf
        if op.attributes.get("skips_first"):
            scores[..., positions[:, 0] > 0, 0] = -np.inf
        top = scores.max(-1, keepdims=True)
        shares = np.exp(scores - top)
        sunk = sum(np.exp(sink.reshape(heads, -1, 1, 1) - top) for sink in sinks)
        mixed = shares / (shares.sum(-1, keepdims=True) + sunk) @ values[own].swapaxes(0, 1)[:, None]
        outputs.append(mixed.transpose(2, 0, 1, 3).reshape(len(rows), -1, values.shape[2]))
    return np.concatenate(outputs)


def _require_selection(attributes: Attributes, chosen: Sequence[Type]) -> None:
    require(len(chosen) == ("block" in attributes), "a sparse attention has a block size and a selection")
    for type in chosen:
        require(type == Type("f32", (type.size,), TOKENS), "a selection is a row of positions")
        require(
            attributes["block"] > 0 == (type.size + 1) % attributes["block"], "it has room for a block's tail"
        )


def _attend_selected(
    op: Op, step: Step, query: np.ndarray, keys: np.ndarray, values: np.ndarray, chosen: np.ndarray
) -> np.ndarray:
    ends = np.array([chunk.end for chunk in step.chunks])
    starts, outputs = np.repeat(np.cumsum(ends) - ends, np.diff(step.starts)), []
    counts = selected_counts(step.positions, op["block"], chosen.shape[1])
    for own, row, count, start, position in zip(query, chosen, counts, starts, step.positions, strict=True):
        places = start + row[:count].astype(int).clip(0, position)
        grouped = own.reshape(keys.shape[1], -1, keys.shape[2])
        scores = grouped @ keys[places].transpose(1, 2, 0) * np.float32(op["scale"])
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        outputs.append(shares / shares.sum(-1, keepdims=True) @ values[places].swapaxes(0, 1))
    return np.stack(outputs).reshape(len(query), -1, values.shape[2])


def _reads(op: Op, step: Step) -> tuple[int, int]:
    """The bytes of earlier tokens' pages that an attention reads, and its pairs of a token and a visible position."""
    firsts = np.array([chunk.first_position for chunk in step.chunks])
    earlier = int((firsts - first_visible(op, firsts)).sum())
    page_bytes = sum(page_layout(cache.type).page_bytes for cache in op.operands if cache.type.axis in PAGED)
    pairs = int((step.positions + 1 - first_visible(op, step.positions)).sum())
    if block := op.attributes.get("block"):
        pairs = int(selected_counts(step.positions, block, op.operands[-1].type.size).sum())
        earlier = min(earlier, pairs)
    return earlier * page_bytes // PAGE_TOKENS, pairs


def _gather_contexts(step: Step, cache: np.ndarray, type: Type) -> np.ndarray:
    parts = []
    for chunk in step.chunks:
        held = cache[cached_slots(chunk, type)]
        parts += [np.zeros((chunk.end - len(held), *type.shape), np.float32), held]
    return np.concatenate(parts)
