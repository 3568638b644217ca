"""How `infc tune` builds and runs the candidates of a job on one device."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import HOST, KernelSet
from infc.artifact.writer import write_manifest
from infc.errors import DeviceError
from infc.files.folders import list_files
from infc.runtime.devices.base import Device
from infc.targets.records import TunedDevice, TuningRecord
from infc.templates.jobs import KernelConfig, TuningJob
from infc.templates.kernels import Kernel

Job = TypeVar("Job", bound=TuningJob)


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

    def jobs(self, kernel: Kernel) -> Iterable[Job]: ...

    def open(
        self, job: Job, configs: Sequence[KernelConfig]
    ) -> AbstractContextManager[tuple[Device, dict[KernelConfig, KernelVariant]]]:
        """Builds the configurations side by side, and opens a device that has them all."""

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
