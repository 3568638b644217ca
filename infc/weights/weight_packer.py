"""Quantises and packs a checkpoint's tensors into weight files, a few megabytes at a time and through the build cache.

A build does this for `--weights copy`, and the first load does for `--weights link`.
"""

import ctypes
import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeGuard

import numpy as np

from infc.artifact.libraries import load_library
from infc.artifact.schema.manifest import WEIGHT_LAYOUT
from infc.artifact.schema.program import WeightSpec
from infc.artifact.schema.sources import CheckpointRef, WeightSource
from infc.build_cache.store import BuildCache, WatchedBuildCache, digest
from infc.errors import InfcError
from infc.files.safetensors import refuse_lfs_pointer, write_tensors
from infc.formats.dtypes import numpy_type
from infc.formats.float_quantizers import FLOAT_QUANTIZERS
from infc.formats.packing import QuantizedFields, pack, pack_dense
from infc.formats.weights import (
    FORMATS,
    LANES,
    ROW_MULTIPLE,
    DenseFormat,
    QuantizedFormat,
    WeightFormat,
    packed_shape,
    round_up,
)
from infc.utils.progress import Progress
from infc.weights.checkpoint_reader import CheckpointReader

_PIECE_WEIGHTS = 1 << 21
_PIECES_AHEAD = 32
_PACKED = "packed.safetensors"
_PACKING_VERSION = 1
"""Raise this when a change to an encoding or a quantiser changes what is packed."""
_SHARD = re.compile(r"-\d+-of-\d+\.")


class NotFinite(Exception):
    """The rows hold a NaN or an infinity, for which there is no scale."""


def needs_search(format: WeightFormat) -> TypeGuard[QuantizedFormat]:
    """Whether quantising to a format searches for its scales, and so needs the C library."""
    return isinstance(format, QuantizedFormat) and format.name not in FLOAT_QUANTIZERS


def repack(format: QuantizedFormat, fields: QuantizedFields) -> np.ndarray:
    """Pack rows that are quantised already."""
    has_nan = format.is_fp8 and (fields.codes & 127 == 127).any()
    if has_nan or not all(np.isfinite(factors).all() for factors in (fields.scales, fields.offsets)):
        raise NotFinite
    return pack(format, fields).words


class Quantizer:
    """Quantises floats. Formats whose scales need a search use a generated C library, which releases the GIL."""

    def __init__(self, library: bytes | None) -> None:
        self.identity = hashlib.sha256(library).hexdigest() if library else None
        if library:
            self._library = load_library(library)

    def pack(self, format: WeightFormat, rows: np.ndarray) -> np.ndarray:
        """Quantise and pack these rows, padded like the end of a matrix."""
        if isinstance(format, DenseFormat):
            return pack_dense(format, rows).words
        if format.name in FLOAT_QUANTIZERS:
            rows = np.pad(rows.astype(np.float32), ((0, 0), (0, -rows.shape[1] % format.block)))
            if not np.isfinite(rows).all():
                raise NotFinite
            return pack(format, FLOAT_QUANTIZERS[format.name](format, rows)).words
        input_types = [numpy_type(name) for name in ("f32", "f16", "bf16")]
        if rows.dtype not in input_types:
            rows = rows.astype(np.float32)
        if spare := -len(rows) % LANES:
            rows = np.pad(rows, ((0, spare), (0, 0)))
        rows = np.ascontiguousarray(rows)
        words = np.zeros(packed_shape(format, *rows.shape), np.uint32)
        quantize = self._library[f"quantize_{format.name}"]
        quantize.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_int, ctypes.c_void_p]
        bands, input_type = len(rows) // LANES, input_types.index(rows.dtype)
        if not quantize(rows.ctypes.data, bands, rows.shape[1], input_type, words.ctypes.data):
            raise NotFinite
        return words


