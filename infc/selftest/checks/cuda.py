"""The cases for what only the CUDA back end does: compiling PTX in the driver, and overlapping launches."""

from collections.abc import Iterator

import numpy as np

from infc.bench.steps import fill_caches, synthetic_step
from infc.formats.kv_cache import pages_for
from infc.runtime.checks.kernels import kernel_functions
from infc.runtime.devices.base import Cleanup
from infc.runtime.devices.cuda.device import CudaDevice, LaunchOptions
from infc.runtime.devices.cuda.driver import CudaError
from infc.runtime.executor.local import LocalExecutor
from infc.runtime.loading.migration import open_artifact
from infc.selftest.checks.kernels import each_check, summarize
from infc.selftest.checks.models import compare_bits
from infc.selftest.fixtures.artifacts import RepeatedLayers, driver_for, open_executor
from infc.selftest.tasks import CaseSkipped, CheckSummary, TaskContext

_CONTEXT, _STREAMS = 150, 16
_OVERLAP_STEPS = (1, 1), (2, 1), (3, 1), (1, 24), (1, _CONTEXT), (5, 1), (_STREAMS, 1)
"""Streams, and the tokens of each."""


def kernels_from_ptx(ctx: TaskContext, ordinal: int) -> Iterator[CheckSummary]:
    """The driver compiles an older card's PTX for this one, which tests code for a card that is not here."""
    artifact = open_artifact(ctx.artifact)
    [target], driver = artifact.manifest.cards, driver_for(ctx, artifact)
    assert driver
    try:
        device = CudaDevice(driver, driver.cards()[ordinal], artifact, target, from_ptx=True)
    except CudaError as error:
        if error.code not in ("CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "CUDA_ERROR_JIT_COMPILER_NOT_FOUND"):
            raise
        raise CaseSkipped("This driver cannot compile their PTX.") from None
    with Cleanup() as held:
        checks = each_check(artifact, device, kernel_functions(artifact), held)
        yield summarize(f"{target} kernels from PTX on {device.name}", (check.check() for check in checks))


def overlap(ctx: TaskContext) -> Iterator[CheckSummary]:
    """Compares overlapped launches with serial ones. A race shows only now and then, so the steps are repeated."""
    artifact = RepeatedLayers(ctx.artifact)
    shapes = _OVERLAP_STEPS if ctx.is_real else _OVERLAP_STEPS[:4]
    steps = [synthetic_step(*shape, _CONTEXT, artifact.manifest.model.vocabulary) for shape in shapes]

    def logits(executor: LocalExecutor) -> list[np.ndarray]:
        for stage in executor.stages:
            fill_caches(stage, _STREAMS * pages_for(_CONTEXT), _STREAMS)
        return [np.array([executor.logits(row) for row in range(len(executor.run(step)))]) for step in steps]

    with open_executor(ctx, artifact, max_batch=_STREAMS, context=_CONTEXT) as executor:
        cards = [stage.device for stage in executor.stages if isinstance(stage.device, CudaDevice)]
        if not any(card.overlaps for card in cards):
            raise CaseSkipped("Launches overlap from sm_90, with a driver for CUDA 12.3.")
        overlapped = {f"run {run + 1}": logits(executor) for run in range(10 if ctx.is_real else 1)}
        for card in cards:
            card.set_launch_options(LaunchOptions(overlap=False))
        yield compare_bits("overlap on against off", logits(executor), overlapped)
