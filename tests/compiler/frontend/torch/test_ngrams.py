"""Qwen4's table of n-grams, against transformers."""

import json
from contextlib import closing

import numpy as np
import pytest

import support
from infc.artifact.reader import Artifact
from infc.compiler.build import create_build
from infc.compiler.programs import trace_programs
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver
from infc.targets.memory import MemoryModel
from infc.targets.traits import CPU_TRAITS
from infc.utils.sizes import GB

pytestmark = pytest.mark.slow
FAMILY = "qwen4_exp_text"


def assert_matches_across_ends_of_text(artifact, model, **placement):
    [prompt] = support.sequences(30)
    prompt[[4, 9, 10, 18]] = support.END_OF_TEXT
    expected = support.reference_logits(model, prompt := support.without_ties(model, prompt))
    assert (prompt == support.END_OF_TEXT).sum() >= 3
    with closing(load_executor(artifact, max_batch=1, **placement)) as executor:
        for _, step in support.ragged_steps([prompt], 2):
            executor.run(step)
            np.testing.assert_allclose(executor.logits(0), expected[step.chunks[0].end - 1], atol=2e-2)


def test_an_n_gram_stops_at_an_end_of_text(family_artifact):
    assert_matches_across_ends_of_text(Artifact(family_artifact(FAMILY)), support.family_model(FAMILY))


@pytest.mark.exhaustive
def test_a_table_that_does_not_fit_the_card_is_read_on_the_host(tmp_path):
    sizes = {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "indexed_attention"],
        "ple_layer_ids": [1],
    }
    model = support.family_model(FAMILY, ngram_vocab_size_base=2_000_000, **sizes)
    model.save_pretrained(tmp_path / "model")
    # The table has 512 MB of floats.
    path = support.compile_for_here(
        tmp_path / "model", "rtx4090:0.8GB,cpu:1GB", tmp_path / "out", candidates=1
    )
    artifact = Artifact(path)
    assert not any(weight.is_mapped for weight in artifact.manifest.shards["card"].weights.values())
    # With every expert on the card, and with some on the CPU beside the table.
    for size in None, 1 << 20:
        driver = SimulatedDriver.for_artifact(artifact)
        assert_matches_across_ends_of_text(artifact, model, driver=driver, expert_cache=size)


def test_a_table_of_billions_of_weights_takes_no_memory_to_trace_and_no_ram_in_the_plan(tmp_path):
    settings = {"model_type": FAMILY, "num_hidden_layers": 4, "ple_layer_ids": [2], "eos_token_id": 1}
    settings |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    settings |= {"indexer_budget": 2048, "indexer_compress_ratio": 4, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    program = trace_programs(create_build(tmp_path, target="cpu:64GB", weights="random").inputs, None)[
        "model"
    ].program
    [table] = (weight for weight in program.weights.values() if weight.is_mapped)
    assert table.bytes > 64 * GB
    in_ram = MemoryModel(program, None, 0, CPU_TRAITS).of(0, 4).weights
    assert in_ram == program.weight_bytes(0, 4) - table.bytes
