"""`infc serve` on the CPU, taking turns with natively built llama.cpp on one GGUF file. Needs `pip install ".[bench]"`.

infc is timed over HTTP, and llama.cpp through its C API, which spares it the cost of a server.
"""

import asyncio
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import click

import infc
from harness import llama_peer
from harness.models import LARGE, PROSE, SMALL
from harness.script import (
    keep_option,
    names_argument,
    print_heading,
    print_row,
    spread,
    threads_option,
    work_folder,
)
from harness.traffic import COMPLETIONS, megabytes, metrics, pieces, server_process
from infc.artifact.reader import Artifact
from infc.compiler.frontend.registry import local_copy
from infc.host.processor import processor_name
from infc.tokenizer.codec import TextCodec


@dataclass(frozen=True)
class StreamShape:
    """How many streams run at once, and the tokens of each one's prompt and answer."""

    streams: int
    prompt: int
    new: int


USUAL = StreamShape(1, 500, 48), StreamShape(16, 8, 32)
CASES = {
    "q5_k_m": (LARGE, "q5_k_m", USUAL),
    "q4_k_m": (LARGE, "q4_k_m", USUAL),
    "q6_k": (LARGE, "q6_k", USUAL),
    "q8_0": (LARGE, "q8_0", USUAL),
    "135m": (SMALL, "q5_k_m", USUAL),
    "long": (LARGE, "q5_k_m", (StreamShape(1, 4000, 32),)),
}
Arrivals = list[list[float]]
"""For each stream, the seconds from the request to each token."""


def rates(work: StreamShape, arrivals: Arrivals) -> Iterator[tuple[str, float]]:
    """Decoding counts only while every stream decodes."""
    begin, end = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    if work.streams == 1:
        yield f"prefill of {work.prompt:,}", work.prompt / begin
    # A step's tokens arrive one by one, so each stream is timed between tokens of its own.
    inside = ([each for each in times if begin <= each <= end] for times in arrivals)
    name = f"decode after {work.prompt:,}" if work.streams == 1 else f"decode, {work.streams} streams"
    yield name, sum((len(times) - 1) / (times[-1] - times[0]) for times in inside)


async def over_http(session: aiohttp.ClientSession, prompts: list[list[int]], count: int) -> Arrivals:
    async def one(prompt: list[int]) -> list[float]:
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True}
        return [time.perf_counter() - began async for text in pieces(session, COMPLETIONS, body) if text]

    began = time.perf_counter()
    return await asyncio.gather(*map(one, prompts))


def in_process(peer: llama_peer.LlamaCppDecoder, prompts: list[list[int]], count: int) -> Arrivals:
    began = time.perf_counter()
    return [[time.perf_counter() - began for _ in peer.steps(prompts, count)]] * len(prompts)


def gguf_file(model: str, quant: str, folder: Path, threads: int) -> Path:
    wide, narrow = (folder / f"{Path(model).name}-{name}.gguf" for name in ("source", quant))
    if not narrow.exists():
        if not wide.exists():
            llama_peer.write_gguf(local_copy(model, with_weights=True), wide)
        llama_peer.quantize(wide, narrow, quant, threads, pure=False)
    return narrow


async def spare_megabytes(session: aiohttp.ClientSession, process: int, artifact: Path) -> float:
    """The server's peak, less its weights and the pages that hold tokens."""
    program, figures = Artifact(artifact).manifest.program, await metrics(session)
    pages = sum(figures["infc_kv_pages", state, "device"] for state in ("in_use", "cached"))
    layers = 0, len(program.layers)
    needed = program.weight_bytes(*layers) + pages * program.page_bytes(*layers)
    return megabytes(process, "VmHWM") - needed / 2**20


async def compare(
    file: Path, artifact: Path, works: tuple[StreamShape, ...], rounds: int, threads: int
) -> tuple[dict[str, dict[str, list[float]]], float]:
    """Each round's rate, by the work and the engine, and the server's spare megabytes."""
    generator, text = random.Random(0), TextCodec(Artifact(artifact)).encode(PROSE)
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    async with server_process(artifact, "--speculate", "off", "--threads", threads) as (session, process):
        for work in works:
            context = work.prompt + work.new
            with closing(llama_peer.LlamaCppDecoder(file, threads, work.streams, context)) as peer:
                await over_http(session, [[1000] * 8], 4)
                in_process(peer, [[1000] * 8], 4)
                for number in range(rounds):
                    # New prompts each time, so that no page is a cache hit.
                    starts = generator.sample(range(len(text) - work.prompt), work.streams)
                    prompts = [text[start : start + work.prompt] for start in starts]
                    for side in sorted(("infc", "llama.cpp"), reverse=number % 2 == 1):
                        arrivals = (
                            await over_http(session, prompts, work.new)
                            if side == "infc"
                            else await asyncio.to_thread(in_process, peer, prompts, work.new)
                        )
                        for name, rate in rates(work, arrivals):
                            found[name][side].append(rate)
        return found, await spare_megabytes(session, process.pid, artifact)


def print_title(rounds: int, threads: int) -> None:
    print(f"{processor_name()}, {threads} threads. Tokens per second: medians of {rounds} rounds.")
    print_heading("Model | File | Work | infc | llama.cpp | Ratio (least to most) | Other MB")


def print_rows(
    model: str, quant: str, file: Path, works: tuple[StreamShape, ...], rounds: int, threads: int
) -> float:
    """Returns the lowest of the median ratios."""
    with work_folder() as folder:
        artifact = infc.compile(file, "cpu", folder / "artifact")
        found, spare = asyncio.run(compare(file, artifact, works, rounds, threads))
    middles = []
    for work, sides in found.items():
        ours, theirs = sides["infc"], sides["llama.cpp"]
        ratios = [left / right for left, right in zip(ours, theirs, strict=True)]
        middles.append(statistics.median(ratios))
        medians = " | ".join(f"{statistics.median(each):.1f}" for each in (ours, theirs))
        print_row(model, quant.upper(), work, medians, spread(ratios), f"{spare:.0f}")
    return min(middles)


@click.command(help=__doc__)
@names_argument(CASES)
@click.option("--rounds", default=5, show_default=True)
@threads_option
@keep_option
def main(names: tuple[str, ...], rounds: int, threads: int, keep: Path | None) -> None:
    print_title(rounds, threads)
    for model, quant, works in map(CASES.__getitem__, names):
        with work_folder(keep) as folder:
            file = gguf_file(model, quant, folder, threads)
            print_rows(Path(model).name.split("-")[1], quant, file, works, rounds, threads)


if __name__ == "__main__":
    main()