def pack_weights(
    weights: Mapping[str, WeightSpec],
    link: CheckpointRef,
    search_paths: Sequence[Path],
    hashes: WatchedBuildCache,
    quantizer: Quantizer,
    store: BuildCache,
    pool: Executor,
    progress: Progress,
) -> Iterator[tuple[str, Path]]:
    """Yield each weight file's name, and its path in the cache.

    Only what must be packed is looked for, in `search_paths` or on the hub, and `hashes` checks those files.
    """
    find = partial(find_checkpoint_file, link, search_paths=search_paths, store=hashes, progress=progress)
    reader = CheckpointReader(find)

    def piece(weight: WeightSpec, source: WeightSource, first: int, end: int) -> np.ndarray:
        format = FORMATS[weight.format]
        try:
            if weight.format == source.format and isinstance(format, QuantizedFormat):
                return repack(format, reader.fields(source, weight.shape, first, end))
            return quantizer.pack(format, reader.values(source, weight.shape, first, end))
        except NotFinite:
            raise InfcError(
                f"The tensor {source.tensor.name} holds NaN or infinity. Download the checkpoint again."
            ) from None

    def tasks(weight: WeightSpec, source: WeightSource) -> list[Callable[[], np.ndarray]]:
        # Files are found here, so that no two threads fetch one.
        for tensor in source.tensors:
            reader.tensor(tensor)
        if weight.format == "table":
            return [lambda: reader.values(source, weight.shape).astype(np.float32)]
        rows, columns = weight.shape
        step = round_up(-(-_PIECE_WEIGHTS // columns), ROW_MULTIPLE)
        return [partial(piece, weight, source, first, first + step) for first in range(0, rows, step)]

    @hashes.unchanged()
    def pack(names: list[str], done: int, folder: Path) -> None:
        work = [task for name in names for task in tasks(weights[name], link.sources[name])]
        progress("Packing weights", done, len(files))
        header = {name: stored_as(weights[name]) for name in names}
        write_tensors(folder / _PACKED, header, _in_order(pool, work))
        progress("Packing weights", done + 1, len(files))

    files = packed_entries(weights, link, quantizer.identity)
    for done, (file, key, names) in enumerate(files):
        with store.entry("weights", key, partial(pack, names, done)) as folder:
            yield file, folder / _PACKED


def packed_entries(
    weights: Mapping[str, WeightSpec], link: CheckpointRef, quantizer: str | None
) -> list[tuple[str, str, list[str]]]:
    """Each weight file's name, its key in the cache and its weights. `quantizer` is the hash of that library."""

    def key(names: list[str]) -> str:
        facts = []
        for name in names:
            weight, source = weights[name], link.sources[name]
            hashes = [link.files[file].sha256 for file in sorted(source.files)]
            described = link.format4_recipes.get(name) or source.model_dump()
            facts.append((name, weight.format, weight.shape, described, hashes))
        return digest(WEIGHT_LAYOUT, _PACKING_VERSION, quantizer, facts)

    files: dict[str, list[str]] = {}
    # Matrices come first, as their sizes keep every one of them aligned.
    for name in sorted(link.sources, key=lambda name: (weights[name].format == "table", name)):
        files.setdefault(str(weights[name].file), []).append(name)
    return [(file, key(names), names) for file, names in files.items()]


def stored_as(weight: WeightSpec) -> tuple[str, tuple[int, ...]]:
    """A weight's type and shape in a safetensors file."""
    if weight.format == "table":
        return "F32", weight.shape
    return "U32", packed_shape(FORMATS[weight.format], *weight.shape)


def _in_order(pool: Executor, tasks: list[Callable[[], np.ndarray]]) -> Iterator[np.ndarray]:
    """Like `pool.map`, but only a few results ahead of the reader."""
    waiting: Iterable[Future[np.ndarray]] = map(pool.submit, tasks)
    running = deque(islice(waiting, _PIECES_AHEAD))
    while running:
        result = running.popleft().result()
        running.extend(islice(waiting, 1))
        yield result


def _candidates(link: CheckpointRef, name: str, place: Path) -> Iterator[Path]:
    """The paths to try. A given file stands for its neighbours too, and one of the right size may be renamed."""
    folder, size = place if place.is_dir() else place.parent, link.files[name].bytes
    if place.is_file() and place.stat().st_size == size:
        yield place
    if place.exists():
        yield from (folder / inner / name for inner in ("", link.subfolder, "onnx"))
        renamed = sorted(folder.glob("*.gguf"))
        yield from (path for path in renamed if path.is_file() and path.stat().st_size == size)
    if len(link.files) == 1 and not _SHARD.search(name):
        yield place


def find_checkpoint_file(
    link: CheckpointRef, name: str, search_paths: Sequence[Path], store: BuildCache, progress: Progress
) -> Path:
    """Find the very file that was compiled: in some folders or files, or with none, on the hub."""
    wanted = link.files[name]
    if search_paths:
        paths = [path for place in search_paths for path in _candidates(link, name, place) if path.is_file()]
        if not paths:
            raise InfcError(
                f"There is no {name} in {' or '.join(map(str, search_paths))}. Give --weights-from the "
                "checkpoint's folder."
            )
    elif link.hub:
        from infc.hub.client import cached_blob, download

        try:
            blob = cached_blob(link.hub, wanted.sha256)
            paths = [blob or download(link.hub, link.revision, link.subfolder, name)]
        except InfcError as error:
            raise InfcError(
                f"{error} Linked weights can also come from a copy, with --weights-from."
            ) from None
    else:
        raise InfcError(
            f"The artifact links to {name} of a checkpoint that has no hub name. Give that folder with "
            "--weights-from PATH, or the file itself."
        )
    for path in paths:
        if path.stat().st_size == wanted.bytes and store.describe(path, progress=progress) == wanted:
            return path
    refuse_lfs_pointer(paths[0])
    raise InfcError(
        f"{paths[0]} is not the file that the artifact was compiled from, which has {wanted.bytes:,} bytes and the "
        f"SHA-256 {wanted.sha256}. Download it again, or compile the artifact for these weights."
    )
