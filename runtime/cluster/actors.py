"""Calls to Ray's actors, with their errors explained, and the heartbeat that every actor gives."""

import logging
import os
from collections import deque
from typing import Any, NamedTuple

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from infc.errors import DeviceError, InfcError, explain_os_error
from infc.runtime.timeouts import POLLS, Timeout

SIDE_THREADS = "side"
"""The concurrency group of the methods that answer while an actor's own thread is busy."""
_MAX_WARNINGS = 100


class ActorRef(NamedTuple):
    """An actor, with the words that name it in errors. `start` begins a call, and `get` waits for its result."""

    handle: Any
    role: str
    machine: str

    @property
    def name(self) -> str:
        return f"{self.role} on {self.machine}"

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        return self.get(self.start(method, *arguments), timeout)

    def start(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self.handle, method).remote(*arguments)
        except exceptions.RayError as error:
            # Large arguments go into the caller's object store.
            raise DeviceError(f"A call to {self.name} {_describe_failure(error)}") from None

    def get(self, result: Any, timeout: float | None = None) -> Any:
        try:
            return _get_within(result, Timeout(timeout)) if timeout else ray.get(result, timeout=timeout)
        except exceptions.RayError as error:
            cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
        if isinstance(cause, InfcError):
            raise cause from None
        raise DeviceError(f"{self.name} {_describe_failure(cause)}") from cause

    def kill(self) -> None:
        ray.kill(self.handle)


def _get_within(result: Any, timeout: Timeout) -> Any:
    """Ray's own timeout would count the time for which this process was paused."""
    while True:
        try:
            return ray.get(result, timeout=timeout.limit / POLLS)
        except exceptions.GetTimeoutError:
            if timeout.has_passed():
                raise


def _describe_failure(error: Exception) -> str:
    """What happened to an actor or a call, as the rest of a sentence that starts with its name."""
    match error:
        case exceptions.GetTimeoutError():
            return "does not answer."
        case exceptions.OutOfMemoryError():
            return (
                "was ended by Ray, because that machine's memory is nearly full. Lower --kv-memory or --ram-cache, "
                "or stop other programs there."
            )
        case exceptions.OutOfDiskError():
            return (
                "failed, because Ray's object store and the disk that it spills to are both full. Free some space "
                "under Ray's --temp-dir, which is /tmp/ray by default."
            )
        case exceptions.ObjectStoreFullError():
            return "failed, because Ray's object store is full. Raise --object-store-memory of `ray start`."
        case exceptions.RayActorError(actor_init_failed=True):
            return f"could not start: {_last_line(error)}"
        case exceptions.RayActorError() | exceptions.WorkerCrashedError():
            return "has ended, or its machine cannot be reached. If Linux ended it for memory, `dmesg` there says so."
        case exceptions.NodeDiedError() | exceptions.ObjectLostError():
            return "has ended, or its machine cannot be reached."
        case OSError(strerror=str()):
            return f"failed. {explain_os_error(error)}"
    return f"failed: {type(error).__name__}: {_last_line(error)}"


def _last_line(error: Exception) -> str:
    """Ray's messages may hold a whole traceback."""
    return str(error).strip().rpartition("\n")[2]


def on_machine(machine: str) -> dict[str, Any]:
    """Ray's options for a process on one machine, which reserve nothing.

    infc shares out the cores and cards itself, by properties that Ray does not know.
    """
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(machine, soft=False)}


class Heartbeat(NamedTuple):
    process: int
    progress: tuple[str, int, int]
    warnings: list[str]


class MonitoredActor:
    """An actor that the serving process watches, and whose progress and warnings it shows."""

    def __init__(self) -> None:
        self._progress = "", 0, 0
        self._warnings: deque[str] = deque(maxlen=_MAX_WARNINGS)
        logging.getLogger("infc").addFilter(self._keep_warning)

    def _keep_warning(self, record: logging.LogRecord) -> bool:
        self._warnings.append(record.getMessage())
        return True

    def report(self, task: str, done: int, total: int) -> None:
        self._progress = task, done, total

    @ray.method(concurrency_group=SIDE_THREADS)
    def heartbeat(self) -> Heartbeat:
        warnings = [self._warnings.popleft() for _ in range(len(self._warnings))]
        return Heartbeat(os.getpid(), self._progress, warnings)
