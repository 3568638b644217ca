"""Granite, dense or with experts: a Llama with factors on its embedding, scores, residuals and logits."""

from dataclasses import replace

from pydantic import Field

from infc.artifact.schema.sources import WeightSource
from infc.compiler.frontend.gguf.families.family import Family, Tensors, layer_word, restore_rotated_halves
from infc.compiler.frontend.gguf.families.llama import biases
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, MetadataGroup, Settings


class GraniteKeys(MetadataGroup):
    """A factor of 0 is not applied."""

    embedding_scale: float = 0
    residual_scale: float = 0
    logit_scale: float = 0
    score_scale: float = Field(0, alias="attention.scale")
    rotates: bool = Field(True, alias="rope.scaling.finetuned")


def granite_settings(hparams: Hyperparameters) -> Settings:
    own = hparams.group(GraniteKeys)
    return biases(hparams) | {
        "embedding_multiplier": own.embedding_scale or 1.0,
        "residual_multiplier": own.residual_scale or 1.0,
        "logits_scaling": own.logit_scale or 1.0,
        "attention_multiplier": own.score_scale or hparams.head_width**-0.5,
        "num_local_experts": hparams.experts,
        "num_experts_per_tok": hparams.experts_used,
        "shared_intermediate_size": hparams.shared_expert_length,
    }


def _granite(hparams: Hyperparameters, common: Settings) -> Settings:
    with_experts = "granitemoeshared" if hparams.shared_expert_length else "granitemoe"
    return granite_settings(hparams) | {"model_type": with_experts if hparams.experts else "granite"}


def restore_granite(tensors: Tensors, name: str) -> WeightSource:
    """The shared MLP has its gate and up in one matrix. With no experts beside it, a file has it as the plain MLP."""
    if not (word := layer_word(name)).endswith("_shexp"):
        return restore_rotated_halves(tensors, name)
    stored = name if tensors.settings["num_local_experts"] else name.replace("_shexp", "")
    if word == "ffn_down_shexp":
        return tensors.take(stored, tensors.shape(name))
    return tensors.join([stored.replace("gate_up", part) for part in ("gate", "up")], tensors.shape(name))


GRANITE = Family(
    _granite,
    experts="optional",
    applied=("embedding_scale", "residual_scale", "logit_scale", "attention.scale"),
    harmless={"rope.scaling.finetuned": (True,)},
    renamed={
        "block_sparse_moe.router": "ffn_gate_inp",
        "shared_mlp.input_linear": "ffn_gate_up_shexp",
        "shared_mlp.output_linear": "ffn_down_shexp",
    },
    restore=restore_granite,
)
FAMILIES = {"granite": GRANITE, "granitemoe": replace(GRANITE, experts="always")}
