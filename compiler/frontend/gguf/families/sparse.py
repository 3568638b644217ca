"""The models whose latent attention reads what an indexer chooses: DeepSeek-V3.2 and V4, and GLM-5 to 5.3."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveFloat

from infc.compiler.frontend.gguf.families import latent
from infc.compiler.frontend.gguf.families.family import GATING, SQRT_SOFTPLUS, WINDOW, Family
from infc.compiler.frontend.gguf.families.routers import ONLY_SIGMOID, ROUTER_KEYS, deepseek_experts
from infc.compiler.frontend.gguf.hyperparameters import (
    Count,
    Hyperparameters,
    MetadataGroup,
    Settings,
    Size,
    same_in_every_layer,
)
from infc.compiler.frontend.gguf.model import EXPERT_TABLE
from infc.compiler.frontend.gguf.rope import partial_rope

_CLAMPS = "swiglu_clamp_exp", "swiglu_clamp_shexp"
_Limit = Annotated[PositiveFloat, BeforeValidator(same_in_every_layer)]


class IndexerKeys(MetadataGroup):
    heads: Size = Field(alias="attention.indexer.head_count")
    width: Size = Field(alias="attention.indexer.key_length")
    budget: Size = Field(alias="attention.indexer.top_k")
    is_own: list[bool] | None = Field(None, alias="attention.indexer.types")
    """For each layer, whether it has an indexer, or else takes the last one's choice."""


def _indexer(hparams: Hyperparameters) -> Settings:
    own = hparams.group(IndexerKeys)
    return {"index_n_heads": own.heads, "index_head_dim": own.width, "index_topk": own.budget}


def _indexer_types(hparams: Hyperparameters) -> list[str]:
    flags = hparams.by_layer("attention.indexer.types", hparams.group(IndexerKeys).is_own or [True])
    return ["full" if flag else "shared" for flag in flags]


def _without_use(settings: Settings) -> Iterator[str]:
    """A layer that shares a choice may have a copy of the indexer that made it."""
    yield from latent.copies(settings)
    kinds = enumerate(settings.get("indexer_types", ()))
    yield from (f"blk.{layer}.indexer" for layer, kind in kinds if kind == "shared")


def _deepseek32(hparams: Hyperparameters, common: Settings) -> Settings:
    if "shared" in _indexer_types(hparams) and hparams.model.architecture == "deepseek32":
        hparams.refuse("has layers that share an indexer")
    settings = latent.latent_attention(hparams) | deepseek_experts(hparams) | _indexer(hparams)
    return settings | {"model_type": "deepseek_v32"}


def _glm_dsa(hparams: Hyperparameters, common: Settings) -> Settings:
    # GLM-5.2 brought both shared indexers and this context, and its first files state only the context.
    if hparams.context_length >= 1 << 20:
        hparams.required("attention.indexer.types", hparams.group(IndexerKeys).is_own)
    return _deepseek32(hparams, common) | {
        "model_type": "glm_moe_dsa",
        "indexer_types": _indexer_types(hparams),
    }


class _StreamKeys(MetadataGroup):
    hc_mult: Size = Field(alias="hyper_connection.count", le=8)
    hc_sinkhorn_iters: Size = Field(alias="hyper_connection.sinkhorn_iterations", le=256)
    hc_eps: PositiveFloat = Field(alias="hyper_connection.epsilon")
    swiglu_limit: _Limit = Field(alias="swiglu_clamp_exp")
    shared_limit: _Limit | None = Field(None, alias="swiglu_clamp_shexp", exclude=True)


def _streams(hparams: Hyperparameters) -> Settings:
    if (own := hparams.group(_StreamKeys)).shared_limit not in (None, own.swiglu_limit):
        hparams.refuse(f"has different limits in {' and '.join(_CLAMPS)}")
    return own.model_dump()


class _Glm5Keys(MetadataGroup):
    linear_conv_kernel_dim: Size = Field(alias="ssm.conv_kernel")
    linear_head_dim: Size = Field(alias="kda.head_dim")
    linear_lower_bound: float | None = Field(None, alias="kda.gate_lower_bound", lt=0)
    index_kpool: Size = Field(alias="attention.indexer.kpool")
    index_kpool_always_select_tail: bool = Field(True, alias="attention.indexer.kpool_select_tail")


def _glm5_next(hparams: Hyperparameters, common: Settings) -> Settings:
    experts = deepseek_experts(hparams)
    dense = experts["first_k_dense_replace"]
    return {
        **latent.latent_attention(hparams),
        **experts,
        **_indexer(hparams),
        **_streams(hparams),
        **hparams.group(_Glm5Keys).model_dump(),
        "model_type": "glm5_next_text",
        "layer_types": hparams.mixers("linear_attention"),
        "mlp_layer_types": ["dense" if layer < dense else "sparse" for layer in range(hparams.layers)],
        "indexer_types": _indexer_types(hparams),
        "linear_num_heads": hparams.heads,
    }


