"""What this machine's processor offers."""

import os
from functools import cache
from pathlib import Path


@cache
def processor_features() -> frozenset[str]:
    with Path("/proc/cpuinfo").open() as lines:
        line = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset(line.partition(":")[2].split())


def usable_cores() -> int:
    """The physical cores that this process may use. A second thread on a core only slows the first."""
    siblings = [
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        for cpu in os.sched_getaffinity(0)
    ]
    return len({path.read_text() if path.exists() else path for path in siblings})


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
