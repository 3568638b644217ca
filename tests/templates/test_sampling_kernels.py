"""The sampling kernels of both back ends against the evaluator, on logits that are hard to choose from."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step, mask_words
from infc.build_cache.store import BuildCache
from infc.compiler.backends.base import BuildContext, TargetJobs, kernels_only_artifact
from infc.compiler.backends.cpu.c_compiler import CCompiler, best_instruction_set
from infc.compiler.backends.cpu.libraries import LibraryBuilder, configure
from infc.compiler.backends.cuda.backend import CudaBackend
from infc.compiler.lowering.kernels import lower
from infc.compiler.options import CompileOptions
from infc.ir.ops.sampling import sample, uniforms
from infc.ir.parser import parse_module
from infc.runtime.checks.kernels import KernelCheck
from infc.runtime.devices.cpu.device import CpuDevice
from infc.runtime.devices.cuda.device import CudaDevice
from infc.simulator.counters import Counters
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import TargetDevice, cards
from infc.templates.triton.launches import jobs_for


def sampling(vocabulary):
    text = f"func sample(%0: f32[S,{vocabulary}]) {{\n%1 = sample(%0) : i32[S]\nreturn %1\n}}"
    return parse_module(text).functions[0]


def device_with(kernel, target, like, folder):
    """A device that has only this kernel."""
    with ThreadPoolExecutor(1) as pool:
        if target == "cpu":
            builder = LibraryBuilder(CCompiler(), BuildCache(), pool)
            kernels = builder.kernels([configure(kernel, {})], folder, [best_instruction_set(wide=True)])()
            return CpuDevice(kernels_only_artifact(like, folder, {"cpu": kernels}), 1)
        card = cards()[target]
        work = TargetJobs(
            TargetDevice(card), [kernel], list(jobs_for(kernel, card)), {}, CompileOptions(candidates=1)
        )
        built = CudaBackend().build([work], folder, BuildContext(BuildCache(), pool))
        artifact = kernels_only_artifact(like, folder, built())
    driver = SimulatedDriver([simulated_card(cards()[target])], [artifact])
    return CudaDevice(driver, driver.cards()[0], artifact, target)


def chosen(function, device, cases):
    step = Step([Chunk(np.zeros(1, np.int32), 0, np.zeros(1, np.int32), how) for _, how in cases])
    logits, tokens = np.stack([row for row, _ in cases]), np.empty(len(cases), np.int32)
    with KernelCheck(function, step, device) as trial:
        device.write(trial.addresses[0], logits)
        trial.run(function.name)
        device.read(trial.addresses[1], tokens)
        device.synchronize()
    assert device.reset_scratch()
    return tokens.tolist()


def mask_of(tokens, vocabulary):
    bits = np.zeros(32 * mask_words(vocabulary), np.uint8)
    bits[tokens] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def hard_cases(vocabulary, seed):
    generator = np.random.default_rng(seed)

    def normal(deviation, mean=0.0):
        return generator.normal(mean, deviation, vocabulary).astype(np.float32)

    def how(temperature, top_k=0, top_p=1.0, min_p=0.0, **others):
        settings = np.float32([temperature, top_p, min_p]).tolist()
        key = tuple(generator.integers(2**32, size=2).tolist())
        return SamplingMetadata(settings[0], top_k, *settings[1:], key, **others)

    def adjusting(tokens):
        penalties, biases = generator.uniform([[0.5], [-2]], [[2], [2]], (2, len(tokens))).astype(np.float32)
        return {"adjusted": tokens.astype(np.int32), "penalties": penalties, "biases": biases}

    peaked, crowded, zeros = normal(2), normal(1), np.where(normal(1) > 0, np.float32(0), np.float32(-0.0))
    peaked[generator.choice(vocabulary, 12, replace=False)] = generator.normal(15, 1, 12)
    crowded[:32] += 14
    rows = [normal(0.02), normal(1, -30), peaked, crowded, normal(1).round(), zeros]
    filters = [
        (0,),
        (1,),
        (0.7, 20, 0.8),
        (1.5, 64, 0.3),
        (1, 0, 0.9),
        (1, 0, 0.02),
        (1, 0, 1e-9),
        (1e-5, 0, 0.5),
        (100, 1),
        (1, 0, 0.5, 0.3),
        (2, 0, 1, 1),
        (1, vocabulary // 40, 0.5),
        (1, vocabulary // 3, 0.5, 0.01),
        (1, vocabulary - 1),
        (1, 2**31 - 1, 0.7),
    ]
    for row in rows:
        for settings in filters:
            yield row, how(*settings)
    for settings in filters[:6]:
        yield peaked, how(*settings, **adjusting(generator.permutation(vocabulary)[: vocabulary // 2]))
        for allowed in [vocabulary - 1], range(40, 50), generator.permutation(vocabulary)[::2]:
            yield (
                peaked,
                how(*settings, **adjusting(np.argsort(-peaked)[:20]), mask=mask_of(allowed, vocabulary)),
            )
    for settings, bad in zip(filters, [np.nan, np.inf, -np.inf, -np.nan, np.inf], strict=False):
        spoiled = normal(1)
        spoiled[generator.integers(1, vocabulary)] = bad
        yield spoiled, how(*settings, mask=mask_of([0], vocabulary))
    for top_k in 0, 100:
        # The likelier a token is, the worse its score, so every draw is dropped until the filter's very edge.
        against = how(1, top_k, 0.4)
        yield np.log(-np.log(uniforms(against.key, vocabulary))).astype(np.float32) / 2, against


@pytest.mark.parametrize(
    ("target", "vocabulary"),
    [
        ("cpu", 1001),
        pytest.param("rtx3090", 1001, marks=pytest.mark.slow),
        pytest.param("h100", 128256, marks=pytest.mark.slow),
        pytest.param("rtx5090", 262144, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param("rtx4090", 50257, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_the_evaluators_tokens_are_chosen_in_any_batch(cpu_artifact, tmp_path, target, vocabulary):
    function, cases = sampling(vocabulary), list(hard_cases(vocabulary, 0))
    expected = [sample(*case) for case in cases]
    with closing(device_with(lower(function, 16), target, Artifact(cpu_artifact), tmp_path)) as device:
        assert chosen(function, device, cases) == expected
        assert chosen(function, device, cases[::-13]) == expected[::-13]


@pytest.mark.slow
def test_usual_settings_load_a_flat_row_a_few_times_over_many_programs(cpu_artifact, tmp_path):
    function, row = sampling(128256), np.random.default_rng(0).normal(0, 0.1, 128256).astype(np.float32)
    with closing(device_with(lower(function, 16), "h100", Artifact(cpu_artifact), tmp_path)) as device:
        for settings in (0,), (0.7, 20, 0.8), (1, 64, 0.95), (0.7, 0, 0.9), (1, 1000, 0.9):
            device.driver.counters = Counters()
            cases = [(row, SamplingMetadata(*settings)._replace(key=(draw, 1))) for draw in range(16)]
            assert chosen(function, device, cases) == [sample(*case) for case in cases]
            # Two passes, and as much again for the settings, which every thread loads.
            assert device.driver.counters.total.bytes_loaded < 5 * len(cases) * row.nbytes
            assert device.driver.counters.total.programs > 100 * len(cases)
