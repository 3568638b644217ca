"""Builds the CPU kernels that every artifact carries."""

import platform
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path

from infc.artifact.manifest import CpuKernels, CpuLibrary
from infc.compiler.c_compiler import CCompiler, instruction_sets
from infc.templates.c_library import describe, render_library
from infc.templates.kernels import Kernel


def start_cpu_build(
    kernels: Sequence[Kernel], folder: Path, compiler: CCompiler, pool: Executor
) -> Callable[[], CpuKernels]:
    """Queue the builds, and return the function that waits for them."""
    source = folder / "kernels/cpu/kernels.c"
    source.parent.mkdir(parents=True)
    source.write_text(render_library(kernels))
    libraries, builds = [], []
    for instructions in instruction_sets():
        file = f"kernels/cpu/{instructions.name}.so"
        builds.append(pool.submit(compiler.build, source, folder / file, instructions))
        libraries.append(
            CpuLibrary(
                name=instructions.name, machine=platform.machine(), features=instructions.features, file=file
            )
        )

    def finish() -> CpuKernels:
        for build in builds:
            build.result()
        return CpuKernels(
            libraries=tuple(libraries), kernels={kernel.name: describe(kernel) for kernel in kernels}
        )

    return finish
