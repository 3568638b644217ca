"""Runs one kernel that reads pages, on steps that reach each way of sharing out the work."""

from contextlib import closing, contextmanager

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, Step
from infc.build_cache.store import BuildCache
from infc.compiler.backends.base import kernels_only_artifact
from infc.compiler.backends.cpu.c_compiler import CCompiler, best_instruction_set
from infc.compiler.backends.cpu.libraries import LibraryBuilder, configure
from infc.compiler.backends.cuda.cubins import build, cuda_kernels
from infc.compiler.backends.cuda.triton_pool import TritonPool
from infc.compiler.lowering.kernels import lower
from infc.formats.kv_cache import pages_for
from infc.host.processor import worker_threads
from infc.ir.graph import WINDOW
from infc.ir.ops.attention import attention_in
from infc.runtime.checks.kernels import KernelCheck
from infc.runtime.devices.cpu.device import CpuDevice
from infc.runtime.devices.cuda.device import CudaDevice
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import cards
from infc.templates.triton.launches import jobs_for

CONTEXT = 1200
# Each sequence's new tokens, and where they end.
FEW_TOKENS = (
    [(1, 1200)],
    [(1, 1)],
    # The new tokens lie in two parts of a context.
    [(7, 67), (1, 700), (1, 17)],
    [(16, 16)],
    [(1, 20 * each) for each in range(1, 17)],
)
MANY_TOKENS = (
    [(1, 1200), (17, 50)],
    [(1, 1 + 37 * each % 150) for each in range(19)],
    # More tiles than programs.
    [(2, 2 + 9 * each) for each in range(20)] + [(1, 300), (70, 140)],
)


def step_of(function, spans):
    attention = attention_in(function.ops[0]) or function.ops[0]
    counts = [pages_for(end) for _, end in spans]
    pages = np.split(np.random.default_rng(0).permutation(sum(counts)).astype(np.int32), np.cumsum(counts))
    chunks = []
    for (length, end), own in zip(spans, pages, strict=False):
        freed = max(0, end - length + 1 - attention.attributes.get("window", 0)) // 16
        window = (freed, own[::-1][freed:].copy()) if attention.operands[1].type.axis == WINDOW else None
        chunks.append(Chunk(np.zeros(length, np.int32), end - length, own, window=window))
    return Step(tuple(chunks))


@contextmanager
def on_card(like, folder, function, target, deterministic=False, context=CONTEXT, **wanted):
    """A card of few multiprocessors, so that short contexts are shared out as long ones are."""
    card = cards()[target].model_copy(update={"multiprocessors": 12})

    def nearest(job):
        return max(job.configs, key=lambda config: len(wanted.items() & config.settings.items()))

    with closing(TritonPool(BuildCache())) as triton:
        jobs = jobs_for(lower(function, context), card, deterministic)
        built = [build(job, nearest(job), triton) for job in jobs]
    launches = {function.name: [each.write(folder, each.job.name) for each in built]}
    artifact = kernels_only_artifact(Artifact(like), folder, {card.name: cuda_kernels(built, launches)})
    driver = SimulatedDriver([simulated_card(card)], [artifact])
    with closing(CudaDevice(driver, driver.cards()[0], artifact, card.name)) as device:
        yield device


@contextmanager
def on_cpu(like, folder, *functions):
    with worker_threads() as pool:
        configured = [configure(lower(each, CONTEXT), {}) for each in functions]
        builder = LibraryBuilder(CCompiler(), BuildCache(), pool)
        kernels = builder.kernels(configured, folder, [best_instruction_set(wide=True)])()
    with closing(CpuDevice(kernels_only_artifact(Artifact(like), folder, {"cpu": kernels}), 2)) as device:
        yield device


def assert_right(function, device, steps):
    for spans in steps:
        with KernelCheck(function, step_of(function, spans), device) as trial:
            assert (finding := trial.check()).passed, (spans, finding)
        assert device.reset_scratch()
