"""Small random models of many GGUF architectures, and the other ways in which converters have stored them.

Settings differ from transformers' defaults, so that a key that is not read shows in the logits.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gguf_checkpoint_converter import convert
from harness.small_models import small_config, small_model


@dataclass(frozen=True)
class Case:
    family: str
    changes: dict = field(default_factory=dict)
    keys: dict = field(default_factory=dict)
    """What the file says otherwise than the converter would. A key of None is left out."""
    rewrite: Callable = lambda tensors, model: tensors
    differs: str = ""
    """Why llama.cpp b9222 cannot be the reference, which leaves transformers."""

    def model(self):
        return small_model(small_config(self.family, **self.changes))

    def contents(self, model):
        """The metadata and tensors of its file."""
        metadata, tensors = convert(model)
        metadata |= {f"{metadata['general.architecture']}.{key}": value for key, value in self.keys.items()}
        return metadata, self.rewrite(tensors, model)


def _rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | settings}


def _yarn(**settings):
    return _rope("yarn", factor=4.0, original_max_position_embeddings=40, **settings)


def _with_draft(tensors, model):
    """Adds a multi-token-prediction layer, which is a copy of the last with its own inputs."""
    count, width = model.config.num_hidden_layers, model.config.hidden_size
    last = f"blk.{count - 1}."
    own = {name.removeprefix(last): data for name, data in tensors.items() if name.startswith(last)}
    own |= {f"nextn.{name}.weight": np.ones(width, "f4") for name in ("enorm", "hnorm", "shared_head_norm")}
    own |= {f"nextn.{name}.weight": tensors["output.weight"] for name in ("embed_tokens", "shared_head_head")}
    own["nextn.eh_proj.weight"] = np.ones((width, 2 * width), "f4")
    return tensors | {f"blk.{count}.{name}": data for name, data in own.items()}


def with_whole_kv(tensors, model):
    """Older files have `attn_kv_b` as the checkpoint has it."""
    return {name: data for name, data in tensors.items() if "_k_b." not in name and "_v_b." not in name} | {
        f"blk.{index}.attn_kv_b.weight": layer.self_attn.kv_b_proj.weight.detach().numpy()
        for index, layer in enumerate(model.model.layers)
    }


def _with_both_layouts(tensors, model):
    parts = {name: data.reshape(-1, data.shape[-1]) for name, data in tensors.items() if "_b.weight" in name}
    return with_whole_kv(tensors, model) | parts


def _with_llama3_factors(tensors, model):
    """The divisors are those between plain frequencies and the ones that transformers computed."""
    frequencies = model.model.rotary_emb.inv_freq.numpy()
    plain = 500.0 ** -(np.arange(len(frequencies)) / len(frequencies))
    return tensors | {"rope_freqs.weight": np.float32(plain / frequencies)}


def _with_pairs_apart(tensors, model):
    """In each head's rotated half, the even rows come before the odd ones."""
    order = [0, 2, 4, 6, 1, 3, 5, 7, *range(8, 16)]
    return tensors | {
        name: data.reshape(-1, 16, *data.shape[1:])[:, order].reshape(data.shape)
        for name, data in tensors.items()
        if ".attn_q." in name or ".attn_k." in name
    }


