"""Parses a GGUF model's metadata and tensors, from one file or from all of its shards.

Every count is checked against the file's size before it is used. `gguf.GGUFReader` makes an array of each string,
and takes many seconds over a vocabulary.
"""

import math
import re
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn, TypeVar

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from infc.compiler.frontend.config_files import validate
from infc.compiler.frontend.interface import FLOAT_FORMATS
from infc.errors import InfcError
from infc.formats.dtypes import numpy_type
from infc.formats.weights import round_up
from infc.hub.folder import ModelFolder
from infc.weights.gguf_blocks import BLOCK_TYPES

MAGIC = b"GGUF"
REMEDY = "Download or copy it again."
RECONVERT = "Use a file from a current llama.cpp's converter, or the model's safetensors checkpoint."
"""The remedy for a file that is whole, and so would be the same if it were downloaded again."""

EXPERT_TABLE = "ffn_gate_tid2eid.weight"
"""A tensor of integers, which gives each token id its experts in a layer."""
DRAFT_TOKENS = "d2t"
"""The other one, which gives the model's token for each of a drafter's."""
DRAFTERS = "dflash", "eagle3"
"""The architectures that --draft takes."""

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_HEADER_BYTES, _MAX_LIST_LENGTH, _MAX_LIST_DEPTH = 1 << 28, 1 << 21, 4
_READABLE_TYPES = {*FLOAT_FORMATS, *BLOCK_TYPES}
_TRUNCATED = "truncated or damaged"
_HTML = b"<!", b"<html"
_OTHER_FILES: dict[bytes | tuple[bytes, ...], str] = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself.",
    (b"lmgg", b"fmgg", b"tjgg"): "is in the GGML format that came before GGUF. Download the model as GGUF.",
    _HTML: "is a web page, not a GGUF file. Download the file itself, or give its hub name and tag.",
}
SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_SIDE_TYPES = {
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "mmproj": "a multimodal projector",
}
_SIDE_ARCHITECTURES = {
    "clip": "a multimodal projector",
    "controlvector": "a control vector",
    "eagle3|dflash.*|dspark|.*[-_](assistant|mtp)": "a draft that works only on another model's hidden states",
}
Schema = TypeVar("Schema", bound=BaseModel)


class UnreadableGguf(InfcError):
    """A file is incomplete or damaged, or is no GGUF file that infc reads."""


@dataclass(frozen=True)
class GgufFile:
    """One file, on a disk or on the hub."""

    name: str
    label: str
    """For messages."""
    size: int
    read: Callable[[int, int], bytes]
    """Takes an offset and a count."""


@dataclass(frozen=True)
class GgufTensor:
    name: str
    file: GgufFile
    kind: str
    """GGUF's name for its type, or "type N" for one that has none."""
    shape: tuple[int, ...]
    """With the columns last, which is the reverse of the file's order."""
    offset: int
    bytes: int


