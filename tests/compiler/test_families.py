"""Compiled models on the CPU, against transformers."""

from contextlib import closing

import numpy as np
import pytest

import infc
import support
from infc.artifact.reader import Artifact
from infc.runtime.loading import load_pipeline


def assert_matches(artifact, model, lengths=(70, 1, 34)):
    prompts = support.sequences(*lengths)
    expected = [support.reference_logits(model, prompt) for prompt in prompts]
    with closing(load_pipeline(Artifact(artifact), max_batch=3)) as pipeline:
        for live, step in support.ragged_steps(prompts, 23):
            pipeline.run(step)
            for sample, (index, chunk) in enumerate(zip(live, step.chunks, strict=True)):
                np.testing.assert_allclose(pipeline.logits(sample), expected[index][chunk.end - 1], atol=2e-2)


@pytest.mark.parametrize("family", ["llama3", "yarn", "mistral", "qwen2", "qwen3", "phi3", "gpt2"])
def test_a_family_matches_on_ragged_chunks_over_two_stages(checkpoint, tmp_path, family):
    artifact = infc.compile(checkpoint(family), "cpu,cpu", tmp_path / "out")
    assert_matches(artifact, support.random_model(*support.FAMILIES[family]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("olmo2", support.GROUPED),
        (
            "gemma3_text",
            support.GROUPED
            | {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        (
            "granite",
            support.GROUPED
            | {"residual_multiplier": 0.3, "logits_scaling": 2.0, "attention_multiplier": 0.2},
        ),
        ("gpt_neox", {"intermediate_size": 96}),
    ],
)
def test_other_dense_decoders_need_no_code_either(tmp_path, model_type, settings):
    model = support.random_model(model_type, settings)
    model.save_pretrained(tmp_path / "model")
    assert_matches(infc.compile(tmp_path / "model", "cpu", tmp_path / "out"), model)


def test_rope_scaling_extends_the_context_as_the_same_config_would(checkpoint, llama, tmp_path):
    artifact = infc.compile(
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
    artifact = infc.compile(checkpoint("longrope"), "cpu", tmp_path / "out", max_context=160)
    # transformers uses that table for every position of a sequence that is longer than the trained 80.
    assert_matches(artifact, support.random_model(*support.FAMILIES["longrope"]), lengths=(120, 90))
