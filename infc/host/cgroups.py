"""The limits that control groups put on this process, as Docker, Kubernetes and systemd set them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def memory_limit() -> float:
    """The limit in bytes, or infinity. Above `memory.high` a process is not killed, but it all but stops."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits: list[int] = []
    for folder in _folders("memory"):
        limits += [limit for name in names for limit in _numbers(folder / name)]
        # Version 1 also tells the limits of groups that are above a container's own.
        inherited = re.findall(r"^hierarchical_memory_limit (\d+)", _text(folder / "memory.stat"), re.M)
        limits += map(int, inherited)
    return min(limits, default=math.inf)


def cpu_limit() -> float:
    """The quota of CPU time in cores, or infinity."""
    pairs = (
        _numbers(folder / "cpu.max")
        or _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for folder in _folders("cpu")
    )
    return min((pair[0] / pair[1] for pair in pairs if len(pair) == 2), default=math.inf)


def _folders(controller: str) -> Iterator[Path]:
    """The process's own group and every visible one above it, in both versions of cgroups."""
    groups = {}
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(ROOT / "proc/self/mountinfo").splitlines():
        mount, _, file_system = (part.split(" ") for part in line.partition(" - "))
        kind, options = file_system[0], file_system[-1].split(",")
        if kind in groups and (kind == "cgroup2" or controller in options):
            top, point = map(_unescaped, mount[3:5])
            # A container may have only its own group mounted, under a name that differs from the host's.
            inner = groups[kind].relative_to(top) if groups[kind].is_relative_to(top) else PurePosixPath()
            yield from (ROOT / point.lstrip("/") / each for each in (inner, *inner.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _numbers(file: Path) -> list[int]:
    """The numbers in a file. It has none if it says `max` or -1, which mean no limit."""
    return [int(word) for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    """Empty for a missing file, since each group has only the files of its own version and controllers."""
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
