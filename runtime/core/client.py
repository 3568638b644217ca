"""The interface of a running engine, whether its steps run in this process or on replicas."""

import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from infc.errors import DeviceError, InfcError, QueueFull
from infc.runtime.core.statistics import Statistics
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.generation.request_state import DeltaOrError, RequestState
from infc.targets.traits import DeviceTraits

InputQueue = SimpleQueue[Callable[[], object]]
"""Calls for the engine's thread to make, in order and between two steps."""
_Outputs = list[tuple[RequestState, list[DeltaOrError]]]


class EngineHealth(NamedTuple):
    """Whether an engine makes progress. Times are by `time.monotonic`."""

    stopped: InfcError | None
    """Why it takes no more requests: it was closed, or a device failed."""
    busy_since: float | None
    """When the current step began. None when there is nothing to do."""
    last_step_time: float


class EngineClient(ABC):
    """Takes requests from any thread, and sends their outputs back. `EngineCore` and `ReplicaClient` implement it.

    The public methods put calls on the input queue. The engine's thread makes them, and owns all other state.
    A request that was submitted and not aborted always ends with its last deltas or with an error.
    """

    def __init__(
        self,
        processor: InputProcessor,
        max_open: int,
        device_traits: Collection[DeviceTraits],
        input_queue: InputQueue,
        resources: ExitStack,
    ) -> None:
        """A subclass starts `thread` once it is ready. That closes the `resources` when it ends."""
        self.processor, self.max_open, self.device_traits = processor, max_open, device_traits
        self.input_queue, self._resources = input_queue, resources
        self.thread = threading.Thread(target=self._serve, name="infc-engine", daemon=True)
        self._stopped: InfcError | None = None
        self._busy_since: float | None = None
        self._last_step_time, self._open_choices = 0.0, 0
        self._lock, self._process = threading.Lock(), os.getpid()
        self._open: dict[RequestState, None] = {}
        self._with_outputs: dict[RequestState, None] = {}

    def submit(self, states: Sequence[RequestState], bounded: bool = True) -> None:
        """Start all of these requests or none. Each has its `on_outputs` already."""
        choices = sum(state.num_unfinished for state in states)
        with self._accepting():
            # A lone request always fits, however many choices it has.
            if bounded and self._open_choices and self._open_choices + choices > self.max_open:
                raise QueueFull(
                    f"The limit of {self.max_open} open requests is reached. Try again soon, or raise --max-queue."
                )
            self._open_choices += choices
            for state in states:
                self.input_queue.put(partial(self._start, state))

    def abort(self, state: RequestState) -> None:
        """Stop a request, which gets no more outputs. This takes no lock, as the garbage collector may call it."""
        self._put_if_open(self._abort, state)

    def pause(self, state: RequestState) -> None:
        """Hold a request whose consumer has fallen behind. Its pages go to the cache, and its place to others."""
        self._put_if_open(self._pause, state)

    def resume(self, state: RequestState) -> None:
        self._put_if_open(self._resume, state)

    @abstractmethod
    def statistics(self) -> Future[Statistics]: ...

    def health(self) -> EngineHealth:
        return EngineHealth(self._stopped, self._busy_since, self._last_step_time)

    def stop_accepting(self, reason: InfcError) -> None:
        """Refuse new requests. Those that `close` then fails get this reason too."""
        with self._lock:
            self._stopped = self._stopped or reason

    def close(self, timeout: float | None = None) -> None:
        """Fail the open requests, and wait for the engine's thread to end. A forked child has none."""
        if os.getpid() == self._process:
            self.input_queue.put(partial(self._stop, InfcError("The engine is closed. Make a new Engine.")))
            if threading.current_thread() is not self.thread:
                self.thread.join(timeout)

    @contextmanager
    def _accepting(self) -> Iterator[None]:
        """Raises if the engine has stopped. Otherwise a call that is queued in this block is sure to be made."""
        if os.getpid() != self._process:
            raise InfcError(
                "An engine's threads and cards do not survive a fork. Make the Engine in the child."
            )
        with self._lock:
            if self._stopped:
                raise copy(self._stopped)
            yield

    def _put_if_open(self, action: Callable[[RequestState], None], state: RequestState) -> None:
        if state.num_unfinished:
            self.input_queue.put(lambda: action(state) if state in self._open else None)

    # What an implementation does, on the engine's thread.

    @abstractmethod
    def _run_busy_loop(self) -> None:
        """Make the queued calls and send outputs, until the engine has stopped and nothing is under way."""

    @abstractmethod
    def _add(self, state: RequestState) -> None: ...

    @abstractmethod
    def _remove(self, state: RequestState) -> None: ...

    @abstractmethod
    def _pause(self, state: RequestState) -> None: ...

    @abstractmethod
    def _resume(self, state: RequestState) -> None: ...

    # What the implementations share.

    def _serve(self) -> None:
        with self._resources:
            try:
                self._run_busy_loop()
            except Exception as fault:
                if not isinstance(fault, InfcError):
                    logging.getLogger("infc").exception("The engine failed.")
                self.stop_accepting(reason := DeviceError(f"The engine has stopped. {fault}"))
                # They are not removed, as the scheduler's state may be what failed.
                for state in list(self._open):
                    self._send_error(state, reason)
            self._process_input_queue()
            self._send_outputs()

    def _process_input_queue(self) -> None:
        while not self.input_queue.empty():
            self.input_queue.get()()

    def _start(self, state: RequestState) -> None:
        self._open[state] = None
        if self._stopped:
            self._send_error(state, self._stopped)
        else:
            self._add(state)

    def _abort(self, state: RequestState) -> None:
        self._remove(state)
        self._finish_choices(state, state.num_unfinished)

    def _fail(self, state: RequestState, error: InfcError) -> None:
        self._remove(state)
        self._send_error(state, error)

    def _stop(self, reason: InfcError) -> None:
        self.stop_accepting(reason)
        for state in list(self._open):
            self._fail(state, self._stopped or reason)

    def _finish_choices(self, state: RequestState, count: int) -> None:
        state.num_unfinished -= count
        if not state.num_unfinished:
            del self._open[state]
        with self._lock:
            self._open_choices -= count

    def _send_error(self, state: RequestState, error: InfcError) -> None:
        state.pending_outputs.append(copy(error))
        self._finish_choices(state, state.num_unfinished)
        self._queue_outputs(state)

    def _queue_outputs(self, state: RequestState) -> None:
        if state.streamed or not state.num_unfinished:
            self._with_outputs[state] = None

    def _send_outputs(self) -> None:
        """Each event loop gets one call, however many of its requests have outputs."""
        by_loop: dict[Callable[..., object] | None, _Outputs] = {}
        for state in self._with_outputs:
            by_loop.setdefault(state.call_soon, []).append((state, state.pending_outputs))
            state.pending_outputs = []
        self._with_outputs.clear()
        for call_soon, outputs in by_loop.items():
            if call_soon is None:
                _deliver(outputs)
                continue
            try:
                call_soon(_deliver, outputs)
            except RuntimeError:
                # The loop is closed, so nobody is reading.
                for state, _ in outputs:
                    self.abort(state)


def _deliver(outputs: _Outputs) -> None:
    for state, own in outputs:
        state.on_outputs(own)
