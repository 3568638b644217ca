"""The `Backend` of NVIDIA cards, and its tuning harness."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, as_completed, wait
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from itertools import compress
from pathlib import Path

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import CudaKernels, KernelLaunch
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
from infc.compiler.backends.cuda.cubins import BuiltLaunch, build, choose_launch, cuda_kernels
from infc.compiler.backends.cuda.triton_pool import CompileError, TritonPool, triton_identity
from infc.compiler.options import DEFAULT_CANDIDATES
from infc.errors import DeviceError
from infc.runtime.devices.base import Device, PhysicalCard
from infc.runtime.devices.cuda.device import CudaDevice
from infc.runtime.devices.cuda.discovery import describe_cards, open_driver
from infc.runtime.devices.cuda.driver import CudaError, Driver
from infc.targets.catalog import TargetDevice
from infc.targets.cuda.card import Card
from infc.targets.records import TunedDevice, TuningRecord
from infc.templates.jobs import KernelConfig, templates_digest
from infc.templates.kernels import Kernel
from infc.templates.triton.jobs import TritonJob, in_compile_order
from infc.templates.triton.launches import jobs_for

_KERNEL_FAULTS = (
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "MISALIGNED_ADDRESS",
    "LAUNCH_FAILED",
    "LAUNCH_OUT_OF_RESOURCES",
)


@dataclass
class CudaHarness(TuningHarness[TritonJob]):
    """Times Triton kernels: a job's configurations become cubins beside the estimate's other launches."""

    artifact: Artifact
    found: PhysicalCard
    card: Card
    drivers: Callable[[Artifact], Driver]
    simulated: bool
    triton: TritonPool
    pool: Executor

    def __post_init__(self) -> None:
        self._estimates: dict[str, BuiltLaunch] = {}
        self._replacements: dict[str, BuiltLaunch] = {}
        self.device = TunedDevice(
            title=self.found.title,
            capability=self.card.capability,
            units=self.card.multiprocessors,
            bandwidth_gb_per_second=self.card.bandwidth_gb_per_second,
            simulated=self.simulated,
        )
        self.toolchain = f"triton {version('triton')}"
        cold_bytes = 2 * int(self.card.l2_mb * 2**20)
        self.budget = TimingBudget(1, 1, 0) if self.simulated else TimingBudget(5, 32, cold_bytes)

    def has_kernel(self, name: str) -> bool:
        cards = self.artifact.manifest.cards
        own = [cards[self.card.name]] if self.card.name in cards else cards.values()
        return any(name in each.kernels for each in own)

    def jobs(self, kernel: Kernel) -> Iterator[TritonJob]:
        manifest = self.artifact.manifest
        return jobs_for(kernel, self.card, manifest.deterministic, manifest.activation_bits)

    def _launches(self, job: TritonJob) -> dict[str, BuiltLaunch]:
        """The estimate's choices for all that runs in the job's steps, by job name."""
        low, high = job.rows
        beside = [each for each in self.jobs(job.kernel) if each.rows[0] <= high and low <= each.rows[1]]
        new = [each for each in beside if each.name not in self._estimates]
        for built in self.pool.map(lambda each: choose_launch(each, self.triton, DEFAULT_CANDIDATES), new):
            self._estimates[built.job.name] = built
        return {each.name: self._estimates[each.name] for each in beside}

    def estimate(self, job: TritonJob) -> KernelConfig:
        return self._launches(job)[job.name].candidate.config

    def promising(self, job: TritonJob) -> Sequence[KernelConfig]:
        return in_compile_order(job.configs)

    def usable(self, job: TritonJob, configs: Sequence[KernelConfig]) -> list[KernelConfig]:
        def is_usable(config: KernelConfig) -> bool:
            try:
                return build(job, config, self.triton).is_usable
            except CompileError as error:
                logging.getLogger("infc").warning("%s is left out. %s", config.settings, error)
                return False

        return list(compress(configs, self.pool.map(is_usable, configs)))

    def precompile(self, jobs: Sequence[TritonJob], candidates: int) -> None:
        """It only fills the build cache. What fails is reported when its job is tuned."""
        pairs = [(job, config) for job in jobs for config in self.promising(job)[:candidates]]
        wait([self.pool.submit(build, job, config, self.triton) for job, config in pairs])

    def update(self, job: TritonJob, record: TuningRecord) -> None:
        if record.estimate in record.wrong:
            self._replacements[job.name] = choose_launch(job, self.triton, 1, record.ranking)

    def is_kernel_fault(self, error: DeviceError) -> bool:
        return isinstance(error, CudaError) and error.code.removeprefix("CUDA_ERROR_") in _KERNEL_FAULTS

    def open(
        self, job: TritonJob, configs: Sequence[KernelConfig], folder: Path
    ) -> tuple[Device, dict[KernelConfig, KernelVariant]]:
        usual = [self._replacements.get(name, each) for name, each in self._launches(job).items()]
        others = [each.write(folder, each.job.name) for each in usual]
        own = list(self.pool.map(lambda config: build(job, config, self.triton), configs))
        whole = "whole" if len(usual) > 1 else "alone"
        variants, kernels = {}, {}
        for index, (config, built) in enumerate(zip(configs, own, strict=True)):
            variant = variants[config] = KernelVariant(f"{whole}{index}", f"alone{index}")
            launch = built.write(folder, variant.alone)
            kernels[variant.whole] = [launch if other.name == job.name else other for other in others]
            kernels[variant.alone] = [launch]
        artifact = kernels_only_artifact(self.artifact, folder, {self.card.name: cuda_kernels(own, kernels)})
        return CudaDevice(self.drivers(artifact), self.found, artifact, self.card.name), variants


class CudaBackend:
    def __init__(self) -> None:
        self.templates, self.toolchain = templates_digest("triton"), {"triton": version("triton")}

    def identity(self, store: BuildCache) -> list[str]:
        return triton_identity(store)

    def jobs(
        self, kernel: Kernel, target: TargetDevice, deterministic: bool, activation_bits: int
    ) -> Iterator[TritonJob]:
        assert isinstance(target.card, Card)
        return jobs_for(kernel, target.card, deterministic, activation_bits)

    def scratch_bytes(self, work: TargetJobs[TritonJob]) -> int:
        return max(each.scratch_bytes for job in work.jobs for each in job.candidates.values())

    def build(
        self, targets: Sequence[TargetJobs[TritonJob]], folder: Path, context: BuildContext
    ) -> Callable[[], dict[str, CudaKernels]]:
        """It returns when all is built, so that Triton's processes have ended before weights are packed."""
        with closing(TritonPool(context.store)) as triton:
            futures = [
                context.pool.submit(
                    choose_launch, job, triton, work.options.candidates, work.rankings.get(job.name)
                )
                for work in targets
                for job in work.jobs
            ]
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                context.progress("Compiling GPU kernels", done, len(futures))
        chosen, result = [future.result() for future in futures], {}
        for name in (work.target.name for work in targets):
            own = [built for built in chosen if built.job.card.name == name]
            launches: dict[str, list[KernelLaunch]] = {}
            for built in own:
                launch = built.write(folder, f"kernels/{name}/{built.job.name}")
                launches.setdefault(built.job.kernel.name, []).append(launch)
            result[name] = cuda_kernels(own, launches)
        return lambda: result

    def harnesses(
        self, artifact: Artifact, options: TuningOptions, context: BuildContext
    ) -> Iterator[CudaHarness]:
        if not (driver := options.simulator(artifact) if options.simulator else open_driver()):
            return
        # Of cards that are alike, the first is timed.
        kinds = {card.name: (found, card) for found, card in reversed(describe_cards(driver.cards()).items())}
        drivers, simulated = options.simulator or (lambda artifact: driver), bool(options.simulator)
        with closing(TritonPool(context.store)) as triton:
            for found, card in reversed(kinds.values()):
                yield CudaHarness(artifact, found, card, drivers, simulated, triton, context.pool)
