"""Reads a few small tensors while compiling, with no download of the hub's files that hold them."""

import json
import math
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from infc.artifact.manifest import Extent, Recipe
from infc.artifact.numbers import numpy_type
from infc.artifact.sources import Sources
from infc.compiler.frontend.checkpoint import Checkpoint


class SmallTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._files, self._whole = checkpoint.files, checkpoint.sources()
        self._extents = cache(self._read_extents)

    def values(self, recipe: Recipe, shape: tuple[int, ...]) -> np.ndarray:
        is_plain = not (recipe.encoding or recipe.expert_rows or recipe.continued)
        if not is_plain or not self._files.is_remote(recipe.file):
            return self._whole.values(recipe, shape).astype(np.float32, copy=False)
        extent = recipe.extent or self._extents(recipe.file)[recipe.tensor]
        size = math.prod(extent.shape) * numpy_type(extent.dtype.lower()).itemsize
        data = self._files.read(recipe.file, extent.offset, size)
        with tempfile.NamedTemporaryFile() as copy:
            Path(copy.name).write_bytes(data)
            alone = recipe.model_copy(update={"extent": extent.model_copy(update={"offset": 0})})
            return Sources(lambda _: Path(copy.name)).values(alone, shape).astype(np.float32)

    def _read_extents(self, file: str) -> dict[str, Extent]:
        length = int.from_bytes(self._files.read(file, 0, 8), "little")
        return {
            name: Extent(
                offset=8 + length + entry["data_offsets"][0], dtype=entry["dtype"], shape=entry["shape"]
            )
            for name, entry in json.loads(self._files.read(file, 8, length)).items()
            if name != "__metadata__"
        }
