"""Compiles the simulator's core for this machine, once, through the build cache."""

import ctypes
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path

from infc.artifact.libraries import load_library
from infc.build_cache.store import BuildCache
from infc.compiler.backends.cpu.c_compiler import CCompiler, InstructionSet, best_instruction_set

_FILES = (
    "machine.h",
    "integers.c",
    "floats.c",
    "races.c",
    "global.c",
    "shared.c",
    "atomics.c",
    "warps.c",
    "tensor_cores.c",
    "registers.c",
    "schedule.c",
)


@cache
def core(instructions: InstructionSet | None = None) -> ctypes.CDLL:
    folder = files("infc.simulator") / "core"
    source = "".join(f'#line 1 "{name}"\n{(folder / name).read_text()}' for name in _FILES)
    with tempfile.TemporaryDirectory(prefix="infc-simulator-") as scratch:
        path, store = Path(scratch, "core.so"), BuildCache()
        store = store if store.is_writable() else BuildCache(scratch)
        CCompiler().build(source, path, instructions or best_instruction_set(wide=True), store)
        library = load_library(path.read_bytes())
    library.new_worker.restype = ctypes.c_void_p
    library.work.restype = None
    library.work.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    return library
