"""Ops that are defined from outside, and the completeness of those that are not."""

import ast
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import infc
import support
from infc.artifact.reader import Artifact
from infc.compiler.backends.cpu.libraries import configure
from infc.compiler.frontend.builder import IRBuilder
from infc.compiler.frontend.torch.aten import RULES
from infc.compiler.lowering.kernels import KERNELS, STORES, lower
from infc.compiler.lowering.rows import EXPRESSIONS
from infc.ir.evaluator import Evaluator
from infc.ir.graph import TOKENS, Function, Module, Type, Value, walk
from infc.ir.ops.base import OPS, Trait, register
from infc.ir.ops.elementwise import ElementwiseOp, define_elementwise
from infc.ir.ops.recurrent import RecurrentOp
from infc.ir.parser import parse_module
from infc.ir.verifier import verify
from infc.runtime.checks.kernels import kernel_functions
from infc.runtime.checks.model import check_model
from infc.runtime.loading.loader import load_executor
from infc.targets.catalog import cards
from infc.templates.c.library import render_library
from infc.templates.triton.launches import jobs_for


@pytest.fixture(autouse=True)
def registry():
    with patch.dict(OPS):
        yield


def c_source(function):
    return render_library([configure(lower(function, 64), {})])


def triton_source(function):
    jobs = jobs_for(lower(function, 64), cards()["rtx4090"])
    return "\n".join(job.source(job.candidates[job.configs[0]]) for job in jobs)


def test_a_new_elementwise_op_needs_one_definition_and_one_frontend_rule(monkeypatch, tmp_path):
    define_elementwise("hypot", 2, np.hypot, c="hypotf({}, {})", triton="tl.sqrt({0} * {0} + {1} * {1})")
    monkeypatch.setitem(RULES, "hypot", lambda build, shape, x, y: build.apply("hypot", x, y))

    def forward(self, x):
        return self.down_proj(torch.hypot(self.gate_proj(x), self.up_proj(x)))

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    model = support.random_model(
        "llama", support.GROUPED | {"num_hidden_layers": 1, "intermediate_size": 160}
    )
    model.save_pretrained(tmp_path / "model")
    artifact = Artifact(support.compile_for_here(tmp_path / "model", "cpu", tmp_path / "out"))

    [prompt] = support.sequences(9)
    with closing(load_executor(artifact, max_batch=3)) as executor:
        executor.run(next(support.ragged_steps([prompt], 9))[1])
        np.testing.assert_allclose(executor.logits(0), support.reference_logits(model, prompt)[-1], atol=2e-2)
        # This compares the compiled C with the evaluator.
        assert check_model(artifact, executor).passed
    [kernel] = [
        each for each in kernel_functions(artifact) if any(op.kind == "hypot" for op in walk(each.ops))
    ]
    assert [op.kind for op in kernel.ops[0].body][-3:] == ["quantized_matmul", "quantized_matmul", "hypot"]
    assert "tl.sqrt(product0 * product0 + product1 * product1)" in triton_source(kernel)


def rows_kernel(kind):
    text = f"func f(%0: f32[T,8]) {{\n%1 = rows {{\n%1 = {kind}(%0) : f32[T,8]\n}}\nreturn %1\n}}"
    verify(module := parse_module(text))
    return module.functions[0]


def test_an_op_that_lacks_a_back_ends_code_says_where_it_goes():
    define_elementwise("ceil", 1, np.ceil, c="ceilf({})")
    assert "ceilf(" in c_source(rows_kernel("ceil"))
    with pytest.raises(infc.InfcError, match=r"ceil has no `triton` expression.*elementwise\.py"):
        triton_source(rows_kernel("ceil"))


def test_a_new_recurrent_op_gets_its_states_from_its_definition_and_is_refused_with_no_lowering():
    @register("running_sum", Trait.MIXES_TOKENS, arity=[2])
    class RunningSumOp(RecurrentOp):
        def infer_shapes(self, inputs):
            return (1, inputs.size), inputs.shape

        def advance(self, state, inputs):
            return state + inputs, state[0] + inputs

    builder, inputs = IRBuilder(tokens=7), Value(Type("f32", (8,), TOKENS))
    result = builder.recurrent("running_sum", inputs)
    *_, states, op = builder.ops
    function = Function("f", (inputs,), (states, op), (result,))
    verify(Module((function,)))
    spec = OPS[states.kind].cache_spec(states)
    assert (spec.kind, spec.page_bytes) == ("state", 4 * 8)

    values, evaluator = np.random.default_rng(0).random((9, 8), np.float32), Evaluator(None)
    steps = zip((values[:5], values[5:]), support.ragged_steps(support.sequences(9), 5), strict=True)
    sums = [evaluator.call(function, [part], step)[0] for part, (_, step) in steps]
    np.testing.assert_allclose(np.concatenate(sums), values.cumsum(0), rtol=1e-6)
    with pytest.raises(infc.InfcError, match=r"running_sum .* no lowering"):
        lower(replace(function, parameters=op.operands, ops=(op,)), 64)


def test_every_op_has_a_lowering_unless_it_never_reaches_one():
    replaced_by_passes = {
        "positions",
        "matmul",
        "expert_matmul",
        "grouped_matmul",
        "lookup",
        "dequantize",
        "attention",
        "attend",
        "kv_gather",
        "tap",
    }
    addressing = {"gather"}
    lacking = {
        name
        for name, definition in OPS.items()
        if name not in (*KERNELS, *EXPRESSIONS, *STORES)
        and not isinstance(definition, ElementwiseOp)
        and Trait.DECLARATION not in definition.traits
    }
    assert lacking == replaced_by_passes | addressing
    assert {*KERNELS, *EXPRESSIONS, *STORES} <= OPS.keys()


