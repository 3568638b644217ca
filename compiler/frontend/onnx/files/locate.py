"""Finds an ONNX decoder, its external data, and the files that describe its text."""

import os
from pathlib import Path

from infc.build_cache.store import BuildCache
from infc.compiler.frontend.common.checkpoint import Checkpoint, ModelLocation
from infc.compiler.frontend.common.config_files import TEXT_FILES, check_text_files, read_json
from infc.compiler.frontend.onnx.files.external_data import data_file, data_name, read_stripped, require_bytes
from infc.errors import InfcError
from infc.hub.folder import ModelFolder
from infc.utils.paths import user_path
from infc.utils.progress import Progress

_TOKENIZERS = "tokenizer.json", "tokenizer.model", "vocab.json"
CONFIGS = "config.json", "genai_config.json"


def is_onnx(model: str) -> bool:
    """A folder that also has safetensors is a checkpoint."""
    path = user_path(model)
    if path.is_dir():
        return not any(path.glob("model*.safetensors*")) and bool(_graphs_in(path))
    return model.lower().endswith(".onnx")


def locate_onnx(model: str) -> ModelLocation:
    given = user_path(model)
    if not given.exists():
        raise InfcError(f"There is no file {model}. Give an ONNX file, its folder, or REPOSITORY:FILE.onnx.")
    path = Path(os.path.abspath(_choose(given) if given.is_dir() else given))  # noqa: PTH100
    return ModelLocation("onnx", ModelFolder(path.parent), path.name)


def locate_onnx_on_hub(root: ModelFolder, subfolder: str, file: str) -> ModelLocation:
    """Downloads the files that describe its text, which may lie one folder up."""
    folder = root.inner(subfolder)
    if not folder.has(file):
        graphs = ", ".join(root.glob("*.onnx", "*/*.onnx", "*/*/*.onnx")[:12]) or "none"
        raise InfcError(f"{folder} has no file {file}. The repository's ONNX files: {graphs}.")
    for place in folder, root.inner(subfolder.rpartition("/")[0]):
        for name in place.glob(*TEXT_FILES):
            place.fetch(name)
    return ModelLocation("onnx", folder, file)


def open_onnx(found: ModelLocation, with_weights: bool, store: BuildCache, progress: Progress) -> Checkpoint:
    """Even random weights need the external data, since the rotary tables lie in it."""
    place, hub = found.folder, found.folder.hub
    path = place.fetch(found.file)
    files = {path.name: path}
    for location, size in read_stripped(path).external.items():
        name = data_name(path, location)
        place.fetch(name)
        files[name] = data_file(path, name)
        require_bytes(files[name], size)
    text = tokenizer_folder(path.parent)
    check_text_files(text, ModelFolder(text).glob(*TEXT_FILES))
    small = {
        "../" * (folder != path.parent) + name: folder / name
        for folder in text_folders(path.parent)
        for name in ModelFolder(folder).glob(*TEXT_FILES)
    }
    return Checkpoint(
        hub.rpartition("/")[2] if hub else _name(path),
        path.parent,
        hub,
        {name: store.describe(file) for name, file in small.items()},
        {name: store.describe(file, progress=progress) for name, file in files.items()},
        place.revision,
        place.subfolder,
        kind="onnx",
        main=path.name,
    )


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
    """genai's repositories have an export for each kind of device, some folders down."""
    patterns = ["*.onnx", "onnx/*.onnx"]
    graphs = next(filter(None, (_visible(folder, pattern) for pattern in patterns)), [])
    if graphs or any(_visible(folder, pattern) for pattern in ("*.safetensors", "*.gguf", "*/*.gguf")):
        return graphs
    configs = (path for depth in (1, 2, 3) for path in _visible(folder, "*/" * depth + CONFIGS[1]))
    return [graph for config in configs for graph in _visible(config.parent, "*.onnx")]


def _visible(folder: Path, pattern: str) -> list[Path]:
    paths = (path.relative_to(folder) for path in sorted(folder.glob(pattern)) if path.is_file())
    return [folder / path for path in paths if not any(part.startswith(".") for part in path.parts)]


def _choose(folder: Path) -> Path:
    graphs = _graphs_in(folder)
    places = dict.fromkeys(path.parent for path in graphs)
    chosen = [
        path
        for place in places
        for path in _decoders(place, [each for each in graphs if each.parent == place])
    ]
    if len(chosen) != 1:
        names = ", ".join(path.relative_to(folder).as_posix() for path in chosen)
        raise InfcError(f"{folder} holds several ONNX files: {names}. Give the decoder's own path.")
    return chosen[0]


def _decoders(folder: Path, graphs: list[Path]) -> list[Path]:
    """The one that genai_config.json names, or else model.onnx, or else all of a folder's graphs."""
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


def _name(path: Path) -> str:
    """Most files are called model.onnx, and then the folder says more."""
    if not path.stem.startswith(("model", "decoder")):
        return path.stem
    return (path.parent.parent if path.parent.name == "onnx" else path.parent).name or "model"
