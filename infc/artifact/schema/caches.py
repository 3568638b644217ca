"""The schema of the caches, in which a program keeps what it needs of earlier tokens."""

from typing import Literal

from infc.files.records import FrozenModel
from infc.formats.kv_cache import CACHE_FORMATS, PageLayout

CacheKind = Literal["pages", "window", "state"]
"""What a cache retains: every token, the latest ones, or one recurrent state. Each kind has its own pool."""


class CacheSpec(FrozenModel):
    """A cache's retention, number format and shape, from which the runtime sizes its pools."""

    kind: CacheKind = "pages"
    format: str
    heads: int
    width: int
    window: int = 0

    @property
    def page_bytes(self) -> int:
        """The bytes of a page, or of one state."""
        if self.kind == "state":
            return 4 * self.heads * self.width
        return PageLayout(CACHE_FORMATS[self.format], self.heads, self.width).page_bytes
