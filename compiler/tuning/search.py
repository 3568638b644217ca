"""Finds each job's fastest configuration that gives right numbers, and records it at once."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import HOST
from infc.compiler.backends.base import BuildContext, KernelVariant, TuningHarness, TuningOptions
from infc.compiler.backends.registry import BACKENDS
from infc.compiler.lowering.kernels import lower
from infc.compiler.tuning.timing import KernelTimer, compare, step_for
from infc.errors import DeviceError, InfcError, StuckError
from infc.ir.graph import Function
from infc.runtime.checks.kernels import KernelCheck, kernel_checks, kernel_functions, step_limits
from infc.runtime.devices.base import Cleanup, Device
from infc.targets.records import ConfigTiming, TuningRecord, append_record, newest_records, read_records
from infc.templates.jobs import KernelConfig, TuningJob

_FINALISTS = 3


@dataclass(frozen=True)
class TuningResult:
    """One job's record, whether this run measured it, and how many of the jobs are done."""

    record: TuningRecord
    is_new: bool
    done: int
    total: int


def open_harnesses(
    artifact: Artifact, options: TuningOptions, context: BuildContext, host_only: bool = False
) -> Generator[TuningHarness[Any], None, None]:
    """Yields the devices that an artifact would run on here, with the host if it has a stage or no other is found."""
    manifest, found = artifact.manifest, False
    names = dict.fromkeys(manifest.kernels[stage.target].backend for stage in manifest.program.stages)
    for name in names:
        if name != HOST and not host_only:
            for harness in BACKENDS[name]().harnesses(artifact, options, context):
                found = True
                yield harness
    if not found or (HOST in names and not options.simulator):
        yield from BACKENDS[HOST]().harnesses(artifact, options, context)


def tune(
    artifact: Artifact,
    harness: TuningHarness[Any],
    file: Path,
    candidates: int,
    only: Sequence[str] = (),
    again: bool = False,
) -> Iterator[TuningResult]:
    """Times an artifact's jobs, and appends their records to a file. It skips those with a current record there."""
    context = artifact.manifest.model.max_context
    every = [
        (function, job)
        for function in kernel_functions(artifact, harness.has_kernel)
        for job in harness.jobs(lower(function, context))
    ]
    templates = {job.name: job.templates for _, job in every}
    earlier = newest_records(
        each
        for each in (read_records(file) if file.exists() else ())
        if (each.device, each.templates) == (harness.device, templates.get(each.job))
    )
    jobs = [entry for entry in every if not only or any(fnmatch(entry[1].name, f"*{each}*") for each in only)]
    if not jobs:
        raise InfcError(
            f"--only matches none of the jobs, which are {', '.join(job.name for _, job in every)}."
        )
    # A file that cannot be written should fail before the work, not after it.
    file.open("ab").close()
    for _, job in every:
        if job.name in earlier:
            harness.update(job, earlier[job.name])
    finished = {name for name, record in earlier.items() if record.timings and not again}
    harness.precompile([job for _, job in jobs if job.name not in finished], candidates)
    for done, (function, job) in enumerate(jobs, 1):
        record = earlier.get(job.name)
        if record and job.name in finished:
            yield TuningResult(record, False, done, len(jobs))
            continue
        # A record with no timings is of a run that a fault cut short.
        faults = record.wrong if record and not record.timings else ()
        faulted = [config for config in job.configs if config.settings in faults]
        search = _JobSearch(artifact, harness, function, job, faulted)
        try:
            record = search.run(candidates)
        except DeviceError as error:
            if not (isinstance(error, StuckError) or harness.is_kernel_fault(error)):
                raise
            kind = StuckError if isinstance(error, StuckError) else DeviceError
            if not search.running:
                raise kind(
                    f"A launch beside {job.name} faulted: {error} Tune each of the kernel's other jobs first, with "
                    f"--only: {', '.join(each.name for its, each in every if its is function and each is not job)}."
                ) from None
            # Such a fault invalidates the whole context, so only a new process can go on.
            search.faulted.append(search.running)
            append_record(file, search.record({}))
            raise kind(
                f"{job.name} faulted with {search.running.settings}: {error} That is recorded; run the command "
                "again to go on without it."
            ) from None
        append_record(file, record)
        harness.update(job, record)
        yield TuningResult(record, True, done, len(jobs))


