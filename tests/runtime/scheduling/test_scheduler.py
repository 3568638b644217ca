from itertools import pairwise
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_engine import FakeEngine, true_seconds
from infc.runtime.scheduling.cost_model import BatchShape, CostModel
from infc.runtime.scheduling.scheduler import MIXED_STEP_RATIO

REQUEST = st.fixed_dictionaries(
    {
        "theme": st.integers(0, 2),
        "shared": st.integers(0, 80),
        "own": st.integers(1, 15),
        "new": st.integers(1, 60),
        "tenant": st.sampled_from([None, "a"]),
        "priority": st.sampled_from([0, 0, 1]),
        "adjusted": st.sampled_from([0, 0, 20]),
        "arrival": st.integers(0, 150),
        "fate": st.sampled_from(["ends"] * 4 + ["cancelled", "invalid"]),
        "lifetime": st.integers(0, 12),
    }
)
ENGINE = st.fixed_dictionaries(
    {
        "pages": st.integers(6, 24),
        "slots": st.sampled_from([0, 1, 3, 9, 40]),
        "files": st.sampled_from([0, 4, 60]),
        "max_batch": st.integers(1, 6),
        "step_tokens": st.integers(2, 50),
        "heap_words": st.sampled_from([90, 10_000]),
        "stages": st.integers(1, 3),
        "step_budget": st.sampled_from([None, 1e-9, 1]),
        "drafts": st.booleans(),
        "seed": st.integers(0, 1000),
        "window": st.sampled_from([0, 0, 2, 17, 40]),
        "window_pages": st.sampled_from([0, 3, 20]),
        "states": st.sampled_from([0, 0, 4, 7, 30]),
    }
)


@settings(max_examples=150)
@given(ENGINE, st.lists(REQUEST, min_size=4, max_size=16))
def test_every_request_ends_on_the_right_pages_with_no_leak_second_writer_or_passed_cap(options, requests):
    engine, sequences = FakeEngine(**options), {}
    for step in range(165):
        for number, request in enumerate(requests):
            if request["arrival"] == step:
                prompt = [request["theme"]] * request["shared"] + [10 + number] * request["own"]
                sequences[number] = engine.add(
                    prompt, request["new"], request["tenant"], request["priority"], (request["shared"],)
                )
                sequences[number].num_adjusted = request["adjusted"]
            if request["arrival"] + request["lifetime"] == step and sequences[number] in engine.open:
                if request["fate"] == "cancelled":
                    engine.leave(sequences[number])
                elif request["fate"] == "invalid":
                    engine.doomed.add(sequences[number])
        assert engine.step() or not engine.open, "the engine would sleep with work to do"
    engine.run_out()
    for number, sequence in sequences.items():
        assert len(sequence.tokens) == sequence.max_length or requests[number]["fate"] != "ends"
        assert sequence.num_cached < sequence.prompt_length


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_answers_that_outgrow_the_pool_together_all_end(stages):
    engine = FakeEngine(20, stages=stages)
    for length in 100, 105:
        engine.add([length] * length, 200)
    engine.run_out()
    assert engine.kv_manager.preemptions


def run_until(engine, condition):
    while not condition():
        assert engine.step()


def gaps(engine, sequence):
    return [later - earlier for earlier, later in pairwise(engine.token_times[sequence])]


