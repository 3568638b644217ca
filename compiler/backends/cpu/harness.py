"""Times C kernels: a job's configurations become the functions of one library."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import HOST
from infc.compiler.backends.cpu.c_compiler import best_instruction_set
from infc.compiler.backends.cpu.libraries import LibraryBuilder, configure
from infc.compiler.backends.harness import KernelVariant, TimingBudget, TuningHarness, kernels_only_artifact
from infc.host.processor import last_level_cache_bytes, processor_name
from infc.runtime.devices.base import Device
from infc.runtime.devices.cpu.device import CpuDevice
from infc.targets.records import TunedDevice
from infc.templates.c.configs import cpu_jobs_for
from infc.templates.c.library import ConfiguredKernel
from infc.templates.jobs import KernelConfig, TuningJob
from infc.templates.kernels import Kernel


class CpuHarness(TuningHarness[TuningJob]):
    def __init__(self, artifact: Artifact, builder: LibraryBuilder, threads: int) -> None:
        self._artifact, self._builder = artifact, builder
        self.device = TunedDevice(title=processor_name(), capability=None, units=threads)
        self.toolchain, self.budget = (
            builder.compiler.version,
            TimingBudget(3, 1, 2 * last_level_cache_bytes()),
        )

    def jobs(self, kernel: Kernel) -> Iterator[TuningJob]:
        return cpu_jobs_for(kernel)

    @contextmanager
    def open(
        self, job: TuningJob, configs: Sequence[KernelConfig]
    ) -> Iterator[tuple[Device, dict[KernelConfig, KernelVariant]]]:
        usual = configure(job.kernel, {}).configs
        names = {config: f"variant{index}" for index, config in enumerate(configs)}
        variants = [
            ConfiguredKernel(replace(job.kernel, name=name), usual | {job: config})
            for config, name in names.items()
        ]
        with tempfile.TemporaryDirectory(prefix="infc-tune-") as folder:
            kernels = self._builder.kernels(variants, Path(folder), [best_instruction_set(wide=True)])()
            artifact = kernels_only_artifact(self._artifact, Path(folder), {HOST: kernels})
            with closing(CpuDevice(artifact, self.device.units)) as device:
                yield device, {config: KernelVariant(name, name) for config, name in names.items()}
