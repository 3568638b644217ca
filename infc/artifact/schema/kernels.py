"""The manifest's record of the compiled kernels of each target. Every back end has a `KernelSet` of its own."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, SerializeAsAny

from infc.artifact.step import MAX_SEQUENCES
from infc.files.records import FrozenModel, RelativePath
from infc.formats.arithmetic import ARITHMETIC_BITS, Arithmetic

HOST = "cpu"
"""The name of the target, and of the back end, whose kernels every artifact has."""


class KernelSet(FrozenModel):
    """One target's compiled kernels. The default of `backend` in a subclass is the name that selects it."""

    backend: str
    kernels: dict[str, Any]
    """By the name in a `KernelCall`."""

    @property
    @abstractmethod
    def architecture(self) -> str:
        """The name of its machine code, such as sm_89."""

    @abstractmethod
    def summary(self) -> list[dict[str, Any]]:
        """The rows of `infc inspect --kernels`. Each has at least a `name`, a `config` and `tuned`."""

    @property
    def scratch_bytes(self) -> int:
        """The memory that the device sets aside for them, whatever the steps."""
        return 0

    @property
    def activation_bits(self) -> int:
        """The narrowest activations that `--activation-bits` made any of them use."""
        return 16

    @property
    def is_miscompiled(self) -> bool:
        """Whether an older infc built them with a known fault, so that what they computed must not be reused."""
        return False


def _read_kernel_set(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    for kind in KernelSet.__subclasses__():
        if kind.model_fields["backend"].default == fields.get("backend"):
            return kind.model_validate(fields)
    raise ValueError(f"there is no back end named {fields.get('backend')!r}")


BackendKernels = Annotated[SerializeAsAny[KernelSet], BeforeValidator(_read_kernel_set)]
"""A field that is read and written as the subclass of its back end."""


class LaunchGrid(FrozenModel):
    """The grid of a launch. The first dimension follows the step's rows; the other two are fixed."""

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
    """The fewest and the most rows of the steps that it serves."""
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


class CudaKernels(KernelSet):
    """A card's kernels. Each is a sequence of launches, of which a step runs those that serve its rows."""

    backend: str = "cuda"
    capability: int
    min_driver: int
    """The oldest driver that loads them, as cuDriverGetVersion gives it: 12080 for CUDA 12.8."""
    kernels: dict[str, tuple[KernelLaunch, ...]]

    @property
    def launches(self) -> list[KernelLaunch]:
        return [launch for launches in self.kernels.values() for launch in launches]

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"

    def summary(self) -> list[dict[str, Any]]:
        shown = {"name", "config", "tuned", "rows", "registers", "shared_bytes", "cubin", "source"}
        return [launch.model_dump(include=shown) for launch in self.launches]

    @property
    def scratch_bytes(self) -> int:
        return max(launch.scratch_bytes for launch in self.launches)

    @property
    def activation_bits(self) -> int:
        return min(ARITHMETIC_BITS[launch.arithmetic] for launch in self.launches)


class CpuLibrary(FrozenModel):
    """A shared library that was built for one instruction set."""

    name: str
    machine: str
    features: tuple[str, ...]
    file: RelativePath


class CpuKernel(FrozenModel):
    row_scratch_bytes: int
    thread_scratch_bytes: int
    config: dict[str, int]
    tuned: Literal["estimated", "measured"] = "estimated"


class CpuKernels(KernelSet):
    """The host's kernels. Each is a function that all of the libraries export."""

    backend: str = HOST
    libraries: tuple[CpuLibrary, ...]
    """The fastest first."""
    kernels: dict[str, CpuKernel]

    @property
    def architecture(self) -> str:
        return "/".join(library.name for library in self.libraries)

    def summary(self) -> list[dict[str, Any]]:
        return [
            {"name": name, **each.model_dump(include={"config", "tuned"})}
            for name, each in self.kernels.items()
        ]


class TuningRanking(FrozenModel):
    """What a build takes from the tuning record of one job."""

    templates: str
    """A hash of the templates that were measured."""
    fastest: tuple[dict[str, int], ...]
    wrong: tuple[dict[str, int], ...] = ()


Rankings = dict[str, dict[str, TuningRanking]]
"""By target and job."""
