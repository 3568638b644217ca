"""Places and starts a fleet's workers, and the dispatcher before them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from infc.artifact.reader import Artifact
from infc.artifact.step import MAX_SEQUENCES
from infc.errors import InfcError
from infc.runtime.config import DEFAULT_DISK_BYTES, EngineConfig, Spread, size_in_bytes
from infc.runtime.core.builder import corpus_for
from infc.runtime.core.client import Mail
from infc.runtime.devices.registry import Driver, DriverMaker
from infc.runtime.fleet.cluster_backend import ClusterBackend, LocalCluster
from infc.runtime.fleet.messages import WorkerConfig, WorkerHandle
from infc.runtime.fleet.placement import DeviceAssignment, ResourceRequest, place
from infc.runtime.fleet.replica_client import ReplicaClient
from infc.runtime.fleet.same_model import check_match
from infc.runtime.fleet.supervisor import WorkerSupervisor
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.loading.migration import open_artifact
from infc.tokenizer.codec import TextCodec
from infc.utils.paths import user_path
from infc.utils.progress import Progress


@dataclass(eq=False)
class _Post:
    """A place in the fleet, which one worker after another fills."""

    name: str
    is_replica: bool
    artifact: Artifact
    worker_config: WorkerConfig


def launch(
    artifact: Artifact,
    options: EngineConfig,
    spread: Spread,
    driver: Driver | DriverMaker | None,
    cpu_fallback: bool,
    progress: Progress,
) -> tuple[ReplicaClient, InputProcessor]:
    posts = _posts(artifact, options, spread, progress)
    with ExitStack() as resources, ExitStack() as undo:
        artifacts = [post.artifact for post in posts]
        site = _open_site(spread.cluster, artifacts, options.device, driver, cpu_fallback, progress)
        staff = _Staff(resources.enter_context(closing(site)), posts, options.threads)
        workers = staff.start_all(progress, undo)
        members = [
            WorkerSupervisor(post.name, post.is_replica, worker, partial(staff.restart, post))
            for post, worker in zip(posts, workers, strict=True)
        ]
        context = min(member.link.capacity.max_context for member in members if member.is_replica)
        setting = InputProcessor(TextCodec(artifact), artifact.manifest, context, artifact.checksum.encode())
        mail = Mail((options.max_batch or MAX_SEQUENCES) * spread.replicas + options.max_queue)
        dispatcher = ReplicaClient(members, mail, spread.prefill_from, resources.pop_all())
        undo.pop_all()
    return dispatcher, setting


def _posts(artifact: Artifact, options: EngineConfig, spread: Spread, progress: Progress) -> list[_Post]:
    prefill = None if spread.prefill is None else open_artifact(user_path(spread.prefill), (), progress)
    if prefill:
        prefill.weights_from = artifact.weights_from if prefill.manifest.links else []
        check_match(artifact, prefill)
    corpus = corpus_for(artifact, options, progress)
    # Replicas keep a prefill worker's pages too, and their keys do not say whether it had cards.
    sender = prefill.identity(batch_invariant=False) if prefill else None
    worker_config = WorkerConfig(options, (), corpus, sender, spread.step_timeout)
    posts = [
        _Post(
            f"replica-{index + 1}",
            True,
            artifact,
            replace(worker_config, options=_share(options, index, spread)),
        )
        for index in range(spread.replicas)
    ]
    reading = replace(
        options, speculate="off", ngram_corpus=(), disk_cache=None, disk_cache_size=None, disk_cache_key=None
    )
    worker_config = WorkerConfig(reading, (), None, None, spread.step_timeout)
    return posts + [
        _Post(f"prefill-{index + 1}", False, prefill, worker_config)
        for index in range(spread.prefill_workers)
        if prefill
    ]


def _share(options: EngineConfig, index: int, spread: Spread) -> EngineConfig:
    """A folder has one owner. The first replica keeps the one that a lone engine has filled."""
    if not options.disk_cache:
        return options
    cap, folder = size_in_bytes(options.disk_cache_size), user_path(options.disk_cache).absolute()
    return replace(
        options,
        disk_cache=folder / f"replica-{index + 1}" if index else folder,
        disk_cache_size=(DEFAULT_DISK_BYTES if cap is None else cap) // spread.replicas,
    )


def _open_site(
    address: str | None,
    artifacts: list[Artifact],
    device: str,
    driver: Driver | DriverMaker | None,
    cpu_fallback: bool,
    progress: Progress,
) -> ClusterBackend:
    if address is None:
        return LocalCluster(device, driver(artifacts) if callable(driver) else driver, cpu_fallback)
    if not (driver is None or callable(driver)):
        raise InfcError("A driver belongs to one process. For a cluster, give a function that makes one.")
    from infc.runtime.cluster import join

    return join(address, artifacts, device, driver, progress)


class _Staff:
    def __init__(self, site: ClusterBackend, posts: list[_Post], threads: int | None) -> None:
        self._site, self._threads, self._lock = site, threads, threading.Lock()
        self._needs = {
            post: ResourceRequest(post.name, post.artifact.manifest, site.platform(post.artifact))
            for post in posts
        }
        self._seats: dict[_Post, tuple[DeviceAssignment, ...]] = {}

    def start_all(self, progress: Progress, undo: ExitStack) -> list[WorkerHandle]:
        """All at once, since each reads its own weights on its own devices. One that fails stops the others."""
        assignments = place(list(self._needs.values()), self._site.machines([]), [], self._threads)
        self._seats = dict(zip(self._needs, assignments, strict=True))
        faults: list[BaseException] = []

        def report(post: _Post, task: str, done: int, total: int) -> None:
            with self._lock:
                if faults:
                    raise InfcError("Another worker could not start.")
                if task:
                    progress(f"{post.name}: {task}", done, total)

        def start(post: _Post) -> WorkerHandle:
            try:
                worker = self._start(post, partial(report, post))
            except Exception as fault:
                faults.append(fault)
                raise
            undo.callback(worker.close)
            return worker

        with ThreadPoolExecutor(len(self._needs), "infc-starter") as pool:
            try:
                return list(pool.map(start, self._needs))
            except BaseException as fault:
                faults.append(fault)
        raise faults[0]

    def restart(self, post: _Post, progress: Progress) -> WorkerHandle:
        """Wherever there is room now."""
        with self._lock:
            self._seats.pop(post, None)
            taken = [assignment for assignments in self._seats.values() for assignment in assignments]
            [self._seats[post]] = place([self._needs[post]], self._site.machines(taken), taken, self._threads)
        return self._start(post, progress)

    def _start(self, post: _Post, progress: Progress) -> WorkerHandle:
        return self._site.start(
            post.artifact, replace(post.worker_config, assignments=self._seats[post]), progress
        )