@dataclass
class _JobSearch:
    """Tunes one job in three rounds: the most promising configurations, the winner's neighbours, and the finalists.

    The winner of many noisy timings is partly the luckiest, so only the last round is recorded.
    """

    artifact: Artifact
    harness: TuningHarness[Any]
    function: Function
    job: TuningJob
    faulted: list[KernelConfig]

    def __post_init__(self) -> None:
        self.estimate = self.harness.estimate(self.job)
        self.failed: list[KernelConfig] = []
        self.right: set[KernelConfig] = set()
        self.running: KernelConfig | None = None
        """The configuration that is running alone, and so is to blame for a fault."""

    def run(self, candidates: int) -> TuningRecord:
        harness, job = self.harness, self.job
        promising = [config for config in harness.promising(job) if config not in self.wrong][:candidates]
        times = self._time_configs([self.estimate, *harness.usable(job, promising)], final=False)
        untried = [config for config in job.configs if config not in (*times, *self.faulted, *self.failed)]
        near = [config for best in list(times)[:1] for config in untried if best.differences(config) == 1]
        contenders = [self.estimate, *list(times)[:_FINALISTS], *harness.usable(job, near[:candidates])]
        return self.record(self._time_configs(contenders, final=True))

    @property
    def wrong(self) -> list[KernelConfig]:
        """Until one configuration has passed, the failures may be those of another launch of the kernel."""
        return self.faulted + self.failed * bool(self.right)

    def _is_right(
        self, config: KernelConfig, variant: KernelVariant, checks: Sequence[KernelCheck], device: Device
    ) -> bool:
        """A fault is this configuration's only when nothing else is running."""
        for check in checks:
            self.running = config
            if variant.alone != variant.whole:
                check.run(variant.alone)
                self.running = None
            device.reset_scratch()
            is_far_off, self.running = check.check(variant.whole).is_far_off, None
            if not device.reset_scratch() or is_far_off:
                return False
        return True

    def _time_configs(self, configs: Sequence[KernelConfig], final: bool) -> dict[KernelConfig, ConfigTiming]:
        """The times of those that give right numbers, the fastest first."""
        configs = [config for config in dict.fromkeys(configs) if config not in (*self.faulted, *self.failed)]
        if not configs:
            return {}
        with TemporaryDirectory(prefix="infc-tune-") as folder, Cleanup() as held:
            device, variants = self.harness.open(self.job, configs, Path(folder))
            held.callback(device.close)
            low, high = self.job.rows
            sizes = [rows for rows in device.check_sizes(variants[configs[0]].whole) if low <= rows <= high]
            checks = list(kernel_checks(self.artifact, self.function, device, sizes, held))
            for config in [config for config in configs if config not in self.right]:
                if self._is_right(config, variants[config], checks, device):
                    self.right.add(config)
                else:
                    self.failed.append(config)
            if not (configs := [config for config in configs if config in self.right]):
                return {}
            budget, simulated = self.harness.budget, self.harness.device.simulated
            # A simulated card would take hours over real steps.
            real_steps = (step_for(shape, *step_limits(self.artifact)) for shape in self.job.shapes)
            timers = [
                held.enter_context(KernelTimer(self.function, step, device, budget, checks[0]))
                for step in ([checks[0].step] if simulated else real_steps)
            ]
            whole, alone = variants[configs[0]].whole, {config: variants[config].alone for config in configs}
            times = compare(timers, whole, alone, budget.rounds, self._set_running)
            if not final or simulated:
                return times
            best = self.estimate, *list(times)[:_FINALISTS]
            finalists = {config: name for config, name in alone.items() if config in best}
            return compare(timers, whole, finalists, 3 * budget.rounds, self._set_running)

    def _set_running(self, config: KernelConfig | None) -> None:
        self.running = config

    def record(self, times: dict[KernelConfig, ConfigTiming]) -> TuningRecord:
        return TuningRecord(
            job=self.job.name,
            device=self.harness.device,
            time=datetime.now(UTC),
            templates=self.job.templates,
            toolchain=self.harness.toolchain,
            estimate=self.estimate.settings,
            tried=len(self.right) + len(self.faulted) + len(self.failed),
            timings=tuple(times.values()),
            wrong=tuple(config.settings for config in self.wrong),
        )
