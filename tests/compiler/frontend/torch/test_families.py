"""Compiled models against transformers."""

from functools import cache
from itertools import cycle

import numpy as np
import pytest

import census
import infc
import support
from harness.small_models import small_config
from infc.artifact.reader import Artifact
from infc.compiler.build import create_build
from infc.compiler.frontend.torch.aten import RULES
from infc.compiler.frontend.torch.meta_model import scale_rope
from infc.compiler.lowering.kernels import lower
from infc.compiler.programs import trace_programs
from infc.ir.evaluator import Evaluator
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
    "family", [name if name == "qwen3_5_moe" else support.exhaustive(name) for name in NOT_DENSE]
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


NEW_STATES = (
    "glm4_moe_lite",
    "nemotron_h",
    "kimi_linear",
    "llama4_text",
    "qwen4_text",
    "deepseek_v32",
    "glm5_next",
    "deepseek_v4",
)
"""Latent attention, Mamba2, KDA, chunked attention, sparse attention by blocks and over latents, and two kinds of
pooling between mixed streams."""
LIKE_THOSE = (
    "qwen4_moe_text qwen4_exp_text glm4_moe deepseek_v3 ministral3 granitemoehybrid cohere2 ernie4_5_moe"
)
OTHERS = (
    "olmo2 olmo3 granite gpt_neox starcoder2 exaone4 smollm3 seed_oss qwen2_moe olmoe granitemoe minimax_m2 lfm2 "
    "deepseek_v2 glm4 mimo_v2_flash olmo_hybrid sarvam_moe opt roberta xglm phimoe ergo"
)


@pytest.mark.slow
@pytest.mark.parametrize("family", NEW_STATES)
def test_each_kind_of_state_matches_on_the_cpu(family_artifact, family):
    assert_matches(family_artifact(family), support.family_model(family))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "target"),
    list(zip([*NEW_STATES, *LIKE_THOSE.split()], cycle(["rtx4090", "rtx5090", "rtx3090", "h100"]))),
)
def test_a_newer_family_matches_on_a_card_and_on_the_cpu(tmp_path, family, target):
    (model := support.family_model(family)).save_pretrained(tmp_path / "model")
    path = support.compile_for_here(tmp_path / "model", target, tmp_path / "out", candidates=1)
    assert_matches(path, model, device="cpu")
    assert_matches(path, model, (48, 1, 25), driver=SimulatedDriver.for_artifact(Artifact(path)), check=False)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*LIKE_THOSE.split(), *OTHERS.split()])
def test_other_decoders_trace_to_the_same_logits_and_every_kernel_has_a_lowering(tmp_path, family):
    (model := support.family_model(family)).save_pretrained(tmp_path / "model")
    prompt = support.without_ties(model, support.sequences(70)[0])
    traced = trace_programs(create_build(tmp_path / "model", target="cpu").inputs, None)["model"]
    assert all(lower(kernel, support.CONTEXT).name == kernel.name for kernel in traced.kernels.functions)

    @cache
    def weight(op):
        known = traced.module.constants.get(op["name"])
        return support.source_values(tmp_path / "model", traced.source, op) if known is None else known

    evaluator, expected = Evaluator(weight, 96), support.reference_logits(model, prompt)
    for _, step in support.ragged_steps([prompt], 23):
        logits = evaluator.run(traced.module, step)[1][0]
        np.testing.assert_allclose(logits, expected[step.chunks[0].end - 1], atol=2e-2)


@pytest.mark.slow
def test_latent_attention_caches_the_latent_and_the_rotated_key_alone(family_artifact):
    config, program = (
        support.family_model("glm4_moe_lite").config,
        Artifact(family_artifact("glm4_moe_lite")).manifest.program,
    )
    token_bytes = sum(each.page_bytes for each in program.caches.values()) / 16
    assert token_bytes == 2 * (config.kv_lora_rank + config.qk_rope_head_dim) * config.num_hidden_layers


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("glm5_next", {"index_kpool": 16, "index_topk": 32, "hc_mult": 3, "hc_sinkhorn_iters": 2}),
        ("deepseek_v4", {"sliding_window": 160, "hc_sinkhorn_iters": 1, "tie_word_embeddings": True}),
    ],
)
def test_other_blocks_windows_and_streams_match_over_two_stages(tmp_path, family, changes):
    (model := support.family_model(family, **changes)).save_pretrained(tmp_path / "model")
    assert_matches(
        support.compile_for_here(tmp_path / "model", "cpu,cpu", tmp_path / "out"), model, (160, 34)
    )


@pytest.mark.slow
@pytest.mark.parametrize("experts", [(3, 3), (0, 16), (-1, 2)])
def test_a_table_that_repeats_an_expert_or_names_none_is_refused(tmp_path, experts):
    model = support.family_model("deepseek_v4")
    table = model.model.layers[2].mlp.gate.tid2eid
    table[77] = table.new_tensor(experts)
    model.save_pretrained(tmp_path)
    with pytest.raises(
        infc.InfcError, match=r"layers\.2\.mlp\.gate\.tid2eid should give .* 2 different experts"
    ):
        support.read_source(tmp_path)


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("longcat_flash", "aten.floor_divide in LongcatFlashMoE"),
        ("jamba", "aten.select in JambaMambaMixer mixes tokens"),
        ("bloom", "aten.baddbmm in BloomAttention adds a bias"),
    ],
)
def test_the_rest_are_refused_with_the_op_named(tmp_path, family, named):
    small_config(family).save_pretrained(tmp_path)
    with pytest.raises(infc.InfcError, match=f"Unsupported op .*{named}"):
        support.read_source(tmp_path, with_weights=False)


@pytest.mark.slow
def test_the_census_tells_a_wrong_family_from_a_matching_one(tmp_path, monkeypatch):
    assert census.examine(tmp_path, "ministral3").outcome == "matches"
    # Its scale by position is then another.
    monkeypatch.setitem(RULES, "floor", RULES["relu"])
    assert census.examine(tmp_path / "again", "ministral3").outcome == "wrong"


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


def test_rope_scaling_keeps_a_scale_of_queries_by_position(tmp_path):
    (config := small_config("ministral3")).save_pretrained(tmp_path)
    scaled = scale_rope(config, {"rope_type": "yarn", "factor": 8}).rope_parameters
    assert (scaled["factor"], scaled["llama_4_scaling_beta"]) == (8, 0.1)
    assert (
        support.read_source(
            tmp_path, with_weights=False, rope_scaling={"rope_type": "yarn", "factor": 8}
        ).max_context
        == 320
    )


@pytest.mark.slow
def test_a_long_context_chooses_the_long_rope_table(checkpoint, tmp_path):
    artifact = support.compile_for_here(checkpoint("longrope"), "cpu", tmp_path / "out", max_context=160)
    # transformers uses that table for every position of a sequence that is longer than the trained 80.
    assert_matches(artifact, support.random_model(*support.FAMILIES["longrope"]), lengths=(120, 90))
