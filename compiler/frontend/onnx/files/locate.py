"""Finds an ONNX decoder, and the folders with its configs and its tokenizer."""

import os
from itertools import groupby
from pathlib import Path

from infc.compiler.frontend.common.checkpoint import ModelLocation
from infc.compiler.frontend.common.config_files import TEXT_FILES, read_json
from infc.errors import InfcError
from infc.hub.folder import ModelFolder
from infc.hub.names import HubName
from infc.utils.paths import user_path

_TOKENIZERS = "tokenizer.json", "tokenizer.model", "vocab.json"
CONFIGS = "config.json", "genai_config.json"


def locate_onnx(model: str) -> ModelLocation | None:
    """Find a graph, or the decoder in a folder. A folder that also has safetensors is left to their frontend."""
    if (path := user_path(model)).is_dir():
        if any(path.glob("model*.safetensors*")) or not (graphs := _graphs_in(path)):
            return None
        path = _choose(path, graphs)
    elif not model.lower().endswith(".onnx"):
        return None
    elif not path.exists():
        raise InfcError(f"There is no file {model}. Give an ONNX file, its folder, or REPOSITORY:FILE.onnx.")
    return ModelLocation(ModelFolder(Path(os.path.abspath(path)).parent), path.name)  # noqa: PTH100


def locate_onnx_on_hub(name: HubName, root: ModelFolder) -> ModelLocation | None:
    """Find a graph on the hub, and download its configs and tokenizer, which may lie one folder up."""
    folder, file = root.inner(name.folder), name.file
    if not file.lower().endswith(".onnx"):
        return None
    if not folder.has(file):
        graphs = ", ".join(root.glob("*.onnx", "*/*.onnx", "*/*/*.onnx")[:12]) or "none"
        raise InfcError(f"{folder} has no file {file}. The repository's ONNX files: {graphs}.")
    for place in folder, root.inner(name.folder.rpartition("/")[0]):
        for small in place.glob(*TEXT_FILES):
            place.fetch(small)
    return ModelLocation(folder, file)


def text_folders(folder: Path) -> list[Path]:
    """The model's folder, then its parent if the model is only a part of that."""
    alone = not any((folder / name).is_file() for name in (*CONFIGS, *_TOKENIZERS))
    return [folder, folder.parent] if alone or folder.name == "onnx" else [folder]


def tokenizer_folder(folder: Path) -> Path:
    folders = text_folders(folder)
    for names in _TOKENIZERS, CONFIGS:
        for candidate in folders:
            if any((candidate / name).is_file() for name in names):
                return candidate
    return folder


def _graphs_in(folder: Path) -> list[Path]:
    """A folder's graphs. genai's repositories have an export for each kind of device, some folders down."""
    patterns = ["*.onnx", "onnx/*.onnx"]
    graphs = next(filter(None, (_visible(folder, pattern) for pattern in patterns)), [])
    if graphs or any(_visible(folder, pattern) for pattern in ("*.safetensors", "*.gguf", "*/*.gguf")):
        return graphs
    configs = (path for depth in (1, 2, 3) for path in _visible(folder, "*/" * depth + CONFIGS[1]))
    return [graph for config in configs for graph in _visible(config.parent, "*.onnx")]


def _visible(folder: Path, pattern: str) -> list[Path]:
    paths = (path.relative_to(folder) for path in sorted(folder.glob(pattern)) if path.is_file())
    return [folder / path for path in paths if not any(part.startswith(".") for part in path.parts)]


def _choose(folder: Path, graphs: list[Path]) -> Path:
    places = groupby(graphs, lambda path: path.parent)
    chosen = [path for place, own in places for path in _decoders(place, list(own))]
    if len(chosen) != 1:
        names = ", ".join(path.relative_to(folder).as_posix() for path in chosen)
        raise InfcError(f"{folder} holds several ONNX files: {names}. Give the decoder's own path.")
    return chosen[0]


def _decoders(folder: Path, graphs: list[Path]) -> list[Path]:
    """The graph that genai_config.json names, or else model.onnx, or else all of a folder's graphs."""
    config = folder / CONFIGS[1]
    match read_json(config) if config.is_file() else {}:
        case {"model": {"decoder": {"pipeline": [_, *_]}}}:
            raise InfcError(
                f"{config} describes a pipeline of several graphs, and infc compiles one. Use an export for the CPU "
                "or for CUDA."
            )
        case {"model": {"decoder": {"filename": str(name)}}} if name:
            if folder / name not in graphs:
                raise InfcError(
                    f"{config} names the decoder {name!r}, which is not beside it. Copy it there, or give the path "
                    "of the ONNX file to compile."
                )
            return [folder / name]
    return [path for path in graphs if path.name == "model.onnx"] or graphs
