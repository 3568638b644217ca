"""A real Ray cluster on this machine, for the tests and the benchmarks.

Ray looks for outside addresses and cloud metadata, so it starts only in a network namespace that has nothing but
loopback. `python benchmarks/local_cluster.py COMMAND...` runs a command in one.
"""

import fcntl
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

import psutil

_SET_FLAGS, _UP = 0x8914, 0x1
_START_SECONDS = 120
_RAY_SETTINGS = {
    # At Ray's default of 15, its workers would starve beside other tests.
    "RAY_worker_niceness": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}


def is_confined() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"] and "INFC_CONFINED" in os.environ


def confine(command: Sequence[str]) -> NoReturn:
    """Replace this process with the command, in a namespace of its own."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    os.execvp("unshare", ["unshare", "--net", *user, sys.executable, __file__, "--inside", *command])


def _enter(command: Sequence[str]) -> NoReturn:
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execvpe(
        command[0],
        list(command),
        os.environ | _RAY_SETTINGS | {"INFC_CONFINED": "1", "RAY_AUTH_TOKEN": secrets.token_hex(32)},
    )


class LocalCluster:
    """Each node has a name, one CPU and a cache of its own. The first is the head."""

    def __init__(self) -> None:
        if not is_confined():
            raise RuntimeError("Ray must not see a network. Run this through benchmarks/local_cluster.py.")
        # Ray's sockets need a short path.
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        self.nodes: dict[str, psutil.Popen] = {}

    def cache(self, name: str) -> Path:
        return self.folder / f"cache-{name}"

    def add(
        self,
        name: str,
        core: int | None = None,
        hidden: Path | None = None,
        environment: Mapping[str, str] = {},
    ) -> None:
        """It may be bound to a core, and see an empty folder in place of `hidden`."""
        role = (
            ["--head", f"--port={self._port}", "--include-dashboard=false", f"--temp-dir={self.folder}"]
            if not self.nodes
            else [f"--address={self.address}"]
        )
        command = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *role, f"--node-name={name}"),
            *("--num-cpus=1", "--num-gpus=0", "--object-store-memory=200000000", "--disable-usage-stats"),
            *("--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"),
            "--dashboard-agent-listen-port=0",
        ]
        if core is not None:
            command = ["taskset", "--cpu-list", str(core), *command]
        if hidden:
            command = [
                "unshare",
                "--mount",
                "sh",
                "-c",
                'mount -t tmpfs none "$0" && exec "$@"',
                str(hidden),
                *command,
            ]
        log = self.folder / f"{name}.log"
        own = {"INFC_CACHE": str(self.cache(name)), "PYTHONUNBUFFERED": "1", **environment}
        with log.open("w") as output:
            node = self.nodes[name] = psutil.Popen(
                command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | own
            )
        deadline = time.monotonic() + _START_SECONDS
        while "Ray runtime started" not in log.read_text():
            if node.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The node {name} did not start:\n{log.read_text()}")
            time.sleep(0.1)

    def processes(self, name: str) -> list[psutil.Process]:
        node = self.nodes[name]
        return [node, *node.children(recursive=True)] if node.poll() is None else []

    def kill(self, name: str) -> None:
        """All of its processes at once, as if the machine had crashed."""
        for process in self.processes(name):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.nodes.pop(name).wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for name in reversed(list(self.nodes)):
            self.kill(name)
        shutil.rmtree(self.folder, ignore_errors=True)


if __name__ == "__main__":
    _enter(sys.argv[2:]) if sys.argv[1] == "--inside" else confine(sys.argv[1:])
