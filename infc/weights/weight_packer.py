"""Packs a checkpoint's tensors into weight files, a few megabytes at a time and through the build cache.

A build does this for `--weights copy`, and the first load does for `--weights link`.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from infc.artifact.schema.manifest import WEIGHT_LAYOUT
from infc.artifact.schema.program import WeightSpec
from infc.artifact.schema.sources import CheckpointRef
from infc.build_cache.store import BuildCache, digest
from infc.build_cache.watched import WatchedBuildCache
from infc.errors import InfcError
from infc.files.safetensors import write_tensors
from infc.formats.weights import FORMATS, ROW_MULTIPLE, QuantizedFormat, packed_shape, round_up
from infc.utils.progress import Progress
from infc.weights.checkpoint_files import find_checkpoint_file
from infc.weights.checkpoint_reader import CheckpointReader
from infc.weights.quantizer import NotFinite, Quantizer, repack

_PIECE_WEIGHTS = 1 << 21
_PIECES_AHEAD = 32
_PACKED = "packed.safetensors"
_PACKING = 1
"""Raise this when a change to an encoding or to `rounding.py` changes what is packed."""


def pack_weights(
    weights: Mapping[str, WeightSpec],
    link: CheckpointRef,
    places: Sequence[Path],
    checkpoint: WatchedBuildCache,
    quantizer: Quantizer,
    store: BuildCache,
    pool: Executor,
    progress: Progress,
) -> Iterator[tuple[str, Path]]:
    """Yield each weight file's name, and its place in the cache.

    Only what must be packed is looked for, in the `places` or on the hub, and `checkpoint` hashes those files.
    """
    sources = CheckpointReader(
        partial(find_checkpoint_file, link, places=places, store=checkpoint, progress=progress)
    )

    def piece(name: str, first: int, end: int | None) -> np.ndarray:
        weight, recipe = weights[name], link.recipes[name]
        if weight.format == "table":
            return sources.values(recipe, weight.shape).astype(np.float32)
        format = FORMATS[weight.format]
        try:
            if weight.format == recipe.format and isinstance(format, QuantizedFormat):
                return repack(format, sources.fields(recipe, weight.shape, first, end))
            return quantizer.pack(format, sources.values(recipe, weight.shape, first, end))
        except NotFinite:
            raise InfcError(
                f"The tensor {recipe.tensor} holds NaN or infinity. Download the checkpoint again."
            ) from None

    def tasks(name: str) -> list[Callable[[], np.ndarray]]:
        # Files are found here, so that no two threads fetch one.
        for place in link.recipes[name].places:
            sources.tensor(place)
        task = partial(piece, name)
        if weights[name].format == "table":
            return [partial(task, 0, None)]
        rows, columns = weights[name].shape
        step = round_up(-(-_PIECE_WEIGHTS // columns), ROW_MULTIPLE)
        return [partial(task, first, first + step) for first in range(0, rows, step)]

    @checkpoint.unchanged()
    def pack(names: list[str], done: int, folder: Path) -> None:
        work = [task for name in names for task in tasks(name)]
        progress("Packing weights", done, len(files))
        write_tensors(
            folder / _PACKED, {name: stored_as(weights[name]) for name in names}, _in_order(pool, work)
        )
        progress("Packing weights", done + 1, len(files))

    files = packed_entries(weights, link, quantizer.identity)
    for done, (file, (key, names)) in enumerate(files.items()):
        with store.entry("weights", key, partial(pack, names, done)) as folder:
            yield file, folder / _PACKED


def packed_entries(
    weights: Mapping[str, WeightSpec], link: CheckpointRef, quantizer: str | None
) -> dict[str, tuple[str, list[str]]]:
    """For each weight file, its key in the cache and its weights. `quantizer` is the hash of that library."""

    def key(names: list[str]) -> str:
        inputs = [
            (
                name,
                weights[name].format,
                weights[name].shape,
                link.recipes[name].model_dump(),
                [link.files[file].sha256 for file in sorted(link.recipes[name].files)],
            )
            for name in names
        ]
        return digest(WEIGHT_LAYOUT, _PACKING, quantizer, inputs)

    files: dict[str, list[str]] = {}
    # Matrices come first, as their sizes keep every one of them aligned.
    for name in sorted(link.recipes, key=lambda name: (weights[name].format == "table", name)):
        files.setdefault(str(weights[name].file), []).append(name)
    return {file: (key(names), names) for file, names in files.items()}


def stored_as(weight: WeightSpec) -> tuple[str, tuple[int, ...]]:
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
