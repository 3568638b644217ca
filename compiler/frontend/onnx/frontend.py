"""Finds an ONNX decoder, and checks and hashes its graph, its external data, its configs and its tokenizer."""

import os
from itertools import groupby
from pathlib import Path
from typing import Any

from infc.build_cache.store import BuildCache
from infc.compiler.frontend.config_files import TEXT_FILES, check_text_files, read_json
from infc.compiler.frontend.interface import Checkpoint, Frontend, ImportedModel, ModelLocation, ReadOptions
from infc.compiler.frontend.onnx.files import CONFIGS, fetch_checked, text_folders, tokenizer_folder
from infc.errors import InfcError
from infc.hub.folder import ModelFolder
from infc.hub.names import HubName
from infc.utils.paths import user_path
from infc.utils.progress import Progress


class OnnxFrontend(Frontend):
    adapter_refusal = (
        "An ONNX file does not keep the names that adapters go by. Give --lora the model's safetensors checkpoint "
        "or GGUF file."
    )

    def locate(self, model: str) -> ModelLocation | None:
        """Find a graph, or the decoder in a folder. A folder that also has safetensors is left to their frontend."""
        if (path := user_path(model)).is_dir():
            if any(path.glob("model*.safetensors*")) or not (graphs := _graphs_in(path)):
                return None
            places = groupby(graphs, lambda graph: graph.parent)
            chosen = [graph for place, own in places for graph in _decoders(place, list(own))]
            if len(chosen) != 1:
                names = ", ".join(graph.relative_to(path).as_posix() for graph in chosen)
                raise InfcError(f"{path} holds several ONNX files: {names}. Give the decoder's own path.")
            [path] = chosen
        elif not model.lower().endswith(".onnx"):
            return None
        elif not path.exists():
            raise InfcError(
                f"There is no file {model}. Give an ONNX file, its folder, or REPOSITORY:FILE.onnx."
            )
        return ModelLocation(ModelFolder(Path(os.path.abspath(path)).parent), path.name)  # noqa: PTH100

    def locate_on_hub(self, name: HubName, root: ModelFolder) -> ModelLocation | None:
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

    def open(
        self, at: ModelLocation, with_weights: bool, store: BuildCache, progress: Progress
    ) -> Checkpoint:
        """The external data is hashed even for random weights, since the rotary tables lie in it."""
        path, *data = fetch_checked(at.folder, at.file)
        text = tokenizer_folder(path.parent)
        check_text_files(text, ModelFolder(text).glob(*TEXT_FILES))
        small_files = {
            "../" * (folder != path.parent) + name: store.describe(folder / name)
            for folder in text_folders(path.parent)
            for name in ModelFolder(folder).glob(*TEXT_FILES)
        }
        weight_files = {file.name: store.describe(file, progress=progress) for file in (path, *data)}
        title = Path(at.folder.hub).name if at.folder.hub else _name(path)
        return Checkpoint(self, title, at.folder, path.name, small_files, weight_files)

    def read(self, checkpoint: Checkpoint, options: ReadOptions) -> ImportedModel:
        from infc.compiler.frontend.onnx.importer import import_onnx

        return import_onnx(checkpoint, options)

    def read_tokenizer(self, at: ModelLocation) -> Any:
        from infc.compiler.frontend.text_files import load_tokenizer

        return load_tokenizer(tokenizer_folder(at.folder.path))[1]


def _name(path: Path) -> str:
    """The model's name. Most files are called model.onnx, and then the folder's name says more."""
    if not path.stem.startswith(("model", "decoder")):
        return path.stem
    return (path.parent.parent if path.parent.name == "onnx" else path.parent).name or "model"


def _graphs_in(folder: Path) -> list[Path]:
    """A folder's graphs. genai's repositories have an export for each kind of device, some folders down."""
    graphs = _visible(folder, "*.onnx") or _visible(folder, "onnx/*.onnx")
    if graphs or any(_visible(folder, pattern) for pattern in ("*.safetensors", "*.gguf", "*/*.gguf")):
        return graphs
    configs = (path for depth in (1, 2, 3) for path in _visible(folder, "*/" * depth + CONFIGS[1]))
    return [graph for config in configs for graph in _visible(config.parent, "*.onnx")]


def _visible(folder: Path, pattern: str) -> list[Path]:
    paths = (path.relative_to(folder) for path in sorted(folder.glob(pattern)) if path.is_file())
    return [folder / path for path in paths if not any(part.startswith(".") for part in path.parts)]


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
