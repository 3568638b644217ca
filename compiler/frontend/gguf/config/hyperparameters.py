"""The settings that a GGUF file declares for its architecture, and the errors for those that will not do."""

from collections.abc import Sequence
from typing import Annotated, Literal, NoReturn, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
)

from infc.compiler.frontend.gguf.files.header import RECONVERT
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
    block_count: Size
    draft_layers: Count = Field(0, alias="nextn_predict_layers")
    """The last of the blocks, which are no part of the model."""
    context_length: Size
    embedding_length: Size
    feed_forward_lengths: Sizes = Field([0], alias="feed_forward_length")
    experts: Count = Field(0, alias="expert_count")
    choices: Count = Field(0, alias="expert_used_count")
    expert_length: Count = Field(0, alias="expert_feed_forward_length")
    shared_expert_length: Count = Field(0, alias="expert_shared_feed_forward_length")
    heads: Size = Field(alias="attention.head_count")
    kv_heads: Sizes = Field([0], alias="attention.head_count_kv")
    key_length: Size | None = Field(None, alias="attention.key_length")
    value_length: Size | None = Field(None, alias="attention.value_length")
    causal: bool = Field(True, alias="attention.causal")
    rms_epsilon: PositiveFloat | None = Field(None, alias="attention.layer_norm_rms_epsilon")
    epsilon: PositiveFloat | None = Field(None, alias="attention.layer_norm_epsilon")
    window: NonNegativeInt = Field(0, alias="attention.sliding_window")
    windowed: list[bool] | Count | None = Field(None, alias="attention.sliding_window_pattern")
    """For each layer, or a period whose last layer has no window. With a period of 0, every layer has one."""
    score_cap: NonNegativeFloat = Field(50, alias="attn_logit_softcapping")
    logit_cap: NonNegativeFloat | None = Field(None, alias="final_logit_softcapping")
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


def refuse(contents: GgufModel, feature: str) -> NoReturn:
    raise InfcError(
        f"{contents.label} {feature}, which infc does not compile. From GGUF it takes the architectures "
        f"{', '.join(ARCHITECTURES)}. For another model, give its safetensors checkpoint."
    )


def mismatch(contents: GgufModel, cause: str) -> NoReturn:
    raise InfcError(f"{contents.label} {cause}. {RECONVERT}")


def by_layer(contents: GgufModel, found: Hyperparameters, key: str, items: Sequence[_Item]) -> list[_Item]:
    if len(items) not in (1, found.layers, found.block_count):
        mismatch(contents, f"has {len(items)} values in {key} for {found.layers} layers")
    return list(items) * found.layers if len(items) == 1 else list(items[: found.layers])


def layer_types(
    contents: GgufModel, found: Hyperparameters, key: str, pattern: Sequence[bool] | int, kind: str
) -> list[str]:
    """The pattern marks the layers of this kind, or is a period whose last layer has full attention."""
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern > 0 for layer in range(found.layers)]
    return [kind if marked else "full_attention" for marked in by_layer(contents, found, key, pattern)]


def windows(contents: GgufModel, found: Hyperparameters, usual: Sequence[bool] | int, size: int) -> list[str]:
    stated = [True] if found.windowed == 0 else found.windowed
    pattern = (stated or usual) if size else [False]
    return layer_types(contents, found, "attention.sliding_window_pattern", pattern, "sliding_attention")
