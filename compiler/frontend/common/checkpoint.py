"""Opens a model's folder in the transformers layout."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from infc.artifact.layout import MODEL_IR, refuse_archive
from infc.build_cache.store import BuildCache
from infc.compiler.frontend.common.config_files import TEXT_FILES, check_text_files
from infc.compiler.frontend.huggingface.quantization.configs import read_quantization
from infc.compiler.frontend.huggingface.safetensors_files import checked_files, main_file
from infc.compiler.frontend.lora.config import ADAPTER_CONFIG, read_adapter_config
from infc.errors import InfcError
from infc.files.records import FileDigest
from infc.hub.folder import ModelFolder
from infc.utils.paths import user_path
from infc.utils.progress import Progress
from infc.weights.checkpoint_reader import CheckpointReader

Kind = Literal["pretrained", "gguf", "onnx"]


@dataclass(frozen=True)
class ModelLocation:
    """Where a model was found."""

    kind: Kind
    folder: ModelFolder
    file: str = ""
    """The GGUF or ONNX file to start from, or the file by which the user named a checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    hub: str | None
    small_files: dict[str, FileDigest]
    weight_files: dict[str, FileDigest]
    """These are the build's key. A weight file of the hub's is in the folder only once it has been needed."""
    revision: str | None = None
    """The hub's commit."""
    subfolder: str = ""
    kind: Kind = "pretrained"
    main: str = ""
    """The file to start from: GGUF, ONNX, safetensors, or an index of safetensors files."""

    @property
    def files(self) -> ModelFolder:
        return ModelFolder(self.folder, self.hub, self.revision, self.subfolder)

    def sources(self) -> CheckpointReader:
        """Reads tensors while compiling, and fetches their files if they are on the hub."""
        return CheckpointReader(self.files.fetch)


def locate_checkpoint(model: str) -> ModelLocation:
    path = user_path(model)
    if path.is_dir():
        return ModelLocation("pretrained", ModelFolder(path))
    if not path.is_file():
        raise InfcError(f"There is no folder {model}. Give a checkpoint folder or a hub name.")
    refuse_archive(path)
    if path.name != "config.json":
        raise InfcError(
            f"{model} is a file. Give a .gguf or .onnx file, a hub name, or a folder with config.json."
        )
    return ModelLocation("pretrained", ModelFolder(path.parent), path.name)


def open_checkpoint(
    location: ModelLocation, with_weights: bool, store: BuildCache, progress: Progress
) -> Checkpoint:
    files = location.folder
    _require_model(files)
    small = files.glob(*TEXT_FILES)
    # A model that is named by its config.json is taken without an adapter that lies beside it.
    if location.file == "config.json" or not files.glob("adapter_model.*"):
        small = [name for name in small if name != ADAPTER_CONFIG]
    for name in small:
        files.fetch(name)
    check_text_files(files.path, small)
    read_quantization(files.path)
    main = main_file(files) if with_weights else ""
    weights = checked_files(files, main) if main else []
    small += [main] * main.endswith(".json")
    return Checkpoint(
        files.hub.rpartition("/")[2] if files.hub else Path(os.path.abspath(files.path)).name or "model",  # noqa: PTH100
        files.path,
        files.hub,
        {name: files.describe(name, store) for name in small},
        {name: files.describe(name, store, progress) for name in weights},
        files.revision,
        files.subfolder,
        main=main,
    )


def _require_model(files: ModelFolder) -> None:
    if files.has(ADAPTER_CONFIG) and not (files.has("config.json") and files.glob("model*.safetensors")):
        base = read_adapter_config(files.fetch(ADAPTER_CONFIG), str(files)).original_base or "BASE"
        raise InfcError(
            f"{files} is an adapter. Compile it with its base: `infc compile {base} --lora NAME={files}`."
        )
    if files.has("config.json"):
        return
    if files.has(MODEL_IR):
        raise InfcError(
            f"{files} is an artifact, or a part of one. Give the model that it was compiled from."
        )
    inner = [name.partition("/")[0] for name in files.glob("*/config.json")]
    fix = (
        f"Did you mean {files.inner(inner[-1])}?"
        if inner
        else "Give a checkpoint in the transformers layout."
    )
    raise InfcError(f"{files} has no config.json. {fix}")
