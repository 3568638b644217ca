"""Stands in for the engine's thread: it gives each request to a replica, and to another if that one stops.

A request's job stays here, and mirrors the tokens that its reader was given. That is all that a second replica
needs, since sampling follows from the seed and the position.
"""

import logging
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from infc.errors import DamagedArtifact, DeviceError, InfcError
from infc.runtime.cache.keys import extend_keys
from infc.runtime.core.client import Letter, Mail
from infc.runtime.core.statistics import Statistics
from infc.runtime.fleet.messages import PrefillClient, WorkerOutput, WorkerRequest
from infc.runtime.fleet.routing import Route, Router
from infc.runtime.fleet.statistics import FleetStatistics
from infc.runtime.fleet.supervisor import WorkerConnection, WorkerSupervisor
from infc.runtime.generation.request_state import RequestState, ResumeState
from infc.runtime.requests.conversation import Message
from infc.runtime.requests.outputs import Delta
from infc.runtime.requests.request import Request

_LEAST_SHARE_OF_CONTEXT = 0.95
"""For a request that sets no length. A card's free memory differs a little from start to start."""
_MOST_RESUMES = 2
"""A request that brings its replica down must not take all the others with it."""


@dataclass(eq=False)
class _Errand:
    job: RequestState
    seed: int
    number: int = 0
    route: Route[WorkerConnection] | None = None
    reading: Route[WorkerConnection] | None = None
    """While a prefill worker may have it."""
    finished: set[int] = field(default_factory=set)
    resumes: int = 0


def _settled(errand: _Errand) -> Request:
    """The prompt travels as tokens, so the request keeps only its kind."""
    request, first = errand.job.request, errand.job.choices[0].sequence
    length = 0 if request.max_tokens == 0 else first.end - first.prompt_length
    messages = request.messages and [Message.model_construct(role=request.messages[-1].role)]
    bare: dict[str, object] = {
        "prompt": None if messages else "",
        "suffix": None,
        "messages": messages,
        "chat_template_kwargs": {},
    }
    return request.model_copy(update={"seed": errand.seed, "max_tokens": length, **bare})


def _has_room(link: WorkerConnection, job: RequestState) -> bool:
    """A replica that was started again may have found less memory than the first."""
    end, known = job.choices[0].sequence.end, max(len(each.sequence.tokens) for each in job.choices)
    wanted = end if job.request.max_tokens else _LEAST_SHARE_OF_CONTEXT * end
    return link.capacity.max_context >= max(wanted, min(end, known + 1))


