"""Opens an ONNX model: checks and hashes the graph, its external data, and the files that describe its text."""

from pathlib import Path
from typing import Any

from infc.build_cache.store import BuildCache
from infc.compiler.frontend.common.checkpoint import Checkpoint, Frontend, ModelLocation
from infc.compiler.frontend.common.config_files import TEXT_FILES, check_text_files
from infc.compiler.frontend.common.imported_model import ImportedModel, ReadOptions
from infc.compiler.frontend.onnx.files.external_data import data_file, data_name, read_stripped, require_bytes
from infc.compiler.frontend.onnx.files.locate import (
    locate_onnx,
    locate_onnx_on_hub,
    text_folders,
    tokenizer_folder,
)
from infc.hub.folder import ModelFolder
from infc.utils.progress import Progress


class OnnxFrontend(Frontend):
    adapter_refusal = (
        "An ONNX file does not keep the names that adapters go by. Give --lora the model's safetensors checkpoint "
        "or GGUF file."
    )
    locate = staticmethod(locate_onnx)
    locate_on_hub = staticmethod(locate_onnx_on_hub)

    def open(
        self, at: ModelLocation, with_weights: bool, store: BuildCache, progress: Progress
    ) -> Checkpoint:
        """The external data is hashed even for random weights, since the rotary tables lie in it."""
        files = [path := at.folder.fetch(at.file)]
        for location, size in read_stripped(path).external.items():
            at.folder.fetch(name := data_name(path, location))
            files.append(data_file(path, name))
            require_bytes(files[-1], size)
        text = tokenizer_folder(path.parent)
        check_text_files(text, ModelFolder(text).glob(*TEXT_FILES))
        small_files = {
            "../" * (folder != path.parent) + name: store.describe(folder / name)
            for folder in text_folders(path.parent)
            for name in ModelFolder(folder).glob(*TEXT_FILES)
        }
        weight_files = {file.name: store.describe(file, progress=progress) for file in files}
        title = Path(at.folder.hub).name if at.folder.hub else _name(path)
        return Checkpoint(self, title, at.folder, path.name, small_files, weight_files)

    def read(self, checkpoint: Checkpoint, options: ReadOptions) -> ImportedModel:
        from infc.compiler.frontend.onnx.importer import import_onnx

        return import_onnx(checkpoint, options)

    def read_tokenizer(self, at: ModelLocation) -> Any:
        from infc.compiler.frontend.text.text_files import backend_tokenizer

        return backend_tokenizer(tokenizer_folder(at.folder.path))


def _name(path: Path) -> str:
    """The model's name. Most files are called model.onnx, and then the folder's name says more."""
    if not path.stem.startswith(("model", "decoder")):
        return path.stem
    return (path.parent.parent if path.parent.name == "onnx" else path.parent).name or "model"
