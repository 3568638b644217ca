"""`infc selftest`"""

import time
from typing import TYPE_CHECKING

import click

from infc.errors import InfcError

if TYPE_CHECKING:
    from infc.runtime.devices.driver import FoundCard
    from infc.selftest.runner import Drivers, Result


@click.command("selftest")
@click.argument("artifact", required=False)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "simulated"]),
    default="auto",
    help="auto is the cards here, else the CPU.",
)
@click.option("--target", default="rtx3090,rtx5090", show_default=True, help="The cards to simulate.")
@click.option("--quick", is_flag=True, help="One small model only.")
def command(artifact: str | None, device: str, target: str, quick: bool) -> None:
    """Check every kernel, and small models end to end, against the NumPy evaluator. Exits 1 on a wrong result.

    With ARTIFACT, check that artifact's kernels instead. Nothing is downloaded.
    """
    from infc.artifact.reader import Artifact
    from infc.selftest.cases import CASES
    from infc.selftest.runner import check_artifact, check_cases

    began, opened = time.monotonic(), Artifact(artifact) if artifact else None
    if opened and not opened.manifest.cards:
        if device == "simulated":
            raise InfcError("This artifact has no GPU kernels to simulate. Leave out --device.")
        device = "cpu"
    if opened:
        target = ",".join(stage.target for stage in opened.manifest.program.stages)
    found, drivers = _hardware(device, target)
    if opened:
        results = check_artifact(opened, drivers(opened) if drivers else None)
    else:
        real_cards = drivers is not None and device != "simulated"
        cases = [case for case in CASES if real_cards or not case.full_size]
        results = check_cases(cases[:1] if quick else cases, found, drivers)
    findings = [finding for result in results for finding in _print(result).findings]
    failed = sum(not finding.passed for finding in findings)
    real_place = "on the cards" if drivers else "on the CPU"
    place = "on simulated cards, not on a GPU" if device == "simulated" else real_place
    click.echo(
        f"{len(findings) - failed} checks passed and {failed} failed {place}, in {time.monotonic() - began:.0f} s."
    )
    raise SystemExit(1 if failed else 0)


def _hardware(device: str, target: str) -> tuple[list["FoundCard"], "Drivers | None"]:
    from infc.runtime.devices.discovery import open_driver
    from infc.targets.catalog import parse_targets

    if device == "simulated":
        from infc.simulator.driver import SimulatedDriver, simulated_card

        simulated = [simulated_card(slot.card) for slot in parse_targets(target) if slot.card]
        if not simulated:
            raise InfcError("There is no card to simulate. Name one with --target, or use --device cpu.")
        return SimulatedDriver(simulated).cards(), lambda artifact: SimulatedDriver(simulated, [artifact])
    driver = None if device == "cpu" else open_driver()
    return (driver.cards(), lambda artifact: driver) if driver else ([], None)


def _print(result: "Result") -> "Result":
    from infc.runtime.checks import worst_of

    worst = worst_of(result.findings)
    verdict = "ok    " if worst.passed else "FAILED"
    click.echo(f"{verdict} {result.subject}: worst error {worst.error:.1e} of {worst.allowed:.1e} allowed")
    for finding in result.findings:
        if not finding.passed:
            click.echo(
                f"       {finding.kernel}, {finding.rows} rows: {finding.error:.1e} of {finding.allowed:.1e}"
            )
    return result
