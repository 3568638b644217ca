"""The cases that run each kernel alone: against the NumPy evaluator, or under one of compute-sanitizer's tools."""

import math
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from infc.artifact.reader import Artifact
from infc.ir.graph import Function, runs_on_samples
from infc.runtime.checks.kernels import CheckResult, KernelCheck, kernel_checks, kernel_functions, worst_of
from infc.runtime.devices.base import Cleanup, Device
from infc.runtime.devices.registry import Driver, select_platform
from infc.runtime.loading.migration import open_artifact
from infc.selftest.fixtures.artifacts import driver_for
from infc.selftest.tasks import CaseSkipped, CheckSummary, TaskContext

SANITIZER_TOOLS = "memcheck", "racecheck", "synccheck", "initcheck"
SANITIZER_PREFIX = "========="
"""Each line that compute-sanitizer prints begins with this."""
SANITIZER_UNSUPPORTED = "Device not supported"


def summarize(subject: str, results: Iterable[CheckResult]) -> CheckSummary:
    worst = worst_of(listed := list(results))
    failures = (
        f"{each.kernel}, {each.rows} rows: {each.error:.1e} of {each.allowed:.1e}"
        for each in listed
        if not each.passed
    )
    summary = f"worst error {worst.error:.1e} of {worst.allowed:.1e} allowed"
    return CheckSummary(subject, len(listed), summary, tuple(failures))


def devices_of(artifact: Artifact, driver: Driver | None) -> Iterator[Device]:
    """The cards that it would run on, or each CPU build that this processor can run. The caller closes them."""
    return select_platform(artifact, "auto" if driver else "cpu", driver).open_all(artifact)


def each_check(
    artifact: Artifact, device: Device, functions: Sequence[Function], held: Cleanup, largest: bool = False
) -> Iterator[KernelCheck]:
    """Each kernel's check at each step size. It logs them, so that a killed process shows where it was."""
    held.enter_context(closing(device))
    for function in (each for each in functions if device.has_kernel(each.name)):
        sizes = device.check_sizes(function.name)
        if largest:
            cards = artifact.manifest.cards.values()
            sizes.append(
                max(each.rows[1] for card in cards for each in card.kernels.get(function.name, ())) - 1
            )
        buffers = held.enter_context(Cleanup())
        for check in kernel_checks(artifact, function, device, sizes, buffers):
            launches = ", ".join(device.launch_names(function.name, check.rows))
            print(f"Running {launches} with {check.rows} rows.", file=sys.stderr, flush=True)
            yield check
        buffers.close()


def check(ctx: TaskContext, part: int = 0, parts: int = 1) -> Iterator[CheckSummary]:
    """Checks every kernel of the artifact, or one of some equal parts of them."""
    artifact = open_artifact(ctx.artifact)
    functions = kernel_functions(artifact)[part::parts]
    for device in devices_of(artifact, driver_for(ctx, artifact)):
        with Cleanup() as held:
            checks = each_check(artifact, device, functions, held, largest=ctx.is_real)
            yield summarize(f"kernels on {device.name}", (check.check() for check in checks))


def sanitizer_command(tool: str) -> list[str]:
    places = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    if not (program := shutil.which("compute-sanitizer", path=places)):
        raise CaseSkipped("compute-sanitizer is not installed. It comes with the CUDA toolkit.")
    # cuda-bindings asks for functions that a driver may lack, which is no fault of a kernel.
    common = "--report-api-errors no --target-processes application-only --show-backtrace no --print-limit 10"
    # Without padding, a read past one allocation may land in the next.
    padding = ["--padding", "512"] if tool == "memcheck" else []
    return [program, "--tool", tool, *common.split(), "--error-exitcode", "1", *padding]


def sanitized(ctx: TaskContext, layers_only: bool = False) -> Iterator[CheckSummary]:
    """Runs every kernel, and compares no numbers. `layers_only` leaves out the embedding and the head's matmul."""
    artifact = open_artifact(ctx.artifact)
    embedding = {call.kernel for call in artifact.manifest.program.blocks[0].calls}

    def is_outside_layers(function: Function) -> bool:
        return function.name in embedding or (runs_on_samples(function) and function.ops[0].kind == "linear")

    functions = [each for each in kernel_functions(artifact) if not (layers_only and is_outside_layers(each))]
    for device in devices_of(artifact, driver_for(ctx, artifact)):
        count = 0
        with Cleanup() as held:
            for check in each_check(artifact, device, functions, held):
                # The tools make a kernel many times slower, so only the case has a limit.
                check.time_limit, count = math.inf, count + 1
                check.run(check.function.name)
        outcome = "ran" if ctx.is_real else "ran under the simulator's own checks, with no compute-sanitizer"
        yield CheckSummary(f"kernels on {device.name}", count, f"{count} trials {outcome}")
