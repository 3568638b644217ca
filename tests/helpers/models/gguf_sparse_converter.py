"""Turns the models with indexers or several residual streams into GGUF, in the way of llama.cpp's converter."""

import re
from types import SimpleNamespace

import numpy as np

import gguf_checkpoint_converter
import gguf_converter

_ARCHITECTURES = {
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
    "glm5_next_text": "glm5-next",
    "deepseek_v4": "deepseek4",
    "qwen4_exp_text": "qwen4exp",
}
# The first pattern that matches the end of a name, less its ".weight" or ".bias", gives GGUF's.
_NAMES = {
    r"indexer\.(wq_b|q_b_proj)": "indexer.attn_q_b",
    r"indexer\.wk": "indexer.attn_k",
    r"indexer\.(scorer\.)?weights_proj": "indexer.proj",
    r"indexer\.([qk])_(layer)?norm": r"indexer.\1_norm",
    r"index_kpool_compress_(ape|gate)": r"indexer_compressor_\1.weight",
    r"indexer\.(kv|gate)_proj": r"indexer_compressor_\1",
    r"indexer\.kv_norm": "indexer_compressor_norm",
    r"indexer\.position_bias": "indexer_compressor_ape.weight",
    r"compressor\.(kv|gate)_proj": r"attn_compressor_\1",
    r"compressor\.kv_norm": "attn_compressor_norm",
    r"compressor\.position_bias": "attn_compressor_ape.weight",
    r"(attn|ffn)_hc\.(\w+)": r"hc_\1_\2.weight",
    r"hc_head\.hc_(\w+)": r"output_hc_\1.weight",
    r"self_attn\.kv_proj": "attn_kv",
    r"self_attn\.kv_norm": "attn_kv_a_norm",
    r"o_([ab])_proj": r"attn_output_\1",
    "sinks": "attn_sinks.weight",
    "tid2eid": "ffn_gate_tid2eid.weight",
    r"hyper_connection_mixer\.\w*(norm|down|up)": r"output_hc_\1",
    r"attn_hyper_connection\.\w*(norm|down|up|inject)\w*": r"hc_attn_\1",
    r"mlp_hyper_connection\.\w*(norm|down|up|inject)\w*": r"hc_ffn_\1",
    r"ple\.(key|value)_proj": r"ple_\1",
    r"ple\.(norm_\w+|conv1d)": r"ple_\1",
    "index_qk_proj": "indexer.qk_proj",
}


def convert(model):
    config = model.config.get_text_config()
    architecture, tensors, others = _ARCHITECTURES[config.model_type], {}, {}
    state = {name.replace("language_model.", ""): data for name, data in model.state_dict().items()}
    for name, parameter in state.items():
        if own := _name(name):
            tensors |= _changed(config, own, parameter.numpy())
        elif not re.search(r"visual\.|ple_embedding\.", name):
            others[name] = parameter
    # The rest are the tensors and keys of the older architecture that each is like.
    older = _qwen35 if architecture == "qwen4exp" else _deepseek
    metadata, usual = older(config, others)
    prefix = metadata["general.architecture"]
    metadata = {key.replace(f"{prefix}.", f"{architecture}."): value for key, value in metadata.items()}
    keys = _keys(config)
    if table := next((name for name in state if name.endswith("ngram_embedding.weight")), None):
        tensors["per_layer_token_embd.weight"] = state[table].numpy()
        keys |= _ngram_keys(model.get_submodule(table.rsplit(".", 2)[0]), config)
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    return metadata | {"general.architecture": architecture}, usual | tensors


def _name(name):
    stem, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", name).groups()
    layer = re.search(r"\.layers\.(\d+)\.", stem)
    for theirs, ours in _NAMES.items():
        if match := re.search(rf"\.(?:{theirs})$", stem):
            return (f"blk.{layer[1]}." if layer else "") + match.expand(ours) + suffix
    return None


def _changed(config, name, data):
    if "qk_proj" in name:
        parts = np.split(data, [-config.indexer_head_dim])
        return {name.replace("qk", part): rows for part, rows in zip("qk", parts, strict=True)}
    if "norm" in name and config.model_type == "qwen4_exp_text":
        data = data + 1
    return {name: data.astype("i4") if "tid2eid" in name else data[:, 0] if "conv1d" in name else data}


