"""A GGUF key that would change the answers is applied, or is refused by name."""

import numpy as np
import pytest

from gguf_writer import metadata_of, plain_llama, write
from infc import InfcError
from infc.compiler.frontend.gguf.config import read_gguf_config
from infc.compiler.frontend.gguf.model import read_gguf_model
from infc.hub.folder import ModelFolder

_, TENSORS = plain_llama()
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
NEEDED = {
    "qwen3moe": EXPERTS,
    "gpt-oss": EXPERTS | {"attention.sliding_window": 8},
    "gemma3": {"attention.sliding_window": 8},
    "gpt2": {"attention.layer_norm_epsilon": 1e-5},
}


def settings_of(folder, architecture, keys, tensors=None):
    metadata = metadata_of(architecture, **NEEDED.get(architecture, {}) | keys)
    write(folder / "a.gguf", metadata, TENSORS | (tensors or {}))
    return read_gguf_config(read_gguf_model(ModelFolder(folder), "a.gguf")).settings


@pytest.mark.parametrize(
    ("architecture", "key", "harmless", "value"),
    [
        ("gemma2", "rope.freq_base_swa", 10_000.0, 500.0),
        ("gpt-oss", "rope.freq_base_swa", 10_000.0, 500.0),
        ("gemma3", "rope.dimension_count_swa", 16, 8),
        ("gemma3", "rope.scaling.attn_factor", 1.0, 2.0),
        ("gemma3", "rope.global.freq_base", 10_000.0, 1e6),
        ("gemma3", "attn_logit_softcapping", 0.0, 50.0),
        ("gemma3", "embedding_scale", 8.0, 1.0),
        ("qwen3moe", "expert_group_count", 1, 2),
        ("qwen3moe", "expert_gating_func", 1, 2),
        ("qwen3moe", "expert_weights_norm", True, False),
        ("qwen3moe", "expert_weights_scale", 1.0, 2.5),
        ("qwen3moe", "attention.sliding_window", 4096, 8),
        ("gpt-oss", "swiglu_clamp_exp", [7.0, 7.0], [7.0, 3.0]),
        ("llama", "attention.scale", 0.25, 0.5),
        ("llama", "attention.clamp_kqv", 0.0, 8.0),
        ("llama", "final_logit_softcapping", 0.0, 30.0),
        ("llama", "logit_scale", 1.0, 0.125),
        ("llama", "hidden_activation", "silu", "relu"),
        ("gpt2", "attention.max_alibi_bias", 0.0, 8.0),
    ],
)
def test_a_key_that_is_not_applied_is_refused_unless_its_value_changes_nothing(
    tmp_path, architecture, key, harmless, value
):
    assert settings_of(tmp_path, architecture, {key: harmless}) == settings_of(tmp_path, architecture, {})
    with pytest.raises(InfcError, match=key):
        settings_of(tmp_path, architecture, {key: value})


def test_keys_that_real_files_carry_in_vain_are_ignored(tmp_path):
    keys = {
        "use_parallel_residual": True,
        "vocab_size": 300,
        "rope.scaling.finetuned": True,
        "pooling_type": 3,
    }
    assert settings_of(tmp_path, "qwen2", keys) == settings_of(tmp_path, "qwen2", {})


def test_a_period_of_no_layers_gives_each_a_window_and_experts_take_no_pattern(tmp_path):
    kinds = settings_of(tmp_path, "gemma2", {"attention.sliding_window_pattern": 0})["layer_types"]
    assert kinds == ["sliding_attention"] * 2
    keys = EXPERTS | {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2}
    with pytest.raises(InfcError, match="a sliding window in only some of its layers"):
        settings_of(tmp_path, "llama", keys)


@pytest.mark.parametrize(("architecture", "rounds"), [("gpt-oss", False), ("llama", True)])
def test_yarns_range_is_not_rounded_in_a_file_of_the_published_gpt_oss(tmp_path, architecture, rounds):
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.freq_base": 150_000.0}
    keys["rope.scaling.original_context_length"] = 4096
    assert settings_of(tmp_path, architecture, keys)["rope_parameters"]["truncate"] is rounds


def test_a_scaling_factor_divides_the_frequencies_of_longrope_too(tmp_path):
    factors = {f"rope_factors_{length}.weight": np.full(8, 3, "f4") for length in ("short", "long")}
    keys = {"rope.scaling.type": "longrope", "rope.scaling.factor": 2.0}
    assert settings_of(tmp_path, "llama", keys, factors)["rope_parameters"]["long_factor"] == [6] * 8
