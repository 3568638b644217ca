"""Reads the settings that a GGUF file declares, which llama.cpp calls `hparams`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, PositiveFloat

from infc.compiler.frontend.config_files import AS_LIST
from infc.compiler.frontend.gguf.model import GgufModel
from infc.errors import InfcError

Settings = dict[str, Any]
"""As config.json would have them."""
EMBEDDING = "token_embd.weight"
UNEVEN = "layers of different sizes are not supported"
_Item = TypeVar("_Item")


def same_in_every_layer(value: object) -> object:
    if not isinstance(value, list):
        return value
    if not value or value.count(value[0]) < len(value):
        raise ValueError(UNEVEN)
    return value[0]


Size = Annotated[int, BeforeValidator(same_in_every_layer), Field(gt=0, le=1 << 24)]
Count = Annotated[int, BeforeValidator(same_in_every_layer), Field(ge=0, le=1 << 24)]
Sizes = Annotated[list[Count], AS_LIST, Field(min_length=1)]
"""One for each layer, or one for all."""


class MetadataGroup(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


_Group = TypeVar("_Group", bound=MetadataGroup)


class Hyperparameters(MetadataGroup):
    """The keys that most architectures share. What a file leaves out has the value that llama.cpp assumes."""

    model: InstanceOf[GgufModel]
    block_count: Size
    draft_layers: Count = Field(0, alias="nextn_predict_layers")
    """The last of the blocks, which are no part of the model."""
    context_length: Size
    embedding_length: Size
    feed_forward_lengths: Sizes = Field([0], alias="feed_forward_length")
    experts: Count = Field(0, alias="expert_count")
    experts_used: Count = Field(0, alias="expert_used_count")
    expert_length: Count = Field(0, alias="expert_feed_forward_length")
    shared_expert_length: Count = Field(0, alias="expert_shared_feed_forward_length")
    heads: Size = Field(alias="attention.head_count")
    kv_heads: Sizes = Field([0], alias="attention.head_count_kv")
    key_length: Size | None = Field(None, alias="attention.key_length")
    value_length: Size | None = Field(None, alias="attention.value_length")
    causal: bool = Field(True, alias="attention.causal")
    rms_epsilon: PositiveFloat | None = Field(None, alias="attention.layer_norm_rms_epsilon")
    epsilon: PositiveFloat | None = Field(None, alias="attention.layer_norm_epsilon")
    window: int = Field(0, ge=0, alias="attention.sliding_window")
    windowed: list[bool] | Count | None = Field(None, alias="attention.sliding_window_pattern")
    """For each layer, or a period whose last layer has no window. With a period of 0, every layer has one."""
    score_cap: float = Field(50, ge=0, alias="attn_logit_softcapping")
    logit_cap: float | None = Field(None, ge=0, alias="final_logit_softcapping")
    rotated: Count | None = Field(None, alias="rope.dimension_count")
    theta: PositiveFloat = Field(10_000, alias="rope.freq_base")
    window_theta: PositiveFloat | None = Field(None, alias="rope.freq_base_swa")
    scaling: Literal["none", "linear", "yarn", "longrope"] = Field("linear", alias="rope.scaling.type")
    factor: float = Field(0, ge=0, alias="rope.scaling.factor")
    old_factor: float = Field(0, ge=0, alias="rope.scale_linear")
    trained: Size | None = Field(None, alias="rope.scaling.original_context_length")
    gain: PositiveFloat = Field(1, alias="rope.scaling.attn_factor")
    yarn_log_multiplier: float = Field(0, alias="rope.scaling.yarn_log_multiplier")
    beta_fast: PositiveFloat = Field(32, alias="rope.scaling.yarn_beta_fast")
    beta_slow: PositiveFloat = Field(1, alias="rope.scaling.yarn_beta_slow")
    truncates: bool | None = Field(None, alias="rope.scaling.yarn_truncate")

    @property
    def layers(self) -> int:
        return self.block_count - self.draft_layers

    @property
    def head_width(self) -> int:
        return self.key_length or self.embedding_length // self.heads

    def group(self, schema: type[_Group]) -> _Group:
        """Parse further keys of the file's architecture."""
        return self.model.section(self.model.architecture, schema)

    def has(self, *tensors: str) -> bool:
        """Whether any layer has one of these tensors, which are named without their layer."""
        names = (f"blk.{layer}.{tensor}" for layer in range(self.layers) for tensor in tensors)
        return any(name in self.model.tensors for name in names)

    @property
    def has_query_bias(self) -> bool:
        return self.has("attn_q.bias", "attn_qkv.bias")

    def required(self, key: str, value: _Item | None) -> _Item:
        """The value of a key that other architectures may leave out."""
        if not value:
            self.mismatch(f"lacks {self.model.architecture}.{key}")
        return value

    def refuse(self, feature: str) -> NoReturn:
        raise InfcError(
            f"{self.model.label} {feature}, which infc does not compile from GGUF. Give the model's safetensors "
            "checkpoint."
        )

    def mismatch(self, cause: str) -> NoReturn:
        self.model.mismatch(cause)

    def by_layer(self, key: str, items: Sequence[_Item]) -> list[_Item]:
        if len(items) not in (1, self.layers, self.block_count):
            self.mismatch(f"has {len(items)} values in {key} for {self.layers} layers")
        return list(items) * self.layers if len(items) == 1 else list(items[: self.layers])

    def layer_types(self, key: str, pattern: Sequence[bool] | int, kind: str) -> list[str]:
        """transformers' `layer_types`, from a flag for each layer, or a period whose last has full attention."""
        if isinstance(pattern, int):
            pattern = [(layer + 1) % pattern > 0 for layer in range(self.layers)]
        return [kind if marked else "full_attention" for marked in self.by_layer(key, pattern)]

    def windows(self, usual: Sequence[bool] | int, size: int) -> list[str]:
        """The layer types for a window of this size, by the file's pattern or else the usual one."""
        stated = [True] if self.windowed == 0 else self.windowed
        pattern = (stated or usual) if size else [False]
        return self.layer_types("attention.sliding_window_pattern", pattern, "sliding_attention")

    def mixers(self, recurrent: str) -> list[str]:
        """The layer types of a hybrid, whose recurrent layers have no heads for keys and values."""
        key = "attention.head_count_kv"
        return self.layer_types(key, [not count for count in self.kv_heads], recurrent)
