"""The `Backend` of NVIDIA cards."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import CudaKernels, KernelLaunch
from infc.build_cache.store import BuildCache
from infc.compiler.backends.base import BuildContext, TargetJobs, TuningOptions
from infc.compiler.backends.cuda.cubins import choose_launch, cuda_kernels
from infc.compiler.backends.cuda.harness import CudaHarness
from infc.compiler.backends.cuda.triton_pool import TritonPool, triton_identity
from infc.compiler.options import CompileOptions
from infc.runtime.devices.cuda.discovery import describe_cards, open_driver
from infc.targets.catalog import TargetDevice
from infc.targets.cuda.card import Card
from infc.templates.jobs import templates_digest
from infc.templates.kernels import Kernel
from infc.templates.triton.jobs import TritonJob
from infc.templates.triton.launches import jobs_for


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
        self,
        targets: Sequence[TargetJobs[TritonJob]],
        options: CompileOptions,
        folder: Path,
        context: BuildContext,
    ) -> Callable[[], dict[str, CudaKernels]]:
        """It returns when all is built, so that Triton's processes have ended before weights are packed."""
        with closing(TritonPool(context.store)) as triton:
            futures = [
                context.pool.submit(
                    choose_launch, job, triton, options.candidates, work.rankings.get(job.name)
                )
                for work in targets
                for job in work.jobs
            ]
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                context.progress("Compiling GPU kernels", done, len(futures))
        chosen, result = [future.result() for future in futures], {}
        for name in (work.target.name for work in targets):
            own = [(built, measured) for built, measured in chosen if built.job.card.name == name]
            launches: dict[str, list[KernelLaunch]] = {}
            for built, measured in own:
                launch = built.write(folder, f"kernels/{name}/{built.job.name}", measured)
                launches.setdefault(built.job.kernel.name, []).append(launch)
            result[name] = cuda_kernels([built for built, _ in own], launches)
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
