"""The `Backend` of the host's processor, whose kernels every artifact carries."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import CpuKernels
from infc.build_cache.store import BuildCache
from infc.compiler.backends.base import BuildContext, TargetJobs, TuningOptions
from infc.compiler.backends.cpu.c_compiler import CCompiler, instruction_sets
from infc.compiler.backends.cpu.harness import CpuHarness
from infc.compiler.backends.cpu.libraries import LibraryBuilder, configure
from infc.compiler.options import CompileOptions
from infc.host.processor import usable_cores
from infc.targets.catalog import TargetDevice
from infc.targets.traits import CPU_TRAITS
from infc.templates.c.configs import cpu_jobs_for
from infc.templates.c.library import multiplies_bytes, row_scratch_bytes
from infc.templates.jobs import TuningJob, templates_digest
from infc.templates.kernels import Kernel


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
        self,
        targets: Sequence[TargetJobs[TuningJob]],
        options: CompileOptions,
        folder: Path,
        context: BuildContext,
    ) -> Callable[[], dict[str, CpuKernels]]:
        [work] = targets
        sets = instruction_sets(wide=multiplies_bytes(work.kernels)) if options.cpu_libraries else ()
        configured = [configure(kernel, work.rankings) for kernel in work.kernels]
        wait = LibraryBuilder(self._compiler, context.store, context.pool).kernels(configured, folder, sets)
        return lambda: {work.target.name: wait()}

    def harnesses(
        self, artifact: Artifact, options: TuningOptions, context: BuildContext
    ) -> Iterator[CpuHarness]:
        builder = LibraryBuilder(self._compiler, context.store, context.pool)
        yield CpuHarness(artifact, builder, options.threads or usable_cores())
