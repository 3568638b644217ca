"""Kernels against the evaluator on the CPU and on simulated cards, and their cubins against the cards' limits."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import infc
import support
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.compiler.backends.cuda.cubins import choose_launch
from infc.compiler.backends.cuda.sass import disassemble
from infc.compiler.backends.cuda.triton_pool import TritonPool
from infc.compiler.lowering.kernels import lower
from infc.ir.parser import parse_module
from infc.runtime.checks.kernels import KernelCheck, kernel_functions, random_step
from infc.runtime.devices.cpu.device import CpuDevice
from infc.runtime.devices.cuda.device import CudaDevice
from infc.runtime.loading.loader import load_executor
from infc.selftest.fixtures.model_cases import CASES
from infc.simulator.driver import SimulatedDriver
from infc.targets.catalog import cards
from infc.targets.cuda.cubin import read_cubin
from infc.templates.triton.launches import jobs_for
from support import check_artifact


def assert_all_pass(results):
    findings = [finding for listed in results.values() for finding in listed]
    assert len(findings) > 10
    assert [finding for finding in findings if not finding.passed] == []


def test_both_cpu_builds_match_the_evaluator(cards_artifact):
    results = check_artifact(Artifact(cards_artifact), None)
    assert list(results)[-1] == "cpu (portable)"
    assert_all_pass(results)


@pytest.mark.parametrize("name", ["cards_artifact", "hybrid_artifact", "window_artifact"])
def test_every_array_of_numbers_on_the_stack_states_its_alignment(request, name):
    """Where one does not, GCC 12 may use aligned moves on it that fault, on processors with AVX-512."""
    source = (request.getfixturevalue(name) / "kernels/cpu/kernels.c").read_text()
    functions = re.sub(r"typedef struct \{.*?\}", "", source, flags=re.DOTALL)
    arrays = re.findall(
        r"^ +((?:_Alignas\(64\) )?(?:float|long|char|u?int\w*(?<!s)) [^;=(]*\[.*)", functions, re.M
    )
    assert len(arrays) > 10
    assert [line for line in arrays if not line.startswith("_Alignas")] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "target"),
    [
        (CASES[1], "rtx5090"),
        (CASES[3], "rtx3090"),
        support.exhaustive(CASES[2], "h100"),
        support.exhaustive(CASES[4], "rtx4090"),
        support.exhaustive(CASES[5], "h100"),
    ],
    ids=str,
)
def test_every_format_matches_the_evaluator_on_both_back_ends(tmp_path, case, target):
    model = case.write_config(tmp_path / "model")
    artifact = Artifact(
        infc.compile(
            model, target, tmp_path / "out", quant=case.quant, kv=case.kv, weights="random", candidates=1
        )
    )
    assert_all_pass(check_artifact(artifact, None))
    assert_all_pass(check_artifact(artifact, SimulatedDriver.for_artifact(artifact)))


@pytest.mark.slow
def test_every_row_op_matches_pytorch_on_both_back_ends(checkpoint, fresh_cache, monkeypatch, tmp_path):
    def forward(self, x):
        heads = x.reshape(1, -1, 4, 16)
        odd = torch.cat([heads[..., 5:].cos(), heads[..., :5].sin().clamp(-0.5, 0.6)], -1)
        odd = odd / (odd * odd + 1).log().sum(-1, keepdim=True)
        return odd.reshape(x.shape).tanh() + x.erf()

    folder = checkpoint("llama3")
    monkeypatch.setattr(LlamaMLP, "forward", forward)
    artifact = Artifact(
        support.compile_for_here(folder, "rtx4090", tmp_path / "out", candidates=1, cache_dir=fresh_cache)
    )
    [prompt] = support.sequences(9)
    expected = support.reference_logits(support.random_model(*support.FAMILIES["llama3"]), prompt)[-1]
    for driver in None, SimulatedDriver.for_artifact(artifact):
        with closing(
            load_executor(
                artifact, device="auto" if driver else "cpu", driver=driver, max_batch=1, check=False
            )
        ) as pipeline:
            pipeline.run(next(support.ragged_steps([prompt], 9))[1])
            np.testing.assert_allclose(pipeline.logits(0), expected, atol=2e-2)


@pytest.mark.parametrize(("rows", "scale"), [(1, 1e7), (3, 1e7), (3, 1e-9), (20, 1e7)])
def test_activations_far_beyond_fp16_come_through_a_matmul(cards_artifact, rows, scale):
    artifact = Artifact(cards_artifact)
    [down] = [
        function
        for function in kernel_functions(artifact)
        if function.name == artifact.manifest.program.layers[0].calls[-1].kernel
    ]
    driver = SimulatedDriver.for_artifact(artifact)
    for device in CpuDevice(artifact, 1), CudaDevice(driver, driver.cards()[0], artifact, "rtx3090"):
        with closing(device), KernelCheck(down, random_step(down, rows, 320, 300), device, scale) as trial:
            assert trial.check().passed


def test_each_card_has_cubins_of_its_own_architecture_that_use_tensor_cores(cards_artifact):
    artifact = Artifact(cards_artifact)
    for target, capability in ("rtx3090", 86), ("rtx5090", 120):
        launches = artifact.manifest.cards[target].launches
        assert {read_cubin(artifact.file(launch.cubin).read_bytes()).capability for launch in launches} == {
            capability
        }
        # One of each kind of launch that multiplies.
        for launch in {
            launch.name.split("_")[-1]: launch for launch in launches if "tile_rows" in launch.config
        }.values():
            listing = disassemble(artifact.file(launch.cubin).read_bytes())
            assert re.search(f"(sm_|SM){capability}", listing) and re.search("[HI]MMA", listing), launch.name


def compiled(text, target, folder):
    card, [function] = cards()[target], parse_module(text).functions
    with closing(TritonPool(BuildCache())) as triton, ThreadPoolExecutor(2) as pool:
        chosen = pool.map(
            lambda job: choose_launch(job, triton, 1),
            jobs_for(lower(function, 32768), card, activation_bits=8),
        )
        launches = [built.write(folder, built.job.name) for built in chosen]
    assert all(launch.shared_bytes <= card.shared_bytes_per_block for launch in launches)
    return {launch.name: (folder / launch.cubin).read_bytes() for launch in launches}


@pytest.mark.slow
@pytest.mark.parametrize("target", [*map(support.exhaustive, ["rtx3090", "rtx4090"]), "rtx5090"])
@pytest.mark.parametrize(("width", "kv"), [(256, "fp8"), (512, "f16")])
def test_wide_heads_fit_shared_memory(tmp_path, target, width, kv):
    text = f"""func attention(%0: f32[T,8,{width}], %1: {kv}[P,2,{width}], %2: {kv}[P,2,{width}]) {{
      %3 = paged_attention(%0, %1, %2) <scale=0.05, window=0> : f32[T,8,{width}]
      return %3
    }}"""
    assert len(compiled(text, target, tmp_path)) == 3
