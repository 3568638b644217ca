"""Times Triton kernels: a job's configurations become cubins beside the estimate's choices for its other launches."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from itertools import compress
from pathlib import Path

from infc.artifact.reader import Artifact
from infc.compiler.backends.cuda.cubins import BuiltLaunch, build, choose_launch, cuda_kernels
from infc.compiler.backends.cuda.triton_pool import CompileError, TritonPool
from infc.compiler.backends.harness import KernelVariant, TimingBudget, TuningHarness, kernels_only_artifact
from infc.compiler.options import DEFAULT_CANDIDATES
from infc.errors import DeviceError
from infc.runtime.devices.base import Cleanup, Device, PhysicalCard
from infc.runtime.devices.cuda.device import CudaDevice
from infc.runtime.devices.cuda.driver import CudaError, Driver
from infc.targets.cuda.card import Card
from infc.targets.records import TunedDevice, TuningRecord
from infc.templates.jobs import KernelConfig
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


class CudaHarness(TuningHarness[TritonJob]):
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
        self._replacements: dict[str, BuiltLaunch] = {}
        self.device = TunedDevice(
            title=found.title,
            capability=card.capability,
            units=card.multiprocessors,
            bandwidth_gb_per_second=card.bandwidth_gb_per_second,
            simulated=simulated,
        )
        self.toolchain = f"triton {version('triton')}"
        self.budget = TimingBudget(1, 1, 0) if simulated else TimingBudget(5, 32, 2 * int(card.l2_mb * 2**20))

    def jobs(self, kernel: Kernel) -> Iterator[TritonJob]:
        manifest = self._artifact.manifest
        return jobs_for(kernel, self._card, manifest.deterministic, manifest.activation_bits)

    def _launches(self, job: TritonJob) -> dict[str, BuiltLaunch]:
        """The estimate's choices for all that runs in the job's steps, by job name."""
        beside = [
            each
            for each in self.jobs(job.kernel)
            if each.rows[0] <= job.rows[1] and job.rows[0] <= each.rows[1]
        ]
        new = [each for each in beside if each.name not in self._estimates]
        for built, _ in self._pool.map(
            lambda each: choose_launch(each, self._triton, DEFAULT_CANDIDATES), new
        ):
            self._estimates[built.job.name] = built
        return {each.name: self._estimates[each.name] for each in beside}

    def estimate(self, job: TritonJob) -> KernelConfig:
        return self._launches(job)[job.name].candidate.config

    def promising(self, job: TritonJob) -> Sequence[KernelConfig]:
        return in_compile_order(job.configs)

    def usable(self, job: TritonJob, configs: Sequence[KernelConfig]) -> list[KernelConfig]:
        def is_usable(config: KernelConfig) -> bool:
            try:
                return build(job, config, self._triton).is_usable
            except CompileError as error:
                logging.getLogger("infc").warning("%s is left out. %s", config.settings, error)
                return False

        return list(compress(configs, self._pool.map(is_usable, configs)))

    def precompile(self, jobs: Sequence[TritonJob], candidates: int) -> None:
        def compile(pair: tuple[TritonJob, KernelConfig]) -> None:
            with suppress(CompileError):
                build(*pair, self._triton)

        list(
            self._pool.map(
                compile, [(job, config) for job in jobs for config in self.promising(job)[:candidates]]
            )
        )

    def update(self, job: TritonJob, record: TuningRecord) -> None:
        if record.estimate in record.wrong:
            self._replacements[job.name] = choose_launch(job, self._triton, 1, record.ranking)[0]

    def is_kernel_fault(self, error: DeviceError) -> bool:
        return isinstance(error, CudaError) and error.code.removeprefix("CUDA_ERROR_") in _KERNEL_FAULTS

    @contextmanager
    def open(
        self, job: TritonJob, configs: Sequence[KernelConfig]
    ) -> Iterator[tuple[Device, dict[KernelConfig, KernelVariant]]]:
        usual = [self._replacements.get(name, each) for name, each in self._launches(job).items()]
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
            artifact = kernels_only_artifact(
                self._artifact, folder, {self._card.name: cuda_kernels(own, kernels)}
            )
            device = CudaDevice(self._drivers(artifact), self._found, artifact, self._card.name)
            with Cleanup() as held:
                yield held.enter_context(closing(device)), variants
