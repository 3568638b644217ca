"""Finds, checks and hashes the adapters of `--lora`, with no heavy import."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from infc.artifact.links import hub_errors, is_hub_name
from infc.artifact.manifest import StoredFile
from infc.artifact.store import Store
from infc.artifact.tensor_files import read_header
from infc.compiler.adapters.config import AdapterConfig, read_config
from infc.compiler.adapters.tensors import Contents, sort_tensors
from infc.compiler.frontend.checkpoint import Checkpoint
from infc.compiler.frontend.folder import Folder
from infc.compiler.options import PathLike
from infc.errors import InfcError

Lora = Mapping[str, PathLike] | Sequence[str]
"""Paths by name, or a list of "NAME=PATH"."""

_CONFIG, _WEIGHTS, _PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_TEMPLATE_FILES = "chat_template.jinja", "tokenizer_config.json"
_NAME = re.compile(r"\w[\w.:/-]{0,127}", re.ASCII)
_NO_PICKLE = (
    "infc does not open pickled weights, since they can run code. Load the adapter with PEFT, and save it again "
    "with save_pretrained(), which writes safetensors."
)


@dataclass(frozen=True)
class Adapter:
    name: str
    config: AdapterConfig
    contents: Contents
    template_file: Path | None
    """Where it may keep the chat template that it was trained with."""
    files: tuple[StoredFile, ...]
    """These and the name are its part of the build's key."""

    @property
    def label(self) -> str:
        return _label(self.name)


def named_paths(lora: Lora | None) -> dict[str, str]:
    if isinstance(lora, Mapping):
        pairs = [(name, os.fspath(path)) for name, path in lora.items()]
    else:
        listed = [lora] if isinstance(lora, str | os.PathLike) else lora or ()
        pairs = [(name, path) for name, _, path in (str(each).partition("=") for each in listed)]
    paths: dict[str, str] = {}
    for name, path in pairs:
        if not path:
            raise InfcError(
                f"--lora {name} lacks a name or a path. Give NAME=PATH, as in --lora sql=./adapter."
            )
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InfcError(
                f"{name!r} cannot name an adapter. Use up to 128 ASCII letters, digits and _ . : / -, and start "
                "with a letter or a digit."
            )
        if name in paths:
            raise InfcError(f"Two adapters are named {name}. Give each --lora a name of its own.")
        paths[name] = path
    return paths


def refuse_adapter_as_model(model: str) -> None:
    folder = Path(model).expanduser()
    weights = (
        file for pattern in ("model*.safetensors", "*.gguf", "*.onnx") for file in folder.glob(pattern)
    )
    if (folder / _CONFIG).is_file() and not any(weights):
        base = read_config(folder / _CONFIG, model).original_base or "BASE"
        raise InfcError(
            f"{model} is an adapter. Compile it with its base: `infc compile {base} --lora NAME={model}`."
        )


def open_adapter(name: str, place: str, base: Checkpoint, store: Store) -> Adapter:
    label = _label(name)
    if base.kind == "onnx":
        raise InfcError(
            "An ONNX file does not keep the names that adapters go by. Give --lora the model's safetensors "
            "checkpoint or GGUF file."
        )
    if name == base.name:
        raise InfcError(f"{label} has the model's own name, so no request could tell them apart. Rename it.")
    folder, weights = _locate(place)
    config = read_config(folder.path / _CONFIG, label)
    if folder.size(weights) is None:
        if folder.size(_PICKLED) is not None:
            raise InfcError(f"{place} has only {_PICKLED}. {_NO_PICKLE}")
        raise InfcError(f"{place} has no {_WEIGHTS}. Give the path of the adapter's safetensors file.")
    tensors = read_header(folder.fetch(weights), "Download or copy the adapter again.")
    contents = sort_tensors(tensors, config, label)
    template = next((folder.fetch(file) for file in _TEMPLATE_FILES if folder.size(file) is not None), None)
    trained_on = config.original_base.rpartition("/")[2]
    if _letters(trained_on.removeprefix("Meta-")) not in _letters(base.name):
        logging.getLogger("infc").warning(
            f"{label} was trained on {config.original_base}. Its answers are right only if {base.name} is that model."
        )
    paths = filter(None, (folder.path / _CONFIG, folder.fetch(weights), template))
    return Adapter(name, config, contents, template, tuple(map(store.describe, paths)))


def _label(name: str) -> str:
    return f"The adapter {name}"


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _locate(place: str) -> tuple[Folder, str]:
    """Its folder, which has the settings, and the name of its weights' file."""
    path, weights = Path(place).expanduser(), _WEIGHTS
    if path.is_file():
        if path.suffix.lower() in (".bin", ".pt", ".pth"):
            raise InfcError(f"{place} is a pickle. {_NO_PICKLE}")
        if path.suffix.lower() != ".safetensors" and path.name != _CONFIG:
            raise InfcError(f"{place} is not a safetensors file. Give the folder that PEFT or Unsloth saved.")
        path, weights = path.parent, _WEIGHTS if path.name == _CONFIG else path.name
    if path.is_dir():
        if (path / _CONFIG).is_file():
            return Folder(path), weights
        inner = sorted(path.glob(f"*/{_CONFIG}"))
        fix = f"Did you mean {inner[-1].parent}?" if inner else "Give the folder that PEFT or Unsloth saved."
        raise InfcError(f"{path} has no {_CONFIG}, which holds an adapter's scaling. {fix}")
    if not is_hub_name(place) or place.endswith(".safetensors"):
        raise InfcError(f"There is no {place}. Give --lora a folder, a safetensors file or a hub name.")
    hub, _, revision = place.partition("@")
    with hub_errors(f"{place} is not a folder, and the hub did not supply an adapter of that name"):
        path = Path(huggingface_hub.hf_hub_download(hub, _CONFIG, revision=revision or None)).parent
    return Folder(path, hub, path.name), weights
