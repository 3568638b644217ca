"""A worker on another machine: its actor, and what stands for it here."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import ray

from infc.artifact.manifest import CacheKind
from infc.errors import InfcError
from infc.progress import Progress
from infc.runtime.chat.prompts import Prompt
from infc.runtime.cluster.actors import Actor, Host, Pulse
from infc.runtime.cluster.files import Consignment, SentArtifact
from infc.runtime.cluster.machines import Outfit
from infc.runtime.cluster.pipeline import load_across
from infc.runtime.fleet.letters import Capacity, Charter, Letter, Parcel, Reading
from infc.runtime.fleet.sites import loader_for
from infc.runtime.fleet.worker import Worker
from infc.runtime.requests import Request
from infc.runtime.statistics import Statistics

READS, EXPORTS = "reads", "exports"
"""Both wait for steps, so they have threads of their own."""
_PULSE_SECONDS, _SILENCE_SECONDS = 1, 6
"""A machine that loses its power says nothing, so a process that is silent for this long has ended."""
_LOADING_PULSE_SECONDS = 0.2
_CLOSING_SECONDS = 30
"""For what is bound for the disk cache."""


class WorkerHost(Host):
    def start(self, sent: Consignment, outfit: Outfit, charter: Charter, stages: Sequence[Actor]) -> Capacity:
        """With no `stages`, they are all in this process."""
        artifact = SentArtifact(sent)
        if stages:
            load = partial(load_across, artifact.manifest, stages, charter.seats)
            self._worker = Worker(artifact, charter, load)
        else:
            driver = outfit.driver() if any(seat.card for seat in charter.seats) else None
            self._worker = Worker(artifact, charter, loader_for(artifact, charter.seats, driver, self.report))
        return self._worker.capacity()

    def call(self, method: str, *arguments: object) -> object:
        return getattr(self._worker, method)(*arguments)

    @ray.method(concurrency_group=READS)
    def read(self, number: int, request: Request, prompt: Prompt) -> Reading | None:
        return self._worker.read(number, request, prompt)

    @ray.method(concurrency_group=EXPORTS)
    def export(self, kind: CacheKind, keys: Sequence[bytes]) -> np.ndarray:
        return self._worker.export(kind, keys)


class RemoteWorker:
    """Its host and its stages end together."""

    _capacity: Capacity

    def __init__(self, host: Actor, stages: Sequence[Actor] = ()) -> None:
        self._host, self._stages = host, stages
        self._last_pulse, self._is_lost = 0.0, False

    def __reduce__(self) -> tuple[object, ...]:
        """A replica needs only a prefill worker's host."""
        return RemoteWorker, (self._host,)

    def start(self, sent: Consignment, outfit: Outfit, charter: Charter, progress: Progress) -> None:
        started, actors = self._host.start("start", sent, outfit, charter, self._stages), self._actors()
        pulses = [actor.start("pulse") for actor in actors]
        while not ray.wait([started], timeout=_LOADING_PULSE_SECONDS)[0]:
            progress("", 0, 0)
            for index, actor in enumerate(actors):
                if ray.wait([pulses[index]], timeout=0)[0]:
                    task, done, total = _shown(actor, actor.get(pulses[index])).progress
                    progress(task and f"{task} on {actor.machine}", done, total)
                    pulses[index] = actor.start("pulse")
        capacity = self._host.get(started)
        for actor, pulse in zip(actors, pulses, strict=True):
            _shown(actor, actor.get(pulse))
        processes = tuple((actor.machine, _shown(actor, actor.call("pulse")).process) for actor in actors)
        self._capacity = capacity._replace(processes=processes)

    def _actors(self) -> list[Actor]:
        return [self._host, *self._stages]

    def capacity(self) -> Capacity:
        return self._capacity

    def post(self, letters: Sequence[Letter]) -> None:
        self._host.call("call", "post", letters)

    def collect(self) -> list[Parcel]:
        try:
            if (now := time.monotonic()) - self._last_pulse > _PULSE_SECONDS:
                self._last_pulse, actors = now, self._actors()
                for actor, pulse in zip(actors, [actor.start("pulse") for actor in actors], strict=True):
                    _shown(actor, actor.get(pulse, _SILENCE_SECONDS))
            return self._host.call("call", "collect", timeout=_SILENCE_SECONDS + _PULSE_SECONDS)
        except InfcError:
            self._is_lost = True
            raise

    def statistics(self) -> Statistics:
        return self._host.call("call", "statistics")

    def read(self, number: int, request: Request, prompt: Prompt) -> Reading | None:
        return self._host.call("read", number, request, prompt)

    def export(self, kind: CacheKind, keys: Sequence[bytes]) -> np.ndarray:
        return self._host.call("export", kind, keys)

    def close(self) -> None:
        if not self._is_lost:
            with suppress(InfcError):
                self._host.call("call", "close", timeout=_CLOSING_SECONDS)
        self.kill()

    def kill(self) -> None:
        for actor in self._actors():
            actor.kill()


def _shown(actor: Actor, pulse: Pulse) -> Pulse:
    for notice in pulse.notices:
        logging.getLogger("infc").warning("On %s: %s", actor.machine, notice)
    return pulse
