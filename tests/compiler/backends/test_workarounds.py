"""Code that the pinned Triton and its ptxas get wrong is mended, or never ships."""

import lzma
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import triton

import ptx_support
import support
from harness.audit import audit
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.compiler.backends.cuda import cubins, hazards, workarounds
from infc.compiler.backends.cuda.backend import CudaHarness
from infc.compiler.backends.cuda.sass import disassemble, parse
from infc.compiler.backends.cuda.triton_pool import CompileError, CompileRequest, TritonPool
from infc.compiler.lowering.kernels import lower
from infc.runtime.checks.kernels import kernel_functions
from infc.simulator.driver import simulated_card
from infc.targets.catalog import cards
from infc.targets.cuda.cubin import read_cubin
from infc.targets.records import ConfigTiming
from infc.templates.triton.jobs import in_compile_order
from infc.templates.triton.launches import jobs_for

pytestmark = pytest.mark.slow
pinned = pytest.mark.skipif(version("triton") != "3.7.1", reason="Other releases have other faults.")

KERNEL = """ld.global.v4.b32 {%r1, %r2, %r3, %r4}, [%a0];
BODY
st.global.b32 [%a1], %r8;"""
FP8_BYTES = """cvt.rn.satfinite.e4m3x2.f32 %h1, %r2, %r1; shr.u16 %h3, %h1, 8;
cvt.rn.satfinite.e4m3x2.f32 %h2, %r4, %r3; mov.b32 %r8, {%h1, %h2}; st.global.b8 [%a1+4], %h3;"""
PACKED_SUMS = """mov.b32 %r5, 65537; add.s16x2 %r8, %r1, %r5; add.s16x2 %r7, %r2, %r5;
mov.b32 {%h1, %h2}, %r7; st.global.b16 [%a1+4], %h1;"""
CLAMP = "{} setp.eq.s32 %p1, %r8, %r2; selp.u32 %r5, 1, 0, %p1; st.global.b32 [%a1+4], %r5;"
TWO_BOUNDS = "min.s32 %r6, %r1, %r2; max.s32 %r8, %r6, 0;"
RELEASED = Path(__file__).with_name("cubins") / "released_sm90_matmul.cubin.xz"
HEADER = "import triton\nimport triton.language as tl\n\n\n@triton.jit\n"
DECODING = f"""{HEADER}def kernel(codes: "*i8", data: "*fp16", out: "*fp32"):
    at, total = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], tl.zeros((64, 64), tl.float32)
    for turn in range(16):
        weights = tl.load(codes + turn * 4096 + at).to(tl.float16) * 0.5
        total = tl.dot(weights, tl.load(data + turn * 4096 + at), total)
    tl.store(out + at, total)
"""
MASKED_PRODUCT = f"""{HEADER}def kernel(data: "*bf16", out: "*fp32"):
    rows, wide, narrow = tl.arange(0, 64)[:, None], tl.arange(0, 128)[None, :], tl.arange(0, 32)
    first, second = tl.load(data + rows * 128 + wide), tl.load(data + 8192 + rows * 128 + wide)
    third = tl.load(data + 16384 + narrow[:, None] * 128 + wide)
    fourth = tl.load(data + 32768 + narrow[:, None] * 128 + wide)
    scores = tl.dot(first, tl.trans(second))
    left, right = tl.dot(first, tl.trans(third)), tl.dot(second, tl.trans(fourth))
    at = rows * 128 + narrow[None, :]
    left += tl.dot(tl.where(rows >= tl.arange(0, 64)[None, :], scores, 0.0).to(tl.bfloat16), tl.load(data + 65536 + at))
    tl.store(out + at, left)
    tl.store(out + 8192 + at, right)
"""


@pytest.fixture(scope="module")
def pool():
    with closing(TritonPool(BuildCache())) as pool:
        yield pool


