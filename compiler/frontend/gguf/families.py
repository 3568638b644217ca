"""The settings that only one family of models has. What a file leaves out has the value that llama.cpp assumes."""

from typing import Any

from pydantic import Field

from infc.compiler.frontend.gguf.hyperparameters import UNEVEN, Count, Hyperparameters, MetadataGroup, Size
from infc.compiler.frontend.gguf.model import GgufModel

HYBRIDS = {"qwen3next": "qwen3_next", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""No file holds the scale of the scores, which only these models take from something other than a head's width."""


def family_config(hparams: Hyperparameters, common: dict[str, Any]) -> dict[str, Any]:
    """The model type, and the settings that only its family has."""
    architecture = hparams.model.architecture
    if architecture.startswith("gemma"):
        return _gemma_config(hparams, common)
    if architecture in HYBRIDS:
        return _hybrid_config(hparams) | (_qwen_experts(hparams) if hparams.experts else {})
    if architecture == "qwen3moe":
        own = {"model_type": "qwen3_moe", "attention_bias": _has_bias(hparams, "attn_q", "attn_qkv")}
        return own | _qwen_experts(hparams)
    if not hparams.experts:
        return _dense(hparams)
    experts = {"num_local_experts": hparams.experts, "num_experts_per_tok": hparams.experts_used}
    if architecture == "llama":
        if hparams.window and "full_attention" in hparams.windows([True], hparams.window):
            hparams.refuse("has experts, and a sliding window in only some of its layers")
        return experts | {"model_type": "mixtral", "sliding_window": hparams.window or None}
    if not hparams.window:
        hparams.mismatch(f"lacks {architecture}.attention.sliding_window")
    return experts | {
        "model_type": "gpt_oss",
        "intermediate_size": hparams.expert_length,
        "sliding_window": hparams.window,
        "layer_types": hparams.windows(2, hparams.window),
    }


def _qwen_experts(hparams: Hyperparameters) -> dict[str, Any]:
    return {
        "num_experts": hparams.experts,
        "num_experts_per_tok": hparams.experts_used,
        "moe_intermediate_size": hparams.expert_length,
        "shared_expert_intermediate_size": hparams.shared_expert_length or hparams.feed_forward_lengths[0],
        "norm_topk_prob": True,
    }


def _has_bias(hparams: Hyperparameters, *matrices: str) -> bool:
    return any(f"blk.0.{matrix}.bias" in hparams.model.tensors for matrix in matrices)


def _dense(hparams: Hyperparameters) -> dict[str, Any]:
    architecture = hparams.model.architecture
    query_bias, feed_forward_bias = _has_bias(hparams, "attn_q", "attn_qkv"), _has_bias(hparams, "ffn_down")
    window, kinds = hparams.window or None, hparams.windows([True], hparams.window)
    by_layer = {"use_sliding_window": bool(window), "sliding_window": window, "layer_types": kinds}
    if architecture == "qwen3":
        return {"model_type": "qwen3", "attention_bias": query_bias} | by_layer
    if architecture != "phi3" and query_bias and not _has_bias(hparams, "attn_output"):
        return {"model_type": "qwen2"} | by_layer
    if window and (query_bias or feed_forward_bias or "full_attention" in kinds):
        hparams.refuse(f"is a {architecture} model with a sliding window and biases or layers without one")
    if architecture == "phi3" or window:
        return {"model_type": "phi3" if architecture == "phi3" else "mistral", "sliding_window": window}
    return {"model_type": "llama", "attention_bias": query_bias, "mlp_bias": feed_forward_bias}


class _DeltaNetKeys(MetadataGroup):
    taps: Size = Field(alias="ssm.conv_kernel")
    key_width: Size = Field(alias="ssm.state_size")
    key_heads: Size = Field(alias="ssm.group_count")
    value_heads: Size = Field(alias="ssm.time_step_rank")
    values: Size = Field(alias="ssm.inner_size")
    recurrent: list[bool] | None = Field(None, alias="attention.recurrent_layers")
    period: Size = Field(4, alias="full_attention_interval")


def _hybrid_config(hparams: Hyperparameters) -> dict[str, Any]:
    """The settings of Qwen3-Next and Qwen3.5, most of whose layers are Gated DeltaNets."""
    model, architecture = hparams.model, hparams.model.architecture
    own = model.section(architecture, _DeltaNetKeys)
    if own.value_heads % own.key_heads or own.values % own.value_heads:
        hparams.mismatch("has counts of recurrent heads that do not fit each other or ssm.inner_size")
    pattern = own.recurrent or own.period
    is_apart = architecture == "qwen3next" and not _can_be_joined(model)
    return {
        # Qwen3.5's layer is Qwen3-Next's with its projections apart, so that each can keep its own type.
        "model_type": HYBRIDS["qwen35moe" if is_apart else architecture],
        "layer_types": hparams.layer_types("attention.recurrent_layers", pattern, "linear_attention"),
        "linear_conv_kernel_dim": own.taps,
        "linear_key_head_dim": own.key_width,
        "linear_value_head_dim": own.values // own.value_heads,
        "linear_num_key_heads": own.key_heads,
        "linear_num_value_heads": own.value_heads,
    }


def _can_be_joined(model: GgufModel) -> bool:
    """Whether one format holds both halves of every input projection. In NVFP4 each has a scale of its own."""
    gates = (tensor for name, tensor in model.tensors.items() if name.endswith(".attn_gate.weight"))
    pairs = ((gate, model.tensors.get(gate.name.replace("attn_gate", "attn_qkv"), gate)) for gate in gates)
    return all(gate.kind == rest.kind != "NVFP4" for gate, rest in pairs)


class _Gemma4Keys(MetadataGroup):
    shared_layers: Count = Field(0, alias="attention.shared_kv_layers")
    layer_input: Count = Field(0, alias="embedding_length_per_layer_input")
    key_length: Size = Field(alias="attention.key_length_swa")
    value_length: Size = Field(alias="attention.value_length_swa")
    rotated: Size | None = Field(None, alias="rope.dimension_count_swa")


def _gemma_config(hparams: Hyperparameters, common: dict[str, Any]) -> dict[str, Any]:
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
