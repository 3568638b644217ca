"""The schema of the caches, in which a program keeps what it needs of earlier tokens."""

from typing import Literal

import numpy as np

from infc.files.records import FrozenModel
from infc.formats.kv_cache import CACHE_FORMATS, PageLayout

CacheKind = Literal["pages", "window", "state"]
"""What a cache retains: every token, the latest ones, or one recurrent state. Each kind has its own pool."""


class Cut(FrozenModel):
    """The part of a weight or a cache that one device of a tensor-parallel stage holds: runs along one axis."""

    axis: int
    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, axis: int, places: np.ndarray) -> "Cut":
        runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
        return cls(axis=axis, ranges=tuple((int(run[0]), int(run[-1]) + 1) for run in runs))

    @property
    def places(self) -> np.ndarray:
        return np.concatenate([np.arange(*each) for each in self.ranges])

    def __str__(self) -> str:
        return ":," * self.axis + "+".join(f"{start}:{stop}" for start, stop in self.ranges)


class CacheSpec(FrozenModel):
    """A cache's retention, number format and shape, from which the runtime sizes its pools."""

    kind: CacheKind = "pages"
    format: str
    heads: int
    width: int
    window: int = 0
    cut: Cut | None = None
    """Along its heads or its width."""

    @property
    def page_bytes(self) -> int:
        """The bytes of a page, or of one state."""
        if self.kind == "state":
            return 4 * self.heads * self.width
        return PageLayout(CACHE_FORMATS[self.format], self.heads, self.width).page_bytes
