"""A card with a cache of single experts, beside a CPU that has them all. The card is simulated."""

import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

import infc
import support
from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.errors import DeviceError
from infc.runtime.executor.experts.mover import ExpertMover
from infc.runtime.executor.experts.runner import ExpertRunner
from infc.runtime.loading.loader import load_executor
from infc.runtime.server.monitoring import server_metrics
from infc.simulator.counters import Counters
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import cards
from infc.utils.sizes import GB

pytestmark = pytest.mark.slow
LAYERS, EXPERTS = 4, 8
SLOT = 3 * 64 * 64 * 4
"""Three matrices of fp32, with their padding."""
# Its experts have biases, which a device must not add for an expert that it lacks.
MODEL = (
    "gpt_oss",
    support.FAMILIES["gpt_oss"][1]
    | {"num_hidden_layers": LAYERS, "layer_types": ["full_attention"] * LAYERS, "initializer_range": 0.1}
    | {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": 64},
)


@pytest.fixture(scope="session")
def built(once):
    def save(folder):
        support.random_model(*MODEL).save_pretrained(folder)
        support.save_tokenizer(folder)

    def artifact(target="rtx3090,cpu", **options):
        model, name = once("cached-experts", save), f"cached-experts-{target}-{'-'.join(options)}"
        return once(name, lambda out: support.compile_for_here(model, target, out, candidates=1, **options))

    return artifact


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "infc.runtime.executor.experts.runner.record_path", lambda kind, facts: tmp_path / str(facts[1])
    )


@contextmanager
def loaded(path, slots, break_even=None, max_batch=3):
    """The executor, its first stage's experts, and its driver."""
    driver = SimulatedDriver.for_artifact(artifact := Artifact(path))
    options = {"driver": driver, "check": False, "expert_cache": slots * SLOT, "max_batch": max_batch}
    with closing(load_executor(artifact, **options)) as executor:
        for stage in executor.stages:
            stage.experts.break_even = break_even or stage.experts.break_even
        yield executor, executor.stages[0].experts, driver
    assert driver.is_idle


def largest_error(executor, lengths=(30, 9), chunk=3):
    """From transformers' logits, over many small steps."""
    model, errors = support.random_model(*MODEL), []
    prompts = [support.without_ties(model, prompt) for prompt in support.sequences(*lengths)]
    expected = [support.reference_logits(model, prompt) for prompt in prompts]
    for live, step in support.ragged_steps(prompts, chunk):
        executor.run(step)
        for sample, (index, own) in enumerate(zip(live, step.chunks, strict=True)):
            errors.append(np.abs(executor.logits(sample) - expected[index][own.end - 1]).max())
    return np.nan_to_num(errors, nan=np.inf).max()


@pytest.mark.parametrize(("slots", "chunk"), [(12, 1), (12, 3), (12, 23), (0, 3), (LAYERS * EXPERTS, 3)])
def test_logits_are_transformers_while_experts_are_replaced(built, slots, chunk):
    with loaded(built(), slots) as (executor, _, _):
        filled = executor.expert_statistics().bytes_moved
        assert largest_error(executor, chunk=chunk) < 2e-2
        counts = executor.expert_statistics()
    assert (counts.hits > 0, counts.computed_on_cpu > 0) == (slots > 0, slots < LAYERS * EXPERTS)
    assert counts.misses == counts.computed_on_cpu and counts.cached <= slots
    assert (counts.bytes_moved > filled) == (slots == 12)


def test_each_kernel_with_a_table_of_places_gives_the_evaluators_numbers(built):
    artifact = Artifact(built())
    for driver in None, SimulatedDriver.for_artifact(artifact):
        [results] = support.check_artifact(artifact, driver).values()
        assert {"send", "receive"} <= {each.kernel.partition("_")[0] for each in results}
        assert [each for each in results if not each.passed] == []


