"""Runs a launch of a PTX kernel in the simulator's C core."""

import ctypes
import math
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from ctypes import c_char, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

import numpy as np

from infc.artifact.libraries import load_library
from infc.build_cache.store import BuildCache
from infc.compiler.backends.cpu.c_compiler import CCompiler, InstructionSet, best_instruction_set
from infc.host.processor import usable_cores
from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda.driver import CudaError
from infc.simulator.counters import KernelCounts
from infc.simulator.instructions import lower
from infc.simulator.instructions.builder import LAUNCH_REGISTERS, VARIABLES_AT
from infc.simulator.memory import Allocation
from infc.simulator.ptx import PtxError, at_line

_MAX_WORKERS = 16
_SERIAL_INSTRUCTIONS = 40_000
"""Programs run one at a time for this many instructions, so a small launch starts no threads."""
_CORE_PARTS = "integers floats races global shared atomics warps tensor_cores registers schedule"
_IDLE_WORKERS: dict[ctypes.CDLL, list[int]] = defaultdict(list)
"""A worker is the memory for one thread block. Each lasts as long as the process."""
_OP = np.dtype([("run", "u8"), ("fields", "u4", 14)])


_Callback = ctypes.CFUNCTYPE(ctypes.c_int)


def _declare(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _CoreLaunch(ctypes.Structure):
    """As `Launch` in core/machine.h."""

    _fields_ = (
        *_declare(c_void_p, "ops operands constants unset allocations order"),
        ("let_others_run", _Callback),
        *_declare(c_int64, "constant_count unset_count allocation_count programs registers"),
        ("grid", c_int64 * 3),
        *_declare(c_int64, "threads shared_bytes local_bytes multiprocessors overlapping"),
        *_declare(c_int64, "instruction_limit clock next progress"),
        ("stuck_at", c_int64 * _MAX_WORKERS),
        *_declare(c_int64, "instructions loaded stored has_waited failed line program warp"),
        ("code", c_char * 32),
        ("message", c_char * 320),
    )


@dataclass(frozen=True)
class SimulatedLaunch:
    """The grid and the arguments of one launch."""

    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: tuple[int, ...]
    overlapping: bool = False


@cache
def core(instructions: InstructionSet | None = None) -> ctypes.CDLL:
    """Compiles the core for this machine, once, through the build cache."""
    folder = files("infc.simulator") / "core"
    names = "machine.h", *(f"{part}.c" for part in _CORE_PARTS.split())
    source = "".join(f'#line 1 "{name}"\n{(folder / name).read_text()}' for name in names)
    with tempfile.TemporaryDirectory(prefix="infc-simulator-") as scratch:
        path, store = Path(scratch, "core.so"), BuildCache()
        store = store if store.is_writable() else BuildCache(scratch)
        CCompiler().build(source, path, instructions or best_instruction_set(wide=True), store)
        library = load_library(path.read_bytes())
    library.new_worker.restype = ctypes.c_void_p
    library.work.restype = None
    library.work.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    return library


class PtxProgram:
    """A kernel in the form that the core runs."""

    def __init__(self, ptx: bytes, capability: int, library: ctypes.CDLL) -> None:
        self._source, self._library = ptx.decode(errors="replace"), library
        built = lower(self._source, capability)
        self.name = built.kernel.name
        address_of = cache(lambda name: ctypes.cast(library[f"op_{name}"], c_void_p).value)
        operands: list[int] = []
        rows = []
        for op in built.ops:
            sizes = len(operands), len(op.outputs), len(op.inputs)
            rows.append((op.kind, op.flags, op.guard, op.members, *sizes, op.line, op.keep, *op.parameters))
            operands += *op.outputs, *op.inputs
        self._ops = np.zeros(len(rows), _OP)
        self._ops["run"] = [address_of(op.name) for op in built.ops]
        self._ops["fields"] = np.array(rows, np.int64)
        # An operation may look up more operands than it has.
        self._operands = np.array(operands + [0] * 8, np.int32)
        self._unset, self._registers = np.array(sorted(built.unset), np.int32), len(built.slots)
        self._constants = [(slot, key) for key, slot in built.slots.items() if isinstance(key, int)]
        halves = (("parameter", index) for index in range(2 * len(built.kernel.parameters)))
        names = enumerate((*LAUNCH_REGISTERS, *halves))
        self._given = [(built.slots[name], index) for index, name in names if name in built.slots]
        self._space_bytes, self._is_ordered = built.space_bytes, built.is_ordered or built.waits_for_others
        self._waits_for_others = built.waits_for_others
        self._variables = Allocation(np.zeros(built.space_bytes["global"], np.uint8))
        for name, variable in built.kernel.variables.items():
            if variable.data:
                start = built.addresses[name] - VARIABLES_AT
                self._variables.data[start : start + len(variable.data)] = list(variable.data)

    def run(
        self,
        how: SimulatedLaunch,
        card: PhysicalCard,
        allocations: Mapping[int, Allocation],
        random: np.random.Generator,
        clock: int,
        instruction_limit: int,
        let_others_run: Callable[[], None] = lambda: None,
    ) -> KernelCounts:
        """Runs a launch. Its thread blocks start in a shuffled order, and can reach only the allocations given.

        A kernel that reads at the system's scope may wait for another device. Each of its sleeps calls the function.
        """
        faults: list[BaseException] = []

        def callback() -> bool:
            try:
                let_others_run()
            except BaseException as fault:
                faults.append(fault)
            return not faults

        words = (word for address in how.arguments for word in (address % 2**32, address >> 32))
        values = [how.threads, *how.grid, card.multiprocessors, how.shared_bytes, *words]
        constants = np.array(
            self._constants + [(slot, values[index]) for slot, index in self._given], np.uint32
        )
        reachable = *allocations.items(), (VARIABLES_AT, self._variables)
        table = np.array([(base, len(each.data), *each.pointers) for base, each in reachable], np.uint64)
        order = random.permutation(math.prod(how.grid))
        arrays = self._ops, self._operands, constants, self._unset, table, order
        counts = len(constants), len(self._unset), len(table), len(order), self._registers
        launch = _CoreLaunch(
            *(array.ctypes.data for array in arrays),
            _Callback(callback) if self._waits_for_others else _Callback(),
            *counts,
            grid=how.grid,
            threads=how.threads,
            shared_bytes=self._space_bytes["shared"] + how.shared_bytes,
            local_bytes=self._space_bytes["local"],
            multiprocessors=card.multiprocessors,
            overlapping=how.overlapping,
            instruction_limit=instruction_limit,
            clock=clock,
            progress=1,
        )
        # What it points to must outlive the other threads' calls, even if this one is interrupted.
        launch.memory = arrays, reachable
        self._work(launch, 0, _SERIAL_INSTRUCTIONS)
        if (left := launch.programs - launch.next) > 0 and not launch.failed:
            workers = 1 if self._is_ordered else min(_cores(), _MAX_WORKERS, left)
            helpers = [threading.Thread(target=self._work, args=(launch, each)) for each in range(1, workers)]
            for helper in helpers:
                helper.start()
            self._work(launch, 0)
            for helper in helpers:
                helper.join()
        if faults:
            raise faults[0]
        self._raise_fault(launch, how)
        return KernelCounts(1, launch.programs, launch.instructions, launch.loaded, launch.stored)

    def _work(self, launch: _CoreLaunch, index: int, enough: int = 2**62) -> None:
        idle = _IDLE_WORKERS[self._library]
        try:
            worker = idle.pop()
        except IndexError:
            worker = self._library.new_worker()
        if not worker:
            raise MemoryError
        try:
            self._library.work(worker, ctypes.byref(launch), index, enough)
        finally:
            idle.append(worker)

    def _raise_fault(self, launch: _CoreLaunch, how: SimulatedLaunch) -> None:
        if launch.failed:
            program = tuple(map(int, np.unravel_index(launch.program, how.grid, order="F")))
            line = at_line(self._source, launch.line or 1)
            place = f"in {self.name}, program {program}, warp {launch.warp}, at {line}"
            raise CudaError(f"CUDA_ERROR_{launch.code.decode()}", f"{launch.message.decode()} ({place}).")
        # The next launch waits only for this one, and counts on it to outlast the one before.
        if how.overlapping and not launch.has_waited:
            problem = "every program left before the launch that it overlaps ended"
            raise CudaError("CUDA_ERROR_LAUNCH_FAILED", f"{problem} (in {self.name}).")


_cores = cache(usable_cores)
_program = lru_cache(maxsize=512)(PtxProgram)


def load_program(source: bytes, capability: int, name: str) -> PtxProgram:
    try:
        return _program(source, capability, core())
    except PtxError as error:
        raise CudaError("CUDA_ERROR_INVALID_PTX", f"{name} cannot be simulated: {error}.") from None
