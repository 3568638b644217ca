"""`infc serve` under load, on loopback: a soak, the cost of HTTP, and what a refusal does to running streams."""

import asyncio
import io
import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

import infc
from harness.endurance import soak
from harness.models import SMALL, q5_k_artifact, work_folder
from harness.server import server_process
from harness.traffic import CHAT, CLIENTS, COMPLETIONS, Json, pieces


async def overhead(artifact: Path, rounds: int, threads: int) -> None:
    """The same streams from an engine in this process and from a server, in turns."""
    options = "--threads", threads, "--speculate", "off"
    async with (
        server_process(artifact, *options) as (session, _),
        infc.AsyncEngine(artifact, threads=threads, speculate="off") as engine,
    ):

        async def timed(streams: int, over_http: bool) -> float:
            async def read(seed: int) -> None:
                fields: Json = {
                    "messages": [{"role": "user", "content": "Tell a story."}],
                    "seed": seed,
                    "temperature": 1,
                }
                fields |= {"max_tokens": 64 if streams > 1 else 200, "ignore_eos": True}
                async for _ in (
                    pieces(session, CHAT, fields | {"stream": True}) if over_http else engine.stream(**fields)
                ):
                    pass

            began = time.perf_counter()
            await asyncio.gather(*map(read, range(streams)))
            return time.perf_counter() - began

        for streams in 1, 16, CLIENTS:
            ratios = []
            for number in range(rounds + 1):
                seconds = {side: await timed(streams, side) for side in (bool(number % 2), not number % 2)}
                ratios += [seconds[False] / seconds[True]] * bool(number)
            spread = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(
                f"{streams} streams on {threads} threads: HTTP gives {spread} of the engine's throughput",
                flush=True,
            )


async def refusals(artifact: Path) -> None:
    hello = {"messages": [{"role": "user", "content": "Hello"}]}

    def nested(depth: int) -> str:
        return json.dumps(hello)[:-1] + ', "json_schema": ' + '{"items": ' * depth + "{}" + "}" * (depth + 1)

    bodies = {
        "nothing": "",
        "a 10 MB prompt": json.dumps({"messages": [{"role": "user", "content": "some words " * 950_000}]}),
        "a schema 100 deep": nested(100),
        "a schema 100,000 deep": nested(10**5),
    }
    async with server_process(artifact, "--threads", 1, "--speculate", "off") as (session, _):

        async def gaps() -> list[float]:
            body = {"prompt": "Once", "max_tokens": 200, "ignore_eos": True, "stream": True}
            times = [time.perf_counter() async for _ in pieces(session, COMPLETIONS, body)]
            return [later - earlier for earlier, later in pairwise(times)]

        for name, body in bodies.items():
            watching, longest, data = asyncio.create_task(gaps()), 0.0, body.encode()
            for _ in range(5 if body else 0):
                await asyncio.sleep(0.2)
                began = time.perf_counter()
                async with session.post(CHAT, data=io.BytesIO(data)) as response:
                    assert response.status == 400
                longest = max(longest, time.perf_counter() - began)
            found = await watching
            print(
                f"Refusing {name} five times: at most {1000 * longest:.0f} ms. "
                f"A stream's gaps: median {1000 * statistics.median(found):.0f} ms, longest {1000 * max(found):.0f} ms."
            )


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["soak", "overhead", "refusals"]))
@click.option("--artifact", type=click.Path(exists=True, path_type=Path), help="In place of SmolLM2-135M.")
@click.option("--requests", default=5000, type=click.IntRange(5), show_default=True)
@click.option("--step-timeout", default=10.0, show_default=True, help="For `soak`. Its pauses are longer.")
@click.option("--patience", default=60.0, show_default=True, help="A request that takes longer has starved.")
@click.option("--rounds", default=7, show_default=True)
@click.option("--threads", default=1, show_default=True, help="For `overhead`. Leave a core for the clients.")
def main(parts: tuple[str, ...], artifact: Path | None, rounds: int, threads: int, **soaking: Any) -> None:
    with work_folder(parent=".") as folder:
        artifact = artifact or q5_k_artifact(folder / "smol", SMALL)
        if "overhead" in parts or not parts:
            asyncio.run(overhead(artifact, rounds, threads))
        if "refusals" in parts or not parts:
            asyncio.run(refusals(artifact))
        if ("soak" in parts or not parts) and (faults := asyncio.run(soak(artifact, folder, **soaking))):
            sys.exit("\n".join(["The soak found faults:", *faults]))


if __name__ == "__main__":
    main()
