"""The `Backend` of the host's processor, whose kernels every artifact carries, and its tuning harness."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import HOST, CpuKernels
from infc.build_cache.store import BuildCache
from infc.compiler.backends.base import (
    BuildContext,
    KernelVariant,
    TargetJobs,
    TimingBudget,
    TuningHarness,
    TuningOptions,
    kernels_only_artifact,
)
from infc.compiler.backends.cpu.c_compiler import CCompiler, best_instruction_set, instruction_sets
from infc.compiler.backends.cpu.libraries import LibraryBuilder, configure
from infc.host.processor import last_level_cache_bytes, processor_name, usable_cores
from infc.runtime.devices.base import Device
from infc.runtime.devices.cpu.device import CpuDevice
from infc.targets.catalog import TargetDevice
from infc.targets.records import TunedDevice
from infc.targets.traits import CPU_TRAITS
from infc.templates.c.configs import cpu_jobs_for
from infc.templates.c.library import ConfiguredKernel, multiplies_bytes, row_scratch_bytes
from infc.templates.jobs import KernelConfig, TuningJob, templates_digest
from infc.templates.kernels import Kernel


class CpuHarness(TuningHarness[TuningJob]):
    """Times C kernels: a job's configurations become the functions of one library."""

    def __init__(self, artifact: Artifact, builder: LibraryBuilder, threads: int) -> None:
        self._artifact, self._builder = artifact, builder
        self.device = TunedDevice(title=processor_name(), capability=None, units=threads)
        self.toolchain = builder.compiler.version
        self.budget = TimingBudget(3, 1, 2 * last_level_cache_bytes())

    def has_kernel(self, name: str) -> bool:
        return name in self._artifact.manifest.cpu.kernels

    def jobs(self, kernel: Kernel) -> Iterator[TuningJob]:
        return cpu_jobs_for(kernel)

    def open(
        self, job: TuningJob, configs: Sequence[KernelConfig], folder: Path
    ) -> tuple[Device, dict[KernelConfig, KernelVariant]]:
        usual = configure(job.kernel, {}).configs
        names = {config: f"variant{index}" for index, config in enumerate(configs)}
        variants = [
            ConfiguredKernel(replace(job.kernel, name=name), usual | {job: config})
            for config, name in names.items()
        ]
        kernels = self._builder.kernels(variants, folder, [best_instruction_set(wide=True)])()
        device = CpuDevice(kernels_only_artifact(self._artifact, folder, {HOST: kernels}), self.device.units)
        return device, {config: KernelVariant(name, name) for config, name in names.items()}


class CpuBackend:
    def __init__(self) -> None:
        self._compiler = CCompiler()
        self.templates, self.toolchain = templates_digest("c"), {"cc": self._compiler.version}

    def identity(self, store: BuildCache) -> list[str]:
        return self._compiler.identity

    def jobs(
        self, kernel: Kernel, target: TargetDevice, deterministic: bool, activation_bits: int
    ) -> Iterator[TuningJob]:
        return cpu_jobs_for(kernel)

    def scratch_bytes(self, work: TargetJobs[TuningJob]) -> int:
        return CPU_TRAITS.max_step_tokens * max(map(row_scratch_bytes, work.kernels))

    def build(
        self, targets: Sequence[TargetJobs[TuningJob]], folder: Path, context: BuildContext
    ) -> Callable[[], dict[str, CpuKernels]]:
        [work] = targets
        sets = instruction_sets(wide=multiplies_bytes(work.kernels)) if work.options.cpu_libraries else ()
        configured = [configure(kernel, work.rankings) for kernel in work.kernels]
        wait = LibraryBuilder(self._compiler, context.store, context.pool).kernels(configured, folder, sets)
        return lambda: {work.target.name: wait()}

    def harnesses(
        self, artifact: Artifact, options: TuningOptions, context: BuildContext
    ) -> Iterator[CpuHarness]:
        builder = LibraryBuilder(self._compiler, context.store, context.pool)
        yield CpuHarness(artifact, builder, options.threads or usable_cores())
