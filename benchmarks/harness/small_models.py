"""Builds a small model with random weights of any causal family in transformers.

Sizes shrink by the names that configs usually give them. Windows, chunks and sparse budgets become shorter than
`CONTEXT`, and each kind of layer in the family's default config stays.
"""

import copy
from contextlib import suppress
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, CONTEXT = 300, 160

_LAYER_COUNTS = (
    "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_blocks encoder_layers "
    "num_encoder_layers"
)
_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base "
    "pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab",
    CONTEXT: "max_position_embeddings n_positions n_ctx max_seq_len model_max_length context_length "
    "max_target_positions",
    128: "mamba_d_ssm",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff dff d_inner "
    "feed_forward_size intermediate_size_mlp shared_intermediate_size dense_intermediate_size "
    "first_dense_intermediate_size mlp_only_intermediate_size shared_expert_intermediate_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size",
    64: "hidden_size d_model n_embd emb_dim embedding_dim word_embed_proj_dim lru_width attention_hidden_size "
    "ple_embed_dim",
    48: "q_lora_rank",
    40: "original_max_position_embeddings",
    32: "moe_intermediate_size expert_ffn_hidden_size kv_lora_rank o_lora_rank embedding_size router_hidden_size "
    "input_embedding_size output_embedding_size hidden_size_per_layer_input linear_value_head_dim mamba_d_head "
    "mamba_head_dim mamba_headdim global_head_dim pronunciation_embed_dim shape_embed_dim hc_lowrank",
    24: "attention_chunk_size",
    20: "sliding_window sliding_window_size window_size local_attention attention_window_size keep_window_size "
    "floor_scale log_scaling_n_floor rel_extent",
    16: "head_dim swa_head_dim v_head_dim qk_nope_head_dim kv_channels dim_head d_head attention_head_size "
    "query_pre_attn_scalar linear_key_head_dim linear_head_dim index_head_dim indexer_head_dim index_topk "
    "indexer_budget mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size laurel_rank adapter_rank "
    "index_n_heads indexer_n_heads block_multiple_of n_routed_experts num_experts num_local_experts moe_num_experts",
    8: "qk_rope_head_dim rotary_dim time_step_rank mamba_dt_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads "
    "linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads n_mamba_heads "
    "index_num_heads n_group num_expert_group zero_expert_num",
    2: "num_key_value_heads swa_num_key_value_heads num_kv_heads num_query_groups linear_num_key_heads n_groups "
    "num_experts_per_tok num_experts_per_token moe_k moe_topk topk_group o_groups heads_per_ngram "
    "split_ngram_parts",
    1: "first_k_dense_replace max_window_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_EXPERTS = {
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
}
_HYBRID = ["linear_attention", "full_attention", "linear_attention"]
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"num_hidden_layers": 3, "attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "hash_moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 12},
        "num_key_value_heads": 1,
        "head_dim": 32,
        "index_topk": 5,
    },
    "dory": {"num_hidden_layers": 6, "layer_types": None}
    | dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 2),
    "dots1": _EXPERTS,
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 24},
    "gemma3n_text": {"intermediate_size": 96},
    "glm5_next_text": {"index_kpool": 4, "n_group": 1, "topk_group": 1, "head_dim": 0},
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": _HYBRID},
    "jamba": {"num_hidden_layers": 3, "attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1, 2], "index_num_heads": 2},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_text": {"moe_layers": [0, 2], "num_experts_per_tok": 1},
    "mamba2": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER
    | {
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "layer_types": ["linear_attention"] * 2 + ["indexed_attention"],
        "eos_token_id": 9,
        "split_ngram_parts": 8,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "num_hidden_layers": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}
"""What some families need beside the usual sizes."""
_ONLY_MULTIMODAL = {"glm5_next": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 64}}
"""The families that have a head only beside a vision tower, with the settings of a small one."""


def causal_families() -> list[str]:
    """The model types that generate text. A multimodal one is left out if its text model is there, as are aliases."""
    found = []
    for name in (known := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        kind, text = transformers.CONFIG_MAPPING[name], None
        if "text_config" in kind.sub_configs:
            with suppress(Exception):
                text = kind().text_config.model_type
        if kind.model_type == name and text not in known:
            found.append(name)
    return sorted([*found, *_ONLY_MULTIMODAL])


def small_config(family: str, **changes: Any) -> Any:
    config = transformers.CONFIG_MAPPING[family]()
    if tower := _ONLY_MULTIMODAL.get(family):
        text = small_config(config.text_config.model_type, **changes)
        tower = _small_settings(config.vision_config) | {"projection_intermediate_size": 32} | tower
        return type(config)(text_config=text, vision_config=tower)
    return type(config)(**copy.deepcopy(_small_settings(config) | _OWN.get(family, {}) | changes))


def _small_settings(config: Any) -> dict[str, Any]:
    usual = config.to_dict()
    settings: dict[str, Any] = {name: _SIZES[name] for name in usual.keys() & _SIZES if usual[name]}
    settings |= {name: min(each, VOCABULARY - 1) for name, each in usual.items() if _is_token(name, each)}
    settings |= {
        name: _small_settings(getattr(config, name)) for name in config.sub_configs if usual.get(name)
    }
    # Large initial weights make a wrong mask or rotation show in the logits.
    settings |= dict.fromkeys(usual.keys() & {"initializer_range", "init_std"}, 0.1)
    if "original_max_position_embeddings" in (rope := usual.get("rope_parameters") or {}):
        settings["rope_parameters"] = rope | {"original_max_position_embeddings": 40, "factor": CONTEXT / 40}
    if "is_decoder" in usual:
        settings["is_decoder"] = True
    if "kv_lora_rank" in usual:
        settings |= {"num_key_value_heads": 4} | dict.fromkeys(usual.keys() & {"head_dim"}, 8)
    if counts := [name for name in _LAYER_COUNTS.split() if usual.get(name)]:
        layers = usual[counts[0]]
        lists = {name: each for name, each in usual.items() if isinstance(each, list) and len(each) == layers}
        # A list of layers' numbers says nothing about their kinds.
        columns = [each for each in lists.values() if len(set(map(str, each))) < 8]
        kinds = [str([each[layer] for each in columns]) for layer in range(layers)]
        kept = sorted({*map(kinds.index, kinds), layers - 1})
        settings |= dict.fromkeys(counts, len(kept))
        settings |= {name: [each[layer] for layer in kept] for name, each in lists.items()}
    return settings


def _is_token(name: str, value: object) -> bool:
    return name.endswith("_token_id") and isinstance(value, int)


def small_model(config: Any) -> Any:
    torch.manual_seed(0)
    is_multimodal = config.model_type in _ONLY_MULTIMODAL
    kind = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            # Norms start at one and biases and gates at zero, where leaving them out would go unseen.
            if tensor.is_floating_point() and (tensor.ndim < 2 or not tensor.std() > 0):
                tensor += (0.3 if tensor.ndim < 2 else 0.1) * torch.randn_like(tensor)
            if (
                name.endswith("q_norm.weight")
                and getattr(model.get_submodule(name[:-14]), "scaling", None) == 1
            ):
                # Its scores have no other scale.
                tensor *= 0.3
            if name.endswith("tid2eid"):
                # Each token's experts.
                tensor.copy_(torch.rand(len(tensor), config.num_local_experts).topk(tensor.shape[1])[1])
            if name.endswith("A_log"):
                # States that last.
                tensor -= 3
    return model
