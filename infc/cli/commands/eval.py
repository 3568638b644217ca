"""`infc eval`"""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from infc.cli.build_options import BUILD_OPTIONS, BUILD_SECTION, artifact_for
from infc.cli.engine_options import open_engine, simulated_driver
from infc.cli.options import (
    ANY_PATH,
    THREADS_OPTION,
    WEIGHTS_OPTION,
    ExistingPath,
    command_with,
    device_option,
    engine_device,
    option,
    pop_options,
)
from infc.cli.terminal import print_status, progress_bars


class _Threshold(click.Option):
    """An option that bounds the report's `figure`, which is measured only with the option `needs`."""

    def __init__(self, flag: str, figure: str, needs: str, help: str) -> None:
        self.flag, self.figure, self.needs, self.is_floor = flag, figure, needs, flag.startswith("--min")
        limits = click.FloatRange(0, 1 if self.is_floor else None)
        super().__init__([flag], type=limits, metavar="X", help=help)


_THRESHOLDS = (
    _Threshold("--max-perplexity", "perplexity", "text", "The highest perplexity that passes."),
    _Threshold(
        "--max-perplexity-ratio",
        "perplexity_ratio",
        "reference",
        "The highest perplexity that passes, over the reference's.",
    ),
    _Threshold("--max-kl", "kl", "reference", "The highest mean KL divergence that passes."),
    _Threshold(
        "--max-kl-p99", "kl_p99", "reference", "The highest 99th percentile of KL divergence that passes."
    ),
    _Threshold("--min-top1", "top1", "reference", "The least share of positions with the same best token."),
    _Threshold(
        "--min-canaries", "canaries_passed", "canaries", "The least share that must pass.  [default: 1]"
    ),
)
_FILE = ExistingPath(dir_okay=False, path_type=Path)


@command_with(
    option("--text", type=_FILE, help="UTF-8 text to measure perplexity on."),
    option(
        "--reference",
        type=ANY_PATH,
        metavar="ARTIFACT",
        help="Compare predictions with this artifact's, or this model's.",
    ),
    option("--canaries", type=_FILE, metavar="FILE.jsonl", help="Requests with expected answers."),
    option("--context", type=int, help="Tokens in a chunk, whose second half is scored.  [default: 512]"),
    option("--chunks", type=int, help="Stop after this many chunks.  [default: the whole text]"),
    option("--json", "as_json", is_flag=True, help="Print JSON."),
    option(
        "--reference-device",
        type=click.Choice(["auto", "cpu"]),
        help="Where the reference runs. Give cpu if the cards cannot hold both.",
    ),
    device_option("cpu leaves the cards unused. simulated runs their kernels' PTX on the CPU."),
    THREADS_OPTION,
    WEIGHTS_OPTION,
    sections={"Thresholds": _THRESHOLDS, **BUILD_SECTION},
)
@click.argument("artifact", type=ANY_PATH)
def command(as_json: bool, **options: Any) -> None:
    """Measure an artifact's quality. Exits 1 if it misses a threshold or fails a canary.

    ARTIFACT may also be a model, which is compiled through the build cache.
    """
    if not (options["text"] or options["canaries"]):
        raise click.UsageError("Give --text FILE, --canaries FILE.jsonl, or both.")
    needs = {"reference": "text", "context": "text", "chunks": "text", "reference_device": "reference"}
    for name, needed in (needs | {each.name: each.needs for each in _THRESHOLDS}).items():
        if options[name] is not None and not options[needed]:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --{needed}.")
    if options["canaries"] and options["min_canaries"] is None:
        options["min_canaries"] = 1.0

    report = _measure(**options)
    failures = list(_failures(report, options))
    if as_json:
        # JSON has no NaN.
        finite = {name: None if _is_broken(value) else value for name, value in report.items()}
        click.echo(json.dumps(finite | {"passed": not failures, "failures": failures}, indent=2))
    else:
        click.echo("\n".join(_lines(report)))
    for failure in failures:
        print_status(f"failed: {failure}")
    sys.exit(1 if failures else 0)


def _measure(artifact: str, reference: str | None, device: str, **options: Any) -> dict[str, Any]:
    from infc.evaluation.canaries import CanarySuite
    from infc.evaluation.scoring import evaluate, open_artifacts

    suite = options["canaries"] and CanarySuite.read(options["canaries"])
    building = pop_options(options, BUILD_OPTIONS)
    reference_device = options["reference_device"] or ("auto" if device == "auto" else "cpu")
    report: dict[str, Any] = {}
    outcomes = []
    with ExitStack() as held:
        with progress_bars(at_once=True) as progress:
            paths = [held.enter_context(artifact_for(artifact, device, building, progress))]
            if reference:
                paths.append(held.enter_context(artifact_for(reference, reference_device, {}, progress)))
            opened = open_artifacts(paths, options["weights_from"], progress)[0]
        # These go first, as a mistake in one shows only when it runs, and a text can take hours.
        if suite:
            engine = open_engine(
                str(paths[0]), device, threads=options["threads"], weights_from=opened.weights_from
            )
            with engine, progress_bars() as progress:
                outcomes = suite.run(engine, progress)
        if options["text"]:
            passed_on = {name: options[name] for name in ("context", "chunks", "threads", "weights_from")}
            with progress_bars() as progress:
                figures = evaluate(
                    paths[0],
                    options["text"],
                    reference=paths[1] if reference else None,
                    device=engine_device(device),
                    reference_device=reference_device,
                    driver=simulated_driver(paths[0]) if device == "simulated" else None,
                    progress=progress,
                    **passed_on,
                )
            report |= {name: value for name, value in asdict(figures).items() if value is not None}
    if outcomes:
        report["canaries_passed"] = sum(not each.unmet for each in outcomes) / len(outcomes)
        report["canaries"] = [asdict(each) | {"passed": not each.unmet} for each in outcomes]
    return report


def _is_broken(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _failures(report: dict[str, Any], options: dict[str, Any]) -> Iterator[str]:
    if broken := [name for name, value in report.items() if _is_broken(value)]:
        yield f"{broken[0]} is {report[broken[0]]}, so some logits are NaN or far out of range."
    for each in _THRESHOLDS:
        if (limit := options[each.name]) is not None:
            value = report[each.figure]
            if not (value >= limit if each.is_floor else value <= limit):
                yield f"{each.figure} is {value:.6g}, and {each.flag} is {limit:g}."


def _lines(report: dict[str, Any]) -> Iterator[str]:
    if "perplexity" in report:
        yield "Scored:          {scored_tokens:,} tokens, of {chunks:,} x {context:,}".format(**report)
        yield "Perplexity:      {perplexity:.4f} +/- {perplexity_error:.4f}".format(**report)
    if "kl" in report:
        yield "Reference's:     {reference_perplexity:.4f} (ratio {perplexity_ratio:.4f})".format(**report)
        yield "KL divergence:   {kl:.6f} +/- {kl_error:.6f} (99th percentile {kl_p99:.4f})".format(**report)
        yield "Top-1 agreement: {top1:.2%}".format(**report)
    if canaries := report.get("canaries"):
        failed = [each for each in canaries if not each["passed"]]
        yield f"Canaries:        {len(canaries) - len(failed)} of {len(canaries)} passed"
        for each in failed:
            name = f" ({each['id']!r})" * (each["id"] is not None)
            cut = ", cut at its limit," * (each["finish_reason"] == "length")
            yield f"  line {each['line']}{name}: {each['text']!r}{cut} {' and '.join(each['unmet'])}"
