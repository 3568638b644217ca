"""Moves a prompt's pages and states from a prefill worker to the replica that will answer it."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np

from infc.artifact.schema.caches import CacheKind, CacheSpec
from infc.formats.kv_cache import CACHE_FORMATS, PAGE_TOKENS
from infc.runtime.cache.base import PageCopy, PageName
from infc.runtime.cache.disk import ChecksumCodec
from infc.runtime.cache.receiver import KVReceiver
from infc.runtime.cache.tiers import MAX_COPIES, TieredCache
from infc.runtime.chat.prompt import TokenizedPrompt
from infc.runtime.core.engine_core import EngineCore
from infc.runtime.executor.base import Executor
from infc.runtime.fleet.messages import PrefillClient
from infc.runtime.generation.request_state import RequestState
from infc.runtime.requests.request import Request

_MAX_EXPORT_BYTES = 64 << 20
"""The most that one export carries. The prefill worker's steps wait while it is copied."""
_MAX_IMPORTS = 4
"""The prompts of one replica that are with a prefill worker at once. Others wait for their turn."""
_OWNER_FIELDS = {"model", "tenant", "cache_group", "cache_salt", "priority"}
"""The fields of a request that decide whose cache and whose turn its prefill uses."""
_Call = Callable[[Callable[[], Any]], Any]
"""Runs a function on the engine's thread, and waits for its result."""


class _CacheSpan(NamedTuple):
    """Where one device's part of one cache's page lies in a RAM slot, and where the whole lies in a file."""

    cache: CacheSpec
    start: int
    is_transposed: bool
    whole: CacheSpec
    whole_start: int


class PagePacker:
    """Packs a page or a state for another engine, in an order that does not depend on the devices or the split.

    The result is a disk tier's file. In it the caches follow each other by name, and no keys are transposed.
    """

    def __init__(self, executor: Executor, kind: CacheKind) -> None:
        caches, self._spans, self._slot_bytes = executor.program.caches, list[_CacheSpan](), 0
        held = [
            (stage, *each) for stage in executor.stage_infos for each in stage.caches if each[1].kind == kind
        ]
        names = sorted({name for _, name, _ in held})
        *starts, self.bytes = accumulate((caches[name].page_bytes for name in names), initial=0)
        for stage, name, cache in held:
            is_transposed = stage.traits.transposed_keys and "keys" in name.split(".")
            self._spans.append(
                _CacheSpan(cache, self._slot_bytes, is_transposed, caches[name], starts[names.index(name)])
            )
            self._slot_bytes += cache.page_bytes
        self._codec = ChecksumCodec()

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
        self._copy(slot := np.empty(self._slot_bytes, np.uint8), np.frombuffer(page, np.uint8), to_slot=True)
        return slot

    def _copy(self, slot: np.ndarray, page: np.ndarray, to_slot: bool) -> None:
        for cache, start, is_transposed, whole, at in self._spans:
            index: Any = (*[slice(None)] * cache.cut.axis, cache.cut.places) if cache.cut else (slice(None),)
            for own, every in zip(
                _by_head(slot[start:], cache, is_transposed), _by_head(page[at:], whole), strict=True
            ):
                if to_slot:
                    own[:] = every[index]
                else:
                    every[index] = own


def _by_head(page: np.ndarray, cache: CacheSpec, is_transposed: bool = False) -> list[np.ndarray]:
    """Views of a state as [head, width], or of a page's codes as [head, token, width] and of its scales."""
    if cache.kind == "state":
        return [page[: cache.page_bytes].view("u4").reshape(cache.heads, -1)]
    size = CACHE_FORMATS[cache.format].code_bytes
    end, shape = cache.heads * cache.width * PAGE_TOKENS * size, (cache.heads, PAGE_TOKENS, cache.width)
    codes = page[:end].view(f"u{size}")
    codes = (
        codes.reshape(cache.heads, cache.width, -1).swapaxes(1, 2) if is_transposed else codes.reshape(shape)
    )
    return [codes, page[end : cache.page_bytes].reshape(cache.heads, -1)]


class KVExporter:
    """The prefill worker's side. It copies pages out through RAM slots of its own, which no tier knows."""

    def __init__(self, core: EngineCore, call: _Call, kind: CacheKind) -> None:
        self._call, self._pool = call, core.kv_manager.caches[kind].pool
        self._packer = PagePacker(core.executor, kind)
        self._copier = core.executor.page_copier(_pages_per_export(self._packer), kind)
        self._lock = threading.Lock()

    def export(self, keys: Sequence[bytes]) -> np.ndarray:
        with self._lock:
            count = self._call(partial(self._copy, keys))
            return self._packer.pack(keys, list(map(self._copier.load, range(count))))

    def _copy(self, keys: Sequence[bytes]) -> int:
        found = takewhile(self._pool.by_key.__contains__, keys[: self._copier.slots])
        copies = (PageCopy(self._pool.by_key[key], slot, to_device=False) for slot, key in enumerate(found))
        reserved = list(takewhile(lambda copy: self._copier.reserve(copy.slot), copies))
        self._copier.move(reserved, before_next_step=False).finish()
        return len(reserved)


