"""The settings of Gemma 2, 3 and 4. What a file leaves out has the value that llama.cpp assumes."""

from typing import Any

from pydantic import Field

from infc.compiler.frontend.gguf.config.hyperparameters import (
    UNEVEN,
    Count,
    Hyperparameters,
    MetadataGroup,
    Size,
    by_layer,
    mismatch,
    refuse,
    windows,
)
from infc.compiler.frontend.gguf.files.model import GgufModel

_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""No file holds the scale of the scores, which only these models take from something other than a head's width."""


class _Fourth(MetadataGroup):
    shared_layers: Count = Field(0, alias="attention.shared_kv_layers")
    layer_input: Count = Field(0, alias="embedding_length_per_layer_input")
    key_length: Size = Field(alias="attention.key_length_swa")
    value_length: Size = Field(alias="attention.value_length_swa")
    rotated: Size | None = Field(None, alias="rope.dimension_count_swa")


def describe_gemma(
    contents: GgufModel, architecture: str, found: Hyperparameters, common: dict[str, Any]
) -> dict[str, Any]:
    window = found.window or (4096 if architecture == "gemma2" else 0)
    kinds = windows(contents, found, 2 if architecture == "gemma2" else 6, window)
    usual_cap = None if architecture == "gemma3" else 30.0
    settings: dict[str, Any] = {
        "sliding_window": window or found.context_length,
        "layer_types": kinds,
        "final_logit_softcapping": usual_cap if found.logit_cap is None else found.logit_cap or None,
    }
    if architecture != "gemma2":
        if found.gain != 1 and "sliding_attention" in kinds:
            refuse(contents, "has rope.scaling.attn_factor and sliding layers")
        settings["rope_parameters"] = {
            "sliding_attention": {"rope_type": "default", "rope_theta": found.window_theta or 10_000.0},
            "full_attention": common["rope_parameters"],
        }
    if architecture == "gemma4":
        return settings | _fourth(contents, found, kinds, common["vocab_size"])
    is_largest = found.layers == _LAYERS_OF_27B[architecture]
    settings["query_pre_attn_scalar"] = (
        found.embedding_length // found.heads if is_largest else found.head_width
    )
    if architecture == "gemma3":
        return settings | {"model_type": "gemma3_text"}
    return settings | {"model_type": "gemma2", "attn_logit_softcapping": found.score_cap or None}


def unread_by_sharers(settings: dict[str, Any]) -> list[str]:
    """Some files keep the projections of the layers that read another layer's keys and values."""
    end = settings["num_hidden_layers"]
    layers = range(end - settings.get("num_kv_shared_layers", 0), end)
    return [f"blk.{layer}.attn_{part}." for layer in layers for part in ("k", "v", "k_norm")]


def _fourth(contents: GgufModel, found: Hyperparameters, kinds: list[str], vocabulary: int) -> dict[str, Any]:
    own = contents.section("gemma4", _Fourth)
    if {own.value_length, own.rotated or own.key_length} != {own.key_length}:
        refuse(contents, "has sliding layers whose keys, values and rotations differ in width")
    if kinds[-1] != "full_attention":
        refuse(contents, "has a sliding window in its last layer")
    unshared = found.layers - own.shared_layers
    if unshared < 1 or set(kinds[:unshared]) != set(kinds):
        mismatch(contents, f"has {own.shared_layers} layers that share keys, and too few that make them")
    lengths = by_layer(contents, found, "feed_forward_length", found.feed_forward_lengths)
    is_double = lengths[-1] != lengths[0]
    heads = [
        count or found.heads for count in by_layer(contents, found, "attention.head_count_kv", found.kv_heads)
    ]
    heads_by_kind = dict(zip(kinds, heads, strict=True))
    expected = [lengths[0]] * unshared + [lengths[0] * (1 + is_double)] * own.shared_layers
    if lengths != expected or heads != [heads_by_kind[kind] for kind in kinds]:
        mismatch(contents, f"has unusable gemma4 metadata: {UNEVEN}")
    wide = {"head_dim": found.head_width, "num_key_value_heads": heads[-1]}
    first_wide = f"blk.{kinds.index('full_attention')}"
    settings = {
        "model_type": "gemma4_text",
        "head_dim": own.key_length,
        "num_key_value_heads": heads_by_kind.get("sliding_attention", heads[-1]),
        "per_layer_config": {layer: wide for layer, kind in enumerate(kinds) if kind == "full_attention"},
        "attention_k_eq_v": not {f"{first_wide}.attn_{part}.weight" for part in ("v", "qkv")}
        & contents.tensors.keys(),
        "num_kv_shared_layers": own.shared_layers,
        "use_double_wide_mlp": is_double,
        "hidden_size_per_layer_input": own.layer_input,
        "vocab_size_per_layer_input": vocabulary,
    }
    if not found.experts:
        return settings
    return settings | {
        "enable_moe_block": True,
        "num_experts": found.experts,
        "top_k_experts": found.choices,
        "moe_intermediate_size": found.expert_length,
    }