@dataclass(frozen=True)
class GgufModel:
    """The header of one file, or those of all of a model's shards."""

    files: list[GgufFile]
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    raw: bytes

    @property
    def label(self) -> str:
        return self.files[0].label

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
        known = (what for name, what in _SIDE_ARCHITECTURES.items() if re.fullmatch(name, self.architecture))
        if what := _SIDE_TYPES.get(kind) or next(known, None):
            usage = ", and name this one in --draft" * (self.architecture in DRAFTERS)
            return f"{self.label} is {what}, not a language model. Give the model's own file{usage}."
        if not self.tensors:
            return f"{self.label} has no tensors. A vocabulary alone serves only `infc tokenize`."
        has_layers = any(name.startswith("blk.0.") for name in self.tensors)
        if self.metadata.get(f"{self.architecture}.nextn_predict_layers") and not has_layers:
            return (
                f"{self.label} holds only a multi-token-prediction layer. Give a file of the whole model that "
                "includes the layer, with --draft builtin."
            )
        return None

    def check_types(self) -> None:
        weights = (
            tensor for name, tensor in self.tensors.items() if not name.endswith((EXPERT_TABLE, DRAFT_TOKENS))
        )
        if unread := [tensor for tensor in weights if tensor.kind not in _READABLE_TYPES]:
            lists = (
                f"{kind} ({abbreviate(tensor.name for tensor in unread if tensor.kind == kind)})"
                for kind in dict.fromkeys(tensor.kind for tensor in unread)
            )
            raise InfcError(
                f"{unread[0].file.label} has tensors of an unknown type: {'; '.join(lists)}. Choose a file in one of "
                "llama.cpp's usual types, such as Q4_K_M."
            )

    def vector(self, name: str) -> list[float] | None:
        if (tensor := self.tensors.get(name)) is None:
            return None
        if tensor.kind not in FLOAT_FORMATS or len(tensor.shape) != 1 or tensor.shape[0] > 1 << 16:
            raise InfcError(f"In {self.label}, {name} is not a short list of floats. {RECONVERT}")
        data = tensor.file.read(tensor.offset, tensor.bytes)
        return np.frombuffer(data, numpy_type(tensor.kind.lower())).astype(float).tolist()


