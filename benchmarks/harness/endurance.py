"""The soak: ordinary clients of four keys, beside others that flood, stall, read slowly or have been revoked.

The server is also paused, its files are replaced, and in the end its weights are overwritten.
"""

import asyncio
import json
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

import infc
from harness.traffic import (
    CHAT,
    CLIENTS,
    PLAIN_SAMPLING,
    Json,
    KnownRequest,
    known_requests,
    megabytes,
    metrics,
    send_request,
    server_process,
    text_of,
)

ROUNDS, USERS, MAX_BATCH = 5, 4, 96
MAX_GROWTH_MB = 32
"""From the end of the second round to that of the last. The first two fill the caches."""
MAX_SWELLING_MB = 512
"""Above the end of the second round, at any time. Half of it is the uploads that a server holds."""
MAX_UNREAD_TOKENS = 10_000
"""Of 64,000. The kernel's buffers take about 3,000."""
STORY: Json = {"messages": [{"role": "user", "content": "Tell a story."}], "ignore_eos": True, "seed": 1}
WIDE = STORY | PLAIN_SAMPLING | {"temperature": 1.0, "logprobs": True, "top_logprobs": 20}
SLOWLY_READ: Json = WIDE | {"n": 16, "max_tokens": 250}
UNREAD = WIDE | {"n": 64, "max_tokens": 1000, "stream": True}
FLOOD = STORY | {"n": 32, "max_tokens": 1500}
UPLOAD = b" " * (16 << 20)


def write_keys(config: Path, round_number: int) -> None:
    secrets = {name: name for name in ("flood", "stalled", *(f"user-{n}" for n in range(USERS)))}
    # A tenant that repeats an answer gets long drafts, whose logits would first fill their buffers in a late round.
    secrets |= {f"slow-{n}": f"slow-{n}" for n in range(ROUNDS)}
    secrets |= {"changing": f"round-{round_number}", "watcher": "watcher"}
    tables = (f'[keys.{name}]\nkey = "{secret}"\n' for name, secret in secrets.items())
    config.write_text("".join(tables) + "operator = true\n")


def scramble_weights(artifact: Path) -> None:
    """In place, as `cp -r` does."""
    for path in (path for path in (artifact / "weights").rglob("*") if path.is_file()):
        data = path.read_bytes()
        # Whole blocks change places, so the numbers stay finite, and nothing but a check of the files can object.
        cut = len(data) // 2
        path.write_bytes(data[cut:] + data[:cut])


@contextmanager
def replaced(served: Path, other: Path) -> Iterator[None]:
    """In the ways that a server must ride out: its small files are overwritten, and another folder takes its name."""
    for path in (path for path in served.rglob("*") if path.is_file()):
        if path.is_relative_to(served / "weights"):
            path.touch()
        else:
            path.write_bytes(path.read_bytes()[::-1])
    aside = served.rename(served.with_name("aside"))
    other.rename(served)
    try:
        yield
    finally:
        served.rename(other)
        aside.rename(served)


