"""The GGUF architectures of `gguf_architectures`, against transformers and llama.cpp, and what each refuses."""

import gguf
import numpy as np
import pytest
import transformers

import llama_cpp_tools
import support
from gguf_architectures import CASES, Case
from gguf_cases import assert_within_rounding, compiled, evaluated
from gguf_checkpoint_converter import convert
from gguf_writer import Type, write
from harness.small_models import CONTEXT
from infc import InfcError
from infc.artifact.reader import Artifact
from infc.compiler.frontend.gguf.config import read_gguf_config
from infc.compiler.frontend.gguf.model import read_gguf_model
from infc.hub.folder import ModelFolder

# It is longer than the windows, and than the context before YaRN.
[TOKENS] = support.sequences(60)
EVERYDAY = "glm-4.5", "deepseek-v3", "deepseek-v2-lite", "nemotron-3", "granite-4-h", "kimi-linear"


@pytest.fixture(scope="module")
def their_logits(once):
    program = once("llama-logits", llama_cpp_tools.build_logits_program)
    return lambda path, tokens=TOKENS: llama_cpp_tools.logits(program, path, tokens)


def written(folder, name, keys=None, tensors=None):
    """The file of a case, with some of its keys or tensors replaced, or left out if they are None."""
    metadata, usual = CASES[name].contents(CASES[name].model())
    metadata |= {f"{metadata['general.architecture']}.{key}": value for key, value in (keys or {}).items()}
    kept = {name: data for name, data in (usual | (tensors or {})).items() if data is not None}
    return write(folder / "model.gguf", metadata, kept)


def settings_of(path):
    return read_gguf_config(read_gguf_model(ModelFolder(path.parent), path.name)).settings


@pytest.mark.parametrize(
    "name",
    [*EVERYDAY, *(pytest.param(name, marks=pytest.mark.slow) for name in CASES if CASES[name].differs)],
)
def test_an_architecture_has_its_checkpoints_logits(tmp_path, name):
    model = CASES[name].model()
    path = write(tmp_path / "model.gguf", *CASES[name].contents(model))
    np.testing.assert_allclose(evaluated(path, TOKENS), support.reference_logits(model, TOKENS), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name].differs])
def test_an_architecture_has_llama_cpps_logits_and_its_checkpoints(their_logits, tmp_path, name):
    model = CASES[name].model()
    ours = evaluated(path := write(tmp_path / "model.gguf", *CASES[name].contents(model)), TOKENS)
    np.testing.assert_allclose(ours, support.reference_logits(model, TOKENS), atol=1e-4)
    # llama.cpp looks GELU up in a table of fp16 numbers.
    has_gelu = "gelu" in getattr(model.config, "hidden_act", "")
    np.testing.assert_allclose(ours, their_logits(path), atol=5e-3 if has_gelu else 5e-4)


@pytest.mark.slow
def test_a_deepseek_file_that_llama_cpp_quantised_keeps_its_types_and_has_its_logits(their_logits, tmp_path):
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size", "kv_lora_rank"], 256)
    heads = {"qk_nope_head_dim": 96, "qk_rope_head_dim": 32, "v_head_dim": 64, "q_lora_rank": 256}
    # Every expert is chosen, so that rounding cannot change the choice.
    experts = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
    metadata, tensors = convert(
        Case("deepseek_v3", sizes | heads | experts | {"initializer_range": 0.05}).model()
    )
    # Random layers that drown the embedding amplify each other's rounding.
    tensors["token_embd.weight"] *= 10
    wide = write(tmp_path / "wide.gguf", metadata, tensors)
    path = llama_cpp_tools.quantize(wide, tmp_path / "model.gguf", "q4_k_m")
    artifact = Artifact(support.compile_for_here(path, "cpu", tmp_path / "out"))
    stored = {tensor.name: tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(path).tensors}
    for part, word in ("keys", "attn_k_b"), ("values", "attn_v_b"):
        weight = artifact.manifest.program.weights[f"model.layers.1.self_attn.kv_b_proj.weight.{part}"]
        assert weight.format == stored[f"blk.1.{word}.weight"] and weight.format.startswith("q")
    assert_within_rounding(compiled(artifact, TOKENS, 12), their_logits(path)[11::12])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words", "formats"),
    [
        ("early-deepseek-v2-lite", ["attn_kv_b"], {"f32", "f16", "q8_0"}),
        ("granite-4-h", ["ffn_gate_shexp", "ffn_up_shexp", "attn_q", "ssm_in"], {"f32", "q8_0"}),
        ("gpt-neox", ["attn_qkv"], {"f32", "q8_0"}),
    ],
)
def test_blocks_that_are_divided_joined_or_reordered_keep_their_values(tmp_path, name, words, formats):
    metadata, tensors = CASES[name].contents(CASES[name].model())
    matrices = [each for each in tensors if each.endswith(tuple(f".{word}.weight" for word in words))]
    blocks = {each: (gguf.quants.quantize(tensors[each], Type.Q8_0), Type.Q8_0) for each in matrices}
    values = {each: gguf.quants.dequantize(*block) for each, block in blocks.items()}
    path = write(tmp_path / "blocks.gguf", metadata, tensors | blocks)
    assert set(support.read_source(path).formats.values()) == formats
    expected = evaluated(write(tmp_path / "floats.gguf", metadata, tensors | values), TOKENS)
    np.testing.assert_allclose(evaluated(path, TOKENS), expected, atol=1e-4)


