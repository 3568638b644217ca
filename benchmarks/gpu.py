"""Times infc's kernels and an 8B-shaped model on a card, beside PyTorch and the card's measured bandwidth.

It needs no network and no installed infc. `--simulated CARD` rehearses at toy size, and measures nothing.
"""

import json
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import click

from infc.cli.commands.selftest import RUN_OPTIONS, run_plan
from infc.errors import InfcError
from infc.runtime.devices.registry import local_targets
from infc.selftest.plan import SelftestOptions, SelftestPlan
from infc.selftest.report import figures_of, timed_figures
from infc.selftest.results import SelftestResult


def document(title: str, results: list[SelftestResult]) -> dict[str, object]:
    figures = figures_of(results)
    rows = [
        {
            "work": each.work,
            "seconds": each.seconds,
            "bandwidth_share": figures.share(each),
            "pytorch_seconds": figures.peer_seconds(each),
        }
        for each in timed_figures(figures)
    ]
    errors = [{"work": result.name, "error": result.message} for result in results if result.is_bad]
    return {"device": title, "bandwidth": figures.bandwidth, "rows": rows + errors}


@click.command(help=__doc__, params=list(RUN_OPTIONS))
@click.option("--simulated", metavar="CARD", help="Rehearse on this simulated card.")
@click.option("--json", "json_file", type=click.Path(path_type=Path), help="Also write the figures here.")
def main(
    simulated: str | None,
    json_file: Path | None,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    **running: Any,
) -> None:
    try:
        if not simulated and not local_targets():
            raise InfcError("This needs an NVIDIA card. To rehearse, use --simulated rtx4090.")
        device = "simulated" if simulated else "auto"
        plan = SelftestPlan(
            SelftestOptions(device=device, target=simulated, phases=["speed"], only=only, skip=skip)
        )
        title = f"SIMULATED {simulated}: these times say nothing about any GPU"
        if not simulated:
            title = f"{plan.timed_card}, driver for {plan.facts()['Driver']}"
        click.echo(f"{title}.")

        def keep(results: list[SelftestResult]) -> None:
            if json_file:
                json_file.write_text(json.dumps(document(title, results), indent=1))

        run_plan(plan, keep=keep, **running)
    except InfcError as error:
        raise click.UsageError(str(error)) from None


if __name__ == "__main__":
    main()
