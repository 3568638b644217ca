"""Reads some rows of a weight from a checkpoint's files, as its `WeightSource` describes.

Each transform turns the region that is wanted of its output into the regions that it needs of its inputs. Only
those are read, so packing takes the same memory however large a tensor is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from infc.artifact.schema.sources import (
    Concatenate,
    MapValues,
    Permute,
    Slice,
    Stack,
    TensorExtent,
    TensorRef,
    Transpose,
    WeightSource,
)
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor, read_header
from infc.formats.packing import QuantizedFields, dequantize
from infc.formats.weights import FORMATS, ROW_MULTIPLE, QuantizedFormat, round_up
from infc.weights.encodings import ENCODINGS, EncodedMatrix, decode_gptq_embedding

Shape = tuple[int, ...]
_REMEDY = "Download or copy the checkpoint again."
_ITEMS_AT_ONCE = 1 << 18
Rows = np.ndarray | QuantizedFields
"""Floats, or quantised blocks. Blocks can change rows, but their columns stay in the file's order."""


@dataclass(frozen=True)
class Region:
    """The indices of some rows and columns of a matrix."""

    rows: np.ndarray
    columns: np.ndarray
    expert: int | None = None
    """Which matrix it is, in a tensor that holds one for each expert."""

    def moved(self, axis: int, move: Callable[[np.ndarray], np.ndarray]) -> "Region":
        return replace(self, columns=move(self.columns)) if axis else replace(self, rows=move(self.rows))


class CheckpointReader:
    def __init__(self, find: Callable[[str], Path]) -> None:
        """`find` gives a file by its name, and is asked only for those that are read."""
        self._find = cache(find)
        self._header = cache(lambda file: read_header(self._find(file), _REMEDY))

    def tensor(self, ref: TensorRef) -> StoredTensor:
        if extent := ref.extent:
            return StoredTensor(ref.name, self._find(ref.file), extent.offset, extent.dtype, extent.shape)
        return self._header(ref.file)[ref.name]

    def array(self, ref: TensorRef) -> np.ndarray:
        return self.tensor(ref).map()

    def fetch(self, tensor: StoredTensor) -> np.ndarray:
        """Map a tensor that was listed while its file may still have been on the hub."""
        return self.array(tensor_ref(tensor))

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
            return decode_gptq_embedding(data, parts, encoding.settings, region.rows)[:, columns]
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
    extent = TensorExtent(offset=tensor.offset, dtype=tensor.dtype, shape=tensor.shape)
    return TensorRef(file=tensor.path.name, name=tensor.name, extent=extent if with_extent else None)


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


def read_region(source: WeightSource, region: Region, decode: Callable[[WeightSource, Region], Rows]) -> Rows:
    """A region of a source's result. `decode` reads a region of a tensor as its file has it."""
    if not source.transforms:
        return decode(source, region)
    earlier, rows = source.model_copy(update={"transforms": source.transforms[:-1]}), region.rows

    def read(needed: Region, input: WeightSource = earlier) -> Rows:
        return read_region(input, needed, decode)

    match transform := source.transforms[-1]:
        case Slice(start=start, step=step):
            return read(region.moved(transform.axis, lambda index: start + step * index))
        case Transpose():
            return _floats(read(replace(region, rows=region.columns, columns=rows))).T
        case Permute():
            size = len(order := permute_order(transform))
            return read(region.moved(transform.axis, lambda at: at // size * size + order[at % size]))
        case Concatenate():
            inputs, parts = (earlier, transform.other), (rows >= transform.rows).astype(int)
            rows = rows - parts * transform.rows
            return _join(parts, rows, lambda part, own: read(replace(region, rows=own), inputs[part]))
        case Stack(others=others):

            def read_expert(expert: int, own: np.ndarray) -> Rows:
                if others is not None:
                    return read(Region(own, region.columns), (earlier, *others)[expert])
                return read(Region(own, region.columns, expert))

            # Padding repeats an expert's last row.
            experts, rows = np.divmod(rows, round_up(transform.rows, ROW_MULTIPLE))
            return _join(experts, np.minimum(rows, transform.rows - 1), read_expert)
        case MapValues():
            values = transform.scale * _floats(read(region)).astype(np.float32) + transform.offset
            if transform.log and not (values >= 0).all():
                raise InfcError(
                    f"In {source.tensor.file}, {source.tensor.name} should hold only "
                    f"{'negative' if transform.scale < 0 else 'positive'} numbers. Download the file again."
                )
            return np.log(np.maximum(values, np.finfo(np.float32).tiny)) if transform.log else values


def permute(order: np.ndarray, axis: int = 0) -> Permute:
    """The transform whose result has, at each index, what its input has at `order[index]`."""
    runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    return Permute(ranges=tuple((int(run[0]), int(run[-1]) + 1, 1) for run in runs), axis=1 if axis else 0)


def permute_order(transform: Permute) -> np.ndarray:
    return np.concatenate([np.arange(*bounds) for bounds in transform.ranges])


def sorted_positions(keys: np.ndarray) -> np.ndarray:
    """Where a stable sort by these keys puts each item."""
    return np.argsort(np.argsort(keys, kind="stable"))


def _floats(rows: Rows) -> np.ndarray:
    assert isinstance(rows, np.ndarray), "Quantised blocks cannot follow this transform."
    return rows


def _join(parts: np.ndarray, rows: np.ndarray, read: Callable[[int, np.ndarray], Rows]) -> Rows:
    """Gather rows from several inputs. Each is row `rows[i]` of the input `parts[i]`."""
    pieces, order = [read(part, rows[parts == part]) for part in np.unique(parts)], sorted_positions(parts)
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(list(map(_floats, pieces)))[order]
    names = [name for name, array in vars(pieces[0]).items() if array.size]
    fields = {name: np.concatenate([getattr(piece, name) for piece in pieces])[order] for name in names}
    return QuantizedFields(**fields)
