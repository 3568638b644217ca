"""Recognises a drafter's config.json, and checks its settings. It imports neither torch nor transformers."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from infc.compiler.frontend.config_files import validate
from infc.errors import InfcError

Json = Mapping[str, Any]
MAX_BLOCK = 64
KNOWN_DRAFTERS = "--draft takes EAGLE-3, DFlash and DFlash2 drafters, a smaller model, or `builtin`."
_DRAFTER_NAMES = re.compile(r"eagle|dflash|dspark|medusa|speculator", re.IGNORECASE)
_DFLASH_ARCHITECTURES = {"DFlashDraftModel": "dflash", "DFlash2DraftModel": "dflash2"}
_SPECULATORS_NOTES = {
    *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "model_type"),
    *("speculators_config", "speculators_model_type", "speculators_version", "transformer_layer_config"),
    *("has_no_defaults_at_init", "embed_requires_grad", "tie_word_embeddings", "quantization_config"),
    *("base_model_ep_plan", "_name_or_path"),
}
"""The keys of speculators' layout that say nothing of what the drafter computes."""
_Taps = Annotated[list[int], Field(max_length=64)]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    decoder: dict[str, Any]
    """The config of the drafter's own layers."""


class Eagle3Settings(_Settings):
    kind: Literal["eagle3"] = "eagle3"
    eagle_aux_hidden_state_layer_ids: _Taps | None = None
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    # TensorRT Model Optimizer writes these. With other values the drafter is not EAGLE-3.
    use_aux_hidden_state: Literal[True] = True
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    use_mtp_layernorm: Literal[False] = False
    next_layer_regular: Literal[True] = True
    parallel_draft_step: Literal[1] = 1
    parallel_draft_heads_num_layers: Literal[1] = 1

    def taps(self, layers: int) -> list[int]:
        """The layers of a model whose inputs it reads."""
        return self.eagle_aux_hidden_state_layer_ids or [2, layers // 2, layers - 3]


class DFlashSettings(_Settings):
    kind: Literal["dflash"] = "dflash"
    target_layer_ids: Annotated[_Taps, Field(min_length=1)] | None = None
    num_target_layers: PositiveInt | None = None
    mask_token_id: NonNegativeInt
    block_size: int = Field(16, ge=2, le=MAX_BLOCK)
    input_embedding_scale: float = 1
    output_multiplier: float = 1
    final_logit_softcapping: float | None = None
    is_causal: bool | None = None
    """With None, only the layers with a window are causal."""

    def taps(self, layers: int) -> list[int]:
        """The layers of a model whose inputs it reads. Its own numbers are of layers' outputs."""
        own = self.decoder["num_hidden_layers"]
        spread = [round(1 + index * (layers - 4) / max(1, own - 1)) for index in range(own)]
        return [layer + 1 for layer in self.target_layer_ids or (spread if own > 1 else [layers // 2])]


class DFlash2Settings(DFlashSettings):
    kind: Literal["dflash2"] = "dflash2"  # type: ignore[assignment]
    conv_kernel_size: int = Field(ge=1, le=8)
    conv_group_size: PositiveInt
    selector_rank: int = Field(ge=1, le=1024)
    selector_top_k: int = Field(ge=1, le=64)


DrafterSettings = Eagle3Settings | DFlashSettings
_Schema = TypeVar("_Schema", bound=_Settings)


def is_drafter(config: Json) -> bool:
    """Whether a config.json is of a draft that needs a model's hidden states, be it one that infc knows or not."""
    keys = "speculators_model_type", "dflash_config", "eagle_config", "draft_vocab_size"
    return any(key in config for key in keys) or bool(_DRAFTER_NAMES.search(_architecture(config)))


def read_settings(config: Json, file: str) -> DrafterSettings:
    architecture = _architecture(config)
    if kind := config.get("speculators_model_type"):
        if kind != "eagle3":
            raise InfcError(
                f"{file} is of a {str(kind)[:40]!r} drafter in speculators' layout, of which infc reads only "
                f"eagle3. {KNOWN_DRAFTERS}"
            )
        own = {key: value for key, value in config.items() if key not in _SPECULATORS_NOTES}
        return _parse(Eagle3Settings, own, config.get("transformer_layer_config"), file)
    if kind := _DFLASH_ARCHITECTURES.get(architecture):
        schema = DFlash2Settings if kind == "dflash2" else DFlashSettings
        return _parse(schema, _own_keys(schema, config, "dflash_config", file), config, file)
    is_named = bool(re.search(r"eagle3", architecture, re.IGNORECASE))
    if is_named or not (_DRAFTER_NAMES.search(architecture) or "dflash_config" in config):
        return _parse(Eagle3Settings, _own_keys(Eagle3Settings, config, "eagle_config", file), config, file)
    raise InfcError(
        f"{file} is of a {architecture[:80]!r} drafter, which infc does not know. {KNOWN_DRAFTERS}"
    )


def _architecture(config: Json) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _own_keys(schema: type[_Settings], config: Json, group: str, file: str) -> dict[str, Any]:
    """A drafter's keys are in an object of their own, or else among those of its layers."""
    if not isinstance(inner := config.get(group) or {}, dict):
        raise InfcError(f"In {file}, {group} should be an object. Mend it, or download it again.")
    return {key: config[key] for key in schema.model_fields.keys() & config.keys()} | inner


def _parse(schema: type[_Schema], own: Json, decoder: object, file: str) -> _Schema:
    settings = validate(
        schema,
        {**own, "decoder": decoder},
        lambda cause: f"{file} has drafter settings that infc cannot follow: {cause}. {KNOWN_DRAFTERS}",
    )
    kinds = ("llama", "qwen3") if schema is Eagle3Settings else ("qwen3",)
    if (kind := settings.decoder.get("model_type")) not in kinds:
        raise InfcError(
            f"{file} gives the drafter layers of the type {str(kind)[:40]!r}, and infc knows those of "
            f"{' and '.join(kinds)}. Choose another drafter."
        )
    layers = settings.decoder.get("num_hidden_layers")
    if not isinstance(layers, int) or not 0 < layers <= 64:
        raise InfcError(f"{file} should give the drafter's num_hidden_layers, from 1 to 64. Mend it.")
    if isinstance(settings, Eagle3Settings) and settings.norm_before_fc and settings.fc_norm:
        raise InfcError(f"{file} sets both norm_before_fc and fc_norm, which exclude each other. Mend it.")
    return settings
