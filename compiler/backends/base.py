"""What the compiler and `infc tune` need from a back end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import KernelSet, TuningRanking
from infc.build_cache.store import BuildCache
from infc.compiler.backends.harness import Job, TuningHarness
from infc.compiler.options import CompileOptions
from infc.targets.catalog import TargetDevice
from infc.templates.kernels import Kernel
from infc.utils.progress import Progress, silent


@dataclass(frozen=True)
class BuildContext:
    """The build cache, the threads and the progress display that all back ends share."""

    store: BuildCache
    pool: Executor
    progress: Progress = silent


@dataclass(frozen=True)
class TargetJobs(Generic[Job]):
    """The kernels to build for one target, with their jobs and the tuning records by job name."""

    target: TargetDevice
    kernels: Sequence[Kernel]
    jobs: Sequence[Job]
    rankings: Mapping[str, TuningRanking]


@dataclass(frozen=True)
class TuningOptions:
    threads: int | None = None
    simulator: Callable[[Artifact], Any] | None = None
    """Makes a simulated driver that knows an artifact's kernels. It replaces the real one."""


class Backend(Protocol[Job]):
    """Generates, compiles and times the kernels of one kind of device. Making one fails if its tools are missing."""

    templates: str
    """The hash of its templates, by which a tuning record is known to be current."""
    toolchain: dict[str, str]
    """The versions of its tools, for the manifest."""

    def identity(self, store: BuildCache) -> list[str]:
        """Everything about its tools that can change their output, for the build's key."""

    def jobs(
        self, kernel: Kernel, target: TargetDevice, deterministic: bool, activation_bits: int
    ) -> Iterable[Job]:
        """Lists a kernel's candidates, in the order of their estimated times. It compiles nothing."""

    def scratch_bytes(self, work: TargetJobs[Job]) -> int:
        """The most scratch memory that the kernels may need, which the planner sets aside before they are built."""

    def build(
        self, targets: Sequence[TargetJobs[Job]], options: CompileOptions, folder: Path, context: BuildContext
    ) -> Callable[[], Mapping[str, KernelSet]]:
        """Starts to build into an artifact's folder. The result waits, and gives the kernels by target name."""

    def harnesses(
        self, artifact: Artifact, options: TuningOptions, context: BuildContext
    ) -> Iterator[TuningHarness[Job]]:
        """Yields one harness for each of its kinds of device on this machine. Each is usable until the next."""
