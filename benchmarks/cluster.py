"""Stages, replicas and split prefill on a local Ray cluster of two nodes, each bound to one core with one thread.

Every ratio is between runs that take turns. It starts itself again in a network namespace that has only loopback.
"""

import os
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

import infc
import local_cluster
from harness.models import LARGE, SMALL, q5_k_artifact
from harness.script import names_argument
from harness.workloads import (
    LONG,
    Bench,
    ChatStreams,
    decodes,
    prefills,
    print_spread,
    seconds,
    speedups,
    tokens,
)
from infc.runtime.fleet.replica_client import ReplicaClient

BUILDS: dict[str, dict[str, Any]] = {
    "whole": {"model": LARGE},
    "staged": {"model": LARGE, "target": "cpu,cpu"},
    "small": {"model": SMALL},
    "toy": {"model": 2},
    "toy-staged": {"model": 2, "target": "cpu,cpu"},
}


def on_one_node(bench: Bench, name: str) -> infc.Engine:
    """One node's worth, with no Ray."""
    return bench.engine(name, threads=1, speculate="off")


def on_cluster(bench: Bench, name: str, **options: Any) -> infc.Engine:
    return bench.engine(name, cluster=bench.cluster, threads=1, speculate="off", **options)


def against_one_node(bench: Bench, what: str, engine: infc.Engine, goal: str) -> None:
    loads: dict[str, Callable[[], list[dict[str, Any]]]] = {
        "16 streams": lambda: decodes(16, 48),
        "1 stream": lambda: decodes(1, 32),
        "two prompts of 500 tokens": lambda: prefills(2, 500),
    }
    with on_one_node(bench, "whole") as one, engine:
        for each in one, engine:
            list(each.generate_batch(decodes(16, 2)))
        for name, load in loads.items():
            ratios = speedups(one, engine, load, bench.rounds)
            print_spread(f"{what}, times one node: {name}", ratios, goal=goal * (name == "16 streams"))


def stages(bench: Bench) -> None:
    against_one_node(bench, "Two stages", on_cluster(bench, "staged"), "1.5")


def replicas(bench: Bench) -> None:
    against_one_node(bench, "Two replicas", on_cluster(bench, "whole", replicas=2), "1.7")


def prefill(bench: Bench) -> None:
    rates = []
    with (
        on_cluster(bench, "whole", prefill=bench.artifact("whole")) as engine,
        ChatStreams(engine, 4) as streams,
    ):
        time.sleep(5)
        for done in range(1, bench.rounds + 1):
            rates.append(streams.beside_long_prompt(engine, 15)[0])
            assert engine.statistics().page_hits["prefill"] == done * ((LONG - 1) // 16)
    print_spread("Four streams' rate during a 4,000-token prompt, of their own", rates, goal="0.85")


def hit_rate(engine: infc.Engine, seed: int) -> float:
    """Twelve users with two system prompts take five turns each, and six of them talk at once."""
    draw = random.Random(seed)
    systems = [draw.choices(range(1000, 40_000), k=160) for _ in range(2)]
    histories = [systems[user % 2] + draw.choices(range(1000, 40_000), k=200) for user in range(12)]
    cached = prompted = 0

    def turn(history: list[int]) -> infc.Completion:
        history += random.Random(len(history) + history[-1]).choices(range(1000, 40_000), k=24)
        answer = engine.generate(history, max_tokens=8 + history[-1] % 24, ignore_eos=True)
        history += answer.token_ids
        return answer

    with ThreadPoolExecutor(6) as pool:
        for _ in range(5):
            for answer in pool.map(turn, draw.sample(histories, len(histories))):
                cached, prompted = cached + answer.usage.cached_tokens, prompted + answer.usage.prompt_tokens
    return 100 * cached / prompted


def routing(bench: Bench) -> None:
    with on_one_node(bench, "small") as one, on_cluster(bench, "small", replicas=2) as two:
        rates = [(hit_rate(one, seed), hit_rate(two, seed)) for seed in range(bench.rounds)]
        answered = [
            worker.statistics.answered_tokens for worker in two.statistics().workers if worker.statistics
        ]
    print_spread("Percent of prompt tokens from the cache, one replica", [one for one, _ in rates], ".1f")
    print_spread("Points lost by two replicas", [one - two for one, two in rates], ".1f", "5 at most")
    print_spread("The busier replica's share of the answers", [max(answered) / sum(answered)], ".0%")


def overheads(bench: Bench) -> None:
    """What sizing.py builds on. The toy's steps take next to no time, so what is left is the cluster's."""
    with on_one_node(bench, "toy") as one, on_cluster(bench, "toy-staged") as two:
        hops, calls = [], []
        for _ in range(bench.rounds):
            before = two.statistics().host_seconds
            taken = [seconds(list, each.generate_batch(decodes(1, 500))) for each in (one, two)]
            hops.append(1000 * (taken[1] - taken[0]) / 500 / 2)
            calls.append(1000 * (two.statistics().host_seconds - before) / 500 / 2)
    print_spread("Milliseconds that each stage on its own machine adds to a token", hops)
    print_spread("Milliseconds of the engine's thread for each stage and step", calls)
    with on_cluster(bench, "toy", replicas=2) as engine:
        costs = []
        for _ in range(bench.rounds):
            began = time.process_time()
            list(engine.generate_batch(decodes(64, 200)))
            costs.append(1e6 * (time.process_time() - began) / 64 / 200)
    print_spread("Microseconds of the server for each token, at 32 streams a replica", costs, ".0f")
    with on_cluster(bench, "small", prefill=bench.artifact("small")) as engine:
        prompt, speeds = tokens(LONG), []
        engine.generate(prompt, max_tokens=1)
        size = (LONG - 1) // 16 * engine.statistics().stages[0].page_bytes
        assert isinstance(engine.client, ReplicaClient)
        _, prefiller = (each.connection.worker for each in engine.client.supervisors if each.connection)
        for _ in range(bench.rounds):
            state = engine.prepare(prompt, {"max_tokens": 1}, streamed=False)
            result = prefiller.prefill(-1, state.request, state.prompt)
            assert result
            keys = result.keys[: (LONG - 1) // 16]
            began = time.perf_counter()
            while keys:
                keys = keys[len(prefiller.export("pages", keys)) :]
            speeds.append(size / 1e6 / (time.perf_counter() - began))
    print_spread("MB a second that a prefill worker hands over", speeds, ".0f")


PARTS = {part.__name__: part for part in (stages, replicas, prefill, routing, overheads)}


@click.command(help=__doc__)
@names_argument(PARTS)
@click.option("--rounds", default=3, show_default=True)
@click.option("--keep", type=Path, default="build/cluster", show_default=True, help="For the artifacts.")
def main(names: tuple[str, ...], rounds: int, keep: Path) -> None:
    if not local_cluster.is_confined():
        # Nothing can be downloaded in the namespace.
        keep.mkdir(parents=True, exist_ok=True)
        for name, options in BUILDS.items():
            q5_k_artifact(keep / name, **options)
        local_cluster.confine([sys.executable, *sys.argv])
    with local_cluster.LocalCluster() as nodes:
        for name, core in zip(("first", "second"), sorted(os.sched_getaffinity(0)), strict=False):
            nodes.add(name, core)
        Bench(keep, BUILDS, rounds, nodes.address).run(PARTS[name] for name in names)


if __name__ == "__main__":
    main()
