"""Places and starts a fleet's workers, and the replica client in front of them."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from infc.artifact.reader import Artifact
from infc.errors import InfcError
from infc.runtime.config import EngineConfig
from infc.runtime.fleet.cluster_backend import ClusterBackend
from infc.runtime.fleet.messages import WorkerConfig, WorkerHandle
from infc.runtime.fleet.placement import ResourceRequest, place
from infc.runtime.fleet.replica_client import ReplicaClient
from infc.runtime.fleet.same_model import check_match
from infc.runtime.fleet.supervisor import WorkerSupervisor
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.loading.migration import open_artifact
from infc.runtime.speculation.ngram_index import NgramIndex
from infc.tokenizer.codec import TextCodec
from infc.utils.paths import user_path
from infc.utils.progress import Progress


@dataclass(eq=False)
class WorkerSlot:
    """A place in the fleet. When its worker stops, another is started in it."""

    name: str
    is_replica: bool
    artifact: Artifact
    config: WorkerConfig


def launch_fleet(
    artifact: Artifact,
    config: EngineConfig,
    corpus: NgramIndex | None,
    open_cluster: Callable[[list[Artifact]], ClusterBackend],
    progress: Progress,
) -> ReplicaClient:
    """`open_cluster` gets each worker's artifact."""
    slots = _slots(artifact, config, corpus, progress)
    with ExitStack() as resources, ExitStack() as undo:
        cluster = resources.enter_context(closing(open_cluster([slot.artifact for slot in slots])))
        launcher = WorkerLauncher(cluster, slots, config.threads)
        supervisors = [
            WorkerSupervisor(slot.name, slot.is_replica, worker, partial(launcher.restart, slot))
            for slot, worker in zip(slots, launcher.start_all(progress, undo), strict=True)
        ]
        context = min(each.connection.info.max_context for each in supervisors if each.is_replica)
        processor = InputProcessor(
            TextCodec(artifact), artifact.manifest, context, artifact.checksum.encode()
        )
        client = ReplicaClient(processor, config, supervisors, resources.pop_all())
        undo.pop_all()
    return client


def _slots(
    artifact: Artifact, config: EngineConfig, corpus: NgramIndex | None, progress: Progress
) -> list[WorkerSlot]:
    prefill = None if config.prefill is None else open_artifact(user_path(config.prefill), (), progress)
    if prefill:
        prefill.weights_from = artifact.weights_from if prefill.manifest.links else []
        check_match(artifact, prefill)
    # Replicas keep a prefill worker's pages too, and their keys do not say on which devices it ran.
    identity = prefill.identity(batch_invariant=False) if prefill else None
    replicas = [WorkerConfig(_share(config, index), corpus, identity) for index in range(config.replicas)]
    slots = [WorkerSlot(f"replica-{n}", True, artifact, each) for n, each in enumerate(replicas, 1)]
    if prefill:
        no_disk = replace(config, disk_cache=None, disk_cache_size=None, disk_cache_key=None)
        own = WorkerConfig(replace(no_disk, speculate="off", ngram_corpus=()))
        slots += [WorkerSlot(f"prefill-{n + 1}", False, prefill, own) for n in range(config.prefill_workers)]
    return slots


def _share(config: EngineConfig, index: int) -> EngineConfig:
    """Give a replica its own part of the disk cache. The first keeps the folder that a lone engine has filled."""
    if not config.disk_cache:
        return config
    folder = user_path(config.disk_cache).absolute() / (f"replica-{index + 1}" if index else "")
    return replace(config, disk_cache=folder, disk_cache_size=config.disk_cache_bytes // config.replicas)


class WorkerLauncher:
    """Assigns devices to the slots, and starts their workers on the cluster."""

    def __init__(self, cluster: ClusterBackend, slots: list[WorkerSlot], threads: int | None) -> None:
        self._cluster, self._slots, self._threads, self._lock = cluster, slots, threads, threading.Lock()

    def start_all(self, progress: Progress, undo: ExitStack) -> list[WorkerHandle]:
        """Start all at once, since each loads its own weights on its own devices. One that fails stops the others."""
        self._assign(self._slots)
        faults: list[BaseException] = []

        def report(slot: WorkerSlot, task: str, done: int, total: int) -> None:
            with self._lock:
                if faults:
                    raise InfcError("Another worker could not start.")
                if task:
                    progress(f"{slot.name}: {task}", done, total)

        def start(slot: WorkerSlot) -> WorkerHandle:
            try:
                worker = self._cluster.start(slot.artifact, slot.config, partial(report, slot))
            except Exception as fault:
                faults.append(fault)
                raise
            undo.callback(worker.close)
            return worker

        with ThreadPoolExecutor(len(self._slots), "infc-starter") as pool:
            try:
                return list(pool.map(start, self._slots))
            except BaseException as fault:
                faults.append(fault)
        raise faults[0]

    def restart(self, slot: WorkerSlot, progress: Progress) -> WorkerHandle:
        """Start a slot's worker again, wherever there is room now."""
        with self._lock:
            self._assign([slot])
        return self._cluster.start(slot.artifact, slot.config, progress)

    def _assign(self, slots: list[WorkerSlot]) -> None:
        for slot in slots:
            slot.config = replace(slot.config, assignments=())
        taken = [each for slot in self._slots for each in slot.config.assignments]
        requests = [
            ResourceRequest(slot.name, slot.artifact.manifest, self._cluster.platform(slot.artifact))
            for slot in slots
        ]
        placed = place(requests, self._cluster.machines(taken), taken, self._threads)
        for slot, assignments in zip(slots, placed, strict=True):
            slot.config = replace(slot.config, assignments=assignments)
