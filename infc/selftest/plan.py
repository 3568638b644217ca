"""Finds the devices, chooses the cases for them, and sees a run through from its artifacts to its report."""

import hashlib
import math
import platform
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from infc.artifact.reader import Artifact
from infc.build_cache.store import digest
from infc.errors import InfcError
from infc.host.processor import processor_name, usable_cores
from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda.discovery import describe_cards, free_memory, open_driver
from infc.selftest.fixtures.hardware import find_cards
from infc.selftest.kit import ARTIFACTS, WHEELS, CardKit, kit_suite
from infc.selftest.report import write_report
from infc.selftest.results import REPORT, ResultStore, SelftestResult, redacted
from infc.selftest.runner import RunLimits, TaskRunner
from infc.selftest.suite import OWN, Suite, matches
from infc.selftest.tasks import PHASES, DeviceKind, SelftestTask, TaskContext
from infc.targets.catalog import TargetDevice, parse_targets, targets_of
from infc.utils.sizes import GB
from infc.version import PACKAGE_FOLDER, __version__

_MAX_JOBS = 16


@dataclass(frozen=True, kw_only=True)
class SelftestOptions:
    """The options of `infc selftest` that choose cases."""

    device: str = "auto"
    target: str | None = None
    artifact: Artifact | None = None
    kit: CardKit | None = None
    quick: bool = False
    phases: Sequence[str] = ()
    only: Sequence[str] = ()
    skip: Sequence[str] = ()


