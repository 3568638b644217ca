"""Builds shared libraries from C: the CPU's kernels, and the quantiser."""

import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from infc.artifact.schema.kernels import CpuKernels, CpuLibrary, TuningRanking
from infc.build_cache.store import BuildCache
from infc.compiler.backends.base import is_current, measured_configs
from infc.compiler.backends.cpu.c_compiler import CCompiler, InstructionSet
from infc.templates.c.configs import cpu_jobs_for
from infc.templates.c.library import ConfiguredKernel, describe, render_library
from infc.templates.kernels import Kernel


def configure(kernel: Kernel, records: Mapping[str, TuningRanking]) -> ConfiguredKernel:
    """Gives each of a kernel's jobs the fastest configuration of its record, or else its default."""
    configs, measured = {}, []
    for job in cpu_jobs_for(kernel):
        fastest, others = measured_configs(job, record := records.get(job.name))
        configs[job] = (fastest or others)[0]
        measured.append(bool(fastest) and is_current(job, record))
    return ConfiguredKernel(kernel, configs, bool(measured) and all(measured))


@dataclass(frozen=True)
class LibraryBuilder:
    """Builds one library for each instruction set. Its methods queue the builds, and return a function that waits."""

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
        wait = self.libraries(render_library(kernels), folder, "kernels/cpu/kernels", sets)
        described = {each.kernel.name: describe(each) for each in kernels}
        return lambda: CpuKernels(libraries=wait(), kernels=described)
