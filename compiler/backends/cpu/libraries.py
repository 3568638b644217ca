"""Builds the CPU kernels that every artifact carries, and the quantiser."""

import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from infc.artifact.schema.kernels import CpuKernels, CpuLibrary, TuningRanking
from infc.build_cache.store import BuildCache
from infc.compiler.backends.cpu.c_compiler import CCompiler, InstructionSet
from infc.compiler.backends.rankings import is_current, measured_configs
from infc.templates.c.configs import cpu_jobs_for
from infc.templates.c.library import ChosenConfig, ConfiguredKernel, describe, render_library
from infc.templates.kernels import Kernel


def configure(kernel: Kernel, records: Mapping[str, TuningRanking]) -> ConfiguredKernel:
    choices = []
    for job in cpu_jobs_for(kernel):
        fastest, others = measured_configs(job, records.get(job.name))
        measured = bool(fastest) and is_current(records[job.name])
        choices.append(ChosenConfig(job, [*fastest, *others][0], measured))
    return ConfiguredKernel(kernel, tuple(choices))


@dataclass(frozen=True)
class LibraryBuilder:
    """Its methods queue the builds, and return the function that waits for them."""

    compiler: CCompiler
    store: BuildCache
    pool: Executor

    def libraries(
        self, source: str, folder: Path, stem: str, sets: Iterable[InstructionSet]
    ) -> Callable[[], tuple[CpuLibrary, ...]]:
        def build(each: InstructionSet) -> CpuLibrary:
            file = f"{Path(stem).parent}/{each.name}.so"
            self.compiler.build(source, folder / file, each, self.store)
            return CpuLibrary(name=each.name, machine=platform.machine(), features=each.features, file=file)

        (folder / stem).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{stem}.c").write_text(source)
        builds = [self.pool.submit(build, each) for each in sets]
        return lambda: tuple(build.result() for build in builds)

    def kernels(
        self, kernels: Sequence[ConfiguredKernel], folder: Path, sets: Iterable[InstructionSet]
    ) -> Callable[[], CpuKernels]:
        finish = self.libraries(render_library(kernels), folder, "kernels/cpu/kernels", sets)
        return lambda: CpuKernels(
            libraries=finish(),
            kernels={each.kernel.name: describe(each) for each in kernels},
        )
