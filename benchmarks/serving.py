"""Scheduling, caches and speculation on the CPU. Every ratio is between runs that take turns in one process."""

import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

import infc
from harness.models import LARGE, SMALL, keep_option, q5_k_artifact, work_folder
from harness.tables import print_heading, print_spread
from harness.workloads import (
    FORMS,
    LONG,
    TOPICS,
    ChatStreams,
    chat,
    decodes,
    prefills,
    random_tokens,
    seconds,
    speedups,
    tokens,
)
from infc.artifact.reader import Artifact

TO_EDIT = '''def summarize(orders, limit=10):
    """Return the customers who spent the most."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        name = order["customer"].strip().lower()
        price = sum(item["price"] * item["count"] for item in order["items"])
        if order.get("discount"):
            price = price * (1 - order["discount"])
        totals[name] = totals.get(name, 0) + price
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    lines = []
    for name, amount in ranked[:limit]:
        lines.append(f"{name:<20} {amount:>10.2f}")
    lines.append(f"{len(totals)} customers in all")
    return "\\n".join(lines)
'''


def settle(engine: infc.Engine) -> None:
    while engine.statistics().moving:
        time.sleep(0.01)


def long_prompt(artifact: Callable[[str], Path], rounds: int) -> None:
    rates, speeds = [], []
    with infc.Engine(artifact(SMALL)) as engine:
        for _ in range(rounds):
            solo = seconds(engine.generate, tokens(LONG), max_tokens=1)
            with ChatStreams(engine, 4) as streams:
                time.sleep(1)
                rate, taken = streams.beside_long_prompt(engine, 5)
            rates.append(rate)
            speeds.append(solo / taken)
    print_spread("Four streams' rate during a 4,000-token prompt, of their own", rates, "{:.2f}", "0.33")
    print_spread("That prompt's speed, of its solo speed", speeds, "{:.2f}", "0.50")


