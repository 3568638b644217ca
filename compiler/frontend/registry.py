"""Finds a model and chooses its frontend. Opening one is quick; reading it imports torch or onnx."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from infc.build_cache.store import BuildCache
from infc.compiler.frontend.common.checkpoint import (
    Checkpoint,
    ModelLocation,
    locate_checkpoint,
    open_checkpoint,
)
from infc.compiler.frontend.common.imported_model import ImportedModel, ReadOptions
from infc.compiler.frontend.common.suppress_tokens import suppress
from infc.compiler.frontend.gguf.files.locate import is_gguf, locate, locate_on_hub
from infc.compiler.frontend.gguf.files.selection import gguf_files
from infc.compiler.frontend.gguf.frontend import open_gguf
from infc.compiler.frontend.onnx.files.locate import is_onnx, locate_onnx, locate_onnx_on_hub, open_onnx
from infc.errors import InfcError
from infc.hub.folder import ModelFolder
from infc.hub.names import HubName, parse_hub_name
from infc.hub.snapshots import open_snapshot
from infc.utils.progress import Progress, silent

_OPENERS = {"pretrained": open_checkpoint, "gguf": open_gguf, "onnx": open_onnx}
_Result = TypeVar("_Result")


def open_model(model: str, with_weights: bool, store: BuildCache, progress: Progress = silent) -> Checkpoint:
    """Finds, checks and hashes its files."""
    return with_location(model, lambda found: _OPENERS[found.kind](found, with_weights, store, progress))


def with_location(model: str, use: Callable[[ModelLocation], _Result]) -> _Result:
    """For a model on the hub, `use` may be tried on several cached commits."""
    if name := parse_hub_name(model):
        return open_snapshot(name, lambda root: use(_on_hub(name, root)))
    if is_onnx(model):
        return use(locate_onnx(model))
    return use(ModelLocation("gguf", *locate(model)) if is_gguf(model) else locate_checkpoint(model))


def _on_hub(name: HubName, root: ModelFolder) -> ModelLocation:
    folder = root.inner(name.folder)
    if not (names := folder.glob("*", "*/*")):
        raise InfcError(f"{name} has no files{f' in {name.folder}' * bool(name.folder)}. Check the address.")
    has_checkpoint = bool(folder.glob("*.safetensors"))
    if name.is_gguf or (not (name.file or has_checkpoint) and gguf_files(names)):
        return ModelLocation("gguf", *locate_on_hub(folder, name.file))
    if name.file.lower().endswith(".onnx"):
        return locate_onnx_on_hub(root, name.folder, name.file)
    if not (name.file or has_checkpoint) and (graphs := folder.glob("*.onnx", "*/*.onnx")):
        graphs = [f"{name}:{Path(name.folder, graph)}" for graph in graphs]
        raise InfcError(
            f"{name} has ONNX files and no safetensors. Name the decoder: {', '.join(graphs[:12])}."
        )
    return ModelLocation("pretrained", folder, name.file)


def local_copy(model: str, with_weights: bool) -> Path:
    """The folder of a checkpoint, whose files have been downloaded, for other programs to read."""
    checkpoint = open_model(model, with_weights, BuildCache())
    for name in checkpoint.weight_files:
        checkpoint.files.fetch(name)
    return checkpoint.folder


def read_model(checkpoint: Checkpoint, reading: ReadOptions) -> ImportedModel:
    source = _read(checkpoint, reading)
    return replace(source, module=suppress(source.module, source.text.suppressed))


def _read(checkpoint: Checkpoint, reading: ReadOptions) -> ImportedModel:
    if checkpoint.kind == "gguf":
        from infc.compiler.frontend.gguf.importer import read_gguf

        return read_gguf(checkpoint, reading)
    if checkpoint.kind == "onnx":
        from infc.compiler.frontend.onnx.importer import read_onnx

        if reading.draft_head:
            raise InfcError(
                "An ONNX file has no built-in draft. Leave out --draft, or give it a smaller model."
            )
        return read_onnx(checkpoint, reading)
    from infc.compiler.frontend.huggingface.importer import read_pretrained

    return read_pretrained(checkpoint, reading)
