"""Runs a launch of a PTX kernel in the simulator's C core."""

import ctypes
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_char, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from infc.host.processor import usable_cores
from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda.driver import CudaError
from infc.simulator.counters import KernelCounts
from infc.simulator.instructions import lower
from infc.simulator.instructions.builder import LAUNCH_REGISTERS, VARIABLES_AT
from infc.simulator.library import core
from infc.simulator.memory import Allocation
from infc.simulator.ptx import PtxError, at_line

INSTRUCTION_LIMIT = 500_000_000
"""A program whose warps run more is taken to be endless."""
_MOST_WORKERS = 16
_SERIAL_INSTRUCTIONS = 40_000
"""Programs run one at a time for this many instructions, so a small launch starts no threads."""
_OP = np.dtype([("run", "u8"), ("fields", "u4", 14)])


class _CoreLaunch(ctypes.Structure):
    """As `KernelLaunch` in core/machine.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("ops", "operands", "constants", "unset", "allocations", "order")),
        *(
            (name, c_int64)
            for name in ("constant_count", "unset_count", "allocation_count", "programs", "registers")
        ),
        ("grid", c_int64 * 3),
        *(
            (name, c_int64)
            for name in ("threads", "shared_bytes", "local_bytes", "multiprocessors", "overlapping")
        ),
        *((name, c_int64) for name in ("instruction_limit", "clock", "next", "progress")),
        ("stuck_at", c_int64 * _MOST_WORKERS),
        *((name, c_int64) for name in ("instructions", "loaded", "stored", "has_waited")),
        *((name, c_int64) for name in ("failed", "line", "program", "warp")),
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
def _idle_workers(library: ctypes.CDLL) -> list[int]:
    """A worker is the memory for one thread block. Each lasts as long as the process."""
    return []


@contextmanager
def _worker(library: ctypes.CDLL) -> Iterator[int]:
    try:
        worker = _idle_workers(library).pop()
    except IndexError:
        worker = library.new_worker()
    if not worker:
        raise MemoryError
    try:
        yield worker
    finally:
        _idle_workers(library).append(worker)


class PtxProgram:
    """A kernel in the form that the core runs."""

    def __init__(self, source: str, capability: int, library: ctypes.CDLL) -> None:
        built, self._source, self._library = lower(source, capability), source, library
        self.name = built.kernel.name
        functions = {
            name: ctypes.cast(library[f"op_{name}"], c_void_p).value for name in {op.name for op in built.ops}
        }
        operands: list[int] = []
        rows = []
        for op in built.ops:
            sizes = len(operands), len(op.outputs), len(op.inputs)
            rows.append((op.kind, op.flags, op.guard, op.members, *sizes, op.line, op.keep, *op.parameters))
            operands += *op.outputs, *op.inputs
        self._ops = np.zeros(len(rows), _OP)
        self._ops["run"], self._ops["fields"] = (
            [functions[op.name] for op in built.ops],
            np.array(rows, np.int64),
        )
        # An operation may look up more operands than it has.
        self._operands = np.array(operands + [0] * 8, np.int32)
        self._unset, self._registers = np.array(sorted(built.unset), np.int32), len(built.slots)
        self._constants = [each for value, slot in built.constants.items() for each in (slot, value)]
        halves = (
            f"parameter {index} {half}"
            for index in range(len(built.kernel.parameters))
            for half in ("low", "high")
        )
        self._given = [
            (built.slots[name], index)
            for index, name in enumerate((*LAUNCH_REGISTERS, *halves))
            if name in built.slots
        ]
        self._space_bytes, self._is_ordered = built.space_bytes, built.is_ordered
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
        clock: int = 0,
        instruction_limit: int = INSTRUCTION_LIMIT,
    ) -> KernelCounts:
        """Runs a launch. Its thread blocks start in a shuffled order, and can reach only the allocations given."""
        words = (word for address in how.arguments for word in (address % 2**32, address >> 32))
        values = [how.threads, *how.grid, card.multiprocessors, how.shared_bytes, *words]
        constants = np.array(
            self._constants + [x for slot, i in self._given for x in (slot, values[i])], np.uint32
        )
        reachable = *allocations.items(), (VARIABLES_AT, self._variables)
        table = np.array([(base, len(each.data), *each.pointers) for base, each in reachable], np.uint64)
        order = random.permutation(math.prod(how.grid))
        arrays = self._ops, self._operands, constants, self._unset, table, order
        launch = _CoreLaunch(
            *(array.ctypes.data for array in arrays),
            *(
                len(constants) // 2,
                len(self._unset),
                len(table),
                len(order),
                self._registers,
                how.grid,
                how.threads,
            ),
            shared_bytes=self._space_bytes["shared"] + how.shared_bytes,
            local_bytes=self._space_bytes["local"],
            multiprocessors=card.multiprocessors,
            overlapping=how.overlapping,
            instruction_limit=instruction_limit,
            clock=clock,
            progress=1,
        )
        self._work(launch, 0, _SERIAL_INSTRUCTIONS, arrays)
        if (left := launch.programs - launch.next) > 0 and not launch.failed:
            workers = 1 if self._is_ordered else min(_cores(), _MOST_WORKERS, left)
            helpers = [
                threading.Thread(target=self._work, args=(launch, index, 2**62, (arrays, reachable)))
                for index in range(1, workers)
            ]
            for helper in helpers:
                helper.start()
            self._work(launch, 0, 2**62, arrays)
            for helper in helpers:
                helper.join()
        self._raise_fault(launch, how)
        return KernelCounts(1, launch.programs, launch.instructions, launch.loaded, launch.stored)

    def _work(self, launch: _CoreLaunch, index: int, enough: int, memory: Sequence[object]) -> None:
        """`memory` is what the launch points to, which must outlive the call even if the caller is interrupted."""
        with _worker(self._library) as worker:
            self._library.work(worker, ctypes.byref(launch), index, enough)

    def _raise_fault(self, launch: _CoreLaunch, how: SimulatedLaunch) -> None:
        if launch.failed:
            program = tuple(map(int, np.unravel_index(launch.program, how.grid, order="F")))
            line = at_line(self._source, launch.line or 1)
            place = f"in {self.name}, program {program}, warp {launch.warp}, at {line}"
            raise CudaError(f"CUDA_ERROR_{launch.code.decode()}", f"{launch.message.decode()} ({place}).")
        # The next launch waits only for this one, and counts on it to outlast the one before.
        if how.overlapping and not launch.has_waited:
            raise CudaError(
                "CUDA_ERROR_LAUNCH_FAILED",
                f"every program left before the launch that it overlaps ended (in {self.name}).",
            )


_cores = cache(usable_cores)


@lru_cache(maxsize=512)
def _program(source: bytes, capability: int, library: ctypes.CDLL) -> PtxProgram:
    return PtxProgram(source.decode(errors="replace"), capability, library)


def load_program(source: bytes, capability: int, name: str) -> PtxProgram:
    try:
        return _program(source, capability, core())
    except PtxError as error:
        raise CudaError("CUDA_ERROR_INVALID_PTX", f"{name} cannot be simulated: {error}.") from None
