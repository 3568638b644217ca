"""Reads a few small tensors while compiling, with no download of the hub's files that hold them."""

import math
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np

from infc.artifact.schema.sources import TensorExtent, WeightSource
from infc.compiler.frontend.common.checkpoint import Checkpoint
from infc.compiler.frontend.huggingface.safetensors_files import file_tensors
from infc.formats.dtypes import numpy_type
from infc.weights.checkpoint_reader import CheckpointReader


class SmallTensorReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._files, self._whole = checkpoint.files, checkpoint.sources()
        self._tensors = cache(partial(file_tensors, self._files))

    def values(self, recipe: WeightSource, shape: tuple[int, ...]) -> np.ndarray:
        is_plain = not (recipe.encoding or recipe.expert_rows or recipe.continued)
        if not is_plain or not self._files.is_remote(recipe.file):
            return self._whole.values(recipe, shape).astype(np.float32, copy=False)
        extent = recipe.extent or self._tensors(recipe.file)[recipe.tensor]
        size = math.prod(extent.shape) * numpy_type(extent.dtype.lower()).itemsize
        data = self._files.read(recipe.file, extent.offset, size)
        with tempfile.NamedTemporaryFile() as copy:
            Path(copy.name).write_bytes(data)
            alone = recipe.model_copy(
                update={"extent": TensorExtent(offset=0, dtype=extent.dtype, shape=extent.shape)}
            )
            return CheckpointReader(lambda _: Path(copy.name)).values(alone, shape).astype(np.float32)
