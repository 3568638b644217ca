"""Reads adapter_config.json, and refuses the settings under which an adapter is more than `B @ A`."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, StrictBool

from infc.compiler.frontend.config_files import pattern_matches, read_json, validate
from infc.errors import InfcError

ADAPTER_CONFIG = "adapter_config.json"
MERGE = "Merge it into its base with PEFT's merge_and_unload(), and compile the merged model."
_RETRAIN = "Train a plain LoRA adapter in its place."
_REFUSED = {
    "use_dora": ("is a DoRA adapter", MERGE),
    "lora_bias": ("has trained biases", MERGE),
    "target_parameters": ("adapts routed experts or other bare parameters", MERGE),
    "trainable_token_indices": ("has trained token embeddings", MERGE),
    "layer_replication": ("repeats layers of its base", MERGE),
    "use_bdlora": ("is a block-diagonal adapter", MERGE),
    "kasa_config": ("is a KaSA adapter", MERGE),
    "velora_config": ("is a VeLoRA adapter", MERGE),
    "monteclora_config": ("is a MonteCLoRA adapter", MERGE),
    "use_qalora": ("is a QA-LoRA adapter", _RETRAIN),
    "alora_invocation_tokens": ("starts to act in mid-prompt", _RETRAIN),
    "arrow_config": ("routes among other adapters", "Give each of those its own --lora."),
}
_KEEP_THE_BASE = "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"
# They bear on training or bookkeeping. A and B lie the same way whatever `fan_in_fan_out` is.
_WITHOUT_EFFECT = re.compile(
    r"auto_mapping|task_type|revision|inference_mode|peft_version|lora_dropout|fan_in_fan_out|merge_weights"
    r"|layers_pattern|megatron_\w+|qalora_group_size|(loftq|eva|corda|astra|lora_ga|runtime)_config|unsloth_\w+"
    r"|lorap_\w+|lora_dtype|loraplus_\w+|base_model_class|parent_library"
    r"|_\w+|\w+_version|model_type|architectures|(torch_)?dtype|(adapter_)?name|training_\w+"
    r"|description|metadata|notes?|comments?|remarks"
)
_BITSANDBYTES = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)
_Rank = Annotated[int, Field(ge=1)]
_Setting = TypeVar("_Setting")


class AdapterConfig(BaseModel):
    """The settings of adapter_config.json, with PEFT's defaults."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False, defer_build=True)

    peft_type: str
    base_model_name_or_path: str | None = None
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: StrictBool | None = None
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    ensure_weight_tying: StrictBool | None = None
    modules_to_save: list[str] | None = None
    bias: str | None = None
    init_lora_weights: StrictBool | str | None = True
    _file: Path = PrivateAttr()

    @property
    def original_base(self) -> str:
        """The base's name, without the suffix of the 4-bit copy that QLoRA trains on."""
        return _BITSANDBYTES.sub("", (self.base_model_name_or_path or "").rstrip("/"))

    def rank(self, module: str) -> int:
        return self._first_match(self.rank_pattern, module, self.r)

    def scaling(self, module: str) -> float:
        alpha, rank = self._first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def selects(self, module: str) -> bool:
        """Whether PEFT would give this module an adapter."""
        targets, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and self._lists(self.exclude_modules, module):
            return False
        if targets in (None, "all-linear") or (self.ensure_weight_tying and not re.search(r"\.\d", module)):
            return True
        if not self._lists(targets or [], module):
            return False
        if isinstance(targets, str) or module in (targets or []) or layers in (None, []):
            return True
        layer = next((int(word) for word in module.split(".") if word.isdecimal()), None)
        return layer in (layers if isinstance(layers, list) else [layers])

    def saves_whole(self, module: str) -> bool:
        return any(f"{name}." in f"{module}." for name in self.modules_to_save or ())

    def _lists(self, modules: list[str] | str, module: str) -> bool:
        if isinstance(modules, str):
            return pattern_matches(modules, module, self._file, whole=True)
        return any(f".{module}".endswith(f".{ending}") for ending in modules)

    def _first_match(self, patterns: Mapping[str, _Setting] | None, module: str, usual: _Setting) -> _Setting:
        for key, value in (patterns or {}).items():
            if pattern_matches(rf"(.*\.)?({key})", module, self._file, whole=True):
                return value
        return usual


def read_adapter_config(file: Path, label: str) -> AdapterConfig:
    settings = read_json(file)
    if (method := settings.get("peft_type")) is None:
        raise InfcError(f"{file} has no peft_type. Give an adapter that PEFT or Unsloth saved.")
    if method != "LORA":
        raise InfcError(
            f"{label} is of PEFT's method {method!r}, and infc reads only LORA. If the method can be merged, "
            "merge it into its base with merge_and_unload(), and compile the merged model."
        )
    config = validate(
        AdapterConfig,
        settings,
        lambda cause: f"{file} has settings that infc cannot use ({cause}). Mend them.",
    )
    config._file = file
    others = {name: value for name, value in (config.model_extra or {}).items() if value}
    for name, (what, fix) in _REFUSED.items():
        if name in others:
            raise InfcError(f"{label} {what} ({name}), which infc does not read. {fix}")
    if str(config.init_lora_weights or False).lower() not in _KEEP_THE_BASE:
        raise InfcError(
            f"{label} was initialised with {config.init_lora_weights!r}, so it fits only a base that PEFT has "
            "changed. Save it as a plain adapter with save_pretrained(path_initial_model_for_weight_conversion=...), "
            "or merge it into that base with merge_and_unload() and compile the merged model."
        )
    if unknown := [name for name in others if not _WITHOUT_EFFECT.fullmatch(name)]:
        raise InfcError(
            f"{label} has settings that infc does not know: {', '.join(unknown)}. {MERGE} If they bear only on "
            f"training, remove them from {file}."
        )
    return config
