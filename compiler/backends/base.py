"""What the compiler and `infc tune` need from a back end, and the helpers that all back ends share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import HOST, KernelSet, TuningRanking
from infc.artifact.writer import write_manifest
from infc.build_cache.store import BuildCache
from infc.compiler.options import CompileOptions
from infc.errors import DeviceError, InfcError
from infc.files.folders import list_files
from infc.runtime.devices.base import Device
from infc.targets.catalog import TargetDevice
from infc.targets.records import TunedDevice, TuningRecord
from infc.templates.jobs import KernelConfig, TuningJob
from infc.templates.kernels import Kernel
from infc.utils.progress import Progress, silent

Job = TypeVar("Job", bound=TuningJob)


@dataclass(frozen=True)
class BuildContext:
    """The build cache, the threads and the progress display that all back ends share."""

    store: BuildCache
    pool: Executor
    progress: Progress = silent


@dataclass(frozen=True)
class TargetJobs(Generic[Job]):
    """The kernels to build for one target, with their jobs, the tuning records by job name, and the options."""

    target: TargetDevice
    kernels: Sequence[Kernel]
    jobs: Sequence[Job]
    rankings: Mapping[str, TuningRanking]
    options: CompileOptions


@dataclass(frozen=True)
class TuningOptions:
    threads: int | None = None
    simulator: Callable[[Artifact], Any] | None = None
    """Makes a simulated driver that knows an artifact's kernels. It replaces the real one."""


@dataclass(frozen=True)
class TimingBudget:
    rounds: int
    min_calls: int
    """The calls in one timed run, so that starting it does not count."""
    cold_bytes: int
    """The bytes to read before any is read again, so that the device's cache does not hold them."""


@dataclass(frozen=True)
class KernelVariant:
    """The kernel names under which a device runs one configuration."""

    whole: str
    """The kernel, with the estimate's choices for its other jobs."""
    alone: str
    """As little of it as can be timed apart. It may need what the whole left in scratch memory."""


class TuningHarness(Protocol[Job]):
    """The defaults suit a back end whose candidates all compile, and whose jobs never run in the same step."""

    device: TunedDevice
    toolchain: str
    budget: TimingBudget

    def has_kernel(self, name: str) -> bool:
        """Whether its device runs that one of the artifact's kernels."""
        return True

    def jobs(self, kernel: Kernel) -> Iterable[Job]: ...

    def open(
        self, job: Job, configs: Sequence[KernelConfig], folder: Path
    ) -> tuple[Device, dict[KernelConfig, KernelVariant]]:
        """Builds the configurations side by side in a folder, and opens a device that has them all."""

    def estimate(self, job: Job) -> KernelConfig:
        """What a build with no record chooses."""
        return job.configs[0]

    def promising(self, job: Job) -> Sequence[KernelConfig]:
        """The configurations in the order to try them."""
        return job.configs

    def usable(self, job: Job, configs: Sequence[KernelConfig]) -> list[KernelConfig]:
        """The configurations that compile, and fit the device."""
        return list(configs)

    def precompile(self, jobs: Sequence[Job], candidates: int) -> None:
        """Compiles each job's most promising configurations on every core, before anything is timed."""
        return

    def update(self, job: Job, record: TuningRecord) -> None:
        """Takes note of a job's result, since the kernel's other jobs must not run beside a wrong choice."""
        return

    def is_kernel_fault(self, error: DeviceError) -> bool:
        """Whether the running kernel caused an error, and so should be recorded as wrong."""
        return False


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
        self, targets: Sequence[TargetJobs[Job]], folder: Path, context: BuildContext
    ) -> Callable[[], Mapping[str, KernelSet]]:
        """Starts to build into an artifact's folder. The result waits, and gives the kernels by target name."""

    def harnesses(
        self, artifact: Artifact, options: TuningOptions, context: BuildContext
    ) -> Iterator[TuningHarness[Job]]:
        """Yields one harness for each of its kinds of device on this machine. Each is usable until the next."""


def is_current(job: TuningJob, record: TuningRanking | None) -> bool:
    """Whether a record measured today's templates. An older one guides the choice, but counts as an estimate."""
    return record is not None and record.templates == job.templates


def measured_configs(
    job: TuningJob, record: TuningRanking | None
) -> tuple[list[KernelConfig], list[KernelConfig]]:
    """Returns the record's finalists, fastest first, and all the configurations that were not found to be wrong.

    A record only picks among the job's own configurations, so none of its content reaches generated source.
    """
    if record is None:
        return [], list(job.configs)
    current = is_current(job, record)
    allowed = [config for config in job.configs if not (current and config.settings in record.wrong)]
    if not allowed:
        raise InfcError(
            f"Every configuration of {job.name} gave wrong numbers in `infc tune`. Run `infc selftest` there."
        )

    def agrees(config: KernelConfig, measured: dict[str, int]) -> bool:
        """Fields come and go with the templates. The estimate sets those that an older record does not know."""
        settings = config.settings
        if current or not (shared := settings.keys() & measured.keys()):
            return settings == measured
        return all(settings[name] == measured[name] for name in shared)

    found = (next((config for config in allowed if agrees(config, each)), None) for each in record.fastest)
    return list(dict.fromkeys(filter(None, found))), allowed


def kernels_only_artifact(like: Artifact, folder: Path, kernels: Mapping[str, KernelSet]) -> Artifact:
    """Makes a folder of built kernels into an artifact with no model, on which a device can be opened."""
    changes = {
        "programs": {},
        "links": {},
        "files": list_files(folder),
        "kernels": {HOST: like.manifest.kernels[HOST], **kernels},
    }
    write_manifest(folder, like.manifest.model_copy(update=changes))
    return Artifact(folder)