@pytest.fixture
def assemble(tmp_path):
    def run(ptx):
        (tmp_path / "kernel.ptx").write_text(ptx)
        options = (
            "-lineinfo -suppress-debug-info --regAllocOptLevel=2 --gpu-name=sm_90a -o kernel.cubin kernel.ptx"
        )
        subprocess.run([triton.knobs.nvidia.ptxas.path, *options.split()], cwd=tmp_path, check=True)
        return (tmp_path / "kernel.cubin").read_bytes()

    return run


@pytest.fixture(scope="module")
def jobs(cards_artifact):
    """The toy's launches for prompts, on an H100. Its KV is fp8."""
    artifact = Artifact(cards_artifact)
    return {
        job.part: job
        for function in kernel_functions(artifact)
        for job in jobs_for(
            lower(function, artifact.manifest.model.max_context), cards()["h100"], activation_bits=16
        )
    }


def found_in(cubin):
    return set(hazards.find_hazards(parse(disassemble(cubin)), read_cubin(cubin)))


def undone(ptx):
    """With plain moves for the copies of left operands, which ptxas removes."""
    return re.sub(r"xor\.b32 (%left\d+, %\w+), %opaque_zero", r"mov.b32 \1", ptx)


@pytest.mark.parametrize(
    ("body", "scan", "inputs", "results"),
    [
        # In e4m3, 1, 2, -1 and 448 are 0x38, 0x40, 0xB8 and 0x7E.
        (FP8_BYTES, hazards.unwritten_registers, np.float32([1, 2, -1, 448]), [0x7EB84038, 0x40]),
        (PACKED_SUMS, hazards.packed_additions, np.int32([0x0005FFFF, 7, 0, 0]), [0x00060000, 8]),
        (CLAMP.format(TWO_BOUNDS), hazards.fused_clamps, np.int32([5, -3, 0, 0]), [0, 0]),
        (CLAMP.format("min.relu.s32 %r8, %r1, %r2;"), hazards.fused_clamps, np.int32([5, 3, 0, 0]), [3, 1]),
    ],
    ids=["fp8", "sums", "clamp", "relu"],
)
def test_what_ptxas_gets_wrong_is_found_and_mended(assemble, monkeypatch, body, scan, inputs, results):
    source = ptx_support.module(KERNEL.replace("BODY", body), 2, 90).replace(")\n{", ") .reqntid 32\n{")
    before = assemble(source)
    assert found_in(before) == {scan}
    ptx, cubin, hazard = workarounds.apply_workarounds(source, before, assemble)
    assert hazard is None and found_in(cubin) == set() and cubin == assemble(ptx)
    monkeypatch.setattr(ptx_support, "module", lambda *_: ptx)
    assert ptx_support.Card.simulated(90).run("", inputs, np.zeros(2, np.uint32))[1].tolist() == results


@pinned
def test_a_decoding_loop_is_mended_and_still_decodes_while_it_multiplies(pool, assemble):
    compiled = pool.compile(CompileRequest(DECODING, "kernel", 90, 4, 3))
    listing = disassemble(compiled.cubin)
    assert found_in(assemble(undone(compiled.ptx))) == {hazards.busy_registers}
    assert compiled.hazard is None and found_in(compiled.cubin) == set()
    assert listing == disassemble(assemble(compiled.ptx)) and "DEPBAR.LE gsb0, 0x1" in listing


@pinned
def test_where_copies_do_not_help_every_group_is_waited_for(pool, assemble):
    def removing_copies(ptx):
        return assemble(undone(ptx))

    source = undone(pool.compile(CompileRequest(DECODING, "kernel", 90, 4, 3)).ptx).replace("%left", "%old")
    ptx, cubin, hazard = workarounds.apply_workarounds(source, assemble(source), removing_copies)
    assert hazard is None and found_in(cubin) == set()
    assert set(re.findall(r"wait_group\S+ (\d+)", ptx)) == {"0"}


def test_a_prompts_matmul_passes_the_audit_and_a_released_one_does_not(jobs, pool, tmp_path):
    built = cubins.choose_launch(jobs["many"], pool, 1)
    kernel, launch = built.job.kernel, built.write(tmp_path, "launch")
    assert "wgmma" in built.compiled.ptx
    assert audit(kernel, launch, built.compiled.cubin, built.job.card).faults == []
    released = lzma.decompress(RELEASED.read_bytes())
    assert "overwrites the left operand" in audit(kernel, launch, released, built.job.card).faults[0]


