"""A prompt's pages and states on their way from a prefill worker to the replica that will answer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from infc.artifact.schema.caches import CacheKind
from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.cache.receiver import KVReceiver, PageName
from infc.runtime.cache.tiers import MAX_COPIES, PageCopy, TieredCache
from infc.runtime.chat.prompt import TokenizedPrompt
from infc.runtime.core.engine_core import EngineCore
from infc.runtime.executor.page_packer import PagePacker
from infc.runtime.fleet.messages import PrefillClient
from infc.runtime.generation.request_state import RequestState
from infc.runtime.requests.request import Request

_PIECE_BYTES = 64 << 20
"""The most that one export carries. The prefill worker's steps wait while it is copied."""
Ask = Callable[[Callable[[], Any]], Any]
"""Gets an answer from the engine's thread."""


class _Gap(NamedTuple):
    """Between the furthest point that a replica has of a prompt, and its last page's end. Both count pages."""

    held: int
    point: int
    lacking: dict[CacheKind, list[int]]


class KVExporter:
    """The prefill worker's side. It copies through RAM slots of its own, which no tier knows."""

    def __init__(self, stepper: EngineCore, ask: Ask, kind: CacheKind) -> None:
        self._ask, self._pool = ask, stepper.scheduler.kv_manager.pools[kind].pool
        self._transfer = PagePacker(stepper.pipeline, kind)
        self._slots = stepper.pipeline.page_copier(_piece(self._transfer), kind)
        self._lock = threading.Lock()

    def export(self, keys: Sequence[bytes]) -> np.ndarray:
        with self._lock:
            count = self._ask(partial(self._copy, keys))
            return self._transfer.pack(keys, list(map(self._slots.load, range(count))))

    def _copy(self, keys: Sequence[bytes]) -> int:
        found = takewhile(self._pool.by_key.__contains__, keys[: self._slots.slots])
        copies = (PageCopy(self._pool.by_key[key], slot, to_device=False) for slot, key in enumerate(found))
        backed = list(takewhile(lambda copy: self._slots.reserve(copy.slot), copies))
        self._slots.move(backed, before_next_step=False).finish()
        return len(backed)


class KVImporter:
    """The replica's side. Whatever does not arrive is a miss, which the replica computes."""

    def __init__(self, stepper: EngineCore, ask: Ask, inbox: KVReceiver) -> None:
        self._ask, self._roster, self._inbox = ask, stepper.scheduler.kv_manager, inbox
        self._transfers = {kind: PagePacker(stepper.pipeline, kind) for kind in self._roster.pools}

    def fetch(self, number: int, job: RequestState, reader: PrefillClient, received: list[PageName]) -> None:
        """It blocks until the pages are in the inbox, and lists them in `received`."""
        request, keys = job.request, job.choices[0].sequence.keys
        if not (gap := self._ask(partial(self.gap, job, reader))):
            return
        held, point, lacking = gap
        # A token past the last page makes that page's end a point to resume at.
        tokens = job.prompt.tokens[: point * PAGE_TOKENS + 1]
        whose = {name: getattr(request, name) for name in ("model", "tenant", "cache_group", "priority")}
        reading = reader.worker.read(
            number,
            Request(prompt=[0], max_tokens=1, **whose),
            TokenizedPrompt(tokens, landmarks=job.prompt.landmarks),
        )
        if not reading:
            return
        for sequence in (generation.sequence for generation in job.choices):
            sequence.most_cached = min(sequence.most_cached, max(held * PAGE_TOKENS, reading.cached_tokens))
        for kind, indexes in lacking.items():
            pages = self._pages(reader, kind, [reading.keys[index] for index in indexes])
            for index, page in zip(indexes, pages, strict=False):
                if page is None or not job.open or not self._inbox.put(name := (kind, keys[index]), page):
                    break
                received.append(name)

    def _pages(
        self, reader: PrefillClient, kind: CacheKind, keys: list[bytes]
    ) -> Iterator[np.ndarray | None]:
        transfer = self._transfers[kind]
        while keys and len(files := reader.worker.export(kind, keys[: _piece(transfer)])):
            yield from map(transfer.unpack, keys, files)
            keys = keys[len(files) :]

    def gap(self, job: RequestState, reader: PrefillClient) -> _Gap | None:
        """None if it is too small for a prefill worker. For the engine's thread."""
        kv_manager, keys = self._roster, job.choices[0].sequence.keys
        point = (min(len(job.prompt.tokens), reader.max_context - 1) - 1) // PAGE_TOKENS

        def has(tiers: TieredCache, index: int) -> bool:
            return tiers.holds(keys[index])

        run = len(list(takewhile(partial(has, kv_manager.tiers), range(point))))
        points = (each for each in range(run, 0, -1) if all(has(*need) for need in kv_manager.tail(each)))
        if (point - (held := next(points, 0))) * PAGE_TOKENS < reader.least_tokens:
            return None
        needs = [*((kv_manager.tiers, index) for index in range(run, point)), *kv_manager.tail(point)]
        lacking = {
            kind: [index for own, index in needs if own is tiers and not has(own, index)]
            for kind, tiers in kv_manager.pools.items()
        }
        return _Gap(held, point, lacking)


def _piece(transfer: PagePacker) -> int:
    return max(1, min(4 * MAX_COPIES, _PIECE_BYTES // max(1, transfer.bytes)))
