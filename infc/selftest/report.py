"""Results as text: lines for the terminal, and the Markdown report, which sets speeds against the project's goals."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from infc.selftest.results import SelftestResult
from infc.selftest.tasks import PHASES, DeviceKind, FigureGroup, SelftestTask, SpeedFigure

DEVICE_PHRASES = {
    "cards": "on the cards",
    "cpu": "on the CPU",
    "simulated": "on simulated cards, not on a GPU",
}
SIMULATED = "SIMULATED: these times say nothing about any GPU."
_VERDICTS = {"passed": "ok", "failed": "FAILED", "timed out": "TIMED OUT"}
_MAX_FAILURES = 12
_SECTIONS: dict[str, tuple[FigureGroup, ...]] = {
    "Whole model": ("model",),
    "Joined cards and the expert cache": ("stage",),
    "Overlap and carve-out": ("launching",),
    "Sampling": ("sampling",),
    "Attention": ("attention",),
    "Each kernel, with its prologue and epilogue": ("matmul", "kernel"),
}
_DECODE_GOALS = {"f16": 0.8, "q5_k": 0.7, "q6_k": 0.6}


@dataclass(frozen=True)
class SpeedGoal:
    """A minimum speed for some work, and what was measured."""

    work: str
    minimum: float
    against: str
    """What it is a multiple of. Without it, it is a share of bandwidth."""
    figure: float | None

    def show(self, value: float) -> str:
        return f"{value:.2f} times {self.against}" if self.against else f"{value:.1%} of bandwidth"

    @property
    def cells(self) -> tuple[str, ...]:
        if self.figure is None:
            return self.work, self.show(self.minimum), "not measured", ""
        verdict = "met" if self.figure >= self.minimum else "MISSED"
        return self.work, self.show(self.minimum), self.show(self.figure), verdict


class SpeedFigures:
    """A run's timings, from which shares of bandwidth and speedups over PyTorch follow."""

    def __init__(self, figures: Sequence[SpeedFigure]) -> None:
        self._figures = figures
        self._peers = {each.work: each.seconds for each in self.of("peer")}
        rates = [each.bytes_read / each.seconds for each in self.of("bandwidth") if each.bytes_read]
        self.bandwidth = max(rates, default=None)

    def of(self, *groups: FigureGroup) -> list[SpeedFigure]:
        return [each for each in self._figures if each.group in groups]

    def share(self, figure: SpeedFigure) -> float | None:
        if not (figure.bytes_read and self.bandwidth):
            return None
        return figure.bytes_read / figure.seconds / self.bandwidth

    def peer_seconds(self, figure: SpeedFigure) -> float | None:
        return self._peers.get(figure.peer or "")

    def _speedup(self, figures: Sequence[SpeedFigure]) -> float | None:
        """PyTorch's total time for these figures over infc's."""
        peers = [seconds for each in figures if (seconds := self.peer_seconds(each))]
        if not peers or len(peers) < len(figures):
            return None
        return sum(peers) / sum(each.seconds for each in figures)

    def _find(
        self, group: FigureGroup, format: str, is_decode: bool, is_single: bool = False
    ) -> list[SpeedFigure]:
        return [
            each
            for each in self.of(group)
            if (each.format, bool(each.bytes_read), each.rows == 1) == (format, is_decode, is_single)
        ]

    def goals(self) -> Iterator[SpeedGoal]:
        for quant, minimum in _DECODE_GOALS.items():
            shares = map(self.share, self._find("model", quant, True, True))
            yield SpeedGoal(f"Whole-model decode, one stream, {quant}", minimum, "", next(shares, None))
        for is_single, tokens in (True, "1 token"), (False, "16 tokens"):
            speedup = self._speedup(self._find("matmul", "q4_k", True, is_single))
            yield SpeedGoal(f"q4_k matmuls of a layer, {tokens}", 2.5, "cuBLAS", speedup)
        for quant in "q4_k", "q5_k", "q6_k":
            speedup = self._speedup(self._find("matmul", quant, False))
            yield SpeedGoal(f"{quant} matmuls of a layer, 2,048 tokens", 0.8, "cuBLAS", speedup)
        for kv in "f16", "fp8":
            shares = map(self.share, self._find("attention", kv, True))
            work = f"Paged decode attention, 32 streams of 8,000 tokens, {kv} KV"
            yield SpeedGoal(work, 0.85, "", next(shares, None))
        for kv in "f16", "fp8":
            speedup = self._speedup(self._find("attention", kv, False))
            yield SpeedGoal(f"Paged prefill attention, {kv} KV", 0.9, "PyTorch's flash attention", speedup)


