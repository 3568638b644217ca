"""The interface that each kind of model file implements, the checkpoint that it opens and the model that it reads."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from infc.artifact.layout import CHAT_TEMPLATES, RESPONSE_TEMPLATE, TOKENIZER
from infc.artifact.schema.sources import Slice, TensorRef, Transpose, WeightSource
from infc.build_cache.store import BuildCache
from infc.errors import InfcError
from infc.files.records import FileDigest
from infc.formats.dtypes import numpy_type
from infc.hub.folder import ModelFolder
from infc.hub.names import HubName
from infc.ir.graph import Module, Op
from infc.ir.ops.base import make_op
from infc.passes.options import TapReader
from infc.utils.progress import Progress
from infc.weights.checkpoint_reader import CheckpointReader

FLOAT_FORMATS = {"F64": "f32", "F32": "f32", "F16": "f16", "BF16": "bf16"}
"""The types of unquantised tensors, with the weight format that each is kept in."""
_DEFAULT_CONTEXT = 4096
_SUPPRESSION_BIAS = -1000
"""It leaves a token no probability in fp32. A logit that is not finite would count as a fault of the model."""


@dataclass(frozen=True)
class ReadOptions:
    """The options that bear on how a model is read."""

    with_weights: bool = True
    max_context: int | None = None
    rope_scaling: Mapping[str, Any] | None = None
    chat_template: Path | None = None
    generation: Mapping[str, Any] | None = None
    """Settings that replace those of generation_config.json."""
    context_cap: int | None = None
    """A draft needs no more context than its model has."""
    draft_head: bool = False
    """Whether to read the model's multi-token-prediction layer in place of the model."""
    taps: bool = False
    """Whether to mark the hidden states between the layers, for a drafter."""

    def choose_context(self, usual: int | None, limit: int | None, remedy: str = "") -> int:
        """The context to compile, given the one that the model's files advise and the most that they allow."""
        if self.max_context and limit and self.max_context > limit:
            raise InfcError(
                f"--max-context {self.max_context} is beyond the model's {limit} positions. Lower it{remedy}."
            )
        context = self.max_context or usual or _DEFAULT_CONTEXT
        return min(context, self.context_cap or context)


@dataclass(frozen=True)
class TextFiles:
    """A model's tokenizer, chat templates and generation settings."""

    stop_tokens: tuple[int, ...]
    tokenizer: str | None = None
    chat_templates: Mapping[str, str] = field(default_factory=dict)
    """By the keys of `CHAT_TEMPLATES`."""
    special_tokens: dict[str, str] = field(default_factory=dict)
    sampling: dict[str, float] = field(default_factory=dict)
    response_template: Mapping[str, Any] | None = None
    """transformers' description of how the model's answers are parsed."""
    suppressed: tuple[int, ...] = ()
    """The tokens that an answer never holds."""
    folder: Path | None = field(default=None, compare=False)
    """Where the tokenizer's files lie, unless they came from a GGUF file."""

    def files(self) -> dict[str, str]:
        """The text of each file in the artifact."""
        texts = {CHAT_TEMPLATES[name]: source for name, source in self.chat_templates.items()}
        if self.tokenizer is not None:
            texts[TOKENIZER] = self.tokenizer
        if self.response_template is not None:
            texts[RESPONSE_TEMPLATE] = json.dumps(self.response_template, indent=1) + "\n"
        return texts


@dataclass(frozen=True)
class ImportedModel:
    """A model as IR, with its text files and its weights. Each mapping goes by the `tensor` of the weight ops."""

    architecture: str
    max_context: int
    module: Module
    text: TextFiles
    formats: Mapping[str, str]
    """The format that holds each tensor exactly."""
    weight_sources: Mapping[str, WeightSource]
    """Where each tensor lies in the checkpoint. Empty when the weights are random."""
    column_places: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For quantised matrices whose columns stay in another order: where each of the model's columns is."""
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Other names that users know a tensor by, beside the one that it has in its file."""

    def weight_source(self, weight: Op) -> WeightSource:
        """The source of a weight op, which may be a tensor's transpose or some of its rows."""
        source, attributes = self.weight_sources[weight["tensor"]], weight.attributes
        source = source.then(Transpose()) if attributes.get("transposed") else source
        return source.then(Slice(start=attributes.get("first_row", 0)))

    def with_suppressed_tokens(self) -> Self:
        """Add a bias to the logits of suppressed tokens, which then holds for every way of sampling and for drafts."""
        [function] = self.module.functions
        [logits] = function.results
        bias = np.isin(np.arange(logits.type.size), self.text.suppressed) * np.float32(_SUPPRESSION_BIAS)
        if not bias.any():
            return self
        weight = make_op("weight", name="constant.suppressed", dtype="f32", shape=bias.shape)
        lowered = make_op("add", logits, weight.result)
        function = replace(function, ops=(*function.ops, weight, lowered), results=lowered.results)
        return replace(self, module=Module((function,), {**self.module.constants, weight["name"]: bias}))


@dataclass(frozen=True, kw_only=True)
class ImportedDrafter(ImportedModel):
    """A draft that works on a model's hidden states. Its own names start with `DRAFTER`, and others are the model's."""

    reader: TapReader
    block_size: int
    mask_token: int


class DraftTarget(NamedTuple):
    """The model that a drafter is read for, with its taps marked."""

    checkpoint: "Checkpoint"
    model: ImportedModel
    may_compare: bool
    """Whether the build reads all the weights anyway, so that a drafter's may be compared with the model's."""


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

    def is_drafter(self, checkpoint: "Checkpoint") -> bool:
        """Whether it works only on another model's hidden states."""
        return False

    def read_drafter(self, checkpoint: "Checkpoint", target: DraftTarget) -> ImportedDrafter:
        """The same as `read`, for such a checkpoint."""
        raise InfcError(f"{checkpoint.name} is not a drafter.")

    def read_tokenizer(self, at: ModelLocation) -> Any:
        """The model's `tokenizers.Tokenizer`, or None if it has none."""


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
