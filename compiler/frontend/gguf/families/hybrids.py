"""Nemotron-H and Granite 4, whose recurrent layers are Mamba2, and LFM2, whose are short convolutions."""

from dataclasses import replace

from pydantic import Field

from infc.artifact.schema.sources import WeightSource
from infc.compiler.frontend.gguf.families.family import (
    FIXED_ROPE_PATTERN,
    Family,
    Tensors,
    layer_word,
    restore_rotated_halves,
)
from infc.compiler.frontend.gguf.families.granite import (
    GRANITE,
    GraniteKeys,
    granite_settings,
    restore_granite,
)
from infc.compiler.frontend.gguf.families.routers import ONLY_SIGMOID, ROUTER_KEYS, routed_experts
from infc.compiler.frontend.gguf.hyperparameters import Count, Hyperparameters, MetadataGroup, Settings, Size

_SHARED_LENGTH = "expert_shared_feed_forward_length"


class _MambaKeys(MetadataGroup):
    taps: Size = Field(alias="ssm.conv_kernel")
    state: Size = Field(alias="ssm.state_size")
    groups: Size = Field(alias="ssm.group_count")
    heads: Size = Field(alias="ssm.time_step_rank")
    inner: Size = Field(alias="ssm.inner_size")


def _mamba(hparams: Hyperparameters) -> _MambaKeys:
    own = hparams.group(_MambaKeys)
    if own.heads % own.groups or own.inner % own.heads:
        hparams.mismatch("has counts of recurrent heads that do not fit each other or ssm.inner_size")
    return own


def _grouped_norm(tensors: Tensors, name: str, groups: int) -> WeightSource:
    """A file has a row for each group of Mamba2's norm."""
    [size] = tensors.shape(name)
    return tensors.take(name, (size,), stored=(groups, size // groups))


class _NemotronKeys(MetadataGroup):
    moe_latent_size: Count = 0


def _nemotron_h(hparams: Hyperparameters, common: Settings) -> Settings:
    """A layer is one mixer or one MLP, by which of its sizes is not 0."""
    own, lengths = _mamba(hparams), hparams.by_layer("feed_forward_length", hparams.feed_forward_lengths)
    mixers, mlp = hparams.mixers("linear_attention"), "moe" if hparams.experts else "mlp"
    settings = {
        "model_type": "nemotron_h",
        "layers_block_type": [
            mlp if length else mixer for length, mixer in zip(lengths, mixers, strict=True)
        ],
        "layer_norm_epsilon": hparams.rms_epsilon,
        "mlp_bias": hparams.has("ffn_down.bias"),
        "conv_kernel": own.taps,
        "use_conv_bias": hparams.has("ssm_conv1d.bias"),
        "ssm_state_size": own.state,
        "n_groups": own.groups,
        "mamba_num_heads": own.heads,
        "mamba_head_dim": own.inner // own.heads,
    }
    if not hparams.experts:
        return settings
    return (settings | routed_experts(hparams)) | {
        "moe_shared_expert_intermediate_size": hparams.required(_SHARED_LENGTH, hparams.shared_expert_length),
        "moe_latent_size": hparams.group(_NemotronKeys).moe_latent_size or None,
    }


def _restore_nemotron_h(tensors: Tensors, name: str) -> WeightSource:
    if layer_word(name) == "ssm_norm":
        return _grouped_norm(tensors, name, tensors.settings["n_groups"])
    return restore_rotated_halves(tensors, name)


def _granite_hybrid(hparams: Hyperparameters, common: Settings) -> Settings:
    own, shared = (
        _mamba(hparams),
        hparams.shared_expert_length if hparams.experts else common["intermediate_size"],
    )
    if own.inner % hparams.embedding_length:
        hparams.refuse("has an ssm.inner_size that is no multiple of its width")
    return granite_settings(hparams) | {
        "model_type": "granitemoehybrid",
        "layer_types": hparams.mixers("linear_attention"),
        "position_embedding_type": "rope" if hparams.group(GraniteKeys).rotates else "nope",
        "shared_intermediate_size": hparams.required(_SHARED_LENGTH, shared),
        "mamba_d_conv": own.taps,
        "mamba_conv_bias": hparams.has("ssm_conv1d.bias"),
        "mamba_d_state": own.state,
        "mamba_n_groups": own.groups,
        "mamba_n_heads": own.heads,
        "mamba_d_head": own.inner // own.heads,
        "mamba_expand": own.inner // hparams.embedding_length,
    }


def _restore_granite_hybrid(tensors: Tensors, name: str) -> WeightSource:
    if layer_word(name) == "ssm_norm":
        return _grouped_norm(tensors, name, tensors.settings["mamba_n_groups"])
    return restore_granite(tensors, name)


class _ConvolutionKeys(MetadataGroup):
    taps: Size = Field(alias="shortconv.l_cache")


def _lfm2(hparams: Hyperparameters, common: Settings) -> Settings:
    if not all(hparams.feed_forward_lengths):
        hparams.refuse("has layers with no MLP")
    return {
        "model_type": "lfm2",
        "layer_types": hparams.mixers("conv"),
        "norm_eps": hparams.rms_epsilon,
        "conv_L_cache": hparams.group(_ConvolutionKeys).taps,
        # The file has the MLP's size after that adjustment.
        "block_auto_adjust_ff_dim": False,
    }


_NEMOTRON_H = Family(
    _nemotron_h,
    rope=None,
    layers="hybrid",
    applied=ROUTER_KEYS,
    harmless=ONLY_SIGMOID | {"hidden_activation": ("relu2",), "attention.rope_pattern": (0,)},
    renamed={
        "norm": "attn_norm",
        "mixer.A_log": "ssm_a",
        "mixer.D": "ssm_d",
        "mixer.dt_bias": "ssm_dt.bias",
        "mixer.conv1d": "ssm_conv1d",
        "mixer.norm": "ssm_norm",
        "mixer.o_proj": "attn_output",
        "mixer.gate": "ffn_gate_inp",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
        **{f"mixer.{part}_proj": f"ssm_{part}" for part in ("in", "out")},
        **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"mixer.{part}_proj": f"ffn_{part}" for part in ("up", "down")},
        **{f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
    },
    restore=_restore_nemotron_h,
)
FAMILIES = {
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": replace(_NEMOTRON_H, experts="always"),
    "granitehybrid": replace(
        GRANITE,
        configure=_granite_hybrid,
        layers="hybrid",
        harmless=FIXED_ROPE_PATTERN,
        renamed={**GRANITE.renamed, "mamba.dt_bias": "ssm_dt.bias"},
        restore=_restore_granite_hybrid,
    ),
    "lfm2": Family(_lfm2, layers="hybrid"),
}
