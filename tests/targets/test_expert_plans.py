"""The plan for a model whose experts do not all fit the cards."""

import json

import pytest

import infc
from harness.model_shapes import SHAPES
from infc.compiler.build import Build
from infc.compiler.options import CompileOptions
from infc.compiler.planning.memory import PlacementProblem
from infc.compiler.planning.stages import plan_stages
from infc.compiler.programs import trace_programs
from infc.targets.catalog import parse_targets
from infc.utils.sizes import GB


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """For 20 layers of Qwen3-235B in q4_k, whose experts take 128 x 3 x 4096 x 1536 x 4.625 bits = 1.3 GB each."""
    folder = tmp_path_factory.mktemp("shape")
    (folder / "config.json").write_text(json.dumps(SHAPES["qwen3-235b-a22b"] | {"num_hidden_layers": 20}))
    program = trace_programs(Build(folder, "cpu", quant="q4_k", weights="random").inputs, None)[
        "model"
    ].program

    def stages(target, **options):
        slots = parse_targets(target)
        problem = PlacementProblem(
            {"model": program}, slots, CompileOptions(**options), {slot.name: 0 for slot in slots}
        )
        return plan_stages(problem)[0]["model"].stages

    return stages


def test_the_card_keeps_every_layer_and_its_cache_takes_what_the_context_leaves(plan):
    [card], [smaller] = plan("rtx4090,cpu:64GB"), plan("rtx4090:20GB,cpu")
    assert card.layers == (0, 20) and card.experts_in_ram == tuple(range(20))
    assert 32768 <= card.kv_tokens < 33_000 and smaller.kv_tokens == card.kv_tokens
    assert card.expert_cache - smaller.expert_cache == pytest.approx(0.98 * 4 * GB, rel=0.001)


def test_two_cards_are_both_filled_and_cards_that_hold_everything_leave_the_cpu_idle(plan):
    first, second = plan("rtx3060,rtx3060,cpu")
    assert first.layers == (0, 10) and first.expert_cache == pytest.approx(second.expert_cache, rel=0.02)
    assert [(stage.target, stage.experts_in_ram) for stage in plan("rtx4090,cpu,rtx5090")] == [
        ("rtx4090", ()),
        ("rtx5090", ()),
    ]


def test_a_split_by_hand_or_too_small_a_card_gives_the_cpu_layers_instead(plan):
    for stages in plan("rtx4090,cpu", split=[5, 15]), plan("rtx4090:3GB,cpu", max_context=40960):
        assert [(stage.target, stage.experts_in_ram) for stage in stages] == [("rtx4090", ()), ("cpu", ())]


def test_what_does_not_fit_says_what_would(plan):
    with pytest.raises(
        infc.InfcError, match="It would fit with --target rtx4090,cpu, which keeps some experts in RAM"
    ):
        plan("rtx4090")
    with pytest.raises(
        infc.InfcError,
        match=r"the experts that no card has room for take .* of RAM, and cpu:2GB has room for",
    ):
        plan("rtx4090,cpu:2GB")


def test_a_deterministic_plan_needs_room_for_one_layers_experts(plan):
    with pytest.raises(infc.InfcError, match=r"needs room for one layer's, which take 1\.3 GB"):
        plan("rtx4090:5GB,cpu", deterministic=True)
    assert plan("rtx4090:5GB,cpu")[0].expert_cache < 1.3 * GB
