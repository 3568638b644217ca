"""`infc bench`"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from infc.cli.engine_options import ENGINE_OPTIONS, ENGINE_SECTIONS, open_engine
from infc.cli.options import ANY_PATH, command_with, option, pop_options
from infc.cli.terminal import print_note, print_status, print_table
from infc.errors import InfcError

if TYPE_CHECKING:
    from infc.bench.metrics import BenchMetrics
    from infc.bench.workload import BenchClient, Workload

_MAX_TOKENS = 1 << 20
_COLUMNS = {
    "Streams": "{concurrency}",
    "Output\ntokens/s": "{output_tokens_per_second:,.1f}",
    "Prompt\ntokens/s": "{prompt_tokens_per_second:,.0f}",
    "First token\nms, median": "{first_token_ms_median:,.0f}",
    "\np99": "{first_token_ms_p99:,.0f}",
    "Gap ms,\nmedian": "{gap_ms_median:,.1f}",
    " \np99": "{gap_ms_p99:,.1f}",
    "Cache\nhits": "{cache_hit_rate:.0%}",
    "Drafts\naccepted": "{acceptance_rate:.0%}",
    "Tokens\n/joule": "{output_tokens_per_joule:.2f}",
}


def _token_range(context: click.Context, parameter: click.Parameter, text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]) <= _MAX_TOKENS:
        raise click.BadParameter(f"give a count from 1 to {_MAX_TOKENS:,}, or a range like 100-500.")
    return int(found[1]), int(found[2] or found[1])


@command_with(
    option("-c", "--concurrency", type=click.IntRange(1, 1024), default=8, help="Clients at once."),
    option(
        "--requests",
        type=click.IntRange(1, 1 << 20),
        help="Requests in all.  [default: two for each client, and at least 4]",
    ),
    option(
        "--prompt-tokens",
        default="256",
        callback=_token_range,
        metavar="N[-M]",
        help="The length of each prompt, or a range to draw it from.",
    ),
    option(
        "--output-tokens",
        default="64",
        callback=_token_range,
        metavar="N[-M]",
        help="The length of each answer, or a range to draw it from.",
    ),
    option(
        "--shared-prefix",
        type=click.IntRange(0),
        default=0,
        show_default=False,
        help="The tokens that all prompts start with.",
    ),
    option("--temperature", type=click.FloatRange(0, 100), default=1.0, help="For sampling."),
    option("--seed", default=0, help="The same seed draws the same lengths."),
    option("--sweep", is_flag=True, help="Run 1, 2, 4 and so on up to --concurrency, and plot them."),
    option(
        "--plot",
        type=click.Path(dir_okay=False, path_type=Path),
        help="The sweep's picture.  [default: sweep.png]",
    ),
    option(
        "--profile", is_flag=True, help="Time each kernel of a decode and a prefill step, beside its floor."
    ),
    option("--model", help="The model to ask a server for.  [default: the first that it lists]"),
    option("--api-key", envvar="INFC_API_KEY", help="The key to send to a server.  [default: $INFC_API_KEY]"),
    option(
        "--json",
        "as_json",
        is_flag=True,
        help="Print one JSON line for each concurrency, or for each kernel.",
    ),
    sections=ENGINE_SECTIONS,
)
@click.argument("subject", type=ANY_PATH, metavar="ARTIFACT|URL")
def command(
    subject: str,
    requests: int | None,
    sweep: bool,
    plot: Path | None,
    profile: bool,
    model: str | None,
    api_key: str | None,
    as_json: bool,
    **shape: Any,
) -> None:
    """Measure an artifact, or any OpenAI-compatible server, under a load of random prompts."""
    import asyncio

    from infc.bench.workload import Workload

    engine_options = pop_options(shape, ENGINE_OPTIONS)
    load, is_url = Workload(requests=0, **shape), bool(re.match(r"https?://", subject, re.IGNORECASE))
    if load.shared_prefix > load.prompt_tokens[0]:
        raise click.UsageError(
            "--shared-prefix is part of the prompt, so it cannot be longer than --prompt-tokens."
        )
    if is_url and (flag := _first_given(engine_options)):
        raise click.UsageError(f"{flag} is the server's to choose, so leave it out.")
    if not is_url and re.match(r"[\w.-]+:\d+", subject) and not Path(subject).exists():
        raise InfcError(f"{subject} is not a folder. For a server, write http://{subject}.")
    if profile:
        from infc.cli.profile import OPTIONS, run_profile

        if is_url:
            raise click.UsageError("--profile times an artifact's kernels, so it cannot take a URL.")
        others = "requests", "shared_prefix", "seed", "sweep", "plot", "model", *engine_options
        if flag := _first_given(name for name in others if name not in OPTIONS):
            raise click.UsageError(f"--profile runs no requests, so leave out {flag}.")
        run_profile(subject, load, engine_options, as_json)
        return
    plot = _check_plot(plot, sweep)
    clients = load.concurrency
    levels = [1 << power for power in range((clients - 1).bit_length())] * (sweep or bool(plot)) + [clients]
    loads = [replace(load, concurrency=level, requests=requests or max(4, 2 * level)) for level in levels]
    results = asyncio.run(
        _measure_server(subject, model, api_key, loads)
        if is_url
        else _measure_artifact(subject, engine_options, loads)
    )
    if as_json:
        click.echo("\n".join(json.dumps(asdict(figures)) for figures in results))
    else:
        print_table(_COLUMNS, map(_row, results))
    if plot:
        from infc.bench.plot import plot_sweep

        plot_sweep(results, subject, plot)
        print_status(f"Wrote {plot}.")
    raise SystemExit(1 if any(figures.failed for figures in results) else 0)


def _first_given(names: Iterable[str]) -> str | None:
    """The first of these options that is on the command line, as a flag."""
    source = click.get_current_context().get_parameter_source
    given = (name for name in names if source(name) == ParameterSource.COMMANDLINE)
    return next((f"--{name.replace('_', '-')}" for name in given), None)


def _check_plot(plot: Path | None, sweep: bool) -> Path | None:
    """The file to plot into, checked before the load is run, which may take minutes."""
    if not find_spec("matplotlib"):
        if plot:
            raise InfcError('--plot needs matplotlib. In a clone, run `pip install ".[plot]"`.')
        if sweep:
            print_note('the sweep is only printed. `pip install ".[plot]"` in a clone adds its plot.')
        return None
    plot = plot or (Path("sweep.png") if sweep else None)
    if plot:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InfcError(f"The plot cannot be {plot}. Give --plot a .png, .svg or .pdf.")
        was_there = plot.is_symlink() or plot.exists()
        plot.open("ab").close()
        if not was_there:
            plot.unlink()
    return plot


async def _measure_server(
    url: str, model: str | None, api_key: str | None, loads: list["Workload"]
) -> list["BenchMetrics"]:
    from infc.bench.clients import HttpClient

    is_here = bool(re.match(r"\w+://(localhost|127\.0\.0\.1|\[::1])([:/]|$)", url))
    async with HttpClient.connect(url, model, api_key) as server:
        return await _measure(server, loads, with_energy=is_here)


async def _measure_artifact(
    name: str, engine_options: dict[str, Any], loads: list["Workload"]
) -> list["BenchMetrics"]:
    from infc.bench.clients import InProcessClient
    from infc.runtime.engine import AsyncEngine

    with open_engine(name, **engine_options) as engine:
        if (longest := loads[0].prompt_tokens[1] + loads[0].output_tokens[1]) > engine.max_context:
            raise InfcError(
                f"A request may take {longest:,} tokens, and the context holds {engine.max_context:,}. "
                "Lower --prompt-tokens or --output-tokens."
            )
        # A cluster's other cards would work without being counted.
        on_cards = (
            any(traits.reports_energy for traits in engine.client.device_traits)
            and engine_options["device"] != "simulated"
            and not engine_options["cluster"]
        )
        return await _measure(InProcessClient(AsyncEngine(engine)), loads, with_energy=on_cards)


async def _measure(client: "BenchClient", loads: list["Workload"], with_energy: bool) -> list["BenchMetrics"]:
    from infc.bench.metrics import summarize
    from infc.bench.workload import run_workload

    results = []
    for load in loads:
        print_status(f"Running {load.requests} requests, {load.concurrency} at a time...")
        outcomes, seconds, joules = await run_workload(client, load, with_energy)
        results.append(summarize(outcomes, load.concurrency, seconds, joules))
        if errors := [outcome.error for outcome in outcomes if outcome.error]:
            print_note(f"{len(errors)} requests failed, and are left out. The first said: {errors[0]}")
    return results


def _row(figures: "BenchMetrics") -> Iterator[str]:
    for form in _COLUMNS.values():
        try:
            yield form.format(**asdict(figures))
        except TypeError:  # The figure is None.
            yield "-"