class SelftestPlan:
    """The cases that some options choose on this machine. `run` builds their artifacts and runs them."""

    def __init__(self, options: SelftestOptions) -> None:
        self._options, targets = options, _simulated_targets(options)
        self.found, _ = find_cards(options.device, targets)
        self.device: DeviceKind = (
            "simulated" if options.device == "simulated" else "cards" if self.found else "cpu"
        )
        self._simulated = tuple(
            target.card.model_dump() for target in targets if target.card and self.device == "simulated"
        )
        self._ordinal, phases = 0, options.phases or (PHASES if options.kit else PHASES[:1])
        self._suite = self._suite_for(phases)
        self._artifacts = {OWN: options.artifact.path} if options.artifact else {}
        self.every = self._suite.tasks
        if kit := options.kit:
            self._artifacts |= {name: kit.folder / ARTIFACTS / name for name in kit.contents.artifacts}
            self.every = list(filter(self._has_artifact, self.every))
        self.tasks = [
            task
            for task in self.every
            if task.phase in phases
            and matches(task.name, options.only or [""])
            and not matches(task.name, options.skip)
        ]
        if not self.tasks:
            if not self.found and PHASES[0] not in phases:
                raise InfcError("No case is chosen. Only correctness is checked without cards.")
            raise InfcError("No case is chosen. --list, with no --only or --skip, shows the cases.")

    def _suite_for(self, phases: Sequence[str]) -> Suite:
        options, real, suite = self._options, self.device == "cards", Suite()
        if options.artifact:
            suite.add_own(on_cards=bool(self.found))
            return suite
        if options.kit:
            card, found = options.kit.match(self.found)
            self._ordinal = found.ordinal
            return kit_suite(card, real, options.kit.contents.real_model, found.ordinal)
        described = describe_cards(self.found)
        kinds = list({card.name: card for card in described.values()}.values())
        if described and {"speed", "tuning"} & set(phases):
            self._ordinal = next(iter(described)).ordinal
            suite.add_timed(kinds[0], real)
        suite.add_shapes(kinds, real, options.quick)
        if not options.quick:
            suite.add_shared_layers(kinds, timed="speed" in phases, real=real)
        if described:
            suite.add_older_cards(kinds, max(described, key=lambda each: each.capability).ordinal, wide=False)
        return suite

    @property
    def timed_card(self) -> PhysicalCard:
        return self.found[self._ordinal]

    def facts(self) -> dict[str, str]:
        """The machine's description in the report. Nothing in it tells whose machine it is."""
        facts = {"Devices": "; ".join(map(str, self.found)) or "the CPU"}
        if self.device == "cards" and (driver := open_driver()):
            card = self.timed_card
            desktop = ", with a display" * card.has_display + ", in WSL2" * card.in_wsl
            facts["Driver"] = f"CUDA {driver.version() // 1000}.{driver.version() % 1000 // 10}{desktop}"
            facts["Card"] = (
                f"{card.multiprocessors} multiprocessors, {card.bytes_per_second / 1e9:,.0f} GB/s by its clock"
            )
        packages = [f"Python {platform.python_version()}"]
        for name in "numpy", "cuda-bindings", "torch", "triton", "transformers":
            with suppress(PackageNotFoundError):
                packages.append(f"{name} {version(name)}")
        facts |= {"Processor": f"{processor_name()}, {usable_cores()} cores", "Packages": ", ".join(packages)}
        facts["infc"] = __version__
        if kit := self._options.kit:
            triton = kit.contents.toolchain["triton"]
            facts["infc"] += f" at {kit.contents.commit}, compiled with Triton {triton}"
        return facts

    def _key(self) -> str:
        """A hash of the code, the artifacts and the kinds of device. Results with the same key can be shared."""
        kit, artifact, source = self._options.kit, self._options.artifact, hashlib.sha256()
        folders = PACKAGE_FOLDER.iterdir()
        for path in sorted(path for folder in folders for path in (folder, *folder.rglob("*"))):
            if path.suffix in (".py", ".j2", ".toml", ".jsonl"):
                source.update(path.read_bytes())
        built = kit.contents.artifacts if kit else None if artifact else version("triton")
        titles = sorted({card.title for card in self.found}) or processor_name()
        return digest(source.hexdigest(), built, artifact and artifact.checksum, self.device, titles)[:16]

    def limits(self, jobs: int | None, budget: float | None, case_seconds: float | None) -> RunLimits:
        """Fills in the default limits. CPU cases run one at a time, as their kernels use every core."""
        if jobs is None:
            jobs = 0 if self._options.quick else 1 if self.device == "cpu" else min(_MAX_JOBS, usable_cores())
        driver = open_driver() if self.device == "cards" else None
        free = free_memory(driver, self.timed_card) / GB if driver else math.inf
        return RunLimits(jobs, free, budget or math.inf, case_seconds)

    def run(
        self,
        limits: RunLimits,
        log: Callable[[str], None],
        finished: Callable[[SelftestResult, list[SelftestResult]], None],
        output: Path | None = None,
        resume: Path | None = None,
        again: bool = False,
    ) -> list[SelftestResult]:
        """The results of the chosen cases, those of earlier runs among them. `finished` is told of each new one."""
        began, facts, kit = time.monotonic(), self.facts(), self._options.kit
        with ExitStack() as held:
            scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="infc-selftest-")))
            results = held.enter_context(closing(ResultStore(output or scratch, self._key(), resume)))
            done = {name for name, result in results.current.items() if result.is_final and not again}
            tasks = [task for task in self.tasks if task.name not in done]
            if len(tasks) < len(self.tasks):
                log(f"{len(self.tasks) - len(tasks)} of {len(self.tasks)} cases have results already.")
            if results.outdated:
                log(f"{results.outdated} earlier results are for other code or devices, and do not count.")

            def chosen() -> list[SelftestResult]:
                current = results.current
                return [current[task.name] for task in self.tasks if task.name in current]

            def report() -> None:
                listed = [
                    task for task in self.every if kit or task in self.tasks or task.name in results.current
                ]
                write_report(results.folder / REPORT, facts, listed, results.current, self.device)

            def add(result: SelftestResult) -> None:
                results.add(result)
                report()
                finished(result, chosen())

            report()
            for name in dict.fromkeys(str(task.model) for task in tasks if not self._has_artifact(task)):
                if time.monotonic() - began < limits.budget and (problem := self._build(name, scratch, log)):
                    for task in (task for task in tasks if task.model == name):
                        add(SelftestResult(name=task.name, key=results.key, status="failed", message=problem))
            ctx = TaskContext(self.device, self._simulated, self._ordinal, str(results.records.absolute()))
            left = replace(limits, budget=limits.budget - (time.monotonic() - began))
            wheels = kit.folder / WHEELS if kit else None
            runner = TaskRunner(ctx, self._artifacts, left, results.key, add, wheels)
            runner.run(list(filter(self._has_artifact, tasks)))
            return chosen()

    def _has_artifact(self, task: SelftestTask) -> bool:
        return not task.model or task.model in self._artifacts

    def _build(self, name: str, folder: Path, log: Callable[[str], None]) -> str | None:
        """Builds an artifact, and returns the error message if that fails."""
        log(f"Compiling {name}...")
        try:
            self._suite.models[name].build(folder / name)
        except InfcError as error:
            return redacted(str(error))
        self._artifacts[name] = folder / name
        return None


def _simulated_targets(options: SelftestOptions) -> Sequence[TargetDevice]:
    if options.artifact:
        return targets_of(options.artifact.manifest)
    if options.kit and not options.target:
        return [TargetDevice(options.kit.contents.cards[0])]
    return parse_targets(options.target or "rtx3090,rtx5090")