class _Cursor:
    """Reads a header from its start, fetching more of the file as it goes."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.data, self.at = file, b"", 0

    def refuse(self, problem: str) -> NoReturn:
        raise UnreadableGguf(f"{self.file.label} {problem}")

    def fail(self, cause: str, state: str = "damaged") -> NoReturn:
        self.refuse(f"is {state}: {cause}. {REMEDY}")

    def reach(self, end: int) -> None:
        if end > self.file.size:
            self.fail(f"its header runs past the end of its {self.file.size:,} bytes", _TRUNCATED)
        if end > _MAX_HEADER_BYTES:
            self.fail(f"its header claims more than {_MAX_HEADER_BYTES:,} bytes")
        if end > (held := len(self.data)):
            self.data += self.file.read(held, min(self.file.size, max(end, 3 * held, 1 << 20)) - held)
            if end > len(self.data):
                self.fail("it shrank while it was being read")

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        first, self.at = self.at, self.at + count * struct.calcsize(f"<{code}")
        self.reach(self.at)
        return struct.unpack_from(f"<{count}{code}", self.data, first)

    def count(self, what: str, min_bytes: int) -> int:
        [count] = self.numbers("Q")
        if count * min_bytes > self.file.size - self.at:
            self.fail(
                f"it counts {count:,} {what}, more than its {self.file.size:,} bytes can hold", _TRUNCATED
            )
        if count > _MAX_LIST_LENGTH:
            self.fail(f"it counts {count:,} {what}")
        return count

    def strings(self, count: int) -> list[str]:
        found, data, at, length_at = [], self.data, self.at, struct.Struct("<Q").unpack_from
        for _ in range(count):
            if (first := at + 8) > len(data):
                self.reach(first)
                data = self.data
            if (at := first + length_at(data, at)[0]) > len(data):
                self.reach(at)
                data = self.data
            found.append(data[first:at].decode(errors="replace"))
        self.at = at
        return found

    def values(self, key: str, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in _SCALARS:
            return list(self.numbers(_SCALARS[kind], count))
        if kind == _STRING:
            return self.strings(count)
        if kind != _ARRAY or depth > _MAX_LIST_DEPTH:
            self.fail(f"the value of {key[:80]!r} has the unknown type {kind}, or is nested too deeply")
        lists = []
        for _ in range(count):
            [inner] = self.numbers("I")
            size = struct.calcsize(_SCALARS.get(inner, "Q"))
            lists.append(self.values(key, inner, self.count(f"items in {key[:80]!r}", size), depth + 1))
        return lists


def parse_header(file: GgufFile) -> GgufModel:
    cursor = _Cursor(file)
    _check_start(cursor)
    tensor_count, key_count = cursor.count("tensors", 24), cursor.count("metadata entries", 13)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        [key] = cursor.strings(1)
        if key in metadata:
            cursor.fail(f"it has {key[:80]!r} twice")
        [metadata[key]] = cursor.values(key, cursor.numbers("I")[0], 1)
    entries: dict[str, tuple[tuple[int, ...], int, int]] = {}
    for _ in range(tensor_count):
        [name], [rank] = cursor.strings(1), cursor.numbers("I")
        if name in entries or not 1 <= rank <= 4:
            fault = "comes twice" if name in entries else f"has {rank} dimensions"
            cursor.fail(f"the tensor {name[:80]!r} {fault}")
        entries[name] = cursor.numbers("Q", rank)[::-1], cursor.numbers("I")[0], cursor.numbers("Q")[0]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        cursor.fail("general.alignment is not a power of two")
    start = round_up(cursor.at, alignment)
    tensors = [
        _tensor(cursor, name, shape, kind, start + offset) for name, (shape, kind, offset) in entries.items()
    ]
    if (needed := max((tensor.offset + tensor.bytes for tensor in tensors), default=0)) > file.size:
        cursor.fail(f"it has {file.size:,} of {needed:,} bytes", "truncated")
    for before, after in pairwise(sorted(tensors, key=lambda tensor: tensor.offset)):
        if before.offset + before.bytes > after.offset:
            cursor.fail(f"the tensors {before.name[:80]!r} and {after.name[:80]!r} overlap")
    if misaligned := [tensor for tensor in tensors if tensor.offset % alignment]:
        cursor.fail(f"the tensor {misaligned[0].name[:80]!r} is not aligned")
    return GgufModel([file], metadata, {tensor.name: tensor for tensor in tensors}, cursor.data[: cursor.at])


def _check_start(cursor: _Cursor) -> None:
    cursor.reach(min(cursor.file.size, 64))
    if not MAGIC.startswith(cursor.data[:4]):
        known = (cause for start, cause in _OTHER_FILES.items() if cursor.data.startswith(start))
        cursor.refuse(next(known, f"is not a GGUF file: it does not start with GGUF. {REMEDY}"))
    _, version = cursor.numbers("I", 2)
    if version and not version & 0xFFFF:
        cursor.refuse(
            "is big-endian. Download the usual file, or convert it with `gguf-convert-endian FILE little`."
        )
    if version not in (2, 3):
        cursor.refuse(f"is GGUF version {version}, and infc reads 2 and 3. Download a current file.")


def _tensor(cursor: _Cursor, name: str, shape: tuple[int, ...], number: int, offset: int) -> GgufTensor:
    import gguf

    if number not in gguf.GGML_QUANT_SIZES:
        return GgufTensor(name, cursor.file, f"type {number}", shape, offset, 0)
    kind = gguf.GGMLQuantizationType(number)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    if shape[-1] % block or not all(shape):
        cursor.fail(f"the tensor {name[:80]!r} has the shape {list(shape)}, which {kind.name} cannot hold")
    return GgufTensor(name, cursor.file, kind.name, shape, offset, math.prod(shape) // block * size)


class _ShardMetadata(BaseModel):
    no: NonNegativeInt = 0
    count: NonNegativeInt = 1
    tensors: NonNegativeInt | None = Field(None, alias="tensors.count")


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
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    listed = sum(len(shard.tensors) for shard in shards)
    if not first_only and not listed == len(tensors) == (split.tensors or listed):
        raise UnreadableGguf(
            f"The shards of {shards[0].label} hold {len(tensors)} distinct tensors, not {split.tensors or listed}. "
            "Download them all again."
        )
    raw = b"".join(shard.raw for shard in shards)
    return GgufModel([shard.files[0] for shard in shards], shards[0].metadata, tensors, raw)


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
    return parse_header(GgufFile(name, label, size, partial(folder.read, name)))
