"""Reads the settings that a GGUF file declares, which llama.cpp calls `hparams`, and refuses those that infc lacks."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, PositiveFloat

from infc.compiler.frontend.config_files import AS_LIST
from infc.compiler.frontend.gguf.model import GgufModel, abbreviate
from infc.errors import InfcError

ARCHITECTURES = (
    *("llama", "qwen2", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe"),
    *("gemma2", "gemma3", "gemma4", "gpt-oss", "phi3", "gpt2"),
)
EMBEDDING = "token_embd.weight"
_WITH_EXPERTS = "qwen3moe", "qwen3next", "qwen35moe", "gpt-oss"
_MAY_HAVE_EXPERTS = "llama", "gemma4"
UNEVEN = "layers of different sizes are not supported"
_Item = TypeVar("_Item")
_GEMMAS = "gemma2", "gemma3", "gemma4"
_SWA_WIDTHS = "attention.key_length_swa", "attention.value_length_swa"
_APPLIED = {
    "attention.sliding_window": ("llama", "qwen2", "qwen3", "phi3", "gpt-oss", *_GEMMAS),
    "attn_logit_softcapping": ("gemma2",),
    "final_logit_softcapping": _GEMMAS,
    "rope.freq_base_swa": ("gemma3", "gemma4"),
    **dict.fromkeys(["attention.shared_kv_layers", "rope.dimension_count_swa", *_SWA_WIDTHS], ("gemma4",)),
}
"""The architectures for which a key is applied."""
_FACTORS = (
    *("logit_scale", "residual_scale", "attention.output_scale", "attention.value_scale"),
    *("expert_weights_scale", "expert_group_count", "rope.scaling.alpha", "num_loops"),
)
_SWITCHES = (
    *("attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"),
    *("attn_logit_softcapping", "final_logit_softcapping", "router_logit_softcapping"),
    *("swiglu_clamp_shexp", "swin_norm", "attention.shared_kv_layers"),
)


def _same_in_every_layer(value: object) -> object:
    if not isinstance(value, list):
        return value
    if not value or value.count(value[0]) < len(value):
        raise ValueError(UNEVEN)
    return value[0]


Size = Annotated[int, BeforeValidator(_same_in_every_layer), Field(gt=0, le=1 << 24)]
Count = Annotated[int, BeforeValidator(_same_in_every_layer), Field(ge=0, le=1 << 24)]
Sizes = Annotated[list[Count], AS_LIST, Field(min_length=1)]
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
        _refuse(self.model, feature)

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

    def refuse_unsupported_keys(self, settings: dict[str, Any]) -> None:
        """Refuse the keys that would change the answers, and that the model of `settings` does not apply.

        Keys of no known meaning are ignored, as llama.cpp ignores them.
        """
        model, architecture = self.model, self.model.architecture
        stated = []
        for key, harmless in _harmless_values(self, settings).items():
            value = model.metadata.get(f"{architecture}.{key}", [])
            items = value if isinstance(value, list) else [value]
            is_harmless = all(_is_among(item, harmless) for item in items)
            if architecture not in _APPLIED.get(key, ()) and not is_harmless:
                stated.append(f"{architecture}.{key} = {value}")
        if stated:
            model.mismatch(
                f"has {abbreviate(stated)}, which infc does not apply to a {architecture} model. Ignoring that would "
                "change its answers"
            )


def read_hyperparameters(model: GgufModel) -> Hyperparameters:
    if problem := model.side_file_problem():
        raise InfcError(problem)
    if (architecture := model.architecture) not in ARCHITECTURES:
        _refuse(model, f"has the architecture {architecture[:80]!r}")
    if "prism.hadamard.version" in model.metadata:
        _refuse(model, "has weights with a Hadamard transform folded in")
    hparams = model.section(architecture, Hyperparameters, model=model)
    _check_sizes(hparams)
    _check_experts(hparams)
    return hparams


def _check_sizes(hparams: Hyperparameters) -> None:
    tensors, architecture = hparams.model.tensors, hparams.model.architecture
    if not hparams.causal:
        hparams.refuse("has attention that is not causal")
    if EMBEDDING not in tensors or tensors[EMBEDDING].shape[1:] != (hparams.embedding_length,):
        hparams.mismatch(f"lacks the tensor {EMBEDDING} with {hparams.embedding_length} columns")
    if not 0 < hparams.layers >= hparams.draft_layers:
        hparams.mismatch(f"declares {hparams.draft_layers} of its {hparams.block_count} layers to be drafts")
    layers = {match[0] for name in tensors if (match := re.match(r"blk\.\d+\.", name))}
    if len(layers) < hparams.layers:
        hparams.mismatch(f"declares {hparams.layers} layers, and has tensors for {len(layers)}")
    is_uneven = len(set(hparams.feed_forward_lengths)) > 1 or len(set(hparams.kv_heads)) > 1
    if is_uneven and architecture != "gemma4":
        hparams.mismatch(f"has unusable {architecture} metadata: {UNEVEN}")
    if not hparams.head_width or any(hparams.heads % (count or hparams.heads) for count in hparams.kv_heads):
        hparams.mismatch("has head counts that do not fit each other or its width")
    if not hparams.feed_forward_lengths[0] and architecture not in _WITH_EXPERTS:
        hparams.mismatch(f"lacks {architecture}.feed_forward_length")


def _check_experts(hparams: Hyperparameters) -> None:
    architecture = hparams.model.architecture
    if not hparams.experts and architecture not in _WITH_EXPERTS:
        return
    if architecture not in _WITH_EXPERTS + _MAY_HAVE_EXPERTS:
        hparams.refuse(f"is a {architecture} model with {hparams.experts} experts")
    if not 0 < hparams.experts_used <= hparams.experts:
        hparams.mismatch(f"chooses {hparams.experts_used} of its {hparams.experts} experts")
    if not hparams.expert_length and architecture != "llama":
        hparams.mismatch(f"lacks {architecture}.expert_feed_forward_length")
    has_shared_length = hparams.shared_expert_length or hparams.feed_forward_lengths[0]
    if architecture in ("qwen3next", "qwen35moe") and not has_shared_length:
        hparams.mismatch(f"lacks {architecture}.expert_shared_feed_forward_length")


def _harmless_values(hparams: Hyperparameters, settings: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    """For each key, the values that say what infc does anyway."""
    architecture = hparams.model.architecture
    width = 1 if architecture == "gemma4" else settings.get("query_pre_attn_scalar", hparams.head_width)
    gelus = "gelu_pytorch_tanh", "gelu_new", "gelu", "geglu"
    values: dict[str, tuple[Any, ...]] = dict.fromkeys(_FACTORS, (0, 1)) | dict.fromkeys(_SWITCHES, (0,))
    values |= {
        "attention.scale": (0, width**-0.5),
        "attention.sliding_window": (0, max(hparams.window, hparams.context_length)),
        "attention.rope_pattern": (1,),
        "embedding_scale": (0, hparams.embedding_length**0.5 if architecture in _GEMMAS else 1),
        "hidden_activation": gelus if architecture in (*_GEMMAS, "gpt2") else ("silu", "swiglu"),
        "swiglu_clamp_exp": (0, 7) if architecture == "gpt-oss" else (0,),
        "rope.scaling.yarn_ext_factor": (-1, 1),
        # Ollama's own spelling, in files that have other faults too.
        "rope.global.freq_base": (hparams.theta,),
    }
    if hparams.experts:
        # 1 and 3 are a softmax before and after the choice, which are equal once the shares are normalised.
        is_after = architecture == "gpt-oss"
        values |= {"expert_gating_func": (0, 1, 3), "expert_weights_norm": (True, not is_after)}
    if "sliding_attention" in settings.get("layer_types", ()) or settings.get("sliding_window"):
        values |= dict.fromkeys(_SWA_WIDTHS, (hparams.head_width,))
        values["rope.freq_base_swa"] = (hparams.theta,)
        values["rope.dimension_count_swa"] = (hparams.rotated or hparams.head_width,)
    return values


def _is_among(value: Any, values: tuple[Any, ...]) -> bool:
    """Whether a value is one of these, given that a file rounds its numbers to fp32."""
    is_close = (math.isclose(value, each, rel_tol=1e-6) for each in values if not isinstance(each, str))
    return value in values or (isinstance(value, float) and any(is_close))


def _refuse(model: GgufModel, feature: str) -> NoReturn:
    raise InfcError(
        f"{model.label} {feature}, which infc does not compile. From GGUF it takes the architectures "
        f"{', '.join(ARCHITECTURES)}. For another model, give its safetensors checkpoint."
    )
