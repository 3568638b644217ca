"""A closed-loop workload: a fixed number of clients, each of which sends its next request when its last one ends."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from typing import Protocol

from infc.bench.energy import energy_meter
from infc.errors import InfcError

TokenRange = tuple[int, int]
"""The shortest and the longest length, both included."""


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    prompt_tokens: TokenRange
    output_tokens: TokenRange
    shared_prefix: int
    temperature: float
    seed: int
    """It fixes the lengths."""


@dataclass
class RequestTiming:
    sent: float
    arrivals: list[float] = field(default_factory=list)
    """When each token came, or each chunk from a server that groups them."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    error: str | None = None


class BenchClient(Protocol):
    async def send(self, pieces: list[int], tokens: int, temperature: float, timing: RequestTiming) -> None:
        """Each piece is a random number, which stands for one token of the prompt."""


async def run_workload(
    client: BenchClient, load: Workload, with_energy: bool
) -> tuple[list[RequestTiming], float, float | None]:
    """The timings, and the seconds and joules that they took.

    The words are new each time, or a second run would find the first one's prompts in the cache.
    """
    lengths, words = random.Random(load.seed), random.Random()

    def pieces(count: int) -> list[int]:
        return [words.getrandbits(30) for _ in range(count)]

    # One request first, which loads what is lazy and shows a wrong address at once.
    await client.send(pieces(8), 2, load.temperature, RequestTiming(0))
    prefix = pieces(load.shared_prefix)
    ranges, timings = (load.prompt_tokens, load.output_tokens), []
    pending = ([lengths.randint(*each) for each in ranges] for _ in range(load.requests))

    async def user() -> None:
        for prompt_tokens, output_tokens in pending:
            prompt = prefix + pieces(prompt_tokens - len(prefix))
            timings.append(timing := RequestTiming(time.perf_counter()))
            try:
                await client.send(prompt, output_tokens, load.temperature, timing)
            except InfcError as error:
                timing.error = str(error)

    with energy_meter(with_energy) as joules_used:
        began = time.perf_counter()
        await asyncio.gather(*(user() for _ in range(load.concurrency)))
        seconds, joules = time.perf_counter() - began, joules_used()
    if all(timing.error for timing in timings):
        raise InfcError(f"Every request failed. The first said: {timings[0].error}")
    return timings, seconds, joules
