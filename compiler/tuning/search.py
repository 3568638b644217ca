"""Finds each job's fastest configuration that gives right numbers, and records it at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path

from infc.artifact.reader import Artifact
from infc.compiler.lowering.kernels import lower
from infc.compiler.tuning.harnesses import KernelVariant, TuningHarness
from infc.compiler.tuning.timing import KernelTimer, TimingBudget, TimingResult, compare, step_for
from infc.errors import DeviceError, InfcError, StuckError
from infc.ir.graph import Function
from infc.runtime.checks.kernels import KernelCheck, kernel_checks, kernel_functions, step_limits
from infc.runtime.devices.base import Cleanup, Device
from infc.runtime.devices.cuda.driver import CudaError
from infc.targets.records import ConfigTiming, TuningRecord, TuningRecords, append_record, read_records
from infc.templates.jobs import KernelConfig, TuningJob

_FINALISTS = 3
_FAULTS = (
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "MISALIGNED_ADDRESS",
    "LAUNCH_FAILED",
    "LAUNCH_OUT_OF_RESOURCES",
)
"""The driver's errors that a kernel causes."""


@dataclass(frozen=True)
class TuningResult:
    measurement: TuningRecord
    is_new: bool
    done: int
    total: int


def tune(
    artifact: Artifact,
    workshop: TuningHarness,
    file: Path,
    candidates: int,
    only: Sequence[str] = (),
    again: bool = False,
) -> Iterator[TuningResult]:
    """A job that the file has for this device and these templates is not measured again."""
    kept = TuningRecords(read_records(file) if file.exists() else ()).measurements
    earlier = {
        each.job: each
        for each in kept
        if (each.device, each.templates) == (workshop.device, workshop.templates)
    }
    context = artifact.manifest.model.max_context
    every = [
        (function, job)
        for function in kernel_functions(artifact)
        for job in workshop.jobs(lower(function, context))
    ]
    jobs = [entry for entry in every if not only or any(fnmatch(entry[1].name, f"*{each}*") for each in only)]
    if not jobs:
        raise InfcError(
            f"--only matches none of the jobs, which are {', '.join(job.name for _, job in every)}."
        )
    # A file that cannot be written should fail before the work, not after it.
    file.open("ab").close()
    for _, job in every:
        if job.name in earlier:
            workshop.learn(job, earlier[job.name])
    finished = {name for name, record in earlier.items() if record.timings and not again}
    workshop.prepare([job for _, job in jobs if job.name not in finished], candidates)
    for done, (function, job) in enumerate(jobs, 1):
        record = earlier.get(job.name)
        if record and job.name in finished:
            yield TuningResult(record, False, done, len(jobs))
            continue
        search = _Search(artifact, workshop, function, job, record if record and not record.timings else None)
        try:
            record = search.run(candidates)
        except (CudaError, StuckError) as error:
            if isinstance(error, CudaError) and error.code.removeprefix("CUDA_ERROR_") not in _FAULTS:
                raise
            kind = StuckError if isinstance(error, StuckError) else DeviceError
            if not search.suspect:
                raise kind(
                    f"A launch beside {job.name} faulted: {error} Tune each of the kernel's other jobs first, with "
                    f"--only: {', '.join(each.name for its, each in every if its is function and each is not job)}."
                ) from None
            # Such a fault spoils the whole context, so only a new process can go on.
            search.faulted.append(search.suspect)
            append_record(file, search.record({}))
            raise kind(
                f"{job.name} faulted with {search.suspect.settings}: {error} That is recorded; run the command "
                "again to go on without it."
            ) from None
        append_record(file, record)
        workshop.learn(job, record)
        yield TuningResult(record, True, done, len(jobs))


