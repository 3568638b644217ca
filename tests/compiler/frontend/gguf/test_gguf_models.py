"""GGUF models against transformers, and against llama.cpp where its tools are on the PATH."""

import json
import logging
import math

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

import infc
import llama_cpp_tools
import support
from gguf_cases import evaluated
from gguf_writer import ALPHABET, Type, metadata_of, plain_llama, random_blocks, tensors_of, write
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.cli import infc as cli
from infc.compiler.frontend.registry import open_model
from infc.compiler.options import CompileOptions
from infc.compiler.planning.precision import pass_options
from infc.weights.loader import load_weight

GROUPED, FAMILIES = support.GROUPED, support.FAMILIES
SCALED = {"rope__freq_base": 500.0, "rope__scaling__factor": 4.0}
LINEAR = {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}
CASES = {
    "llama": (
        "llama",
        ("llama", GROUPED | {"head_dim": 24}),
        {"attention__key_length": 24, "attention__value_length": 24},
    ),
    "llama3": ("llama", FAMILIES["llama3"], {"rope__freq_base": 500.0}),
    "yarn": (
        "llama",
        ("llama", FAMILIES["yarn"][1] | {"mlp_bias": True}),
        SCALED
        | {
            "rope__scaling__type": "yarn",
            "rope__scaling__original_context_length": 40,
            "rope__scaling__yarn_attn_factor": 0.88,
        },
    ),
    "linear": ("llama", ("llama", GROUPED | LINEAR), SCALED),
    "mistral": ("llama", FAMILIES["mistral"], {"attention__sliding_window": 9}),
    "qwen2": ("qwen2", ("qwen2", GROUPED), {}),
    "qwen2_windows": (
        "qwen2",
        FAMILIES["qwen2"],
        {"attention__sliding_window": 20, "attention__sliding_window_pattern": [False, True]},
    ),
    "qwen3": ("qwen3", FAMILIES["qwen3"], {"attention__key_length": 32, "attention__value_length": 32}),
    "phi3": (
        "phi3",
        FAMILIES["phi3"],
        {
            "rope__dimension_count": 8,
            "attention__sliding_window": 30,
            "attention__layer_norm_rms_epsilon": 1e-5,
        },
    ),
    "longrope": (
        "phi3",
        FAMILIES["longrope"],
        {
            "attention__sliding_window": 0,
            "attention__layer_norm_rms_epsilon": 1e-5,
            "rope__scaling__original_context_length": 80,
            "rope__scaling__attn_factor": math.sqrt(1 + math.log(2) / math.log(80)),
        },
    ),
    "gpt2": (
        "gpt2",
        ("gpt2", {}),
        {"feed_forward_length": 256, "attention__layer_norm_epsilon": 1e-5, "attention__head_count_kv": None},
    ),
}


RARE = "linear", "qwen2_windows", "longrope"


def convert(case, folder):
    architecture, family, keys = CASES[case]
    model = support.random_model(*family)
    tensors = tensors_of(model, architecture)
    if case == "llama3":
        plain = 500.0 ** -(np.arange(0, 16, 2, dtype=np.float32) / 16)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq.numpy()
    if case == "longrope":
        for length in "short", "long":
            tensors[f"rope_factors_{length}.weight"] = np.float32(support.LONGROPE[f"{length}_factor"])
    return model, write(folder / "model.gguf", metadata_of(architecture, **keys), tensors)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in RARE)) for case in CASES]
)
def test_an_architecture_matches_transformers(tmp_path, case):
    (model, path), [tokens] = convert(case, tmp_path), support.sequences(50)
    np.testing.assert_allclose(evaluated(path, tokens), support.reference_logits(model, tokens), atol=1e-4)


@pytest.mark.slow
def test_a_long_context_takes_the_long_factors(tmp_path):
    (model, path), [tokens] = convert("longrope", tmp_path), support.sequences(100)
    expected = support.reference_logits(model, tokens)
    np.testing.assert_allclose(evaluated(path, tokens, max_context=160), expected, atol=1e-4)


@pytest.mark.slow
def test_rope_scaling_replaces_the_files_own(tmp_path):
    (_, path), [tokens] = convert("linear", tmp_path), support.sequences(200)
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0, "original_max_position_embeddings": 160}
    model = support.random_model("llama", GROUPED | {"rope_parameters": rope, "max_position_embeddings": 320})
    actual = evaluated(path, tokens, rope_scaling={"rope_type": "yarn", "factor": 2})
    np.testing.assert_allclose(actual, support.reference_logits(model, tokens), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case not in ("mistral", "qwen2_windows")])
