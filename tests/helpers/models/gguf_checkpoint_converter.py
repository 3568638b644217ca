"""Turns the models of `gguf_architectures` into GGUF metadata and tensors, in the way of llama.cpp's converter.

Its tables are apart from those that infc uses, and llama.cpp itself checks them when it loads the files.
"""

import re

import numpy as np

from gguf_writer import metadata_of

_ARCHITECTURES = {
    "glm4_moe": "glm4moe",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "glm4_moe_lite": "deepseek2",
    "ministral3": "mistral3",
    "granitemoehybrid": "granitehybrid",
    "granitemoeshared": "granitemoe",
    "llama4_text": "llama4",
    "cohere": "command-r",
    "ernie4_5_moe": "ernie4_5-moe",
    "kimi_linear": "kimi-linear",
    "olmo3": "olmo2",
    "gpt_neox": "gptneox",
    "qwen2_moe": "qwen2moe",
    "minimax_m2": "minimax-m2",
}
"""Those whose name is not the model type."""
_REORDERED = "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid", "nemotron_h", "nemotron_h_moe"
_POST_ATTENTION_NORM = "glm4moe", "olmo2", "exaone4", "seed_oss"
"""The rest call transformers' `post_attention_layernorm` `ffn_norm`."""
_OUTSIDE_LAYERS = {
    "embed_tokens|embeddings|embed_in": "token_embd",
    "norm|norm_f|final_layer_norm": "output_norm",
    "embedding_norm": "token_embd_norm",
    "lm_head|embed_out": "output",
}
# The first pattern that matches the end of a name, less its ".weight" or ".bias", gives GGUF's.
_IN_LAYERS = {
    "e_score_correction_bias": "exp_probs_b.bias",
    r"experts\.(gate_up|up|down)_proj(?<!shared_experts\.up_proj)(?<!shared_experts\.down_proj)": r"ffn_\1_exps.weight",
    r"shared_experts?\.(gate|up|down)_proj": r"ffn_\1_shexp",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    "input_linear": "ffn_gate_up_shexp",
    "output_linear": "ffn_down_shexp",
    r"(mlp|mixer)\.gate|router": "ffn_gate_inp",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
    "gate_up_proj|c_fc|dense_h_to_4h|w3": "ffn_up",
    "c_proj|dense_4h_to_h|w2": "ffn_down",
    "w1": "ffn_gate",
    "(gate|up|down)_proj": r"ffn_\1",
    r"conv\.(conv|in_proj|out_proj)": r"shortconv.\1",
    r"o_proj|self_attn\.out_proj|dense": "attn_output",
    "query_key_value": "attn_qkv",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "(q|k|v|q_a|q_b|kv_b)_proj": r"attn_\1",
    "(q|k|q_a|kv_a)_(layer)?norm": r"attn_\1_norm",
    "(in|out|[fg]_[ab])_proj": r"ssm_\1",
    "b_proj": "ssm_beta",
    "conv1d": "ssm_conv1d",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    r"(mixer|mamba)\.norm|o_norm": "ssm_norm",
    "input_layernorm|operator_norm|norm": "attn_norm",
    "post_attention_layernorm|ffn_norm": "ffn_norm",
    "post_self_attn_layernorm": "post_attention_norm",
    "post_feedforward_layernorm|post_mlp_layernorm": "post_ffw_norm",
}


def convert(model):
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    if architecture == "nemotron_h" and "moe" in config.layers_block_type:
        architecture = "nemotron_h_moe"
    tensors = {}
    for name, parameter in model.state_dict().items():
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            tensors |= _changed(architecture, config, _name(architecture, name), parameter.numpy())
    return metadata_of(architecture, **_keys(architecture, config)), tensors


def _name(architecture, name):
    stem, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", name).groups()
    layer = re.search(r"\.layers\.(\d+)\.", stem)
    for theirs, ours in (_IN_LAYERS if layer else _OUTSIDE_LAYERS).items():
        if match := re.search(rf"(?:^|\.)(?:{theirs})$", stem):
            word = match.expand(ours)
            word = (
                "post_attention_norm" if word == "ffn_norm" and architecture in _POST_ATTENTION_NORM else word
            )
            return (f"blk.{layer[1]}." if layer else "") + word + suffix
    raise KeyError(name)


