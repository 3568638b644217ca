"""Runs a weight source's transforms on a few rows at a time.

Each transform turns the region that is wanted of its output into the regions that it needs of its inputs. Only
those are read from the checkpoint, so packing takes the same memory however large a tensor is.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from infc.artifact.schema.sources import (
    Concatenate,
    MapValues,
    Permute,
    Slice,
    Stack,
    Transpose,
    WeightSource,
)
from infc.errors import InfcError
from infc.formats.packing import QuantizedFields
from infc.formats.weights import ROW_MULTIPLE, round_up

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
            return read(
                region.moved(transform.axis, lambda index: index // size * size + order[index % size])
            )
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
    return QuantizedFields(
        **{name: np.concatenate([getattr(piece, name) for piece in pieces])[order] for name in names}
    )
