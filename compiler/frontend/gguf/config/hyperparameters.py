"""The settings that a GGUF file declares for its architecture, which llama.cpp calls `hparams`."""

from collections.abc import Sequence
from typing import Annotated, Literal, NoReturn, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, PositiveFloat

from infc.compiler.frontend.gguf.files.model import GgufModel
from infc.errors import InfcError

ARCHITECTURES = (
    *("llama", "qwen2", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe"),
    *("gemma2", "gemma3", "gemma4", "gpt-oss", "phi3", "gpt2"),
)
UNEVEN = "layers of different sizes are not supported"
_Item = TypeVar("_Item")


def _same_in_every_layer(value: object) -> object:
    if not isinstance(value, list):
        return value
    if not value or value.count(value[0]) < len(value):
        raise ValueError(UNEVEN)
    return value[0]


Size = Annotated[int, BeforeValidator(_same_in_every_layer), Field(gt=0, le=1 << 24)]
Count = Annotated[int, BeforeValidator(_same_in_every_layer), Field(ge=0, le=1 << 24)]
Sizes = Annotated[
    list[Count],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    Field(min_length=1),
]
"""One for each layer, or one for all."""


class MetadataGroup(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Hyperparameters(MetadataGroup):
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
    rotated: Size | None = Field(None, alias="rope.dimension_count")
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

    def refuse(self, feature: str) -> NoReturn:
        refuse(self.model, feature)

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


def refuse(model: GgufModel, feature: str) -> NoReturn:
    raise InfcError(
        f"{model.label} {feature}, which infc does not compile. From GGUF it takes the architectures "
        f"{', '.join(ARCHITECTURES)}. For another model, give its safetensors checkpoint."
    )
