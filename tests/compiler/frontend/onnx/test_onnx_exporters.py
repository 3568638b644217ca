"""Files from the real exporters, against ONNX Runtime and the checkpoints that they came from."""

import shutil
import warnings

import numpy as np
import pytest

import infc
import support
from onnx_support import layers, runtime_logits, traced_logits

pytestmark = pytest.mark.slow
[TOKENS] = support.sequences(50)
PAST = [f"{layer}.{role}" for layer in range(2) for role in ("key", "value")]


def export_with_genai(checkpoint, folder, precision, provider, *options):
    from onnxruntime_genai.models import builder

    source = shutil.copytree(checkpoint, folder / "source")
    support.save_tokenizer(source)
    arguments = None, str(source), str(folder / "tiny"), precision, provider, str(folder / "scratch")
    options = ["hf_token=false", "accuracy_level=1", *options]
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, options))
    return folder / "tiny/model.onnx"


def export_with_torch(family, path, dynamo):
    """Without dynamo this is the exporter that optimum-onnx calls, which itself needs an older transformers."""
    import torch
    import transformers

    class WithPast(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = support.random_model(*support.FAMILIES[family])
            self.model.set_attn_implementation("sdpa")

        def forward(self, tokens, mask, positions, past):
            cache = transformers.DynamicCache()
            for layer in range(2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(
                tokens, attention_mask=mask, position_ids=positions, past_key_values=cache
            ).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    model = WithPast().eval()
    config = model.model.config
    shape = 2, getattr(config, "num_key_value_heads", 4), 5, getattr(config, "head_dim", 16)
    ones = torch.ones(2, 8, dtype=torch.long)
    example = ones[:, :3].clone(), ones, torch.arange(5, 8).repeat(2, 1), [torch.randn(shape) for _ in PAST]
    names = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in PAST)]
    free = torch.export.Dim.DYNAMIC
    if dynamo:
        axes = {"dynamic_shapes": (*[{0: free, 1: free}] * 3, [{0: free, 2: free}] * 4)}
    else:
        axes = {
            "dynamic_axes": {name: {0: "batch", 1 + ("past" in name): f"{name}_length"} for name in names}
        }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            example,
            path,
            input_names=names,
            output_names=["logits", *(f"present.{name}" for name in PAST)],
            opset_version=23 if dynamo else 18,
            dynamo=dynamo,
            **axes,
        )
    return path


def assert_same_model(path, checkpoint, width=16, tolerance=1e-4):
    source = support.read_source(path)
    expected = runtime_logits(path, TOKENS, width)
    np.testing.assert_allclose(
        traced_logits(path.parent, source, TOKENS)[-len(expected) :], expected, atol=tolerance
    )
    assert layers(source) == layers(support.read_source(checkpoint))
    return source


@pytest.mark.parametrize(
    ("family", "arguments", "formats"),
    [
        ("yarn", ["fp32", "cpu", "prune_lm_head=true"], {"f32"}),
        ("qwen3", ["fp32", "cpu"], {"f32"}),
        ("qwen2", ["fp32", "cpu", "windowed_kv_cache=false"], {"f32"}),
        ("llama", ["fp16", "cuda"], {"f16"}),
        ("llama3", ["int4", "cpu"], {"f32", "int4_g32"}),
        ("llama3", ["int4", "cuda"], {"f16", "q4_0"}),
        (
            "llama",
            ["int4", "cpu", "is_symmetric=false", "op_types_to_quantize=MatMul/Gather"],
            {"f32", "int4_g32zw"},
        ),
        ("llama", ["int4", "cpu", "use_qdq=true"], {"f32", "int4_g32"}),
    ],
)
def test_genais_graphs_match_onnx_runtime_and_fuse_as_their_checkpoints(
    tmp_path, checkpoint, family, arguments, formats
):
    path = export_with_genai(checkpoint(family), tmp_path, *arguments)
    # ONNX Runtime rounds the activations of an fp16 graph, and infc does not.
    tolerance = 3e-2 if "f16" in formats else 1e-4
    source = assert_same_model(path, checkpoint(family), 32 if family == "qwen3" else 16, tolerance)
    assert set(source.formats.values()) == formats
    assert source.max_context == support.CONTEXT
    assert source.text.stop_tokens == (support.END_OF_TEXT, support.END_OF_TURN)
    matrices = {
        op["name"]
        for op in source.module.functions[0].ops
        if support.VOCABULARY in op.attributes.get("shape", ())[:1] and op.kind == "weight"
    }
    assert len(matrices) == (1 if family == "llama3" else 2)


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_a_genai_export_has_its_checkpoints_logits_past_the_sliding_window(tmp_path, checkpoint, family):
    """The builder states Mistral's window in genai_config.json alone."""
    path = export_with_genai(checkpoint(family), tmp_path, "fp32", "cpu")
    expected = support.reference_logits(support.random_model(*support.FAMILIES[family]), TOKENS)
    np.testing.assert_allclose(
        traced_logits(path.parent, support.read_source(path), TOKENS), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "dynamo"),
    [("mistral", True), ("gpt2", False), *(support.exhaustive(name, False) for name in ("llama3", "phi3"))],
)
def test_torchs_graphs_match_onnx_runtime_and_fuse_as_their_checkpoints(tmp_path, checkpoint, family, dynamo):
    assert_same_model(export_with_torch(family, tmp_path / "model.onnx", dynamo), checkpoint(family))


def test_a_compiled_int4_graph_with_linked_weights_answers_as_onnx_runtime_does(tmp_path, checkpoint):
    path = export_with_genai(checkpoint("llama3"), tmp_path, "int4", "cpu")
    artifact = support.compile_for_here(path.parent, "cpu", tmp_path / "artifact", weights="link")
    with infc.Engine(artifact, weights_from=[path]) as engine:
        answer = engine.generate(
            TOKENS.tolist(), max_tokens=12, temperature=0, ignore_eos=True, logprobs=True
        )
    logits = runtime_logits(path, [*TOKENS, *answer.token_ids])[len(TOKENS) - 1 : -1]
    expected = logits[range(12), answer.token_ids] - np.log(np.exp(logits).sum(-1))
    # The CPU rounds activations to int8.
    np.testing.assert_allclose([each.logprob for each in answer.logprobs], expected, atol=0.1)
