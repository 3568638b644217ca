"""Carries out a recipe: reads some rows of a weight from a checkpoint's files."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from infc.artifact.schema.sources import TensorRef, WeightSource
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor, read_header
from infc.formats.packing import QuantizedFields, dequantize
from infc.formats.weights import FORMATS, ROW_MULTIPLE, QuantizedFormat, round_up
from infc.weights.encodings import ENCODINGS
from infc.weights.encodings.base import EncodedMatrix
from infc.weights.encodings.safetensors import FLOAT_ENCODINGS


def column_places(groups: np.ndarray) -> np.ndarray:
    """Where each column goes when the columns of each group are put together."""
    return np.argsort(np.argsort(groups, kind="stable"), kind="stable")


def as_runs(order: np.ndarray) -> tuple[tuple[int, int], ...]:
    runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs)


def from_runs(runs: Iterable[tuple[int, int]]) -> np.ndarray:
    return np.concatenate([np.arange(*run) for run in runs])


class CheckpointReader:
    def __init__(self, find: Callable[[str], Path]) -> None:
        """`find` gives a file by its name, and is asked only for those that are read."""
        self._find = cache(find)
        self._header = cache(
            lambda file: read_header(self._find(file), "Download or copy the checkpoint again.")
        )

    def tensor(self, place: TensorRef) -> StoredTensor:
        if extent := place.extent:
            return StoredTensor(
                place.tensor, self._find(place.file), extent.offset, extent.dtype, extent.shape
            )
        return self._header(place.file)[place.tensor]

    def values(
        self, recipe: WeightSource, shape: tuple[int, ...], first: int = 0, end: int | None = None
    ) -> np.ndarray:
        """Rows of a weight of this shape, as floats of any width."""
        if not recipe.expert_rows:
            return self._values(recipe, shape, first, end)
        if not recipe.members and len(self.tensor(recipe).shape) == 2:
            # A bias for each expert.
            return self.tensor(recipe).map()[:, recipe.first_row :: recipe.row_step][:, : shape[1]]
        return np.concatenate(
            [self._values(*read)[rows] for read, rows in _experts(recipe, shape, first, end)]
        )

    def fields(
        self, recipe: WeightSource, shape: tuple[int, ...], first: int = 0, end: int | None = None
    ) -> QuantizedFields:
        """Rows of an encoded matrix, with the columns of each group together."""
        if not recipe.expert_rows:
            return self._fields(recipe, shape, first, end)
        pieces = [(vars(self._fields(*read)), rows) for read, rows in _experts(recipe, shape, first, end)]
        present = [name for name, array in pieces[0][0].items() if array.size]
        return QuantizedFields(
            **{name: np.concatenate([own[name][rows] for own, rows in pieces]) for name in present}
        )

    def _mapped(self, recipe: WeightSource, expert: int | None) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        def mapped(place: TensorRef) -> np.ndarray:
            data = self.tensor(place).map()
            return data if expert is None else data[expert]

        return mapped(recipe), {name: mapped(place) for name, place in recipe.parts.items()}

    def _values(
        self,
        recipe: WeightSource,
        shape: tuple[int, ...],
        first: int,
        end: int | None,
        expert: int | None = None,
    ) -> np.ndarray:
        data, parts = self._mapped(recipe, expert)
        if widen := FLOAT_ENCODINGS.get(str(recipe.encoding)):
            return widen(data, parts, recipe.settings, *_span(recipe, shape, first, end))
        if recipe.encoding:
            values = dequantize(_format(recipe), self._fields(recipe, shape, first, end, expert))
            return values[:, column_places(parts["g_idx"]) if "g_idx" in parts else _columns(recipe)]
        if len(shape) != 2:
            numbers = self._rows(recipe, data.reshape(-1), *_span(recipe, (math.prod(shape),), 0, None))
            return _restored(recipe, numbers).reshape(shape or (1,))
        data = (data.T if recipe.transposed else data).reshape(-1, shape[1])
        return self._rows(recipe, data, *_span(recipe, shape, first, end))[:, _columns(recipe)]

    def _fields(
        self,
        recipe: WeightSource,
        shape: tuple[int, ...],
        first: int,
        end: int | None,
        expert: int | None = None,
    ) -> QuantizedFields:
        assert recipe.encoding and not recipe.transposed
        (data, parts), (first, end) = self._mapped(recipe, expert), _span(recipe, shape, first, end)
        if recipe.rotary_heads or recipe.row_runs:
            data, first, end = self._rows(recipe, data, first, end), 0, end - first
        matrix = EncodedMatrix(_format(recipe), shape[1], data, parts, recipe.settings)
        fields = ENCODINGS[recipe.encoding](matrix, first, end)
        if "g_idx" in parts:
            return replace(fields, codes=fields.codes.take(np.argsort(parts["g_idx"], kind="stable"), axis=1))
        return fields

    def _rows(self, recipe: WeightSource, data: np.ndarray, first: int, end: int) -> np.ndarray:
        if recipe.rotary_heads:
            order = np.arange(len(data)).reshape(recipe.rotary_heads, -1, 2).swapaxes(1, 2).ravel()
            return data[order[first:end]]
        if not recipe.row_runs:
            return data[first:end]
        rows = from_runs(recipe.row_runs)[first:end]
        taken = data[np.minimum(rows, len(data) - 1)]
        if recipe.continued:
            beyond = rows >= len(data)
            taken[beyond] = self.tensor(recipe.continued).map()[rows[beyond] - len(data)]
        return taken


_Read = tuple[WeightSource, tuple[int, int], int, int, int | None]


def _experts(
    stack: WeightSource, shape: tuple[int, ...], first: int, end: int | None
) -> Iterator[tuple[_Read, np.ndarray]]:
    """For each expert among some rows of a stack: what to read, and the rows of that. Padding repeats the last."""
    padded, end = round_up(stack.expert_rows, ROW_MULTIPLE), min(shape[0], end or shape[0])
    for expert in range(first // padded, -(-end // padded)):
        own = np.arange(max(first - expert * padded, 0), min(end - expert * padded, padded))
        rows = np.minimum(own, stack.expert_rows - 1) * stack.row_step
        low, high = int(rows[0]), int(rows[-1]) + 1
        recipe, index = (stack.members[expert], None) if stack.members else (stack, expert)
        yield (recipe, (high, shape[1]), low, high, index), rows - low


def _format(recipe: WeightSource) -> QuantizedFormat:
    format = FORMATS[str(recipe.format)]
    assert isinstance(format, QuantizedFormat)
    return format


def _span(recipe: WeightSource, shape: tuple[int, ...], first: int, end: int | None) -> tuple[int, int]:
    return recipe.first_row + first, recipe.first_row + min(shape[0], end or shape[0])


def _columns(recipe: WeightSource) -> slice | np.ndarray:
    return from_runs(recipe.column_runs) if recipe.column_runs else slice(None)


def _restored(recipe: WeightSource, stored: np.ndarray) -> np.ndarray:
    if not recipe.stored_as:
        return stored
    stored = stored.astype(np.float32)
    if recipe.stored_as == "plus_one":
        return stored - 1
    if not (stored <= 0).all():
        raise InfcError(
            f"In {recipe.file}, {recipe.tensor} should hold only negative numbers. Download the file again."
        )
    return np.log(np.maximum(-stored, np.finfo(np.float32).tiny))
