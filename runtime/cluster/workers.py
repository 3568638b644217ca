"""A worker on another machine: its actor, and what stands for it here."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import ray

from infc.artifact.schema.caches import CacheKind
from infc.errors import InfcError
from infc.runtime.chat.prompt import TokenizedPrompt
from infc.runtime.cluster.actors import ActorRef, Heartbeat, MonitoredActor
from infc.runtime.cluster.executor import load_remote_executor
from infc.runtime.cluster.files import ArtifactHandle, RemoteArtifact
from infc.runtime.cluster.machines import PlatformFactory
from infc.runtime.core.statistics import Statistics
from infc.runtime.executor.base import Executor
from infc.runtime.fleet.cluster_backend import loader_for
from infc.runtime.fleet.messages import PrefillResult, WorkerConfig, WorkerInfo, WorkerMessage, WorkerOutput
from infc.runtime.fleet.worker import Worker
from infc.runtime.requests.request import Request
from infc.utils.progress import Progress

PREFILLS, EXPORTS = "prefills", "exports"
"""Both wait for steps, so they have threads of their own."""
_PULSE_SECONDS, _SILENCE_SECONDS = 1, 6
"""A machine that loses its power says nothing, so a process that is silent for this long has ended."""
_LOADING_PULSE_SECONDS = 0.2
_CLOSING_SECONDS = 30
"""For what is bound for the disk cache."""


class WorkerActor(MonitoredActor):
    def start(
        self,
        sent: ArtifactHandle,
        platforms: PlatformFactory,
        worker_config: WorkerConfig,
        stages: Sequence[ActorRef],
    ) -> WorkerInfo:
        """With no `stages`, they are all in this process."""
        artifact, manifest, assignments = RemoteArtifact(sent), sent.manifest, worker_config.assignments
        platform = platforms.make(manifest)
        if stages:
            load: Callable[..., Executor] = partial(
                load_remote_executor, manifest, platform.stages(manifest), stages, assignments
            )
        else:
            load = loader_for(artifact, assignments, platform, self.report)
        self._worker = Worker(artifact, worker_config, load)
        return self._worker.info()

    def call(self, method: str, *arguments: object) -> object:
        return getattr(self._worker, method)(*arguments)

    @ray.method(concurrency_group=PREFILLS)
    def prefill(self, id: int, request: Request, prompt: TokenizedPrompt) -> PrefillResult | None:
        return self._worker.prefill(id, request, prompt)

    @ray.method(concurrency_group=EXPORTS)
    def export(self, kind: CacheKind, keys: Sequence[bytes]) -> np.ndarray:
        return self._worker.export(kind, keys)


class RemoteWorker:
    """Its host and its stages end together."""

    _info: WorkerInfo

    def __init__(self, host: ActorRef, stages: Sequence[ActorRef] = ()) -> None:
        self._host, self._stages = host, stages
        self._last_pulse, self._is_lost = 0.0, False

    def __reduce__(self) -> tuple[object, ...]:
        """A replica needs only a prefill worker's host."""
        return RemoteWorker, (self._host,)

    def start(
        self,
        sent: ArtifactHandle,
        platforms: PlatformFactory,
        worker_config: WorkerConfig,
        progress: Progress,
    ) -> None:
        started, actors = (
            self._host.start("start", sent, platforms, worker_config, self._stages),
            self._actors(),
        )
        pulses = [actor.start("pulse") for actor in actors]
        while not ray.wait([started], timeout=_LOADING_PULSE_SECONDS)[0]:
            progress("", 0, 0)
            for index, actor in enumerate(actors):
                if ray.wait([pulses[index]], timeout=0)[0]:
                    task, done, total = _shown(actor, actor.get(pulses[index])).progress
                    progress(task and f"{task} on {actor.machine}", done, total)
                    pulses[index] = actor.start("pulse")
        info = self._host.get(started)
        for actor, pulse in zip(actors, pulses, strict=True):
            _shown(actor, actor.get(pulse))
        processes = tuple((actor.machine, _shown(actor, actor.call("pulse")).process) for actor in actors)
        self._info = info._replace(processes=processes)

    def _actors(self) -> list[ActorRef]:
        return [self._host, *self._stages]

    def info(self) -> WorkerInfo:
        return self._info

    def send(self, messages: Sequence[WorkerMessage]) -> None:
        self._host.call("call", "send", messages)

    def receive(self) -> list[WorkerOutput]:
        try:
            if (now := time.monotonic()) - self._last_pulse > _PULSE_SECONDS:
                self._last_pulse, actors = now, self._actors()
                for actor, pulse in zip(actors, [actor.start("pulse") for actor in actors], strict=True):
                    _shown(actor, actor.get(pulse, _SILENCE_SECONDS))
            return self._host.call("call", "receive", timeout=_SILENCE_SECONDS + _PULSE_SECONDS)
        except InfcError:
            self._is_lost = True
            raise

    def statistics(self) -> Statistics:
        return self._host.call("call", "statistics")

    def prefill(self, id: int, request: Request, prompt: TokenizedPrompt) -> PrefillResult | None:
        return self._host.call("prefill", id, request, prompt)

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


def _shown(actor: ActorRef, pulse: Heartbeat) -> Heartbeat:
    for notice in pulse.notices:
        logging.getLogger("infc").warning("On %s: %s", actor.machine, notice)
    return pulse
