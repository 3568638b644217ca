"""The check behind `/health`: whether the engine's steps finish. An idle engine is given a probe request."""

import asyncio
import time

from infc.errors import InfcError
from infc.runtime.core.client import EngineClient
from infc.runtime.generation.request_state import DeltaOrError, RequestState
from infc.runtime.requests.request import Request
from infc.runtime.timeouts import StepWatchdog

_FRESH_SECONDS = 5
_PROBE = {"prompt": [0], "max_tokens": 0}


class HealthCheck:
    def __init__(self, engine: EngineClient, step_timeout: float) -> None:
        self._engine, self._max_stall, self._watchdog = engine, step_timeout / 4, StepWatchdog(step_timeout)
        self._probe: asyncio.Future[list[DeltaOrError]] | None = None
        """The probe's result. It is kept while it runs, so that callers share it, and when it has failed."""

    def stalled_seconds(self) -> float:
        """How long the engine has been on its present step. The server asks at every tick."""
        return self._watchdog.stalled_seconds(self._engine.health().busy_since)

    async def check(self) -> None:
        health, probe = self._engine.health(), self._probe
        is_idle = health.busy_since is None and time.monotonic() - health.last_step_time > _FRESH_SECONDS
        if probe.done() if probe else is_idle:
            probe = self._probe = self._start_probe()
        if probe:
            # Behind a full batch it may wait for long, and then those steps show enough.
            await asyncio.wait([probe], timeout=min(self._max_stall, _FRESH_SECONDS))
        if stopped := self._engine.health().stopped:
            raise InfcError(str(stopped))
        if (seconds := self.stalled_seconds()) > self._max_stall:
            raise InfcError(f"No step has finished for {seconds:.0f} seconds.")
        if probe and probe.done():
            if isinstance(error := probe.result()[-1], InfcError):
                raise InfcError(f"A trial step failed. {error}")
            self._probe = None

    def _start_probe(self) -> asyncio.Future[list[DeltaOrError]]:
        loop = asyncio.get_running_loop()
        state = RequestState(Request.parse(_PROBE), self._engine.processor, streamed=False)
        # With a first token already, it is in none of the counts of requests.
        state.call_soon, state.first_token_time = loop.call_soon_threadsafe, state.arrival_time
        probe: asyncio.Future[list[DeltaOrError]] = loop.create_future()
        state.on_outputs = probe.set_result
        self._engine.submit([state], bounded=False)
        return probe
