"""Imports a Hugging Face folder: traces the model of its config.json, and pairs the tensors with the parameters."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from infc.compiler.frontend.config_files import read_json
from infc.compiler.frontend.drafters.settings import is_drafter
from infc.compiler.frontend.huggingface.draft_tensors import as_draft_head
from infc.compiler.frontend.huggingface.quantization import QuantizationConfig
from infc.compiler.frontend.huggingface.quantization_configs import read_quantization
from infc.compiler.frontend.huggingface.safetensors_files import list_tensors
from infc.compiler.frontend.huggingface.weight_finder import WeightFinder
from infc.compiler.frontend.interface import Checkpoint, ImportedModel, ReadOptions
from infc.compiler.frontend.text_files import read_text_files
from infc.compiler.frontend.torch.meta_model import construct_config, meta_model, scale_rope
from infc.compiler.frontend.torch.text_models import generates_text
from infc.compiler.frontend.torch.trace import trace_config
from infc.errors import InfcError, warn

_DECLARED_FORMATS = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}


def import_huggingface(checkpoint: Checkpoint, options: ReadOptions) -> ImportedModel:
    folder = checkpoint.folder.path
    config = text_config(whole := load_config(folder))
    is_multimodal = config is not whole
    quantization = read_quantization(folder) or QuantizationConfig(folder / "config.json", ())
    stored = list_tensors(checkpoint.folder, checkpoint.main) if options.with_weights else {}
    if options.draft_head and options.with_weights:
        stored = as_draft_head(stored, config.num_hidden_layers, checkpoint.name)
    config = scale_rope(config, options.rope_scaling)
    finder = partial(WeightFinder, stored, is_multimodal, quantization, checkpoint.reader())
    if getattr(config, "tie_word_embeddings", False) and (stored or quantization.rules):
        config.tie_word_embeddings = finder(meta_model(config, "eager")).stays_tied()
    traced = trace_config(config, options, lambda model: finder(model).table)
    if options.with_weights:
        weights = finder(traced.model).find_all(traced, options.draft_head)
        formats = {name: found.format for name, found in weights.items()}
    else:
        weights, formats = {}, finder(traced.model).declared_formats(traced, declared_format(config))
    sources = {name: found.source for name, found in weights.items()}
    places = {name: found.column_places for name, found in weights.items() if found.column_places is not None}
    text = read_text_files(folder, whole, options)
    return ImportedModel(config.model_type, traced.context, traced.module, text, formats, sources, places)


def declared_format(config: Any) -> str:
    return _DECLARED_FORMATS.get(str(config.dtype), "f16")


def load_config(folder: Path) -> Any:
    if is_drafter(settings := read_json(folder / "config.json")):
        raise InfcError(
            f"{folder / 'config.json'} is of a drafter, which works only on another model's hidden states. Compile "
            "that model, and give this one to --draft."
        )
    # transformers knows this name for DeepSeek-V3's architecture only inside Kimi K2.5.
    if (kind := settings.get("model_type")) == "kimi_k2":
        kind = settings["model_type"] = "deepseek_v3"
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise InfcError(
            f"transformers {transformers.__version__} has no model type {kind!r}, and infc never runs "
            "code that comes with a model. Check model_type in config.json, or upgrade transformers."
        )
    _refuse_own_code(settings)
    # As in AutoConfig. Ministral's checkpoints call themselves mistral, whose code gives every layer the window.
    if kind == "mistral" and "layer_types" in settings:
        kind = settings["model_type"] = "ministral"
    if "configuration_files" in settings:
        raise InfcError(
            "config.json has configuration_files, which infc does not follow. Put the file that it names for "
            f"transformers {transformers.__version__} in the place of config.json."
        )
    # The model that is traced is the plain one, however its weights are stored.
    for part in settings, settings.get("text_config"):
        if isinstance(part, dict):
            part.pop("quantization_config", None)
    # JSON has no infinity, so transformers writes it as an object.
    settings = transformers.PreTrainedConfig._decode_special_floats(settings)
    return construct_config(kind, settings, "config.json")


def _refuse_own_code(settings: Mapping[str, Any]) -> None:
    """Refuse another architecture under a known model_type. Code for a known one is only an older copy."""
    code, names = settings.get("auto_map"), settings.get("architectures")
    if not (isinstance(code, dict) and isinstance(names, list)):
        return
    own = {str(reference).rpartition(".")[2] for reference in code.values()}
    for name in map(str, names):
        if name in own and name.lower() not in map(str.lower, dir(transformers)):
            raise InfcError(
                f"config.json gives the architecture {name}, whose code comes with the model (auto_map), and infc "
                f"never runs such code. If it computes what transformers' {settings['model_type']} does, remove "
                "auto_map from config.json."
            )


def text_config(config: Any) -> Any:
    """The config of the language model inside a multimodal one, or else the config itself."""
    inner = getattr(config, "text_config", None)
    if inner is None or not generates_text(inner):
        return config
    warn(
        "This %s checkpoint is multimodal. Its text model is compiled, so it takes no images or sound.",
        config.model_type,
    )
    is_tied = getattr(inner, "tie_word_embeddings", False)
    inner.tie_word_embeddings = getattr(config, "tie_word_embeddings", is_tied)
    inner.dtype = inner.dtype or config.dtype
    config.eos_token_id = getattr(config, "eos_token_id", None) or getattr(inner, "eos_token_id", None)
    return inner
