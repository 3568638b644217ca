"""Counts what a step of an 8B shape asks of a card: launches, programs, copied bytes and the sampler's passes.

It needs no GPU, and says nothing of time. The simulated driver counts every launch but executes only the
sampler's. Exits 1 if the sampler chooses another token than the evaluator does.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import click
import numpy as np

import infc
from harness.script import print_heading, print_row, work_folder
from infc.artifact.reader import Artifact
from infc.artifact.schema.program import KernelCall
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.formats.kv_cache import pages_for
from infc.ir.ops.sampling import sample
from infc.runtime.executor.local import LocalExecutor
from infc.runtime.loading.loader import load_executor
from infc.selftest.fixtures.model_cases import ModelCase
from infc.simulator.contexts import SimulatedStream
from infc.simulator.counters import Counters, KernelCounts
from infc.simulator.driver import SimulatedDriver

LAYERS, CONTEXT, DRAWS = 32, 1000, 16
STEPS = {
    "1 stream": [1],
    "16 streams": [1] * 16,
    "a prompt of 511 beside 1 stream": [1, 511],
}
SAMPLINGS = {
    "greedy": SamplingMetadata(),
    "temperature 0.7": SamplingMetadata(0.7),
    "top-k 20, top-p 0.8": SamplingMetadata(0.7, 20, 0.8),
    "top-p 0.9": SamplingMetadata(0.7, 0, 0.9),
    "top-k 1,000, top-p 0.9": SamplingMetadata(0.7, 1000, 0.9),
}


class CountingDriver(SimulatedDriver):
    """A simulated driver that can count launches without running them."""

    executes = False
    """Whether the launches that are captured from now on will be executed, or only counted."""

    def launch(self, function: int, grid: tuple[int, int, int], *others: Any) -> None:
        def count() -> None:
            self.counters.kernels["skipped"] += KernelCounts(launches=1, programs=math.prod(grid))

        if self.executes:
            super().launch(function, grid, *others)
        else:
            self._find(others[2], SimulatedStream).add(count)

    def take(self) -> Counters:
        taken, self.counters = self.counters, Counters()
        return taken


def step_of(lengths: Sequence[int], how: SamplingMetadata) -> Step:
    """Every stream ends at the same context."""
    pages = np.arange(len(lengths) * pages_for(CONTEXT), dtype=np.int32).reshape(len(lengths), -1)
    pairs = zip(lengths, pages, strict=True)
    return Step([Chunk(np.ones(length, np.int32), CONTEXT - length, own, how) for length, own in pairs])


def count_calls(
    executor: LocalExecutor, driver: CountingDriver, calls: Sequence[KernelCall], rows: int
) -> KernelCounts:
    """With the table of the step before."""
    [stage] = executor.stages
    driver.take()
    with closing(stage.segment(calls)) as segment:
        segment.run(rows)
        stage.device.synchronize()
    return driver.take().total


def print_steps(executor: LocalExecutor, driver: CountingDriver) -> None:
    print_heading(
        f"Step, at a context of {CONTEXT:,} | Launches a layer | Programs a layer | Launches in {LAYERS} layers "
        f"| Programs in {LAYERS} layers | Bytes to the card | Bytes from it"
    )
    layers = executor.program.layers
    for title, lengths in STEPS.items():
        driver.take()
        executor.run(step_of(lengths, SAMPLINGS["top-k 20, top-p 0.8"]))
        whole, more = driver.take(), LAYERS - len(layers)
        layer = count_calls(executor, driver, layers[-1].calls, sum(lengths))
        totals = whole.total.launches + more * layer.launches, whole.total.programs + more * layer.programs
        cells = layer.launches, layer.programs, *totals, whole.bytes_to_device, whole.bytes_to_host
        print_row(title, *(f"{cell:,}" for cell in cells))


def print_sampler(executor: LocalExecutor, driver: CountingDriver) -> bool:
    """A pass is as many bytes loaded from global memory as the row has.

    A word that all threads load, such as the temperature, counts for each. With many small programs, those
    words come to about one pass a launch.
    """
    print()
    print_heading(
        f"Sampling one row, {DRAWS} draws | Launches | Programs | Mean passes | Most passes "
        "| Mean warp instructions a program | Wrong tokens"
    )
    [stage], generator, is_right = executor.stages, np.random.default_rng(0), True
    tokens, logits = stage.outputs
    for title, settings in SAMPLINGS.items():
        draws, wrong, chosen = [], 0, np.empty(1, np.int32)
        for draw in range(DRAWS):
            # From as flat as random weights give, to as peaked as a trained model's.
            row = generator.normal(0, (0.1, 1, 2, 4)[draw % 4], logits.row_bytes // 4).astype(np.float32)
            executor.run(step_of([1], how := settings._replace(key=(draw, 1))))
            stage.device.write(stage.address(logits), row)
            driver.executes = True
            draws.append(count_calls(executor, driver, executor.program.blocks[-1].calls[-1:], 1))
            driver.executes = False
            stage.device.read(stage.address(tokens), chosen)
            stage.device.synchronize()
            wrong += int(chosen[0]) != sample(row, how)
        total, passes = sum(draws, KernelCounts()), [each.bytes_loaded / logits.row_bytes for each in draws]
        counts = total.launches // DRAWS, total.programs // DRAWS
        instructions = f"{total.instructions // total.programs:,}"
        print_row(title, *counts, f"{np.mean(passes):.1f}", f"{max(passes):.1f}", instructions, wrong)
        is_right &= not wrong
    return is_right


@click.command(help=__doc__)
@click.option("--target", default="h100", show_default=True, help="One card.")
@click.option("--quant", default="q5_k", show_default=True)
def main(target: str, quant: str) -> None:
    with work_folder() as folder:
        model = ModelCase("llama", quant, "f16", full_size=True).write_config(folder / "model")
        artifact = Artifact(infc.compile(model, target, folder / "out", quant=quant, weights="random"))
        driver = CountingDriver.for_artifact(artifact)
        options: dict[str, Any] = {"max_batch": 16, "context": pages_for(CONTEXT) * 16, "check": False}
        with closing(load_executor(artifact, driver=driver, **options)) as executor:
            print_steps(executor, driver)
            is_right = print_sampler(executor, driver)
    raise SystemExit(not is_right)


if __name__ == "__main__":
    main()
