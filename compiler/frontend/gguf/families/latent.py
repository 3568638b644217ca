"""The models with multi-head latent attention: DeepSeek-V2 and V3, Kimi K2, GLM-4.7-Flash, and Kimi Linear."""

from pydantic import Field

from infc.artifact.schema.sources import WeightSource
from infc.compiler.frontend.gguf.families.family import GATING, SIGMOID, SOFTMAX, Family, Tensors, layer_word
from infc.compiler.frontend.gguf.families.routers import (
    ONLY_SIGMOID,
    ROUTER_KEYS,
    RouterKeys,
    deepseek_experts,
)
from infc.compiler.frontend.gguf.hyperparameters import Count, Hyperparameters, MetadataGroup, Settings, Size
from infc.compiler.frontend.gguf.rope import scaling_factor, whole_rope


class _LatentKeys(MetadataGroup):
    query_rank: Count = Field(0, alias="attention.q_lora_rank")
    rank: Size = Field(alias="attention.kv_lora_rank")
    rotated: Count = Field(alias="rope.dimension_count")
    key_length: Count = Field(0, alias="attention.key_length_mla")
    value_length: Count = Field(0, alias="attention.value_length_mla")
    """In a file with these two, the usual keys have the widths of the cache instead."""


def latent_attention(hparams: Hyperparameters) -> Settings:
    own = hparams.group(_LatentKeys)
    if (width := own.key_length or hparams.head_width) <= own.rotated or own.rotated % 2:
        hparams.refuse(f"rotates {own.rotated} of each head's {width} numbers")
    return {
        "num_key_value_heads": hparams.heads,
        "q_lora_rank": own.query_rank or None,
        "kv_lora_rank": own.rank,
        "head_dim": own.rotated,
        "qk_rope_head_dim": own.rotated,
        "qk_nope_head_dim": width - own.rotated,
        "v_head_dim": hparams.required(
            "attention.value_length_mla", own.value_length or hparams.value_length
        ),
    }


def copies(settings: Settings) -> list[str]:
    """Some files hold `attn_kv_b` beside its two parts, and one layout is enough."""
    layers = range(settings["num_hidden_layers"])
    return [f"blk.{layer}.attn_{part}_b.weight" for layer in layers for part in ("k", "v", "kv")]


def _deepseek2(hparams: Hyperparameters, common: Settings) -> Settings:
    settings: Settings = latent_attention(hparams) | {"model_type": "deepseek_v3"}
    if not hparams.experts:
        return settings | {"first_k_dense_replace": hparams.layers}
    settings |= deepseek_experts(hparams)
    # V2's files and the first of GLM-4.7-Flash state no function. Only routers with a sigmoid have this bias.
    usual = SIGMOID if hparams.has("exp_probs_b.bias") else SOFTMAX
    if (hparams.group(RouterKeys).gating or usual) != SOFTMAX:
        return settings
    if settings["norm_topk_prob"]:
        hparams.refuse("has a softmax router with expert_weights_norm")
    method = "group_limited_greedy" if settings["n_group"] > 1 else "greedy"
    return settings | {"model_type": "deepseek_v2", "topk_method": method}


def _deepseek2_rope(hparams: Hyperparameters) -> Settings:
    """YaRN scales whole scores here, not the rotated part. `yarn_log_multiplier` is a tenth of `mscale_all_dim`."""
    rotated = hparams.required("rope.dimension_count", hparams.group(_LatentKeys).rotated)
    weight = 10 * hparams.yarn_log_multiplier
    rope = whole_rope(hparams.model_copy(update={"key_length": rotated, "yarn_log_multiplier": 0}))
    is_yarn = rope["rope_type"] == "yarn"
    if hparams.gain != 1:
        hparams.refuse("has rope.scaling.attn_factor and latent attention")
    if scaling_factor(hparams) != 1 and (hparams.scaling != "yarn" or not weight):
        # llama.cpp and transformers scale the scores of such a model differently.
        hparams.refuse("has rope scaling other than YaRN with rope.scaling.yarn_log_multiplier")
    return rope | ({"attention_factor": 1.0, "mscale": weight, "mscale_all_dim": weight} if is_yarn else {})


class _KdaKeys(MetadataGroup):
    taps: Size = Field(alias="ssm.conv_kernel")
    width: Size = Field(alias="kda.head_dim")


def _kimi_linear(hparams: Hyperparameters, common: Settings) -> Settings:
    own, experts = hparams.group(_KdaKeys), deepseek_experts(hparams)
    dense = experts["first_k_dense_replace"]
    settings = {
        "model_type": "kimi_linear",
        "layer_types": hparams.mixers("linear_attention"),
        "mlp_layer_types": ["dense" if layer < dense else "sparse" for layer in range(hparams.layers)],
        "linear_conv_kernel_dim": own.taps,
        "linear_head_dim": own.width,
        "linear_num_heads": hparams.heads,
        "num_experts": hparams.experts,
        "norm_topk_prob": True,
    }
    return latent_attention(hparams) | experts | settings


def _restore_kimi_linear(tensors: Tensors, name: str) -> WeightSource:
    """A file has a convolution each for queries, keys and values."""
    if (word := layer_word(name)) == "ssm_conv1d":
        return tensors.join([name.replace(word, f"{word}_{part}") for part in "qkv"], tensors.shape(name))
    return tensors.find(name)


FAMILIES = {
    "deepseek2": Family(
        _deepseek2,
        rope=_deepseek2_rope,
        experts="optional",
        has_latent=True,
        has_draft=True,
        applied=ROUTER_KEYS,
        harmless={GATING: (0, SOFTMAX, SIGMOID), "attention.scale": (0,)},
        ignored=copies,
    ),
    "kimi-linear": Family(
        _kimi_linear,
        rope=None,
        experts="always",
        layers="hybrid",
        has_latent=True,
        applied=ROUTER_KEYS,
        harmless=ONLY_SIGMOID | {"attention.scale": (0,), "attention.rope_pattern": (0,)},
        renamed={
            "self_attn.conv1d": "ssm_conv1d",
            "self_attn.forget_gate.A_log": "ssm_a",
            "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
            "self_attn.forget_gate.f_a_proj": "ssm_f_a",
            "self_attn.forget_gate.f_b_proj": "ssm_f_b",
        },
        restore=_restore_kimi_linear,
        ignored=copies,
    ),
}
