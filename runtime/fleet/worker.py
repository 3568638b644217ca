"""One engine of a fleet. It takes tickets and gives parcels, and knows nothing of how they travel."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.schema.caches import CacheKind
from infc.errors import DeviceError, InfcError, RequestError
from infc.host.processor import usable_memory
from infc.runtime.cache.receiver import KVReceiver, PageName
from infc.runtime.chat.prompt import TokenizedPrompt
from infc.runtime.core.builder import assemble
from infc.runtime.core.statistics import Statistics
from infc.runtime.executor.base import Executor
from infc.runtime.fleet.kv_transfer import KVExporter, KVImporter
from infc.runtime.fleet.messages import (
    PrefillClient,
    PrefillResult,
    WorkerConfig,
    WorkerInfo,
    WorkerMessage,
    WorkerOutput,
    WorkerRequest,
)
from infc.runtime.generation.request_state import DeltaOrError, RequestState
from infc.runtime.requests.request import Request
from infc.runtime.timeouts import POLLS, StepWatchdog

_BEAT_SECONDS = 1
_Answer = TypeVar("_Answer")
_MOST_FETCHES = 4
"""The prompts of one replica that are with a prefill worker at once. Others wait for their turn."""


class Worker:
    def __init__(
        self, artifact: Artifact, worker_config: WorkerConfig, load: Callable[..., Executor]
    ) -> None:
        sharers, self._watchdog = (
            worker_config.assignments[0].sharers,
            StepWatchdog(worker_config.step_timeout),
        )
        self._beat = min(_BEAT_SECONDS, worker_config.step_timeout / POLLS)
        self._inbox = (
            KVReceiver(usable_memory() // 8 // sharers, worker_config.prefill)
            if worker_config.prefill
            else None
        )
        self._stepper, self._setting = assemble(
            artifact, worker_config.options, load, worker_config.corpus, sharers, self._inbox
        )
        self._mail, self._importer = (
            self._stepper.mail,
            self._inbox and KVImporter(self._stepper, self._ask, self._inbox),
        )
        self._exporters: dict[CacheKind, KVExporter] = {}
        self._fetchers = ThreadPoolExecutor(_MOST_FETCHES, "infc-fetcher")
        self._builders = ThreadPoolExecutor(2, "infc-builder")
        self._lock = threading.Lock()
        self._jobs: dict[int, RequestState] = {}
        self._building: set[int] = set()
        self._fetching: set[int] = set()
        self._waiting_to_fetch: dict[int, tuple[RequestState, PrefillClient]] = {}
        self._fetches: Counter[str | None] = Counter()
        """Those under way, by tenant."""
        self._cancelled: deque[int] = deque(maxlen=4096)
        """A reading comes from a replica, so the dispatcher's cancelling can overtake it."""
        self._readings: dict[int, Future[list[DeltaOrError]]] = {}
        self._received: dict[int, list[PageName]] = {}
        self._parcels: deque[WorkerOutput] = deque()
        self._news = threading.Event()

    def capacity(self) -> WorkerInfo:
        tiers = self._stepper.scheduler.kv_manager.tiers
        return WorkerInfo(self._setting.max_context, tiers.capacity, self._stepper.uses_cards)

    def statistics(self) -> Statistics:
        return self._result(self._stepper.statistics_soon())

    def _ask(self, question: Callable[[], _Answer]) -> _Answer:
        return self._result(self._mail.ask(question))

    def _result(self, future: Future[_Answer]) -> _Answer:
        """It never outwaits the engine."""
        while True:
            with suppress(TimeoutError):
                return future.result(self._beat)
            self._check()

    def close(self) -> None:
        self._stepper.stop_soon()
        while self._stepper.thread.is_alive() and not self._is_stuck():
            self._stepper.thread.join(self._beat)
        for pool in self._fetchers, self._builders:
            pool.shutdown(wait=False, cancel_futures=True)
        self._news.set()

    def _is_stuck(self) -> bool:
        return self._watchdog.stalled_seconds(self._stepper.busy_since) > self._watchdog.limit

    def _check(self) -> None:
        if self._is_stuck():
            self._mail.end(DeviceError(f"A step has not finished in {self._watchdog.limit:g} seconds."))
        if self._mail.ended:
            raise DeviceError(str(self._mail.ended))

    # As a replica.

    def post(self, letters: Sequence[WorkerMessage]) -> None:
        self._check()
        for letter in letters:
            if isinstance(letter, int):
                self._cancel(letter)
                continue
            self._building.add(letter.number)
            if letter.answered or letter.request.has_grammar:
                # Grammars and replays take long, and others must not wait for them.
                self._builders.submit(self._take, letter)
            else:
                self._take(letter)

    def collect(self) -> list[WorkerOutput]:
        self._news.wait(self._beat)
        self._news.clear()
        if not self._parcels:
            self._check()
        elif self._mail.ended:
            self._news.set()
        return [self._parcels.popleft() for _ in range(len(self._parcels))]

    def _take(self, ticket: WorkerRequest) -> None:
        try:
            job = RequestState(ticket.request, self._setting, True, ticket.prompt)
            job.resume(ticket.answered)
        except Exception as error:
            self._building.discard(ticket.number)
            refusal = error if isinstance(error, RequestError) else InfcError(f"A replica failed: {error!r}")
            self._parcels.append(WorkerOutput(ticket.number, [refusal], [], 0))
            self._news.set()
            return
        job.made -= ticket.age
        job.first_token = job.made if ticket.is_counted else 0.0
        job.put, job.call_soon = partial(self._pack, ticket.number), self._deliver
        with self._lock, suppress(InfcError):
            if ticket.number not in self._building:
                return
            self._building.remove(ticket.number)
            self._jobs[ticket.number] = job
            if ticket.reader:
                self._fetching.add(ticket.number)
                self._mail.send(partial(self._sort, ticket.number, job, ticket.reader))
            else:
                self._start(job)

    def _start(self, job: RequestState) -> None:
        self._mail.send(("start", job), choices=job.open, bounded=False)

    def _sort(self, number: int, job: RequestState, reader: PrefillClient) -> None:
        """A prompt that is mostly cached must not queue behind those that are not."""
        if self._importer and not self._mail.ended and self._importer.gap(job, reader):
            with self._lock:
                self._waiting_to_fetch[number] = job, reader
            self._fetchers.submit(self._fetch_next)
        else:
            self._end_fetch(number, job)

    def _fetch_next(self) -> None:
        """As in the batch, the turn goes to the best priority, and then to the tenant that has fewest."""

        def turn(number: int) -> tuple[int, int]:
            request = self._waiting_to_fetch[number][0].request
            return request.priority, self._fetches[request.tenant]

        with self._lock:
            job, reader = self._waiting_to_fetch.pop(number := min(self._waiting_to_fetch, key=turn))
            self._fetches += (own := Counter([job.request.tenant]))
        self._fetch(number, job, reader)
        with self._lock:
            self._fetches -= own

    def _fetch(self, number: int, job: RequestState, reader: PrefillClient) -> None:
        assert self._importer
        received = self._received[number] = []
        began = time.monotonic()
        try:
            if job.open:
                self._importer.fetch(number, job, reader, received)
        except Exception as error:
            if job.open and not self._mail.ended:
                logging.getLogger("infc").warning("A replica reads a prompt by itself. %s", error)
        finally:
            job.first_step = began if received else 0.0
            self._end_fetch(number, job)

    def _end_fetch(self, number: int, job: RequestState) -> None:
        with self._lock, suppress(InfcError):
            self._fetching.remove(number)
            if job.open:
                self._start(job)
            else:
                self._drop_received(number)

    def _cancel(self, number: int) -> None:
        with self._lock:
            self._building.discard(number)
            self._cancelled.append(number)
            self._end_reading(number, [])
            if not (job := self._jobs.pop(number, None)):
                return
            if number in self._fetching:
                job.open = 0
            else:
                self._mail.cancel(job)
                self._drop_received(number)

    def _drop_received(self, number: int) -> None:
        if self._inbox:
            self._inbox.drop(self._received.pop(number, ()))

    def _deliver(self, hand_over: Callable[..., None], *arguments: object) -> None:
        """A step's parcels leave together."""
        hand_over(*arguments)
        self._news.set()

    def _pack(self, number: int, items: list[DeltaOrError]) -> None:
        self._drop_received(number)
        if not (job := self._jobs.get(number)):
            return
        if not job.open:
            self._jobs.pop(number, None)
        # The engine's own end is no fault of the request, which goes on elsewhere.
        items = [item for item in items if isinstance(item, RequestError) or not isinstance(item, InfcError)]
        usages = [generation.usage() for generation in job.choices]
        if items:
            self._parcels.append(WorkerOutput(number, items, usages, time.monotonic() - job.first_step))

    # As a prefill worker.

    def read(self, number: int, request: Request, prompt: TokenizedPrompt) -> PrefillResult | None:
        job = RequestState(request, self._setting, False, prompt)
        job.put = partial(self._end_reading, number)
        with self._lock:
            if number in self._cancelled:
                return None
            self._jobs[number] = job
            future = self._readings[number] = Future()
            self._start(job)
        try:
            items = self._result(future)
        finally:
            self._jobs.pop(number, None)
        if items and isinstance(items[-1], InfcError):
            raise items[-1]
        sequence = job.choices[0].sequence
        return PrefillResult(sequence.keys, sequence.cached) if items else None

    def _end_reading(self, number: int, items: list[DeltaOrError]) -> None:
        if reading := self._readings.pop(number, None):
            reading.set_result(items)

    def export(self, kind: CacheKind, keys: Sequence[bytes]) -> np.ndarray:
        with self._lock:
            if kind not in self._exporters:
                self._exporters[kind] = KVExporter(self._stepper, self._ask, kind)
        return self._exporters[kind].export(keys)