def test_llama_4_has_the_chunks_and_the_temperature_that_no_file_holds(tmp_path):
    settings, published = settings_of(written(tmp_path, "llama-4-scout")), transformers.Llama4TextConfig()
    for name in "attention_chunk_size", "floor_scale", "attn_scale", "attn_temperature_tuning":
        assert settings[name] == getattr(published, name)
    assert settings["layer_types"] == published.layer_types[:4]


def test_a_model_with_no_rope_has_its_files_context(tmp_path):
    assert support.read_source(written(tmp_path, "kimi-linear"), with_weights=False).max_context == CONTEXT


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("glm-4.5", {"expert_gating_func": 1}, "expert_gating_func = 1"),
        ("glm-4.5", {"expert_group_used_count": None}, r"from 0 \(expert_group_used_count\) of 4 groups"),
        ("glm-4.5", {"expert_shared_count": 0}, "lacks glm4moe.expert_shared_count"),
        ("glm-4v", {"rope.dimension_sections": [1, 1, 1, 1]}, "a fourth part in rope.dimension_sections"),
        ("deepseek-v3", {"nextn_predict_layers": 1}, r"blk\.1 to be a draft .* no nextn tensors"),
        ("deepseek-v3", {"expert_gating_func": 1}, "a softmax router with expert_weights_norm"),
        ("deepseek-v3", {"expert_gating_func": 3}, "expert_gating_func = 3"),
        ("deepseek-v3", {"attention.temperature_scale": 0.1}, "attention.temperature_scale"),
        (
            "deepseek-v3",
            {"rope.scaling.yarn_log_multiplier": None},
            "other than YaRN with .*yarn_log_multiplier",
        ),
        ("deepseek-v3", {"rope.scaling.attn_factor": 2.0}, "rope.scaling.attn_factor"),
        ("ministral-3", {"attention.temperature_length": 7}, "attention.temperature_length"),
        ("ministral-3", {"attention.scale": 1.0}, "attention.scale"),
        ("nemotron-h", {"ssm.group_count": 3}, "recurrent heads that do not fit"),
        ("nemotron-h", {"feed_forward_length": [32, 96, 0]}, "layers of different sizes"),
        ("granite", {"rope.scaling.finetuned": False}, "rope.scaling.finetuned"),
        ("granite-4-h", {"rope.dimension_count": 8}, "rotates 8 of each head's 16"),
        ("llama-4-scout", {"attention.sliding_window": 0}, "attention.sliding_window = 0"),
        ("command-r7b", {"attention.sliding_window": None}, "lacks cohere2.attention.sliding_window"),
        ("kimi-linear", {"expert_weights_norm": False}, "expert_weights_norm"),
        ("olmoe", {"expert_weights_norm": True}, "expert_weights_norm"),
        ("olmoe", {"attention.clamp_kqv": 8.0}, "attention.clamp_kqv"),
        ("olmo-3", {"rope.scaling.yarn_truncate": False}, "yarn_truncate"),
        ("command-r7b", {"attention.rope_pattern": [True] * 4}, "attention.rope_pattern"),
        ("minimax-m2", {"expert_weights_scale": 2.0}, "expert_weights_scale"),
        ("lfm2", {"attention.sliding_window": 8}, "attention.sliding_window"),
    ],
)
def test_a_key_that_an_architecture_cannot_follow_is_named(tmp_path, name, keys, message):
    with pytest.raises(InfcError, match=rf"model\.gguf .*{message}"):
        settings_of(written(tmp_path, name, keys))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("deepseek-v3", {"blk.1.attn_v_b.weight": None}, r"lacks the tensor blk\.1\.attn_v_b\.weight"),
        ("deepseek-v3", {"blk.0.attn_k_b.weight": np.ones((4, 16, 32), "f4")}, r"implies \[4, 32, 16\]"),
        ("nemotron-h", {"blk.0.ssm_norm.weight": np.ones((4, 24), "f4")}, r"implies \[2, 48\]"),
        (
            "granite-4-h",
            {"blk.0.ffn_up_shexp.weight": np.ones((32, 64), "f2")},
            "ffn_up_shexp.weight are F16 and F32",
        ),
    ],
)
def test_a_tensor_that_does_not_fit_an_architecture_is_named(tmp_path, name, tensors, message):
    with pytest.raises(InfcError, match=message):
        support.read_source(written(tmp_path, name, tensors=tensors))
