"""Attention with its row ops, against the evaluator, on steps that reach each way of sharing out the work."""

import copy
import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import support
from infc.artifact.schema.program import ModelInfo
from infc.compiler.lowering.kernels import lower
from infc.compiler.planning.program import Signature, plan_program
from infc.ir.graph import Function, make_group
from infc.ir.parser import parse_module
from infc.passes.options import PassOptions
from infc.passes.pipeline import run_passes
from infc.runtime.checks.kernels import KernelCheck
from infc.runtime.devices.base import BoundCall
from infc.targets.catalog import cards
from infc.templates.triton.launches import jobs_for
from lone_kernels import CONTEXT, FEW_TOKENS, MANY_TOKENS, assert_right, on_card, on_cpu, step_of


def kernel_of(folder, kv, index=-1):
    source = support.read_source(folder, with_weights=False)
    *_, (_, module) = run_passes(source.module, PassOptions(CONTEXT, kv=kv))
    kernels = plan_program(module, Signature(), ModelInfo.model_construct()).kernels.functions
    return [each for each in kernels if each.ops[0].kind == "rows_attention"][index]


@pytest.fixture
def model(tmp_path):
    import transformers

    def write(family, **changes):
        kind, settings = support.FAMILIES[family]
        settings = support.COMMON | settings | changes | {"max_position_embeddings": CONTEXT}
        transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings)).save_pretrained(tmp_path / family)
        return tmp_path / family

    return write


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "index", "kv", "target"),
    [
        # Head norms, partial rotation and a gate.
        ("qwen3_5", -1, "fp8", "h100"),
        # A window and sinks.
        ("gpt_oss", 0, "int8", "rtx4090"),
        support.exhaustive("llama", -1, "f16", "rtx5090"),
        support.exhaustive("gpt2", -1, "fp8", "rtx3090"),
        support.exhaustive("gemma2", 0, "f16", "h100"),
        support.exhaustive("gemma4", -1, "int8", "rtx3090"),
        support.exhaustive("gemma4_shared", -2, "f16", "h100"),
    ],
)
def test_every_kind_of_step_matches_the_evaluator_on_a_card(
    cpu_artifact, model, tmp_path, family, index, kv, target
):
    function = kernel_of(model(family), kv, index)
    with on_card(
        cpu_artifact, tmp_path / "out", function, target, tile_keys=16, warps=4, programs=2
    ) as device:
        assert_right(function, device, FEW_TOKENS + MANY_TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kv", "target", "tile"),
    [
        ("f16", "h100", (8, 128, 128)),
        support.exhaustive("fp8", "h100", (8, 128, 64)),
        support.exhaustive("f16", "rtx4090", (4, 64, 64)),
        support.exhaustive("f16", "rtx5090", (8, 128, 32)),
    ],
)
def test_the_tiles_of_real_models_match_the_evaluator(cpu_artifact, model, tmp_path, kv, target, tile):
    """Three queries share a head, so a tile has rows to spare."""
    heads = {"head_dim": 128, "hidden_size": 96, "num_attention_heads": 6}
    function, wanted = (
        kernel_of(model("qwen3", **heads), kv),
        zip(("warps", "tile_rows", "tile_keys"), tile, strict=True),
    )
    with on_card(cpu_artifact, tmp_path / "out", function, target, **dict(wanted)) as device:
        assert_right(function, device, ([(3, 1200), (1, 5)], [(1, 1100), (1, 9), (100, 400), (2, 2)]))


def test_heads_too_wide_to_load_ahead_match_the_evaluator(cpu_artifact, model, tmp_path):
    function = kernel_of(model("gemma4", global_head_dim=512), "f16")
    with on_card(cpu_artifact, tmp_path / "out", function, "h100", warps=4, tile_keys=16) as device:
        assert_right(function, device, FEW_TOKENS[2:4])


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_draft_head_hides_the_first_position(cpu_artifact, model, tmp_path, deterministic):
    function = kernel_of(model("llama"), "f16")
    [op] = function.ops
    op = replace(op, body=(*op.body[:-1], op.body[-1].with_attributes(skips_first=True)))
    function = replace(function, ops=(op,))
    with on_card(cpu_artifact, tmp_path / "out", function, "rtx4090", deterministic, tile_keys=16) as device:
        assert_right(function, device, (*FEW_TOKENS[1:4], MANY_TOKENS[2]))


@pytest.mark.slow
def test_the_cpu_gives_the_bits_of_the_two_kernels_apart(cpu_artifact, model, tmp_path):
    function = kernel_of(model("qwen3_5"), "fp8")
    [op] = function.ops
    *body, attention = op.body
    rows = make_group("rows", body, op.results[:-1])
    parts = [Function(each.kind, each.operands, (each,), each.results) for each in (rows, attention)]
    step = step_of(function, MANY_TOKENS[2])

    def result(trial):
        device.read(trial.addresses[-1], data := np.empty(trial.rows * attention.result.type.size, "f4"))
        device.synchronize()
        return data

    with (
        on_cpu(cpu_artifact, tmp_path / "out", function, *parts) as device,
        KernelCheck(function, step, device) as together,
        KernelCheck(function, step, device) as apart,
    ):
        assert together.check().passed
        places = dict(zip((*function.parameters, *function.results), apart.addresses, strict=True))
        calls = [
            BoundCall(each.name, tuple(places[value] for value in (*each.parameters, *each.results)))
            for each in parts
        ]
        with closing(device.segment(apart.table, calls)) as segment:
            segment.run(apart.rows)
            device.synchronize()
        assert result(together).tobytes() == result(apart).tobytes()


@pytest.mark.parametrize("target", ["rtx3060", "h100"])
def test_no_grid_follows_the_sequences_that_a_step_might_have(target):
    [function] = parse_module("""func attention(%0: f32[T,32,128], %1: f16[P,8,128], %2: f16[P,8,128]) {
      %3 = paged_attention(%0, %1, %2) <scale=0.1, window=0> : f32[T,32,128]
      return %3
    }""").functions
    card = cards()[target]
    for job in jobs_for(lower(function, 131072), card):
        for config, candidate in job.candidates.items():
            tiles = {"tokens": 16, "decodes": 0, "prompts": 2048 * 4 // config.tile_rows}[job.part]
            spare = math.prod(candidate.grid.at(job.rows[1])) - 8 * tiles
            assert 0.8 * card.multiprocessors < spare <= 4 * card.multiprocessors
