"""Engines in this process, work for them, and ways to time it."""

import random
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import infc
from harness.models import q5_k_artifact
from harness.script import print_heading, print_row, spread

LONG = 4000
TOPICS = "tides", "bread", "chess", "glaciers", "jazz", "bees", "taxes", "volcanoes"
FORMS = (
    "Write a short story about {}.",
    "Explain {} to a child.",
    "List five facts about {}.",
    "Write a poem on {}.",
)
random_tokens = random.Random(0)


@dataclass(frozen=True)
class Bench:
    """What each part of a benchmark is given. Artifacts are compiled into `folder` when they are first needed."""

    folder: Path
    builds: Mapping[str, dict[str, Any]]
    """The arguments of `q5_k_artifact`, by name."""
    rounds: int
    cluster: str | None = None

    def artifact(self, name: str) -> Path:
        return q5_k_artifact(self.folder / name, **self.builds[name])

    def engine(self, name: str, **options: Any) -> infc.Engine:
        return infc.Engine(self.artifact(name), **options)

    def run(self, parts: Iterable[Callable[["Bench"], None]]) -> None:
        print_heading("Figure | Median (least to most) | Goal")
        for part in parts:
            part(self)


def print_spread(title: str, values: Sequence[float], form: str = ".2f", goal: str = "") -> None:
    """A row of the table that `Bench.run` begins."""
    print_row(title, spread(values, form), goal)


def tokens(count: int) -> list[int]:
    return [random_tokens.randrange(1000, 40_000) for _ in range(count)]


def seconds(work: Callable[..., object], *arguments: object, **keywords: object) -> float:
    began = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - began


def chat(text: str, **fields: Any) -> dict[str, Any]:
    """A tenant of its own, so that no run drafts from the answers of an earlier one."""
    return {"messages": [{"role": "user", "content": text}], "tenant": str(random_tokens.random()), **fields}


def decodes(streams: int, length: int) -> list[dict[str, Any]]:
    """Requests with next to no prompt."""
    return [{"prompt": tokens(4), "max_tokens": length, "ignore_eos": True} for _ in range(streams)]


def prefills(count: int, length: int) -> list[dict[str, Any]]:
    """Requests with next to no answer."""
    return [{"prompt": tokens(length), "max_tokens": 1} for _ in range(count)]


def speedups(
    base: infc.Engine, other: infc.Engine, requests: Callable[[], list[dict[str, Any]]], rounds: int
) -> list[float]:
    """How many times as fast `other` is in each round. Each engine gets new requests."""
    return [
        seconds(list, base.generate_batch(requests())) / seconds(list, other.generate_batch(requests()))
        for _ in range(rounds)
    ]


class ChatStreams(ExitStack):
    """Chat streams that go on until the block ends. An answer of 200 tokens is followed by another."""

    def __init__(self, engine: infc.Engine, count: int) -> None:
        super().__init__()
        self.times: list[float] = []
        self._leaving = False
        for topic in TOPICS[:count]:
            (thread := threading.Thread(target=self._talk, args=(engine, topic))).start()
            self.callback(thread.join)
        self.callback(setattr, self, "_leaving", True)

    def _talk(self, engine: infc.Engine, topic: str) -> None:
        request = chat(FORMS[0].format(topic), max_tokens=200, ignore_eos=True, temperature=0.8)
        while not self._leaving:
            with closing(engine.stream(**request)) as stream:
                for _ in stream:
                    self.times.append(time.perf_counter())
                    if self._leaving:
                        break

    def _rate_during(self, work: Callable[[], object]) -> tuple[float, float]:
        before, taken = len(self.times), seconds(work)
        return (len(self.times) - before) / taken, taken

    def beside_long_prompt(self, engine: infc.Engine, idle_seconds: float) -> tuple[float, float]:
        """The streams' rate during a long prompt as a share of their rate around it, and the prompt's seconds."""
        before, _ = self._rate_during(lambda: time.sleep(idle_seconds))
        during, taken = self._rate_during(lambda: engine.generate(tokens(LONG), max_tokens=1))
        after, _ = self._rate_during(lambda: time.sleep(idle_seconds))
        return during / ((before + after) / 2), taken
