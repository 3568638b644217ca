"""The disassembly of an 8B shape's kernels, on four architectures. `make audit` reads all that this samples."""

from contextlib import closing
from dataclasses import replace

import pytest

import support
from harness.audit import audit
from infc.artifact.layout import KERNEL_IR
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.compiler.backends.cuda import cubins
from infc.compiler.backends.cuda.triton_pool import CompileRequest, TritonPool
from infc.compiler.lowering.kernels import lower
from infc.compiler.options import DEFAULT_CANDIDATES
from infc.ir.parser import parse_module
from infc.selftest.fixtures.model_cases import ModelCase
from infc.targets.catalog import cards
from infc.templates.triton.launches import jobs_for

pytestmark = pytest.mark.slow
TARGETS = "rtx3090", "rtx4090", "h100", "rtx5090"


@pytest.fixture(scope="module")
def layer(once, shared):
    """`layer(quant, kv)` is the kernels of one layer, in the order that they run."""

    def build(folder):
        model = ModelCase("llama", "q4_k", "fp8", {"num_hidden_layers": 1}, full_size=True)
        support.compile_for_here(
            model.write_config(shared / "8b-model"), "cpu", folder, quant="q4_k", kv="fp8", weights="random"
        )

    artifact = Artifact(once("8b", build))

    def kernels(quant="q4_k", kv="fp8"):
        text = artifact.file(KERNEL_IR).read_text().replace("fp8[", f"{kv}[").replace("q4_k[", f"{quant}[")
        functions = {each.name: each for each in parse_module(text).functions}
        return [lower(functions[call.kernel], 8192) for call in artifact.manifest.program.layers[0].calls]

    return kernels


@pytest.fixture(scope="module")
def triton():
    with closing(TritonPool(BuildCache())) as pool:
        yield pool


def job_of(kernel, target, part, bits=8):
    return next(job for job in jobs_for(kernel, cards()[target], activation_bits=bits) if job.part == part)


def report(built, folder):
    return audit(built.job.kernel, built.write(folder, "launch"), built.compiled.cubin, built.job.card)


@pytest.mark.parametrize("target", TARGETS)
def test_a_layer_decodes_in_five_launches(layer, target):
    jobs = [job for kernel in layer() for job in jobs_for(kernel, cards()[target])]
    assert [sum(job.rows[0] <= rows <= job.rows[1] for job in jobs) for rows in (1, 2, 16)] == [5, 5, 5]
    assert [job.part for job in jobs if job.name.startswith("attention") and job.rows[0] <= 16] == ["tokens"]


@pytest.mark.parametrize(
    ("turn", "target"),
    [support.exhaustive(0, "rtx3090"), (1, "rtx4090"), *map(support.exhaustive, (2, 3), TARGETS[2:])],
)
def test_matmuls_pass(layer, triton, tmp_path, turn, target):
    """Between them, the targets take each format through each matrix."""
    for index, quant in enumerate(("q4_k", "q5_k", "q6_k")):
        kernel = layer(quant)[(0, 2, 3, 4)[(turn + index) % 4]]
        job = job_of(kernel, target, ("one", "few")[(turn + index) % 2])
        found = report(cubins.choose_launch(job, triton, DEFAULT_CANDIDATES), tmp_path)
        assert found.faults == [] and 2 < found.instructions_per_weight <= 6
        if index < 2:
            built = cubins.choose_launch(job_of(kernel, target, ("many", "some")[index]), triton, 1)
            assert report(built, tmp_path).faults == []
            assert target == "h100" or built.candidate.arithmetic == ("int8", "f16")[index]


@pytest.mark.parametrize(
    ("quant", "target", "part"),
    [("f16", "h100", "one"), ("bf16", "rtx4090", "one"), ("f16", "rtx5090", "few")],
)
def test_dense_matmuls_pass(layer, triton, tmp_path, quant, target, part):
    assert (
        report(cubins.choose_launch(job_of(layer(quant)[2], target, part), triton, 1), tmp_path).faults == []
    )


