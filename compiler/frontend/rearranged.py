"""Tensors whose numbers were only moved or repeated, and the cheapest IR that gives one.

Views compose on an array of places, so a chain of them costs nothing until an op computes with the result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from infc.ir.graph import Shape, Value

_MAX_RUNS = 32
"""A concatenation of more parts is a selection by a mask."""


@dataclass(frozen=True, eq=False)
class Rearranged:
    """Each number of a token's row is one of that token's numbers in some values."""

    sources: tuple[Value, ...]
    places: np.ndarray
    """Indices into the sources' rows, laid end to end. It has the tensor's shape, but for one token."""
    shape: Shape

    def moved(self, shape: Shape, move: Callable[[np.ndarray], np.ndarray]) -> "Rearranged":
        return Rearranged(self.sources, move(self.places), shape)

    def used_sources(self) -> list[Value]:
        owners, _ = _owners(self.sources, self.places)
        return [self.sources[owner] for owner in np.unique(owners)]


def with_common_sources(parts: Sequence[Rearranged]) -> tuple[tuple[Value, ...], list[np.ndarray]]:
    """The sources of several tensors, and each one's places among them."""
    sources = tuple(dict.fromkeys(source for part in parts for source in part.sources))
    starts, places = dict(zip(sources, _starts(sources), strict=True)), []
    for part in parts:
        owners, own = _owners(part.sources, part.places)
        places.append(np.array([starts[source] for source in part.sources])[owners] + own)
    return sources, places


class Emitter(Protocol):
    def emit(self, kind: str, *operands: Value, **attributes: Any) -> Value: ...

    def table(self, data: np.ndarray) -> Value: ...


def materialize(build: Emitter, sources: Sequence[Value], places: np.ndarray) -> Value:
    """Emit a value with the shape of `places`."""
    grid = places.reshape(-1, places.shape[-1] if places.ndim else 1)
    return _reshape(build, _from_sources(build, sources, grid), places.shape)


def _starts(sources: Sequence[Value]) -> np.ndarray:
    return np.cumsum([0, *(source.type.size for source in sources[:-1])])


def _owners(sources: Sequence[Value], places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which source each place lies in, and where in it."""
    starts = _starts(sources)
    owners = np.searchsorted(starts, places, "right") - 1
    return owners, places - starts[owners]


def _reshape(build: Emitter, value: Value, shape: Shape) -> Value:
    return value if value.type.shape == shape else build.emit("reshape", value, shape=shape)


def _from_sources(build: Emitter, sources: Sequence[Value], grid: np.ndarray) -> Value:
    """A value that has the numbers of a grid of [groups, columns] in their order, in any shape."""
    owners, own = _owners(sources, grid)
    if len(used := np.unique(owners)) == 1:
        return _from_source(build, sources[used[0]], own)
    if len(grid) > 1 and (owners != owners[0]).any():
        return _from_sources(build, sources, grid.reshape(1, -1))
    outer, cuts = grid.shape[:1] * (len(grid) > 1), np.flatnonzero(np.diff(owners[0])) + 1

    def part(owner: int, places: np.ndarray) -> Value:
        return _reshape(build, _from_source(build, sources[owner], places), (*outer, places.shape[1]))

    if len(cuts) < min(_MAX_RUNS, 2 * len(used)):
        runs = pairwise([0, *cuts, grid.shape[1]])
        return build.emit("concat", *(part(owners[0, start], own[:, start:end]) for start, end in runs))
    # DeepSeek-V2's keys are each head's own numbers, and then interleaved pairs that all heads share.
    if outer and owners[0, 0] not in owners[0, cuts[0] :] and ((rest := grid[:, cuts[0] :]) == rest[0]).all():
        shared = build.emit("broadcast", materialize(build, sources, rest[:1]), axis=0, count=len(grid))
        return build.emit("concat", part(owners[0, 0], own[:, : cuts[0]]), shared)
    result = None
    for owner in used:
        # Where another source will be taken, this one repeats a place of its own.
        mask = owners[0] == owner
        value = part(owner, np.where(mask, own, own[:, [mask.argmax()]]))
        chosen = result and _reshape(
            build, build.table(mask.astype(np.float32)), (*(1,) * len(outer), len(mask))
        )
        result = build.emit("where", chosen, value, result) if chosen and result else value
    assert result
    return result


def _from_source(build: Emitter, source: Value, grid: np.ndarray) -> Value:
    size = source.type.size
    if np.array_equal(grid.ravel(), np.arange(size)):
        return source
    # With the same columns from each of some groups, a kernel's index stays affine along the other axis.
    spacing = int(np.diff(grid[:, 0]).max(initial=0))
    for width in dict.fromkeys([(source.type.shape or (1,))[-1], spacing, size]):
        if width and size % width == 0:
            groups, columns = np.divmod(grid, width)
            if (groups == groups[:, :1]).all() and (columns == columns[0]).all():
                if size == width and len(grid) == 1:
                    break
                value = _reshape(build, source, (size // width, width))
                return _take(build, _take(build, value, 1, columns[0]), 0, groups[:, 0])
    copies, rest = divmod(grid.size, size)
    if size > 1 and not rest and (grid.reshape(copies, size) == np.arange(size)).all():
        return build.emit("broadcast", _reshape(build, source, (1, size)), axis=0, count=copies)
    return _take(build, _reshape(build, source, (size,)), 0, grid.ravel())


def _take(build: Emitter, value: Value, axis: int, places: np.ndarray) -> Value:
    size, first = value.type.shape[axis], int(places[0])
    step = int(places[1]) - first if len(places) > 1 else 1
    if step < 0 or (np.diff(places) != step).any():
        table = build.table(places.astype(np.float32))
        return build.emit("index_select", value, table, axis=axis, limit=int(places.max()) + 1)
    if (len(places) if step else 1) < size:
        stride = {"step": step} if step > 1 else {}
        value = build.emit("slice", value, axis=axis, start=first, stop=int(places[-1]) + 1, **stride)
    return value if step else build.emit("broadcast", value, axis=axis, count=len(places))
