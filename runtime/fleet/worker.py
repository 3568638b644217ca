"""One engine of a fleet. It takes requests and gives outputs, and knows nothing of how they travel."""

import threading
import time
from collections import deque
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
from infc.runtime.cache.receiver import KVReceiver
from infc.runtime.chat.prompt import TokenizedPrompt
from infc.runtime.core.builder import build_core
from infc.runtime.core.statistics import Statistics
from infc.runtime.devices.base import Platform
from infc.runtime.executor.base import Executor
from infc.runtime.fleet.kv_transfer import KVExporter, KVImport, KVImporter
from infc.runtime.fleet.messages import (
    PrefillResult,
    WorkerConfig,
    WorkerInfo,
    WorkerMessage,
    WorkerOutput,
    WorkerRequest,
)
from infc.runtime.generation.request_state import DeltaOrError, RequestState
from infc.runtime.loading.loader import load_executor
from infc.runtime.requests.outputs import Delta
from infc.runtime.requests.request import Request
from infc.runtime.timeouts import POLLS, StepWatchdog
from infc.utils.progress import Progress

_POLL_SECONDS = 1
_Result = TypeVar("_Result")


class Worker:
    """An `EngineCore` behind the `WorkerHandle` interface. It serves as a replica or as a prefill worker."""

    def __init__(self, artifact: Artifact, config: WorkerConfig, load: Callable[..., Executor]) -> None:
        sharers, sender = config.assignments[0].sharers, config.prefill_identity
        self._watchdog = StepWatchdog(config.engine.step_timeout)
        self._poll_seconds = min(_POLL_SECONDS, config.engine.step_timeout / POLLS)
        receiver = KVReceiver(usable_memory() // 8 // sharers, sender) if sender else None
        self.core = build_core(artifact, config.engine, load, config.corpus, sharers, receiver)
        self._importer = receiver and KVImporter(self.core, self._call, receiver)
        self._exporters: dict[CacheKind, KVExporter] = {}
        self._builders = ThreadPoolExecutor(2, "infc-builder")
        self._lock = threading.Lock()
        self._preparing: set[int] = set()
        """The requests that are being built, or are waiting for a prefill worker. An abort takes them out."""
        self._submitted: dict[int, RequestState] = {}
        self._aborted: deque[int] = deque(maxlen=4096)
        """A prefill is asked for by a replica, so the client's abort can overtake it."""
        self._prefills: dict[int, Future[list[DeltaOrError]]] = {}
        self._outputs: deque[WorkerOutput] = deque()
        self._has_outputs = threading.Event()

    def info(self) -> WorkerInfo:
        core = self.core
        return WorkerInfo(core.processor.max_context, core.kv_manager.cache.capacity, core.device_traits)

    def statistics(self) -> Statistics:
        return self._result(self.core.statistics())

    def close(self) -> None:
        self.core.close(timeout=0)
        while self.core.thread.is_alive() and not self._is_stuck():
            self.core.thread.join(self._poll_seconds)
        self._builders.shutdown(wait=False, cancel_futures=True)
        if self._importer:
            self._importer.close()
        self._has_outputs.set()

    def _call(self, function: Callable[[], _Result]) -> _Result:
        return self._result(self.core.call(function))

    def _result(self, future: Future[_Result]) -> _Result:
        """Wait for the engine's thread, and raise if that has stopped or is stuck."""
        while True:
            with suppress(TimeoutError):
                return future.result(self._poll_seconds)
            self._check()

    def _is_stuck(self) -> bool:
        return self._watchdog.stalled_seconds(self.core.health().busy_since) > self._watchdog.limit

    def _check(self) -> None:
        if self._is_stuck():
            limit = self._watchdog.limit
            self.core.stop_accepting(DeviceError(f"A step has not finished in {limit:g} seconds."))
        if stopped := self.core.health().stopped:
            raise DeviceError(str(stopped))

    # As a replica.

    def send(self, messages: Sequence[WorkerMessage]) -> None:
        self._check()
        for message in messages:
            if isinstance(message, int):
                self._abort(message)
                continue
            self._preparing.add(message.id)
            if message.progress or message.request.has_grammar:
                # Grammars and replays take long, and other requests must not wait for them.
                self._builders.submit(self._build, message)
            else:
                self._build(message)

    def receive(self) -> list[WorkerOutput]:
        self._has_outputs.wait(self._poll_seconds)
        self._has_outputs.clear()
        if not self._outputs:
            self._check()
        elif self.core.health().stopped:
            self._has_outputs.set()
        return [self._outputs.popleft() for _ in range(len(self._outputs))]

    def _build(self, message: WorkerRequest) -> None:
        id = message.id
        try:
            state = RequestState(message.request, self.core.processor, True, message.prompt)
            state.replay(message.progress)
        except Exception as error:
            self._preparing.discard(id)
            refusal = error if isinstance(error, RequestError) else InfcError(f"A replica failed: {error!r}")
            self._outputs.append(WorkerOutput(id, [refusal], [], 0))
            self._has_outputs.set()
            return
        state.arrival_time -= message.age
        state.first_token_time = state.arrival_time if message.is_counted else 0.0
        state.on_outputs, state.call_soon = partial(self._on_outputs, id), self._deliver
        if message.prefill and self._importer:
            submit = partial(self._submit, id, state)
            self._importer.start(KVImport(id, state, message.prefill, lambda: id in self._preparing, submit))
        else:
            self._submit(id, state)

    def _submit(self, id: int, state: RequestState) -> None:
        with self._lock, suppress(InfcError):
            if id in self._preparing:
                self._preparing.remove(id)
                self._submitted[id] = state
                self.core.submit([state], bounded=False)
            else:
                self._release_pages(id)

    def _abort(self, id: int) -> None:
        with self._lock:
            self._preparing.discard(id)
            self._aborted.append(id)
            self._end_prefill(id, [])
            if state := self._submitted.pop(id, None):
                self.core.abort(state)
                self._release_pages(id)

    def _release_pages(self, id: int) -> None:
        if self._importer:
            self._importer.release(id)

    def _deliver(self, deliver: Callable[..., None], *arguments: object) -> None:
        """A step's outputs leave together."""
        deliver(*arguments)
        self._has_outputs.set()

    def _on_outputs(self, id: int, outputs: list[DeltaOrError]) -> None:
        self._release_pages(id)
        if not (state := self._submitted.get(id)):
            return
        if not state.num_unfinished:
            self._submitted.pop(id, None)
        # The engine's own end is no fault of the request, which goes on elsewhere.
        if own := [each for each in outputs if isinstance(each, Delta | RequestError)]:
            usages = [choice.usage() for choice in state.choices]
            self._outputs.append(WorkerOutput(id, own, usages, time.monotonic() - state.first_step_time))

    # As a prefill worker.

    def prefill(self, id: int, request: Request, prompt: TokenizedPrompt) -> PrefillResult | None:
        state = RequestState(request, self.core.processor, False, prompt)
        state.on_outputs = partial(self._end_prefill, id)
        with self._lock:
            if id in self._aborted:
                return None
            self._submitted[id] = state
            future = self._prefills[id] = Future()
            self.core.submit([state], bounded=False)
        try:
            outputs = self._result(future)
        finally:
            self._submitted.pop(id, None)
        if outputs and isinstance(outputs[-1], InfcError):
            raise outputs[-1]
        return PrefillResult(state.choices[0].keys, state.choices[0].num_cached) if outputs else None

    def _end_prefill(self, id: int, outputs: list[DeltaOrError]) -> None:
        if future := self._prefills.pop(id, None):
            future.set_result(outputs)

    def export(self, kind: CacheKind, keys: Sequence[bytes]) -> np.ndarray:
        with self._lock:
            if kind not in self._exporters:
                self._exporters[kind] = KVExporter(self.core, self._call, kind)
        return self._exporters[kind].export(keys)


def local_loader(
    artifact: Artifact, config: WorkerConfig, platform: Platform, progress: Progress
) -> Callable[..., Executor]:
    """The function that loads the executor of a worker whose stages are all in this process."""
    own = config.assignments
    ordinals = {each.card.ordinal for each in own if each.card}
    threads = sum(each.threads for each in own if not each.card) or own[0].threads
    load = partial(load_executor, artifact, platform, threads=threads, progress=progress)
    return partial(
        load,
        expert_cache=config.engine.expert_cache,
        ordinals=ordinals,
        sharers=-(-own[0].sharers // len(own)),
    )