class KVImport(NamedTuple):
    """A request that waits for its prompt's pages."""

    id: int
    state: RequestState
    prefill: PrefillClient
    is_wanted: Callable[[], bool]
    on_done: Callable[[], None]
    """It is always called, on any thread and whatever has arrived."""


class KVImporter:
    """The replica's side. Whatever does not arrive is a cache miss, which the replica computes."""

    def __init__(self, core: EngineCore, call: _Call, receiver: KVReceiver) -> None:
        self._core, self._call, self._receiver = core, call, receiver
        self._packers = {kind: PagePacker(core.executor, kind) for kind in core.kv_manager.caches}
        self._threads, self._lock = ThreadPoolExecutor(_MAX_IMPORTS, "infc-importer"), threading.Lock()
        self._waiting: list[KVImport] = []
        self._running: Counter[str | None] = Counter()
        """The imports under way, by tenant."""
        self._received: dict[int, list[PageName]] = {}

    def start(self, task: KVImport) -> None:
        self._core.input_queue.put(partial(self._enqueue, task))

    def release(self, id: int) -> None:
        """Drop the pages that came for a request, which has taken them by now or never will."""
        self._receiver.remove(*self._received.pop(id, ()))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _enqueue(self, task: KVImport) -> None:
        """A prompt that is mostly cached must not queue behind those that are not."""
        if self._core.health().stopped or not self._missing(task):
            task.on_done()
            return
        with self._lock:
            self._waiting.append(task)
        self._threads.submit(self._run_next)

    def _run_next(self) -> None:
        """As in the batch, the turn goes to the best priority, and then to the tenant that has fewest."""

        def turn(task: KVImport) -> tuple[int, int]:
            return task.state.request.priority, self._running[task.state.request.tenant]

        with self._lock:
            self._waiting.remove(task := min(self._waiting, key=turn))
            self._running += (own := Counter([task.state.request.tenant]))
        received = self._received[task.id] = []
        began = time.monotonic()
        try:
            if task.is_wanted():
                self._fetch(task, received)
        except Exception as error:
            if task.is_wanted() and not self._core.health().stopped:
                logging.getLogger("infc").warning("A replica reads a prompt by itself. %s", error)
        task.state.first_step_time = began if received else 0.0
        task.on_done()
        with self._lock:
            self._running -= own

    def _fetch(self, task: KVImport, received: list[PageName]) -> None:
        """Have the prompt prefilled, put its pages in the receiver, and list them in `received`."""
        if not (found := self._call(partial(self._missing, task))):
            return
        (held, end, missing), state = found, task.state
        # A token past the last page makes that page's end a checkpoint.
        prompt = TokenizedPrompt(
            state.prompt.tokens[: end * PAGE_TOKENS + 1], checkpoints=state.prompt.checkpoints
        )
        request = Request(prompt=[0], max_tokens=1, **state.request.model_dump(include=_OWNER_FIELDS))
        if not (result := task.prefill.worker.prefill(task.id, request, prompt)):
            return
        for choice in state.choices:
            choice.max_cached = min(choice.max_cached, max(held * PAGE_TOKENS, result.cached_tokens))
        for kind, indexes in missing.items():
            pages = self._pages(task.prefill, kind, [result.keys[index] for index in indexes])
            for index, page in zip(indexes, pages, strict=False):
                name = kind, state.choices[0].keys[index]
                if page is None or not task.is_wanted() or not self._receiver.put(name, page):
                    break
                received.append(name)

    def _pages(
        self, prefill: PrefillClient, kind: CacheKind, keys: list[bytes]
    ) -> Iterator[np.ndarray | None]:
        packer = self._packers[kind]
        while keys and len(files := prefill.worker.export(kind, keys[: _pages_per_export(packer)])):
            yield from map(packer.unpack, keys, files)
            keys = keys[len(files) :]

    def _missing(self, task: KVImport) -> tuple[int, int, dict[CacheKind, list[int]]] | None:
        """The page at which the replica could resume, the page up to which to prefill, and the pages that it lacks.

        None if those are too few for a prefill worker. It runs on the engine's thread.
        """
        manager, keys = self._core.kv_manager, task.state.choices[0].keys
        end = (min(len(task.state.prompt.tokens), task.prefill.max_context - 1) - 1) // PAGE_TOKENS

        run, held = manager.find_checkpoint(keys, 0, end, TieredCache.holds)
        if (end - held) * PAGE_TOKENS < task.prefill.min_tokens:
            return None
        needs = [*((manager.cache, index) for index in range(run, end)), *manager.checkpoint_needs(end)]
        missing = {
            kind: [index for own, index in needs if own is cache and not own.holds(keys[index])]
            for kind, cache in manager.caches.items()
        }
        return held, end, missing


def _pages_per_export(packer: PagePacker) -> int:
    return max(1, min(4 * MAX_COPIES, _MAX_EXPORT_BYTES // max(1, packer.bytes)))
