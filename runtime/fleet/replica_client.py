"""The engine's client for several workers: it sends each request to a replica, and to another if that one stops.

It records the tokens that come back. Those are all that a second replica needs, since sampling follows from the
seed and the position.
"""

import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count

from infc.errors import DamagedArtifact, DeviceError
from infc.runtime.cache.keys import extend_keys
from infc.runtime.config import EngineConfig
from infc.runtime.core.client import EngineClient, InputQueue
from infc.runtime.core.statistics import Statistics
from infc.runtime.fleet.messages import PrefillClient, WorkerOutput, WorkerRequest
from infc.runtime.fleet.routing import Route, Router, WorkerLoad
from infc.runtime.fleet.statistics import FleetStatistics
from infc.runtime.fleet.supervisor import Restart, WorkerConnection, WorkerSupervisor
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.generation.request_state import RequestState, ResumeState
from infc.runtime.requests.conversation import Message
from infc.runtime.requests.outputs import Delta
from infc.runtime.requests.request import Request

_MIN_SHARE_OF_CONTEXT = 0.95
"""For a request that sets no length. A card's free memory differs a little from start to start."""
_MAX_RESUMES = 2
"""A request that brings its replica down must not take all the others with it."""


@dataclass(eq=False)
class PendingRequest:
    """An open request, and the workers that have it."""

    state: RequestState
    seed: int
    id: int = -1
    """It gets a new one each time that it is sent, so that late outputs of an earlier replica are ignored."""
    route: Route[WorkerConnection] | None = None
    prefill_route: Route[WorkerConnection] | None = None
    resumes: int = 0


