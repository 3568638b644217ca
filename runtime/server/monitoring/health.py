"""Says whether steps finish. An idle engine is given one to do."""

import asyncio
import time

from infc.errors import InfcError
from infc.runtime.engine import Engine
from infc.runtime.generation.request_state import DeltaOrError, RequestState
from infc.runtime.requests.request import Request
from infc.runtime.timeouts import StepWatchdog

_FRESH_SECONDS = 5
_TRIAL = {"prompt": [0], "max_tokens": 0}


class HealthCheck:
    def __init__(self, engine: Engine, step_timeout: float) -> None:
        self._engine, self._patience, self._watchdog = engine, step_timeout / 4, StepWatchdog(step_timeout)
        self._trial: asyncio.Future[list[DeltaOrError]] | None = None
        """It is kept while it runs, so that callers share it, and when it has failed."""

    def stalled_seconds(self) -> float:
        """How long the engine has been on its present step. The server asks at every tick."""
        return self._watchdog.stalled_seconds(self._engine.client.health().busy_since)

    async def check(self) -> None:
        engine, trial = self._engine, self._trial
        is_idle = (
            engine.client.health().busy_since is None
            and time.monotonic() - engine.client.health().last_step_time > _FRESH_SECONDS
        )
        if trial.done() if trial else is_idle:
            trial = self._trial = self._start_trial()
        if trial:
            # Behind a full batch it may wait for long, and then those steps show enough.
            await asyncio.wait([trial], timeout=min(self._patience, _FRESH_SECONDS))
        if engine.client.health().stopped:
            raise InfcError(str(engine.client.health().stopped))
        if (seconds := self.stalled_seconds()) > self._patience:
            raise InfcError(f"No step has finished for {seconds:.0f} seconds.")
        if trial and trial.done():
            if isinstance(error := trial.result()[-1], InfcError):
                raise InfcError(f"A trial step failed. {error}")
            self._trial = None

    def _start_trial(self) -> asyncio.Future[list[DeltaOrError]]:
        loop, job = (
            asyncio.get_running_loop(),
            RequestState(Request.parse(_TRIAL), self._engine.processor, streamed=False),
        )
        # With a first token already, it is in none of the counts of requests.
        job.call_soon, job.first_token_time = loop.call_soon_threadsafe, job.arrival_time
        trial: asyncio.Future[list[DeltaOrError]] = loop.create_future()
        job.on_outputs = trial.set_result
        self._engine.client.submit([job], bounded=False)
        return trial
