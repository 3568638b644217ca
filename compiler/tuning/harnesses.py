"""Builds a job's configurations side by side, as an artifact with no model, and opens a device on it."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import compress
from pathlib import Path
from typing import Protocol

from infc.artifact.reader import Artifact
from infc.artifact.writer import write_manifest
from infc.compiler.backends.cpu.c_compiler import best_instruction_set
from infc.compiler.backends.cpu.libraries import LibraryBuilder, configure
from infc.compiler.backends.cuda.cubins import BuiltLaunch, build, choose_launch, cuda_kernels
from infc.compiler.backends.cuda.triton_pool import CompileError, TritonPool
from infc.compiler.options import DEFAULT_CANDIDATES
from infc.files.folders import list_files
from infc.host.processor import last_level_cache_bytes, processor_name
from infc.runtime.devices.base import Cleanup, Device
from infc.runtime.devices.cpu.device import CpuDevice
from infc.runtime.devices.cuda.device import CudaDevice
from infc.runtime.devices.cuda.driver import Driver, PhysicalCard
from infc.targets.cuda.card import Card
from infc.targets.records import TunedDevice, TuningRecord
from infc.templates.c.configs import cpu_jobs_for
from infc.templates.c.library import ConfiguredKernel
from infc.templates.jobs import KernelConfig, TuningJob, templates_digest
from infc.templates.kernels import Kernel
from infc.templates.triton.jobs import TritonJob, in_compile_order
from infc.templates.triton.launches import jobs_for


@dataclass(frozen=True)
class KernelVariant:
    """The names under which a device runs one configuration."""

    whole: str
    """The kernel, with the estimate's choices for its other jobs."""
    alone: str
    """As little of it as can be timed apart. It may need what the whole left in scratch memory."""


class TuningHarness(Protocol):
    device: TunedDevice
    toolchain: str
    templates: str
    cache_bytes: int
    """The device's last level of cache."""

    def jobs(self, kernel: Kernel) -> list[TuningJob]: ...

    def estimate(self, job: TuningJob) -> KernelConfig:
        """What a build with no record chooses."""

    def promising(self, job: TuningJob) -> Sequence[KernelConfig]: ...

    def sound(self, job: TuningJob, configs: Sequence[KernelConfig]) -> list[KernelConfig]:
        """Those that compile, and fit the device."""

    def prepare(self, jobs: Sequence[TuningJob], candidates: int) -> None:
        """Compile their first heats on every core, before anything is timed."""

    def learn(self, job: TuningJob, record: TuningRecord) -> None:
        """If the estimate's choice was wrong, another takes its place beside the kernel's other jobs."""

    @contextmanager
    def open(
        self, job: TuningJob, configs: Sequence[KernelConfig]
    ) -> Iterator[tuple[Device, dict[KernelConfig, KernelVariant]]]: ...


def _bare_artifact(like: Artifact, folder: Path, **kernels: object) -> Artifact:
    empty: dict[str, object] = {"programs": {}, "links": {}, "files": list_files(folder)}
    write_manifest(folder, like.manifest.model_copy(update=empty | kernels).model_dump(mode="json"))
    return Artifact(folder)


class CpuHarness:
    def __init__(self, artifact: Artifact, builder: LibraryBuilder, threads: int) -> None:
        self._artifact, self._builder, self._threads = artifact, builder, threads
        self.device = TunedDevice(title=processor_name(), capability=None, units=threads)
        self.toolchain, self.templates = builder.compiler.version, templates_digest("c")
        self.cache_bytes = last_level_cache_bytes()

    def jobs(self, kernel: Kernel) -> list[TuningJob]:
        return list(cpu_jobs_for(kernel))

    def estimate(self, job: TuningJob) -> KernelConfig:
        return job.configs[0]

    def promising(self, job: TuningJob) -> Sequence[KernelConfig]:
        return job.configs

    def sound(self, job: TuningJob, configs: Sequence[KernelConfig]) -> list[KernelConfig]:
        return list(configs)

    def prepare(self, jobs: Sequence[TuningJob], candidates: int) -> None:
        """A heat is one library."""

    def learn(self, job: TuningJob, record: TuningRecord) -> None:
        """No two jobs of a kernel share a step."""

    @contextmanager
    def open(
        self, job: TuningJob, configs: Sequence[KernelConfig]
    ) -> Iterator[tuple[Device, dict[KernelConfig, KernelVariant]]]:
        usual, names = (
            configure(job.kernel, {}).choices,
            {config: f"variant{i}" for i, config in enumerate(configs)},
        )
        variants = [
            ConfiguredKernel(
                replace(job.kernel, name=name),
                tuple(
                    replace(choice, config=config) if choice.job.part == job.part else choice
                    for choice in usual
                ),
            )
            for config, name in names.items()
        ]
        with tempfile.TemporaryDirectory(prefix="infc-tune-") as folder:
            kernels = self._builder.kernels(variants, Path(folder), [best_instruction_set(wide=True)])()
            with closing(
                CpuDevice(_bare_artifact(self._artifact, Path(folder), cpu=kernels), self._threads)
            ) as device:
                yield device, {config: KernelVariant(name, name) for config, name in names.items()}


