"""A worker on another machine: the actor that holds it, and the `WorkerHandle` that calls that actor."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import ray

from infc.artifact.schema.caches import CacheKind
from infc.errors import InfcError
from infc.runtime.chat.prompt import TokenizedPrompt
from infc.runtime.cluster.actors import ActorRef, Heartbeat, MonitoredActor
from infc.runtime.cluster.executor import load_remote_executor
from infc.runtime.cluster.files import RemoteArtifact
from infc.runtime.cluster.machines import PlatformFactory
from infc.runtime.core.statistics import Statistics
from infc.runtime.fleet.messages import PrefillResult, WorkerConfig, WorkerInfo, WorkerMessage, WorkerOutput
from infc.runtime.fleet.worker import Worker, local_loader
from infc.runtime.requests.request import Request
from infc.utils.progress import Progress

PREFILLS, EXPORTS = "prefills", "exports"
"""The concurrency groups of the calls that wait for steps."""
_HEARTBEAT_SECONDS, _SILENCE_SECONDS = 1, 6
"""A machine that loses its power says nothing, so a process that is silent for this long has ended."""
_LOADING_HEARTBEAT_SECONDS = 0.2
_CLOSING_SECONDS = 30
"""The time that a worker gets to finish writing its disk cache."""


class WorkerActor(MonitoredActor):
    def start(
        self,
        artifact: RemoteArtifact,
        platforms: PlatformFactory,
        config: WorkerConfig,
        stages: Sequence[ActorRef],
    ) -> WorkerInfo:
        """Load the worker. With no actors for its `stages`, they are all in this process."""
        platform = platforms.make(artifact.manifest)
        load = local_loader(artifact, config, platform, self.report)
        if stages:
            load = partial(load_remote_executor, artifact.manifest, platform, stages, config.assignments)
            load = partial(load, expert_cache=config.engine.expert_cache)
        self._worker = Worker(artifact, config, load)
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
    """A worker's actor and those of its stages, which end together."""

    _info: WorkerInfo

    def __init__(self, actor: ActorRef, stages: Sequence[ActorRef] = ()) -> None:
        self._actor, self._stages, self._actors = actor, stages, [actor, *stages]
        self._last_heartbeat, self._is_lost = 0.0, False

    def __reduce__(self) -> tuple[object, ...]:
        """A replica needs only a prefill worker's own actor."""
        return RemoteWorker, (self._actor,)

    def start(
        self, artifact: RemoteArtifact, platforms: PlatformFactory, config: WorkerConfig, progress: Progress
    ) -> None:
        """Load the worker, and show each actor's progress meanwhile."""
        started = self._actor.start("start", artifact, platforms, config, self._stages)
        pending = [actor.start("heartbeat") for actor in self._actors]
        while not ray.wait([started], timeout=_LOADING_HEARTBEAT_SECONDS)[0]:
            progress("", 0, 0)
            for index, actor in enumerate(self._actors):
                if ray.wait([pending[index]], timeout=0)[0]:
                    task, done, total = _get_heartbeat(actor, pending[index]).progress
                    progress(task and f"{task} on {actor.machine}", done, total)
                    pending[index] = actor.start("heartbeat")
        info = self._actor.get(started)
        for actor, result in zip(self._actors, pending, strict=True):
            _get_heartbeat(actor, result)
        beats = zip(self._actors, self._heartbeats(), strict=True)
        self._info = info._replace(processes=tuple((actor.machine, beat.process) for actor, beat in beats))

    def _heartbeats(self, timeout: float | None = None) -> list[Heartbeat]:
        pending = [(actor, actor.start("heartbeat")) for actor in self._actors]
        return [_get_heartbeat(actor, result, timeout) for actor, result in pending]

    def info(self) -> WorkerInfo:
        return self._info

    def send(self, messages: Sequence[WorkerMessage]) -> None:
        self._actor.call("call", "send", messages)

    def receive(self) -> list[WorkerOutput]:
        try:
            if (now := time.monotonic()) - self._last_heartbeat > _HEARTBEAT_SECONDS:
                self._last_heartbeat = now
                self._heartbeats(_SILENCE_SECONDS)
            return self._actor.call("call", "receive", timeout=_SILENCE_SECONDS + _HEARTBEAT_SECONDS)
        except InfcError:
            self._is_lost = True
            raise

    def statistics(self) -> Statistics:
        return self._actor.call("call", "statistics")

    def prefill(self, id: int, request: Request, prompt: TokenizedPrompt) -> PrefillResult | None:
        return self._actor.call("prefill", id, request, prompt)

    def export(self, kind: CacheKind, keys: Sequence[bytes]) -> np.ndarray:
        return self._actor.call("export", kind, keys)

    def close(self) -> None:
        if not self._is_lost:
            with suppress(InfcError):
                self._actor.call("call", "close", timeout=_CLOSING_SECONDS)
        self.kill()

    def kill(self) -> None:
        for actor in self._actors:
            actor.kill()


def _get_heartbeat(actor: ActorRef, result: object, timeout: float | None = None) -> Heartbeat:
    """Wait for a heartbeat, and log the warnings that it brings."""
    heartbeat = actor.get(result, timeout)
    for warning in heartbeat.warnings:
        logging.getLogger("infc").warning("On %s: %s", actor.machine, warning)
    return heartbeat
