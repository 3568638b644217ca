"""A model's metadata and tensors, from one file or from all of its shards."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from infc.compiler.frontend.gguf.files.header import (
    FLOAT_TYPES,
    RECONVERT,
    REMEDY,
    GgufFile,
    GgufHeader,
    GgufTensor,
    UnreadableGguf,
    parse_header,
)
from infc.errors import InfcError, explain_validation_error
from infc.formats.dtypes import numpy_type
from infc.hub.folder import ModelFolder

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
Schema = TypeVar("Schema", bound=BaseModel)


class _Split(BaseModel):
    no: NonNegativeInt = 0
    count: NonNegativeInt = 1
    tensors: NonNegativeInt | None = Field(None, alias="tensors.count")


@dataclass(frozen=True)
class GgufModel:
    files: list[GgufFile]
    headers: list[GgufHeader]

    @property
    def label(self) -> str:
        return self.files[0].label

    @property
    def metadata(self) -> dict[str, Any]:
        return self.headers[0].metadata

    @property
    def tensors(self) -> dict[str, GgufTensor]:
        return {tensor.name: tensor for header in self.headers for tensor in header.tensors}

    def section(self, prefix: str, schema: type[Schema]) -> Schema:
        """The metadata whose keys start with a prefix and a dot."""
        keys = (key for key in self.metadata if key.startswith(f"{prefix}."))
        try:
            return schema.model_validate({key[len(prefix) + 1 :]: self.metadata[key] for key in keys})
        except ValidationError as error:
            raise InfcError(
                f"{self.label} has unusable {prefix} metadata: {explain_validation_error(error)}. {RECONVERT}"
            ) from None

    def vector(self, name: str) -> list[float] | None:
        if (tensor := self.tensors.get(name)) is None:
            return None
        if tensor.kind not in FLOAT_TYPES or len(tensor.shape) != 1 or tensor.shape[0] > 1 << 16:
            raise InfcError(f"In {self.label}, {name} is not a short list of floats. {RECONVERT}")
        data = tensor.file.read(tensor.offset, tensor.bytes)
        return np.frombuffer(data, numpy_type(tensor.kind.lower())).astype(float).tolist()


def abbreviate(names: Iterable[str], most: int = 12) -> str:
    listed = [name[:80] if name.isprintable() else ascii(name[:80]) for name in names]
    return ", ".join(listed[:most]) + f" and {len(listed) - most} more" * (len(listed) > most)


def read_gguf_model(place: ModelFolder, name: str, first_only: bool = False) -> GgufModel:
    """`name` may be any shard's. The first one has all the metadata."""
    named = _read_one(place, name)
    split = named.section("split", _Split)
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
        shards.append(shard := named if other == name else _read_one(place, other))
        if shard.section("split", _Split) != split.model_copy(update={"no": index}):
            raise UnreadableGguf(
                f"{shard.label} is not shard {index + 1} of the same model as {name}. {REMEDY}"
            )
    whole = GgufModel([shard.files[0] for shard in shards], [shard.headers[0] for shard in shards])
    listed, distinct = sum(len(header.tensors) for header in whole.headers), len(whole.tensors)
    if not first_only and not listed == distinct == (split.tensors or listed):
        raise UnreadableGguf(
            f"The shards of {whole.label} hold {distinct} distinct tensors, not {split.tensors or listed}. "
            "Download them all again."
        )
    return whole


def _read_one(place: ModelFolder, name: str) -> GgufModel:
    if (size := place.size(name)) is None:
        raise UnreadableGguf(
            f"The shard {name} is missing from {place.hub or place.path}. Put every shard there."
        )
    label = f"{name} of {place.hub}" if place.is_remote(name) else str(place.path / name)
    # aria2 makes a file its full length at once, and fills it in any order.
    if (record := place.path / f"{name}.aria2").exists():
        raise UnreadableGguf(
            f"{label} is not fully downloaded, since {record.name} lies beside it. Let aria2 finish."
        )
    file = GgufFile(name, label, size, partial(place.read, name))
    return GgufModel([file], [parse_header(file)])