class ReplicaClient(EngineClient):
    """Its health never shows a busy step: a worker whose step is stuck is restarted, and the others go on."""

    def __init__(
        self,
        processor: InputProcessor,
        config: EngineConfig,
        supervisors: Sequence[WorkerSupervisor],
        restart: Restart,
        resources: ExitStack,
    ) -> None:
        traits = {traits for each in supervisors for traits in each.connection.info.device_traits}
        super().__init__(processor, config.max_open, traits, InputQueue(), resources)
        self.supervisors, self._prefill_from = supervisors, config.prefill_from
        self._running = {each: each.connection for each in supervisors}
        self._router, self._prefill_router = Router[WorkerConnection](), Router[WorkerConnection]()
        self._pending: dict[RequestState, PendingRequest] = {}
        self._by_id: dict[int, PendingRequest] = {}
        self._ids, self._statistics, self._last_loss = count(), FleetStatistics(supervisors), ""
        resources.callback(self._stop_workers)
        for supervisor in supervisors:
            supervisor.start(self, restart)
        self.thread.start()

    def statistics(self) -> Future[Statistics]:
        with self._accepting():
            return self._statistics.collect(self._running.copy())

    def _run_busy_loop(self) -> None:
        try:
            while self._open or not self._stopped:
                self.input_queue.get()()
                self._send_outputs()
        finally:
            self._pending, self._by_id = {}, {}

    def _stop_workers(self) -> None:
        for supervisor in self.supervisors:
            supervisor.stop_soon()
        for supervisor in self.supervisors:
            supervisor.join()
        self._statistics.close()

    # Requests.

    def _add(self, state: RequestState) -> None:
        seed = secrets.randbits(63) if state.request.seed is None else state.request.seed
        self._pending[state] = pending = PendingRequest(state, seed)
        self._dispatch(pending)

    def _remove(self, state: RequestState) -> None:
        self._pause(state)
        del self._pending[state]

    def _pause(self, state: RequestState) -> None:
        """A paused request leaves its replica, and goes on as it would after that replica's loss."""
        if (pending := self._pending[state]).route:
            pending.route.worker.send(pending.id)
        self._close_routes(pending)

    def _resume(self, state: RequestState) -> None:
        self._pause(state)
        self._dispatch(self._pending[state])

    def _loads(self, of_replicas: bool) -> dict[WorkerConnection, WorkerLoad]:
        return {own: own.load for each, own in self._running.items() if each.is_replica == of_replicas}

    def _dispatch(self, pending: PendingRequest) -> None:
        state, running = pending.state, self._loads(of_replicas=True)
        loads = {connection: load for connection, load in running.items() if _fits(state, connection)}
        if self._stopped or not loads:
            too_small = running and "No replica that is running has the memory for this request."
            self._fail(state, self._stopped or DeviceError(f"{too_small or self._last_loss} Try again soon."))
            return
        # A key pays for a request that has begun, and nothing comes back before its first token.
        state.first_step_time = state.first_step_time or time.monotonic()
        pending.id = next(self._ids)
        pending.route = self._router.open(loads, state.choices[0].keys, state.num_unfinished)
        self._by_id[pending.id] = pending
        has_begun = any(choice.last_token_time for choice in state.choices)
        progress = [
            ResumeState(choice.tokens[choice.prompt_length :], choice.usage(), choice.is_finished)
            for choice in (state.choices if has_begun else ())
        ]
        age, is_counted = time.monotonic() - state.arrival_time, bool(state.first_token_time)
        request, prefill = _pinned_request(state, pending.seed), self._route_prefill(pending)
        message = WorkerRequest(pending.id, request, state.prompt, progress, age, is_counted, prefill)
        pending.route.worker.send(message)

    def _route_prefill(self, pending: PendingRequest) -> PrefillClient | None:
        """Choose a prefill worker. The replica decides whether to use it, as only that knows what it has cached."""
        loads, choice = self._loads(of_replicas=False), pending.state.choices[0]
        if not loads or choice.prompt_length <= self._prefill_from or pending.state.request.prompt_logprobs:
            return None
        pending.prefill_route = self._prefill_router.open(loads, choice.keys, 0)
        connection = pending.prefill_route.worker
        return PrefillClient(connection.worker, connection.info.max_context, self._prefill_from)

    def _end_prefill(self, pending: PendingRequest) -> None:
        if pending.route:
            pending.route.end_prefill()
        if pending.prefill_route:
            self._prefill_router.close(pending.prefill_route)
            pending.prefill_route = None

    def _close_routes(self, pending: PendingRequest) -> None:
        if pending.prefill_route:
            pending.prefill_route.worker.send(pending.id)
        self._end_prefill(pending)
        if pending.route:
            choice = pending.state.choices[0]
            extend_keys(choice.keys, choice.cache_seed, choice.tokens)
            self._router.close(pending.route, choice.keys)
            del self._by_id[pending.id]
            pending.route = None

    # As the supervisors' listener.

    def on_outputs(self, outputs: list[WorkerOutput]) -> None:
        self._last_step_time = now = time.monotonic()
        for id, own, usages, seconds_running in outputs:
            if not (pending := self._by_id.get(id)):
                continue
            state = pending.state
            self._end_prefill(pending)
            if not state.first_token_time:
                state.first_step_time, state.first_token_time = now - seconds_running, now
            for choice, usage in zip(state.choices, usages, strict=False):
                choice.set_usage(usage)
            for output in own:
                if isinstance(output, Delta):
                    self._record(pending, output, now)
                else:
                    self._fail(state, output)
            self._queue_outputs(state)

    def _record(self, pending: PendingRequest, delta: Delta, now: float) -> None:
        state, choice = pending.state, pending.state.choices[delta.choice]
        choice.tokens.extend(delta.token_ids)
        choice.last_token_time = now
        state.pending_outputs.append(delta)
        if delta.finish_reason:
            choice.is_finished = True
            self._finish_choices(state, 1)
            if not state.num_unfinished:
                self._close_routes(self._pending.pop(state))

    def on_lost(self, supervisor: WorkerSupervisor, reason: str) -> None:
        connection = self._running.pop(supervisor)
        if supervisor.is_replica:
            # With no step on record, the next health check tries one.
            self._last_step_time = 0.0
            self._last_loss = f"{supervisor.name} has stopped, and is being started again. {reason}"
        lost = [each for each in self._pending.values() if each.route and each.route.worker is connection]
        for pending in lost:
            self._close_routes(pending)
            # Replicas of one machine die together, and are found dead one by one.
            pending.resumes += pending.id <= connection.last_delivered
            if pending.resumes > _MAX_RESUMES:
                error = DeviceError(f"{pending.resumes} replicas stopped under this request. {reason}")
                self._fail(pending.state, error)
            else:
                self._dispatch(pending)
                supervisor.resumed += pending.route is not None

    def on_restart(self, supervisor: WorkerSupervisor, connection: WorkerConnection) -> None:
        self._running[supervisor] = connection

    def on_damaged_artifact(self, fault: DamagedArtifact) -> None:
        """Waiting will not bring its files back, so the engine stops with its last replica."""
        if not self._loads(of_replicas=True):
            self._stop(DeviceError(f"The engine has stopped. {fault}"))


def _pinned_request(state: RequestState, seed: int) -> Request:
    """The request with a fixed seed and length. Its prompt travels as tokens, so only the prompt's kind is kept."""
    request, choice = state.request, state.choices[0]
    length = 0 if request.max_tokens == 0 else choice.max_length - choice.prompt_length
    messages = request.messages and [Message.model_construct(role=request.messages[-1].role)]
    bare = {"prompt": None if messages else "", "suffix": None, "messages": messages}
    return request.model_copy(update={"seed": seed, "max_tokens": length, "chat_template_kwargs": {}, **bare})


def _fits(state: RequestState, replica: WorkerConnection) -> bool:
    """A replica that was restarted may have found less memory than the first."""
    end, known = state.choices[0].max_length, max(len(choice.tokens) for choice in state.choices)
    wanted = end if state.request.max_tokens else _MIN_SHARE_OF_CONTEXT * end
    return replica.info.max_context >= max(wanted, min(end, known + 1))