class CudaHarness:
    def __init__(
        self,
        artifact: Artifact,
        found: PhysicalCard,
        card: Card,
        drivers: Callable[[Artifact], Driver],
        simulated: bool,
        triton: TritonPool,
        pool: Executor,
    ) -> None:
        self._artifact, self._found, self._card, self._drivers = artifact, found, card, drivers
        self._triton, self._pool = triton, pool
        self._estimates: dict[str, BuiltLaunch] = {}
        self._stand_ins: dict[str, BuiltLaunch] = {}
        self.device = TunedDevice(
            title=found.title,
            capability=card.capability,
            units=card.multiprocessors,
            bandwidth_gb_per_second=card.bandwidth_gb_per_second,
            simulated=simulated,
        )
        self.toolchain, self.templates = f"triton {version('triton')}", templates_digest("triton")
        self.cache_bytes = int(card.l2_mb * 2**20)

    def jobs(self, kernel: Kernel) -> list[TuningJob]:
        return list(self._jobs(kernel))

    def _jobs(self, kernel: Kernel) -> Iterator[TritonJob]:
        manifest = self._artifact.manifest
        return jobs_for(kernel, self._card, manifest.deterministic, manifest.activation_bits)

    def _launches(self, job: TuningJob) -> list[BuiltLaunch]:
        """The estimate's choices for all that runs in the job's steps."""
        beside = [
            each
            for each in self._jobs(job.kernel)
            if each.rows[0] <= job.rows[1] and job.rows[0] <= each.rows[1]
        ]
        new = [each for each in beside if each.name not in self._estimates]
        for built, _ in self._pool.map(
            lambda each: choose_launch(each, self._triton, DEFAULT_CANDIDATES), new
        ):
            self._estimates[built.job.name] = built
        return [self._estimates[each.name] for each in beside]

    def estimate(self, job: TuningJob) -> KernelConfig:
        return next(each.candidate.config for each in self._launches(job) if each.job.name == job.name)

    def promising(self, job: TuningJob) -> Sequence[KernelConfig]:
        return in_compile_order(job.configs)

    def sound(self, job: TuningJob, configs: Sequence[KernelConfig]) -> list[KernelConfig]:
        def is_sound(config: KernelConfig) -> bool:
            assert isinstance(job, TritonJob)
            try:
                return build(job, config, self._triton).is_sound
            except CompileError as error:
                logging.getLogger("infc").warning("%s is left out. %s", config.settings, error)
                return False

        return list(compress(configs, self._pool.map(is_sound, configs)))

    def prepare(self, jobs: Sequence[TuningJob], candidates: int) -> None:
        def compile(job: TuningJob, config: KernelConfig) -> None:
            assert isinstance(job, TritonJob)
            with suppress(CompileError):
                build(job, config, self._triton)

        orders = [(job, config) for job in jobs for config in self.promising(job)[:candidates]]
        list(self._pool.map(lambda order: compile(*order), orders))

    def learn(self, job: TuningJob, record: TuningRecord) -> None:
        assert isinstance(job, TritonJob)
        if record.estimate in record.wrong:
            self._stand_ins[job.name] = choose_launch(job, self._triton, 1, record.ranking)[0]

    @contextmanager
    def open(
        self, job: TuningJob, configs: Sequence[KernelConfig]
    ) -> Iterator[tuple[Device, dict[KernelConfig, KernelVariant]]]:
        assert isinstance(job, TritonJob)
        usual = [self._stand_ins.get(each.job.name, each) for each in self._launches(job)]
        own = list(self._pool.map(lambda config: build(job, config, self._triton), configs))
        whole = "whole" if len(usual) > 1 else "alone"
        variants = {
            config: KernelVariant(f"{whole}{index}", f"alone{index}") for index, config in enumerate(configs)
        }
        with tempfile.TemporaryDirectory(prefix="infc-tune-") as temporary:
            folder, kernels = Path(temporary), {}
            others = [each.write(folder, each.job.name) for each in usual]
            for built, variant in zip(own, variants.values(), strict=True):
                launch = built.write(folder, variant.alone)
                kernels[variant.whole] = [launch if other.name == job.name else other for other in others]
                kernels[variant.alone] = [launch]
            cards = {self._card.name: cuda_kernels(self._card, own, kernels)}
            artifact = _bare_artifact(self._artifact, folder, cards=cards)
            device = CudaDevice(self._drivers(artifact), self._found, artifact, self._card.name)
            with Cleanup() as held:
                yield held.enter_context(closing(device)), variants
