"""Locates and opens a folder with config.json and safetensors files."""

import os
from pathlib import Path
from typing import Any

from infc.artifact.layout import MODEL_IR, refuse_archive
from infc.build_cache.store import BuildCache
from infc.compiler.frontend.config_files import TEXT_FILES, check_text_files, read_json
from infc.compiler.frontend.drafters.settings import is_drafter
from infc.compiler.frontend.huggingface.quantization_configs import read_quantization
from infc.compiler.frontend.huggingface.safetensors_files import checked_files, main_file
from infc.compiler.frontend.interface import (
    Checkpoint,
    DraftTarget,
    Frontend,
    ImportedDrafter,
    ImportedModel,
    ModelLocation,
    ReadOptions,
)
from infc.compiler.frontend.lora.config import ADAPTER_CONFIG, read_adapter_config
from infc.errors import InfcError
from infc.hub.folder import ModelFolder
from infc.hub.names import HubName
from infc.utils.paths import user_path
from infc.utils.progress import Progress, silent


class HuggingFaceFrontend(Frontend):
    def locate(self, model: str) -> ModelLocation:
        if (path := user_path(model)).is_dir():
            return ModelLocation(ModelFolder(path))
        if not path.is_file():
            raise InfcError(f"There is no folder {model}. Give a checkpoint folder or a hub name.")
        refuse_archive(path)
        if path.name != "config.json":
            raise InfcError(
                f"{model} is a file. Give a .gguf or .onnx file, a hub name, or a folder with config.json."
            )
        return ModelLocation(ModelFolder(path.parent), path.name)

    def locate_on_hub(self, name: HubName, root: ModelFolder) -> ModelLocation:
        folder = root.inner(name.folder)
        if not (name.file or folder.glob("*.safetensors")) and (graphs := folder.glob("*.onnx", "*/*.onnx")):
            choices = ", ".join(f"{name}:{Path(name.folder, graph)}" for graph in graphs[:12])
            raise InfcError(f"{name} has ONNX files and no safetensors. Name the decoder: {choices}.")
        return ModelLocation(folder, name.file)

    def open(
        self, at: ModelLocation, with_weights: bool, store: BuildCache, progress: Progress
    ) -> Checkpoint:
        _require_model(folder := at.folder)
        small = folder.glob(*TEXT_FILES)
        # A model that is named by its config.json is taken without an adapter that lies beside it.
        if at.file == "config.json" or not folder.glob("adapter_model.*"):
            small = [name for name in small if name != ADAPTER_CONFIG]
        for name in small:
            folder.fetch(name)
        check_text_files(folder.path, small)
        read_quantization(folder.path)
        main = main_file(folder) if with_weights else ""
        weights = checked_files(folder, main) if main else []
        small += [main] * main.endswith(".json")
        title = Path(folder.hub or os.path.abspath(folder.path)).name or "model"  # noqa: PTH100
        small_files = {name: folder.describe(name, store) for name in small}
        weight_files = {name: folder.describe(name, store, progress) for name in weights}
        return Checkpoint(self, title, folder, main, small_files, weight_files)

    def read(self, checkpoint: Checkpoint, options: ReadOptions) -> ImportedModel:
        from infc.compiler.frontend.huggingface.importer import import_huggingface

        return import_huggingface(checkpoint, options)

    def is_drafter(self, checkpoint: Checkpoint) -> bool:
        return is_drafter(read_json(checkpoint.folder.path / "config.json"))

    def read_drafter(self, checkpoint: Checkpoint, target: DraftTarget) -> ImportedDrafter:
        from infc.compiler.frontend.drafters.importer import import_drafter
        from infc.compiler.frontend.huggingface.drafter_files import HuggingFaceDrafter

        return import_drafter(checkpoint, HuggingFaceDrafter(checkpoint), target)

    def read_tokenizer(self, at: ModelLocation) -> Any:
        folder = self.open(at, False, BuildCache(), silent).folder
        from infc.compiler.frontend.text_files import load_tokenizer

        return load_tokenizer(folder.path)[1]


def _require_model(folder: ModelFolder) -> None:
    if folder.has(ADAPTER_CONFIG) and not (folder.has("config.json") and folder.glob("model*.safetensors")):
        base = read_adapter_config(folder.fetch(ADAPTER_CONFIG), str(folder)).original_base or "BASE"
        raise InfcError(
            f"{folder} is an adapter. Compile it with its base: `infc compile {base} --lora NAME={folder}`."
        )
    if folder.has("config.json"):
        return
    if folder.has(MODEL_IR):
        raise InfcError(
            f"{folder} is an artifact, or a part of one. Give the model that it was compiled from."
        )
    inner = [name.partition("/")[0] for name in folder.glob("*/config.json")]
    fix = inner and f"Did you mean {folder.inner(inner[-1])}?"
    raise InfcError(f"{folder} has no config.json. {fix or 'Give a checkpoint in the transformers layout.'}")