@pytest.mark.parametrize("stages", [1, 2])
def test_a_64000_token_prompt_leaves_the_gap_between_other_streams_tokens_to_its_last_chunk(stages):
    engine = FakeEngine(20_000, checked=False, stages=stages)
    streams = [engine.add([number] * 30, 50_000) for number in range(4)]
    run_until(engine, lambda: engine.steps == 20)
    long = engine.add([9] * 64_000, 1)
    run_until(engine, lambda: long not in engine.open)
    for stream in streams:
        during = gaps(engine, stream)[-(len(engine.token_times[stream]) - 30) :]
        # On this clock a step takes its slowest stage's time, and a token takes one step in each stage.
        alone = stages * true_seconds(BatchShape(4 // stages, 4 // stages, 4 // stages * len(stream.tokens)))
        assert len(during) > 1000 and max(during) < 1.15 * MIXED_STEP_RATIO * alone
        assert median(during[-100:]) > 0.8 * MIXED_STEP_RATIO * alone, "the prompt gets less than its share"


def test_a_given_step_budget_holds():
    engine = FakeEngine(2000, checked=False, step_budget=0.3)
    stream = engine.add([1], 10_000)
    long = engine.add([2] * 20_000, 1)
    run_until(engine, lambda: long not in engine.open)
    assert all(0.25 < gap < 0.33 for gap in gaps(engine, stream)[10:-2])


@pytest.mark.parametrize("streams", [0, 2])
def test_a_short_prompt_behind_a_long_one_answers_within_three_steps(streams):
    engine = FakeEngine(4000, checked=False)
    for number in range(streams):
        engine.add([number], 1000)
    engine.add([8] * 32_000, 1)
    run_until(engine, lambda: engine.steps == 10)
    short = engine.add([9] * 20, 1)
    run_until(engine, lambda: short not in engine.open)
    assert engine.ended_at[short] - 10 <= 3


@pytest.mark.parametrize(("pages", "max_batch"), [(4000, 256), (2001, 256), (4000, 2)])
def test_a_long_prompt_finishes_under_a_steady_flow_of_short_ones(pages, max_batch):
    engine, number = FakeEngine(pages, max_batch=max_batch, checked=False, step_tokens=256), 0
    engine.add([0], 30)
    engine.step()
    long = engine.add([8] * 32_000, 1)
    while long in engine.open:
        while len(engine.open) < 40:
            engine.add([number := number + 1] * 100, 1)
        assert engine.step() and engine.steps < 2000
    assert number > 40


def test_a_tenant_with_one_prompt_gets_as_much_as_a_tenant_with_many():
    engine = FakeEngine(8000, checked=False, step_tokens=128)
    many = [engine.add([number] * 2000, 1, "a") for number in range(20)]
    one = engine.add([99] * 2000, 1, "b")
    run_until(engine, lambda: one not in engine.open)
    assert 1500 < sum(sequence.max_computed for sequence in many) < 2700


def test_a_free_place_goes_to_the_tenant_with_the_fewest_running():
    engine = FakeEngine(500, max_batch=4)
    flood = [engine.add([number] * 5, 5 + number, "a") for number in range(30)]
    engine.step()
    other = engine.add([99] * 90, 1, "b")
    engine.run_out()
    assert sum(engine.ended_at[sequence] < engine.ended_at[other] for sequence in flood) <= 5


@pytest.mark.parametrize(("pages", "max_batch"), [(500, 2), (14, 8)])
def test_a_better_priority_takes_the_place_or_the_pages_of_a_worse_one(pages, max_batch):
    engine = FakeEngine(pages, max_batch=max_batch)
    background = [engine.add([number] * 70, 40, priority=5) for number in range(2)]
    run_until(engine, lambda: all(engine.token_times[sequence] for sequence in background))
    urgent = engine.add([9] * 90, 3)
    engine.run_out()
    assert engine.kv_manager.preemptions and engine.ended_at[urgent] < min(
        map(engine.ended_at.get, background)
    )


def test_requests_that_arrive_together_compute_their_prefix_once_within_a_tenant():
    engine = FakeEngine(100)
    sequences = [engine.add([1] * 160 + [2 + number], 2, "ab"[number % 2]) for number in range(8)]
    engine.run_out()
    assert [sequence.num_cached for sequence in sequences] == [0, 0] + [160] * 6


def test_a_hit_on_the_oldest_page_in_ram_survives_an_eviction_in_the_same_step():
    engine = FakeEngine(8, slots=4)
    for number in range(3):
        engine.add([number] * 64, 1)
        engine.run_out()
    assert len(engine.tiers.in_ram) == 4 and not engine.tiers.pool.free
    evicting, returning = engine.add([7] * 20, 1), engine.add([0] * 65, 1)
    engine.run_out()
    assert (evicting.num_cached, returning.num_cached) == (0, 64)


def test_two_long_requests_come_back_from_ram_together_into_a_pool_that_fits_one():
    engine = FakeEngine(12, slots=40)
    for number in range(3):
        engine.add([number] * 176, 1)
        engine.run_out()
    both = [engine.add([number] * 177, 10) for number in range(2)]
    engine.run_out()
    assert [sequence.num_cached for sequence in both] == [176, 176]


def test_streams_go_on_while_pages_come_back_from_disk():
    engine = FakeEngine(400, slots=8, files=1000, checked=False)
    for number in range(3):
        engine.add([number] * 3200, 1)
        engine.run_out()
    stream, returning = engine.add([9], 1000), engine.add([0] * 3201, 1)
    run_until(engine, lambda: engine.tiers.counts["read"])
    steps, tokens = engine.steps, len(engine.token_times[stream])
    run_until(engine, lambda: returning not in engine.open)
    assert (
        returning.num_cached > 1000 and len(engine.token_times[stream]) - tokens == engine.steps - steps > 20
    )


def test_the_cost_model_learns_the_truth_and_shrugs_off_a_stall():
    costs = CostModel(0.005, 0.1, 1e-6, 8)
    shapes = [BatchShape().plus(depth, count) for depth in (10, 3000, 30_000) for count in (1, 4, 30, 500)]
    for step in range(6):
        for number, shape in enumerate(shapes):
            costs.observe(shape, true_seconds(shape) * (50 if step == 0 and number % 5 == 0 else 1))
    for shape in BatchShape().plus(12_000, 100), BatchShape(16, 16, 5000):
        assert costs.seconds(shape) == pytest.approx(true_seconds(shape), rel=0.1)