def test_an_architecture_matches_llama_cpp(tmp_path, case):
    """llama.cpp applies no sliding window to these architectures, so the text is shorter than Phi-3's."""
    _, path = convert(case, tmp_path)
    flags = ["-t", "1", "-c", "256", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--save-logits"]
    flags += "-p", "The quick fox, 42 times.", "--logits-output-dir", tmp_path
    llama_cpp_tools.run(llama_cpp_tools.find("llama-debug"), "-m", path, *flags)
    tokens = np.fromfile(tmp_path / "llamacpp-model-tokens.bin", np.int32)
    expected = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    # Its GELU is a table of fp16.
    np.testing.assert_allclose(
        evaluated(path, tokens, max_context=160)[-1], expected, atol=5e-3 if case == "gpt2" else 1e-4
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"blk.1.attn_sinks.weight": np.ones(4, "f4")},
            r"model\.gguf .* does not use: blk\.1\.attn_sinks\.weight",
        ),
        ({"blk.0.ffn_up.weight": None}, r"model\.gguf lacks the tensor blk\.0\.ffn_up\.weight"),
        (
            {"blk.0.attn_k.weight": np.ones((64, 64), "f4")},
            r"attn_k\.weight has shape \[64, 64\], .* \[32, 64\]",
        ),
    ],
)
def test_a_tensor_too_many_too_few_or_misshapen_is_named(tmp_path, change, message):
    metadata, tensors = plain_llama()
    kept = {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}
    with pytest.raises(infc.InfcError, match=message):
        support.read_source(write(tmp_path / "model.gguf", metadata, kept))


def test_an_nvfp4_matrix_takes_the_global_scale_that_lies_beside_it(tmp_path):
    metadata, tensors = plain_llama()
    blocks = np.random.default_rng(0).integers(0, 127, (32, 36), np.uint8), Type.NVFP4
    scales = {"blk.0.attn_v.scale": np.float32([0.25]), "blk.0.attn_v.input_scale": np.float32([9])}
    source = support.read_source(
        write(tmp_path / "a.gguf", metadata, tensors | scales | {"blk.0.attn_v.weight": blocks})
    )
    weight = next(
        op for op in source.module.functions[0].ops if "0.self_attn.v" in op.attributes.get("name", "")
    )
    np.testing.assert_array_equal(
        support.source_values(tmp_path, source, weight), gguf.quants.dequantize(*blocks) / 4
    )


def test_overrides_know_a_tied_head_and_the_files_names_even_with_random_weights(tmp_path):
    path = write(tmp_path / "model.gguf", *plain_llama())
    rules = "output.weight=q8_0", "blk.1.ffn_up=q4_0", "model.layers.0.mlp.up_proj.weight.T[0:8]=f16"
    opened, source = open_model(str(path), False, BuildCache()), support.read_source(path, with_weights=False)
    assert pass_options("generate", opened, source, CompileOptions(quant_override=rules)).overrides == {
        "model.embed_tokens.weight": "q8_0",
        "model.layers.1.mlp.up_proj.weight": "q4_0",
        "model.layers.0.mlp.up_proj.weight": "f16",
    }


def test_scaling_a_llama_3_file_again_needs_its_trained_context(tmp_path):
    with pytest.raises(infc.InfcError, match="original_max_position_embeddings"):
        support.read_source(convert("llama3", tmp_path)[1], rope_scaling={"rope_type": "yarn", "factor": 8})


def mixed_llama():
    """Q4_K but for one IQ3_S matrix, and a Q8_0 embedding."""
    metadata, tensors = plain_llama(256, 256, 1)
    for name, tensor in tensors.items():
        if name == "token_embd.weight":
            tensors[name] = gguf.quants.quantize(tensor, Type.Q8_0), Type.Q8_0
        elif tensor.ndim == 2:
            tensors[name] = random_blocks(Type.IQ3_S if "attn_k" in name else Type.Q4_K, tensor.shape)
    return metadata, tensors


