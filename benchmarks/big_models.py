"""The figures of docs/big-models.md: an expert cache's hits, two CPU devices against one, and the planner's estimates.

It needs no GPU.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np

import infc
from harness import routing
from harness.model_shapes import SHAPES
from harness.models import LARGE, q5_k_artifact
from harness.script import keep_option, names_argument, print_heading, print_row, spread, work_folder
from harness.workloads import FORMS, TOPICS
from infc.artifact.reader import Artifact
from infc.cli.summary import summarize

GRANITE, CHOICES = "ibm-granite/granite-3.1-1b-a400m-instruct", 8
QUESTIONS = {
    "chat": [FORMS[index % len(FORMS)].format(topic) for index, topic in enumerate(TOPICS)],
    "code": [
        "Write a Python function that merges overlapping intervals, with tests.",
        "Write a C function that reverses a linked list.",
        "Write an SQL query for the three best customers of each month.",
        "Write a JavaScript class for a cache that drops its oldest entry.",
        "Write a Rust program that counts the words of a file.",
        "Write a Bash script that renames photos by their date.",
        "Write a Go server that answers with the time as JSON.",
        "Write a Java class for a binary search tree.",
    ],
}
ESTIMATES: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("qwen3.5-35b-a3b", "rtx3060,cpu:64GB", {"quant": "q4_k_m"}),
    ("qwen3.8-flash-next", "rtx5080:12GB,cpu:128GB", {"quant": "q2_k", "cpu_cores": 6}),
    ("qwen3-235b-a22b", "rtx4090,cpu:192GB", {"quant": "q4_k", "cpu_cores": 16}),
    ("qwen3.5-27b", "rtx3090+rtx3090", {"quant": "q4_k"}),
    ("qwen3.5-27b", "rtx3090,rtx3090", {"quant": "q4_k"}),
)


def trace_of(kind: str, folder: Path) -> list[np.ndarray]:
    if not (file := folder / f"{kind}.npy").exists():
        if not (artifact := folder / "granite").exists():
            infc.compile(GRANITE, "cpu", artifact, quant="q8_0", max_context=4096)
        np.save(file, routing.record(GRANITE, artifact, QUESTIONS[kind], 256))
    return list(np.load(file))


def hits(folder: Path, rounds: int) -> None:
    print_heading(
        "Text | Steps | Room for | Whole layers | Best fixed set | infc | Best possible | "
        "Misses over whole layers' | Moves a step: infc, best possible"
    )
    for kind in QUESTIONS:
        total = routing.uses(trace := trace_of(kind, folder))
        for name, slots in ("a quarter", trace[0].size // 4), ("half", trace[0].size // 2):
            (own, moved), (best, best_moved) = (
                routing.replay(trace, slots, CHOICES),
                routing.belady(trace, slots),
            )
            misses = routing.whole_layers(trace, slots), routing.best_fixed(trace, slots), own, best
            rates = (f"{1 - each / total:.1%}" for each in misses)
            moves = f"{moved / len(trace):.1f}, {best_moved / len(trace):.1f}"
            print_row(kind, len(trace), name, *rates, f"{own / misses[0]:.2f}", moves)


def decode_rate(engine: infc.Engine) -> float:
    times = [time.perf_counter() for _ in engine.stream("Once", max_tokens=40, ignore_eos=True)]
    return (len(times) - 5) / (times[-1] - times[4])


def joined(folder: Path, rounds: int) -> None:
    """The rounds take turns. Two engines at once show what two cores reach if they never wait for each other."""
    whole, halves = (
        q5_k_artifact(folder / target, LARGE, target, max_context=1024) for target in ("cpu", "cpu+cpu")
    )
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        one, other, both, two = (
            stack.enter_context(infc.Engine(artifact, threads=threads, speculate="off", max_batch=1))
            for artifact, threads in ((whole, 1), (whole, 1), (halves, 2), (whole, 2))
        )
        runs = {
            "cpu, one thread": [one],
            "the same again": [other],
            "cpu+cpu, one thread each": [both],
            "cpu, two threads": [two],
            "two engines of one thread at once, added": [one, other],
        }
        rates: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(rounds):
            for name, engines in runs.items():
                rates[name].append(sum(pool.map(decode_rate, engines)))
    print_heading("One stream of the 1.7B in q5_k | Tokens/s | Over one thread")
    for name, own in rates.items():
        print_row(name, spread(own, ".1f"), spread(np.divide(own, rates["cpu, one thread"]).tolist()))


def estimates(folder: Path, rounds: int) -> None:
    print_heading(
        "Shape | Target | Options | Experts on the card | Estimated tokens/s: one stream | A prompt"
    )
    for name, target, options in ESTIMATES:
        (folder / "config.json").write_text(json.dumps(SHAPES[name]))
        built = infc.compile(
            folder,
            target,
            folder / f"{name}-{target}",
            weights="random",
            max_context=32768,
            candidates=1,
            **options,
        )
        summary = summarize(Artifact(built).manifest)
        speeds = (f"{rate:,.0f}" for rate in summary["estimated_tokens_per_second"].values())
        flags = " ".join(f"--{flag.replace('_', '-')} {value}" for flag, value in options.items())
        print_row(name, target, flags, f"{summary['stages'][0]['cached_experts']:.0%}", *speeds)


PARTS = {part.__name__: part for part in (hits, joined, estimates)}


@click.command(help=__doc__)
@names_argument(PARTS)
@click.option("--rounds", default=7, show_default=True)
@keep_option
def main(names: tuple[str, ...], rounds: int, keep: Path | None) -> None:
    with work_folder(keep) as folder:
        for name in names:
            PARTS[name](folder, rounds)
            print()


if __name__ == "__main__":
    main()
