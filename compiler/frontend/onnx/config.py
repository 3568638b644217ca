"""What genai_config.json and config.json say about the graph beside them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from infc.compiler.frontend.config_files import found_at, read_json, validate
from infc.compiler.frontend.onnx.files import CONFIGS, text_folders
from infc.compiler.frontend.text_files import stored_generation_config
from infc.compiler.frontend.torch.meta_model import construct_config
from infc.errors import InfcError

_WINDOW_KEYS = (
    *("sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern"),
    *("layer_types", "num_hidden_layers"),
)


@dataclass(frozen=True)
class SlidingWindow:
    size: int
    layers: tuple[int, ...] | None = None
    """The layers that have it. None stands for all, and an empty tuple for some that the files do not name."""


class _GenaiWindow(BaseModel):
    window_size: int = 0
    layers: tuple[NonNegativeInt, ...] | None = None
    slide_inputs: bool = False
    """Whether the size is that of the chunks of a prefill, and no limit on attention."""


class SharedTensor(BaseModel):
    name: str
    data_file: str
    offset: int = 0


class OnnxConfig(BaseModel):
    """The settings of both files. Those of genai_config.json lie under `model` and `search`."""

    architecture: str | None = found_at("model_type", "model.type")
    context: PositiveInt | None = found_at("model.context_length", "max_position_embeddings", "n_positions")
    vocabulary: PositiveInt | None = found_at("model.vocab_size", "vocab_size")
    layers: PositiveInt | None = found_at("model.decoder.num_hidden_layers", "num_hidden_layers")
    genai_stops: int | list[int] | None = found_at("model.eos_token_id")
    config_stops: int | list[int] | None = found_at("eos_token_id")
    head_width: int | None = found_at("model.decoder.head_size", "head_dim")
    rope: str | None = found_at("rope_parameters.rope_type", "rope_scaling.rope_type", "rope_scaling.type")
    trained_context: PositiveInt | None = found_at("original_max_position_embeddings")
    genai_window: _GenaiWindow | None = found_at("model.decoder.sliding_window")
    window_keys: dict[str, Any] = {}
    """Those of config.json."""
    inputs: dict[str, str] = found_at("model.decoder.inputs", default={})
    """The graph's name for each input that genai knows."""
    logits: str = found_at("model.decoder.outputs.logits", default="logits")
    shared_tensors: list[SharedTensor] = found_at("model.decoder.shared_initializers", default=[])
    tokenizer_dir: str = found_at("model.tokenizer_dir", default="")
    search: dict[str, Any] = {}

    def text_config(self) -> Any:
        """A config for loading the tokenizer, whose class the model's type can decide."""
        config = self._config({}) or transformers.PreTrainedConfig()
        config.eos_token_id = self.config_stops
        return config

    def generation(self, folder: Path) -> tuple[dict[str, Any], Path]:
        """The generation config of a folder, under what genai_config.json says, and the file to name in errors."""
        stored, file = stored_generation_config(folder)
        if self.genai_stops is not None:
            declared = self.genai_stops, stored.get("eos_token_id")
            lists = (each if isinstance(each, list) else [each] for each in declared)
            stored["eos_token_id"] = [token for each in lists for token in each]
        if not self.search:
            return stored, file
        # genai samples only if it is told to. Otherwise its files hold fillers, such as a top_k of 1.
        unused = () if self.search.get("do_sample") else ("top_k", "top_p")
        given = {name: value for name, value in self.search.items() if value is not None}
        search = {name: value for name, value in given.items() if name not in unused}
        if search.get("top_p") == 0:
            search["top_p"] = 1
        return stored | {"do_sample": False} | search, folder / CONFIGS[1]

    def window(self) -> SlidingWindow | None:
        """The sliding window that the files state, which the graph may lack."""
        usual = self._config({})
        if (genai := self.genai_window) and genai.window_size > 0 and not genai.slide_inputs:
            # genai's builder lists no layers for a model whose layers are all alike.
            is_unclear = genai.layers == () and hasattr(usual, "layer_types")
            return SlidingWindow(genai.window_size, () if is_unclear else genai.layers or None)
        keys = self.window_keys
        if not keys.get("sliding_window") or (usual and not hasattr(usual, "sliding_window")):
            return None
        if config := self._config(keys):
            keys = {name: getattr(config, name, None) for name in ("sliding_window", "layer_types")}
        size, kinds = keys["sliding_window"], keys.get("layer_types")
        if not isinstance(size, int) or size <= 0 or keys.get("use_sliding_window") is False:
            return None
        if not isinstance(kinds, list):
            is_unclear = "max_window_layers" in keys or "sliding_window_pattern" in keys
            return SlidingWindow(size, () if is_unclear else None)
        layers = tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
        return SlidingWindow(size, layers) if layers else None

    def _config(self, keys: dict[str, Any]) -> Any:
        """transformers' config with these settings, or None if it does not know the model's type."""
        if self.architecture is None or self.architecture not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return None
        return construct_config(self.architecture, keys, "config.json")


def read_onnx_config(folder: Path) -> OnnxConfig:
    paths = [place / name for place in text_folders(folder) for name in CONFIGS if (place / name).is_file()]
    stated = {key: value for path in paths[::-1] for key, value in read_json(path).items()}
    if isinstance(inner := stated.get("text_config"), dict):
        stated |= inner
    stated["window_keys"] = {key: stated[key] for key in _WINDOW_KEYS if key in stated}
    files = " or ".join(map(str, paths))
    config = validate(OnnxConfig, stated, lambda cause: f"{files} is damaged: {cause}. Mend it.")
    if Path(config.tokenizer_dir) != Path():
        raise InfcError(
            f"The genai_config.json of {folder} keeps the tokenizer in {config.tokenizer_dir!r}. Copy its files "
            "beside the model, and remove model.tokenizer_dir."
        )
    return config
