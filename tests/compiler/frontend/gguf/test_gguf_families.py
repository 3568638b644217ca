"""GGUF files of hybrids, mixtures of experts and Gemma, against transformers and the same models' checkpoints."""

import json

import gguf
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import infc
import support
from gguf_cases import FAMILIES, LAYOUTS, assert_within_rounding, compiled, evaluated, model_of
from gguf_converter import convert, with_draft_layer
from gguf_writer import Type, metadata_of, random_blocks, write
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.cli import infc as cli
from infc.compiler.frontend.gguf.config import read_gguf_config
from infc.compiler.frontend.gguf.model import read_gguf_model
from infc.compiler.frontend.registry import open_model
from infc.hub.folder import ModelFolder
from infc.weights.checkpoint_reader import CheckpointReader

[TOKENS] = support.sequences(50)
EVERYDAY = "qwen3_5_moe", "qwen3_next", "gpt_oss", "gemma2", "gemma4_moe"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_matches(model, path, **reading):
    expected = support.reference_logits(model, TOKENS)
    np.testing.assert_allclose(evaluated(path, TOKENS, **reading), expected, atol=1e-4)


def weights(source):
    return {op["name"]: op for op in source.module.functions[0].ops if "tensor" in op.attributes}


def outline(source):
    return [(op.kind, op.result.type, op.attributes.get("tensor")) for op in source.module.functions[0].ops]


def quantised(tensors, kinds):
    """The tensors with some matrices in blocks, by the word after the layer, and the floats that they then hold."""
    stored, values = dict(tensors), dict(tensors)
    for name, data in tensors.items():
        if name.endswith(".weight") and (kind := kinds.get(name.split(".")[-2])):
            is_random = kind == Type.Q4_K
            stored[name] = (
                random_blocks(kind, data.shape) if is_random else (gguf.quants.quantize(data, kind), kind)
            )
            values[name] = gguf.quants.dequantize(*stored[name])
    return stored, values


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, ()) if family in EVERYDAY else slow(family, ()) for family in FAMILIES]
    + [("mixtral", ("apart",)), *(slow(*case) for case in LAYOUTS)],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_a_family_matches_transformers(tmp_path, family, layout):
    model = model_of(family)
    assert_matches(model, write(tmp_path / "model.gguf", *convert(model, *layout)))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_is_traced_as_its_checkpoint_is(tmp_path, family):
    (model := model_of(family)).config.save_pretrained(tmp_path / "checkpoint")
    paths = tmp_path / "checkpoint", write(tmp_path / "model.gguf", *convert(model))
    theirs, ours = (outline(support.read_source(path, with_weights=False)) for path in paths)
    assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {"linear_key_head_dim": 16}),
        ("qwen3_5", {"linear_num_value_heads": 2, "tie_word_embeddings": True}),
        ("qwen3_next", {"linear_key_head_dim": 16}),
        ("gpt_oss", {"rope_parameters": support.SCALED | {"rope_type": "yarn", "truncate": False}}),
        ("gemma3", {"final_logit_softcapping": 2.0}),
    ],
)
def test_a_setting_that_few_models_have_is_read(tmp_path, family, changes):
    model = model_of(family, **changes)
    assert_matches(model, write(tmp_path / "model.gguf", *convert(model)))


@pytest.mark.parametrize(
    ("architecture", "layers", "width", "heads", "head_width", "scalar"),
    [
        ("gemma2", 42, 3584, 16, 256, 256),
        ("gemma2", 46, 4608, 32, 128, 144),
        ("gemma3", 62, 5376, 32, 128, 168),
    ],
)
def test_a_27b_gemma_is_known_by_its_depth_and_scales_scores_as_its_checkpoint_says(
    tmp_path, architecture, layers, width, heads, head_width, scalar
):
    sizes = {"embedding_length": width, "attention.head_count": heads, "attention.key_length": head_width}
    tensors = {f"blk.{layer}.attn_norm.weight": np.ones(1, "f4") for layer in range(layers)}
    tensors["token_embd.weight"] = np.ones((2, width), "f4")
    write(tmp_path / "model.gguf", metadata_of(architecture, block_count=layers, **sizes), tensors)
    described = read_gguf_config(read_gguf_model(ModelFolder(tmp_path), "model.gguf"))
    assert described.settings["query_pre_attn_scalar"] == scalar


@pytest.mark.slow
def test_a_list_of_recurrent_layers_comes_before_the_interval(tmp_path):
    kinds = ["linear_attention", "full_attention", "full_attention"]
    metadata, tensors = convert(model := model_of("qwen3_5", num_hidden_layers=3, layer_types=kinds))
    metadata["qwen35.attention.recurrent_layers"] = [True, False, False]
    assert_matches(model, write(tmp_path / "model.gguf", metadata, tensors))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(), ("attn_qkv",)])
