"""Tunes a model's kernels on this machine, and times whole steps with and without the records.

A second copy of the default build is the control: its ratio shows the machine's noise.
"""

import random
import statistics
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import click

import infc
from harness.models import LARGE
from harness.script import print_heading, print_row, work_folder
from harness.workloads import seconds
from infc.artifact.reader import Artifact
from infc.compiler.tuning.timing import step_for
from infc.formats.kv_cache import pages_for
from infc.runtime.loading.loader import load_executor
from infc.templates.jobs import TuningShape

LOADS = {
    "decode, 1 stream": TuningShape(decodes=1, context=256),
    "decode, 16 streams": TuningShape(decodes=16, context=256),
    "prefill of 128 tokens": TuningShape(prompt=128, context=128),
    "128 tokens at a context of 2,048": TuningShape(prompt=128, context=2048),
}


@click.command(help=__doc__)
@click.option("--model", default=LARGE, show_default=True)
@click.option("--quant", default="q5_k", show_default=True)
@click.option("--target", default="cpu", show_default=True, help="auto tunes the cards here.")
@click.option("--rounds", default=21, show_default=True)
@click.option(
    "--records", type=click.Path(path_type=Path), help="A file to keep the records in, or resume from."
)
def main(model: str, quant: str, target: str, rounds: int, records: Path | None) -> None:
    with work_folder() as folder, ExitStack() as held:
        records = records or Path(folder, "tuning.jsonl")
        default = infc.compile(model, target, Path(folder, "default"), quant=quant)
        taken = seconds(subprocess.check_call, [sys.executable, "-m", "infc", "tune", default, "-o", records])
        print(f"Tuning took {taken:.0f} s.\n")
        tuned = infc.compile(model, target, Path(folder, "tuned"), quant=quant, tuning=records)
        manifest = Artifact(default).manifest
        memory = 16 * pages_for(256) * manifest.program.page_bytes(0, len(manifest.program.layers))
        executors = {
            name: held.enter_context(closing(load_executor(Artifact(path), kv_memory=memory)))
            for name, path in (("default", default), ("tuned", tuned), ("control", default))
        }
        print_heading("Work | Default, ms | Tuned, times as fast | Control")
        for work, load in LOADS.items():
            step = step_for(load, manifest.model.max_context, manifest.model.vocabulary)
            times: dict[str, list[float]] = {name: [] for name in executors}
            for _ in range(1 + rounds):
                for name in random.sample(list(executors), len(executors)):
                    # The first step wakes the threads, and lets the last executor's fall asleep.
                    executors[name].run(step_for(TuningShape(decodes=1), 1, 1))
                    times[name].append(seconds(executors[name].run, step))
            cells = []
            for name in "tuned", "control":
                ratios = [base / own for base, own in zip(times["default"][1:], times[name][1:], strict=True)]
                low, middle, high = statistics.quantiles(ratios)
                cells.append(f"{middle:.2f} ({low:.2f} to {high:.2f})")
            print_row(work, f"{statistics.median(times['default']) * 1000:.1f}", *cells)


if __name__ == "__main__":
    main()
