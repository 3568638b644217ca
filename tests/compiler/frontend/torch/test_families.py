"""Compiled models against transformers."""

import pytest
import transformers

import infc
import support
from infc.artifact.reader import Artifact
from infc.simulator.driver import SimulatedDriver
from support import assert_matches


@pytest.mark.parametrize("family", ["llama3", "yarn", "mistral", "qwen2", "qwen3", "phi3", "gpt2"])
def test_a_family_matches_on_ragged_chunks_over_two_stages(checkpoint, tmp_path, family):
    artifact = support.compile_for_here(checkpoint(family), "cpu,cpu", tmp_path / "out")
    assert_matches(artifact, support.random_model(*support.FAMILIES[family]))


def test_a_hybrid_with_experts_and_gpt_oss_match_too(hybrid_artifact, window_artifact):
    assert_matches(hybrid_artifact, support.random_model(*support.LONG_HYBRID))
    assert_matches(window_artifact, support.random_model(*support.LONG_WINDOWED))


NOT_DENSE = [name for name in support.FAMILIES if name not in support.DENSE]


@pytest.mark.slow
@pytest.mark.parametrize("family", NOT_DENSE)
def test_a_family_matches_on_the_cpu(checkpoint, tmp_path, family):
    artifact = support.compile_for_here(checkpoint(family), "cpu", tmp_path / "out")
    assert_matches(artifact, support.random_model(*support.FAMILIES[family]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [name if name in ("qwen3_5_moe", "gpt_oss") else support.exhaustive(name) for name in NOT_DENSE]
)
def test_a_family_matches_on_two_different_cards_and_on_the_cpu(checkpoint, tmp_path, family):
    path = support.compile_for_here(checkpoint(family), "rtx3090,rtx5090", tmp_path / "out", candidates=1)
    model, driver = (
        support.random_model(*support.FAMILIES[family]),
        SimulatedDriver.for_artifact(Artifact(path)),
    )
    assert_matches(path, model, device="cpu")
    # The last step has few tokens, and so other kernels.
    assert_matches(path, model, (48, 1, 25), driver=driver, check=False)


WINDOW = support.GROUPED | {"head_dim": 16, "sliding_window": 9}
EXPERTS = support.GROUPED | support.SHARED_EXPERT | {"head_dim": 16, "num_local_experts": 6}
GROUPS = EXPERTS | {"n_routed_experts": 6, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
OTHERS = {
    "olmo2": support.GROUPED,
    "olmo3": WINDOW,
    "granite": support.GROUPED
    | {"residual_multiplier": 0.3, "logits_scaling": 2.0, "attention_multiplier": 0.2},
    "gpt_neox": {"intermediate_size": 96},
    "starcoder2": WINDOW,
    "exaone4": WINDOW,
    "smollm3": support.GROUPED | {"no_rope_layer_interval": 2},
    "seed_oss": support.GROUPED | {"head_dim": 16},
    "qwen2_moe": EXPERTS,
    "olmoe": EXPERTS,
    "granitemoe": EXPERTS,
    "minimax_m2": EXPERTS,
    "lfm2": support.GROUPED | {"layer_types": ["conv", "full_attention"], "conv_bias": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", OTHERS)
def test_other_decoders_need_no_code_either(tmp_path, model_type):
    model = support.random_model(model_type, OTHERS[model_type])
    model.save_pretrained(tmp_path / "model")
    assert_matches(support.compile_for_here(tmp_path / "model", "cpu,cpu", tmp_path / "out"), model)


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("cohere2", WINDOW, "aten.slice in Cohere2Attention"),
        ("glm4_moe", GROUPS, "in Glm4MoeTopkRouter"),
        ("phimoe", EXPERTS, "aten.max in PhimoeTopKRouter"),
        ("llama4_text", EXPERTS, "aten.view_as_complex in Llama4TextAttention"),
        ("mamba2", {"num_heads": 4, "head_dim": 32, "n_groups": 1}, "aten.* in Mamba2Mixer"),
        ("bloom", {}, "attention is its own code"),
    ],
)
def test_the_rest_are_refused_with_the_op_named(tmp_path, model_type, settings, named):
    transformers.AutoConfig.for_model(model_type, **support.COMMON | settings).save_pretrained(tmp_path)
    with pytest.raises(infc.InfcError, match=f"Unsupported op .*{named}"):
        support.read_source(tmp_path, with_weights=False)


def test_rope_scaling_extends_the_context_as_the_same_config_would(checkpoint, llama, tmp_path):
    artifact = support.compile_for_here(
        checkpoint("llama"), "cpu", tmp_path / "out", rope_scaling={"type": "yarn", "factor": 2}
    )
    assert Artifact(artifact).manifest.model.max_context == 2 * support.CONTEXT
    rope = {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 2.0,
        "original_max_position_embeddings": support.CONTEXT,
    }
    scaled = support.random_model(
        "llama", support.GROUPED | {"rope_parameters": rope, "max_position_embeddings": 320}
    )
    scaled.load_state_dict(llama.state_dict())
    assert_matches(artifact, scaled, lengths=(300,))


@pytest.mark.slow
def test_a_long_context_chooses_the_long_rope_table(checkpoint, tmp_path):
    artifact = support.compile_for_here(checkpoint("longrope"), "cpu", tmp_path / "out", max_context=160)
    # transformers uses that table for every position of a sequence that is longer than the trained 80.
    assert_matches(artifact, support.random_model(*support.FAMILIES["longrope"]), lengths=(120, 90))
