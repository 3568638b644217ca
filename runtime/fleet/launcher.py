"""Places and starts a fleet's workers, on a cluster or in this process, and the replica client in front of them."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

from infc.artifact.reader import Artifact
from infc.errors import InfcError
from infc.runtime.config import EngineConfig
from infc.runtime.devices.base import Platform
from infc.runtime.devices.registry import Driver, select_platform
from infc.runtime.fleet.messages import WorkerConfig, WorkerHandle
from infc.runtime.fleet.placement import DeviceAssignment, Machine, ResourceRequest, place, survey
from infc.runtime.fleet.replica_client import ReplicaClient
from infc.runtime.fleet.same_model import check_match
from infc.runtime.fleet.supervisor import WorkerConnection, WorkerSupervisor
from infc.runtime.fleet.worker import Worker, local_loader
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.loading.migration import open_artifact
from infc.runtime.speculation.ngram_index import NgramIndex
from infc.tokenizer.codec import TextCodec
from infc.utils.paths import user_path
from infc.utils.progress import Progress


class ClusterBackend(Protocol):
    """The machines on which workers run."""

    def platform(self, artifact: Artifact) -> Platform: ...

    def machines(self, taken: Sequence[DeviceAssignment]) -> list[Machine]: ...

    def start(self, artifact: Artifact, config: WorkerConfig, progress: Progress) -> WorkerHandle: ...

    def close(self) -> None: ...


class LocalCluster:
    """This process, as a cluster of one machine."""

    def __init__(self, config: EngineConfig, driver: Driver | None) -> None:
        self._choice = config.device, driver, config.cpu_fallback
        self._platforms: dict[Artifact, Platform] = {}

    def platform(self, artifact: Artifact) -> Platform:
        if artifact not in self._platforms:
            self._platforms[artifact] = select_platform(artifact, *self._choice)
        return self._platforms[artifact]

    def machines(self, taken: Sequence[DeviceAssignment]) -> list[Machine]:
        return [survey(self._platforms.values(), taken)]

    def start(self, artifact: Artifact, config: WorkerConfig, progress: Progress) -> WorkerHandle:
        return Worker(artifact, config, local_loader(artifact, config, self.platform(artifact), progress))

    def close(self) -> None:
        """Its workers hold all that there is to give back."""


def launch_fleet(
    cluster: ClusterBackend, supervisors: list[WorkerSupervisor], config: EngineConfig, progress: Progress
) -> ReplicaClient:
    """Start the workers of `plan_fleet`. The client closes the cluster, as does a failure here."""
    artifact = supervisors[0].artifact
    with ExitStack() as resources, ExitStack() as undo:
        resources.callback(cluster.close)
        launcher = WorkerLauncher(cluster, supervisors, config.threads)
        launcher.start_all(progress, undo)
        context = min(each.connection.info.max_context for each in supervisors if each.is_replica)
        identity = artifact.checksum.encode()
        processor = InputProcessor(TextCodec(artifact), artifact.manifest, context, identity)
        client = ReplicaClient(processor, config, supervisors, launcher.restart, resources.pop_all())
        undo.pop_all()
    return client


def plan_fleet(
    artifact: Artifact, config: EngineConfig, corpus: NgramIndex | None, progress: Progress
) -> list[WorkerSupervisor]:
    """A supervisor for each replica, and then for each prefill worker. Nothing is started."""
    prefill = None if config.prefill is None else open_artifact(user_path(config.prefill), (), progress)
    if prefill:
        prefill.weights_from = artifact.weights_from if prefill.manifest.links else []
        check_match(artifact, prefill)
    # Replicas keep a prefill worker's pages too, and their keys do not say on which devices it ran.
    identity = prefill.identity(batch_invariant=False) if prefill else None
    supervisors = []
    for n in range(config.replicas):
        own = WorkerConfig(_share(config, n), corpus, identity)
        supervisors.append(WorkerSupervisor(f"replica-{n + 1}", True, artifact, own))
    if prefill:
        no_disk = replace(config, disk_cache=None, disk_cache_size=None, disk_cache_key=None)
        own = WorkerConfig(replace(no_disk, speculate="off", ngram_corpus=()))
        for n in range(config.prefill_workers):
            supervisors.append(WorkerSupervisor(f"prefill-{n + 1}", False, prefill, own))
    return supervisors


def _share(config: EngineConfig, index: int) -> EngineConfig:
    """Give a replica its own part of the disk cache. The first keeps the folder that a lone engine has filled."""
    if not config.disk_cache:
        return config
    folder = user_path(config.disk_cache).absolute() / (f"replica-{index + 1}" if index else "")
    return replace(config, disk_cache=folder, disk_cache_size=config.disk_cache_bytes // config.replicas)


class WorkerLauncher:
    """Assigns devices to the supervisors' workers, and starts those on the cluster."""

    def __init__(self, cluster: ClusterBackend, fleet: list[WorkerSupervisor], threads: int | None) -> None:
        self._cluster, self._fleet, self._threads, self._lock = cluster, fleet, threads, threading.Lock()

    def start_all(self, progress: Progress, undo: ExitStack) -> None:
        """Start all at once, since each loads its own weights on its own devices. One that fails stops the others."""
        self._assign(self._fleet)
        failed = threading.Event()

        def start(supervisor: WorkerSupervisor) -> None:
            def report(task: str, done: int, total: int) -> None:
                with self._lock:
                    if failed.is_set():
                        raise InfcError("Another worker could not start.")
                    if task:
                        progress(f"{supervisor.name}: {task}", done, total)

            worker = self._cluster.start(supervisor.artifact, supervisor.config, report)
            supervisor.connection = WorkerConnection(worker)
            undo.callback(supervisor.connection.close)

        with ThreadPoolExecutor(len(self._fleet), "infc-starter") as pool:
            try:
                for started in as_completed([pool.submit(start, each) for each in self._fleet]):
                    started.result()
            except BaseException:
                failed.set()
                raise

    def restart(self, supervisor: WorkerSupervisor, progress: Progress) -> WorkerHandle:
        """Start a supervisor's worker again, wherever there is room now."""
        with self._lock:
            self._assign([supervisor])
        return self._cluster.start(supervisor.artifact, supervisor.config, progress)

    def _assign(self, supervisors: list[WorkerSupervisor]) -> None:
        for supervisor in supervisors:
            supervisor.config = replace(supervisor.config, assignments=())
        taken = [each for supervisor in self._fleet for each in supervisor.config.assignments]
        requests = [
            ResourceRequest(each.name, each.artifact.manifest, self._cluster.platform(each.artifact))
            for each in supervisors
        ]
        placed = place(requests, self._cluster.machines(taken), taken, self._threads)
        for supervisor, assignments in zip(supervisors, placed, strict=True):
            supervisor.config = replace(supervisor.config, assignments=assignments)
