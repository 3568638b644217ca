"""Checks the files of an ONNX model. It does not import onnx, which takes longer than all of this.

The tensors' bytes are taken out of the model's protobuf, and their offsets are left in their place. The protobuf
library would copy every weight into memory, and does not say where in the file a field lay.
"""

from collections.abc import Iterator
from mmap import mmap
from pathlib import Path, PureWindowsPath

from infc.errors import InfcError
from infc.files.mappings import MappedFile
from infc.files.safetensors import refuse_lfs_pointer
from infc.hub.folder import ModelFolder

REMEDY = "Download or copy the model again."
_TOKENIZERS = "tokenizer.json", "tokenizer.model", "vocab.json"
CONFIGS = "config.json", "genai_config.json"
_INSIDE = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
"""The fields, by number, through which a message can hold a tensor."""
_FLAT_DATA = 4, 9, 10
"""float_data, raw_data and double_data, which are all little-endian arrays."""
_GRAPH, _OPSET, _EXTERNAL_DATA, _DATA_LOCATION = 7, 8, 13, 14
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_SMALL_NODE, _MAX_DEPTH = 256, 40

Buffer = bytes | mmap


def text_folders(folder: Path) -> list[Path]:
    """The model's folder, then its parent if the model is only a part of that."""
    alone = not any((folder / name).is_file() for name in (*CONFIGS, *_TOKENIZERS))
    return [folder, folder.parent] if alone or folder.name == "onnx" else [folder]


def tokenizer_folder(folder: Path) -> Path:
    folders = text_folders(folder)
    for names in _TOKENIZERS, CONFIGS:
        for candidate in folders:
            if any((candidate / name).is_file() for name in names):
                return candidate
    return folder


def fetch_checked(folder: ModelFolder, name: str) -> list[Path]:
    """Fetch a graph and then its external data, and check that they are whole."""
    files = [path := folder.fetch(name)]
    for location, size in read_stripped(path).external.items():
        folder.fetch(data := _data_name(path, location))
        files.append(data_file(path, data))
        require_bytes(files[-1], size)
    return files


def read_stripped(path: Path) -> "StrippedModel":
    require_bytes(path, 1)
    with path.open("rb") as file, MappedFile.of(file.fileno(), path) as data:
        try:
            return StrippedModel(data, path.name)
        except MalformedProtobuf as problem:
            raise InfcError(f"{path} {problem}. {REMEDY}") from None


def require_bytes(path: Path, needed: int) -> None:
    refuse_lfs_pointer(path)
    if (size := path.stat().st_size) < needed:
        raise InfcError(f"{path} is truncated: it has {size:,} of at least {needed:,} bytes. {REMEDY}")


def _data_name(model: Path, location: str) -> str:
    """The name of a file of external data, which must lie beside the model."""
    if location == model.name:
        return location
    # This class takes either slash for a separator.
    path = PureWindowsPath(location)
    if (outside := path.anchor or ".." in path.parts) or len(path.parts) != 1:
        where = "outside the model's folder" if outside else "not beside it"
        raise InfcError(
            f"{model} keeps external data in {location!r}, which is {where}. Save the model again with its "
            "data in the same folder."
        )
    return path.name


def data_file(model: Path, location: str) -> Path:
    """Find external data. A link may lead only to where the model itself is kept, as those in the hub's cache do."""
    path = model.parent / _data_name(model, location)
    if not path.is_file():
        raise InfcError(
            f"{model} keeps weights in {path.name}, which is not beside it. Download or copy it too."
        )
    repositories = (folder.parent for folder in model.parents if folder.name == "snapshots")
    caches = [folder.parent for folder in repositories if folder.name.startswith("models--")]
    target = path.resolve()
    is_inside = any(target.is_relative_to(folder.resolve()) for folder in (model.parent, *caches))
    if not is_inside and target.parent != model.resolve().parent:
        raise InfcError(
            f"The external data {path} is a link to {target}, which is outside the model's folder. Put the file "
            "itself there."
        )
    return path


class MalformedProtobuf(Exception):
    """Says how the bytes fail to be a message."""


