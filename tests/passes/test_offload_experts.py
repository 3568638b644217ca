"""The pass that shares experts between a card and the CPU, run in the evaluator against transformers."""

import pytest
import torch

import support
from infc.passes.offload_experts import offload_experts
from infc.passes.options import PassOptions
from ranks import assert_ranks_match, traced_model

pytestmark = pytest.mark.slow


def assert_offloaded_match(model, folder):
    traced = traced_model(model, folder)
    modules = offload_experts(traced.module, PassOptions(support.CONTEXT))
    card, _ = assert_ranks_match(model, folder, traced, modules, is_host_last=True)
    assert card.places and not any(weight.may_stay_in_ram for weight in card.weights.values())
    return card


@pytest.mark.parametrize(
    "family",
    [
        *("llama4_text", "nemotron_h", "qwen4_exp_text"),
        *map(
            support.exhaustive,
            ("deepseek_v32", "deepseek_v4", "glm5_next", "granitemoehybrid", "kimi_linear"),
        ),
    ],
)
def test_a_family_matches_when_the_card_has_every_other_expert(tmp_path, family):
    assert_offloaded_match(support.family_model(family), tmp_path)


def test_layers_that_follow_the_same_choices_each_get_their_own(tmp_path):
    model = support.family_model("deepseek_v4", mlp_layer_types=["hash_moe"] * 3)
    first, *others = (table for name, table in model.state_dict().items() if name.endswith("tid2eid"))
    with torch.no_grad():
        for table in others:
            table.copy_(first)
    card = assert_offloaded_match(model, tmp_path)
    assert len({spec.choices for spec in card.places.values()}) == 3
