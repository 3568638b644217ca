"""The settings of Gemma 2, 3 and 4. What a file leaves out has the value that llama.cpp assumes."""

from typing import Any

from pydantic import Field

from infc.compiler.frontend.gguf.hyperparameters import UNEVEN, Count, Hyperparameters, MetadataGroup, Size

_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""No file holds the scale of the scores, which only these models take from something other than a head's width."""


class _Gemma4Keys(MetadataGroup):
    shared_layers: Count = Field(0, alias="attention.shared_kv_layers")
    layer_input: Count = Field(0, alias="embedding_length_per_layer_input")
    key_length: Size = Field(alias="attention.key_length_swa")
    value_length: Size = Field(alias="attention.value_length_swa")
    rotated: Size | None = Field(None, alias="rope.dimension_count_swa")


def gemma_config(hparams: Hyperparameters, common: dict[str, Any]) -> dict[str, Any]:
    architecture = hparams.model.architecture
    window = hparams.window or (4096 if architecture == "gemma2" else 0)
    kinds = hparams.windows(2 if architecture == "gemma2" else 6, window)
    usual_cap = None if architecture == "gemma3" else 30.0
    settings: dict[str, Any] = {
        "sliding_window": window or hparams.context_length,
        "layer_types": kinds,
        "final_logit_softcapping": usual_cap if hparams.logit_cap is None else hparams.logit_cap or None,
    }
    if architecture != "gemma2":
        if hparams.gain != 1 and "sliding_attention" in kinds:
            hparams.refuse("has rope.scaling.attn_factor and sliding layers")
        settings["rope_parameters"] = {
            "sliding_attention": {"rope_type": "default", "rope_theta": hparams.window_theta or 10_000.0},
            "full_attention": common["rope_parameters"],
        }
    if architecture == "gemma4":
        return settings | _gemma4_config(hparams, kinds, common["vocab_size"])
    settings["query_pre_attn_scalar"] = hparams.head_width
    if hparams.layers == _LAYERS_OF_27B[architecture]:
        settings["query_pre_attn_scalar"] = hparams.embedding_length // hparams.heads
    if architecture == "gemma3":
        return settings | {"model_type": "gemma3_text"}
    return settings | {"model_type": "gemma2", "attn_logit_softcapping": hparams.score_cap or None}


def unused_kv_tensors(settings: dict[str, Any]) -> list[str]:
    """The name prefixes of the K and V tensors that some files keep for layers that share another's cache."""
    end = settings["num_hidden_layers"]
    layers = range(end - settings.get("num_kv_shared_layers", 0), end)
    return [f"blk.{layer}.attn_{part}." for layer in layers for part in ("k", "v", "k_norm")]


def _gemma4_config(hparams: Hyperparameters, kinds: list[str], vocabulary: int) -> dict[str, Any]:
    own = hparams.model.section("gemma4", _Gemma4Keys)
    if {own.value_length, own.rotated or own.key_length} != {own.key_length}:
        hparams.refuse("has sliding layers whose keys, values and rotations differ in width")
    if kinds[-1] != "full_attention":
        hparams.refuse("has a sliding window in its last layer")
    unshared = hparams.layers - own.shared_layers
    if unshared < 1 or set(kinds[:unshared]) != set(kinds):
        hparams.mismatch(f"has {own.shared_layers} layers that share keys, and too few that make them")
    lengths = hparams.by_layer("feed_forward_length", hparams.feed_forward_lengths)
    is_double = lengths[-1] != lengths[0]
    stated = hparams.by_layer("attention.head_count_kv", hparams.kv_heads)
    heads = [count or hparams.heads for count in stated]
    heads_by_kind = dict(zip(kinds, heads, strict=True))
    expected = [lengths[0]] * unshared + [lengths[0] * (1 + is_double)] * own.shared_layers
    if lengths != expected or heads != [heads_by_kind[kind] for kind in kinds]:
        hparams.mismatch(f"has unusable gemma4 metadata: {UNEVEN}")
    wide = {"head_dim": hparams.head_width, "num_key_value_heads": heads[-1]}
    values = {f"blk.{kinds.index('full_attention')}.attn_{part}.weight" for part in ("v", "qkv")}
    settings = {
        "model_type": "gemma4_text",
        "head_dim": own.key_length,
        "num_key_value_heads": heads_by_kind.get("sliding_attention", heads[-1]),
        "per_layer_config": {layer: wide for layer, kind in enumerate(kinds) if kind == "full_attention"},
        "attention_k_eq_v": values.isdisjoint(hparams.model.tensors),
        "num_kv_shared_layers": own.shared_layers,
        "use_double_wide_mlp": is_double,
        "hidden_size_per_layer_input": own.layer_input,
        "vocab_size_per_layer_input": vocabulary,
    }
    if not hparams.experts:
        return settings
    return settings | {
        "enable_moe_block": True,
        "num_experts": hparams.experts,
        "top_k_experts": hparams.experts_used,
        "moe_intermediate_size": hparams.expert_length,
    }
