"""Qwen3-Next and Qwen3.5, most of whose layers are Gated DeltaNets."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from infc.artifact.schema.sources import Concatenate, WeightSource
from infc.compiler.frontend.gguf.families.family import Family, Tensors, layer_word, without_added_one
from infc.compiler.frontend.gguf.families.qwen import qwen_experts
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, MetadataGroup, Settings, Size
from infc.compiler.frontend.gguf.model import GgufModel
from infc.compiler.frontend.gguf.rope import partial_rope
from infc.weights.checkpoint_reader import permute

_MODEL_TYPES = {"qwen3next": "qwen3_next", "qwen35": "qwen3_5_text"}


class _DeltaNetKeys(MetadataGroup):
    taps: Size = Field(alias="ssm.conv_kernel")
    key_width: Size = Field(alias="ssm.state_size")
    key_heads: Size = Field(alias="ssm.group_count")
    value_heads: Size = Field(alias="ssm.time_step_rank")
    values: Size = Field(alias="ssm.inner_size")
    recurrent: list[bool] | None = Field(None, alias="attention.recurrent_layers")
    period: Size = Field(4, alias="full_attention_interval")


def _hybrid(hparams: Hyperparameters, common: Settings) -> Settings:
    model, architecture, own = hparams.model, hparams.model.architecture, hparams.group(_DeltaNetKeys)
    if own.value_heads % own.key_heads or own.values % own.value_heads:
        hparams.mismatch("has counts of recurrent heads that do not fit each other or ssm.inner_size")
    pattern = own.recurrent or own.period
    is_apart = architecture == "qwen3next" and not _can_be_joined(model)
    return (qwen_experts(hparams, shared=True) if hparams.experts else {}) | {
        # Qwen3.5's layer is Qwen3-Next's with its projections apart, so that each can keep its own type.
        "model_type": _MODEL_TYPES.get("" if is_apart else architecture, "qwen3_5_moe_text"),
        "layer_types": hparams.layer_types("attention.recurrent_layers", pattern, "linear_attention"),
        "linear_conv_kernel_dim": own.taps,
        "linear_key_head_dim": own.key_width,
        "linear_value_head_dim": own.values // own.value_heads,
        "linear_num_key_heads": own.key_heads,
        "linear_num_value_heads": own.value_heads,
    }


def _can_be_joined(model: GgufModel) -> bool:
    """Whether one format holds both halves of every input projection. In NVFP4 each has a scale of its own."""
    gates = (tensor for name, tensor in model.tensors.items() if name.endswith(".attn_gate.weight"))
    pairs = ((gate, model.tensors.get(gate.name.replace("attn_gate", "attn_qkv"), gate)) for gate in gates)
    return all(gate.kind == rest.kind != "NVFP4" for gate, rest in pairs)


class _DeltaNetHeads:
    """A Gated DeltaNet's sizes. Each method gives the file's index for each row or column of transformers' matrix."""

    def __init__(self, settings: Settings) -> None:
        self.key_heads = settings["linear_num_key_heads"]
        self.value_heads = settings["linear_num_value_heads"]
        self.value_width = settings["linear_value_head_dim"]
        self.keys = self.key_heads * settings["linear_key_head_dim"]
        self.values = self.value_heads * self.value_width

    def interleaved(self, width: int, before: int = 0) -> np.ndarray:
        """A Qwen3.5 file has the first value head of every key head, then the second of each, and so on."""
        heads = np.arange(self.value_heads * width).reshape(-1, self.key_heads, width)
        return np.concatenate([np.arange(before), before + heads.swapaxes(0, 1).ravel()])

    def by_key_head(self) -> np.ndarray:
        """A Qwen3-Next file has all the queries, then the keys, values and gates. Its checkpoint goes by key head."""
        sizes = self.keys, self.keys, self.values, self.values
        parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1]))
        return np.hstack([part.reshape(self.key_heads, -1) for part in parts]).ravel()

    def beta_or_alpha(self, which: int) -> np.ndarray:
        """Qwen3-Next's `ssm_ba` has the betas and then the alphas of one key head after another."""
        return np.arange(2 * self.value_heads).reshape(self.key_heads, 2, -1)[:, which].ravel()


def _restore_qwen3_next(tensors: Tensors, name: str) -> WeightSource:
    heads, width, word = _DeltaNetHeads(tensors.settings), tensors.settings["hidden_size"], layer_word(name)
    if word == "ssm_in" and name not in tensors.model.tensors:
        qkv = tensors.take(name.replace(word, "attn_qkv"), (rows := 2 * heads.keys + heads.values, width))
        gate = tensors.take(name.replace(word, "attn_gate"), (heads.values, width))
        return qkv.then(Concatenate(rows=rows, other=gate)).then(permute(heads.by_key_head()))
    if word in ("ssm_beta", "ssm_alpha"):
        both = tensors.take(name.replace(word, "ssm_ba"), (2 * heads.value_heads, width))
        return both.then(permute(heads.beta_or_alpha(int(word == "ssm_alpha"))))
    return without_added_one(tensors.find(name), name)


def _restore_qwen35(tensors: Tensors, name: str) -> WeightSource:
    heads = _DeltaNetHeads(tensors.settings)
    return without_added_one(_with_grouped_heads(tensors.find(name), layer_word(name), heads), name)


def _with_grouped_heads(source: WeightSource, word: str, heads: _DeltaNetHeads) -> WeightSource:
    if heads.key_heads in (1, heads.value_heads):
        return source
    match word:
        case "attn_qkv" | "ssm_conv1d":
            return source.then(permute(heads.interleaved(heads.value_width, before=2 * heads.keys)))
        case "attn_gate" | "ssm_out":
            return source.then(permute(heads.interleaved(heads.value_width), axis=word == "ssm_out"))
        case "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt":
            return source.then(permute(heads.interleaved(1)))
    return source


_QWEN35 = Family(
    _hybrid,
    rope=partial_rope,
    has_draft=True,
    renamed={
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
    },
    restore=_restore_qwen35,
)
FAMILIES = {
    "qwen3next": replace(_QWEN35, experts="always", restore=_restore_qwen3_next),
    "qwen35": _QWEN35,
    "qwen35moe": replace(_QWEN35, experts="always"),
}