@dataclass
class SoakClients:
    """The clients of one server. `outcomes` counts how their requests ended, and faults are in capitals."""

    session: aiohttp.ClientSession
    process: subprocess.Popen[str]
    known: list[KnownRequest]
    patience: float
    outcomes: Counter[str] = field(default_factory=Counter)
    longest: float = 0.0
    """The seconds of the slowest ordinary request, apart from pauses."""
    paused: float = 0.0

    async def ordinary(self, numbers: Iterable[int]) -> None:
        left = iter(numbers)

        async def client(key: str) -> None:
            for number in left:
                rng, began = random.Random(number), time.monotonic() - self.paused
                request = asyncio.create_task(send_request(self.session, key, rng.choice(self.known), rng))
                while not request.done() and time.monotonic() - self.paused - began < self.patience:
                    await asyncio.wait([request], timeout=1)
                self.longest = max(self.longest, time.monotonic() - self.paused - began)
                try:
                    outcome = f"STARVED: over {self.patience:g} s" if request.cancel() else request.result()
                except aiohttp.ClientError as error:
                    outcome = f"FAILED: {type(error).__name__}"
                self.outcomes[outcome] += 1

        await asyncio.gather(*(client(f"user-{number % USERS}") for number in range(CLIENTS)))

    def post(self, key: str, **options: object) -> aiohttp.client._RequestContextManager:
        return self.session.post(CHAT, headers={"x-api-key": key}, **options)  # type: ignore[arg-type]

    async def warm_up(self) -> None:
        """Buffers take memory once they are first used. These fill a batch with logits, and a step with a prompt."""

        async def ask(body: Json) -> None:
            async with self.post("watcher", json=body, raise_for_status=True) as response:
                await response.read()

        await asyncio.gather(*(ask(WIDE | {"n": MAX_BATCH // 2, "max_tokens": 12}) for _ in range(2)))
        await ask({"messages": [{"role": "user", "content": "a " * 1000}], "max_tokens": 1})

    async def flood(self) -> None:
        """Keeps the batch and the queue full of long answers."""
        while True:
            async with self.post("flood", json=FLOOD) as response:
                self.outcomes["flood refused"] += response.status == 429
            await asyncio.sleep(1)

    async def stall(self) -> None:
        """An upload that never ends."""

        async def body() -> AsyncIterator[bytes]:
            yield UPLOAD
            await asyncio.Event().wait()

        with suppress(aiohttp.ClientError):
            async with self.post("stalled", data=body()) as response:
                self.outcomes["upload refused"] += response.status == 429

    async def read_slowly(self, key: str, response: aiohttp.ClientResponse, expected: list[str]) -> None:
        await self.wait_until_stalled(key)
        texts = [""] * len(expected)
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                texts[event["choices"][0]["index"]] += text_of(CHAT, event)
        self.outcomes["read slowly" if texts == expected else "WRONG: a stream that was read slowly"] += 1

    async def wait_until_stalled(self, key: str, max_seconds: float = 90) -> float:
        """Waits for a key's answers to stop growing, and returns their tokens."""
        before, deadline = -1.0, time.monotonic() + max_seconds
        while (now := (await metrics(self.session, key))["infc_output_tokens_total",]) != before:
            if time.monotonic() > deadline:
                break
            before = now
            await asyncio.sleep(2)
        return now

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(1)
        self.paused += seconds
        self.process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            self.process.send_signal(signal.SIGCONT)

    async def revoke(self, config: Path, number: int) -> None:
        key = f"round-{number}"
        async with self.post(key, json=STORY | {"max_tokens": 1500, "stream": True}) as response:
            write_keys(config, number + 1)
            self.process.send_signal(signal.SIGHUP)
            is_cut = b"invalid_api_key" in await response.read()
        async with self.post(key, json=STORY) as response:
            is_refused = response.status == 401
        self.outcomes["revoked" if is_cut and is_refused else "WRONG: a revoked key worked"] += 1

    async def round(self, number: int, requests: int, config: Path, pause: float, story: list[str]) -> None:
        async with AsyncExitStack() as stack:
            slow = await stack.enter_async_context(
                self.post(f"slow-{number}", json=SLOWLY_READ | {"stream": True})
            )
            before = (await metrics(self.session, "stalled"))["infc_output_tokens_total",]
            await stack.enter_async_context(self.post("stalled", json=UNREAD | {"seed": 100 * number}))
            await self.revoke(config, number)
            flood = [asyncio.create_task(self.flood()) for _ in range(10)]
            uploads = [asyncio.create_task(self.stall()) for _ in range(18)]
            reading = asyncio.create_task(self.read_slowly(f"slow-{number}", slow, story))
            numbers = range(number * requests, (number + 1) * requests)
            await asyncio.gather(self.ordinary(numbers), self.pause(pause))
            for task in *flood, *uploads:
                task.cancel()
            await reading
            is_held = await self.wait_until_stalled("stalled") - before < MAX_UNREAD_TOKENS
            self.outcomes["unread and held" if is_held else "GREW: a stream that was never read"] += 1
        await asyncio.sleep(1)

    def summary(self) -> dict[str, int]:
        return dict(Counter(each.partition(":")[0] for each in self.outcomes.elements()))


def faults_in(outcomes: Counter[str], tolerated: tuple[str, ...] = ()) -> list[str]:
    found = (each for each in outcomes if each[0].isupper() and not each.startswith(tolerated))
    return [f"{each} ({outcomes[each]} times)" for each in found][:10]


async def soak(
    original: Path, scratch: Path, requests: int, step_timeout: float, patience: float
) -> list[str]:
    """Returns the faults that it found."""
    known = known_requests(original, min(160, requests))
    with infc.Engine(original, speculate="off") as engine:
        story = [each.text for each in engine.generate(**SLOWLY_READ).choices or ()]
    artifact, config = shutil.copytree(original, scratch / "served"), scratch / "infc.toml"
    scramble_weights(other := shutil.copytree(original, scratch / "other"))
    write_keys(config, 0)
    options = (
        *("--config", config, "--step-timeout", step_timeout, "--max-batch", MAX_BATCH, "--max-queue", 224),
        *("--kv-memory", "96MB", "--ram-cache", "64MB", "--disk-cache", scratch / "pages"),
        *("--disk-cache-size", "1GB"),
    )
    async with server_process(artifact, *options) as (session, process):
        clients, memory, began = SoakClients(session, process, known, patience), [], time.perf_counter()
        await clients.warm_up()
        for number in range(ROUNDS):
            with replaced(artifact, other):
                await clients.round(number, requests // ROUNDS, config, step_timeout + 1, story)
            memory.append(megabytes(process.pid, "VmRSS"))
        found, peak = await metrics(session, "watcher"), megabytes(process.pid, "VmHWM")
        held, evicted = found["infc_kv_pages", "in_use", "device"], found["infc_kv_evictions_total", "device"]
        print(f"{requests:,} requests in {time.perf_counter() - began:.0f} s: {clients.summary()}")
        print(f"Slowest: {clients.longest:.1f} s. Pages held: {held:.0f}. Pages evicted: {evicted:,.0f}.")
        print(f"Resident MB after each round: {[round(each) for each in memory]}. Peak: {peak:.0f}.")
        checks = {
            "Pages are still held.": not held,
            f"Memory grew by over {MAX_GROWTH_MB} MB.": memory[-1] - memory[1] <= MAX_GROWTH_MB,
            f"Memory swelled by over {MAX_SWELLING_MB} MB.": peak - memory[1] <= MAX_SWELLING_MB,
            "The queue was never full.": clients.outcomes["flood refused"],
            "The uploads never reached their limit.": clients.outcomes["upload refused"],
        }
        faults = faults_in(clients.outcomes)

        # New prompts, so that pages of other weights would reach the disk cache.
        late = SoakClients(session, process, known_requests(original, min(40, requests), "Memo"), patience)
        traffic = asyncio.create_task(late.ordinary(range(4 * CLIENTS)))
        while not (late.outcomes["right"] or traffic.done()):
            await asyncio.sleep(0.01)
        await asyncio.to_thread(scramble_weights, artifact)
        await traffic
        await late.ordinary(range(CLIENTS))
        if not any(each.startswith("FAILED") for each in late.outcomes):
            process.terminate()
        status = await asyncio.to_thread(process.wait, 120)
        print(f"While its weights were overwritten: {late.summary()}, and exit status {status}.")
        checks[f"With its weights overwritten, the server ended with status {status}."] = status in (0, 2)
        faults += faults_in(late.outcomes, tolerated=("FAILED",))
    shutil.copytree(original, artifact, dirs_exist_ok=True)
    async with server_process(artifact, *options) as (session, process):
        again = SoakClients(session, process, late.known, patience)
        await again.ordinary(range(4 * CLIENTS))
        print(f"After a restart on that disk cache: {again.summary()}")
    return faults + faults_in(again.outcomes) + [fault for fault, holds in checks.items() if not holds]
