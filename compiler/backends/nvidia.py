"""Compiles Triton source to cubins, with no GPU, and keeps the first candidate that fits the card."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from infc.artifact.cubin import read_cubin
from infc.artifact.kernel_source import load_source
from infc.artifact.manifest import CardKernels, Launch
from infc.errors import InfcError
from infc.progress import Progress
from infc.targets.catalog import Card
from infc.templates.kernels import Kernel
from infc.templates.triton_launches import Job, jobs_for
from infc.templates.triton_spaces import Config


def build_cards(
    kernels: Sequence[Kernel], cards: Sequence[Card], folder: Path, keep_ptx: bool, pool: Executor, progress: Progress
) -> dict[str, CardKernels]:
    with reproducible():
        builds = {
            (card, job.kernel.name, job.name): pool.submit(_choose, job, card, folder, keep_ptx)
            for card in cards
            for kernel in kernels
            for job in jobs_for(kernel, card)
        }
        for done, build in enumerate(as_completed(builds.values()), 1):
            build.result()
            progress("Compiling GPU kernels", done, len(builds))
    return {
        card.name: CardKernels(
            capability=card.capability,
            least_driver=_least_driver(card.capability),
            kernels={
                kernel.name: tuple(build.result() for key, build in builds.items() if key[:2] == (card, kernel.name))
                for kernel in kernels
            },
        )
        for card in cards
    }


@contextmanager
def reproducible() -> Iterator[None]:
    """Line information would put the source's path and time into the cubin."""
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True
        yield


def compile_source(source: str, entry: str, config: Config, capability: int) -> Any:
    function = load_source(source)[entry]
    signature = dict(function.fn.__annotations__)
    # Without this promise of alignment, every wide load is split into single elements.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": True}
    return triton.compile(ASTSource(function, signature, {}, aligned), GPUTarget("cuda", capability, 32), options)


def _choose(job: Job, card: Card, folder: Path, keep_ptx: bool) -> Launch:
    """Triton does not check a kernel against the card, so the cubin's own figures decide."""
    fitting = []
    for candidate in job.candidates:
        source = job.source(candidate)
        compiled = compile_source(source, job.name, candidate.config, card.capability)
        cubin = read_cubin(compiled.asm["cubin"])
        if compiled.metadata.shared <= card.shared_bytes_per_block:
            fitting.append((cubin, candidate, source, compiled))
            if not cubin.stack_bytes:
                break
    if not fitting:
        raise InfcError(
            f"No configuration of the kernel {job.name} fits the {card.shared_bytes_per_block:,} bytes of "
            f"shared memory of {card.name}. Compile for another target."
        )
    cubin, candidate, source, compiled = min(fitting, key=lambda fit: fit[0].stack_bytes)
    # The runtime passes null for the two scratch pointers that Triton appends.
    assert not compiled.metadata.global_scratch_size and not compiled.metadata.profile_scratch_size
    stem = f"kernels/{card.name}/{job.name}"
    (folder / stem).parent.mkdir(parents=True, exist_ok=True)
    (folder / f"{stem}.py").write_text(source)
    (folder / f"{stem}.cubin").write_bytes(compiled.asm["cubin"])
    if keep_ptx:
        (folder / f"{stem}.ptx").write_text(compiled.asm["ptx"])
    return Launch(
        name=job.name,
        rows=job.rows,
        cubin=f"{stem}.cubin",
        source=f"{stem}.py",
        ptx=f"{stem}.ptx" if keep_ptx else None,
        grid=candidate.grid,
        warps=cubin.threads // 32,
        shared_bytes=compiled.metadata.shared,
        registers=cubin.registers,
        scratch_bytes=candidate.scratch_bytes,
        counters=candidate.counters,
        config=candidate.settings,
    )


def _least_driver(capability: int) -> int:
    """A cubin loads on any driver of its toolkit's major version that knows the architecture."""
    major = int(get_ptxas(capability).version.split(".")[0])
    return max(1000 * major, 12080 if capability >= 100 else 0)
