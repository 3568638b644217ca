"""Compiles Triton source to cubins, with no GPU, and keeps the first candidate that fits the card."""

from collections.abc import Sequence
from concurrent.futures import Executor, as_completed
from contextlib import closing
from pathlib import Path

from infc.artifact.cubin import read_cubin
from infc.artifact.manifest import CardKernels, Launch
from infc.compiler.backends.triton_pool import Order, TritonPool
from infc.errors import InfcError
from infc.progress import Progress
from infc.targets.catalog import Card
from infc.templates.kernels import Kernel
from infc.templates.triton_launches import Job, jobs_for


def build_cards(
    kernels: Sequence[Kernel],
    cards: Sequence[Card],
    folder: Path,
    keep_ptx: bool,
    deterministic: bool,
    pool: Executor,
    progress: Progress,
) -> dict[str, CardKernels]:
    with closing(TritonPool()) as triton:
        builds = {
            (card, job.kernel.name, job.name): pool.submit(choose_launch, job, card, triton, folder, keep_ptx)
            for card in cards
            for kernel in kernels
            for job in jobs_for(kernel, card, deterministic)
        }
        for done, build in enumerate(as_completed(builds.values()), 1):
            build.result()
            progress("Compiling GPU kernels", done, len(builds))
    return {
        card.name: CardKernels(
            capability=card.capability,
            least_driver=max(build.result()[1] for key, build in builds.items() if key[0] == card),
            kernels={
                kernel.name: tuple(
                    build.result()[0] for key, build in builds.items() if key[:2] == (card, kernel.name)
                )
                for kernel in kernels
            },
        )
        for card in cards
    }


def choose_launch(
    job: Job, card: Card, triton: TritonPool, folder: Path, keep_ptx: bool = False
) -> tuple[Launch, int]:
    """Write the chosen kernel's files, and return it with the least driver that loads it.

    Triton does not check a kernel against the card, so the cubin's own figures decide.
    """
    fitting = []
    for candidate in job.candidates:
        source, config = job.source(candidate), candidate.config
        compiled = triton.compile(Order(source, job.name, card.capability, config.warps, config.stages))
        cubin = read_cubin(compiled.cubin)
        if compiled.shared_bytes <= card.shared_bytes_per_block:
            fitting.append((cubin, candidate, source, compiled))
            if not cubin.stack_bytes:
                break
    if not fitting:
        raise InfcError(
            f"No configuration of the kernel {job.name} fits the {card.shared_bytes_per_block:,} bytes of "
            f"shared memory of {card.name}. Compile for another target."
        )
    cubin, candidate, source, compiled = min(fitting, key=lambda fit: fit[0].stack_bytes)
    stem = f"kernels/{card.name}/{job.name}"
    (folder / stem).parent.mkdir(parents=True, exist_ok=True)
    (folder / f"{stem}.py").write_text(source)
    (folder / f"{stem}.cubin").write_bytes(compiled.cubin)
    if keep_ptx:
        (folder / f"{stem}.ptx").write_text(compiled.ptx)
    launch = Launch(
        name=job.name,
        rows=job.rows,
        cubin=f"{stem}.cubin",
        source=f"{stem}.py",
        ptx=f"{stem}.ptx" if keep_ptx else None,
        grid=candidate.grid,
        warps=cubin.threads // 32,
        shared_bytes=compiled.shared_bytes,
        registers=cubin.registers,
        scratch_bytes=candidate.scratch_bytes,
        counters=candidate.counters,
        config=candidate.settings,
    )
    # A cubin loads on any driver of its toolkit's major version that knows the architecture.
    return launch, max(1000 * compiled.toolkit, 12080 if card.capability >= 100 else 0)