def _changed(architecture, config, name, data):
    word, heads = name.split(".")[-1 - name.endswith((".weight", ".bias"))], config.num_attention_heads
    if architecture == "llama4" and word.endswith("_exps"):
        data = data.swapaxes(1, 2)
    if architecture == "granitehybrid" and not config.num_local_experts:
        name = name.replace("_shexp", "")
    if "gate_up" in word:
        return dict(
            zip(
                (name.replace("gate_up", part) for part in ("gate", "up")), np.split(data, 2, -2), strict=True
            )
        )
    if word == "attn_kv_b":
        keys, values = np.split(data.reshape(heads, -1, data.shape[1]), [config.qk_nope_head_dim], 1)
        return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): values}
    if word == "ssm_conv1d" and architecture == "kimi-linear":
        return {
            name.replace(word, f"{word}_{part}"): each[None]
            for part, each in zip("qkv", np.split(data, 3), strict=True)
        }
    if word in ("attn_q", "attn_k") and architecture in _REORDERED:
        data = (
            data.reshape(-1, 2, _head_width(config) // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        )
    elif word == "attn_qkv":
        data = data.reshape(heads, 3, -1).swapaxes(0, 1).reshape(data.shape)
    elif word in ("ssm_a", "ssm_d"):
        data = (-np.exp(data) if word == "ssm_a" else data).reshape(-1, 1)
    elif word == "ssm_norm" and architecture != "kimi-linear":
        data = data.reshape(_first(config, "mamba_n_groups", "n_groups"), -1)
    elif word in ("ssm_conv1d", "conv", "exp_probs_b", "ffn_gate_inp_shexp"):
        data = data.squeeze()
    return {name: data}


def _first(config, *names):
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def _head_width(config):
    return _first(config, "head_dim") or config.hidden_size // config.num_attention_heads


def _keys(architecture, config):
    width, is_layer_norm = (
        _head_width(config),
        architecture in ("command-r", "cohere2", "gptneox", "starcoder2"),
    )
    epsilon = _first(
        config, "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps"
    )
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": _first(config, "intermediate_size_mlp", "intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": _first(config, "num_key_value_heads"),
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": None if is_layer_norm else epsilon,
        "attention.layer_norm_epsilon": epsilon if is_layer_norm else None,
        "attention.sliding_window": _first(config, "sliding_window") or None,
        "attention.scale": _first(config, "attention_multiplier"),
        "embedding_scale": _first(config, "embedding_multiplier"),
        "residual_scale": _first(config, "residual_multiplier"),
        "logit_scale": _first(config, "logits_scaling", "logit_scale"),
        "use_parallel_residual": _first(config, "use_parallel_residual"),
        "shortconv.l_cache": _first(config, "conv_L_cache"),
    }
    kinds = _first(config, "layer_types") or []
    if architecture in ("olmo2", "exaone4") and keys["attention.sliding_window"]:
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    keys |= _rope_keys(architecture, config) | _expert_keys(architecture, config)
    if _first(config, "kv_lora_rank"):
        keys |= _latent_keys(config)
    if {"linear_attention", "conv"} & set(kinds):
        heads = keys["attention.head_count_kv"]
        keys["attention.head_count_kv"] = [heads * (kind == "full_attention") for kind in kinds]
        keys |= _recurrent_keys(architecture, config)
    return keys


def _rope_keys(architecture, config):
    ropes = _first(config, "rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    weight = rope.get("mscale_all_dim")
    keys = {
        "rope.freq_base": rope.get("rope_theta"),
        "rope.dimension_count": int(_head_width(config) * rope.get("partial_rotary_factor", 1)),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
    }
    if rope.get("rope_type") != "yarn":
        return keys
    return keys | {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_log_multiplier": weight / 10 if architecture == "deepseek2" else weight,
    }


def _expert_keys(architecture, config):
    count = _first(config, "n_routed_experts", "num_local_experts", "num_experts")
    if not count or architecture == "nemotron_h":
        return {}
    is_deepseek = architecture in ("glm4moe", "deepseek2", "nemotron_h_moe")
    has_sigmoid = config.model_type in (
        "glm4_moe",
        "deepseek_v3",
        "glm4_moe_lite",
        "kimi_linear",
        "minimax_m2",
    )
    shared = (
        "shared_intermediate_size",
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
    )
    keys = {
        "expert_count": count,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": _first(config, "moe_intermediate_size"),
        "expert_shared_count": _first(config, "n_shared_experts", "moe_num_shared_experts"),
        "expert_shared_feed_forward_length": _first(config, *shared),
        "expert_group_count": _first(config, "n_group"),
        "expert_group_used_count": _first(config, "topk_group"),
        "expert_weights_scale": _first(config, "routed_scaling_factor"),
        "expert_weights_norm": (is_deepseek and config.norm_topk_prob) or None,
        "expert_gating_func": 2 if has_sigmoid else None,
        "leading_dense_block_count": _first(config, "first_k_dense_replace", "moe_layer_start_index"),
        "interleave_moe_layer_step": _first(config, "interleave_moe_layer_step", "moe_layer_interval"),
        "moe_latent_size": _first(config, "moe_latent_size"),
    }
    if kinds := _first(config, "mlp_layer_types"):
        keys["leading_dense_block_count"] = kinds.index("sparse")
    if architecture in ("llama4", "minimax-m2"):
        keys["expert_feed_forward_length"] = config.intermediate_size
    if architecture == "ernie4_5-moe":
        keys["expert_shared_feed_forward_length"] = (
            config.moe_intermediate_size * config.moe_num_shared_experts
        )
    return keys


def _latent_keys(config):
    return {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
    }


def _recurrent_keys(architecture, config):
    if architecture == "lfm2":
        return {}
    if architecture == "kimi-linear":
        return {"ssm.conv_kernel": config.linear_conv_kernel_dim, "kda.head_dim": config.linear_head_dim}
    heads = _first(config, "mamba_n_heads", "mamba_num_heads")
    keys = {
        "ssm.conv_kernel": _first(config, "mamba_d_conv", "conv_kernel"),
        "ssm.state_size": _first(config, "mamba_d_state", "ssm_state_size"),
        "ssm.group_count": _first(config, "mamba_n_groups", "n_groups"),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * _first(config, "mamba_d_head", "mamba_head_dim"),
        "rope.scaling.finetuned": _first(config, "position_embedding_type") == "rope",
    }
    if architecture != "granitehybrid":
        sizes = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
        keys["feed_forward_length"] = [sizes.get(kind, 0) for kind in config.layers_block_type]
    return keys
