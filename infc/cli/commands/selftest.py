"""`infc selftest`"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from infc.cli.options import ANY_PATH, ExistingPath, command_with, device_option, option
from infc.errors import InfcError
from infc.selftest.tasks import PHASES

if TYPE_CHECKING:
    from infc.selftest.plan import SelftestPlan
    from infc.selftest.results import SelftestResult

_SECONDS = click.FloatRange(0, 1e9, min_open=True)
RUN_OPTIONS = (
    option(
        "--only",
        multiple=True,
        metavar="PATTERN",
        help="Run the cases with this in their names. May be repeated.",
    ),
    option(
        "--skip",
        multiple=True,
        metavar="PATTERN",
        help="Leave out the cases with this in their names. May be repeated.",
    ),
    option("--list", "only_list", is_flag=True, help="Print the chosen cases, and run none."),
    option(
        "-o",
        "--output",
        type=click.Path(file_okay=False, path_type=Path),
        help="A folder for the results and the report. Cases that it has are not run again.",
    ),
    option(
        "--resume",
        type=ExistingPath(path_type=Path),
        help="Also take the results of this folder or results.jsonl, as from another machine.",
    ),
    option("--again", is_flag=True, help="Run cases that have a result too."),
    option("--budget", type=_SECONDS, metavar="SECONDS", help="Stop after this long."),
    option(
        "--case-seconds",
        type=_SECONDS,
        metavar="SECONDS",
        help="Each case's time limit, in place of its own.",
    ),
    option(
        "--jobs",
        type=click.IntRange(0, 256),
        help="Cases at once, where none is timed. 0 stays in this process.  [default: one for each core]",
    ),
)
"""`only` and `skip` choose the cases, and the rest are for `run_plan`."""


@command_with(
    option("--target", help="The cards to simulate.  [default: rtx3090,rtx5090, or a kit's first]"),
    option("--quick", is_flag=True, help="Check one small model only, in this process."),
    option(
        "--phase",
        "phases",
        multiple=True,
        type=click.Choice(PHASES),
        help="The kind of cases to run. May be repeated.  [default: correctness, and in a kit all]",
    ),
    option(
        "--kit",
        type=click.Path(path_type=Path),
        help="An unpacked card kit, whose artifacts are compiled already.",
    ),
    device_option("auto is the cards here, else the CPU. simulated runs the cards' PTX on the CPU."),
    *RUN_OPTIONS,
)
@click.argument("artifact", type=ANY_PATH, required=False)
def command(artifact: str | None, device: str, kit: Path | None, **options: Any) -> None:
    """Check every kernel, and small models end to end, against the NumPy evaluator. Exits 1 on a wrong result.

    With ARTIFACT, check that artifact's kernels instead. Nothing is downloaded.
    """
    from infc.runtime.loading.migration import open_artifact
    from infc.selftest.kit import CardKit
    from infc.selftest.plan import SelftestOptions, SelftestPlan

    opened = open_artifact(artifact) if artifact else None
    if opened and not opened.manifest.cards:
        if device == "simulated":
            raise InfcError("This artifact has no GPU kernels to simulate. Leave out --device.")
        device = "cpu"
    if kit and options["quick"]:
        raise InfcError("A kit has no --quick. Choose its cases with --only, or give it a --budget.")
    choices = {name: options.pop(name) for name in ("target", "quick", "phases", "only", "skip")}
    choices |= {"device": device, "artifact": opened, "kit": kit and CardKit.open(kit)}
    run_plan(SelftestPlan(SelftestOptions(**choices)), **options)


def run_plan(
    plan: "SelftestPlan",
    only_list: bool,
    output: Path | None,
    resume: Path | None,
    again: bool,
    budget: float | None,
    case_seconds: float | None,
    jobs: int | None,
    keep: Callable[[list["SelftestResult"]], None] = lambda results: None,
) -> None:
    """`keep` is given all the results so far, whenever there is a new one."""
    from infc.selftest import report
    from infc.selftest.results import RECORDS, REPORT

    if only_list:
        click.echo("\n".join(task.name for task in plan.tasks))
        return

    def finished(result: "SelftestResult", so_far: list["SelftestResult"]) -> None:
        click.echo(report.result_lines(result))
        keep(so_far)

    began = time.monotonic()
    results = plan.run(plan.limits(jobs, budget, case_seconds), click.echo, finished, output, resume, again)
    keep(results)
    if report.timed_figures(figures := report.figures_of(results)):
        if not output:
            click.echo(f"\n{report.speed_table(figures, report.timed_figures(figures))}")
        click.echo(f"\n{report.SIMULATED if plan.device == 'simulated' else report.goals_table(figures)}\n")
    checks = [check for result in results for check in result.checks]
    wrong = sum(len(check.failures) for check in checks)
    broken = sum(result.is_bad and not any(check.failures for check in result.checks) for result in results)
    statuses = [result.status for result in results]
    click.echo(
        f"{sum(check.count for check in checks) - wrong} checks passed and {wrong + broken} failed "
        f"{report.DEVICE_PHRASES[plan.device]}, in {time.monotonic() - began:.0f} s."
    )
    left = len(plan.tasks) - len(results) + statuses.count("cut short")
    bad = sum(result.is_bad for result in results)
    click.echo(
        f"Of {len(plan.tasks)} cases, {statuses.count('passed')} passed, {bad} failed, "
        f"{statuses.count('skipped')} were skipped and {left} are left"
        f"{', which the same command goes on with' * bool(left and output)}."
    )
    if output:
        records = f", and the tuning records are {output / RECORDS}" * (output / RECORDS).exists()
        click.echo(f"The report is {output / REPORT}{records}.")
    raise SystemExit(1 if wrong or broken else 0)
