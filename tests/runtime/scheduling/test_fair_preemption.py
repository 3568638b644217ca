"""A tenant that has filled the batch or the pool with long answers does not keep another waiting."""

import pytest

from fake_engine import FakeEngine


@pytest.mark.parametrize(
    "limits", [{"pages": 500, "max_batch": 4}, {"pages": 16}, {"pages": 500, "states": 8}]
)
def test_a_tenant_with_nothing_running_takes_a_place_from_one_with_several(limits):
    engine = FakeEngine(**limits)
    flood = [engine.add([number] * 33, 100, "a") for number in range(6)]
    while not engine.token_times[flood[3]]:
        engine.step()
    other = engine.add([99] * 40, 30, "b")
    engine.run_out()
    assert engine.ended_at[other] < min(map(engine.ended_at.get, flood))


def test_tenants_that_have_their_shares_never_take_turns_at_preempting():
    engine = FakeEngine(500, max_batch=3)
    for number in range(12):
        engine.add([number] * 5, 20, "ab"[number % 2])
    engine.run_out()
    assert engine.kv_manager.preemptions <= 1