def test_gemma_4_ignores_the_keys_and_values_of_layers_that_share_them(tmp_path, layout):
    metadata, tensors = convert(model := model_of("gemma4_shared"), *layout)
    tensors["blk.4.attn_k_norm.weight"] = np.ones(32, "f4")
    if layout:
        queries = tensors.pop("blk.4.attn_q.weight")
        tensors["blk.4.attn_qkv.weight"] = np.concatenate([queries, np.ones((128, 64), "f4")])
    else:
        tensors |= {f"blk.4.attn_{part}.weight": np.ones((64, 64), "f4") for part in "kv"}
    assert_matches(model, write(tmp_path / "model.gguf", metadata, tensors))


@pytest.mark.parametrize("gate", [slow(Type.Q8_0), Type.Q4_0])
def test_both_input_projections_of_qwen3_next_keep_their_types(tmp_path, gate):
    metadata, tensors = convert(model_of("qwen3_next"))
    stored, values = quantised(tensors, {"attn_qkv": Type.Q8_0, "attn_gate": gate, "ssm_ba": Type.Q5_0})
    path = write(tmp_path / "blocks.gguf", metadata, stored)
    assert set(support.read_source(path).formats.values()) == {"f32", "q8_0", "q5_0", gate.name.lower()}
    expected = evaluated(write(tmp_path / "floats.gguf", metadata, values), TOKENS)
    np.testing.assert_allclose(evaluated(path, TOKENS), expected, atol=1e-4)


@pytest.mark.slow
def test_each_nvfp4_expert_takes_its_own_scale(tmp_path):
    metadata, tensors = convert(model_of("qwen3_moe"))
    blocks = np.random.default_rng(0).integers(0, 127, (6, 32, 36), np.uint8), Type.NVFP4
    scales = np.float32(2.0 ** np.arange(6))
    tensors |= {"blk.0.ffn_up_exps.weight": blocks, "blk.0.ffn_up_exps.scale": scales}
    source = support.read_source(write(tmp_path / "model.gguf", metadata, tensors))
    found = support.source_values(
        tmp_path, source, weights(source)["model.layers.0.mlp.experts.up_proj.weight"]
    )
    expected = gguf.quants.dequantize(*blocks) * scales[:, None, None]
    np.testing.assert_array_equal(found.reshape(6, -1, 64)[:, :32], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"weights": "link"}, {"quant": "f16"}], ids=["copy", "link", "quant"]
)
def test_blocks_that_span_two_reordered_heads_give_the_logits_of_their_values(tmp_path, options):
    # Every expert is chosen, so that rounding cannot change the choice.
    model = model_of("qwen3_5_moe", linear_num_value_heads=8, num_experts_per_tok=6)
    metadata, tensors = convert(model, "ffn_gate_up_exps")
    kinds = {
        "ssm_out": Type.Q4_K,
        "attn_qkv": Type.Q5_0,
        "attn_gate": Type.Q4_1,
        "ffn_gate_up_exps": Type.Q4_0,
    }
    stored, values = quantised(tensors, kinds)
    path = write(tmp_path / "blocks.gguf", metadata, stored)
    artifact = Artifact(
        support.compile_for_here(path, "cpu", tmp_path / "out", **options), [path] * ("weights" in options)
    )
    output = artifact.manifest.program.weights["model.layers.0.linear_attn.out_proj.weight"]
    assert output.format == options.get("quant", "q4_k")
    expected = evaluated(write(tmp_path / "floats.gguf", metadata, values), TOKENS)[24::25]
    assert_within_rounding(compiled(artifact, TOKENS, 25), expected)


def with_draft(family, folder):
    """The model, and a file and a checkpoint of it with the same multi-token-prediction layer."""
    model, generator = model_of(family), np.random.default_rng(0)
    layer = model_of(family, num_hidden_layers=1, layer_types=["full_attention"])
    join, first, second = (generator.standard_normal(shape, "f4") / 8 for shape in ((64, 128), 64, 64))
    joiner = {"eh_proj": join, "enorm": first + 1, "hnorm": second + 1}
    path = write(folder / "model.gguf", *with_draft_layer(*convert(model), convert(layer)[1], joiner))
    for name, each in ("checkpoint", model), ("layer", layer):
        each.save_pretrained(folder / name)
    own, extra = (load_file(folder / name / "model.safetensors") for name in ("checkpoint", "layer"))
    own |= {
        "mtp" + name[5:]: data
        for name, data in extra.items()
        if name.startswith(("model.layers", "model.norm"))
    }
    own |= {
        "mtp.fc.weight": join,
        "mtp.pre_fc_norm_embedding.weight": first,
        "mtp.pre_fc_norm_hidden.weight": second,
    }
    save_file(own, folder / "checkpoint/model.safetensors")
    return model, path, folder / "checkpoint"


@pytest.mark.parametrize("family", ["qwen3_5", slow("qwen3_5_moe"), slow("qwen3_next")])
def test_a_prediction_layer_is_left_out_of_the_model_and_is_the_checkpoints_draft_head(tmp_path, family):
    model, path, checkpoint = with_draft(family, tmp_path)
    assert_matches(model, path)
    ours, theirs = (support.read_source(each, draft_head=True) for each in (path, checkpoint))
    assert outline(ours) == outline(theirs)
    for weight in weights(ours).values():
        expected = support.source_values(checkpoint, theirs, weight)
        np.testing.assert_allclose(support.source_values(tmp_path, ours, weight), expected, atol=1e-6)


