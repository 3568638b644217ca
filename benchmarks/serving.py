"""Scheduling, caches and speculation on the CPU. Every ratio is between runs that take turns in one process."""

import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

import infc
from harness.models import LARGE, PROSE, SMALL
from harness.script import keep_option, names_argument, work_folder
from harness.turns import seconds_in_turns
from harness.workloads import (
    FORMS,
    LONG,
    TOPICS,
    Bench,
    ChatStreams,
    chat,
    decodes,
    prefills,
    print_spread,
    random_tokens,
    seconds,
    speedups,
    tokens,
)
from infc.artifact.reader import Artifact
from infc.formats.kv_cache import PAGE_TOKENS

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


def long_prompt(bench: Bench) -> None:
    rates, speeds = [], []
    with bench.engine("small") as engine:
        for _ in range(bench.rounds):
            solo = seconds(engine.generate, tokens(LONG), max_tokens=1)
            with ChatStreams(engine, 4) as streams:
                time.sleep(1)
                rate, taken = streams.beside_long_prompt(engine, 5)
            rates.append(rate)
            speeds.append(solo / taken)
    print_spread("Four streams' rate during a 4,000-token prompt, of their own", rates, goal="0.33")
    print_spread("That prompt's speed, of its solo speed", speeds, goal="0.50")