_ROUTER = {"routed_scaling_factor": 1.7, "num_experts_per_tok": 3, "n_shared_experts": 2}
_UNGROUPED = {"n_group": 1, "topk_group": 1}
_WIDTHS = {"v_head_dim": 24}
_V2_LITE = _ROUTER | _WIDTHS | _yarn(mscale=0.707, mscale_all_dim=0.707) | {"q_lora_rank": None}
_WHOLE_KV = {
    "attention.head_count_kv": 4,
    "attention.key_length": 24,
    "attention.value_length": 24,
    "attention.key_length_mla": None,
    "attention.value_length_mla": None,
}
_NO_EXPERTS = dict.fromkeys(
    ["expert_count", "expert_used_count", "expert_group_count", "expert_group_used_count"]
)
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "attention_multiplier": 0.2,
} | _rope()
_TWO_MIXERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": None}
_LLAMA3 = _rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=40
)
_LLAMA4 = _FOUR_LAYERS | {
    "no_rope_layers": None,
    "moe_layers": None,
    "intermediate_size": 32,
    "attention_chunk_size": 8192,
    "floor_scale": 8192,
}
_EXAONE = {"sliding_window": None, "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
CASES = {
    "glm-4.5": Case(
        "glm4_moe",
        _ROUTER
        | _rope(partial_rotary_factor=0.25)
        | {"attention_bias": True, "use_qk_norm": True, "head_dim": 32},
        {"block_count": 3, "nextn_predict_layers": 1},
        _with_draft,
    ),
    "solar-open": Case(
        "glm4_moe",
        _UNGROUPED | _yarn(partial_rotary_factor=1.0) | {"first_k_dense_replace": 0, "norm_topk_prob": False},
    ),
    "deepseek-v3": Case("deepseek_v3", _ROUTER | _WIDTHS | _yarn(mscale=1.0, mscale_all_dim=1.0)),
    "deepseek-v2-lite": Case("deepseek_v2", _V2_LITE),
    "early-deepseek-v2-lite": Case(
        "deepseek_v2",
        _V2_LITE,
        _WHOLE_KV,
        with_whole_kv,
    ),
    "deepseek-v2": Case(
        "deepseek_v2",
        _ROUTER | _WIDTHS | {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"},
        _WHOLE_KV,
        _with_both_layouts,
        differs="It scores a group as V3 does, and takes no file with both layouts.",
    ),
    "deepseek-dense": Case(
        "deepseek_v3", {"first_k_dense_replace": 2, "tie_word_embeddings": True}, _NO_EXPERTS
    ),
    "glm-4.7-flash": Case(
        "glm4_moe_lite",
        _ROUTER | _UNGROUPED | _WIDTHS | _rope() | {"num_attention_heads": 5, "num_key_value_heads": 5},
    ),
    "early-glm-4.7-flash": Case(
        "glm4_moe_lite",
        _UNGROUPED,
        {"expert_gating_func": None, "block_count": 4, "nextn_predict_layers": 1},
        _with_draft,
        differs="It knows this model by its depth and its vocabulary's size, and takes no prediction layer.",
    ),
    "ministral-3": Case("ministral3", _yarn(mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.3)),
    "devstral-2": Case("ministral3", _yarn(mscale=1.0, mscale_all_dim=0.0, llama_4_scaling_beta=0.0)),
    "nemotron-h": Case(
        "nemotron_h",
        {"layers_block_type": ["linear_attention", "mlp", "full_attention"], "mamba_head_dim": 24},
    ),
    "nemotron-3": Case(
        "nemotron_h", _ROUTER | {"layers_block_type": ["linear_attention", "moe", "full_attention"]}
    ),
    "nemotron-3-super": Case(
        "nemotron_h",
        _UNGROUPED
        | {"layers_block_type": ["full_attention", "moe", "linear_attention"], "moe_latent_size": 48},
    ),
    "granite-4-h": Case("granitemoehybrid", _GRANITE | _TWO_MIXERS | {"shared_intermediate_size": 32}),
    "granite-4-h-dense": Case(
        "granitemoehybrid",
        _GRANITE
        | _TWO_MIXERS
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    "llama-4-scout": Case("llama4_text", _LLAMA4 | _LLAMA3, rewrite=_with_llama3_factors),
    "llama-4-maverick": Case(
        "llama4_text",
        _LLAMA4 | {"num_local_experts": 128, "use_qk_norm": False, "interleave_moe_layer_step": 2},
    ),
    "command-r7b": Case("cohere2", _FOUR_LAYERS | _rope() | {"logit_scale": 0.7}),
    "command-r": Case("cohere", {"logit_scale": 0.7}),
    "command-r-plus": Case(
        "cohere", {"logit_scale": 0.7, "use_qk_norm": True}, differs="It norms heads only from 64 layers."
    ),
    "ernie-4.5": Case("ernie4_5", _rope() | {"head_dim": 32}),
    "ernie-4.5-moe": Case("ernie4_5_moe", _rope()),
    "ernie-4.5-moe-alternating": Case(
        "ernie4_5_moe",
        {
            "num_hidden_layers": 4,
            "moe_layer_start_index": 2,
            "moe_layer_end_index": 3,
            "moe_layer_interval": 2,
        },
        differs="It wants experts in every layer after the dense ones.",
    ),
    "kimi-linear": Case(
        "kimi_linear",
        _TWO_MIXERS
        | _WIDTHS
        | {"mlp_layer_types": ["dense", "sparse"], "routed_scaling_factor": 1.7, "num_shared_experts": 2},
    ),
    "glm-4": Case("glm4"),
    "glm-4v": Case("glm4", keys={"rope.dimension_sections": [2, 1, 1, 0]}, rewrite=_with_pairs_apart),
    "granite": Case("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": Case("granitemoe", _GRANITE),
    "granite-moe-shared": Case("granitemoeshared", _GRANITE | {"shared_intermediate_size": 32}),
    "olmo-2": Case("olmo2", _rope()),
    "olmo-3": Case(
        "olmo3",
        _FOUR_LAYERS
        | {
            "rope_parameters": {
                "sliding_attention": _rope()["rope_parameters"],
                "full_attention": _yarn()["rope_parameters"],
            }
        },
    ),
    "olmoe": Case("olmoe", {"num_key_value_heads": 4}),
    "gpt-neox": Case("gpt_neox", _rope(partial_rotary_factor=0.5) | {"hidden_act": "gelu_new"}),
    "gpt-neox-sequential": Case("gpt_neox", {"hidden_act": "gelu_new", "use_parallel_residual": False}),
    "starcoder2": Case("starcoder2", _rope()),
    "exaone-4": Case("exaone4", _EXAONE | _LLAMA3, rewrite=_with_llama3_factors),
    "exaone-4-32b": Case("exaone4", _FOUR_LAYERS, differs="It has windows only with 64 layers."),
    "smollm3": Case("smollm3", _FOUR_LAYERS | {"no_rope_layers": None}),
    "smollm3-with-pattern": Case(
        "smollm3",
        {"no_rope_layers": [0, 1, 0]},
        {"attention.rope_pattern": [False, True, False]},
        differs="It does not read the pattern.",
    ),
    "seed-oss": Case("seed_oss", {"head_dim": 32}),
    "qwen2-moe": Case("qwen2_moe", {"shared_expert_intermediate_size": 48}),
    "minimax-m2": Case("minimax_m2", _rope(partial_rotary_factor=0.5)),
    "lfm2": Case("lfm2", {"block_auto_adjust_ff_dim": False, "conv_L_cache": 4}),
}
