"""Ray's actors and errors, in infc's terms."""

import logging
import os
from collections import deque
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from infc.errors import DeviceError, InfcError

SIDE = "side"
"""The threads of an actor that answer while its own is busy."""
_MOST_NOTICES = 100


class Actor(NamedTuple):
    handle: Any
    role: str
    machine: str

    @property
    def name(self) -> str:
        return f"{self.role} on {self.machine}"

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        return self.get(self.start(method, *arguments), timeout)

    def start(self, method: str, *arguments: object) -> Any:
        return getattr(self.handle, method).remote(*arguments)

    def get(self, result: Any, timeout: float | None = None) -> Any:
        try:
            return ray.get(result, timeout=timeout)
        except GetTimeoutError:
            raise DeviceError(f"{self.name} does not answer.") from None
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, InfcError):
            raise cause from None
        if isinstance(cause, RayError):
            raise DeviceError(f"{self.name} has ended, or its machine cannot be reached.") from None
        raise DeviceError(f"{self.name} failed: {type(cause).__name__}: {cause}") from cause

    def kill(self) -> None:
        ray.kill(self.handle)


def on_machine(machine: str) -> dict[str, Any]:
    """infc shares out the cores and cards itself, by properties that Ray does not know, so it reserves none."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(machine, soft=False)}


class Pulse(NamedTuple):
    process: int
    progress: tuple[str, int, int]
    notices: list[str]


class Host:
    """An actor that the dispatcher's process watches, and whose notices it shows."""

    def __init__(self) -> None:
        self._progress = "", 0, 0
        self._notices: deque[str] = deque(maxlen=_MOST_NOTICES)
        logging.getLogger("infc").addFilter(self._note)

    def _note(self, record: logging.LogRecord) -> bool:
        self._notices.append(record.getMessage())
        return True

    def report(self, task: str, done: int, total: int) -> None:
        self._progress = task, done, total

    @ray.method(concurrency_group=SIDE)
    def pulse(self) -> Pulse:
        return Pulse(
            os.getpid(), self._progress, [self._notices.popleft() for _ in range(len(self._notices))]
        )