@pytest.mark.slow
def test_the_built_in_draft_of_a_file_drafts_and_changes_no_token(tmp_path):
    model, path, _ = with_draft("qwen3_5", tmp_path)
    prompt = TOKENS[:9].tolist()
    request = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    (batch := tmp_path / "batch.jsonl").write_text(json.dumps(request))
    flags = "--draft", "builtin", "--speculate", "draft", "--batch", batch, "--device", "cpu"
    with support.one_c_library():
        done = CliRunner().invoke(cli, ["run", *map(str, (path, *flags))])
    assert done.exit_code == 0, done.stderr
    answer = json.loads(done.stdout)
    expected = support.reference_logits(model, prompt + answer["token_ids"])[8:-1].argmax(1)
    assert answer["token_ids"] == expected.tolist() and answer["usage"]["drafted_tokens"] > 0


def changed(folder, family, keys, tensors, *layout):
    metadata, usual = convert(model_of(family), *layout)
    metadata |= {f"{metadata['general.architecture']}.{key}": value for key, value in keys.items()}
    kept = {name: data for name, data in (usual | tensors).items() if data is not None}
    return write(folder / "model.gguf", metadata, kept)


@pytest.mark.parametrize(
    ("family", "keys", "tensors", "message"),
    [
        ("qwen3_5", {"ssm.state_size": None}, {}, "ssm.state_size: Field required"),
        ("qwen3_5", {"ssm.group_count": 4}, {}, "recurrent heads that do not fit"),
        ("qwen3_5", {"attention.recurrent_layers": [True] * 3}, {}, "3 values in attention.recurrent_layers"),
        ("qwen3_5", {"nextn_predict_layers": 2}, {}, "declares 2 of its 2 layers to be drafts"),
        ("qwen3_5", {"expert_count": 4}, {}, "is a qwen35 model with 4 experts"),
        ("qwen3_moe", {"expert_used_count": 7}, {}, "chooses 7 of its 6 experts"),
        ("qwen3_moe", {"expert_feed_forward_length": None}, {}, "lacks qwen3moe.expert_feed_forward_length"),
        ("gpt_oss", {"attention.sliding_window": None}, {}, "lacks gpt-oss.attention.sliding_window"),
        ("gemma4", {"attention.shared_kv_layers": 1}, {}, "too few that make them"),
        ("gemma4", {"feed_forward_length": [96, 32]}, {}, "layers of different sizes"),
        ("gemma4", {"attention.sliding_window_pattern": [False, True]}, {}, "window in its last layer"),
        ("gemma4", {}, {"rope_freqs.weight": None}, "lacks the tensor rope_freqs.weight"),
        ("gemma4", {}, {"rope_freqs.weight": np.full(16, 2, "f4")}, "scales its rotary embedding"),
    ],
)
def test_inconsistent_settings_are_refused_from_the_header(tmp_path, family, keys, tensors, message):
    with pytest.raises(infc.InfcError, match=rf"model\.gguf .*{message}"):
        open_model(str(changed(tmp_path, family, keys, tensors)), False, BuildCache())


def test_a_file_with_no_prediction_layer_has_no_built_in_draft(tmp_path):
    with pytest.raises(infc.InfcError, match=r"model\.gguf has no multi-token-prediction layer"):
        support.read_source(changed(tmp_path, "qwen3_5", {}, {}), draft_head=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tensors", "layout", "message"),
    [
        (
            "qwen3_5",
            {"blk.2.nextn.enorm.weight": np.ones(64, "f4")},
            (),
            r"does not use: blk\.2\.nextn\.enorm",
        ),
        ("gemma4", {"blk.0.attn_v.weight": None}, (), r"lacks the tensor blk\.0\.attn_v\.weight"),
        ("qwen3_next", {"blk.0.attn_gate.weight": None}, (), r"lacks the tensor blk\.0\.attn_gate\.weight"),
        (
            "qwen3_moe",
            {"blk.1.ffn_gate_up_exps.weight": np.ones((6, 96, 64), "f4")},
            ("ffn_gate_up_exps",),
            r"has shape \[6, 96, 64\], .* \[6, 64, 64\]",
        ),
        ("mixtral", {"blk.0.ffn_up.3.weight": np.ones((96, 64), "f2")}, ("apart",), "types F16 and F32"),
    ],
)
def test_a_tensor_that_does_not_fit_the_model_is_named(tmp_path, family, tensors, layout, message):
    with pytest.raises(infc.InfcError, match=message):
        support.read_source(changed(tmp_path, family, {}, tensors, *layout))


@pytest.mark.slow
def test_a_decay_that_is_not_negative_is_refused(tmp_path):
    source = support.read_source(changed(tmp_path, "qwen3_5", {}, {"blk.0.ssm_a": np.ones(6, "f4")}))
    with pytest.raises(infc.InfcError, match=r"blk\.0\.ssm_a should hold only negative numbers"):
        CheckpointReader(tmp_path.joinpath).values(
            source.weight_sources["model.layers.0.linear_attn.A_log"], (6,)
        )
