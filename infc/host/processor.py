"""The cores, features and memory that this process can use."""

import math
import os
import platform
from collections.abc import Collection, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from infc.host import cgroups

_WORKER_BYTES = 1 << 30
"""The memory of each of the compiler's workers, which may run Triton or `cc`. The compiler itself takes as much."""


def _cpuinfo_field(fields: tuple[str, ...]) -> str:
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(fields)), "").partition(":")[2]


@cache
def processor_features() -> frozenset[str]:
    return frozenset(_cpuinfo_field(("flags", "Features")).split())


def usable_cores() -> int:
    """The physical cores that this process may use, within its quota. A second thread on a core slows the first."""
    siblings = [
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        for cpu in os.sched_getaffinity(0)
    ]
    cores = len({path.read_text() if path.exists() else path for path in siblings})
    return math.ceil(min(cores, cgroups.cpu_limit()))


def sockets() -> list[set[int]]:
    """The processors that this process may use, by the package that they are in."""
    found: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        package = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id")
        found.setdefault(package.read_text() if package.exists() else "", set()).add(cpu)
    return list(found.values())


@contextmanager
def running_on(cpus: Collection[int]) -> Iterator[None]:
    """Keeps the calling thread on some processors, if any are given. Threads that it starts meanwhile stay there."""
    usual = os.sched_getaffinity(0)
    if cpus:
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        if cpus:
            os.sched_setaffinity(0, usual)


def usable_memory() -> int:
    """The machine's RAM, or the limit of this process's container or service."""
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), cgroups.memory_limit()))


def processor_name() -> str:
    return _cpuinfo_field(("model name",)).strip() or platform.machine()


def last_level_cache_bytes() -> int:
    """The size of the last-level cache, over all its slices that this process may use."""
    slices = {
        (cache / "shared_cpu_list").read_text(): int((cache / "size").read_text().strip().rstrip("K")) << 10
        for cpu in os.sched_getaffinity(0)
        for cache in sorted(Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index[23]"))[-1:]
        if (cache / "size").exists()
    }
    return sum(slices.values()) or 64 << 20


@contextmanager
def worker_threads() -> Iterator[Executor]:
    """A thread pool for work that releases the GIL: the quantiser, and waiting for Triton's processes or for `cc`."""
    pool = ThreadPoolExecutor(max(1, min(16, usable_cores(), usable_memory() // _WORKER_BYTES - 1)))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
