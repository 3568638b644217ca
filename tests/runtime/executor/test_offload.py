"""Experts that do not fit the cards are computed on the CPU."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

import infc
import support
from harness.model_shapes import SHAPES
from infc.artifact.reader import Artifact
from infc.compiler.build import Build
from infc.compiler.options import CompileOptions
from infc.compiler.planning.memory import PlacementProblem
from infc.compiler.planning.stages import plan_stages
from infc.compiler.programs import trace_programs
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import cards, parse_targets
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


def test_the_card_keeps_every_layer_and_as_many_experts_as_it_can(plan):
    [card], [smaller] = plan("rtx4090,cpu:64GB"), plan("rtx4090:20GB,cpu")
    assert card.layers == (0, 20) and card.experts_in_ram == tuple(range(len(card.experts_in_ram)))
    # One more layer's experts would take the room of 34,000 tokens, at 2 KB a layer.
    assert 32768 <= card.kv_tokens < 32768 + 34_100
    assert len(smaller.experts_in_ram) - len(card.experts_in_ram) in (3, 4)


def test_two_cards_are_both_filled_and_cards_that_hold_everything_leave_the_cpu_idle(plan):
    first, second = plan("rtx3060,rtx3060,cpu")
    assert all(stage.experts_in_ram and stage.kv_tokens < 32768 + 80_000 for stage in (first, second))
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
        infc.InfcError, match=r"the experts of \d+ layers take .* of RAM, and cpu:2GB has room for"
    ):
        plan("rtx4090,cpu:2GB")


@pytest.mark.slow
def test_experts_move_to_ram_when_less_is_free_and_the_logits_are_transformers(checkpoint, tmp_path, caplog):
    path = infc.compile(checkpoint("qwen3_5_moe"), "rtx3090,cpu:8GB", tmp_path / "out", candidates=1)
    assert Artifact(infc.compile(path, output=tmp_path / "again")).checksum == Artifact(path).checksum
    artifact, card = Artifact(path), simulated_card(cards()["rtx3090"])
    model = support.random_model(*support.FAMILIES["qwen3_5_moe"])

    def placement(memory):
        return {"driver": SimulatedDriver([replace(card, memory=memory)], [artifact]), "check": False}

    with closing(load_executor(artifact, max_batch=3, **placement(GB))) as roomy:
        needed = GB - roomy.stages[0].device.free_bytes
    # A layer's experts are 6 x 3 x 64 x 64 floats, with their padding.
    for lacking, in_ram in (100_000, (0,)), (400_000, (0, 1)):
        with closing(load_executor(artifact, max_batch=3, **placement(needed - lacking))) as tight:
            assert tight.stages[0].info.experts_in_ram == in_ram and tight.pages == roomy.pages
        assert f"the experts of {len(in_ram)} of its layers stay in RAM, not 0" in caplog.text
        support.assert_matches(path, model, (25, 1, 24), **placement(needed - lacking))