class _Search:
    """Three heats: the most promising, then the winner's neighbours, then the finalists afresh.

    The winner of many noisy timings is partly the luckiest, so only the last heat is recorded.
    """

    def __init__(
        self,
        artifact: Artifact,
        workshop: TuningHarness,
        function: Function,
        job: TuningJob,
        cut_short: TuningRecord | None,
    ) -> None:
        self.artifact, self.workshop, self.function, self.job = artifact, workshop, function, job
        self.limits, self.estimate = step_limits(artifact), workshop.estimate(job)
        self.faulted = [config for config in job.configs if cut_short and config.settings in cut_short.wrong]
        self.failed: list[KernelConfig] = []
        self.right: set[KernelConfig] = set()
        self.suspect: KernelConfig | None = None
        """The one that is running alone."""
        cold, on_card = 2 * workshop.cache_bytes, workshop.device.capability is not None
        self.effort = TimingBudget(5, 32, cold) if on_card else TimingBudget(3, 1, cold)
        if workshop.device.simulated:
            self.effort = TimingBudget(1, 1, 0)

    def run(self, candidates: int) -> TuningRecord:
        workshop, job = self.workshop, self.job
        promising = [config for config in workshop.promising(job) if config not in self.wrong][:candidates]
        times = self._heats([self.estimate, *workshop.sound(job, promising)], final=False)
        near = [
            config
            for config in job.configs
            if config not in (*times, *self.faulted, *self.failed)
            and any(best.differences(config) == 1 for best in list(times)[:1])
        ]
        entrants = [self.estimate, *list(times)[:_FINALISTS], *workshop.sound(job, near[:candidates])]
        return self.record(self._heats(entrants, final=True))

    @property
    def wrong(self) -> list[KernelConfig]:
        """Until one configuration has passed, the failures may be those of another launch of the kernel."""
        return self.faulted + self.failed * bool(self.right)

    def _is_right(
        self, config: KernelConfig, variant: KernelVariant, trials: Sequence[KernelCheck], device: Device
    ) -> bool:
        """A fault is this configuration's only when nothing else is running."""
        for trial in trials:
            self.suspect = config
            if variant.alone != variant.whole:
                trial.run(variant.alone)
                self.suspect = None
            device.reset_scratch()
            is_far_off, self.suspect = trial.check(variant.whole).is_far_off, None
            if not device.reset_scratch() or is_far_off:
                return False
        return True

    def _heats(self, configs: Sequence[KernelConfig], final: bool) -> dict[KernelConfig, TimingResult]:
        """The times of those that give right numbers, the fastest first."""
        configs = [config for config in dict.fromkeys(configs) if config not in (*self.faulted, *self.failed)]
        if not configs:
            return {}
        with self.workshop.open(self.job, configs) as (device, variants), Cleanup() as held:
            least, most = self.job.rows
            sizes = [rows for rows in device.check_sizes(variants[configs[0]].whole) if least <= rows <= most]
            trials = list(kernel_checks(self.artifact, self.function, device, sizes, held))
            for config in [config for config in configs if config not in self.right]:
                if self._is_right(config, variants[config], trials, device):
                    self.right.add(config)
                else:
                    self.failed.append(config)
            if not (configs := [config for config in configs if config in self.right]):
                return {}
            # A simulated card would take hours over real loads.
            steps = (
                [trials[0].step]
                if self.workshop.device.simulated
                else [step_for(each, *self.limits[:2]) for each in self.job.loads]
            )
            watches = [
                held.enter_context(KernelTimer(self.function, step, device, self.effort, trials[0]))
                for step in steps
            ]

            def heat(entrants: Sequence[KernelConfig], rounds: int) -> dict[KernelConfig, TimingResult]:
                kernels = {config: variants[config].alone for config in entrants}
                times = compare(watches, variants[configs[0]].whole, kernels, rounds, self._accuse)
                self.suspect = None
                return dict(sorted(times.items(), key=lambda item: item[1].seconds))

            times = heat(configs, self.effort.rounds)
            if not final or self.workshop.device.simulated:
                return times
            finalists = [config for config in configs if config in (self.estimate, *list(times)[:_FINALISTS])]
            return heat(finalists, 3 * self.effort.rounds)

    def _accuse(self, config: KernelConfig | None) -> None:
        self.suspect = config

    def record(self, times: dict[KernelConfig, TimingResult]) -> TuningRecord:
        return TuningRecord(
            job=self.job.name,
            device=self.workshop.device,
            time=datetime.now(UTC),
            templates=self.workshop.templates,
            toolchain=self.workshop.toolchain,
            estimate=self.estimate.settings,
            tried=len(self.right) + len(self.faulted) + len(self.failed),
            timings=tuple(
                ConfigTiming(config=config.settings, seconds=each.seconds, noise=each.noise)
                for config, each in times.items()
            ),
            wrong=tuple(config.settings for config in self.wrong),
        )
