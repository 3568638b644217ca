"""Keeps one worker running, and carries the messages to and from it."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Protocol

from infc.artifact.reader import Artifact
from infc.errors import DamagedArtifact, InfcError
from infc.runtime.core.client import InputQueue
from infc.runtime.fleet.messages import WorkerConfig, WorkerHandle, WorkerMessage, WorkerOutput, WorkerRequest
from infc.runtime.fleet.routing import WorkerLoad
from infc.utils.progress import Progress

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 15
Restart = Callable[["WorkerSupervisor", Progress], WorkerHandle]
_log = logging.getLogger("infc")


class WorkerConnection:
    """A worker from its start to its end. Messages leave in order, on a thread that may wait for the network."""

    def __init__(self, worker: WorkerHandle) -> None:
        self.worker, self.info = worker, worker.info()
        self.load = WorkerLoad(self.info.cached_pages)
        self.fault: Exception | None = None
        self.last_delivered = -1
        """The id of the last request that reached the worker while it ran."""
        self._queue: SimpleQueue[WorkerMessage | None] = SimpleQueue()
        self.send = self._queue.put
        self._sender = threading.Thread(target=self._send_all, name="infc-sender", daemon=True)
        self._sender.start()

    def _send_all(self) -> None:
        try:
            while (first := self._queue.get()) is not None:
                messages = [first, *(self._queue.get() for _ in range(self._queue.qsize()))]
                self.worker.send([each for each in messages if each is not None])
                ids = [each.id for each in messages if isinstance(each, WorkerRequest)]
                self.last_delivered = max(ids, default=self.last_delivered)
                if None in messages:
                    return
        except Exception as fault:
            self.fault = fault

    def close(self) -> None:
        self.send(None)
        self.worker.close()
        self._sender.join()


class WorkerListener(Protocol):
    """Hears what becomes of workers. Its methods are called through its queue."""

    input_queue: InputQueue

    def on_restart(self, supervisor: "WorkerSupervisor", connection: WorkerConnection) -> None: ...

    def on_outputs(self, outputs: list[WorkerOutput]) -> None: ...

    def on_lost(self, supervisor: "WorkerSupervisor", reason: str) -> None: ...

    def on_damaged_artifact(self, fault: DamagedArtifact) -> None: ...


class WorkerSupervisor:
    """Receives a worker's outputs on a thread of its own, and restarts the worker whenever it stops."""

    connection: WorkerConnection
    """To its latest worker. The launcher makes the first."""

    def __init__(self, name: str, is_replica: bool, artifact: Artifact, config: WorkerConfig) -> None:
        self.name, self.is_replica, self.artifact, self.config = name, is_replica, artifact, config
        self.restarts = 0
        self.resumed = 0
        """The requests that went on elsewhere when the worker stopped."""
        self._stopping = threading.Event()

    def start(self, listener: WorkerListener, restart: Restart) -> None:
        run = partial(self._run, listener, restart)
        self._thread = threading.Thread(target=run, name="infc-supervisor", daemon=True)
        self._thread.start()

    def stop_soon(self) -> None:
        self._stopping.set()
        self._closer = threading.Thread(target=self.connection.close, name="infc-closer", daemon=True)
        self._closer.start()

    def join(self) -> None:
        self._closer.join()
        self._thread.join()

    def _run(self, listener: WorkerListener, restart: Restart) -> None:
        while True:
            connection = self.connection
            try:
                while not (connection.fault or self._stopping.is_set()):
                    if outputs := connection.worker.receive():
                        listener.input_queue.put(partial(listener.on_outputs, outputs))
            except Exception as fault:
                connection.fault = fault
            if not self._stopping.is_set():
                _log.warning("%s has stopped, and will be started again. %s", self.name, connection.fault)
                listener.input_queue.put(partial(listener.on_lost, self, str(connection.fault)))
            connection.close()
            if not (restarted := self._reconnect(listener, restart)):
                return
            self.connection, self.restarts = restarted, self.restarts + 1
            _log.warning("%s is running again.", self.name)
            listener.input_queue.put(partial(listener.on_restart, self, restarted))

    def _reconnect(self, listener: WorkerListener, restart: Restart) -> WorkerConnection | None:
        """Try until the engine is closed, as a machine may come back after hours."""
        backoff, logged = _MIN_BACKOFF_SECONDS, ""
        while not self._stopping.wait(backoff):
            try:
                return WorkerConnection(restart(self, self._check_not_stopping))
            except Exception as fault:
                if str(fault) != logged and not self._stopping.is_set():
                    _log.warning("%s cannot start yet. %s", self.name, logged := str(fault))
                if self.is_replica and isinstance(fault, DamagedArtifact):
                    listener.input_queue.put(partial(listener.on_damaged_artifact, fault))
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
        return None

    def _check_not_stopping(self, task: str, done: int, total: int) -> None:
        if self._stopping.is_set():
            raise InfcError("The engine is closed.")
