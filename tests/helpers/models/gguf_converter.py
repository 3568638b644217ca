"""Turns transformers' models with experts, recurrent layers or Gemma's norms into GGUF metadata and tensors."""

import re

import numpy as np

from gguf_writer import metadata_of

ARCHITECTURES = {
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": "gpt-oss",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
}
# By a part of transformers' name. This is apart from the table that infc uses.
_NAMES = {
    r"model\.embed_tokens_per_layer": "per_layer_token_embd",
    r"model\.per_layer_model_projection": "per_layer_model_proj",
    r"model\.per_layer_projection_norm": "per_layer_proj_norm",
    r"model\.embed_tokens": "token_embd",
    r"model\.norm": "output_norm",
    "lm_head": "output",
    r"model\.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"linear_attn\.in_proj_qkvz": "ssm_in",
    r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"linear_attn\.in_proj_z": "attn_gate",
    r"linear_attn\.in_proj_ba": "ssm_ba",
    r"linear_attn\.in_proj_b": "ssm_beta",
    r"linear_attn\.in_proj_a": "ssm_alpha",
    r"linear_attn\.A_log": "ssm_a",
    r"linear_attn\.dt_bias": "ssm_dt.bias",
    r"linear_attn\.out_proj": "ssm_out",
    r"linear_attn\.": "ssm_",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.shared_expert\.(gate|up|down)_proj": r"ffn_\1_shexp",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"(mlp\.)?experts\.(gate_up|down)_proj_bias": r"ffn_\2_exps.bias",
    r"(mlp\.)?experts\.(gate_up|down)_proj": r"ffn_\2_exps.weight",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"(mlp\.gate|mlp\.router|router\.proj|router)\.": "ffn_gate_inp.",
}
_MERGES = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def convert(model, *layout):
    """`layout` names the tensors to keep or make whole, such as ssm_in, or is "apart" for a tensor to an expert."""
    settings = model.config.to_dict()
    architecture = ARCHITECTURES[settings["model_type"]]
    tensors = {}
    for name, parameter in model.state_dict().items():
        if name == "lm_head.weight" and settings["tie_word_embeddings"]:
            continue
        for theirs, ours in _NAMES.items():
            name = re.sub(theirs, ours, name)
        if architecture in ("llama", "qwen3moe"):
            name = name.replace("post_attention_norm", "ffn_norm")
        data = _changed(architecture, settings, name, parameter.numpy())
        tensors |= {name: data} if "ssm_in" in name and "ssm_in" in layout else _split(settings, name, data)
    for whole in layout:
        tensors = _apart(tensors) if whole == "apart" else _merged(tensors, whole)
    if architecture == "gemma4":
        pairs = _of_global_layers(settings, "head_dim") // 2
        tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype("f4")
    return metadata_of(architecture, **_keys(architecture, settings)), tensors


