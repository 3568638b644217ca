"""Qwen3-Next and Qwen3.5: their settings, and the orders in which files keep a Gated DeltaNet's heads."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from infc.compiler.frontend.gguf.config.hyperparameters import Hyperparameters, MetadataGroup, Size
from infc.compiler.frontend.gguf.files.model import GgufModel

HYBRIDS = {"qwen3next": "qwen3_next", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}


class _DeltaNetKeys(MetadataGroup):
    taps: Size = Field(alias="ssm.conv_kernel")
    key_width: Size = Field(alias="ssm.state_size")
    key_heads: Size = Field(alias="ssm.group_count")
    value_heads: Size = Field(alias="ssm.time_step_rank")
    values: Size = Field(alias="ssm.inner_size")
    recurrent: list[bool] | None = Field(None, alias="attention.recurrent_layers")
    period: Size = Field(4, alias="full_attention_interval")


def hybrid_config(hparams: Hyperparameters) -> dict[str, Any]:
    model, architecture = hparams.model, hparams.model.architecture
    own = model.section(architecture, _DeltaNetKeys)
    if own.value_heads % own.key_heads or own.values % own.value_heads:
        hparams.mismatch("has counts of recurrent heads that do not fit each other or ssm.inner_size")
    pattern = own.recurrent or own.period
    is_apart = architecture == "qwen3next" and not _can_be_joined(model)
    return {
        # Qwen3.5's layer is Qwen3-Next's with its projections apart, so that each can keep its own type.
        "model_type": HYBRIDS["qwen35moe" if is_apart else architecture],
        "layer_types": hparams.layer_types("attention.recurrent_layers", pattern, "linear_attention"),
        "linear_conv_kernel_dim": own.taps,
        "linear_key_head_dim": own.key_width,
        "linear_value_head_dim": own.values // own.value_heads,
        "linear_num_key_heads": own.key_heads,
        "linear_num_value_heads": own.value_heads,
    }


def _can_be_joined(model: GgufModel) -> bool:
    """Whether one format holds both halves of every input projection. In NVFP4 each has a scale of its own."""
    tensors = model.tensors
    pairs = (
        (tensor, tensors.get(name.replace("attn_gate", "attn_qkv"), tensor))
        for name, tensor in tensors.items()
        if name.endswith(".attn_gate.weight")
    )
    return all(gate.kind == rest.kind != "NVFP4" for gate, rest in pairs)


@dataclass(frozen=True)
class DeltaNetHeads:
    """A Gated DeltaNet's sizes. Each method gives the file's index for each row or column of transformers' matrix."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "DeltaNetHeads":
        names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
        return cls(*(settings[f"linear_{name}"] for name in names))

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_width

    @property
    def values(self) -> int:
        return self.value_heads * self.value_width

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