def test_random_weights_keep_the_files_types_and_a_widened_type_gets_one_notice(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("infc"), "propagate", True)
    source = support.read_source(
        write(tmp_path / "model.gguf", *mixed_llama()), with_weights=False, max_context=64
    )
    assert (source.weight_sources, source.max_context) == ({}, 64)
    assert set(source.formats.values()) == {"q8_0", "q4_k", "iq3_s_wide", "f32"}
    [notice] = caplog.messages
    # 128 blocks grow from 110 bytes to 128 of codes, 8 of group scales and 4 of scale.
    assert all(
        part in notice for part in ("IQ3_S", "blk.0.attn_k.weight", f"{128 * (140 - 110):,} bytes more")
    )


@pytest.mark.slow
def test_one_file_three_shards_and_links_to_them_hold_exactly_the_values_that_gguf_gives(tmp_path):
    metadata, tensors = mixed_llama()
    single = write(tmp_path / "single.gguf", metadata, tensors)
    (tmp_path / "split").mkdir()
    write(tmp_path / "split" / "model.gguf", metadata, tensors, split_max_tensors=4)
    first, second, _ = sorted((tmp_path / "split").iterdir())
    whole, split = (
        Artifact(support.compile_for_here(path, "cpu", tmp_path / path.stem)) for path in (single, second)
    )
    assert whole.manifest.files == split.manifest.files
    assert split.manifest.model.name == "model"
    linked = Artifact(
        support.compile_for_here(tmp_path / "split", "cpu", tmp_path / "linked", weights="link"), [first]
    )
    for ours, theirs, heads in ("q_proj", "attn_q", 4), ("k_proj", "attn_k", 2), ("v_proj", "attn_v", 0):
        values = gguf.quants.dequantize(*tensors[f"blk.0.{theirs}.weight"])
        expected = values.reshape(heads, -1, 2, 256).swapaxes(1, 2).reshape(-1, 256) if heads else values
        for artifact in whole, linked:
            np.testing.assert_array_equal(
                load_weight(artifact, f"model.layers.0.self_attn.{ours}.weight").dense(), expected
            )


@pytest.mark.slow
def test_run_takes_a_gguf_and_its_draft_and_stops_where_the_template_ends_a_turn(llama, tmp_path):
    write(tmp_path / "tiny-F32.gguf", metadata_of("llama"), tensors_of(llama, "llama"))
    requests = [
        {"id": 1, "prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True},
        {"id": 2, "messages": [{"role": "user", "content": "Hi"}], "logit_bias": {support.END_OF_TURN: 100}},
    ]
    (batch := tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, requests)))
    flags = "--draft", f"{tmp_path}:f32", "--speculate", "draft", "--batch", batch, "--device", "cpu"
    done = CliRunner().invoke(cli, ["run", *map(str, (tmp_path, *flags))])
    assert done.exit_code == 0, done.stderr
    raw, chat = map(json.loads, done.stdout.splitlines())
    prompt = [support.BEGIN, *map(ALPHABET.index, "Hello")]
    assert (
        raw["token_ids"]
        == support.reference_logits(llama, prompt + raw["token_ids"])[5:-1].argmax(1).tolist()
    )
    assert raw["usage"]["accepted_tokens"] == raw["usage"]["drafted_tokens"] > 0
    assert (chat["text"], chat["finish_reason"]) == ("", "stop")


@pytest.mark.slow
def test_smollm2_as_gguf_has_the_tokens_template_and_logits_of_its_checkpoint(tmp_path):
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from infc.compiler.frontend.registry import local_copy

    folder = local_copy("HuggingFaceTB/SmolLM2-135M-Instruct", with_weights=True)
    from harness import llama_peer

    llama_peer.write_gguf(folder, path := tmp_path / "smol.gguf")
    theirs, text = AutoTokenizer.from_pretrained(folder), support.read_source(path, max_context=64).text
    assert (text.chat_templates["default"], theirs.eos_token_id in text.stop_tokens) == (
        theirs.chat_template,
        True,
    )
    prompt = "<|im_start|>user\na\n\n1. b é 2024<|im_end|>\n"
    tokens = Tokenizer.from_str(text.tokenizer).encode(prompt).ids
    assert tokens == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(prompt).ids
    expected = support.reference_logits(AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), tokens)
    np.testing.assert_allclose(evaluated(path, tokens, max_context=64), expected, atol=2e-3)
    path.unlink()