class ReplicaClient:
    busy_since = None
    """A worker whose step is stuck is started again, and the others go on."""

    def __init__(
        self, members: Sequence[WorkerSupervisor], mail: Mail, prefill_from: int, resources: ExitStack
    ) -> None:
        self.members, self.mail, self._prefill_from, self._resources = members, mail, prefill_from, resources
        self.uses_cards = any(member.link.capacity.uses_cards for member in members)
        self.last_landing = 0.0
        self._links = {member: member.link for member in members}
        """Of those that are running."""
        self._replicas: Router[WorkerConnection] = Router()
        self._readers: Router[WorkerConnection] = Router()
        self._errands: dict[RequestState, _Errand] = {}
        self._by_number: dict[int, _Errand] = {}
        self._numbers, self._totals, self._last_loss = count(), FleetStatistics(members), ""
        self.thread = threading.Thread(target=self._serve, name="infc-engine", daemon=True)
        for member in members:
            member.start(self)
        self.thread.start()

    # For any thread.

    def stop(self) -> None:
        self.mail.inbox.put(partial(self._end, InfcError("The engine is closed. Make a new Engine.")))
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def statistics_soon(self) -> Future[Statistics]:
        self.mail.send()
        return self._totals.soon(self._links.copy())

    def joined(self, link: WorkerConnection) -> None:
        self.mail.inbox.put(partial(self._links.__setitem__, link.member, link))

    def heard(self, link: WorkerConnection, parcels: list[WorkerOutput]) -> None:
        self.mail.inbox.put(partial(self._hear, parcels))

    def lost(self, link: WorkerConnection, reason: str) -> None:
        self.mail.inbox.put(partial(self._lose, link, reason))

    def lacks_artifact(self, fault: DamagedArtifact) -> None:
        """Waiting will not bring its files back, so the engine ends with its last replica."""

        def end_if_none_runs() -> None:
            if not any(member.is_replica for member in self._links):
                self._end(DeviceError(f"The engine has stopped. {fault}"))

        self.mail.inbox.put(end_if_none_runs)

    # The dispatcher's own.

    def _serve(self) -> None:
        with self._resources:
            try:
                while not (self.mail.ended and not self._errands and self.mail.inbox.empty()):
                    self._read(self.mail.inbox.get())
                    self.mail.deliver()
            except Exception as fault:
                logging.getLogger("infc").exception("The engine failed.")
                self._end(DeviceError(f"The engine has stopped. {fault}"))
            self.mail.deliver()
            for member in self.members:
                member.stop_soon()
            for member in self.members:
                member.join()
            self._totals.close()

    def _read(self, letter: Letter) -> None:
        if callable(letter):
            letter()
            return
        order, job = letter
        if order == "start":
            seed = secrets.randbits(63) if job.request.seed is None else job.request.seed
            self._errands[job] = errand = _Errand(job, seed)
            self._send(errand)
        elif job in self._errands:
            # A paused request leaves its replica, and goes on as it would after that replica's loss.
            errand = self._errands[job]
            if errand.route:
                errand.route.worker.send(errand.number)
            self._close_route(errand)
            if order == "resume":
                self._send(errand)
            elif order == "cancel":
                self._finish(errand)

    def _send(self, errand: _Errand) -> None:
        job, first = errand.job, errand.job.choices[0].sequence
        running = [link for member, link in self._links.items() if member.is_replica]
        replicas = {link: link.load for link in running if _has_room(link, job)}
        if self.mail.ended or not replicas:
            problem = (
                "No replica that is running has the memory for this request." if running else self._last_loss
            )
            self._fail(errand, self.mail.ended or DeviceError(f"{problem} Try again soon."))
            return
        # A key pays for a request that has begun, and nothing comes back before its first token.
        job.first_step = job.first_step or time.monotonic()
        errand.number, errand.route = next(self._numbers), self._replicas.open(replicas, first.keys, job.open)
        self._by_number[errand.number] = errand
        answered = [
            ResumeState(each.sequence.tokens[first.prompt_length :], each.usage(), choice in errand.finished)
            for choice, each in enumerate(job.choices if job.has_answered else ())
        ]
        age, reader = time.monotonic() - job.made, self._reader_for(errand)
        ticket = WorkerRequest(
            errand.number, _settled(errand), job.prompt, answered, age, bool(job.first_token), reader
        )
        errand.route.worker.send(ticket)

    def _reader_for(self, errand: _Errand) -> PrefillClient | None:
        """The replica has the last word, since only it knows what it has cached."""
        readers = {link: link.load for member, link in self._links.items() if not member.is_replica}
        sequence = errand.job.choices[0].sequence
        if not readers or sequence.prompt_length <= self._prefill_from or errand.job.request.prompt_logprobs:
            return None
        errand.reading = self._readers.open(readers, sequence.keys, 0)
        link = errand.reading.worker
        return PrefillClient(link.worker, link.capacity.max_context, self._prefill_from)

    def _hear(self, parcels: list[WorkerOutput]) -> None:
        self.last_landing = now = time.monotonic()
        for number, items, usages, steps_age in parcels:
            if not (errand := self._by_number.get(number)):
                continue
            job = errand.job
            self._was_read(errand)
            if not job.first_token:
                job.first_step, job.first_token = now - steps_age, now
            for generation, usage in zip(job.choices, usages, strict=False):
                generation.mirror(usage)
            for item in items:
                if isinstance(item, Delta):
                    self._take(errand, item, now)
                else:
                    self._fail(errand, item)
            self.mail.post(job)

    def _take(self, errand: _Errand, delta: Delta, now: float) -> None:
        job, generation = errand.job, errand.job.choices[delta.choice]
        generation.sequence.tokens.extend(delta.token_ids)
        generation.last_token_time = now
        job.unsent.append(delta)
        if delta.finish_reason:
            errand.finished.add(delta.choice)
            self.mail.closed_one(job)
            if not job.open:
                self._finish(errand)

    def _lose(self, link: WorkerConnection, reason: str) -> None:
        name = link.member.name
        del self._links[link.member]
        if link.member.is_replica:
            # With no step on record, the next health check tries one.
            self.last_landing = 0.0
            self._last_loss = f"{name} has stopped, and is being started again. {reason}"
        for errand in [each for each in self._errands.values() if each.route and each.route.worker is link]:
            self._close_route(errand)
            # Replicas of one machine die together, and are found dead one by one.
            errand.resumes += errand.number <= link.taken
            if errand.resumes > _MOST_RESUMES:
                self._fail(
                    errand, DeviceError(f"{errand.resumes} replicas stopped under this request. {reason}")
                )
            else:
                self._send(errand)
                self._totals.resumed[link.member] += errand.route is not None

    def _was_read(self, errand: _Errand) -> None:
        if errand.route:
            self._replicas.was_read(errand.route)
        if errand.reading:
            self._readers.close(errand.reading)
            errand.reading = None

    def _close_route(self, errand: _Errand) -> None:
        if errand.reading:
            errand.reading.worker.send(errand.number)
        self._was_read(errand)
        if errand.route:
            sequence = errand.job.choices[0].sequence
            extend_keys(sequence.keys, sequence.seed, sequence.tokens)
            self._replicas.close(errand.route, sequence.keys)
            del self._by_number[errand.number]
            errand.route = None

    def _finish(self, errand: _Errand) -> None:
        self._close_route(errand)
        del self._errands[errand.job]
        while errand.job.open:
            self.mail.closed_one(errand.job)

    def _fail(self, errand: _Errand, error: InfcError) -> None:
        errand.job.unsent.append(copy(error))
        self._finish(errand)
        self.mail.post(errand.job)

    def _end(self, reason: InfcError) -> None:
        self.mail.end(reason)
        for errand in list(self._errands.values()):
            self._fail(errand, self.mail.ended or reason)
