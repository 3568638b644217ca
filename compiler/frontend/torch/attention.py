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
class CausalMask(PartialValue):
    """The mask that transformers gives a layer. A window of 0 means no limit."""

    window: int
    chunked: bool = False
    """Whether windows start at multiples of their length, in place of sliding."""
    selection: Selection | None = None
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
    if mask.selection:
        if sinks is not None or settings.keys() - {"scale", "window"}:
            raise UnsupportedOp("is sparse, and has sinks or a soft cap or belongs to a draft head")
        settings["block"] = mask.selection.block
    if sinks is None and (latent := _find_latent(build, keys, values)):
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


@dataclass(frozen=True)
class _Latent:
    """Each head's key is some of its rows of `matrix` times `value`, then `shared_key`. Its value is other rows."""

    value: Value
    matrix: Op
    key_rows: range
    value_rows: range
    shared_key: Value


def _find_latent(build: IRBuilder, keys: Value, values: Value) -> _Latent | None:
    """Keys of `concat(slice(h), broadcast(shared))` and values of `slice(h)`, where h is a matmul cut into heads."""
    joined = build.match(keys, "concat")
    if (
        not joined
        or len(joined.operands) != 2
        or not (shared := build.match(joined.operands[1], "broadcast"))
    ):
        return None
    own, mixed = build.match(joined.operands[0], "slice"), build.match(values, "slice")
    if not (own and mixed) or any(op["axis"] != 1 or "step" in op.attributes for op in (own, mixed)):
        return None
    by_head = [build.match(op.operands[0], "reshape") for op in (own, mixed)]
    products = {op and build.match(op.operands[0], "matmul") for op in by_head}
    if len(products) > 1 or not (product := products.pop()) or shared["axis"] != 0:
        return None
    (latent, matrix), shared_key = product.operands, shared.operands[0]
    widths = latent.type.size, shared_key.type.size
    is_smaller = sum(widths) < keys.type.size + values.type.size
    if not is_smaller or any(width % 8 or width > _MAX_WIDTH for width in widths) or not shared_key.type.axis:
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
    own = build.emit("slice", queries, axis=1, start=0, stop=own_width)
    extra = build.emit("slice", queries, axis=1, start=own_width, stop=width)
    cached = build.emit("reshape", latent.value, shape=(1, size))
    absorbed = product(own, "keys", latent.key_rows, transposed=True)
    mixed = build.emit("latent_attention", absorbed, cached, extra, latent.shared_key, *selected, **settings)
    return product(mixed, "values", latent.value_rows, transposed=False)
