"""The choice of a card's experts, with no device."""

import numpy as np
import pytest

from infc.runtime.executor.experts.policy import ExpertPolicy

EXISTS = np.arange(16) < np.array([[16], [12], [16], [16]])


def step(policy, chosen):
    policy.release()
    policy.observe(np.bincount(chosen, minlength=EXISTS.size), 1)
    policy.enter(moves := policy.choose())
    return moves


def test_a_new_topics_experts_replace_the_old_ones_and_then_nothing_moves():
    policy = ExpertPolicy(EXISTS, 9)
    for topic in np.arange(8), np.arange(40, 48):
        moved = [len(step(policy, topic)) for _ in range(200)]
        assert np.flatnonzero(policy.slot_of >= 0).tolist() == topic.tolist() and not any(moved[100:])


@pytest.mark.parametrize("seed", range(5))
def test_no_expert_is_copied_into_a_slot_that_a_step_may_read_or_that_is_lent(seed):
    generator, policy, readable = np.random.default_rng(seed), ExpertPolicy(EXISTS, 24), set()
    moved = 0
    for _ in range(400):
        match generator.integers(4):
            case 0:
                policy.release()
                readable = set(policy.slot_of.tolist())
            case 1:
                policy.lend(int(generator.choice([0, 0, 8, 16])))
            case _:
                policy.lasting[:] = generator.random(EXISTS.size)
                moves = policy.choose()
                taken = readable | set(policy.slot_of.tolist())
                for expert, slot in moves:
                    assert EXISTS.flat[expert] and slot not in taken and slot < 24 - policy.lent
                policy.enter(moves)
                moved += len(moves)
        held = policy.slot_of[policy.slot_of >= 0]
        assert len(set(held)) == len(held)
    assert moved > 100
