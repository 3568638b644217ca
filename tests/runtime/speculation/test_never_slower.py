"""`--speculate auto` against `off`, on a fake clock."""

from array import array
from collections import Counter
from types import SimpleNamespace

import pytest

import support
from fake_speculation import MACHINES, broken_copies, copies, few_words, fresh, speedup
from infc.artifact.reader import Artifact
from infc.runtime.core.cost_estimates import estimate_costs
from infc.runtime.executor.base import StageInfo
from infc.runtime.scheduling.cost_model import BatchShape
from infc.runtime.scheduling.sequence import Sequence
from infc.runtime.speculation.budget import DraftBudget
from infc.runtime.speculation.ngram_proposer import NgramProposer
from infc.runtime.speculation.policy import SpeculationPolicy
from infc.targets.traits import CUDA_TRAITS

TEMPTATIONS = [("ngram", few_words, 0), ("model", broken_copies, 0.2), ("block", fresh, 0.3)]
"""A source, a text and a drafter's accuracy, with which drafts look better than they are."""


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("drafter", "text", "accuracy"), TEMPTATIONS)
@pytest.mark.parametrize("batches", [(1, 4, 8), support.exhaustive((2, 16, 32))])
def test_auto_keeps_the_speed_of_off_where_drafts_are_mostly_wrong(machine, drafter, text, accuracy, batches):
    for streams in batches:
        assert speedup(MACHINES[machine], drafter, text, streams, accuracy).of_all >= 0.97, streams


@pytest.mark.parametrize(("machine", "share"), [("processor", 1), ("card", 1 / 4)])
def test_fruitless_lookups_skip_steps_only_where_those_are_short(monkeypatch, machine, share):
    calls = Counter()
    for owner, name in (NgramProposer, "offer"), (SpeculationPolicy, "propose"):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *all, own=method: calls.update([own.__name__]) or own(*all))
    speedup(MACHINES[machine], "ngram", fresh, 1 if share == 1 else 4)
    assert calls["offer"] / calls["propose"] == pytest.approx(share, abs=0.05)


def test_auto_keeps_the_speed_of_off_even_where_it_knows_nothing_of_the_experts():
    machine = MACHINES["experts in RAM"]._replace(prior=(0.004, 0.1, 1e-8, 64))
    for streams in 1, 4:
        assert speedup(machine, "ngram", few_words, streams).of_all >= 0.97


@pytest.mark.parametrize(
    ("machine", "drafter", "text", "streams", "least"),
    [
        ("processor", "ngram", copies, 1, 3),
        ("processor", "model", fresh, 1, 1.4),
        ("card", "ngram", copies, 32, 2),
        ("card", "block", fresh, 4, 1.8),
        # A large batch reaches most experts anyway, so its drafts are cheap.
        ("experts in RAM", "block", fresh, 32, 1.8),
    ],
)
def test_auto_still_gains_where_drafts_are_right(machine, drafter, text, streams, least):
    assert speedup(MACHINES[machine], drafter, text, streams, accuracy=0.8).of_slowest >= least


def test_a_fair_drafter_gets_over_an_unlucky_start():
    for seed in range(4):
        assert speedup(MACHINES["card"], "block", fresh, 1, 0.6, length=150, seed=seed).of_all > 1.3


def test_catching_up_is_charged_only_when_its_sequence_ends():
    budget, sequence = DraftBudget(), Sequence(array("i", [1]), 9)
    start = budget.credit(1.0)
    budget.lend([sequence], 30.0)
    assert budget.credit(1.0) == start
    budget.save(sequence, 8.0)
    budget.release(sequence)
    assert budget.credit(1.0) == start - 30 + 8


def test_a_steps_estimate_follows_the_experts_that_its_rows_reach(hybrid_artifact):
    program = Artifact(hybrid_artifact).manifest.program

    def seconds(rows, misses):
        stage = StageInfo("card", CUDA_TRAITS, 2048, (0, len(program.layers)), (), expert_miss_seconds=misses)
        return estimate_costs(SimpleNamespace(program=program, stage_infos=[stage])).seconds(BatchShape(rows))

    # Each row takes two of six experts. The rest of the estimate is for arithmetic.
    missed = 1 - support.EXPERTS["num_experts_per_tok"] / support.EXPERTS["num_experts"]
    for rows in 1, 2, 4, 8:
        assert seconds(rows, 1.0) - seconds(rows, 0.0) == pytest.approx(1 - missed**rows, abs=0.02)
