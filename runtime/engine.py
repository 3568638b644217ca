"""`infc.Engine`: requests in, tokens out."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, Self

from infc.artifact.reader import Artifact
from infc.artifact.step import MAX_SEQUENCES
from infc.errors import InfcError, RequestError
from infc.runtime.config import (
    DEFAULT_PREFILL_FROM,
    DEFAULT_QUEUE,
    DEFAULT_STEP_TIMEOUT,
    EngineConfig,
    PathLike,
    Size,
    Spread,
)
from infc.runtime.core.builder import assemble, corpus_for
from infc.runtime.core.client import Letter
from infc.runtime.core.engine_core import EngineCore
from infc.runtime.core.statistics import Statistics
from infc.runtime.devices.registry import Driver
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.generation.request_state import DeltaOrError, RequestState
from infc.runtime.loading.loader import load_executor
from infc.runtime.loading.migration import open_artifact
from infc.runtime.requests.outputs import Completion, Delta
from infc.runtime.requests.request import Request
from infc.runtime.speculation.policy import Mode
from infc.utils.progress import Progress, silent

if TYPE_CHECKING:
    from infc.runtime.devices.registry import Driver, DriverMaker
    from infc.runtime.fleet.replica_client import ReplicaClient

Prompt = str | list[int] | Request | None


class Engine:
    """Runs an artifact on a thread of its own. Requests that are open together, from any threads, share each step."""

    def __init__(
        self,
        artifact: PathLike,
        *,
        device: Literal["auto", "cpu"] = "auto",
        threads: int | None = None,
        max_batch: int | None = None,
        max_queue: int = DEFAULT_QUEUE,
        step_budget: float | None = None,
        kv_memory: Size | None = None,
        ram_cache: Size | None = None,
        disk_cache: PathLike | None = None,
        disk_cache_size: Size | None = None,
        disk_cache_key: str | bytes | None = None,
        speculate: Mode = "auto",
        ngram_corpus: PathLike | Sequence[PathLike] | None = None,
        weights_from: PathLike | Sequence[PathLike] | None = None,
        overlap: bool = True,
        cpu_fallback: bool = True,
        driver: "Driver | DriverMaker | None" = None,
        progress: Progress = silent,
        cluster: str | None = None,
        replicas: int = 1,
        prefill: PathLike | None = None,
        prefill_workers: int = 1,
        prefill_from: int = DEFAULT_PREFILL_FROM,
        step_timeout: float = DEFAULT_STEP_TIMEOUT,
    ) -> None:
        """The arguments are the options of `infc run`: sizes are bytes or like "4GB", and `step_budget` is in ms.

        `disk_cache_key` is the passphrase itself. Without `cpu_fallback`, an artifact for cards needs its cards.
        `driver` stands in for the machine's CUDA driver. On a `cluster` it is a function of the workers' artifacts
        that makes one. Of several workers, one whose step takes over `step_timeout` seconds is started again.
        """
        if disk_cache and disk_cache_key is None and "INFC_DISK_CACHE_KEY" in os.environ:
            disk_cache_key = os.environ["INFC_DISK_CACHE_KEY"].strip()
        options = EngineConfig(
            device=device,
            threads=threads,
            max_batch=max_batch,
            max_queue=max_queue,
            step_budget=step_budget,
            kv_memory=kv_memory,
            ram_cache=ram_cache,
            disk_cache=disk_cache,
            disk_cache_size=disk_cache_size,
            disk_cache_key=disk_cache_key,
            speculate=speculate,
            ngram_corpus=_paths(ngram_corpus),
            overlap=overlap,
        )
        spread = Spread(cluster, replicas, prefill, prefill_workers, prefill_from, step_timeout)
        opened = open_artifact(artifact, _paths(weights_from), progress)
        self._stepper, self.setting = _open(opened, options, spread, driver, cpu_fallback, progress)
        self._mail = self._stepper.mail
        self._closer = weakref.finalize(self, _close, self._stepper, os.getpid())
        self._window = 4 * (max_batch or MAX_SEQUENCES) * replicas
        self.uses_cards, self.max_open = self._stepper.uses_cards, self._mail.most_open
        self.model, self.max_context = self.setting.model, self.setting.max_context

    @property
    def has_chat_template(self) -> bool:
        return self.setting.codec.has_chat_template

    @property
    def stopped(self) -> InfcError | None:
        """Why the engine takes no more requests: it was closed, or a device failed."""
        return self._mail.ended

    def generate(self, prompt: Prompt = None, **fields: Any) -> Completion:
        """Answer a raw prompt, or `messages=[...]`. The other arguments are the fields of `Request`."""
        job = self.prepare(prompt, fields, streamed=False)
        return Completion.fold(job.request.id, list(self._follow(job)))

    def stream(self, prompt: Prompt = None, **fields: Any) -> Generator[Delta, None, None]:
        """Like `generate`, token by token. Closing the iterator cancels the request."""
        return self._follow(self.prepare(prompt, fields, streamed=True))

    def generate_batch(
        self, requests: Iterable[Request | Mapping[str, Any] | RequestError]
    ) -> Iterator[Completion | RequestError]:
        """Run requests together, and yield results in their order. A bad request yields its error."""
        pending = map(self._start_or_refuse, requests)
        window: deque[tuple[RequestState, SimpleQueue[list[DeltaOrError]]] | RequestError] = deque()
        try:
            while True:
                # Looking well past a full batch keeps it full behind one slow answer.
                for entry in islice(pending, self._window - len(window)):
                    window.append(entry)
                if not window:
                    return
                yield first if isinstance(first := window[0], RequestError) else _result(*first)
                window.popleft()
        finally:
            for entry in window:
                if not isinstance(entry, RequestError):
                    self.cancel(entry[0])

    def statistics(self) -> Statistics:
        return self.statistics_soon().result()

    def statistics_soon(self) -> Future[Statistics]:
        """They are taken between two steps."""
        return self._stepper.statistics_soon()

    @property
    def last_step_time(self) -> float:
        """When a step last ended, by `time.monotonic`."""
        return self._stepper.last_landing

    @property
    def busy_since(self) -> float | None:
        """When the present step began, by the same clock. None when there is nothing to do."""
        return self._stepper.busy_since

    def refuse(self, reason: InfcError) -> None:
        """Take no more requests. Those that `close` then fails get this reason too."""
        self._mail.end(reason)

    def abandon(self, reason: InfcError) -> None:
        """For an engine that is stuck: take no more requests, and never wait for its thread."""
        self.refuse(reason)
        self._closer.detach()

    def close(self) -> None:
        """Open requests fail, and what is bound for the disk cache is written."""
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The three steps of a request, for readers of other kinds, such as `AsyncEngine`.

    def prepare(self, prompt: Prompt, fields: dict[str, Any], streamed: bool) -> RequestState:
        if not isinstance(prompt, Request):
            prompt = Request.parse({"prompt": prompt, **fields})
        elif fields:
            prompt = Request.parse(prompt.model_dump() | fields)
        return RequestState(prompt, self.setting, streamed)

    def start(
        self, job: RequestState, put: Callable[[list[DeltaOrError]], object], bounded: bool = True
    ) -> None:
        job.put = put
        self.start_all([job], bounded)

    def start_all(self, jobs: Sequence[RequestState], bounded: bool = True) -> None:
        """Each job has its `put` already. All start, or none does."""
        letters: list[Letter] = [("start", job) for job in jobs]
        self._mail.send(*letters, choices=sum(job.request.n for job in jobs), bounded=bounded)

    def cancel(self, job: RequestState) -> None:
        self._mail.cancel(job)

    def pause(self, job: RequestState) -> None:
        """For a reader that has fallen behind. Its pages go to the cache, and its place in the batch to others."""
        self._mail.inbox.put(("pause", job))

    def resume(self, job: RequestState) -> None:
        self._mail.inbox.put(("resume", job))

    def _start_or_refuse(
        self, request: Request | Mapping[str, Any] | RequestError
    ) -> tuple[RequestState, SimpleQueue[list[DeltaOrError]]] | RequestError:
        if isinstance(request, RequestError):
            return request
        try:
            job = RequestState(Request.parse(request), self.setting, streamed=False)
        except RequestError as error:
            return error
        parcels: SimpleQueue[list[DeltaOrError]] = SimpleQueue()
        # The window is the batch's own bound.
        self.start(job, parcels.put, bounded=False)
        return job, parcels

    def _follow(self, job: RequestState) -> Generator[Delta, None, None]:
        parcels: SimpleQueue[list[DeltaOrError]] = SimpleQueue()
        try:
            self.start(job, parcels.put)
            yield from _deltas(job, parcels)
        finally:
            self.cancel(job)


def _open(
    artifact: Artifact,
    options: EngineConfig,
    spread: Spread,
    driver: "Driver | DriverMaker | None",
    cpu_fallback: bool,
    progress: Progress,
) -> "tuple[EngineCore | ReplicaClient, InputProcessor]":
    if spread.is_fleet:
        from infc.runtime.fleet.launcher import launch

        return launch(artifact, options, spread, driver, cpu_fallback, progress)
    load = partial(
        load_executor,
        artifact,
        device=options.device,
        driver=driver([artifact]) if callable(driver) else driver,
        threads=options.threads,
        cpu_fallback=cpu_fallback,
        progress=progress,
    )
    return assemble(artifact, options, load, corpus_for(artifact, options, progress))


def _paths(given: PathLike | Sequence[PathLike] | None) -> Sequence[PathLike]:
    return [given] if isinstance(given, str | os.PathLike) else given or ()


def _deltas(job: RequestState, parcels: SimpleQueue[list[DeltaOrError]]) -> Iterator[Delta]:
    unfinished = job.request.n
    while unfinished:
        for item in parcels.get():
            if isinstance(item, InfcError):
                raise item
            unfinished -= item.finish_reason is not None
            yield item


def _result(job: RequestState, parcels: SimpleQueue[list[DeltaOrError]]) -> Completion | RequestError:
    try:
        return Completion.fold(job.request.id, list(_deltas(job, parcels)))
    except RequestError as error:
        return error


def _close(stepper: "EngineCore | ReplicaClient", owner: int) -> None:
    if os.getpid() == owner:
        stepper.stop()