def _changed(architecture, settings, name, data):
    word = name.split(".")[2] if name.startswith("blk") else ""
    if architecture == "llama" and word in ("attn_q", "attn_k"):
        return (
            data.reshape(-1, 2, _head_width(settings) // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        )
    if architecture == "gpt-oss" and name.endswith("exps.weight"):
        return data.swapaxes(1, 2)
    is_shifted = architecture in ("gemma2", "gemma3") or "linear_num_key_heads" in settings
    if is_shifted and name.endswith("norm.weight") and word != "ssm_norm":
        return data + 1
    data = -np.exp(data) if word == "ssm_a" else data[:, 0] if word == "ssm_conv1d" else data
    if not architecture.startswith("qwen35"):
        return data
    groups, heads = settings["linear_num_key_heads"], settings["linear_num_value_heads"]
    values = heads * settings["linear_value_head_dim"]

    def tiled(rows):
        return rows.reshape(groups, heads // groups, -1).swapaxes(0, 1).reshape(rows.shape)

    if word in ("attn_qkv", "ssm_conv1d"):
        return np.concatenate([data[:-values], tiled(data[-values:])])
    if word in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
        return tiled(data)
    return tiled(data.T).T if word == "ssm_out" else data


def _split(settings, name, data):
    if "gate_up" in name:
        is_interleaved = settings["model_type"] == "gpt_oss"
        gate, up = (data[:, ::2], data[:, 1::2]) if is_interleaved else np.split(data, 2, axis=1)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    if "ssm_in" not in name:
        return {name: data}
    groups = data.reshape(settings["linear_num_key_heads"], -1, data.shape[1])
    keys = settings["linear_key_head_dim"]
    parts = np.split(groups, [keys, 2 * keys, keys + groups.shape[1] // 2], axis=1)
    *mixed, gate = (part.reshape(-1, data.shape[1]) for part in parts)
    return {
        name.replace("ssm_in", "attn_qkv"): np.concatenate(mixed),
        name.replace("ssm_in", "attn_gate"): gate,
    }


def _merged(tensors, whole):
    tensors = dict(tensors)
    for name in list(tensors) if whole in _MERGES else ():
        parts = [name.replace(f".{_MERGES[whole][0]}.", f".{word}.") for word in _MERGES[whole]]
        if parts[0] != parts[1] and all(part in tensors for part in parts):
            axis = -1 if name.endswith("bias") else -2
            tensors[name.replace(_MERGES[whole][0], whole)] = np.concatenate([*map(tensors.pop, parts)], axis)
    return tensors


def _apart(tensors):
    return {name: data for name, data in tensors.items() if "_exps" not in name} | {
        name.replace("_exps", f".{expert}"): matrix
        for name, data in tensors.items()
        if "_exps" in name
        for expert, matrix in enumerate(data)
    }


def _head_width(settings):
    return settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]


def _of_global_layers(settings, key):
    return next(iter(settings["per_layer_config"].values())).get(key, settings[key])


def _keys(architecture, settings):
    ropes, width, get = settings["rope_parameters"], _head_width(settings), settings.get
    rope = ropes.get("full_attention", ropes)
    keys = {
        "block_count": settings["num_hidden_layers"],
        "embedding_length": settings["hidden_size"],
        "feed_forward_length": None if architecture == "qwen35moe" else settings["intermediate_size"],
        "attention.head_count": settings["num_attention_heads"],
        "attention.head_count_kv": settings["num_key_value_heads"],
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": settings["rms_norm_eps"],
        "attention.sliding_window": get("sliding_window"),
        "attn_logit_softcapping": get("attn_logit_softcapping"),
        "final_logit_softcapping": get("final_logit_softcapping"),
        "expert_count": get("num_local_experts") or get("num_experts"),
        "expert_used_count": get("num_experts_per_tok"),
        "expert_feed_forward_length": get(
            "intermediate_size" if architecture == "gpt-oss" else "moe_intermediate_size"
        ),
        "expert_shared_feed_forward_length": get("shared_expert_intermediate_size"),
        "rope.freq_base": rope["rope_theta"],
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
        "rope.scaling.type": rope["rope_type"] if "factor" in rope else None,
        "rope.scaling.factor": rope.get("factor"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "rope.scaling.yarn_truncate": rope.get("truncate"),
        "rope.dimension_sections": [*rope["mrope_section"], 0] if "mrope_section" in rope else None,
    }
    if "linear_num_key_heads" in settings:
        keys |= {
            "ssm.conv_kernel": settings["linear_conv_kernel_dim"],
            "ssm.state_size": settings["linear_key_head_dim"],
            "ssm.group_count": settings["linear_num_key_heads"],
            "ssm.time_step_rank": settings["linear_num_value_heads"],
            "ssm.inner_size": settings["linear_num_value_heads"] * settings["linear_value_head_dim"],
            "full_attention_interval": settings["layer_types"].index("full_attention") + 1,
            "rope.dimension_count": int(width * rope["partial_rotary_factor"]),
        }
    return keys | _gemma4_keys(settings) if architecture == "gemma4" else keys


def _gemma4_keys(settings):
    sliding = [kind == "sliding_attention" for kind in settings["layer_types"]]
    shared, inner = settings["num_kv_shared_layers"], settings["intermediate_size"]
    heads = _of_global_layers(settings, "num_key_value_heads"), settings["num_key_value_heads"]
    keys = {
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": shared,
        "attention.head_count_kv": [heads[each] for each in sliding],
        "embedding_length_per_layer_input": settings["hidden_size_per_layer_input"],
    }
    for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
        keys |= {key: _of_global_layers(settings, "head_dim"), f"{key}_swa": settings["head_dim"]}
    if settings["use_double_wide_mlp"]:
        keys["feed_forward_length"] = [inner] * (len(sliding) - shared) + [2 * inner] * shared
    return keys


def with_draft_layer(metadata, tensors, layer, joiner):
    """`layer` has the tensors of a model of one layer, and `joiner` those named nextn.*, as a file holds them."""
    architecture = metadata["general.architecture"]
    count = metadata[f"{architecture}.block_count"]
    own = {name.removeprefix("blk.0."): data for name, data in layer.items() if name.startswith("blk.0.")}
    own |= {f"nextn.{name}.weight": data for name, data in joiner.items()}
    own["nextn.shared_head_norm.weight"] = layer["output_norm.weight"]
    keys = {f"{architecture}.block_count": count + 1, f"{architecture}.nextn_predict_layers": 1}
    return metadata | keys, tensors | {f"blk.{count}.{name}": data for name, data in own.items()}