@pytest.mark.parametrize(("target", "kv"), list(zip(TARGETS, ("fp8", "f16", "fp8", "f16"), strict=True)))
def test_attention_passes(layer, triton, tmp_path, target, kv):
    for part in "tokens", "decodes", "prompts":
        assert (
            report(cubins.choose_launch(job_of(layer(kv=kv)[1], target, part), triton, 1), tmp_path).faults
            == []
        )


@pytest.mark.parametrize(
    ("quant", "target", "arithmetic"), [("fp8", "rtx4090", "fp8"), ("nvfp4", "rtx5090", "fp4")]
)
def test_prompts_use_the_tensor_cores_for_their_weights(layer, triton, tmp_path, quant, target, arithmetic):
    built = cubins.choose_launch(job_of(layer(quant)[2], target, "many", bits=4), triton, 1)
    assert built.candidate.arithmetic == arithmetic and report(built, tmp_path).faults == []


@pytest.mark.parametrize(("quant", "target"), [("q8_0", "rtx3090"), ("q6_k", "rtx5090")])
def test_geforce_cards_accumulate_16_bit_prompts_in_fp16(layer, triton, tmp_path, quant, target):
    built = cubins.choose_launch(job_of(layer(quant)[2], target, "many", bits=16), triton, DEFAULT_CANDIDATES)
    assert built.candidate.arithmetic == "f16acc" and report(built, tmp_path).faults == []


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("+ tl.arange(0, 8 * WORDS)[None", "+ (tl.arange(0, 8 * WORDS) ^ 1)[None", "128-bit loads"),
        ("griddepcontrol.wait; ", "", "before the launch that it overlaps"),
        (
            "tl.dot(weights0,",
            "tl.dot(tl.sin(weights0.to(tl.float32)).to(tl.float16),",
            "instructions for each weight",
        ),
    ],
)
def test_a_spoiled_kernel_fails(layer, triton, tmp_path, old, new, fault):
    job = job_of(layer()[4], "rtx5090", "few")
    built = cubins.choose_launch(job, triton, 1)
    assert old in built.source
    config = built.candidate.config
    spoiled = triton.compile(
        CompileRequest(built.source.replace(old, new), job.name, 120, config.warps, config.stages)
    )
    assert any(fault in each for each in report(replace(built, compiled=spoiled), tmp_path).faults)


def test_hopper_decodes_a_prompts_weights_in_registers_only_with_the_operand_in_their_order(
    layer, triton, tmp_path
):
    job = job_of(layer()[2], "h100", "many", bits=16)
    built = cubins.choose_launch(job, triton, 1)
    assert "wgmma" in built.compiled.ptx and report(built, tmp_path).faults == []
    config, source = built.candidate.config, built.source.replace(".permute(0, 1, 3, 2, 4)", "")
    spoiled = triton.compile(CompileRequest(source, job.name, 90, config.warps, config.stages))
    assert any(
        "through shared memory" in each for each in report(replace(built, compiled=spoiled), tmp_path).faults
    )


UNROLLED = """import triton
import triton.language as tl


@triton.jit
def unrolled(data: "*fp16"):
    places = data + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a, b = tl.load(places), tl.load(places + 1024)
    tl.store(places, {})
"""


@pytest.mark.parametrize(
    ("product", "arithmetic", "passes"),
    [("tl.dot(a, b)", "f16", True), ("tl.dot(a, b)", "int8", False), ("a * b", "f16", False)],
)
def test_a_product_with_no_loop_needs_the_tensor_cores_of_its_arithmetic(
    layer, triton, tmp_path, product, arithmetic, passes
):
    job = job_of(layer()[4], "rtx4090", "few")
    built = cubins.choose_launch(job, triton, 1)
    launch = built.write(tmp_path, "launch").model_copy(update={"arithmetic": arithmetic})
    cubin = triton.compile(CompileRequest(UNROLLED.format(product), "unrolled", 89, 4, 1)).cubin
    fault = f"{launch.name} for rtx4090: it does not multiply in {arithmetic} on tensor cores"
    assert audit(job.kernel, launch, cubin, job.card).faults == ([] if passes else [fault])
