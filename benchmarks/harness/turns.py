"""Times engines that take turns on one request, so that the machine's changes of speed reach them all alike."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import infc
from infc.runtime.core.engine_core import EngineCore
from infc.runtime.executor.local import LocalExecutor

_TURN_SECONDS = 0.1


class _TimedRequest:
    """A request on an engine that is held between its turns. `seconds` counts only those."""

    def __init__(self, engine: infc.Engine, request: dict[str, Any]) -> None:
        assert isinstance(engine.client, EngineCore)
        self._core, self._unfinished, self.seconds = engine.client, request.get("n", 1), 0.0
        self.finished, self.error = threading.Event(), list[infc.InfcError]()
        state = engine.prepare(None, request, streamed=False)
        state.on_outputs = self._note
        self._hold()
        self._core.submit([state])

    def _note(self, outputs: Sequence[Any]) -> None:
        self.error += [each for each in outputs if isinstance(each, infc.InfcError)]
        self._unfinished -= sum(bool(getattr(each, "finish_reason", None)) for each in outputs)
        if self.error or not self._unfinished:
            self.finished.set()

    def _hold(self) -> None:
        """Stop the engine's thread, once the step that it has started is over."""
        held, resumed, executor = threading.Event(), threading.Event(), self._core.executor
        assert isinstance(executor, LocalExecutor)

        def hold() -> None:
            executor.stages[-1].device.synchronize()
            held.set()
            resumed.wait()

        self.resume = resumed.set
        self._core.call(hold)
        held.wait()

    def take_turn(self) -> None:
        began = time.perf_counter()
        self.resume()
        self.finished.wait(_TURN_SECONDS)
        self._hold()
        self.seconds += time.perf_counter() - began


def seconds_in_turns(engines: Sequence[infc.Engine], request: dict[str, Any]) -> list[float]:
    """The time that each engine takes for all of a request's answers. The one that has had least goes next."""
    timed = [_TimedRequest(engine, request) for engine in engines]
    try:
        while running := [each for each in timed if not each.finished.is_set()]:
            min(running, key=lambda each: each.seconds).take_turn()
    finally:
        for each in timed:
            each.resume()
    for each in timed:
        if each.error:
            raise each.error[0]
    return [each.seconds for each in timed]