def restore(bench: Bench) -> None:
    program = Artifact(bench.artifact("small")).manifest.program
    pool = (LONG // 16 + 2) * program.page_bytes(0, len(program.layers))
    prompt, found = tokens(LONG + 1), defaultdict[str, list[float]](list)

    def first_token(engine: infc.Engine, cached: int) -> float:
        began, answer = time.perf_counter(), engine.generate(prompt, max_tokens=1)
        assert answer.usage.cached_tokens == cached
        return time.perf_counter() - began

    for _ in range(bench.rounds):
        with bench.engine("small", kv_memory=pool, ram_cache=3 * pool) as engine:
            engine.generate(tokens(8), max_tokens=1)
            computing = first_token(engine, 0)
            engine.generate(tokens(LONG + 31), max_tokens=1)
            settle(engine)
            found["RAM"].append(computing / first_token(engine, LONG))
            assert engine.statistics().pages_restored == LONG // 16
        for tier, key in ("disk", None), ("encrypted disk", "passphrase"):
            # Beside the artifact, since the temporary folder may be in RAM.
            with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
                with bench.engine("small", disk_cache=folder, disk_cache_key=key) as engine:
                    computing = first_token(engine, 0)
                forget_in_page_cache(Path(folder))
                with bench.engine("small", disk_cache=folder, disk_cache_key=key) as engine:
                    engine.generate(tokens(8), max_tokens=1)
                    found[tier].append(computing / first_token(engine, LONG))
    for tier, ratios in found.items():
        goal = "20" if tier == "RAM" else "10"
        print_spread(f"Restoring 4,000 tokens from {tier}, times recomputing", ratios, ".0f", goal)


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


def speculation(bench: Bench) -> None:
    edit = (
        f"```python\n{TO_EDIT}```\n\n"
        "Rewrite this function with the variable `totals` renamed to `spending`. Answer with code only."
    )
    tasks = (
        "binary search over a sorted list",
        "a class for an LRU cache",
        "reading a CSV file into dictionaries",
    )
    coding = [chat(f"Write Python code for {task}. Answer with code only.", max_tokens=100) for task in tasks]
    prose = [chat(form.format(topic), max_tokens=80) for form, topic in zip(FORMS[:2], TOPICS, strict=False)]
    library = {"ngram_corpus": sorted(Path(statistics.__file__).parent.glob("*.py"))}
    cases: tuple[tuple[str, list[dict[str, Any]], str, dict[str, Any], str], ...] = (
        ("Code edit, n-grams", [chat(edit, max_tokens=300)], "large", {}, "2"),
        ("Writing code, n-grams", coding, "large", {}, ""),
        ("Writing code, n-grams with Python's library as corpus", coding, "large", library, ""),
        ("Writing code, the 135M as draft", coding, "drafted", {}, ""),
        ("Prose, the 135M as draft", prose, "drafted", {}, ""),
    )
    for what, requests, model, options, goal in cases:
        with (
            bench.engine("large", speculate="off") as off,
            bench.engine(model, **options) as auto,
        ):
            ratios, answers = [], []
            for _ in range(bench.rounds):
                runs = [(decode_seconds(off, request), decode_seconds(auto, request)) for request in requests]
                assert all(plain[1].token_ids == quick[1].token_ids for plain, quick in runs)
                answers += [quick[1] for _, quick in runs]
                # A model that only copies would flatter n-grams.
                assert not goal or TO_EDIT.replace("totals", "spending") in runs[0][0][1].text
                ratios.append(sum(plain[0] for plain, _ in runs) / sum(quick[0] for _, quick in runs))
        print_spread(f"{what}: decode speed, times `off` ({acceptance(answers)})", ratios, goal=goal)


def acceptance(answers: list[infc.Completion]) -> str:
    drafted = sum(answer.usage.drafted_tokens for answer in answers)
    return f"{sum(answer.usage.accepted_tokens for answer in answers)} of {drafted} drafts accepted"


def auto_against_off(bench: Bench) -> None:
    """The worst cases for `auto`, in which drafts look better than they are. A second `off` is the control."""
    # With four tokens that are about as likely, every few have been seen before, and seldom with the one that follows.
    few_tokens = {"temperature": 50.0, "top_k": 4, "logit_bias": dict.fromkeys(tokens(4), 100)}
    for what, model, sampling, length in (
        ("1.7B and its draft, at temperature 1.3", "drafted", {"temperature": 1.3}, 12),
        ("135M, almost repeating itself", "small", few_tokens, 48),
    ):
        with ExitStack() as stack:
            engines = [
                stack.enter_context(bench.engine(model, speculate=how)) for how in ("off", "off", "auto")
            ]
            # All but the last token of this prompt stay cached, so that the time is nearly all decoding.
            prompt = engines[0].processor.codec.encode(PROSE[:400])[: PAGE_TOKENS + 1]
            for engine in engines:
                engine.generate(prompt, max_tokens=4, ignore_eos=True)
            for streams in 1, 2, 4, 8, 16, 32:
                request = {"prompt": prompt, "n": streams, "max_tokens": max(length, 4 * length // streams)}
                compare_with_off(f"{what}, {streams} at once", engines, request | sampling, bench.rounds)


def compare_with_off(title: str, engines: list[infc.Engine], request: dict[str, Any], rounds: int) -> None:
    """The engines are `off`, its control and `auto`. Their counts of steps and drafts have no noise."""
    before = [engine.statistics() for engine in engines]
    seeds = (random_tokens.getrandbits(32) for _ in range(rounds))
    times = [seconds_in_turns(engines, request | {"seed": seed, "ignore_eos": True}) for seed in seeds]
    after = [engine.statistics() for engine in engines]

    def count(name: str, index: int = -1) -> Any:
        return getattr(after[index], name) - getattr(before[index], name)

    host = [f"{1000 * count('host_seconds', index) / count('steps', index):.2f}" for index in (-1, 0)]
    counts = (
        f"{count('accepted_tokens')} of {count('drafted_tokens')} drafts accepted, {count('steps')} steps for "
        f"{count('steps', 0)}, {host[0]} ms of host time a step for {host[1]}"
    )
    print_spread(
        f"{title}: `auto`, times `off` ({counts})", [off / auto for off, _, auto in times], goal="0.97"
    )
    print_spread("The control: `off`, times `off`", [off / control for off, control, _ in times], goal="1.00")


def kv_use(bench: Bench) -> None:
    shares, length = [], random_tokens.randint
    requests = [
        {"prompt": tokens(length(20, 600)), "max_tokens": length(20, 300), "ignore_eos": True}
        for _ in range(64)
    ]
    with bench.engine("small") as engine:
        (thread := threading.Thread(target=list, args=(engine.generate_batch(requests),))).start()
        while thread.is_alive():
            if (now := engine.statistics()).pages_in_use:
                shares.append((now.tokens_in_use, 16 * now.pages_in_use))
            time.sleep(0.1)
    held, room = map(sum, zip(*shares, strict=True))
    print_spread("KV memory in use that holds tokens, over 64 mixed requests", [held / room], ".1%", "95%")
    fullest = max(shares, key=lambda share: share[1])
    print_spread("The same, at the peak", [fullest[0] / fullest[1]], ".1%", "95%")


def host_time(bench: Bench) -> None:
    """The processor time of the engine's thread. Long contexts are one cached prefix, which steps list in full."""
    for name, model in ("135M", "small"), ("toy", "toy"):
        with bench.engine(model) as engine:
            for context in 100, 6000:
                engine.generate(prefix := tokens(context), max_tokens=1)
                for streams, goal in (1, "0.3"), (64, "1.5"):
                    times = list(host_milliseconds(engine, prefix, streams, bench.rounds))
                    what = f"Host time a step, ms: {name}, {streams} at once, context of {context:,}"
                    print_spread(what, times, goal=goal)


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


def two_stages(bench: Bench) -> None:
    """One thread on one stage, against one thread on each of two."""
    loads = {"one 2,000-token prompt": lambda: prefills(1, 2000), "16 streams": lambda: decodes(16, 48)}
    with (
        bench.engine("small", threads=1, speculate="off") as one,
        bench.engine("staged", threads=2, speculate="off") as two,
    ):
        for what, load in loads.items():
            print_spread(f"Two one-thread stages, times one: {what}", speedups(one, two, load, bench.rounds))


PARTS = {
    part.__name__: part
    for part in (long_prompt, restore, speculation, auto_against_off, kv_use, host_time, two_stages)
}
BUILDS: dict[str, dict[str, Any]] = {
    "small": {"model": SMALL},
    "large": {"model": LARGE},
    "drafted": {"model": LARGE, "draft": SMALL},
    "staged": {"model": SMALL, "target": "cpu,cpu", "split": [17, 13]},
    "toy": {"model": 1},
}


@click.command(help=__doc__)
@names_argument(PARTS)
@click.option("--rounds", default=3, show_default=True)
@keep_option
def main(names: tuple[str, ...], rounds: int, keep: Path | None) -> None:
    with work_folder(keep, parent=".") as folder:
        Bench(folder, BUILDS, rounds).run(PARTS[name] for name in names)


if __name__ == "__main__":
    main()
