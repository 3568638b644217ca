"""The GGUF architectures with indexers or several streams, against transformers and the bench extra's llama.cpp."""

from functools import cache

import gguf
import numpy as np
import pytest

import llama_cpp_tools
import support
from gguf_architectures import CASES as OLDER_CASES
from gguf_cases import evaluated
from gguf_checkpoint_converter import convert as convert_older
from gguf_sparse_converter import convert
from gguf_writer import Type, write
from harness.small_models import small_config, small_model
from infc import InfcError
from infc.passes.choose_formats import packed_weights

pytestmark = pytest.mark.slow
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 40}
# llama.cpp rotates an indexer's keys by a Hadamard matrix of at least this width.
_INDEXER = {"index_head_dim": 64}
_ROUTER = {"routed_scaling_factor": 1.7, "num_experts_per_tok": 3}
CASES = {
    "deepseek32": (
        "deepseek_v32",
        _INDEXER | _ROUTER | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm-dsa": ("glm_moe_dsa", _INDEXER | _ROUTER | {"indexer_types": ["full", "shared", "full"]}),
    "glm5-next": ("glm5_next", _INDEXER | _ROUTER | {"swiglu_limit": 1.5, "linear_lower_bound": -3.0}),
    "deepseek4": (
        "deepseek_v4",
        {
            **_INDEXER,
            **_ROUTER,
            "head_dim": 128,
            "swiglu_limit": 1.5,
            "compress_rates": None,
            "mlp_layer_types": ["hash_moe", "moe", "moe"],
            "rope_theta": 500.0,
            "rope_parameters": _YARN,
        },
    ),
    "qwen4exp": (
        "qwen4_exp_text",
        {
            "output_gate_type": "sigmoid",
            "linear_value_head_dim": 16,
            "seed": 7,
            "rope_parameters": {
                "rope_theta": 500.0,
                "partial_rotary_factor": 0.5,
                "mrope_section": [2, 1, 1],
            },
        },
    ),
}


@cache
def model_of(name):
    return small_model(small_config(CASES[name][0], **CASES[name][1]))


@cache
def tokens_of(name):
    """They pass every budget and window, and DeepSeek-V4's pass its longest block."""
    return support.without_ties(model_of(name), support.sequences(140 if name == "deepseek4" else 60)[0])


def written(folder, name, keys=None, tensors=None):
    metadata, usual = convert(model_of(name))
    metadata |= {f"{name}.{key}": value for key, value in (keys or {}).items()}
    kept = {name: data for name, data in (usual | (tensors or {})).items() if data is not None}
    return write(folder / "model.gguf", metadata, kept)


@pytest.mark.parametrize("name", CASES)
def test_a_file_has_its_checkpoints_logits(tmp_path, name):
    expected = support.reference_logits(model_of(name), tokens_of(name))
    np.testing.assert_allclose(evaluated(written(tmp_path, name), tokens_of(name)), expected, atol=2e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_file_has_llama_cpps_logits(once, tmp_path, name):
    prefix = llama_cpp_tools.bench_extra()
    program = once("newer-logits", lambda path: llama_cpp_tools.build_logits_program(path, prefix))
    path, tokens = written(tmp_path, name), tokens_of(name)
    np.testing.assert_allclose(
        evaluated(path, tokens), llama_cpp_tools.logits(program, path, tokens), atol=5e-4
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["deepseek4", "qwen4exp"])
def test_quantised_matrices_that_are_grouped_joined_or_mapped_keep_their_values(tmp_path, name):
    _, tensors = convert(model_of(name))
    words = "attn_output_a", "indexer.q_proj", "indexer.k_proj", "hc_attn_fn", "hc_ffn_down", "compressor_ape"
    matrices = [each for each in tensors if any(word in each for word in words)]
    blocks = {each: (gguf.quants.quantize(tensors[each], Type.Q8_0), Type.Q8_0) for each in matrices}
    values = {each: gguf.quants.dequantize(*block) for each, block in blocks.items()}
    expected = evaluated(written(tmp_path, name, tensors=values), tokens_of(name))
    path = written(tmp_path, name, tensors=blocks)
    assert "q8_0" in support.read_source(path).formats.values()
    np.testing.assert_allclose(evaluated(path, tokens_of(name)), expected, atol=1e-4)
    support.compile_for_here(path, "cpu", tmp_path / "out")


def test_deepseek_v4_may_declare_a_prediction_layer_that_it_leaves_out(tmp_path):
    source = support.read_source(written(tmp_path, "deepseek4", {"nextn_predict_layers": 1}))
    assert any(name.startswith("model.layers.2.") for name in source.formats)


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("deepseek4", {"attention.compress_ratios": [0, 4, 12]}, {}, "other than 0, 4 and 128"),
        ("deepseek4", {"expert_gating_func": 2}, {}, "expert_gating_func = 2"),
        ("deepseek4", {"swiglu_clamp_shexp": [3.0] * 3}, {}, "different limits"),
        (
            "deepseek4",
            {},
            {"blk.0.ffn_gate_tid2eid.weight": None},
            r"lacks the tensor blk\.0\.ffn_gate_tid2eid",
        ),
        ("deepseek4", {}, {"blk.0.ffn_gate_tid2eid.weight": np.zeros((300, 3), "i4")}, "3 different experts"),
        (
            "glm-dsa",
            {"context_length": 1 << 20, "attention.indexer.types": None},
            {},
            r"lacks .*indexer\.types",
        ),
        ("qwen4exp", {"ple.head_offsets": [0, 1, 2, 1279]}, {}, "some of its table's 1,280 rows"),
        ("qwen4exp", {"ple.layer_multipliers": [3, 5]}, {}, "should be 3 whole numbers"),
        ("qwen4exp", {"ple.head_vocab_sizes": None}, {}, r"lacks a list .*ple\.head_vocab_sizes"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, name, keys, tensors, message):
    with pytest.raises(InfcError, match=message):
        support.read_source(written(tmp_path, name, keys, tensors))


def _draft_parts(name):
    """The contents of a model's file, and the layer of it that a draft's is like."""
    if name in CASES:
        return *convert(model_of(name)), 2 if name == "qwen4exp" else 1
    metadata, tensors = convert_older(OLDER_CASES[name].model())
    return metadata, tensors, 1


@pytest.mark.parametrize("name", ["glm-4.5", "deepseek-v3", "glm-dsa", "glm5-next", "qwen4exp"])
def test_a_prediction_layer_has_the_weights_of_its_block(tmp_path, name):
    metadata, tensors, like = _draft_parts(name)
    prefix, generator = metadata["general.architecture"], np.random.default_rng(0)
    count, is_wide = metadata[f"{prefix}.block_count"], name == "qwen4exp"
    layer = {key.removeprefix(f"blk.{like}."): data for key, data in tensors.items() if f"blk.{like}." in key}
    layer |= {key[6:]: data for key, data in tensors.items() if key.startswith("blk.0.indexer")}
    layer = {key: data for key, data in layer.items() if is_wide or not key.startswith("hc_")}
    shapes = {"eh_proj": (64, 128), "enorm": 64, "hnorm": 256 if is_wide else 64}
    shapes |= (
        {"hc_head_norm": 256, "hc_head_down": (32, 256), "hc_head_up": (256, 32)}
        if is_wide
        else {"shared_head_norm": 64}
    )
    own = {word: generator.standard_normal(shape, "f4") for word, shape in shapes.items()}
    layer |= {f"nextn.{word}.weight": data for word, data in own.items()}
    tensors |= {f"blk.{count}.{key}": data for key, data in layer.items()}
    metadata |= {f"{prefix}.block_count": count + 1, f"{prefix}.nextn_predict_layers": 1}
    metadata |= {
        key: [*value, value[like]]
        for key, value in metadata.items()
        if isinstance(value, list) and len(value) == count and key.endswith(("_kv", "ratios", "exp"))
    }
    path = write(tmp_path / "model.gguf", metadata, tensors)
    model, draft = support.read_source(path), support.read_source(path, draft_head=True)
    expected = {
        "mtp.fc.weight": own["eh_proj"],
        "mtp.fc_embedding.weight": own["eh_proj"][:, :64],
        "mtp.fc_hidden.weight": own["eh_proj"][:, 64:],
        "model.hyper_connection_mixer.input_mix_weight_down.weight": own.get("hc_head_down"),
        "model.hyper_connection_mixer.input_mix_weight_up.weight": own.get("hc_head_up"),
    }
    theirs = {op["tensor"]: op for op in packed_weights(model.module)}
    for op in packed_weights(draft.module):
        if (values := expected.get(op["tensor"])) is None:
            values = support.source_values(
                tmp_path, model, theirs[op["tensor"].replace("s.0.", f"s.{like}.")]
            )
        np.testing.assert_array_equal(support.source_values(tmp_path, draft, op), values)
    assert any(op["tensor"].startswith("mtp.fc") for op in packed_weights(draft.module))