def _qwen35(config, state):
    kinds = [kind.replace("indexed", "full") for kind in config.layer_types]
    settings = config.to_dict() | {"model_type": "qwen3_5_moe_text", "layer_types": kinds}
    like = SimpleNamespace(config=SimpleNamespace(to_dict=lambda: settings), state_dict=lambda: state)
    return gguf_converter.convert(like)


def _deepseek(config, state):
    settings = config.to_dict() | {"intermediate_size": config.intermediate_size, "model_type": "deepseek_v3"}
    if config.model_type == "glm5_next_text":
        kinds = [kind.replace("indexed", "full") for kind in config.layer_types]
        settings |= {"model_type": "kimi_linear", "layer_types": kinds}
    if config.model_type == "deepseek_v4":
        rope = config.rope_parameters["compress"] | {
            "rope_theta": config.rope_parameters["main"]["rope_theta"]
        }
        settings |= {"rope_parameters": rope | {"mscale_all_dim": 0}, "mlp_layer_types": None}
    metadata, tensors = gguf_checkpoint_converter.convert(
        SimpleNamespace(config=SimpleNamespace(**settings), state_dict=lambda: state)
    )
    return metadata, {
        name: data.ravel() if name.endswith("ssm_a") else data for name, data in tensors.items()
    }


def _keys(config):
    if config.model_type == "qwen4_exp_text":
        return {
            "attention.indexer.head_count": config.indexer_n_heads,
            "attention.indexer.key_length": config.indexer_head_dim,
            "attention.indexer.top_k": config.indexer_budget,
            "attention.compress_ratios": [
                config.indexer_compress_ratio * (kind != "linear_attention") for kind in config.layer_types
            ],
            "hyper_connection.count": config.hc_count,
            "hyper_connection.low_rank": config.hc_lowrank,
        }
    kinds, layers = getattr(config, "indexer_types", None), config.num_hidden_layers
    keys = {
        "attention.indexer.head_count": config.index_n_heads,
        "attention.indexer.key_length": config.index_head_dim,
        "attention.indexer.top_k": config.index_topk,
        "attention.indexer.types": kinds and [kind == "full" for kind in kinds],
    }
    if hasattr(config, "hc_mult"):
        keys |= {
            "hyper_connection.count": config.hc_mult,
            "hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
            "hyper_connection.epsilon": config.hc_eps,
            "swiglu_clamp_exp": [config.swiglu_limit] * layers,
            "swiglu_clamp_shexp": [config.swiglu_limit] * layers,
            "expert_weights_norm": config.norm_topk_prob,
        }
    if config.model_type == "glm5_next_text":
        keys |= {
            "attention.layer_norm_epsilon": 1e-6,
            "attention.head_count_kv": [int(kind != "linear_attention") for kind in config.layer_types],
            "attention.indexer.kpool": config.index_kpool,
            "attention.indexer.kpool_select_tail": True,
            "kda.gate_lower_bound": config.linear_lower_bound,
            "rope.dimension_count": 0,
        }
    return keys | (_deepseek4_keys(config) if config.model_type == "deepseek_v4" else {})


def _deepseek4_keys(config):
    return {
        "feed_forward_length": None,
        "expert_gating_func": 4,
        "rope.scaling.yarn_log_multiplier": None,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.output_group_count": config.o_groups,
        "attention.output_lora_rank": config.o_lora_rank,
        "attention.compress_ratios": [config.compress_rates.get(kind, 0) for kind in config.layer_types],
        "attention.compress_rope_freq_base": float(config.compress_rope_theta),
        "hash_layer_count": config.mlp_layer_types.count("hash_moe"),
    }


def _ngram_keys(module, config):
    return {
        "ple.layers": [layer - 1 for layer in config.ple_layer_ids],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": module.eos_token_id,
        "ple.layer_multipliers": module.layer_multipliers.numpy(),
        "ple.head_offsets": module.ngram_heads_offsets.numpy(),
        "ple.head_vocab_sizes": module.ngram_heads_vocab_sizes.numpy(),
        "embedding_length_per_layer_input": module.ngram_embedding.embedding_dim,
    }
