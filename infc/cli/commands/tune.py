"""`infc tune`"""

from contextlib import closing
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING

import click

from infc.cli.options import ANY_PATH, CACHE_OPTION, command_with, device_option
from infc.cli.terminal import progress_bars
from infc.selftest.fixtures.hardware import find_cards
from infc.utils.paths import resolved

if TYPE_CHECKING:
    from infc.compiler.tuning.search import TuningResult
    from infc.targets.records import TuningRecord


@command_with(
    device_option("auto is the devices that the artifact would run on. simulated is a rehearsal."),
    CACHE_OPTION,
)
@click.argument("artifact", type=ANY_PATH)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="tuning.jsonl",
    show_default=True,
    help="The file to add records to. Jobs that it has are skipped.",
)
@click.option(
    "--candidates",
    type=click.IntRange(1, 256),
    default=8,
    show_default=True,
    help="Configurations to time for each job, and as many again around the winner.",
)
@click.option(
    "--only", multiple=True, metavar="PATTERN", help="Jobs with this in their names. May be repeated."
)
@click.option("--again", is_flag=True, help="Measure jobs that have a record too.")
@click.option("--threads", type=click.IntRange(1, 1024), help="CPU threads.  [default: one for each core]")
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
    from infc.compiler.backends.cpu.c_compiler import CCompiler
    from infc.compiler.backends.cpu.libraries import LibraryBuilder
    from infc.compiler.backends.cuda.triton_pool import TritonPool
    from infc.compiler.tuning.harnesses import CpuHarness, CudaHarness, TuningHarness
    from infc.compiler.tuning.search import tune
    from infc.errors import InfcError
    from infc.host.processor import usable_cores, worker_threads
    from infc.runtime.devices.cuda.discovery import describe_cards
    from infc.runtime.loading.migration import open_artifact
    from infc.targets.catalog import targets_of

    with progress_bars() as progress:
        opened = open_artifact(artifact, (), progress)
    store, simulated = BuildCache(), device == "simulated"
    if resolved(output).is_relative_to(resolved(opened.path)):
        raise InfcError("An artifact is replaced whole when it is compiled again. Give -o a file outside it.")
    slots, wrong, open_jobs = targets_of(opened.manifest), 0, 0
    found, drivers = find_cards(device if opened.manifest.cards or simulated else "cpu", slots)
    with worker_threads() as pool, closing(TritonPool(store)) as triton:
        kinds = {card.name: (real, card) for real, card in reversed(describe_cards(found).items())}
        workshops: list[TuningHarness] = [
            CudaHarness(opened, real, card, drivers, simulated, triton, pool)
            for real, card in reversed(kinds.values())
            if drivers
        ]
        if not workshops or (not simulated and any(slot.card is None for slot in slots)):
            workshops.append(
                CpuHarness(opened, LibraryBuilder(CCompiler(), store, pool), threads or usable_cores())
            )
        for workshop in workshops:
            click.echo(workshop.device.title + ": these times say nothing about any GPU" * simulated)
            click.echo(
                f"{'':7} {'Job':28} {'Tried':>5} {'Estimate, µs':>13} {'Best, µs':>10} {'Ratio':>6}  Change"
            )
            records = [_print(outcome) for outcome in tune(opened, workshop, output, candidates, only, again)]
            wrong += sum(len(record.wrong) for record in records)
            open_jobs += sum(not record.timings for record in records)
            if ratios := [record.gain for record in records if record.gain]:
                click.echo(
                    f"The estimate's choice takes {geometric_mean(ratios):.2f} times the best one's time on average, "
                    f"and {max(ratios):.2f} at worst.\n"
                )
    if wrong:
        click.echo(
            f"{wrong} configurations gave wrong numbers. They are recorded, and will not be used.", err=True
        )
    if open_jobs:
        click.echo(
            f"No configuration of {open_jobs} jobs gave right numbers. The cause may be another job of the same "
            "kernel, so run the command again, and then `infc selftest`.",
            err=True,
        )
    if not simulated:
        click.echo(f"To use the records, compile with --tuning {output}.", err=True)
    raise SystemExit(1 if wrong or open_jobs else 0)


def _print(outcome: "TuningResult") -> "TuningRecord":
    record = outcome.measurement
    cells, notes = (
        "",
        [f"{len(record.wrong)} WRONG"] * bool(record.wrong) + ["(from the file)"] * (not outcome.is_new),
    )
    if not record.timings:
        notes.append("NONE RIGHT")
    else:
        best, ratio = record.ranked()[0], record.gain
        estimated, gain = (f"{ratio * best.seconds * 1e6:,.1f}", f"{ratio:.2f}") if ratio else ("", "")
        cells = f"{estimated:>13} {best.seconds * 1e6:>10,.1f} {gain:>6}"
        notes[:0] = record.changes
    click.echo(
        f"{outcome.done:>3}/{outcome.total:<3} {record.job:28} {record.tried:>5} {cells}  {' '.join(notes)}".rstrip()
    )
    return record
