import re
from dataclasses import replace

import numpy as np
import pytest

import support
from infc.formats.packing import pack_dense
from infc.formats.weights import FORMATS
from infc.ir.evaluator import Evaluator
from infc.ir.graph import walk
from infc.ir.parser import parse_module
from infc.ir.printer import print_module
from infc.ir.verifier import verify
from infc.passes.fuse_matmuls import fuse_epilogues
from infc.passes.fuse_rows import fuse_rows
from infc.passes.options import PassOptions
from infc.passes.pipeline import LATE_PASSES, run_passes
from infc.passes.plan_buffers import plan_buffers
from infc.passes.simplify import canonicalize
from infc.weights.checkpoint_reader import CheckpointReader


@pytest.mark.parametrize("family", support.FAMILIES)
def test_after_every_pass_the_parsed_ir_matches_transformers(checkpoint, family):
    source, model = support.read_source(checkpoint(family)), support.random_model(*support.FAMILIES[family])
    prompts = [support.without_ties(model, prompt) for prompt in support.sequences(50, 1, 13)]
    expected = [support.reference_logits(model, prompt) for prompt in prompts]
    [(_, step)] = support.ragged_steps(prompts, 50)
    stored = CheckpointReader(checkpoint(family).joinpath)
    for name, module in run_passes(source.module, PassOptions(source.max_context)):

        def weight(op, constants=module.constants):
            data = (
                constants[op["name"]]
                if op["name"] in constants
                else stored.values(source.weight_source(op), op.result.type.shape)
            )
            return data if op["dtype"] == "f32" else pack_dense(FORMATS["f32"], data)

        logits = Evaluator(weight, 128).run(parse_module(print_module(module)), step)[-1]
        wanted = np.concatenate(expected) if len(logits) > 3 else np.stack([each[-1] for each in expected])
        # The cache is fp16.
        paged = any(op.kind == "kv_write" for function in module.functions for op in walk(function.ops))
        np.testing.assert_allclose(logits, wanted, atol=2e-2 if paged else 1e-4, err_msg=name)


def finished(module, context):
    *_, (_, result) = run_passes(module, PassOptions(context, quant="q5_k", kv="fp8"))
    return result


@pytest.mark.parametrize("family", support.DENSE)
def test_a_layer_of_any_dense_family_fuses_into_five_ops(checkpoint, family):
    source = support.read_source(checkpoint(family))
    _, *layers, head = finished(source.module, source.max_context).functions
    assert len(layers) == 2
    for layer in layers:
        kernels = [op for op in layer.ops if op.kind != "weight"]
        assert [op.kind for op in kernels] == [
            "linear",
            "rows_attention",
            "linear",
            "linear",
            "linear",
        ]
        projections, rotary, output, gated, down = ([inner.kind for inner in op.body] for op in kernels)
        assert projections.count("quantized_matmul") == 3 and "rsqrt" in projections
        assert rotary.count("kv_write") == 2
        assert output[-1] == down[-1] == "add"
        assert "exp" in gated and "rsqrt" in gated and len(kernels[3].results) == 1
    assert [op.kind for op in head.ops if op.kind != "weight"] == ["linear", "sample"]


def test_passes_do_not_look_at_names(checkpoint):
    source = support.read_source(checkpoint("phi3"))
    names = {}
    text = re.sub(
        r'"(model|lm_head)[^"]*"',
        lambda found: f'"w{names.setdefault(found[0], len(names))}"',
        print_module(source.module),
    )
    renamed = replace(parse_module(text), constants=source.module.constants)
    assert len(names) > 10
    first, second = (
        re.sub(r'"[^"]*"', "", print_module(finished(module, 64))) for module in (source.module, renamed)
    )
    assert first == second


def transformed(text, *passes):
    module = parse_module(text)
    for transform in passes:
        module = transform(module, PassOptions(16))
        verify(module)
    return print_module(module)


def test_canonicalize_drops_dead_and_repeated_ops():
    before = """func f(%0: f32[T,8]) {
      %1 = reshape(%0) <shape=[2,4]> : f32[T,2,4]
      %2 = reshape(%1) <shape=[8]> : f32[T,8]
      %3 = exp(%2) : f32[T,8]
      %4 = exp(%0) : f32[T,8]
      %5 = log(%4) : f32[T,8]
      %6 = add(%3, %4) : f32[T,8]
      return %6
    }"""
    after = (
        "func f(%0: f32[T,8]) {\n  %1 = exp(%0) : f32[T,8]\n  %2 = add(%1, %1) : f32[T,8]\n  return %2\n}\n"
    )
    assert transformed(before, canonicalize) == after