def restore(artifact: Callable[[str], Path], rounds: int) -> None:
    program = Artifact(artifact(SMALL)).manifest.program
    pool = (LONG // 16 + 2) * program.page_bytes(0, len(program.layers))
    prompt, found = tokens(LONG + 1), defaultdict[str, list[float]](list)

    def first_token(engine: infc.Engine, cached: int) -> float:
        began, answer = time.perf_counter(), engine.generate(prompt, max_tokens=1)
        assert answer.usage.cached_tokens == cached
        return time.perf_counter() - began

    for _ in range(rounds):
        with infc.Engine(artifact(SMALL), kv_memory=pool, ram_cache=3 * pool) as engine:
            engine.generate(tokens(8), max_tokens=1)
            computing = first_token(engine, 0)
            engine.generate(tokens(LONG + 31), max_tokens=1)
            settle(engine)
            found["RAM"].append(computing / first_token(engine, LONG))
            assert engine.statistics().pages_restored == LONG // 16
        for tier, key in ("disk", None), ("encrypted disk", "passphrase"):
            # Beside the artifact, since the temporary folder may be in RAM.
            with tempfile.TemporaryDirectory(dir=artifact(SMALL).parent) as folder:
                with infc.Engine(artifact(SMALL), disk_cache=folder, disk_cache_key=key) as engine:
                    computing = first_token(engine, 0)
                forget_in_page_cache(Path(folder))
                with infc.Engine(artifact(SMALL), disk_cache=folder, disk_cache_key=key) as engine:
                    engine.generate(tokens(8), max_tokens=1)
                    found[tier].append(computing / first_token(engine, LONG))
    for tier, ratios in found.items():
        print_spread(
            f"Restoring 4,000 tokens from {tier}, times recomputing",
            ratios,
            "{:.0f}",
            "20" if tier == "RAM" else "10",
        )


def forget_in_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decode_seconds(engine: infc.Engine, request: dict[str, Any]) -> tuple[float, infc.Completion]:
    """From the first token to the last. Prefill is the same with any speculation."""
    stream = engine.stream(**request | {"tenant": str(random_tokens.random())})
    deltas = [next(stream)]
    return seconds(deltas.extend, stream), infc.Completion.fold(None, deltas)


def speculation(artifact: Callable[[str], Path], rounds: int) -> None:
    edit = (
        f"```python\n{TO_EDIT}```\n\n"
        "Rewrite this function with the variable `totals` renamed to `spending`. Answer with code only."
    )
    library = Path(statistics.__file__).parent
    tasks = (
        "binary search over a sorted list",
        "a class for an LRU cache",
        "reading a CSV file into dictionaries",
    )
    coding = [chat(f"Write Python code for {task}. Answer with code only.", max_tokens=100) for task in tasks]
    prose = [chat(form.format(topic), max_tokens=80) for form, topic in zip(FORMS[:2], TOPICS, strict=False)]
    corpus = sorted(library.glob("*.py"))
    cases: tuple[tuple[str, list[dict[str, Any]], str, dict[str, Any], str], ...] = (
        ("Code edit, n-grams", [chat(edit, max_tokens=300)], LARGE, {}, "2"),
        ("Writing code, n-grams", coding, LARGE, {}, ""),
        (
            "Writing code, n-grams with Python's library as corpus",
            coding,
            LARGE,
            {"ngram_corpus": corpus},
            "",
        ),
        ("Writing code, the 135M as draft", coding, "drafted", {}, ""),
        ("Prose, the 135M as draft", prose, "drafted", {}, ""),
    )
    for what, requests, model, options, goal in cases:
        with (
            infc.Engine(artifact(LARGE), speculate="off") as off,
            infc.Engine(artifact(model), **options) as auto,
        ):
            ratios, answers = [], []
            for _ in range(rounds):
                runs = [(decode_seconds(off, request), decode_seconds(auto, request)) for request in requests]
                assert all(plain[1].token_ids == quick[1].token_ids for plain, quick in runs)
                answers += [quick[1] for _, quick in runs]
                # A model that only copies would flatter n-grams.
                assert not goal or TO_EDIT.replace("totals", "spending") in runs[0][0][1].text
                ratios.append(sum(plain[0] for plain, _ in runs) / sum(quick[0] for _, quick in runs))
        print_spread(f"{what}: decode speed, times `off` ({acceptance(answers)})", ratios, "{:.2f}", goal)


def acceptance(answers: list[infc.Completion]) -> str:
    drafted = sum(answer.usage.drafted_tokens for answer in answers)
    return f"{sum(answer.usage.accepted_tokens for answer in answers)} of {drafted} drafts accepted"


def auto_against_off(artifact: Callable[[str], Path], rounds: int) -> None:
    """The worst case for `auto`: hot sampling, so that few drafts are accepted, with a draft model to tempt it."""
    questions = [form.format(topic) for topic in TOPICS for form in FORMS]
    with infc.Engine(artifact("drafted"), speculate="off") as off, infc.Engine(artifact("drafted")) as auto:
        for streams in 1, 2, 4, 8, 16, 32:
            ratios, answers = [], list[Any]()
            for turn in range(2 * rounds):
                fields = {
                    "max_tokens": max(16, 64 // streams),
                    "temperature": 1.3,
                    "ignore_eos": True,
                    "seed": turn,
                    "tenant": f"{streams}, {turn}",
                }
                requests = [chat(text, **fields) for text in random_tokens.sample(questions, streams)]
                taken = {}
                for engine in (off, auto) if turn % 2 else (auto, off):
                    # The prompts are cached first, so that the time is nearly all decoding.
                    list(engine.generate_batch(request | {"max_tokens": 1} for request in requests))
                    taken[engine] = seconds(answers.extend, engine.generate_batch(requests))
                ratios.append(taken[off] / taken[auto])
            print_spread(
                f"`auto`, times the speed of `off`, {streams} at once ({acceptance(answers)})",
                ratios,
                "{:.2f}",
                "0.95",
            )


def kv_use(artifact: Callable[[str], Path], rounds: int) -> None:
    shares = []
    requests = [
        {
            "prompt": tokens(random_tokens.randint(20, 600)),
            "max_tokens": random_tokens.randint(20, 300),
            "ignore_eos": True,
        }
        for _ in range(64)
    ]
    with infc.Engine(artifact(SMALL)) as engine:
        (thread := threading.Thread(target=list, args=(engine.generate_batch(requests),))).start()
        while thread.is_alive():
            if (now := engine.statistics()).pages_in_use:
                shares.append((now.tokens_in_use, 16 * now.pages_in_use))
            time.sleep(0.1)
    held, room = map(sum, zip(*shares, strict=True))
    print_spread(
        "KV memory in use that holds tokens, 64 mixed requests, over the run", [held / room], "{:.1%}", "95%"
    )
    fullest = max(shares, key=lambda share: share[1])
    print_spread("The same, at the peak", [fullest[0] / fullest[1]], "{:.1%}", "95%")


def host_time(artifact: Callable[[str], Path], rounds: int) -> None:
    """The processor time of the engine's thread. Long contexts are one cached prefix, which steps list in full."""
    for name, model in ("135M", SMALL), ("toy", "toy"):
        with infc.Engine(artifact(model)) as engine:
            for context in 100, 6000:
                engine.generate(prefix := tokens(context), max_tokens=1)
                for streams, goal in (1, "0.3"), (64, "1.5"):
                    times = list(host_milliseconds(engine, prefix, streams, rounds))
                    what = f"Host time a step, ms: {name}, {streams} at once, context of {context:,}"
                    print_spread(what, times, "{:.2f}", goal)


def host_milliseconds(engine: infc.Engine, prefix: list[int], streams: int, rounds: int) -> Iterator[float]:
    steps = 60 if streams == 1 else 12
    with closing(engine.stream(prefix, n=streams, temperature=1.0, ignore_eos=True)) as stream:
        started: set[int] = set()
        while len(started) < streams:
            started.add(next(stream).choice)
        for _ in range(rounds):
            before = engine.statistics()
            for _ in range(steps * streams):
                next(stream)
            after = engine.statistics()
            yield 1000 * (after.host_seconds - before.host_seconds) / (after.steps - before.steps)


def two_stages(artifact: Callable[[str], Path], rounds: int) -> None:
    """One thread on one stage, against one thread on each of two."""
    loads = {"one 2,000-token prompt": lambda: prefills(1, 2000), "16 streams": lambda: decodes(16, 48)}
    with (
        infc.Engine(artifact(SMALL), threads=1, speculate="off") as one,
        infc.Engine(artifact("staged"), threads=2, speculate="off") as two,
    ):
        for what, load in loads.items():
            print_spread(
                f"Two one-thread stages, times one: {what}", speedups(one, two, load, rounds), "{:.2f}"
            )


PARTS = {
    part.__name__: part
    for part in (long_prompt, restore, speculation, auto_against_off, kv_use, host_time, two_stages)
}
BUILDS: dict[str, dict[str, Any]] = {
    SMALL: {"model": SMALL},
    LARGE: {"model": LARGE},
    "drafted": {"model": LARGE, "draft": SMALL},
    "staged": {"model": SMALL, "target": "cpu,cpu", "split": [17, 13]},
    "toy": {"model": 1},
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rounds", default=3, show_default=True)
@keep_option
def main(parts: tuple[str, ...], rounds: int, keep: Path | None) -> None:
    with work_folder(keep, parent=".") as folder:
        print_heading("Figure | Median | Range | Goal")
        for part in parts or PARTS:
            PARTS[part](lambda name: q5_k_artifact(folder / Path(name).name, **BUILDS[name]), rounds)


if __name__ == "__main__":
    main()