@pytest.mark.parametrize("slots", [EXPERTS, 20])
@pytest.mark.parametrize("at_once", [False, True])
def test_streamed_steps_and_shared_ones_take_turns_however_early_or_late_copies_run(built, slots, at_once):
    with loaded(built(), slots, break_even=5) as (executor, _, driver):
        driver.copies_run_at_once = at_once
        # Two sequences make a step that streams, and one alone a step that does not.
        assert largest_error(executor, (30, 9)) < 2e-2 > largest_error(executor, (9, 21))
        counts = executor.expert_statistics()
    assert 0 < counts.computed_on_cpu < counts.misses


def watched(put):
    """A CPU's queue that takes tables and events, and fails on any kernel."""
    return lambda work: pytest.fail("The CPU ran a kernel.") if "_FuncPtr" in repr(work) else put(work)


def test_a_step_of_2048_tokens_moves_each_missing_expert_once_and_the_cpu_computes_none(built, monkeypatch):
    prompts, model = support.sequences(*[128] * 16), support.random_model(*MODEL)
    prompts[3] = support.without_ties(model, prompts[3])
    [(_, step)], moved, copy = support.ragged_steps(prompts, 128), [], ExpertMover.copy
    with loaded(built(), 20, max_batch=16) as (executor, experts, driver):
        monkeypatch.setattr(
            ExpertMover, "copy", lambda self, moves, *rest: moved.extend(moves) or copy(self, moves, *rest)
        )
        monkeypatch.setattr(
            executor.stages[0].ranks[1].device, "put", watched(executor.stages[0].ranks[1].device.put)
        )
        driver.counters = Counters()
        executor.run(step)
        experts.cache.settle()
        held, sent = np.flatnonzero(experts.cache.policy.slot_of >= 0), driver.counters.bytes_to_device
        np.testing.assert_allclose(
            executor.logits(3), support.reference_logits(model, prompts[3])[-1], atol=2e-2
        )
        assert executor.expert_statistics().computed_on_cpu == 0
    # The ring takes 16 of the 20 slots.
    assert (
        sorted([*held, *(expert for expert, _ in moved)]) == list(range(LAYERS * EXPERTS)) and len(held) == 4
    )
    table = 4 * step.encode(np.zeros(executor.table_words, np.int32))
    assert sent == len(moved) * SLOT + table + 4 * LAYERS * EXPERTS


def test_a_ring_slot_that_is_reused_early_is_caught(built):
    with loaded(built(), 16, break_even=1) as (executor, experts, driver):
        driver.copies_run_at_once = True
        assert largest_error(executor, chunk=23) < 2e-2
        for event in experts._ring_read:
            event.record = lambda: None
        assert largest_error(executor, chunk=23) > 0.1


def test_a_missing_wait_for_a_copy_is_caught(built):
    with loaded(built(), 16, break_even=1) as (executor, _, _):
        executor.stages[0].device.wait = lambda event: None
        assert largest_error(executor, chunk=23) > 0.1


@pytest.mark.parametrize("is_planted", [False, True])
def test_a_victims_slot_is_not_written_while_a_step_in_flight_reads_it(built, is_planted):
    """Every expert leaves, and others arrive, after a step has been queued and before it runs."""
    model = support.random_model(*MODEL)
    prompt = support.without_ties(model, support.sequences(9)[0])
    step = Step([Chunk(prompt, 0, np.array([0], np.int32), SamplingMetadata())])
    with loaded(built(), 12) as (executor, experts, _):
        (handle := executor.prepare(step, logit_rows=[0])).submit()
        executor.dispatcher.submit(lambda: None).result()
        if is_planted:
            experts.cache._released.record = lambda: None
        experts.cache.policy.lasting[:] = experts.cache.policy.slot_of < 0
        experts.cache.reload()
        handle.wait()
        error = np.abs(handle.logits()[0] - support.reference_logits(model, prompt)[-1]).max()
    assert (error > 0.1) if is_planted else (error < 2e-2)