class _Deepseek4Keys(MetadataGroup):
    query_rank: Size = Field(alias="attention.q_lora_rank")
    groups: Size = Field(alias="attention.output_group_count")
    output_rank: Size = Field(alias="attention.output_lora_rank")
    ratios: list[Count] = Field(alias="attention.compress_ratios")
    theta: PositiveFloat = Field(alias="attention.compress_rope_freq_base")
    hash_layers: Count = Field(alias="hash_layer_count")


_BY_RATIO = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}


def _deepseek4(hparams: Hyperparameters, common: Settings) -> Settings:
    own, layers = hparams.group(_Deepseek4Keys), hparams.layers
    ratios = hparams.by_layer("attention.compress_ratios", own.ratios[:layers])
    if not _BY_RATIO.keys() >= set(ratios):
        hparams.refuse("has attention.compress_ratios other than 0, 4 and 128")
    # Only the layers with pooled entries scale their rope, and that changes no magnitude.
    scaled = partial_rope(hparams)
    share = scaled["partial_rotary_factor"]
    plain = {"rope_type": "default", "rope_theta": hparams.theta, "partial_rotary_factor": share}
    scaled |= {"rope_theta": own.theta} | ({"attention_factor": 1.0} if "attention_factor" in scaled else {})
    return {
        **deepseek_experts(hparams),
        **_indexer(hparams),
        **_streams(hparams),
        "model_type": "deepseek_v4",
        "intermediate_size": hparams.expert_length,
        "q_lora_rank": own.query_rank,
        "o_groups": own.groups,
        "o_lora_rank": own.output_rank,
        "sliding_window": hparams.required(WINDOW, hparams.window),
        "layer_types": [_BY_RATIO[ratio] for ratio in ratios],
        "mlp_layer_types": ["hash_moe" if layer < own.hash_layers else "moe" for layer in range(layers)],
        "partial_rotary_factor": share,
        "rope_parameters": {"main": plain, "compress": scaled},
    }


_MIXERS = {
    f"{place}_hc.{part}": f"hc_{place}_{part}.weight"
    for place in ("attn", "ffn")
    for part in ("fn", "base", "scale")
}
_INDEXER = {
    f"self_attn.indexer.{theirs}": f"indexer.{ours}"
    for theirs, ours in {
        "wq_b": "attn_q_b",
        "wk": "attn_k",
        "k_norm": "k_norm",
        "weights_proj": "proj",
    }.items()
}
_COMPRESSORS = {
    f"self_attn.{module}.{theirs}": f"{word}_compressor_{ours}"
    for module, word in (("compressor", "attn"), ("compressor.indexer", "indexer"))
    for theirs, ours in {
        "kv_proj": "kv",
        "gate_proj": "gate",
        "kv_norm": "norm",
        "position_bias": "ape.weight",
    }.items()
}
_DEEPSEEK32 = replace(
    latent.FAMILIES["deepseek2"],
    configure=_deepseek32,
    experts="always",
    named_like="deepseek2",
    harmless=ONLY_SIGMOID | {"attention.scale": (0,)},
    renamed=_INDEXER,
    ignored=_without_use,
)
_KIMI_LINEAR = latent.FAMILIES["kimi-linear"]
FAMILIES = {
    "deepseek32": _DEEPSEEK32,
    "glm-dsa": replace(_DEEPSEEK32, configure=_glm_dsa),
    "glm5-next": replace(
        _KIMI_LINEAR,
        configure=_glm5_next,
        named_like="kimi-linear",
        has_draft=True,
        applied=(*ROUTER_KEYS, *_CLAMPS),
        renamed={
            **_KIMI_LINEAR.renamed,
            **_MIXERS,
            **_INDEXER,
            "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
            "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
        },
        ignored=_without_use,
    ),
    "deepseek4": Family(
        _deepseek4,
        rope=None,
        experts="always",
        named_like="deepseek2",
        may_lack_draft=True,
        applied=(WINDOW, "expert_weights_scale", *_CLAMPS),
        harmless={GATING: (SQRT_SOFTPLUS,)},
        renamed={
            **_MIXERS,
            **_COMPRESSORS,
            **{f"model.hc_head.hc_{part}": f"output_hc_{part}.weight" for part in ("fn", "base", "scale")},
            "self_attn.sinks": "attn_sinks.weight",
            "self_attn.q_a_norm": "attn_q_a_norm",
            "self_attn.kv_proj": "attn_kv",
            "self_attn.kv_norm": "attn_kv_a_norm",
            "self_attn.o_a_proj": "attn_output_a",
            "self_attn.o_b_proj": "attn_output_b",
            "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
            "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
        },
        ignored=lambda settings: [
            f"blk.{layer}.{EXPERT_TABLE}"
            for layer, kind in enumerate(settings["mlp_layer_types"])
            if kind == "hash_moe"
        ],
    ),
}
