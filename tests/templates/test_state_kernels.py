"""The kernels of the newer kinds of attention, recurrences and Sinkhorn's iteration, at published widths."""

import pytest

import support
from infc.ir.parser import parse_module
from infc.ir.verifier import verify
from infc.runtime.checks.inputs import random_step
from infc.runtime.checks.kernels import KernelCheck
from lone_kernels import CONTEXT, FEW_TOKENS, MANY_TOKENS, assert_right, on_card, on_cpu, step_of

pytestmark = pytest.mark.slow


def kernel(name, op, result, *operands):
    kind, _, attributes = op.partition(" ")
    parameters = ", ".join(f"%{index}: {type}" for index, type in enumerate(operands))
    call = f"{kind}({', '.join(f'%{index}' for index in range(len(operands)))}) {attributes}".strip()
    verify(module := parse_module(f"func {name}({parameters}) {{\n%9 = {call} : {result}\nreturn %9\n}}"))
    return module.functions[0]


def latent(name, kv, heads, selection=(), block=""):
    queries = f"f32[T,{heads},512]"
    operands = queries, f"{kv}[P,1,512]", f"f32[T,{heads},64]", f"{kv}[P,1,64]", *selection
    return kernel(name, f"latent_attention <scale=0.07, window=0{block}>", queries, *operands)


def sparse(name, kv, width=131):
    operands = "f32[T,6,64]", f"{kv}[P,2,64]", f"{kv}[P,2,64]", f"f32[T,{width}]"
    return kernel(name, "sparse_attention <scale=0.1, window=0, block=4>", "f32[T,6,64]", *operands)


def indexer(name, count):
    return kernel(
        name,
        f"select_tokens <block=4, count={count}>",
        f"f32[T,{4 * count + 3}]",
        "f32[T,4,128]",
        "f16[P,1,128]",
    )


def chunked(name, kv):
    op = "paged_attention <scale=0.1, window=40, chunked=true>"
    return kernel(name, op, "f32[T,6,64]", "f32[T,6,64]", f"{kv}[W,2,64]", f"{kv}[W,2,64]")


def pooled(name, kv, heads, block, *selection, window="W"):
    queries, entries = f"f32[T,{heads},512]", [f"{kv}[P,1,512]"] * (block > 1)
    op, latents = f"pooled_attention <scale=0.044, window=128, block={block}>", f"{kv}[{window},1,512]"
    return kernel(name, op, queries, queries, latents, f"f32[{heads}]", *entries, *selection)


def pool(kind, block, width, halves):
    inputs, channels = f"f32[T,{halves * width}]", halves * width
    return kernel(
        kind, kind, f"f32[T,{width}]", inputs, inputs, f"f32[{block},{channels}]", f"f32[Q,2,{channels}]"
    )


def sinkhorn(name, size, steps):
    type = f"f32[T,{size},{size}]"
    body = f"%1 = rows {{\n%1 = sinkhorn(%0) <steps={steps}, epsilon=0.000001> : {type}\n}}"
    verify(module := parse_module(f"func {name}(%0: {type}) {{\n{body}\nreturn %1\n}}"))
    return module.functions[0]


_LATENTS = "f32[T,4,512]"
_KEYS, _VALUES, _STATES = "f32[T,2,128]", "f32[T,4,64]", "f32[Q,4,128,64]"
PAGED = {
    each.name: each
    for each in (
        latent("latent", "f16", 20),
        latent("latent_fp8", "fp8", 4),
        latent("sparse_latent", "int8", 32, ["f32[T,100]"], ", block=1"),
        sparse("sparse", "f16"),
        sparse("sparse_fp8", "fp8"),
        indexer("indexer", 32),
        kernel(
            "weighted",
            "select_tokens <block=1, count=50>",
            "f32[T,50]",
            "f32[T,20,40]",
            "f16[P,1,40]",
            "f32[T,20]",
        ),
        chunked("chunked", "f16"),
        kernel(
            "unrotated",
            "latent_attention <scale=0.06, window=0, block=4>",
            _LATENTS,
            _LATENTS,
            "fp8[P,1,512]",
            "f32[T,131]",
        ),
        pooled("pooled", "f16", 32, 4, "f32[T,83]"),
        pooled("all_entries", "fp8", 4, 128),
        pooled("no_entries", "int8", 4, 1, window="P"),
    )
}
RECURRENT = {
    "mamba2": kernel("mamba2", "ssm_scan", _VALUES, _KEYS, _KEYS, _VALUES, "f32[T,4]", _STATES),
    "kda": kernel("kda", "delta_rule", _VALUES, _KEYS, _KEYS, _VALUES, "f32[T,4,128]", "f32[T,4]", _STATES),
    "pool": pool("pool", 128, 512, 1),
    "overlapped_pool": pool("overlapped_pool", 4, 136, 2),
    "sinkhorn": sinkhorn("sinkhorn", 4, 39),
    "odd_sinkhorn": sinkhorn("odd_sinkhorn", 3, 2),
}
STEPS = *FEW_TOKENS[:3], *MANY_TOKENS[:2]


