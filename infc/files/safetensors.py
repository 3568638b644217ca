"""Safetensors files, read through a mapping and written as a stream.

The safetensors library gives no offsets, copies what it reads and wants a whole file in memory to write.
"""

import json
import math
import mmap
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter

from infc.errors import InfcError
from infc.files import mappings
from infc.formats.dtypes import numpy_type

_DTYPE_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "BOOL": 1, "C64": 8} | {
    f"{kind}{8 * size}": size for kind in "IU" for size in (1, 2, 4, 8)
}
_AS_BYTES = "F8_E8M0", "BOOL"
_MAX_HEADER_BYTES = 100_000_000
_LFS_POINTER = b"version https://git-lfs"

_Count = Annotated[int, Field(ge=0, lt=1 << 63, strict=True)]


class _HeaderEntry(BaseModel):
    dtype: str
    shape: Annotated[tuple[_Count, ...], Field(max_length=32)]
    data_offsets: tuple[_Count, _Count]


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a file."""

    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def map(self) -> np.ndarray:
        """A read-only view. Its pages count as this process's memory only while the view lives."""
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        length = skipped + math.prod(self.shape) * self._number_type.itemsize
        with self.path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < self.offset - skipped + length:
                raise InfcError(f"{self.path} ends inside {self.name}. Download or copy it again.")
            mapping = mappings.MappedFile.of(file.fileno(), self.path, self.offset - skipped, length)
        return np.frombuffer(mapping, self._number_type, math.prod(self.shape), skipped).reshape(self.shape)

    @property
    def _number_type(self) -> np.dtype:
        return numpy_type("u8" if self.dtype in _AS_BYTES else self.dtype.lower())


def refuse_lfs_pointer(path: Path) -> None:
    # A pipe can be read only once.
    if path.is_fifo():
        return
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InfcError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository, or "
                "download it with `hf download`."
            )


def read_header(path: Path, remedy: str) -> dict[str, StoredTensor]:
    """List a file's tensors, having checked their sizes against the file's."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        return parse_header(
            path, path.stat().st_size, lambda offset, count: os.pread(file.fileno(), count, offset), remedy
        )


def parse_header(
    path: Path, size: int, read: Callable[[int, int], bytes], remedy: str
) -> dict[str, StoredTensor]:
    """Lists the tensors of a file that need not be on disk. `read` takes an offset and a count."""
    length = int.from_bytes(read(0, 8), "little")
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise InfcError(f"{path} is truncated or is not a safetensors file. {remedy}")
    try:
        header = TypeAdapter(dict[str, object]).validate_json(read(8, length))
        header.pop("__metadata__", None)
        entries = TypeAdapter(dict[str, _HeaderEntry]).validate_python(header)
    except ValueError:
        raise InfcError(f"{path} has a damaged safetensors header. {remedy}") from None
    needed = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if needed > size:
        raise InfcError(f"{path} is truncated: it has {size:,} of {needed:,} bytes. {remedy}")
    if unknown := [
        f"{name!r} ({entry.dtype[:20]})" for name, entry in entries.items() if entry.dtype not in _DTYPE_BYTES
    ]:
        more = f" and {len(unknown) - 5:,} more" if len(unknown) > 5 else ""
        raise InfcError(
            f"{path} has tensors of a type that infc does not read: {', '.join(unknown[:5])}{more}. Use a "
            "checkpoint whose floats are F32, F16, BF16 or F8_E4M3."
        )
    for name, entry in entries.items():
        start, end = entry.data_offsets
        if end - start != math.prod(entry.shape) * _DTYPE_BYTES[entry.dtype]:
            raise InfcError(f"In {path}, the size of {name!r} does not match its shape. {remedy}")
    return {
        name: StoredTensor(name, path, 8 + length + entry.data_offsets[0], entry.dtype, entry.shape)
        for name, entry in entries.items()
    }


def write_tensors(
    path: Path, tensors: Mapping[str, tuple[str, tuple[int, ...]]], pieces: Iterable[np.ndarray]
) -> None:
    """Write tensors, given by dtype and shape, whose bytes arrive in order. Data starts on a cache line."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * _DTYPE_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        written = sum(file.write(np.ascontiguousarray(piece).data) for piece in pieces)
    assert written == end, f"{path}: {written} bytes arrived for a header that lists {end}"
