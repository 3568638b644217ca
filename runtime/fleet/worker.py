"""One engine of a fleet. It takes tickets and gives parcels, and knows nothing of how they travel."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from infc.artifact.manifest import CacheKind
from infc.artifact.reader import Artifact
from infc.errors import DeviceError, InfcError, RequestError
from infc.processor import physical_memory
from infc.runtime.assembly import assemble
from infc.runtime.cache.inbox import Inbox, Name
from infc.runtime.chat.prompts import Prompt
from infc.runtime.fleet.handover import Exporter, Importer
from infc.runtime.fleet.letters import Capacity, Charter, Letter, Parcel, Reader, Reading, Ticket
from infc.runtime.generation import Item, Job
from infc.runtime.protocols import AnyPipeline
from infc.runtime.requests import Request
from infc.runtime.statistics import Statistics

_BEAT_SECONDS = 1
_Answer = TypeVar("_Answer")
_MOST_FETCHES = 4
"""The prompts of one replica that are with a prefill worker at once. Others wait for their turn."""


class Worker:
    def __init__(self, artifact: Artifact, charter: Charter, load: Callable[..., AnyPipeline]) -> None:
        sharers, self._step_timeout = charter.seats[0].sharers, charter.step_timeout
        self._inbox = Inbox(physical_memory() // 8 // sharers, charter.prefill) if charter.prefill else None
        self._stepper, self._setting = assemble(
            artifact, charter.options, load, charter.corpus, sharers, self._inbox
        )
        self._mail, self._importer = (
            self._stepper.mail,
            self._inbox and Importer(self._stepper, self._ask, self._inbox),
        )
        self._exporters: dict[CacheKind, Exporter] = {}
        self._fetchers = ThreadPoolExecutor(_MOST_FETCHES, "infc-fetcher")
        self._lock = threading.Lock()
        self._jobs: dict[int, Job] = {}
        self._fetching: set[int] = set()
        self._received: dict[int, list[Name]] = {}
        self._parcels: deque[Parcel] = deque()
        self._news = threading.Event()

    def capacity(self) -> Capacity:
        tiers = self._stepper.scheduler.roster.tiers
        return Capacity(self._setting.max_context, tiers.capacity, self._stepper.uses_cards)

    def statistics(self) -> Statistics:
        return self._result(self._stepper.statistics_soon())

    def _ask(self, question: Callable[[], _Answer]) -> _Answer:
        return self._result(self._mail.ask(question))

    def _result(self, future: Future[_Answer]) -> _Answer:
        """It never outwaits the engine."""
        while True:
            with suppress(TimeoutError):
                return future.result(_BEAT_SECONDS)
            self._check()

    def close(self) -> None:
        self._stepper.stop_soon()
        while self._stepper.thread.is_alive() and not self._is_stuck():
            self._stepper.thread.join(_BEAT_SECONDS)
        self._fetchers.shutdown(wait=False, cancel_futures=True)
        self._news.set()

    def _is_stuck(self) -> bool:
        since = self._stepper.busy_since
        return since is not None and time.monotonic() - since > self._step_timeout

    def _check(self) -> None:
        if self._is_stuck():
            self._mail.end(DeviceError(f"A step has not finished in {self._step_timeout:g} seconds."))
        if self._mail.ended:
            raise DeviceError(str(self._mail.ended))

    # As a replica.

    def post(self, letters: Sequence[Letter]) -> None:
        for letter in letters:
            if isinstance(letter, int):
                self._cancel(letter)
                continue
            try:
                self._take(letter)
            except RequestError as error:
                self._parcels.append(Parcel(letter.number, [error], [], 0))
                self._news.set()

    def collect(self) -> list[Parcel]:
        self._news.wait(_BEAT_SECONDS)
        self._news.clear()
        if not self._parcels:
            self._check()
        elif self._mail.ended:
            self._news.set()
        return [self._parcels.popleft() for _ in range(len(self._parcels))]

    def _take(self, ticket: Ticket) -> None:
        job = self._jobs[ticket.number] = Job(ticket.request, self._setting, True, ticket.prompt)
        job.made -= ticket.age
        job.first_token = job.made if ticket.is_counted else 0.0
        job.resume(ticket.answered)
        job.put, job.call_soon = partial(self._pack, ticket.number), self._deliver
        if ticket.reader:
            self._fetching.add(ticket.number)
            self._mail.send(partial(self._sort, ticket.number, job, ticket.reader))
        else:
            self._start(job)

    def _start(self, job: Job) -> None:
        self._mail.send(("start", job), choices=job.open, bounded=False)

    def _sort(self, number: int, job: Job, reader: Reader) -> None:
        """A prompt that is mostly cached must not queue behind those that are not."""
        if self._importer and not self._mail.ended and self._importer.gap(job, reader):
            self._fetchers.submit(self._fetch, number, job, reader)
        else:
            self._end_fetch(number, job)

    def _fetch(self, number: int, job: Job, reader: Reader) -> None:
        assert self._importer
        received = self._received[number] = []
        began = time.monotonic()
        try:
            if job.open:
                self._importer.fetch(job, reader, received)
        except Exception as error:
            if not self._mail.ended:
                logging.getLogger("infc").warning("A replica reads a prompt by itself. %s", error)
        finally:
            job.first_step = began if received else 0.0
            self._end_fetch(number, job)

    def _end_fetch(self, number: int, job: Job) -> None:
        with self._lock, suppress(InfcError):
            self._fetching.remove(number)
            if job.open:
                self._start(job)
            else:
                self._drop_received(number)

    def _cancel(self, number: int) -> None:
        with self._lock:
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

    def _pack(self, number: int, items: list[Item]) -> None:
        self._drop_received(number)
        if not (job := self._jobs.get(number)):
            return
        if not job.open:
            self._jobs.pop(number, None)
        # The engine's own end is no fault of the request, which goes on elsewhere.
        items = [item for item in items if isinstance(item, RequestError) or not isinstance(item, InfcError)]
        usages = [generation.usage() for generation in job.generations]
        self._parcels.append(Parcel(number, items, usages, time.monotonic() - job.first_step))

    # As a prefill worker.

    def read(self, request: Request, prompt: Prompt) -> Reading:
        job = Job(request, self._setting, False, prompt)
        items: Future[list[Item]] = Future()
        job.put = items.set_result
        self._start(job)
        if isinstance(error := self._result(items)[-1], InfcError):
            raise error
        sequence = job.generations[0].sequence
        return Reading(sequence.keys, sequence.cached)

    def export(self, kind: CacheKind, keys: Sequence[bytes]) -> list[bytes]:
        with self._lock:
            if kind not in self._exporters:
                self._exporters[kind] = Exporter(self._stepper, self._ask, kind)
        return self._exporters[kind].export(keys)