def assert_states_right(function, device):
    for rows, scale in (1, 1), (5, 1), (70, 1), (70, 1e5 if function.name == "mamba2" else 1):
        with KernelCheck(function, random_step(function, rows, CONTEXT, 1), device, scale) as trial:
            assert (finding := trial.check()).passed, finding


def test_on_the_cpu(cpu_artifact, tmp_path):
    with on_cpu(cpu_artifact, tmp_path, *PAGED.values(), *RECURRENT.values()) as device:
        for function in PAGED.values():
            assert_right(function, device, (*STEPS, MANY_TOKENS[2]))
        for function in RECURRENT.values():
            assert_states_right(function, device)


@pytest.mark.parametrize(
    ("name", "target", "deterministic"),
    [
        ("latent", "rtx4090", False),
        ("sparse", "h100", False),
        ("indexer", "h100", False),
        ("chunked", "rtx3090", False),
        support.exhaustive("pooled", "rtx4090", False),
        support.exhaustive("all_entries", "h100", False),
        support.exhaustive("no_entries", "rtx3090", True),
        support.exhaustive("unrotated", "rtx5090", False),
        support.exhaustive("latent", "h100", True),
        support.exhaustive("latent_fp8", "rtx5090", False),
        support.exhaustive("sparse_latent", "rtx3090", False),
        support.exhaustive("sparse_fp8", "rtx4090", True),
        support.exhaustive("weighted", "rtx5090", False),
        support.exhaustive("chunked", "h100", True),
    ],
)
def test_a_kernel_that_reads_pages_on_a_card(cpu_artifact, tmp_path, name, target, deterministic):
    tiles = {"tile_keys": 16, "tile_rows": 16, "stages": 2, "tile_blocks": 64}
    with on_card(cpu_artifact, tmp_path, PAGED[name], target, deterministic, **tiles) as device:
        assert_right(PAGED[name], device, (*STEPS, *MANY_TOKENS[2:] * (name == "chunked")))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("mamba2", "rtx5090"),
        ("kda", "rtx4090"),
        ("overlapped_pool", "h100"),
        ("sinkhorn", "rtx4090"),
        support.exhaustive("mamba2", "h100"),
        support.exhaustive("pool", "rtx3090"),
        support.exhaustive("odd_sinkhorn", "rtx5090"),
    ],
)
def test_a_recurrence_on_a_card(cpu_artifact, tmp_path, name, target):
    """Nothing bounds Mamba2's values, so its state passes fp16's range."""
    with on_card(cpu_artifact, tmp_path, RECURRENT[name], target) as device:
        assert_states_right(RECURRENT[name], device)


@pytest.mark.exhaustive
def test_with_ten_times_the_context_sparse_attention_reads_only_more_of_its_index(cpu_artifact, tmp_path):
    grown, settings = {}, {"context": 80_000, "stages": 2, "tile_keys": 32}
    for function in sparse("sparse", "f16", 2051), indexer("indexer", 512):
        with on_card(cpu_artifact, tmp_path / function.name, function, "rtx4090", **settings) as device:
            totals = [0]
            for context in 8000, 80_000:
                with KernelCheck(function, step_of(function, [(1, context)]), device) as trial:
                    assert trial.check().passed
                totals.append(device.driver.counters.total.bytes_loaded)
        grown[function.name] = totals[2] - 2 * totals[1]
    # A block has 256 bytes of key. Its page number and its score, which the search reads 18 times, add to that.
    assert grown["sparse"] == 0 and 256 <= grown["indexer"] / (72_000 / 4) < 512
