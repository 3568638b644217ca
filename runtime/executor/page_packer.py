"""Packs a page or a state for another engine, in an order that does not depend on the devices or the split.

The result is a disk tier's file. In it the caches follow each other by name, and no keys are transposed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from infc.artifact.schema.caches import CacheKind, CacheSpec
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS
from infc.runtime.cache.page_codec import ChecksumCodec
from infc.runtime.executor.base import Executor


class _CacheSpan(NamedTuple):
    """Where one cache's part of a page lies in a RAM slot."""

    cache: CacheSpec
    start: int
    is_transposed: bool


class PagePacker:
    def __init__(self, executor: Executor, kind: CacheKind) -> None:
        spans, self.bytes, program = {}, 0, executor.program
        for stage in executor.stage_infos:
            for (own, size), names in program.cache_groups(*stage.layers).items():
                for name in names if own == kind else ():
                    is_transposed = stage.traits.transposed_keys and name.startswith("keys.")
                    spans[name] = _CacheSpan(program.caches[name], self.bytes, is_transposed)
                    self.bytes += size
        self._spans, self._codec = [spans[name] for name in sorted(spans)], ChecksumCodec()

    def pack(self, keys: Sequence[bytes], slots: Sequence[np.ndarray]) -> np.ndarray:
        """A file in each row. One array crosses between processes with far fewer copies than many would."""
        header = self._codec.overhead
        files = np.empty((len(slots), header + self.bytes), np.uint8)
        for key, slot, file in zip(keys, slots, files, strict=False):
            self._copy(slot, file[header:], to_slot=False)
            file[:header] = np.frombuffer(self._codec.encode(key, file[header:])[0], np.uint8)
        return files

    def unpack(self, key: bytes, file: np.ndarray) -> np.ndarray | None:
        """A slot's bytes, or None if the file is not what was packed for this key."""
        page = self._codec.decode(key, file.data)
        if page is None or len(page) != self.bytes:
            return None
        self._copy(slot := np.empty(self.bytes, np.uint8), np.frombuffer(page, np.uint8), to_slot=True)
        return slot

    def _copy(self, slot: np.ndarray, page: np.ndarray, to_slot: bool) -> None:
        at = 0
        for cache, start, is_transposed in self._spans:
            parts = slot[start : start + cache.page_bytes], page[at : (at := at + cache.page_bytes)]
            target, source = parts if to_slot else parts[::-1]
            target[:] = source
            if is_transposed:
                _transpose(target, cache, PAGE_TOKENS if to_slot else cache.width)


def _transpose(page: np.ndarray, cache: CacheSpec, rows: int) -> None:
    """Transpose each head's codes, which now lie in that many rows. The scales after them stay."""
    size = CACHE_FORMATS[cache.format].code_bytes
    codes = page[: cache.heads * cache.width * PAGE_TOKENS * size].view(f"u{size}")
    codes[:] = codes.reshape(cache.heads, rows, -1).swapaxes(1, 2).flatten()
