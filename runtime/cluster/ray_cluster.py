"""A Ray cluster, as the `ClusterBackend` of a fleet."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import ClassVar

import ray
from ray.exceptions import AuthenticationError

from infc.artifact.reader import Artifact
from infc.artifact.schema.stages import by_stage
from infc.errors import InfcError
from infc.runtime.cluster.actors import SIDE_THREADS, ActorRef, on_machine
from infc.runtime.cluster.executor import StageActor
from infc.runtime.cluster.files import FileServer, RemoteArtifact, files_of
from infc.runtime.cluster.machines import PlatformFactory, survey_nodes
from infc.runtime.cluster.workers import EXPORTS, PREFILLS, RemoteWorker, WorkerActor
from infc.runtime.devices.base import Platform
from infc.runtime.devices.registry import DriverMaker
from infc.runtime.fleet.messages import WorkerConfig, WorkerHandle
from infc.runtime.fleet.placement import DeviceAssignment, Machine
from infc.utils.progress import Progress

_FIRST_SURVEY_SECONDS, _LATER_SURVEY_SECONDS = 60, 10
"""Ray takes longer than infc to give up a machine that is silent, and a restart should not wait for that."""
_FileServer = ray.remote(max_concurrency=4, max_restarts=-1, max_task_retries=2)(FileServer)
_Stage = ray.remote(concurrency_groups={SIDE_THREADS: 4})(StageActor)
_WORKER_THREADS = {SIDE_THREADS: 1, PREFILLS: 32, EXPORTS: 8}
_Worker = ray.remote(max_concurrency=8, concurrency_groups=_WORKER_THREADS)(WorkerActor)


class _RayConnection:
    """Counts the users of this process's one connection. One that the program made itself is left alone."""

    _lock: ClassVar = threading.Lock()
    _users: ClassVar = 0

    @classmethod
    @contextmanager
    def to(cls, address: str) -> Iterator[None]:
        with cls._lock:
            if is_ours := bool(cls._users) or not ray.is_initialized():
                if not cls._users:
                    _connect(address)
                cls._users += 1
        try:
            yield
        finally:
            with cls._lock:
                cls._users -= is_ours
                if is_ours and not cls._users:
                    ray.shutdown()


def _connect(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except AuthenticationError:
        raise InfcError(
            f"This machine lacks the token of the cluster at {address}. Copy ~/.ray/auth_token from its head, or "
            "set RAY_AUTH_TOKEN."
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".") or "Ray does not answer"
        advice = (
            "Install the same releases of Python and Ray on every machine."
            if "Version mismatch" in cause
            else "Check that Ray's head is there, and that this machine has joined it with `ray start`."
        )
        raise InfcError(f"Cannot join the cluster at {address}: {cause}. {advice}") from None


class RayCluster:
    def __init__(
        self,
        address: str,
        artifacts: Sequence[Artifact],
        device: str,
        driver: DriverMaker | None,
        progress: Progress,
    ) -> None:
        files = {each: files_of(each, progress) for each in dict.fromkeys(artifacts)}
        self._survey_seconds = _FIRST_SURVEY_SECONDS
        paths = {stored.sha256: path for own in files.values() for path, stored in own.values()}
        with ExitStack() as undo:
            undo.enter_context(_RayConnection.to(address))
            here = on_machine(ray.get_runtime_context().get_node_id())
            handle = _FileServer.options(**here).remote(paths)
            server = ActorRef(handle, "The sender of files", "the serving machine")
            undo.callback(server.kill)
            self._remote = {
                each: RemoteArtifact(each.path, each.checksum, each.manifest, own, server)
                for each, own in files.items()
            }
            self._platforms = PlatformFactory(device, driver, [self._remote[each] for each in artifacts])
            self.close = undo.pop_all().close

    def platform(self, artifact: Artifact) -> Platform:
        return self._platforms.make(artifact.manifest)

    def machines(self, taken: Sequence[DeviceAssignment]) -> list[Machine]:
        seconds, self._survey_seconds = self._survey_seconds, _LATER_SURVEY_SECONDS
        return survey_nodes(self._platforms, taken, seconds)

    def start(self, artifact: Artifact, config: WorkerConfig, progress: Progress) -> WorkerHandle:
        assignments, remote = config.assignments, self._remote[artifact]
        is_spread = len({assignment.machine for assignment in assignments}) > 1
        stages = [
            self._actor(_Stage, f"Stage {index + 1}", own[0], remote, self._platforms, own)
            for index, own in enumerate(by_stage(assignments) if is_spread else ())
        ]
        worker = RemoteWorker(self._actor(_Worker, "The engine", assignments[0]), stages)
        with ExitStack() as undo:
            undo.callback(worker.kill)
            worker.start(remote, self._platforms, config, progress)
            undo.pop_all()
        return worker

    def _actor(
        self, kind: "ray.actor.ActorClass", role: str, assignment: DeviceAssignment, *arguments: object
    ) -> ActorRef:
        chosen = kind.options(**on_machine(assignment.machine), runtime_env=self._platforms.environment)
        return ActorRef(chosen.remote(*arguments), role, assignment.machine_name)
