"""Split from manifest.py: say what this holds."""

from typing import Literal

from infc.artifact.step import MAX_SEQUENCES
from infc.files.records import FrozenModel, RelativePath
from infc.formats.arithmetic import Arithmetic


class LaunchGrid(FrozenModel):
    """The first dimension follows the step's rows; the other two are fixed."""

    rows_per_program: int = 1
    """0 for a kernel whose programs do not follow tokens."""
    program_per_sequence: bool = False
    second: int = 1
    third: int = 1
    choices: int = 1
    """Each row counts this often: once for each of its experts."""
    experts: int = 0
    """One more program for each of them that the rows can reach."""
    programs: int = 0
    """That many more, whatever the rows."""

    def at(self, rows: int) -> tuple[int, int, int]:
        first = -(-rows * self.choices // self.rows_per_program) if self.rows_per_program else 0
        first += self.program_per_sequence * min(rows, MAX_SEQUENCES) + min(rows * self.choices, self.experts)
        return first + self.programs, self.second, self.third


class KernelLaunch(FrozenModel):
    """One cubin. It takes the step table, the counters, the scratch memory and the call's arguments."""

    name: str
    rows: tuple[int, int]
    """The least and the most rows of the steps that it serves."""
    cubin: RelativePath
    source: RelativePath
    ptx: RelativePath
    """What the cubin was assembled from, compressed with xz."""
    grid: LaunchGrid
    warps: int
    shared_bytes: int
    registers: int
    scratch_bytes: int
    counters: int
    config: dict[str, int]
    tuned: Literal["estimated", "measured"] = "estimated"
    arithmetic: Arithmetic = "f16"
    overlaps: bool = False
    """Whether it waits for the launch before it by itself, and so may start early."""

    def serves(self, rows: int) -> bool:
        return self.rows[0] <= rows <= self.rows[1]


class CudaKernels(FrozenModel):
    capability: int
    least_driver: int
    """As cuDriverGetVersion gives it: 12080 for CUDA 12.8."""
    kernels: dict[str, tuple[KernelLaunch, ...]]

    @property
    def launches(self) -> list[KernelLaunch]:
        return [launch for launches in self.kernels.values() for launch in launches]


class CpuLibrary(FrozenModel):
    name: str
    machine: str
    features: tuple[str, ...]
    file: RelativePath


class CpuKernel(FrozenModel):
    row_scratch_bytes: int
    thread_scratch_bytes: int
    config: dict[str, int]
    tuned: Literal["estimated", "measured"] = "estimated"


class CpuKernels(FrozenModel):
    libraries: tuple[CpuLibrary, ...]
    """The fastest first."""
    kernels: dict[str, CpuKernel]


class TuningRanking(FrozenModel):
    """What a build takes from the tuning record of one job."""

    templates: str
    """A hash of the templates that were measured."""
    fastest: tuple[dict[str, int], ...]
    wrong: tuple[dict[str, int], ...] = ()