class StrippedModel:
    """An ONNX model without its tensors' bytes. In `model` they are external data that lies in `file` itself."""

    def __init__(self, data: Buffer, file: str) -> None:
        self._data, self._file = data, file.encode(errors="replace")
        self.external: dict[str, int] = {}
        """The other files that it names, with the minimum size of each."""
        if not {field[0] for field in _fields(data, 0, len(data))} >= {_GRAPH, _OPSET}:
            raise MalformedProtobuf("is truncated or is not an ONNX model: it lacks a graph or an opset")
        self.model = self._message(0, len(data), "model", 0)

    def _message(self, start: int, end: int, kind: str, depth: int) -> bytes:
        if depth > _MAX_DEPTH:
            raise MalformedProtobuf("nests its graphs too deeply")
        if kind == "tensor":
            return self._tensor(start, end)
        parts = []
        for number, first, content, last in _fields(self._data, start, end):
            inner = _INSIDE[kind].get(number)
            if inner == "node" and last - first < _SMALL_NODE and b"location" not in self._data[first:last]:
                inner = None
            if inner and content:
                parts.append(_delimited(number, self._message(content, last, inner, depth + 1)))
            else:
                parts.append(self._data[first:last])
        return b"".join(parts)

    def _tensor(self, start: int, end: int) -> bytes:
        data, fields = self._data, list(_fields(self._data, start, end))
        flat = [(content, last) for number, _, content, last in fields if number in _FLAT_DATA]
        if len(flat) != 1 or not 0 < flat[0][0] < flat[0][1]:
            self._note_external([field[2:] for field in fields if field[0] == _EXTERNAL_DATA and field[2]])
            return data[start:end]
        [(content, last)], replaced = flat, (*_FLAT_DATA, _EXTERNAL_DATA, _DATA_LOCATION)
        parts = [data[first:stop] for number, first, _, stop in fields if number not in replaced]
        entries = {b"location": self._file, b"offset": b"%d" % content, b"length": b"%d" % (last - content)}
        for key, value in entries.items():
            parts.append(_delimited(_EXTERNAL_DATA, _delimited(1, key) + _delimited(2, value)))
        return b"".join(parts) + bytes([_DATA_LOCATION << 3, 1])

    def _note_external(self, spans: list[tuple[int, int]]) -> None:
        entries = {}
        for span in spans:
            pair = {number: self._data[at:last] for number, _, at, last in _fields(self._data, *span) if at}
            entries[pair.get(1)] = pair.get(2, b"")
        if b"location" in entries:
            try:
                location = entries[b"location"].decode()
                end = int(entries.get(b"offset", 0)) + int(entries.get(b"length", 0))
            except ValueError:
                raise MalformedProtobuf(f"is damaged at byte {spans[0][0]:,}") from None
            self.external[location] = max(end, self.external.get(location, 0))


def _fields(data: Buffer, place: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, its start, the start of its content if it has a length (or 0), and its end."""
    while place < end:
        first, content = place, 0
        tag, place = _varint(data, place, end)
        if tag < 8 or tag & 7 not in (_VARINT, _DELIMITED, *_FIXED_SIZES):
            raise MalformedProtobuf(f"is not an ONNX file, or is damaged at byte {first:,}")
        if tag & 7 == _DELIMITED:
            length, content = _varint(data, place, end)
            place = content + length
        elif tag & 7 == _VARINT:
            _, place = _varint(data, place, end)
        else:
            place += _FIXED_SIZES[tag & 7]
        if place > len(data):
            raise MalformedProtobuf(f"is truncated: it has {len(data):,} of at least {place:,} bytes")
        if place > end:
            raise MalformedProtobuf(f"is damaged at byte {first:,}")
        yield tag >> 3, first, content, place


def _varint(data: Buffer, place: int, end: int) -> tuple[int, int]:
    value = 0
    for index in range(place, min(place + 10, end)):
        value |= (data[index] & 127) << 7 * (index - place)
        if data[index] < 128:
            return value, index + 1
    raise MalformedProtobuf(f"is truncated or damaged at byte {place:,}")


def _delimited(number: int, content: bytes) -> bytes:
    head, length = bytearray([number << 3 | _DELIMITED]), len(content)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + content
