"""Compiles each launch's most promising candidates to cubins, with no GPU, and keeps the best."""

import lzma
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from infc.artifact.schema.kernels import CudaKernels, KernelLaunch, TuningRanking
from infc.compiler.backends.base import is_current, measured_configs
from infc.compiler.backends.cuda.triton_pool import CompileError, CompileRequest, CompileResult, TritonPool
from infc.errors import InfcError
from infc.targets.cuda.costs import LaunchCost, mean_seconds, occupancy
from infc.targets.cuda.cubin import Cubin, read_cubin
from infc.templates.jobs import KernelConfig
from infc.templates.triton.jobs import Candidate, TritonJob, in_compile_order

_MAX_FAILURES = 8


@dataclass(frozen=True)
class BuiltLaunch:
    """One candidate, compiled. Triton does not check a kernel against the card, so the cubin's own figures decide."""

    job: TritonJob
    candidate: Candidate
    source: str
    compiled: CompileResult
    cubin: Cubin
    is_measured: bool = False
    """Whether a current tuning record chose it."""

    @property
    def costs(self) -> list[LaunchCost]:
        """One for each of the job's shapes."""
        predicted = map(self.candidate.cost, self.job.shapes)
        return [cost.as_compiled(self.cubin, self.compiled.shared_bytes) for cost in predicted]

    @property
    def fits(self) -> bool:
        return occupancy(self.costs[0], self.job.card) > 0

    @property
    def is_usable(self) -> bool:
        """Whether it fits the card and spills no registers."""
        return self.fits and not self.cubin.stack_bytes

    def write(self, folder: Path, stem: str) -> KernelLaunch:
        """Writes its source, cubin and PTX, and returns its entry in the manifest."""
        (folder / stem).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{stem}.py").write_text(self.source)
        (folder / f"{stem}.cubin").write_bytes(self.compiled.cubin)
        (folder / f"{stem}.ptx.xz").write_bytes(lzma.compress(self.compiled.ptx.encode(), preset=2))
        return KernelLaunch(
            name=self.job.name,
            rows=self.job.rows,
            cubin=f"{stem}.cubin",
            source=f"{stem}.py",
            ptx=f"{stem}.ptx.xz",
            grid=self.candidate.grid,
            warps=self.cubin.threads // 32,
            shared_bytes=self.compiled.shared_bytes,
            registers=self.cubin.registers,
            scratch_bytes=self.candidate.scratch_bytes,
            counters=self.candidate.counters,
            config=self.candidate.config.settings,
            tuned="measured" if self.is_measured else "estimated",
            arithmetic=self.candidate.arithmetic,
            overlaps=self.job.card.overlaps_launches,
        )


def build(job: TritonJob, config: KernelConfig, triton: TritonPool) -> BuiltLaunch:
    """Compiles one candidate. A miscompiled one raises CompileError too, so that nothing can ship or run it."""
    candidate = job.candidates[config]
    source, launch = job.source(candidate), candidate.config
    request = CompileRequest(
        source, job.name, job.card.capability, launch.warps, launch.stages, candidate.warp_groups
    )
    compiled = triton.compile(request)
    if compiled.hazard and "wgmma" in compiled.ptx:
        compiled = triton.compile(replace(request, warp_groups=False))
    if compiled.hazard:
        raise CompileError(
            f"Triton compiled {job.name} for {job.card.name} to code that may give wrong results: "
            f"{compiled.hazard}. Try Triton 3.7.1, which infc is tested on."
        )
    return BuiltLaunch(job, candidate, source, compiled, read_cubin(compiled.cubin))


def choose_launch(
    job: TritonJob, triton: TritonPool, candidates: int, record: TuningRanking | None = None
) -> BuiltLaunch:
    """Returns the best of a job's first usable `candidates`, unless a tuning record chooses.

    One that spills is the last resort. One that is miscompiled has failed.
    """
    fastest, others = measured_configs(job, record)
    for config in fastest:
        # The record may be of another Triton.
        with suppress(CompileError):
            if (built := build(job, config, triton)).is_usable:
                return replace(built, is_measured=is_current(job, record))
    fitting: list[BuiltLaunch] = []
    failures = 0
    for config in in_compile_order(others):
        try:
            built = build(job, config, triton)
        except CompileError:
            # Triton's own passes break on a few tiles. If it fails on many, the cause is another.
            if (failures := failures + 1) == min(_MAX_FAILURES, len(in_compile_order(others))):
                raise
            continue
        fitting += [built] * built.fits
        if sum(each.is_usable for each in fitting) == candidates:
            break
    if not fitting:
        raise InfcError(
            f"No configuration of the kernel {job.name} fits the {job.card.shared_bytes_per_block:,} bytes of "
            f"shared memory of {job.card.name}. Compile for another target."
        )
    return min(fitting, key=lambda each: (each.cubin.stack_bytes, mean_seconds(each.costs, job.card)))


def cuda_kernels(built: Sequence[BuiltLaunch], kernels: Mapping[str, Sequence[KernelLaunch]]) -> CudaKernels:
    """One card's entry in the manifest."""
    card = built[0].job.card
    # A cubin loads on any driver of its toolkit's major version that knows the architecture.
    driver = max(card.architecture.min_driver, *(1000 * each.compiled.toolkit for each in built))
    launches = {name: tuple(listed) for name, listed in kernels.items()}
    return CudaKernels(capability=card.capability, min_driver=driver, kernels=launches)
