"""The cost model, and the ranking that comes from it. No test here says that an estimate is near a card's time."""

from dataclasses import replace

import pytest

from infc.compiler.lowering.kernels import lower
from infc.ir.parser import parse_module
from infc.targets.catalog import cards
from infc.targets.cuda import costs
from infc.templates.triton.launches import jobs_for

WORK = costs.LaunchCost(
    programs=128, turns=1000, warps=4, stages=4, registers=64, loaded_bytes=0, instructions=1
)


@pytest.mark.parametrize(
    ("name", "changes", "blocks"),
    [
        # From the limits in the CUDA programming guide: 48 warps, 65,536 registers, and 100 KB with 1 KB a block.
        ("rtx4090", {"registers": 32}, 12),
        ("rtx4090", {"registers": 161}, 3),
        ("rtx4090", {"shared_bytes": 50 << 10}, 1),
        ("rtx4090", {"shared_bytes": 100 << 10}, 0),
        ("rtx3090", {"warps": 1}, 16),
        ("h100", {"shared_bytes": 100 << 10}, 2),
        ("h100", {"warps": 32, "registers": 65}, 0),
    ],
)
def test_occupancy(name, changes, blocks):
    assert costs.occupancy(replace(WORK, **changes), cards()[name]) == blocks


def test_time_follows_the_tightest_limit_and_one_program_too_many_costs_a_wave():
    card = cards()["rtx4090"]
    streaming = replace(WORK, memory_bytes=1e5)
    assert costs.seconds(streaming, card) == pytest.approx(128 * 1000 * 1e5 / 1008e9, rel=0.01)
    multiplying = replace(WORK, multiply_adds=1e7, shared_bytes=60_000)
    assert costs.seconds(multiplying, card) == pytest.approx(128 * 1000 * 2e7 / 165.2e12, rel=0.35)
    assert costs.seconds(replace(multiplying, programs=129), card) == pytest.approx(
        2 * costs.seconds(multiplying, card), rel=0.01
    )


def matmul_job(name, rows, columns):
    text = f"""func linear(%0: f32[T,{columns}], %1: packed.q4_k[{rows},{columns}]) {{
      %2 = linear {{
        %2 = quantized_matmul(%0, %1) : f32[T,{rows}]
      }}
      return %2
    }}"""
    return next(
        job
        for job in jobs_for(lower(parse_module(text).functions[0], 4096), cards()[name], activation_bits=8)
        if job.part == "few"
    )


@pytest.mark.parametrize("name", cards())
def test_a_short_matrix_is_split_until_most_multiprocessors_have_work_and_a_tall_one_is_not(name):
    short, tall = matmul_job(name, 512, 14336), matmul_job(name, 128256, 4096)
    grid = short.candidates[short.configs[0]].grid
    assert grid.second * grid.third >= cards()[name].multiprocessors / 2
    assert tall.configs[0].splits == 1
