"""Builds the IR of causal attention. Keys and values that one matrix makes of a latent become latent attention."""

from dataclasses import dataclass
from typing import Any

from infc.compiler.frontend.builder import (
    HeadStack,
    IRBuilder,
    Operand,
    PartialValue,
    TracedTensor,
    UnsupportedOp,
)
from infc.formats.weights import ROW_MULTIPLE, round_up
from infc.ir.graph import Op, Value

_MAX_WIDTH = 512


@dataclass(frozen=True)
class Selection:
    """The positions that an indexer chose for each token, in blocks of some size."""

    positions: Value
    block: int


@dataclass(frozen=True)
class VisibleEntries:
    """The pooled entries that each token sees: those of all whole blocks, or of the blocks at some positions."""

    block: int
    positions: Value | None = None


@dataclass(frozen=True)
class KeysWithEntries(PartialValue):
    """The tokens' own keys, followed by pooled entries."""

    keys: Value
    entries: Value
    problem = "computes with keys that pooled entries have joined"


@dataclass(frozen=True)
class CausalMask(PartialValue):
    """The mask that transformers gives a layer. A window of 0 means no limit."""

    window: int
    chunked: bool = False
    """Whether windows start at multiples of their length, in place of sliding."""
    selection: Selection | None = None
    entries: VisibleEntries | None = None
    problem = "computes with the attention mask"


def emit_attention(
    build: IRBuilder,
    query: Any,
    key: Any,
    value: Any,
    mask: CausalMask,
    scale: float,
    sinks: Operand | None = None,
    **settings: object,
) -> TracedTensor:
    """It takes [1, heads, tokens, width], and returns [1, tokens, heads, width]."""
    is_own_value = key is value and key.shape[1] == 1 and sinks is not None and mask.window
    if mask.entries or isinstance(key, KeysWithEntries) or (is_own_value and not (mask.chunked or settings)):
        if key is not value or sinks is None or settings:
            raise UnsupportedOp("has pooled entries, but no sinks, values of its own, or a soft cap")
        return _pooled_attention(build, query, key, mask, float(scale), sinks)
    (_, heads, tokens, width), value_width = query.shape, value.shape[-1]
    queries, keys, values = (
        build.reshape(build.traced(each), each.shape[1::2]) for each in (query, key, value)
    )
    settings = (
        {"scale": float(scale), "window": mask.window}
        | ({"chunked": True} if mask.chunked else {})
        | settings
    )
    shape, selected = (1, tokens, heads, value_width), [mask.selection.positions] if mask.selection else []
    if mask.selection and "skips_first" in settings:
        # A draft has no state in which to pool an indexer's keys, so it sees every token.
        selected = []
    elif mask.selection:
        if sinks is not None or settings.keys() - {"scale", "window"}:
            raise UnsupportedOp("is sparse, and has sinks or a soft cap")
        settings["block"] = mask.selection.block
    if sinks is None and (latent := _find_latent(build, keys, values, is_sparse=bool(mask.selection))):
        return TracedTensor(_absorbed(build, queries, latent, selected, settings), shape)
    if width % 8 or not value_width <= width <= _MAX_WIDTH:
        raise UnsupportedOp(
            f"needs keys whose width is a multiple of 8 up to {_MAX_WIDTH}, and values no wider"
        )
    if value_width < width:
        padding = build.filled((values.type.shape[0], width - value_width), 0)
        values = build.emit("concat", values, build.reshape(build.traced(padding), padding.shape))
    extras = [] if sinks is None else [build.reshape(build.traced(sinks), (heads,))]
    kind = "sparse_attention" if selected else "attention"
    mixed = build.emit(kind, queries, keys, values, *extras, *selected, **settings)
    if value_width < width:
        mixed = build.emit("slice", mixed, axis=1, start=0, stop=value_width)
    return TracedTensor(mixed, shape)


