"""A GGUF model's metadata and tensors, from one file or from all of its shards."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from infc.compiler.frontend.common.config_files import validate
from infc.compiler.frontend.common.imported_model import FLOAT_FORMATS
from infc.compiler.frontend.gguf.files.header import (
    RECONVERT,
    REMEDY,
    GgufFile,
    GgufHeader,
    GgufTensor,
    UnreadableGguf,
    parse_header,
)
from infc.errors import InfcError
from infc.formats.dtypes import numpy_type
from infc.hub.folder import ModelFolder

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_SIDE_FILES_BY_TYPE = {
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "mmproj": "a multimodal projector",
}
_SIDE_FILES_BY_ARCHITECTURE = {
    "clip": "a multimodal projector",
    "controlvector": "a control vector",
    "eagle3|dflash.*|dspark|.*[-_](assistant|mtp)": "a draft that works only on another model's hidden states",
}
Schema = TypeVar("Schema", bound=BaseModel)


class _ShardMetadata(BaseModel):
    no: NonNegativeInt = 0
    count: NonNegativeInt = 1
    tensors: NonNegativeInt | None = Field(None, alias="tensors.count")


@dataclass(frozen=True)
class GgufModel:
    headers: list[GgufHeader]

    @property
    def label(self) -> str:
        return self.headers[0].file.label

    @property
    def metadata(self) -> dict[str, Any]:
        return self.headers[0].metadata

    @cached_property
    def tensors(self) -> dict[str, GgufTensor]:
        return {tensor.name: tensor for header in self.headers for tensor in header.tensors}

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def section(self, prefix: str, schema: type[Schema], **further: object) -> Schema:
        """Parse the metadata whose keys start with a prefix and a dot."""
        keys = (key for key in self.metadata if key.startswith(f"{prefix}."))
        found = {key[len(prefix) + 1 :]: self.metadata[key] for key in keys} | further
        return validate(
            schema, found, lambda cause: f"{self.label} has unusable {prefix} metadata: {cause}. {RECONVERT}"
        )

    def mismatch(self, cause: str) -> NoReturn:
        """Refuse a file that contradicts itself."""
        raise InfcError(f"{self.label} {cause}. {RECONVERT}")

    def side_file_problem(self) -> str | None:
        """A refusal for a file that is no model, such as a projector. Older files have no `general.type`."""
        kind = "adapter" if "adapter.type" in self.metadata else str(self.metadata.get("general.type"))
        known = (
            what
            for name, what in _SIDE_FILES_BY_ARCHITECTURE.items()
            if re.fullmatch(name, self.architecture)
        )
        if what := _SIDE_FILES_BY_TYPE.get(kind) or next(known, None):
            return f"{self.label} is {what}, not a language model. Give the model's own file."
        if not self.tensors:
            return f"{self.label} has no tensors. A vocabulary alone serves only `infc tokenize`."
        has_layers = any(name.startswith("blk.0.") for name in self.tensors)
        if self.metadata.get(f"{self.architecture}.nextn_predict_layers") and not has_layers:
            return (
                f"{self.label} holds only a multi-token-prediction layer. Give a file of the whole model that "
                "includes the layer, with --draft builtin."
            )
        return None

    def vector(self, name: str) -> list[float] | None:
        if (tensor := self.tensors.get(name)) is None:
            return None
        if tensor.kind not in FLOAT_FORMATS or len(tensor.shape) != 1 or tensor.shape[0] > 1 << 16:
            raise InfcError(f"In {self.label}, {name} is not a short list of floats. {RECONVERT}")
        data = tensor.file.read(tensor.offset, tensor.bytes)
        return np.frombuffer(data, numpy_type(tensor.kind.lower())).astype(float).tolist()


def abbreviate(names: Iterable[str], limit: int = 12) -> str:
    listed = [name[:80] if name.isprintable() else ascii(name[:80]) for name in names]
    return ", ".join(listed[:limit]) + f" and {len(listed) - limit} more" * (len(listed) > limit)


def read_gguf_model(folder: ModelFolder, name: str, first_only: bool = False) -> GgufModel:
    """Read the headers of a file and of its other shards. The first shard has all the metadata."""
    named = _read_one(folder, name)
    split = named.section("split", _ShardMetadata)
    if split.count <= 1:
        return named
    if not (match := SHARD.search(name)) or (int(match[1]), int(match[2])) != (split.no + 1, split.count):
        raise UnreadableGguf(
            f"{named.label} is shard {split.no + 1} of {split.count}, so the others are found by its name, which "
            f"must end in -{split.no + 1:05}-of-{split.count:05}.gguf. Give the shards their own names back."
        )
    shards = []
    for index in range(1 if first_only else split.count):
        other = SHARD.sub(f"-{index + 1:05}-of-{split.count:05}", name)
        shards.append(shard := named if other == name else _read_one(folder, other))
        if shard.section("split", _ShardMetadata) != split.model_copy(update={"no": index}):
            raise UnreadableGguf(
                f"{shard.label} is not shard {index + 1} of the same model as {name}. {REMEDY}"
            )
    whole = GgufModel([shard.headers[0] for shard in shards])
    listed, distinct = sum(len(header.tensors) for header in whole.headers), len(whole.tensors)
    if not first_only and not listed == distinct == (split.tensors or listed):
        raise UnreadableGguf(
            f"The shards of {whole.label} hold {distinct} distinct tensors, not {split.tensors or listed}. "
            "Download them all again."
        )
    return whole


def _read_one(folder: ModelFolder, name: str) -> GgufModel:
    if (size := folder.size(name)) is None:
        raise UnreadableGguf(
            f"The shard {name} is missing from {folder.hub or folder.path}. Put every shard there."
        )
    label = f"{name} of {folder.hub}" if folder.is_remote(name) else str(folder.path / name)
    # aria2 makes a file its full length at once, and fills it in any order.
    if (record := folder.path / f"{name}.aria2").exists():
        raise UnreadableGguf(
            f"{label} is not fully downloaded, since {record.name} lies beside it. Let aria2 finish."
        )
    return GgufModel([parse_header(GgufFile(name, label, size, partial(folder.read, name)))])
