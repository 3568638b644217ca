"""Translations of the fused attention and rotary ops, of ONNX itself and of ONNX Runtime."""

from typing import Any

import numpy as np

from infc.compiler.frontend.builder import Parameter, RuleTable, TracedTensor, UnsupportedOp
from infc.compiler.frontend.onnx.ops import rules
from infc.compiler.frontend.onnx.ops.attention import attend
from infc.compiler.frontend.onnx.ops.symbolic import OnnxBuilder

ROTARY, ATTENTION = RuleTable(), RuleTable()
_SWAP = 0, 2, 1, 3


def _refuse(**features: Any) -> None:
    for name, feature in features.items():
        if feature is not None and not (isinstance(feature, int | float | bytes) and feature in (0, b"NONE")):
            raise UnsupportedOp(f"with {name} has no kernel")


def _heads(build: OnnxBuilder, x: Any, heads: int) -> Any:
    """View a tensor as [batch, heads, tokens, width]."""
    if len(x.shape) == 4:
        return x
    return rules.transpose(build, rules.view(build, x, (*x.shape[:2], heads, x.shape[2] // heads)), _SWAP)


def _like(build: OnnxBuilder, heads: TracedTensor, given: Any) -> Any:
    """Undo `_heads`, for the layout that an op was given."""
    if len(given.shape) == 4:
        return heads
    return rules.view(build, rules.transpose(build, heads, _SWAP), (*given.shape[:2], heads.value.type.size))


def _angles(build: OnnxBuilder, table: Any) -> TracedTensor:
    """Each token's row of a rotary table. As a constant, it is cut to the context and stored once."""
    key = "angles", table if isinstance(table, Parameter) else id(table)
    if key not in build.memo:
        data = build.weights.values(table) if isinstance(table, Parameter) else table
        name = f"constant.{len(build.constants)}"
        build.constants[name] = np.asarray(data, np.float32)
        weight = build.emit("weight", name=name, dtype="f32", shape=data.shape)
        rows = build.emit("gather", weight, by="positions")
        build.memo[key] = TracedTensor(rows, (1, build.tokens, data.shape[1]))
    return build.memo[key]


def _rotate(build: OnnxBuilder, x: Any, cos: Any, sin: Any, rotary_dim: int = 0) -> TracedTensor:
    """Apply a rotary embedding as transformers writes it, so that it fuses in the same way."""
    half = rotary_dim // 2 or cos.shape[-1]
    cos, sin = (rules.cut(build, part, -1, slice(half)) for part in (cos, sin))
    cos, sin = (rules.concatenate(build, part, part, axis=-1) for part in (cos, sin))
    front, back = rules.cut(build, x, -1, slice(2 * half)), rules.cut(build, x, -1, slice(2 * half, None))
    first, second = rules.split(build, front, num_outputs=2, axis=-1)
    swapped = rules.concatenate(build, build.mul(second, -1.0), first, axis=-1)
    rotated = build.add(build.mul(front, cos), build.mul(swapped, sin))
    return rules.concatenate(build, rotated, back, axis=-1)


@ROTARY.register("RotaryEmbedding")
def rotary_embedding(
    build: OnnxBuilder,
    x: Any,
    cos: Any,
    sin: Any,
    positions: Any = None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Any:
    _refuse(interleaved=interleaved)
    if positions is not None:
        if not build.is_positions(positions):
            raise UnsupportedOp("rotates by something other than the tokens' positions")
        cos, sin = _angles(build, cos), _angles(build, sin)
    heads = _heads(build, x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    return _like(build, _rotate(build, heads, cos, sin, rotary_embedding_dim), x)


@ROTARY.register("com.microsoft.RotaryEmbedding")
def runtime_rotary_embedding(
    build: OnnxBuilder, x: Any, positions: Any, cos: Any, sin: Any, **attributes: Any
) -> Any:
    _refuse(scale=attributes.pop("scale", 1) - 1, is_packed_batching=attributes.pop("is_packed_batching", 0))
    if rules.scalar(positions) == build.past:
        positions = TracedTensor(build.positions, (1, build.tokens))
    return rotary_embedding(build, x, cos, sin, positions, **attributes)


def _attend_once(
    build: OnnxBuilder, given: Any, heads: list[Any], past: tuple, scale: float, mask: Any, window: int | None
) -> list[Any]:
    """Append to the caches and attend. Returns the output, and the present keys and values."""
    keys, values = map(build.append_to_cache, past, heads[1:])
    if not isinstance(mask, np.ndarray | None):
        raise UnsupportedOp("adds a bias to the attention scores")
    masks = [] if mask is None else [mask]
    result = attend(build, heads[0], keys, values, scale or heads[0].shape[-1] ** -0.5, masks, window)
    return [_like(build, result, given), keys, values]


@ATTENTION.register("Attention")
def attention(
    build: OnnxBuilder,
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    nonpad_kv_seqlen: Any = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float = 0,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Any]:
    _refuse(softcap=softcap, nonpad_kv_seqlen=nonpad_kv_seqlen)
    hides_future = is_causal or right_window_size == 0
    if (hides_future or left_window_size >= 0) and past_key is None and build.past:
        raise UnsupportedOp(
            "has is_causal or a window without past_key, which hides the cache from the new tokens"
        )
    heads = [_heads(build, query, q_num_heads), *(_heads(build, part, kv_num_heads) for part in (key, value))]
    if left_window_size >= 0 and not hides_future:
        raise UnsupportedOp("with left_window_size has no kernel, unless it is causal too")
    window = max(left_window_size + 1, 0) if hides_future else None
    return _attend_once(build, query, heads, (past_key, past_value), scale, mask, window)


@ATTENTION.register("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    build: OnnxBuilder,
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    padding: Any = None,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    past_sequence_length: Any = None,
    cache_indirection: Any = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = 0,
) -> list[Any]:
    _refuse(bias=bias, past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    _refuse(key_padding_mask=None if isinstance(padding, np.ndarray) and (padding == 1).all() else padding)
    heads = [_heads(build, part, num_heads) for part in (query, key, value)]
    window = 0 if unidirectional else None
    return _attend_once(build, query, heads, (past_key, past_value), scale, mask, window)


@ATTENTION.register("com.microsoft.GroupQueryAttention")
def group_query_attention(
    build: OnnxBuilder,
    query: Any,
    key: Any,
    value: Any,
    past_key: Any,
    past_value: Any,
    last_position: Any,
    length: Any,
    *operands: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    softcap: float = 0,
    rotary_interleaved: int = 0,
    k_quant_type: bytes = b"NONE",
    v_quant_type: bytes = b"NONE",
    kv_cache_bit_width: int = 0,
) -> list[Any]:
    optional = (*operands, *[None] * (10 - len(operands)))
    cos, sin, positions, mask, head_sink, k_scale, v_scale, q_norm, k_norm, query_seqlens = optional
    _refuse(head_sink=head_sink, k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    _refuse(softcap=softcap, rotary_interleaved=rotary_interleaved, smooth_softmax=smooth_softmax == 1)
    _refuse(k_quant_type=k_quant_type, v_quant_type=v_quant_type, kv_cache_bit_width=kv_cache_bit_width)
    has_own_positions = positions is not None and not build.are_positions(positions)
    if has_own_positions or rules.scalar(last_position) != build.past + build.tokens - 1:
        raise UnsupportedOp("has lengths or positions that are not those of the tokens")
    counts, parts = (num_heads, kv_num_heads, kv_num_heads), [query, key, value]
    if key is None:
        sizes = np.array(counts) * (query.shape[-1] // sum(counts))
        parts = rules.split(build, query, sizes, num_outputs=3, axis=-1)
    heads = [_heads(build, part, count) for part, count in zip(parts, counts, strict=True)]
    for index, gain, epsilon in (0, q_norm, q_norm_epsilon), (1, k_norm, k_norm_epsilon):
        if gain is not None:
            heads[index] = rules.rms_norm(build, heads[index], gain, epsilon=epsilon or qk_norm_epsilon)
        if do_rotary:
            heads[index] = _rotate(build, heads[index], _angles(build, cos), _angles(build, sin))
    window = max(local_window_size, 0) if causal else None
    return _attend_once(build, query, heads, (past_key, past_value), scale, mask, window)
