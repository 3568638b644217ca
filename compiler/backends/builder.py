"""Builds a model's kernels for all its targets, each through its back end."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from infc.artifact.schema.kernels import KernelSet, Rankings
from infc.compiler.backends.base import Backend, BuildContext, TargetJobs
from infc.compiler.backends.registry import Backends
from infc.compiler.options import CompileOptions
from infc.targets.catalog import TargetDevice
from infc.targets.records import rankings_for, shipped_records
from infc.templates.jobs import TuningJob
from infc.templates.kernels import Kernel

_log = logging.getLogger("infc")


class KernelBuilder:
    """`choose` lists every target's jobs, and `build` compiles them. The host is always among the targets."""

    def __init__(
        self,
        backends: Backends,
        targets: Iterable[TargetDevice],
        options: CompileOptions,
        activation_bits: int,
        rankings: Rankings,
    ) -> None:
        self._backends, self._given = backends, rankings
        self._options, self._activation_bits, shipped = options, activation_bits, shipped_records()
        self._work: dict[str, TargetJobs[Any]] = {
            name: TargetJobs(
                target, (), (), rankings_for(shipped, target.card) | rankings.get(name, {}), options
            )
            for name, target in {each.name: each for each in (*targets, TargetDevice())}.items()
        }
        self._jobs: dict[tuple[str, str], list[TuningJob]] = {}

    def choose(self, kernels_of: Callable[[str], Sequence[Kernel]]) -> None:
        """Sets the kernels to build, for each target by its name."""
        settings = self._options.deterministic, self._activation_bits
        for name, work in self._work.items():
            for kernel in (kernels := tuple(kernels_of(name))):
                if (name, kernel.name) not in self._jobs:
                    self._jobs[name, kernel.name] = list(
                        self._backend_of(name).jobs(kernel, work.target, *settings)
                    )
            jobs = [job for kernel in kernels for job in self._jobs[name, kernel.name]]
            self._work[name] = replace(work, kernels=kernels, jobs=jobs)

    def _backend_of(self, target: str) -> Backend[Any]:
        return self._backends[self._work[target].target.backend]

    def scratch_bytes(self) -> dict[str, int]:
        """By target name."""
        return {name: self._backend_of(name).scratch_bytes(work) for name, work in self._work.items()}

    def build(self, folder: Path, context: BuildContext) -> Callable[[], dict[str, KernelSet]]:
        """Starts the builds. The result waits for them, and gives the manifest's `kernels`."""
        waits = [
            backend.build(own, folder, context)
            for name, backend in self._backends.items()
            if (own := [work for work in self._work.values() if work.target.backend == name])
        ]
        return lambda: {target: kernels for wait in waits for target, kernels in wait().items()}

    def used_rankings(self) -> Rankings:
        """The user's tuning records that are for these jobs. It warns if none is, or if some are out of date."""
        used = {
            target: {job.name: found[job.name] for job in self._work[target].jobs if job.name in found}
            for target, found in self._given.items()
        }
        stale, given_stale = self._count_stale(used), self._count_stale(self._given)
        if self._given and not any(used.values()):
            _log.warning(
                "No record in --tuning is for these kernels and devices. Records hold for one shape, format and kind "
                "of card, and those of simulated cards for none."
            )
        elif given_stale:
            _log.warning(
                "%d tuning records are from older kernels: %d only guide the choice, and %d are for kernels that this "
                "build does not have. Run `infc tune` again.",
                *(given_stale, stale, given_stale - stale),
            )
        return {target: found for target, found in used.items() if found}

    def _count_stale(self, rankings: Rankings) -> int:
        return sum(
            ranking.templates != self._backend_of(target).templates
            for target, found in rankings.items()
            for ranking in found.values()
        )
