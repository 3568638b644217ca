"""Results as text: lines for the terminal, and the one Markdown file that a user can send."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from infc.selftest.reporting.goals import SpeedFigures
from infc.selftest.reporting.results import SelftestResult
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
    "Overlap and carve-out": ("launching",),
    "Sampling": ("sampling",),
    "Attention": ("attention",),
    "Each kernel, with its prologue and epilogue": ("matmul", "kernel"),
}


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
        return [
            figure.work,
            f"{figure.seconds * 1e6:,.1f}",
            f"{share:.0%}" if share else "",
            *ratios,
            *[figure.detail] * details,
        ]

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
    columns, figures = (
        ("passed", "failed", "timed out", "skipped", "cut short", "not run"),
        figures_of(listed),
    )
    parts = [
        f"# infc {DEVICE_PHRASES[device]}",
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items()),
        _table(
            ("Cases", *columns),
            ([phase, *(str(own[each]) for each in columns)] for phase, own in counts.items() if own),
        ),
    ]
    if bad := [result for result in listed if result.is_bad]:
        parts += ["## Failures", *("    " + result_lines(result).replace("\n      ", "\n") for result in bad)]
    if counts["speed"]:
        parts += _speed(figures, device)
    if tuned := {each.work: each for each in figures.of("tuning")}:
        rows = ((each.work, f"{each.seconds * 1e6:,.1f}", each.detail) for each in tuned.values())
        parts += [
            "## Tuning",
            *[SIMULATED] * (device == "simulated"),
            _table(("Job", "Best, µs", "Change"), rows),
        ]

    def cells(name: str) -> tuple[str, ...]:
        if not (result := results.get(name)):
            return name, statuses[name], "", ""
        return (
            name,
            result.status,
            f"{result.seconds:.1f}",
            _summary(result) or result.message.partition("\n")[0],
        )

    parts += ["## Cases", _table(("Case", "Result", "Seconds", "Findings"), map(cells, statuses))]
    if records := dict.fromkeys(line for result in listed for line in result.records):
        parts += ["## Tuning records", "\n".join(["```", *records, "```"])]
    (partial := path.with_name(f".{path.name}.partial")).write_text("\n\n".join(parts) + "\n", "utf-8")
    partial.replace(path)