def test_matrices_of_different_formats_fuse_and_a_shared_value_stays_outside():
    before = """func f(%0: f32[T,256], %1: packed.q4_k[64,256], %2: packed.f16[64,256]) {
      %3 = quantized_matmul(%0, %1) : f32[T,64]
      %4 = quantized_matmul(%0, %2) : f32[T,64]
      %5 = mul(%3, %4) : f32[T,64]
      %6 = mul(%5, %5) : f32[T,64]
      %7 = sum(%6) : f32[T,1]
      %8 = div(%5, %7) : f32[T,64]
      return %8
    }"""
    assert transformed(before, fuse_epilogues, fuse_rows, plan_buffers).splitlines()[1:-2] == [
        '  %5 = linear <buffers=["T.0"]> {',
        "    %3 = quantized_matmul(%0, %1) : f32[T,64]",
        "    %4 = quantized_matmul(%0, %2) : f32[T,64]",
        "    %5 = mul(%3, %4) : f32[T,64]",
        "  }",
        '  %8 = rows <buffers=["T.boundary0.0"]> {',
        "    %6 = mul(%5, %5) : f32[T,64]",
        "    %7 = sum(%6) : f32[T,1]",
        "    %8 = div(%5, %7) : f32[T,64]",
        "  }",
    ]


ROTATED = """func f(%0: f32[T,64], %1: f32[T,32]) {
  %5, %7, %9 = rows <buffers=["T.0",null,null]> {
    %4 = reshape(%0) <shape=[4,16]> : f32[T,4,16]
    %5 = exp(%4) : f32[T,4,16]
    %6 = reshape(%1) <shape=[2,16]> : f32[T,2,16]
    %7 = kv_write(%6) <cache="keys.0", format="fp8", role="keys"> : fp8[P,2,16]
    %8 = exp(%6) : f32[T,2,16]
    %9 = kv_write(%8) <cache="values.0", format="fp8", role="values"> : fp8[P,2,16]
  }
  %10 = weight() <name="sinks", dtype="f32", shape=[4]> : f32[4]
  %11 = paged_attention(%5, %7, %9, %10) <scale=0.25, window=0, buffers=["T.boundary0.0"]> : f32[T,4,16]
  return %11
}"""


def test_attention_takes_in_the_row_ops_before_it_once():
    after = """func f(%0: f32[T,64], %1: f32[T,32]) {
  %2 = weight() <name="sinks", dtype="f32", shape=[4]> : f32[4]
  %4, %6, %8, %9 = rows_attention <buffers=["T.0",null,null,"T.boundary0.0"]> {
    %3 = reshape(%0) <shape=[4,16]> : f32[T,4,16]
    %4 = exp(%3) : f32[T,4,16]
    %5 = reshape(%1) <shape=[2,16]> : f32[T,2,16]
    %6 = kv_write(%5) <cache="keys.0", format="fp8", role="keys"> : fp8[P,2,16]
    %7 = exp(%5) : f32[T,2,16]
    %8 = kv_write(%7) <cache="values.0", format="fp8", role="values"> : fp8[P,2,16]
    %9 = paged_attention(%4, %6, %8, %2) <scale=0.25, window=0> : f32[T,4,16]
  }
  return %9
}
"""
    assert transformed(ROTATED, *LATE_PASSES) == after == transformed(after, *LATE_PASSES)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        # A result that does not go by query heads.
        ("%5, %7, %9 =", "%5, %7, %8, %9 ="),
        # A cache that this attention does not read.
        ("(%5, %7, %9, %10)", "(%5, %7, %7, %10)"),
        # A kernel between them.
        ("%10 =", "%12 = rows {\n %12 = exp(%0) : f32[T,64]\n }\n %10 ="),
    ],
)
def test_row_ops_that_attention_cannot_share_out_by_head_stay_apart(old, new):
    assert old in ROTATED and "rows_attention" not in transformed(ROTATED.replace(old, new), *LATE_PASSES)


def test_attention_does_not_write_where_its_row_ops_read(checkpoint):
    source = support.read_source(checkpoint("llama"))
    projections, attention, *_ = (
        op for op in finished(source.module, 64).functions[1].ops if op.kind != "weight"
    )
    assert attention["buffers"][-1] not in (*projections["buffers"], *attention["buffers"][:-1])
