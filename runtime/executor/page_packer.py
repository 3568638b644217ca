"""A page or a state between two engines: a disk tier's file, in an order that no device or split decides.

The caches follow each other by name, each as a card holds it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from infc.artifact.schema.caches import CacheKind, CacheSpec
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS
from infc.runtime.cache.page_codec import ChecksumCodec
from infc.runtime.executor.base import Executor


class _Span(NamedTuple):
    cache: CacheSpec
    start: int
    """In a slot."""
    is_transposed: bool


class PagePacker:
    def __init__(self, executor: Executor, kind: CacheKind) -> None:
        spans, self.bytes, program = {}, 0, executor.program
        for stage in executor.stage_infos:
            for (own, size), names in program.cache_groups(*stage.layers).items():
                for name in names if own == kind else ():
                    is_transposed = stage.traits.transposed_keys and name.startswith("keys.")
                    spans[name] = _Span(program.caches[name], self.bytes, is_transposed)
                    self.bytes += size
        self._spans, self._seal = [spans[name] for name in sorted(spans)], ChecksumCodec()

    def pack(self, keys: Sequence[bytes], slots: Sequence[np.ndarray]) -> np.ndarray:
        """A file in each row. One array crosses between processes with far fewer copies than many would."""
        files = np.empty((len(slots), self._seal.overhead + self.bytes), np.uint8)
        for key, slot, file in zip(keys, slots, files, strict=False):
            self._order(slot, page := file[self._seal.overhead :])
            file[: self._seal.overhead] = np.frombuffer(self._seal.close(key, page)[0], np.uint8)
        return files

    def _order(self, slot: np.ndarray, page: np.ndarray) -> None:
        at = 0
        for cache, start, is_transposed in self._spans:
            own = page[at : (at := at + cache.page_bytes)]
            own[:] = slot[start : start + len(own)]
            if is_transposed:
                _transpose(own, cache, cache.width)

    def unpack(self, key: bytes, file: np.ndarray) -> np.ndarray | None:
        """None if the file is not what was packed for this key."""
        opened = self._seal.open(key, file.data)
        if opened is None or len(opened) != self.bytes:
            return None
        page, slot, at = np.frombuffer(opened, np.uint8), np.empty(self.bytes, np.uint8), 0
        for cache, start, is_transposed in self._spans:
            own = slot[start : start + cache.page_bytes]
            own[:] = page[at : (at := at + len(own))]
            if is_transposed:
                _transpose(own, cache, PAGE_TOKENS)
        return slot


def _transpose(page: np.ndarray, cache: CacheSpec, rows: int) -> None:
    """Each head's codes, which now lie in that many rows. The scales after them stay."""
    size = CACHE_FORMATS[cache.format].code_bytes
    codes = page[: cache.heads * cache.width * PAGE_TOKENS * size].view(f"u{size}")
    codes[:] = codes.reshape(cache.heads, rows, -1).swapaxes(1, 2).flatten()
