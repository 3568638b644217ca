"""All that passes between the engine's thread and the others: requests in, and tokens out."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Literal, TypeVar

from infc.errors import InfcError, QueueFull
from infc.runtime.generation.request_state import DeltaOrError, RequestState

Letter = tuple[Literal["start", "pause", "resume", "cancel"], RequestState] | Callable[[], object]
_Answer = TypeVar("_Answer")


class Mail:
    def __init__(self, most_open: int) -> None:
        self.inbox: SimpleQueue[Letter] = SimpleQueue()
        self.ended: InfcError | None = None
        """Why the engine takes no more requests."""
        self.most_open, self._open = most_open, 0
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._outgoing: dict[RequestState, None] = {}

    # For any thread.

    def send(self, *letters: Letter, choices: int = 0, bounded: bool = True) -> None:
        """Whatever is sent is read: after the engine's last look at the inbox, this raises."""
        if os.getpid() != self._process:
            raise InfcError(
                "An engine's threads and cards do not survive a fork. Make the Engine in the child."
            )
        with self._lock:
            if self.ended:
                raise type(self.ended)(str(self.ended))
            # A lone request always fits, however many choices it has.
            if bounded and choices and self._open and self._open + choices > self.most_open:
                raise QueueFull(
                    f"The limit of {self.most_open} open requests is reached. Try again soon, or raise --max-queue."
                )
            self._open += choices
            for letter in letters:
                self.inbox.put(letter)

    def ask(self, question: Callable[[], _Answer]) -> Future[_Answer]:
        """It is answered on the engine's thread, between two steps."""
        future: Future[_Answer] = Future()

        def answer() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(question())
            except Exception as error:
                future.set_exception(error)

        self.send(answer)
        return future

    def cancel(self, job: RequestState) -> None:
        """It takes no lock, as the garbage collector may call it from anywhere."""
        if job.open:
            self.inbox.put(("cancel", job))

    def wake(self) -> None:
        self.inbox.put(_nothing)

    # For the engine's thread.

    def end(self, reason: InfcError) -> None:
        with self._lock:
            self.ended = self.ended or reason

    def closed_one(self, job: RequestState) -> None:
        job.open -= 1
        with self._lock:
            self._open -= 1

    def post(self, job: RequestState) -> None:
        if job.streamed or not job.open:
            self._outgoing[job] = None

    def deliver(self) -> None:
        """One call for each event loop, however many of its requests have news."""
        by_loop: dict[Callable[..., object] | None, list[tuple[RequestState, list[DeltaOrError]]]] = {}
        for job in self._outgoing:
            by_loop.setdefault(job.call_soon, []).append((job, job.unsent))
            job.unsent = []
            if not job.open:
                job.release()
        self._outgoing.clear()
        for call_soon, parcels in by_loop.items():
            if call_soon is None:
                _hand_over(parcels)
                continue
            with suppress(RuntimeError):
                call_soon(_hand_over, parcels)
                continue
            # The loop is closed, so nobody is reading.
            for job, _ in parcels:
                self.cancel(job)


def _hand_over(parcels: list[tuple[RequestState, list[DeltaOrError]]]) -> None:
    for job, items in parcels:
        job.put(items)


def _nothing() -> None:
    pass