@pytest.mark.parametrize(
    ("dropped", "scan"),
    [(r"fence\.proxy\.async[^;]*;", hazards.missing_fences), (r"bar\.sync\s+0;", hazards.missing_barriers)],
    ids=["fences", "barriers"],
)
def test_missing_synchronisation_is_put_back(jobs, pool, assemble, dropped, scan):
    job = jobs["prompts"]
    config = next(each for each in job.configs if each.warps == 8 and job.candidates[each].warp_groups)
    built = cubins.build(job, config, pool)
    assert "wgmma" in built.compiled.ptx and found_in(built.compiled.cubin) == set()
    before = assemble(source := re.sub(dropped, "", built.compiled.ptx))
    assert found_in(before) == {scan}
    _, cubin, hazard = workarounds.apply_workarounds(source, before, assemble)
    assert hazard is None and found_in(cubin) == set()


@pinned
def test_a_lost_descriptor_is_reported_and_mma_sync_has_none(pool):
    request = CompileRequest(MASKED_PRODUCT, "kernel", 90, 4, 3)
    assert re.search(r"reads UR\d+, which nothing has written", pool.compile(request).hazard)
    compiled = pool.compile(replace(request, warp_groups=False))
    assert compiled.hazard is None and "mma.sync" in compiled.ptx and "wgmma" not in compiled.ptx


def test_sm_100_multiplies_with_mma_sync(pool):
    ptx = pool.compile(CompileRequest(MASKED_PRODUCT, "kernel", 100, 4, 3)).ptx
    assert "mma.sync" in ptx and "tcgen05" not in ptx


class Miscompiling:
    """Answers every request with one real cubin, and a hazard for the requests that `is_wrong` picks."""

    def __init__(self, compiled, is_wrong):
        self.compiled, self.is_wrong, self.requests = compiled, is_wrong, []

    def compile(self, request):
        self.requests.append(request)
        return replace(self.compiled, hazard="a planted hazard" if self.is_wrong(request) else None)


@pytest.fixture
def miscompiling(jobs, pool):
    return lambda is_wrong: Miscompiling(cubins.choose_launch(jobs["many"], pool, 1).compiled, is_wrong)


def test_a_wgmma_that_cannot_be_mended_gives_way_to_mma_sync(jobs, miscompiling):
    stand_in = miscompiling(lambda request: request.warp_groups)
    assert cubins.choose_launch(jobs["many"], stand_in, 1).compiled.hazard is None
    assert [request.warp_groups for request in stand_in.requests] == [True, False]


@pytest.mark.parametrize("is_measured", [False, True])
def test_a_hazard_rules_out_the_best_candidate_and_is_no_last_resort(jobs, miscompiling, is_measured):
    job = jobs["many"]
    best = in_compile_order(job.configs)[0]
    timings = (ConfigTiming(config=best.settings, seconds=1e-6, noise=0),)
    record = support.measurement(job=job.name, timings=timings).ranking if is_measured else None
    source = job.source(job.candidates[best])
    built = cubins.choose_launch(job, miscompiling(lambda request: request.source == source), 1, record)
    assert built.source != source and not built.is_measured
    with pytest.raises(CompileError, match="may give wrong results: a planted hazard"):
        cubins.choose_launch(job, miscompiling(lambda request: True), 1, record)


def test_tuning_does_not_time_a_candidate_with_a_hazard(jobs, miscompiling, cards_artifact):
    job = jobs["many"]
    best, second = in_compile_order(job.configs)[:2]
    stand_in = miscompiling(lambda request: request.source == job.source(job.candidates[best]))
    with ThreadPoolExecutor(1) as threads:
        found = simulated_card(job.card)
        harness = CudaHarness(Artifact(cards_artifact), found, job.card, None, True, stand_in, threads)
        assert harness.usable(job, [best, second]) == [second]