def test_every_elementwise_op_has_code_for_every_back_end():
    languages = {frozenset(each.code) for each in OPS.values() if isinstance(each, ElementwiseOp)}
    assert languages == {frozenset({"c", "triton"})}


EVERY_KERNEL = """
func send(%0: f32[T,64], %1: i32[T,1], %2: i32[T,1,160]) {
  %3 = send(%0, %1, %2) <values=1, routed=false> : i32[T]
  return %3
}
func receive(%0: f32[T,64], %1: i32[4], %2: i32[T,1], %3: i32[T,1,160]) {
  %4 = receive(%0, %1, %2, %3) <values=1, routed=false, widths=[64], place=0, mean=true> : f32[T,64]
  return %4
}
func shift(%0: f32[T,64]) {
  %1 = shift(%0) <distance=1> : f32[T,64]
  return %1
}
func top_tokens(%0: f32[S,64]) {
  %1 = top_tokens(%0) <count=4> : i32[S,5]
  return %1
}
func choose_path(%0: f32[S,64], %1: i32[S,5], %2: f32[S,8], %3: f32[S,40], %4: f32[S,40]) {
  %5 = choose_path(%0, %1, %2, %3, %4) : i32[S]
  return %5
}
func linear(%0: f32[T,64], %1: packed.f16[64,64]) {
  %2 = linear {
    %2 = quantized_matmul(%0, %1) : f32[T,64]
  }
  return %2
}
func rows(%0: f32[T,64]) {
  %1 = rows {
    %1 = exp(%0) : f32[T,64]
  }
  return %1
}
func embedding(%0: packed.f16[64,64]) {
  %1 = quantized_gather(%0) <by="tokens"> : f32[T,64]
  return %1
}
func attention(%0: f32[T,2,16], %1: f16[P,2,16], %2: f16[P,2,16]) {
  %3 = paged_attention(%0, %1, %2) <scale=0.25, window=0> : f32[T,2,16]
  return %3
}
func rows_attention(%0: f32[T,2,16], %1: f16[P,2,16], %2: f16[P,2,16]) {
  %3, %4 = rows_attention {
    %3 = exp(%0) : f32[T,2,16]
    %4 = paged_attention(%3, %1, %2) <scale=0.25, window=0> : f32[T,2,16]
  }
  return %3, %4
}
func convolve(%0: f32[T,64], %1: f32[64,4], %2: f32[Q,3,64]) {
  %3 = convolve(%0, %1, %2) : f32[T,64]
  return %3
}
func delta(%0: f32[T,2,16], %1: f32[T,2,16], %2: f32[T,2,16], %3: f32[T,2], %4: f32[T,2], %5: f32[Q,2,16,16]) {
  %6 = delta_rule(%0, %1, %2, %3, %4, %5) : f32[T,2,16]
  return %6
}
func ssm(%0: f32[T,2,16], %1: f32[T,2,16], %2: f32[T,2,16], %3: f32[T,2], %4: f32[Q,2,16,16]) {
  %5 = ssm_scan(%0, %1, %2, %3, %4) : f32[T,2,16]
  return %5
}
func latent(%0: f32[T,2,32], %1: f16[P,1,32], %2: f32[T,2,16], %3: f16[P,1,16]) {
  %4 = latent_attention(%0, %1, %2, %3) <scale=0.25, window=0> : f32[T,2,32]
  return %4
}
func indexer(%0: f32[T,2,16], %1: f16[P,1,16]) {
  %2 = select_tokens(%0, %1) <block=4, count=2> : f32[T,11]
  return %2
}
func sparse(%0: f32[T,2,16], %1: f16[P,2,16], %2: f16[P,2,16], %3: f32[T,11]) {
  %4 = sparse_attention(%0, %1, %2, %3) <scale=0.25, window=0, block=4> : f32[T,2,16]
  return %4
}
func pooled(%0: f32[T,2,32], %1: f16[W,1,32], %2: f32[2], %3: f16[P,1,32]) {
  %4 = pooled_attention(%0, %1, %2, %3) <scale=0.25, window=16, block=4> : f32[T,2,32]
  return %4
}
func pool(%0: f32[T,32], %1: f32[T,32], %2: f32[4,32], %3: f32[Q,2,32]) {
  %4 = pool(%0, %1, %2, %3) : f32[T,32]
  return %4
}
func overlapped(%0: f32[T,32], %1: f32[T,32], %2: f32[4,32], %3: f32[Q,2,32]) {
  %4 = overlapped_pool(%0, %1, %2, %3) : f32[T,16]
  return %4
}
func hash(%0: f32[T,2]) {
  %1 = hash_ngrams(%0) <multipliers=[3,5], lengths=[2,2], sizes=[7,11], offsets=[0,7]> : i32[T,2]
  return %1
}
func lookup(%0: i32[T,2], %1: packed.f16[64,64]) {
  %2 = quantized_lookup(%0, %1) : f32[T,128]
  return %2
}
func recall(%0: f16[P,1,64]) {
  %1 = recall(%0) : f32[T,64]
  return %1
}
func sample(%0: f32[S,300]) {
  %1 = sample(%0) : i32[S]
  return %1
}"""


def test_every_op_that_is_a_kernel_renders_on_both_back_ends():
    functions = parse_module(EVERY_KERNEL).functions
    assert {each.ops[0].kind for each in functions} == set(KERNELS), "add the new op to EVERY_KERNEL"
    for function in functions:
        verify(Module((function,)))
        function = replace(function, name="under_test")
        assert "under_test(" in c_source(function)
        launches = [
            node.name for node in ast.parse(triton_source(function)).body if isinstance(node, ast.FunctionDef)
        ]
        assert any(name.startswith("under_test") for name in launches)
