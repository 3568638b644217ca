"""The tensor-parallel pass, run in the evaluator against transformers."""

import numpy as np
import pytest

import infc
import support
from infc.artifact.schema.caches import Cut
from infc.formats.weights import FORMATS, packed_bytes
from infc.passes.find_splits import deal
from infc.passes.options import PassOptions
from infc.passes.shard import Sharder
from infc.weights.cuts import cut_weight
from infc.weights.random_weights import random_weight
from ranks import assert_ranks_match, traced_model


def sharded(traced, shares):
    return Sharder(traced.module).shard(shares, PassOptions(support.CONTEXT))


def assert_shards_match(model, folder, shares):
    traced = traced_model(model, folder)
    return traced.program, assert_ranks_match(model, folder, traced, sharded(traced, shares))


def exchanges(program):
    return [sum(call.kernel.startswith("receive") for call in layer.calls) for layer in program.layers]


WIDE = {"hidden_size": 128, "intermediate_size": 320, "head_dim": 64, "num_key_value_heads": 2}


def test_a_dense_layer_has_two_exchanges_and_no_other_new_kernel(tmp_path):
    model = support.random_model("llama", WIDE | {"attention_bias": True, "mlp_bias": True})
    whole, shards = assert_shards_match(model, tmp_path, (1, 1))
    for shard in shards:
        assert exchanges(shard) == [2, 2]
        assert [len(layer.calls) for layer in shard.layers] == [
            len(layer.calls) + 4 for layer in whole.layers
        ]


def test_three_unequal_devices_share_five_kv_heads_and_a_tied_vocabulary(tmp_path):
    heads = {
        "num_attention_heads": 10,
        "num_key_value_heads": 5,
        "hidden_size": 160,
        "tie_word_embeddings": True,
    }
    whole, shards = assert_shards_match(support.random_model("qwen3", WIDE | heads), tmp_path, (3, 1, 1))
    assert [shard.caches["keys.0"].heads for shard in shards] == [3, 1, 1]
    for name, weight in whole.weights.items():
        parts = [each for shard in shards for each in shard.weights.values() if each.whole == name]
        if weight.format != "table":
            places = np.concatenate([part.cut.places for part in parts])
            assert places.tolist() == list(range(weight.shape[parts[0].cut.axis])), name


def test_one_kv_head_is_on_every_device_and_its_queries_are_shared_out(tmp_path):
    model = support.random_model("llama", WIDE | {"num_key_value_heads": 1})
    whole, shards = assert_shards_match(model, tmp_path, (1, 1))
    assert all(shard.caches == whole.caches and exchanges(shard) == [2, 2] for shard in shards)


def test_a_norm_over_all_heads_costs_an_exchange_of_its_own(tmp_path):
    _, shards = assert_shards_match(support.random_model("olmo2", WIDE), tmp_path, (1, 1))
    assert exchanges(shards[0]) == [4, 4] and shards[0].caches["keys.0"].heads == 1


def test_a_model_with_nothing_to_share_is_refused(tmp_path):
    traced = traced_model(support.random_model(*support.FAMILIES["llama"]), tmp_path)
    with pytest.raises(infc.InfcError, match="too few heads, columns and experts for 3 devices"):
        sharded(traced, (1, 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        "qwen3_5_moe",
        "gpt_oss",
        *map(support.exhaustive, ("phi3", "qwen3_next", "gemma4_moe", "gemma4_shared")),
    ],
)
def test_a_family_matches_when_its_heads_are_shared_out(tmp_path, family):
    kind, settings = support.FAMILIES[family]
    wide = {"hidden_size": 256, "initializer_range": 0.05} | dict.fromkeys(
        settings.keys() & {"head_dim", "global_head_dim"}, 64
    )
    wide |= (
        {"rope_parameters": settings["rope_parameters"] | {"partial_rotary_factor": 0.25}}
        if "5" in family
        else {}
    )
    whole, shards = assert_shards_match(support.random_model(kind, settings | wide), tmp_path, (2, 1))
    for kind in "pages", "window", "state":
        total = sum(shard.page_bytes(0, len(whole.layers), kind) for shard in shards)
        assert total == whole.page_bytes(0, len(whole.layers), kind) or "gemma4" in family


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        *("glm4_moe_lite", "nemotron_h"),
        *map(support.exhaustive, ("granitemoehybrid", "kimi_linear", "deepseek_v4")),
        *map(
            support.exhaustive, ("llama4_text", "qwen4_text", "qwen4_exp_text", "deepseek_v32", "glm5_next")
        ),
        *map(support.exhaustive, ("cohere2", "gpt_neox", "minimax_m2", "opt")),
    ],
)
def test_every_kind_of_state_matches(tmp_path, family):
    assert_shards_match(support.family_model(family), tmp_path, (1, 1))


@pytest.mark.parametrize(
    ("units", "shares", "counts"),
    [(8, (1, 1), [4, 4]), (8, (1008, 1792), [3, 5]), (3, (100, 1, 1), [1, 1, 1]), (4, (1, 100), [1, 3])],
)
def test_units_are_dealt_by_share_and_no_device_is_left_out(units, shares, counts):
    assert np.bincount(deal(units, shares)).tolist() == counts


@pytest.mark.parametrize("format", ["f16", "f32", "q4_k", "q8_0", "mxfp4"])
def test_a_cut_of_a_packed_matrix_holds_the_same_numbers(format):
    matrix, span = random_weight("matrix", format, (200, 1024)), FORMATS[format].span
    for axis, places in (
        (0, np.r_[64:128]),
        (0, np.r_[128:200]),
        (0, np.r_[3:6, 90:171]),
        (1, np.r_[span : 3 * span]),
    ):
        part = cut_weight(matrix, Cut.of(axis, places))
        np.testing.assert_array_equal(part.dense(), matrix.dense().take(places, axis))
        assert part.whole().nbytes == packed_bytes(FORMATS[format], part.rows, part.columns)