def figures_of(results: Iterable[SelftestResult]) -> SpeedFigures:
    return SpeedFigures([figure for result in results for figure in result.figures])


def _summary(result: SelftestResult) -> str:
    return "; ".join(f"{check.subject}: {check.summary}" for check in result.checks)


def _problems(result: SelftestResult) -> list[str]:
    failures = [failure for check in result.checks for failure in check.failures]
    more = [f"and {len(failures) - _MAX_FAILURES} more"] * (len(failures) > _MAX_FAILURES)
    return [*failures[:_MAX_FAILURES], *more, *result.message.splitlines()]


def result_lines(result: SelftestResult) -> str:
    verdict, summary = _VERDICTS.get(result.status, result.status), _summary(result)
    first = f"{verdict:9} {result.name}, {result.seconds:.0f} s{': ' * bool(summary)}{summary}"
    return "\n          ".join([first, *_problems(result)])


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |" for cells in lines)


def speed_table(figures: SpeedFigures, listed: Sequence[SpeedFigure], details: bool = False) -> str:
    def cells(figure: SpeedFigure) -> list[str]:
        share, peer = figures.share(figure), figures.peer_seconds(figure)
        ratios = [f"{peer * 1e6:,.1f}", f"{peer / figure.seconds:.2f}"] if peer else ["", ""]
        own = f"{figure.seconds * 1e6:,.1f}", f"{share:.0%}" if share else ""
        return [figure.work, *own, *ratios, *[figure.detail] * details]

    header = "Work", "infc, µs", "Of bandwidth", "PyTorch fp16, µs", "Times PyTorch", *["Launches"] * details
    return _table(header, map(cells, listed))


def goals_table(figures: SpeedFigures) -> str:
    return _table(("Work", "Goal", "Figure", ""), (goal.cells for goal in figures.goals()))


def timed_figures(figures: SpeedFigures) -> list[SpeedFigure]:
    return [figure for groups in _SECTIONS.values() for figure in figures.of(*groups)]


def _speed(figures: SpeedFigures, device: DeviceKind) -> Iterator[str]:
    yield "## Speed"
    # A rehearsal's toy has other sizes than the goals name.
    yield SIMULATED if device == "simulated" else goals_table(figures)
    if rates := [
        f"{each.work} {(each.bytes_read or 0) / each.seconds / 1e9:,.0f}" for each in figures.of("bandwidth")
    ]:
        yield f"Bandwidth is the best of these, in GB/s: {'; '.join(rates)}."
    for title, groups in _SECTIONS.items():
        if listed := figures.of(*groups):
            yield f"### {title}"
            yield speed_table(figures, listed, details=any(each.detail for each in listed))


def write_report(
    path: Path,
    facts: Mapping[str, str],
    tasks: Sequence[SelftestTask],
    results: Mapping[str, SelftestResult],
    device: DeviceKind,
) -> None:
    listed = [results[task.name] for task in tasks if task.name in results]
    statuses = {task.name: results[task.name].status if task.name in results else "not run" for task in tasks}
    counts = {
        phase: Counter(statuses[task.name] for task in tasks if task.phase == phase) for phase in PHASES
    }
    columns = "passed", "failed", "timed out", "skipped", "cut short", "not run"
    totals = ([phase, *(str(own[each]) for each in columns)] for phase, own in counts.items() if own)
    figures = figures_of(listed)
    parts = [
        f"# infc {DEVICE_PHRASES[device]}",
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items()),
        _table(("Cases", *columns), totals),
    ]
    if bad := [result for result in listed if result.is_bad]:
        parts += ["## Failures", *("    " + result_lines(result).replace("\n      ", "\n") for result in bad)]
    if counts["speed"]:
        parts += _speed(figures, device)
    if tuned := {each.work: each for each in figures.of("tuning")}:
        rows = ((each.work, f"{each.seconds * 1e6:,.1f}", each.detail) for each in tuned.values())
        notice = [SIMULATED] if device == "simulated" else []
        parts += ["## Tuning", *notice, _table(("Job", "Best, µs", "Change"), rows)]

    def cells(name: str) -> tuple[str, ...]:
        if not (result := results.get(name)):
            return name, statuses[name], "", ""
        findings = _summary(result) or result.message.partition("\n")[0]
        return name, result.status, f"{result.seconds:.1f}", findings

    parts += ["## Cases", _table(("Case", "Result", "Seconds", "Findings"), map(cells, statuses))]
    if records := dict.fromkeys(line for result in listed for line in result.records):
        parts += ["## Tuning records", "\n".join(["```", *records, "```"])]
    (partial := path.with_name(f".{path.name}.partial")).write_text("\n\n".join(parts) + "\n", "utf-8")
    partial.replace(path)
