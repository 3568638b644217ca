"""Keeps one worker running, and carries its letters and parcels."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

from infc.errors import DamagedArtifact, InfcError
from infc.runtime.fleet.messages import WorkerHandle, WorkerMessage, WorkerOutput, WorkerRequest
from infc.runtime.fleet.routing import WorkerLoad
from infc.utils.progress import Progress

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 15
_log = logging.getLogger("infc")


class WorkerConnection:
    """One life of a worker. Letters leave in order, on a thread that may wait for the network."""

    def __init__(self, member: "WorkerSupervisor", worker: WorkerHandle) -> None:
        self.member, self.worker, self.capacity = member, worker, worker.capacity()
        self.load = WorkerLoad(self.capacity.cached_pages)
        self.fault: Exception | None = None
        self.taken = -1
        """The number of the last ticket that reached the worker while it ran."""
        self._letters: SimpleQueue[WorkerMessage | None] = SimpleQueue()
        self.send = self._letters.put
        self._sender = threading.Thread(target=self._send_all, name="infc-sender", daemon=True)
        self._sender.start()

    def _send_all(self) -> None:
        try:
            while (first := self._letters.get()) is not None:
                letters = [first, *(self._letters.get() for _ in range(self._letters.qsize()))]
                self.worker.post([letter for letter in letters if letter is not None])
                self.taken = max(
                    [self.taken, *(each.number for each in letters if isinstance(each, WorkerRequest))]
                )
                if None in letters:
                    return
        except Exception as fault:
            self.fault = fault

    def close(self) -> None:
        self.send(None)
        self.worker.close()
        self._sender.join()


class WorkerListener(Protocol):
    """It is called on the member's thread."""

    def joined(self, link: WorkerConnection) -> None: ...

    def heard(self, link: WorkerConnection, parcels: list[WorkerOutput]) -> None: ...

    def lost(self, link: WorkerConnection, reason: str) -> None: ...

    def lacks_artifact(self, fault: DamagedArtifact) -> None: ...


class WorkerSupervisor:
    def __init__(
        self, name: str, is_replica: bool, worker: WorkerHandle, restart: Callable[[Progress], WorkerHandle]
    ) -> None:
        self.name, self.is_replica, self._restart = name, is_replica, restart
        self.link, self.restarts = WorkerConnection(self, worker), 0
        self._stopping = threading.Event()

    def start(self, listener: WorkerListener) -> None:
        self._thread = threading.Thread(target=self._keep, args=(listener,), name="infc-member", daemon=True)
        self._thread.start()

    def stop_soon(self) -> None:
        self._stopping.set()
        self._closer = threading.Thread(target=self.link.close, name="infc-closer", daemon=True)
        self._closer.start()

    def join(self) -> None:
        self._closer.join()
        self._thread.join()

    def _keep(self, listener: WorkerListener) -> None:
        while True:
            try:
                while not (self.link.fault or self._stopping.is_set()):
                    if parcels := self.link.worker.collect():
                        listener.heard(self.link, parcels)
            except Exception as fault:
                self.link.fault = fault
            if not self._stopping.is_set():
                _log.warning("%s has stopped, and will be started again. %s", self.name, self.link.fault)
                listener.lost(self.link, str(self.link.fault))
            self.link.close()
            if not (link := self._start_again(listener)):
                return
            self.link, self.restarts = link, self.restarts + 1
            _log.warning("%s is running again.", self.name)
            listener.joined(link)

    def _start_again(self, listener: WorkerListener) -> WorkerConnection | None:
        """It tries until the fleet is closed, as a machine may come back after hours."""
        pause, said = _FIRST_PAUSE_SECONDS, ""
        while not self._stopping.wait(pause):
            try:
                return WorkerConnection(self, self._restart(self._go_on))
            except Exception as fault:
                if str(fault) != said and not self._stopping.is_set():
                    _log.warning("%s cannot start yet. %s", self.name, said := str(fault))
                if self.is_replica and isinstance(fault, DamagedArtifact):
                    listener.lacks_artifact(fault)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return None

    def _go_on(self, task: str, done: int, total: int) -> None:
        if self._stopping.is_set():
            raise InfcError("The engine is closed.")
