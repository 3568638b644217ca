"""`infc bench --profile`"""

import json
from contextlib import closing
from dataclasses import asdict
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import click

from infc.artifact.step import MAX_SEQUENCES
from infc.bench.profile import KernelTime, profile
from infc.bench.steps import synthetic_step
from infc.bench.workload import Workload
from infc.cli.build_options import BUILD_OPTIONS, artifact_for
from infc.cli.engine_options import simulated_driver
from infc.cli.options import engine_device, pop_options
from infc.cli.terminal import print_table, progress_bars
from infc.errors import InfcError
from infc.formats.kv_cache import pages_for
from infc.runtime.loading.loader import load_executor
from infc.runtime.loading.migration import open_artifact

OPTIONS = "device", "threads", "weights_from", *(option.name for option in BUILD_OPTIONS)
"""The engine's options that bear on kernels."""
_COLUMNS = "Kernel", "Calls", "ms", "Share", "MB", "G multiply-adds", "Floor ms", "Set by", "Floor/time"


def run_profile(name: str, load: Workload, options: dict[str, Any], as_json: bool) -> None:
    """Print the kernels' times in a decode step halfway through the answers, and in a prompt's last chunk."""
    streams, prompt, device = load.concurrency, sum(load.prompt_tokens) // 2, options["device"]
    context = prompt + max(1, sum(load.output_tokens) // 4)
    if streams > MAX_SEQUENCES:
        raise InfcError(f"A step holds at most {MAX_SEQUENCES} streams. Lower --concurrency.")
    building = pop_options(options, BUILD_OPTIONS)
    with progress_bars() as progress, artifact_for(name, device, building, progress) as folder:
        artifact = open_artifact(folder, options["weights_from"], progress)
        if context > (model := artifact.manifest.model).max_context:
            raise InfcError(
                f"A step would reach {context:,} tokens, and the context holds {model.max_context:,}. "
                "Lower --prompt-tokens or --output-tokens."
            )
        executor = load_executor(
            artifact,
            device=engine_device(device),
            driver=simulated_driver(folder) if device == "simulated" else None,
            threads=options["threads"],
            max_batch=streams,
            context=context,
            overlap=options["overlap"],
            progress=progress,
        )
    with closing(executor):
        if executor.pages < streams * pages_for(context):
            raise InfcError("The KV memory does not hold this load. Lower --concurrency or --prompt-tokens.")
        chunk = min(prompt, executor.step_tokens)
        step_of = partial(synthetic_step, vocabulary=model.vocabulary, temperature=load.temperature)
        steps = {
            f"Decode of {streams} at a context of {context:,}": step_of(streams, 1, context),
            f"Prefill of {chunk:,} up to a context of {prompt:,}": step_of(1, chunk, prompt),
        }
        times = list(profile(artifact, executor, steps, rounds=1 if device == "simulated" else 3))
    if as_json:
        click.echo("\n".join(json.dumps(asdict(each)) for each in times))
        return
    for (step, stage, rank, where), own in groupby(times, attrgetter("step", "stage", "rank", "device")):
        listed = list(own)
        total = sum(each.seconds for each in listed)
        click.echo(f"{step}, stage {stage}{f', rank {rank}' * bool(rank)} on {where}: {1000 * total:,.2f} ms")
        print_table(_COLUMNS, [_cells(each, total) for each in listed])


def _cells(time: KernelTime, total: float) -> list[str]:
    floor = time.floor_seconds
    return [
        time.what,
        str(time.calls),
        f"{1000 * time.seconds:,.3f}",
        f"{time.seconds / total:.0%}",
        f"{time.bytes / 1e6:,.1f}",
        f"{time.multiply_adds / 1e9:,.2f}",
        *((f"{1000 * floor:,.3f}", str(time.limit), f"{floor / time.seconds:.0%}") if floor else "---"),
    ]