def _pooled_attention(
    build: IRBuilder, query: Any, key: Any, mask: CausalMask, scale: float, sinks: Operand
) -> TracedTensor:
    """Attention to a window of latents that are both keys and values, and to any pooled entries."""
    (_, heads, tokens, width), visible = query.shape, mask.entries
    if not mask.window or mask.chunked or mask.selection or isinstance(key, KeysWithEntries) != bool(visible):
        raise UnsupportedOp("has pooled entries, but no sliding window or no mask for them")
    if width % 8 or width > _MAX_WIDTH or key.shape[1] != 1:
        raise UnsupportedOp(f"needs one latent whose width is a multiple of 8 up to {_MAX_WIDTH}")
    queries = build.reshape(build.traced(query), (heads, width))
    latents = key.keys if visible else build.reshape(build.traced(key), (1, width))
    others = filter(None, (key.entries, visible.positions)) if visible else ()
    operands = queries, latents, build.reshape(build.traced(sinks), (heads,)), *others
    block = visible.block if visible else 1
    mixed = build.emit("pooled_attention", *operands, scale=scale, window=mask.window, block=block)
    return TracedTensor(mixed, (1, tokens, heads, width))


@dataclass(frozen=True)
class _Latent:
    """Each head's key is some of its rows of `matrix` times `value`, then `shared_key`. Its value is other rows."""

    value: Value
    matrix: Op
    key_rows: range
    value_rows: range
    shared_key: Value | None


def _find_latent(build: IRBuilder, keys: Value, values: Value, is_sparse: bool) -> _Latent | None:
    """Keys of `concat(slice(h), broadcast(shared))` and values of `slice(h)`, where h is a matmul cut into heads.

    Sparse attention may have no shared key.
    """
    own_keys, shared_key = keys, None
    if (joined := build.match(keys, "concat")) and len(joined.operands) == 2:
        shared = build.match(joined.operands[1], "broadcast")
        if not shared or shared["axis"] != 0 or not shared.operands[0].type.axis:
            return None
        own_keys, shared_key = joined.operands[0], shared.operands[0]
    elif not is_sparse:
        return None
    own, mixed = build.match(own_keys, "slice"), build.match(values, "slice")
    if not (own and mixed) or any(op["axis"] != 1 or "step" in op.attributes for op in (own, mixed)):
        return None
    by_head = [build.match(op.operands[0], "reshape") for op in (own, mixed)]
    products = {op and build.match(op.operands[0], "matmul") for op in by_head}
    if len(products) > 1 or not (product := products.pop()):
        return None
    latent, matrix = product.operands
    widths = latent.type.size, shared_key.type.size if shared_key else 0
    is_smaller = sum(widths) < keys.type.size + values.type.size
    if not is_smaller or any(width % 8 or width > _MAX_WIDTH for width in widths):
        return None
    key_rows, value_rows = (range(op["start"], op["stop"]) for op in (own, mixed))
    return _Latent(latent, build.producers[matrix], key_rows, value_rows, shared_key)


def _absorbed(
    build: IRBuilder, queries: Value, latent: _Latent, selected: list[Value], settings: dict[str, object]
) -> Value:
    """The keys' matrices go to the queries, and the values' to the results, so only the latent is cached."""
    (heads, width), own_width, size = queries.type.shape, len(latent.key_rows), latent.value.type.size

    def product(inputs: Value, part: str, rows: range, transposed: bool) -> Value:
        matrix = latent.matrix
        name, outputs = f"{matrix['tensor']}.{part}", size if transposed else len(rows)
        per_head = matrix.result.type.shape[0] // heads
        build.head_stacks[name] = HeadStack(name, matrix["tensor"], heads, per_head, rows, size, transposed)
        shape = heads * round_up(outputs, ROW_MULTIPLE), inputs.type.shape[1]
        stack = build.emit("weight", name=name, dtype="f32", shape=shape, tensor=name)
        return build.emit("grouped_matmul", inputs, stack, rows=outputs)

    if latent.matrix["transposed"]:
        raise UnsupportedOp("has latent attention whose matrix is stored transposed")
    own, extras = queries, []
    if latent.shared_key:
        own = build.emit("slice", queries, axis=1, start=0, stop=own_width)
        extras = [build.emit("slice", queries, axis=1, start=own_width, stop=width), latent.shared_key]
    cached = build.emit("reshape", latent.value, shape=(1, size))
    absorbed = product(own, "keys", latent.key_rows, transposed=True)
    if extras or selected:
        mixed = build.emit("latent_attention", absorbed, cached, *extras, *selected, **settings)
    else:
        mixed = build.emit("attention", absorbed, cached, cached, **settings)
    return product(mixed, "values", latent.value_rows, transposed=False)
