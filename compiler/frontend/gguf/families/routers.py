"""The keys of experts in DeepSeek's style: dense layers first, shared experts, and a router that may go by groups."""

from pydantic import Field

from infc.compiler.frontend.gguf.families.family import GATING, SIGMOID, Harmless
from infc.compiler.frontend.gguf.hyperparameters import Count, Hyperparameters, MetadataGroup, Settings

ROUTER_KEYS = "expert_weights_scale", "expert_group_count"
"""`routed_experts` applies these, and `expert_weights_norm`, which is checked against the settings."""
ONLY_SIGMOID: Harmless = {GATING: (0, SIGMOID)}


class RouterKeys(MetadataGroup):
    dense_layers: Count = Field(0, alias="leading_dense_block_count")
    step: Count = Field(0, alias="interleave_moe_layer_step")
    shared: Count = Field(0, alias="expert_shared_count")
    gating: Count = Field(0, alias="expert_gating_func")
    scale: float = Field(0, alias="expert_weights_scale")
    normalises: bool = Field(False, alias="expert_weights_norm")
    groups: Count = Field(0, alias="expert_group_count")
    groups_used: Count = Field(0, alias="expert_group_used_count")


def routed_experts(hparams: Hyperparameters) -> Settings:
    """The settings of DeepSeek-V3's router, which other models have taken over with their names."""
    own = hparams.group(RouterKeys)
    groups, used = (own.groups, own.groups_used) if own.groups > 1 else (1, 1)
    size, rest = divmod(hparams.experts, groups)
    # A group's score is that of its two best experts.
    if rest or size < 2 or used > groups or used * size < hparams.experts_used:
        hparams.mismatch(
            f"chooses {hparams.experts_used} of {hparams.experts} experts from {used} (expert_group_used_count) of "
            f"{groups} groups (expert_group_count)"
        )
    return {
        "n_routed_experts": hparams.experts,
        "num_experts_per_tok": hparams.experts_used,
        "moe_intermediate_size": hparams.required("expert_feed_forward_length", hparams.expert_length),
        "n_group": groups,
        "topk_group": used,
        "norm_topk_prob": own.normalises,
        "routed_scaling_factor": own.scale or 1.0,
    }


def deepseek_experts(hparams: Hyperparameters) -> Settings:
    """That router, with shared experts beside it and dense layers before."""
    own = hparams.group(RouterKeys)
    shared = hparams.required("expert_shared_count", own.shared)
    return routed_experts(hparams) | {"n_shared_experts": shared, "first_k_dense_replace": own.dense_layers}
