"""`infc tune`"""

from contextlib import closing
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING

import click

from infc.cli.options import ANY_PATH, CACHE_OPTION, command_with, device_option, option
from infc.cli.terminal import print_status, progress_bars
from infc.errors import InfcError
from infc.selftest.fixtures.hardware import find_cards
from infc.utils.paths import resolved

if TYPE_CHECKING:
    from infc.compiler.tuning.search import TuningResult
    from infc.targets.records import TuningRecord


@command_with(
    option(
        "-o",
        "--output",
        type=click.Path(dir_okay=False, path_type=Path),
        default="tuning.jsonl",
        help="The file to add records to. Jobs that it has are skipped.",
    ),
    option(
        "--candidates",
        type=click.IntRange(1, 256),
        default=8,
        help="Configurations to time for each job, and as many again around the winner.",
    ),
    option(
        "--only", multiple=True, metavar="PATTERN", help="Jobs with this in their names. May be repeated."
    ),
    option("--again", is_flag=True, help="Measure jobs that have a record too."),
    option("--threads", type=click.IntRange(1, 1024), help="CPU threads.  [default: one for each core]"),
    device_option("auto is the devices that the artifact would run on. simulated is a rehearsal."),
    CACHE_OPTION,
)
@click.argument("artifact", type=ANY_PATH)
def command(
    artifact: str,
    output: Path,
    device: str,
    candidates: int,
    only: tuple[str, ...],
    again: bool,
    threads: int | None,
) -> None:
    """Time an artifact's kernels on this machine, for `infc compile --tuning`. Exits 1 if one gives wrong numbers."""
    from infc.build_cache.store import BuildCache
    from infc.compiler.backends.base import BuildContext, TuningOptions
    from infc.compiler.tuning.search import open_harnesses, tune
    from infc.host.processor import worker_threads
    from infc.runtime.loading.migration import open_artifact
    from infc.targets.catalog import targets_of

    with progress_bars() as progress:
        opened = open_artifact(artifact, (), progress)
    store, simulated = BuildCache(), device == "simulated"
    if resolved(output).is_relative_to(resolved(opened.path)):
        raise InfcError("An artifact is replaced whole when it is compiled again. Give -o a file outside it.")
    simulator = find_cards(device, targets_of(opened.manifest))[1] if simulated else None
    options, wrong, open_jobs = TuningOptions(threads, simulator), 0, 0
    with (
        worker_threads() as pool,
        closing(open_harnesses(opened, options, BuildContext(store, pool), device == "cpu")) as harnesses,
    ):
        for harness in harnesses:
            click.echo(harness.device.title + ": these times say nothing about any GPU" * simulated)
            click.echo(
                f"{'':7} {'Job':28} {'Tried':>5} {'Estimate, µs':>13} {'Best, µs':>10} {'Ratio':>6}  Change"
            )
            records = [_print(result) for result in tune(opened, harness, output, candidates, only, again)]
            wrong += sum(len(record.wrong) for record in records)
            open_jobs += sum(not record.timings for record in records)
            if ratios := [record.gain for record in records if record.gain]:
                click.echo(
                    f"The estimate's choice takes {geometric_mean(ratios):.2f} times the best one's time on average, "
                    f"and {max(ratios):.2f} at worst.\n"
                )
    if wrong:
        print_status(f"{wrong} configurations gave wrong numbers. They are recorded, and will not be used.")
    if open_jobs:
        print_status(
            f"No configuration of {open_jobs} jobs gave right numbers. The cause may be another job of the same "
            "kernel, so run the command again, and then `infc selftest`."
        )
    if not simulated:
        print_status(f"To use the records, compile with --tuning {output}.")
    raise SystemExit(1 if wrong or open_jobs else 0)


def _print(result: "TuningResult") -> "TuningRecord":
    record = result.record
    cells = ""
    notes = [f"{len(record.wrong)} WRONG"] * bool(record.wrong) + ["(from the file)"] * (not result.is_new)
    if not record.timings:
        notes.append("NONE RIGHT")
    else:
        best, ratio = record.ranked()[0], record.gain
        estimated, gain = (f"{ratio * best.seconds * 1e6:,.1f}", f"{ratio:.2f}") if ratio else ("", "")
        cells = f"{estimated:>13} {best.seconds * 1e6:>10,.1f} {gain:>6}"
        notes[:0] = record.changes
    click.echo(
        f"{result.done:>3}/{result.total:<3} {record.job:28} {record.tried:>5} {cells}  {' '.join(notes)}".rstrip()
    )
    return record