def test_the_engines_thread_waits_for_neither_device_nor_for_a_copy(built, monkeypatch):
    held, run = threading.Event(), ExpertRunner.run
    monkeypatch.setattr(ExpertRunner, "run", lambda self, rows: held.wait(60) and run(self, rows))
    [(_, step)] = support.ragged_steps(support.sequences(9), 23)
    with loaded(built(), 16, break_even=1) as (executor, _, driver):
        driver.counters = Counters()
        (handle := executor.prepare(step)).submit()
        assert driver.counters.total.launches == 0
        held.set()
        assert handle.wait()[0] >= 0


def test_with_deterministic_the_state_of_the_cache_changes_no_bit(built):
    path, results = built(deterministic=True), []
    for slots, break_even in (LAYERS * EXPERTS, None), (EXPERTS, None), (20, None), (20, 5):
        with loaded(path, slots, break_even) as (executor, _, _):
            logits = []
            for _, step in support.ragged_steps(support.sequences(20, 9), 3):
                executor.run(step)
                logits.append(executor.logits(0).tobytes())
            results.append(logits)
            assert executor.expert_statistics().computed_on_cpu == 0
    assert all(each == results[0] for each in results)
    with pytest.raises(infc.InfcError, match="has to hold one layer's"), loaded(path, EXPERTS - 1):
        pass


def test_what_was_hot_is_on_the_card_after_a_restart(built, tmp_path):
    [(_, step)], hits = support.ragged_steps(support.sequences(1), 1), []
    for _ in range(2):
        with loaded(built(), 12) as (executor, _, _):
            executor.run(step)
            hits.append(executor.expert_statistics().hits)
    assert hits[0] < hits[1] == 2 * LAYERS
    for file in tmp_path.iterdir():
        file.write_bytes(b"\xff" * file.stat().st_size)
    with loaded(built(), 12) as (executor, _, _):
        executor.run(step)
        assert executor.expert_statistics().hits == hits[0]


def test_the_cache_takes_what_the_kv_cache_leaves_and_a_size_overrides_that(built, caplog):
    artifact, card = Artifact(built()), simulated_card(cards()["rtx3090"])

    def sizes(memory, **options):
        driver = SimulatedDriver([replace(card, memory=memory)], [artifact])
        with closing(load_executor(artifact, max_batch=3, driver=driver, check=False, **options)) as executor:
            return executor.expert_statistics().slots, executor.pages, executor.stages[0].device.free_bytes

    slots, pages, free = sizes(GB)
    assert slots == LAYERS * EXPERTS
    fewer, same, _ = sizes(GB - free - 20 * SLOT)
    assert 10 <= fewer <= 24 and same == pages and "so its expert cache has" in caplog.text
    assert sizes(GB, expert_cache=5 * SLOT)[:2] == (5, pages)
    with pytest.raises(DeviceError, match="Lower --expert-cache"):
        sizes(GB - free - 20 * SLOT, expert_cache=GB)


def test_an_artifact_with_no_cpu_beside_its_cards_refuses_a_size(cpu_artifact):
    with pytest.raises(infc.InfcError, match="as with --target rtx4090,cpu"):
        infc.Engine(cpu_artifact, expert_cache="1GB")


def test_two_cards_with_caches_serve_a_batch_and_report_their_hits(built):
    path = built("rtx3090,rtx3090,cpu")
    requests = [
        {"prompt": each.tolist(), "max_tokens": 6, "temperature": 0} for each in support.sequences(20, 3, 9)
    ]
    driver = SimulatedDriver.for_artifact(Artifact(path))
    with infc.Engine(path, driver=driver, expert_cache=9 * SLOT, kv_memory="2MB", speculate="off") as engine:
        answers, stats = support.together(engine, requests), engine.statistics()
    assert [each.token_ids for each in answers] == [
        each.token_ids for each in support.alone(path, requests, device="cpu")
    ]
    lines = dict(
        line.rsplit(" ", 1) for line in server_metrics(stats, {}).decode().splitlines() if line[0] != "#"
    )
    assert float(lines["infc_expert_hits_total"]) == stats.experts.hits > 0
    assert float(lines['infc_expert_misses_total{computed_on="cpu"}']) == stats.experts.misses > 0
    assert float(lines["infc_expert_moved_bytes_total"]) >= 18 * SLOT and stats.experts.slots == 18
