"""Runs every launch under one of compute-sanitizer's tools."""

import math
import os
import shutil
from collections.abc import Iterator

from infc.ir.graph import runs_on_samples
from infc.runtime.checks.kernels import kernel_functions
from infc.runtime.devices.base import Cleanup
from infc.runtime.loading.migration import open_artifact
from infc.selftest.checks.correctness import devices_of, each_check
from infc.selftest.fixtures.artifacts import driver_for
from infc.selftest.tasks import CaseSkipped, CheckSummary, TaskContext

TOOLS = "memcheck", "racecheck", "synccheck", "initcheck"
PREFIX = "========="
"""Each line that compute-sanitizer prints begins with this."""
UNSUPPORTED = "Device not supported"


def command_for(tool: str) -> list[str]:
    places = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    if not (program := shutil.which("compute-sanitizer", path=places)):
        raise CaseSkipped("compute-sanitizer is not installed. It comes with the CUDA toolkit.")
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


def kernels(ctx: TaskContext, layers_only: bool = False) -> Iterator[CheckSummary]:
    """Runs every kernel, and compares no numbers. `layers_only` leaves out the embedding and the head's matmul."""
    artifact = open_artifact(ctx.artifact)
    embedding = {call.kernel for call in artifact.manifest.program.blocks[0].calls}
    functions = [
        each
        for each in kernel_functions(artifact)
        if not (
            layers_only
            and (each.name in embedding or (runs_on_samples(each) and each.ops[0].kind == "linear"))
        )
    ]
    for device in devices_of(artifact, driver_for(ctx, artifact)):
        count = 0
        with Cleanup() as held:
            for check in each_check(artifact, device, functions, held):
                # The tools make a kernel many times slower, so only the case has a limit.
                check.time_limit, count = math.inf, count + 1
                check.run(check.function.name)
        outcome = "ran" if ctx.is_real else "ran under the simulator's own checks, with no compute-sanitizer"
        yield CheckSummary(f"kernels on {device.name}", count, f"{count} trials {outcome}")
