"""The kernels of block drafters, against the evaluator, at sizes and on steps that the toy drafters do not reach."""

from dataclasses import replace

import numpy as np
import pytest

import support
from infc.artifact.step import Step
from infc.ir.parser import parse_module
from infc.runtime.checks.inputs import random_step
from infc.runtime.checks.kernels import KernelCheck
from lone_kernels import FEW_TOKENS, MANY_TOKENS, assert_right, on_card, on_cpu

VOCABULARY = 20_011
TOP_TOKENS, CHOOSE_PATH, ATTENTION = parse_module(f"""
func top_tokens(%0: f32[S,{VOCABULARY}]) {{
  %1 = top_tokens(%0) <count=16> : i32[S,17]
  return %1
}}
func choose_path(%0: f32[S,{VOCABULARY}], %1: i32[S,17], %2: f32[S,24], %3: f32[S,408], %4: f32[S,408]) {{
  %5 = choose_path(%0, %1, %2, %3, %4) : i32[S]
  return %5
}}
func attention(%0: f32[T,4,32], %1: f32[T,2,32], %2: f32[T,2,32]) {{
  %3, %4, %5 = rows_attention {{
    %3 = kv_write(%1) <cache="keys", format="f16", role="keys"> : f16[P,2,32]
    %4 = kv_write(%2) <cache="values", format="f16", role="values"> : f16[P,2,32]
    %5 = paged_attention(%0, %3, %4) <scale=0.2, window=100, bidirectional=true> : f32[T,4,32]
  }}
  return %3, %4, %5
}}
""").functions


def blocks(function):
    """Blocks of one to seven sampled rows, with each of a check's kinds of sampling."""
    samplings, chunks = random_step(function, 30, 64, VOCABULARY).samplings, []
    for first, rows in zip((0, 7, 8, 13, 20), (7, 1, 5, 7, 2), strict=True):
        tokens, own = np.arange(first, first + rows + 1, dtype=np.int32), samplings[first : first + rows]
        chunk = random_step(function, 1, 64, VOCABULARY).chunks[0]
        chunks.append(chunk._replace(tokens=tokens, sampling=own[-1], earlier=own[:-1], saves=()))
    return Step(chunks)


@pytest.mark.parametrize("target", ["cpu", support.exhaustive("rtx3090"), support.exhaustive("h100")])
def test_each_matches_the_evaluator(cpu_artifact, tmp_path, target):
    for function in TOP_TOKENS, CHOOSE_PATH, ATTENTION:
        function, folder = replace(function, name=f"{function.name}_0"), tmp_path / function.name
        with (
            on_cpu(cpu_artifact, folder, function)
            if target == "cpu"
            else on_card(cpu_artifact, folder, function, target, tile_keys=16, programs=2)
        ) as device:
            if function.name.startswith("attention"):
                assert_right(function, device, FEW_TOKENS + MANY_TOKENS)
                continue
            with KernelCheck(function, blocks(function), device) as trial:
                assert trial.check().passed
