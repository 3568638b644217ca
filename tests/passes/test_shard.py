"""The tensor-parallel pass, run in the evaluator against transformers."""

from functools import cache

import numpy as np
import pytest

import infc
import support
from infc.artifact.schema.caches import Cut
from infc.compiler.build import create_build
from infc.compiler.lowering.kernels import lower
from infc.compiler.planning.program import plan_shard
from infc.compiler.programs import trace_programs
from infc.formats.weights import FORMATS, PLACE_BYTES, packed_bytes
from infc.ir.evaluator import Evaluator
from infc.ir.graph import Function, walk
from infc.ir.verifier import verify
from infc.passes.find_splits import deal
from infc.passes.options import PassOptions
from infc.passes.shard import Sharder
from infc.weights.cuts import cut_weight
from infc.weights.random_weights import random_weight


def traced_model(model, folder):
    model.save_pretrained(folder)
    return trace_programs(create_build(folder, target="cpu").inputs, None)["model"]


def sharded(traced, shares):
    modules = Sharder(traced.module).shard(shares, PassOptions(support.CONTEXT))
    return [plan_shard(module, traced.program) for module in modules]


def run_rank(shard, evaluator, mailboxes, step, results):
    """Evaluates op by op, and pauses before each receive, so that the others can send."""
    given = []
    for function in shard.module.functions:
        values = dict(zip(function.parameters, given, strict=True))
        for op in walk(function.ops):
            if op.kind in ("mailbox", "control"):
                empty = np.zeros((32, *op.result.type.shape), np.int32)
                memory = mailboxes.setdefault((op.attributes.get("source"), op.attributes.get("name")), empty)
                values[op.result] = memory[
                    : len(step.samplings if op.result.type.axis == "S" else step.tokens)
                ]
            elif op.kind == "places":
                (first, end), stack = op["held"], shard.program.weights[op["name"]]
                places = (np.arange(op.result.type.size) - first) * (
                    stack.bytes // (end - first) // PLACE_BYTES
                )
                values[op.result] = np.where(np.isin(np.arange(len(places)), range(first, end)), places, -1)
            else:
                if op.kind == "receive":
                    yield
                alone = Function("op", tuple(dict.fromkeys(op.operands)), (op,), op.results)
                [values[op.result]] = evaluator.call(alone, [values[each] for each in alone.parameters], step)
        given = [values[result] for result in function.results]
    results.append(given)


def assert_shards_match(model, folder, shares):
    traced, prompt = traced_model(model, folder), support.without_ties(model, support.sequences(50)[0])
    shards, expected, mailboxes = sharded(traced, shares), support.reference_logits(model, prompt), {}

    @cache
    def weight(op):
        if "cut" in op.attributes:
            return weight(traced.weight_ops[op["whole"]]).take(op["cut"].places, op["cut"].axis)
        known = traced.module.constants.get(op["name"])
        return support.source_values(folder, traced.source, op) if known is None else known

    for shard in shards:
        verify(shard.module)
        assert all(lower(kernel, support.CONTEXT).name == kernel.name for kernel in shard.kernels.functions)
    evaluators = [Evaluator(weight, 96) for _ in shards]
    for _, step in support.ragged_steps([prompt], 23):
        results = []
        ranks = [run_rank(*each, mailboxes, step, results) for each in zip(shards, evaluators, strict=True)]
        while len(results) < len(ranks):
            for rank in ranks:
                next(rank, None)
        [(_, logits)] = filter(None, results)
        np.testing.assert_allclose(logits[0], expected[step.chunks[0].end - 1], atol=2e-2)
    return traced.program, [shard.program for shard in shards]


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
    "family", ["gpt2", "phi3", "qwen3_5_moe", "qwen3_next", "gpt_oss", "gemma4_moe", "gemma4_shared"]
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
        *("glm4_moe_lite", "nemotron_h", "granitemoehybrid", "kimi_linear", "deepseek_v4"),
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
