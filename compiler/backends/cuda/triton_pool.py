"""Compiles Triton source in worker processes.

Triton's front end is not safe in threads on Python 3.11, and a crash in LLVM should not take the caller
with it. `multiprocessing` would run the calling script again in each worker.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import astuple, dataclass
from importlib.metadata import version
from pathlib import Path

from infc.build_cache.store import BuildCache, digest
from infc.errors import InfcError, explain_process_failure
from infc.version import PACKAGE_FOLDER

_IMPORT_ROOT = str(PACKAGE_FOLDER.parent)
"""Workers must find this very infc, which may be a bare checkout."""
_ASSEMBLERS = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"
_KEPT_VARIABLES = {*_ASSEMBLERS, "TRITON_CACHE_DIR", "TRITON_HOME"}
_DEBUG_PREFIXES = "TRITON_", "PTXAS_", "DISABLE_", "LLVM_", "MLIR_", "USE_IR_LOC"
"""Triton's debugging switches change its output, and a build's key holds no environment."""
_WORKER_MODULES = "triton_worker", "workarounds", "hazards", "sass"
"""The modules that decide what a worker returns. Their text is part of every cubin's cache key."""
_FAILED_PASS = "PassManager::run failed"
"""A fault in Triton's own passes recurs for the same source, so it is cached. A full disk or a killed worker is not."""


def triton_identity(store: BuildCache) -> list[str]:
    """Triton's release, and the hash of any assembler that replaces its own."""
    paths = (Path(os.environ.get(name, "")) for name in _ASSEMBLERS)
    return [version("triton"), *(store.describe(path).sha256 if path.is_file() else "" for path in paths)]


class CompileError(InfcError):
    """Triton failed on a kernel, or miscompiled it."""


@dataclass(frozen=True)
class CompileRequest:
    source: str
    entry: str
    capability: int
    warps: int
    stages: int
    warp_groups: bool = True
    """Whether Hopper multiplies with wgmma, where a tile is large enough, or with mma.sync."""


@dataclass(frozen=True)
class CompileResult:
    cubin: bytes
    ptx: str
    shared_bytes: int
    toolkit: int
    """The major version of CUDA that the assembler belongs to."""
    hazard: str | None
    """Why the cubin may give wrong results, if a scan found a known miscompilation that has no workaround."""


class TritonPool:
    """Compiles through the build cache. Each thread that misses the cache gets a worker process of its own."""

    def __init__(self, store: BuildCache) -> None:
        worker = [Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in _WORKER_MODULES]
        self._store, self._identity = store, digest(triton_identity(store), worker)
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._lock, self._closed = threading.Lock(), False

    def _worker(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise InfcError("The build was stopped.")
            if (old := self._workers.get(thread := threading.get_ident())) is None or old.poll() is not None:
                environment = {
                    name: value
                    for name, value in os.environ.items()
                    if name in _KEPT_VARIABLES or not name.startswith(_DEBUG_PREFIXES)
                } | {
                    "PYTHONPATH": os.pathsep.join(filter(None, [_IMPORT_ROOT, os.environ.get("PYTHONPATH")])),
                    # Line information would put the source's path and time into the cubin.
                    "TRITON_DISABLE_LINE_INFO": "1",
                }
                command = [sys.executable, "-P", "-m", f"{__package__}.triton_worker"]
                self._workers[thread] = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
                )
            return self._workers[thread]

    def compile(self, request: CompileRequest) -> CompileResult:
        def make(folder: Path) -> None:
            try:
                result = self._ask_worker(request)
            except CompileError as error:
                if _FAILED_PASS not in str(error):
                    raise
                (folder / "failure.txt").write_text(str(error), "utf-8")
                return
            (folder / "kernel.cubin").write_bytes(result.cubin)
            (folder / "kernel.json").write_text(json.dumps(astuple(result)[1:]))

        with self._store.entry("kernels", digest(self._identity, astuple(request)), make) as folder:
            if (failure := folder / "failure.txt").exists():
                raise CompileError(failure.read_text("utf-8"))
            return CompileResult(
                (folder / "kernel.cubin").read_bytes(), *json.loads((folder / "kernel.json").read_bytes())
            )

    def _ask_worker(self, request: CompileRequest) -> CompileResult:
        worker = self._worker()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            reply = pickle.load(worker.stdout)
        except (EOFError, OSError, ValueError):
            reply = f"Its process ended with status {worker.wait()}."
        if isinstance(reply, str):
            advice = explain_process_failure(worker.returncode or 0, reply) or (
                "Check that its cache (TRITON_CACHE_DIR) is writable, or try Triton 3.7.1, which infc is tested on."
            )
            raise CompileError(
                f"Triton could not compile {request.entry} for sm_{request.capability}. {advice}\n{reply[-2000:]}"
            )
        return reply

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers.values():
            with suppress(OSError), worker:
                worker.kill()
