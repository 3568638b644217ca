"""Chooses a model's frontend. These functions are all that the rest of infc calls to read a model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from infc.build_cache.store import BuildCache
from infc.compiler.frontend.gguf.frontend import GgufFrontend
from infc.compiler.frontend.huggingface.frontend import HuggingFaceFrontend
from infc.compiler.frontend.interface import Checkpoint, Frontend, ImportedModel, ModelLocation, ReadOptions
from infc.compiler.frontend.onnx.frontend import OnnxFrontend
from infc.errors import InfcError
from infc.hub.folder import ModelFolder
from infc.hub.names import parse_hub_name
from infc.hub.snapshots import open_snapshot
from infc.utils.progress import Progress, silent

FRONTENDS: list[Frontend] = [OnnxFrontend(), GgufFrontend(), HuggingFaceFrontend()]
"""The first that locates a model reads it. The last takes or refuses whatever is left."""
_Result = TypeVar("_Result")


def open_model(model: str, with_weights: bool, store: BuildCache, progress: Progress = silent) -> Checkpoint:
    """Find, check and hash a model's files."""
    found = _with_frontend(model, lambda frontend, at: frontend.open(at, with_weights, store, progress))
    return replace(found, folder=found.folder.pinned())


def read_model(checkpoint: Checkpoint, options: ReadOptions) -> ImportedModel:
    return checkpoint.frontend.read(checkpoint, options).with_suppressed_tokens()


def open_tokenizer(model: str) -> Any:
    return _with_frontend(model, lambda frontend, at: frontend.read_tokenizer(at))


def local_copy(model: str, with_weights: bool) -> Path:
    """Download a model's files for other programs to read, and return their folder."""
    checkpoint = open_model(model, with_weights, BuildCache())
    for name in checkpoint.weight_files:
        checkpoint.folder.fetch(name)
    return checkpoint.folder.path


def _with_frontend(model: str, use: Callable[[Frontend, ModelLocation], _Result]) -> _Result:
    """For a model on the hub, `use` may be tried on several cached commits."""
    if not (name := parse_hub_name(model)):
        return use(*next((each, at) for each in FRONTENDS if (at := each.locate(model))))

    def on_hub(root: ModelFolder) -> _Result:
        if not root.inner(name.folder).glob("*", "*/*"):
            where = f" in {name.folder}" if name.folder else ""
            raise InfcError(f"{name} has no files{where}. Check the address.")
        return use(*next((each, at) for each in FRONTENDS if (at := each.locate_on_hub(name, root))))

    return open_snapshot(name, on_hub)
