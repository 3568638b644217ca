"""Runs every launch under one of compute-sanitizer's tools."""

import math
import os
import shutil
from collections.abc import Iterator

from infc.ir.graph import runs_on_samples
from infc.runtime.checks.kernels import kernel_functions
from infc.runtime.devices.base import Cleanup
from infc.runtime.loading.migration import open_artifact
from infc.selftest.checks.correctness import devices_of, each_trial
from infc.selftest.fixtures.artifacts import driver_at
from infc.selftest.tasks import Check, Skipped, TaskContext

TOOLS = "memcheck", "racecheck", "synccheck", "initcheck"
PREFIX = "========="
"""Of each line that it prints."""
UNSUPPORTED = "Device not supported"


def command_for(tool: str) -> list[str]:
    places = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    if not (program := shutil.which("compute-sanitizer", path=places)):
        raise Skipped("compute-sanitizer is not installed. It comes with the CUDA toolkit.")
    # cuda-bindings asks for functions that a driver may lack, which is no fault of a kernel.
    common = "--report-api-errors no --target-processes application-only --show-backtrace no --print-limit 10"
    # Without padding, a read past one allocation may land in the next.
    return [
        program,
        "--tool",
        tool,
        *common.split(),
        "--error-exitcode",
        "1",
        *["--padding", "512"] * (tool == "memcheck"),
    ]


def kernels(place: TaskContext, layers_only: bool = False) -> Iterator[Check]:
    """Other cases compare the numbers. `layers_only` leaves out the matrices that are as tall as the vocabulary."""
    artifact = open_artifact(place.artifact)
    embedding = {call.kernel for call in artifact.manifest.program.blocks[0].calls}
    functions = [
        each
        for each in kernel_functions(artifact)
        if not (
            layers_only
            and (each.name in embedding or (runs_on_samples(each) and each.ops[0].kind == "linear"))
        )
    ]
    for device in devices_of(artifact, driver_at(place, artifact)):
        count = 0
        with Cleanup() as held:
            for trial in each_trial(artifact, device, functions, held):
                # The tools make a kernel many times slower, so only the case has a limit.
                trial.time_limit, count = math.inf, count + 1
                trial.run(trial.function.name)
        how = "ran" if place.is_real else "ran under the simulator's own checks, with no compute-sanitizer"
        yield Check(f"kernels on {device.name}", count, f"{count} trials {how}")
