"""`infc serve` under load, on loopback: a soak, the cost of HTTP, and what a refusal does to running streams."""

import asyncio
import io
import json
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

import infc
from harness.endurance import STORY, soak
from harness.models import SMALL, q5_k_artifact
from harness.script import names_argument, spread, work_folder
from harness.traffic import CHAT, CLIENTS, COMPLETIONS, Json, pieces, server_process


async def read_stories(stream: Callable[[Json], AsyncIterator[object]], streams: int) -> float:
    """The seconds that some streams take together."""
    fields = STORY | {"temperature": 1, "max_tokens": 64 if streams > 1 else 200}

    async def read(seed: int) -> None:
        async for _ in stream(fields | {"seed": seed}):
            pass

    began = time.perf_counter()
    await asyncio.gather(*map(read, range(streams)))
    return time.perf_counter() - began


async def overhead(artifact: Path, rounds: int, threads: int) -> None:
    """The same streams from an engine in this process and from a server, in turns. The first round warms them up."""
    async with (
        server_process(artifact, "--threads", threads, "--speculate", "off") as (session, _),
        infc.AsyncEngine(artifact, threads=threads, speculate="off") as engine,
    ):
        sides: dict[str, Callable[[Json], AsyncIterator[object]]] = {
            "engine": lambda fields: engine.stream(**fields),
            "http": lambda fields: pieces(session, CHAT, fields | {"stream": True}),
        }
        for streams in 1, 16, CLIENTS:
            ratios = []
            for number in range(rounds + 1):
                order = sorted(sides, reverse=number % 2 == 1)
                seconds = {side: await read_stories(sides[side], streams) for side in order}
                ratios.append(seconds["engine"] / seconds["http"])
            print(
                f"{streams} streams: HTTP gives {spread(ratios[1:])} of the engine's throughput", flush=True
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
@names_argument(["soak", "overhead", "refusals"])
@click.option("--artifact", type=click.Path(exists=True, path_type=Path), help="In place of SmolLM2-135M.")
@click.option("--requests", default=5000, type=click.IntRange(5), show_default=True)
@click.option("--step-timeout", default=10.0, show_default=True, help="For `soak`. Its pauses are longer.")
@click.option("--patience", default=60.0, show_default=True, help="A request that takes longer has starved.")
@click.option("--rounds", default=7, show_default=True)
@click.option("--threads", default=1, show_default=True, help="For `overhead`. Leave a core for the clients.")
def main(names: tuple[str, ...], artifact: Path | None, rounds: int, threads: int, **soaking: Any) -> None:
    with work_folder(parent=".") as folder:
        artifact = artifact or q5_k_artifact(folder / "smol", SMALL)
        if "overhead" in names:
            asyncio.run(overhead(artifact, rounds, threads))
        if "refusals" in names:
            asyncio.run(refusals(artifact))
        if "soak" in names and (faults := asyncio.run(soak(artifact, folder, **soaking))):
            sys.exit("\n".join(["The soak found faults:", *faults]))


if __name__ == "__main__":
    main()
