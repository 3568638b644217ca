"""The interface that each kind of model file implements, and the checkpoint that it opens."""

import math
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from infc.artifact.schema.sources import TensorRef
from infc.build_cache.store import BuildCache
from infc.compiler.frontend.common.imported_model import ImportedModel, ReadOptions
from infc.errors import InfcError
from infc.files.records import FileDigest
from infc.formats.dtypes import numpy_type
from infc.hub.folder import ModelFolder
from infc.hub.names import HubName
from infc.utils.progress import Progress
from infc.weights.checkpoint_reader import CheckpointReader

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class ModelLocation(NamedTuple):
    folder: ModelFolder
    file: str = ""
    """The GGUF or ONNX file to start from, or the file by which the user named a Hugging Face folder."""


class Frontend(Protocol):
    """One kind of model file. A cached build only locates and opens it, so those import neither torch nor onnx."""

    adapter_refusal: str | None = None
    """Why such a model cannot take LoRA adapters, if it cannot."""

    def locate(self, model: str) -> ModelLocation | None:
        """Find the model that a path names. None leaves it to the next frontend."""

    def locate_on_hub(self, name: HubName, root: ModelFolder) -> ModelLocation | None:
        """The same for a name on the hub, given its repository."""

    def open(
        self, at: ModelLocation, with_weights: bool, store: BuildCache, progress: Progress
    ) -> "Checkpoint":
        """Check the model's files, and hash them."""

    def read(self, checkpoint: "Checkpoint", options: ReadOptions) -> ImportedModel:
        """Turn the model into IR, and say where each weight lies."""

    def read_tokenizer(self, at: ModelLocation) -> "Tokenizer | None": ...


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, checked and hashed. The hashes are the build's key."""

    frontend: Frontend
    name: str
    folder: ModelFolder
    main: str
    """The file to start from: GGUF, ONNX, safetensors, or an index of safetensors files."""
    small_files: dict[str, FileDigest]
    weight_files: dict[str, FileDigest]
    """Those on the hub are downloaded only once they are needed."""

    def reader(self) -> CheckpointReader:
        return CheckpointReader(self.folder.fetch)


class SmallTensorReader(CheckpointReader):
    """Reads tensors of floats from files on the hub with range requests, and so downloads no file."""

    def __init__(self, folder: ModelFolder) -> None:
        super().__init__(folder.fetch)
        self._folder, self._tensors = folder, cache(folder.tensors)

    def array(self, ref: TensorRef) -> np.ndarray:
        if not self._folder.is_remote(ref.file):
            return super().array(ref)
        extent = ref.extent or self._tensors(ref.file)[ref.name]
        dtype = numpy_type(extent.dtype.lower())
        data = self._folder.read(ref.file, extent.offset, size := math.prod(extent.shape) * dtype.itemsize)
        if len(data) < size:
            raise InfcError(f"{ref.file} ends inside {ref.name}. Download or copy it again.")
        return np.frombuffer(data, dtype).reshape(extent.shape)
