"""Reads some rows of a weight from a checkpoint's files, as its `WeightSource` describes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from infc.artifact.schema.sources import TensorExtent, TensorRef, WeightSource
from infc.files.safetensors import StoredTensor, read_header
from infc.formats.packing import QuantizedFields, dequantize
from infc.formats.weights import FORMATS, QuantizedFormat
from infc.weights.encodings import ENCODINGS
from infc.weights.encodings.base import EncodedMatrix
from infc.weights.encodings.safetensors import FLOAT_ENCODINGS
from infc.weights.transforms import Region, Rows, read_region, sorted_positions

Shape = tuple[int, ...]
_ITEMS_AT_ONCE = 1 << 18


class CheckpointReader:
    def __init__(self, find: Callable[[str], Path]) -> None:
        """`find` gives a file by its name, and is asked only for those that are read."""
        self._find = cache(find)
        self._header = cache(
            lambda file: read_header(self._find(file), "Download or copy the checkpoint again.")
        )

    def tensor(self, ref: TensorRef) -> StoredTensor:
        if extent := ref.extent:
            return StoredTensor(ref.name, self._find(ref.file), extent.offset, extent.dtype, extent.shape)
        return self._header(ref.file)[ref.name]

    def array(self, ref: TensorRef) -> np.ndarray:
        return self.tensor(ref).map()

    def values(
        self, source: WeightSource, shape: Shape, first: int = 0, end: int | None = None
    ) -> np.ndarray:
        """Rows of a matrix of this shape, or all of any other weight, as floats of any width."""
        values = read_region(source, _region(shape, first, end), partial(self._decode, shape, False))
        assert isinstance(values, np.ndarray)
        return values if len(shape) == 2 else values.reshape(shape or (1,))

    def fields(
        self, source: WeightSource, shape: Shape, first: int = 0, end: int | None = None
    ) -> QuantizedFields:
        """Rows of an encoded matrix, still quantised, with the columns of each group together."""
        fields = read_region(source, _region(shape, first, end), partial(self._decode, shape, True))
        assert isinstance(fields, QuantizedFields)
        return fields

    def _decode(self, shape: Shape, as_fields: bool, source: WeightSource, region: Region) -> Rows:
        expert = ... if region.expert is None else region.expert
        data, columns = self.array(source.tensor)[expert], _as_slice(region.columns)
        if not (encoding := source.encoding):
            if not data.ndim == len(shape) == 2:
                data = data.reshape(-1, shape[1] if len(shape) == 2 else 1)
            return data[_as_slice(region.rows)][:, columns]
        parts = {name: self.array(ref)[expert] for name, ref in encoding.parts.items()}
        if not encoding.format:
            return FLOAT_ENCODINGS[encoding.name](data, parts, encoding.settings, region.rows)[:, columns]
        format, groups = FORMATS[encoding.format], parts.get("g_idx")
        assert isinstance(format, QuantizedFormat)
        matrix = EncodedMatrix(format, encoding.columns, data, parts, encoding.settings)
        fields = ENCODINGS[encoding.name](matrix, region.rows)
        if groups is not None:
            fields = replace(fields, codes=fields.codes.take(np.argsort(groups, kind="stable"), axis=1))
            columns = sorted_positions(groups)[columns]
        return fields if as_fields else dequantize(format, fields)[:, columns]


def tensor_ref(tensor: StoredTensor, with_extent: bool = False) -> TensorRef:
    """A reference that holds wherever the file lies. Only a safetensors file needs no extent."""
    extent = (
        TensorExtent(offset=tensor.offset, dtype=tensor.dtype, shape=tensor.shape) if with_extent else None
    )
    return TensorRef(file=tensor.path.name, name=tensor.name, extent=extent)


def are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare two mapped tensors a few rows at a time, which stops early and takes little memory."""
    first, second = np.atleast_1d(first, second)
    step = 1 + _ITEMS_AT_ONCE // max(1, math.prod(first.shape[1:]))
    pieces = (slice(start, start + step) for start in range(0, len(first), step))
    return first.shape == second.shape and all(np.array_equal(first[rows], second[rows]) for rows in pieces)


def _region(shape: Shape, first: int, end: int | None) -> Region:
    if len(shape) != 2:
        return Region(np.arange(math.prod(shape)), np.arange(1))
    return Region(np.arange(first, min(shape[0], end or shape[0])), np.arange(shape[1]))


def _as_slice(index: np.ndarray) -> slice | np.ndarray:
    """Turn consecutive indices into a slice, which copies nothing of a mapped tensor."""
    return slice(index[0], index[-1] + 1) if len(index) and (np.diff(index) == 1).all() else index
