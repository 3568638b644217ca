"""Prefill apart from decode, in one process."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

import infc
import support
from fleet_support import LONG, wait_for_restart, workers
from infc.artifact.schema.caches import CacheSpec
from infc.errors import DeviceError, InfcError
from infc.formats.kv_cache import CACHE_FORMATS, PageLayout
from infc.runtime.fleet import kv_transfer
from infc.runtime.fleet.kv_transfer import KVExporter, KVImporter, PagePacker
from infc.simulator.driver import SimulatedDriver
from infc.targets.traits import CPU_TRAITS, CUDA_TRAITS
from support import alone, answers, wait_until


def split(artifact, prefill=None, **options):
    return infc.Engine(artifact, prefill=prefill or artifact, **{"prefill_from": 64, "threads": 2} | options)


def worker(engine, index):
    return engine.client.supervisors[index].connection.worker


def rows_computed(engine):
    """By the replica."""
    runner, rows = worker(engine, 0).core.runner, []
    runner.submit = lambda step, submit=runner.submit: (
        rows.extend(chunk.end - chunk.start for chunk in step.output.chunks),
        submit(step),
    )
    return rows


@pytest.mark.parametrize(
    ("decode", "prefill"),
    [
        ("whole_artifact", "staged_artifact"),
        ("hybrid_artifact", "hybrid_artifact"),
        ("window_artifact", "window_artifact"),
    ],
)
def test_split_prefill_gives_the_answers_of_one_engine(decode, prefill, request):
    artifact = request.getfixturevalue(decode)
    with split(artifact, request.getfixturevalue(prefill), speculate="off") as engine:
        rows = rows_computed(engine)
        completions = list(engine.generate_batch(LONG))
        assert answers(completions) == answers(alone(artifact, LONG))
        # The ends of the two long prompts, the short one, and the answers.
        assert sum(rows) == 12 + 1 + 20 + 3 * 7
        assert [each.usage.cached_tokens for each in completions] == [0, 0, 0]
        assert engine.statistics().page_hits["prefill"] == 18 + 6
        # The prefill worker computes one token past the last page that it hands over.
        assert engine.statistics().computed_prompt_tokens == (18 * 16 + 1) + (6 * 16 + 1) + 12 + 1 + 20
        assert not worker(engine, 0)._importer._receiver.held

        steps = workers(engine)["prefill-1"].statistics.steps
        assert engine.generate(**LONG[0]).usage.cached_tokens == 288
        assert workers(engine)["prefill-1"].statistics.steps == steps
        assert engine.generate(**LONG[0], tenant="another").usage.cached_tokens == 0


def test_a_prefill_worker_shares_nothing_between_cache_salts(whole_artifact):
    with split(whole_artifact) as engine:
        usages = [engine.generate(**LONG[0], cache_salt=salt).usage for salt in "aba"]
        assert [usage.cached_tokens for usage in usages] == [0, 0, 288]
        assert workers(engine)["prefill-1"].statistics.cached_tokens == 0


def test_only_the_new_part_of_a_conversation_travels_and_drafts_still_work(staged_artifact):
    longer = [LONG[0], LONG[0] | {"prompt": LONG[0]["prompt"] + LONG[1]["prompt"]}]
    with split(staged_artifact, speculate="draft") as engine:
        completions = [engine.generate(**fields) for fields in longer]
        assert answers(completions) == answers(alone(staged_artifact, longer))
        assert completions[1].usage.cached_tokens == 288
        assert engine.statistics().page_hits["prefill"] == 24


@pytest.mark.parametrize("accident", ["fault", "damage", "no room"])
def test_what_does_not_arrive_is_computed_by_the_replica(whole_artifact, accident):
    with split(whole_artifact) as engine:
        prefiller = worker(engine, 1)
        if accident == "fault":
            prefiller.core.executor.stages[0].device.fault = DeviceError("the card fell off the bus")
        elif accident == "damage":

            def damaged(*asked, export=prefiller.export):
                (files := export(*asked))[5, -1] ^= 1
                return files

            prefiller.export = damaged
        else:
            worker(engine, 0)._importer._receiver.capacity = 5 * engine.statistics().stages[0].page_bytes
        assert answers([engine.generate(**LONG[0])]) == answers(alone(whole_artifact, LONG[:1]))
        assert engine.statistics().page_hits.get("prefill", 0) == (0 if accident == "fault" else 5)
        if accident == "fault":
            wait_for_restart(engine, "prefill-1")
            engine.generate(**LONG[1])
            assert engine.statistics().page_hits["prefill"] == 6


def test_short_and_cached_prompts_pass_long_ones_and_cancelled_ones_leave_nothing(whole_artifact):
    with split(whole_artifact) as engine:
        engine.generate(**LONG[1])
        worker(engine, 1).core.executor.stages[0].device.put((freed := threading.Event()).wait)
        try:
            states = [support.submit(engine, LONG[0] | {"tenant": str(n)})[0] for n in range(6)]
            assert [engine.generate(**fields).usage.cached_tokens for fields in LONG[1:]] == [96, 0]
            for state in states:
                engine.client.abort(state)
            importer = worker(engine, 0)._importer
            wait_until(lambda: not (importer._waiting or importer._running))
            wait_until(lambda: not (worker(engine, 0)._submitted or worker(engine, 0)._preparing))
        finally:
            freed.set()
        wait_until(lambda: not workers(engine)["prefill-1"].statistics.running)
        assert workers(engine)["prefill-1"].statistics.prompt_tokens == 97
        assert all(state.first_step_time for state in states)
        assert (worker(engine, 0)._importer._receiver.held, engine.statistics().prompt_tokens) == (
            {},
            2 * 97 + 20,
        )


def test_a_prefill_worker_whose_copy_sticks_is_replaced(whole_artifact, monkeypatch):
    freed = threading.Event()
    monkeypatch.setattr(KVExporter, "_copy", lambda *arguments: freed.wait())
    with split(whole_artifact, step_timeout=2) as engine:
        try:
            assert answers([engine.generate(**LONG[0])]) == answers(alone(whole_artifact, LONG[:1]))
            wait_for_restart(engine, "prefill-1")
        finally:
            freed.set()


def test_a_prefill_worker_with_less_memory_prefills_what_it_can(once, deep_checkpoint, whole_artifact):
    short = once(
        "short", lambda folder: support.compile_for_here(deep_checkpoint, "cpu", folder, max_context=128)
    )
    with split(whole_artifact, short) as engine:
        assert answers([engine.generate(**LONG[0])]) == answers(alone(whole_artifact, LONG[:1]))
        assert engine.statistics().page_hits["prefill"] == 7


def test_another_model_is_refused(whole_artifact, cpu_artifact, tmp_path):
    with pytest.raises(InfcError, match="is another model than"):
        split(whole_artifact, cpu_artifact)
    tuned = support.random_model(*support.FAMILIES["llama"])
    tuned.model.layers[-1].input_layernorm.weight.data *= 1.1
    tuned.save_pretrained(tmp_path / "tuned")
    support.save_tokenizer(tmp_path / "tuned")
    with pytest.raises(InfcError, match="has other weights than"):
        split(cpu_artifact, infc.compile(tmp_path / "tuned", "cpu", tmp_path / "artifact"))


@pytest.mark.parametrize("format", CACHE_FORMATS)
def test_a_page_means_the_same_on_a_card_and_on_the_cpu(format):
    cache, values = (
        CacheSpec(format=format, heads=3, width=32),
        np.random.default_rng(0).normal(size=(2, 16, 3, 32)),
    )

    def side(traits, names):
        program = SimpleNamespace(caches=dict.fromkeys(names, cache))
        stage = SimpleNamespace(traits=traits, caches=program.caches.items())
        layouts = {
            name: PageLayout(CACHE_FORMATS[format], 3, 32, traits is CPU_TRAITS and "keys" in name)
            for name in names
        }
        slot = np.concatenate([layouts[name].write(values[int("keys" in name)])[0] for name in names])
        return PagePacker(SimpleNamespace(program=program, stage_infos=[stage]), "pages"), slot

    (card, on_card), (cpu, on_cpu) = (
        side(CUDA_TRAITS, ["keys.0", "values.0"]),
        side(CPU_TRAITS, ["values.0", "keys.0"]),
    )
    np.testing.assert_array_equal(cpu.unpack(b"key", card.pack([b"key"], [on_card])[0]), on_cpu)
    np.testing.assert_array_equal(card.unpack(b"key", cpu.pack([b"key"], [on_cpu])[0]), on_card)
    assert cpu.unpack(b"another key", card.pack([b"key"], [on_card])[0]) is None


@pytest.mark.slow
def test_cards_and_the_cpu_prefill_for_each_other(cards_artifact, shared, tmp_path, monkeypatch):
    """The two round differently, so a mixed answer can only be about as near to each as they are to each other."""
    on_cpu = infc.compile(
        shared / "toy-model", "cpu", tmp_path / "cpu", quant="q5_k", kv="fp8", weights="random"
    )
    options = {"driver": SimulatedDriver.for_artifacts, "kv_memory": "1MB"}

    def logprobs(engine, handed):
        with engine:
            [found] = engine.generate(list(range(1, 35)), max_tokens=1, logprobs=20).logprobs
            assert engine.statistics().page_hits.get("prefill", 0) == handed
        return {each.token_id: each.logprob for each in found.top_logprobs}

    def error(found):
        return max(abs(found[token] - expected[token]) for token in found.keys() & expected.keys())

    expected = logprobs(infc.Engine(on_cpu), 0)
    rounding = error(logprobs(infc.Engine(cards_artifact, **options), 0))
    for pair in (on_cpu, cards_artifact), (cards_artifact, on_cpu):
        assert error(logprobs(split(*pair, prefill_from=16, **options), 2)) < 2 * rounding
    by_head = kv_transfer._by_head
    monkeypatch.setattr(
        kv_transfer, "_by_head", lambda page, cache, is_transposed=False: by_head(page, cache)
    )
    assert error(logprobs(split(cards_artifact, on_cpu, prefill_from=16, **options), 2)) > 2 * rounding


def test_a_tenants_long_prompts_do_not_keep_anothers_from_the_prefill_worker(whole_artifact, monkeypatch):
    turns, prefilled = threading.Semaphore(0), []

    def fetch(importer, task, received):
        prefilled.append(task.state.request.tenant)
        assert turns.acquire(timeout=60)

    monkeypatch.setattr(KVImporter, "_fetch", fetch)
    with split(whole_artifact) as engine:
        for tenant in "aaaaaaab":
            support.submit(engine, LONG[0] | {"tenant": tenant})
        wait_until(lambda: (len(prefilled), len(worker(engine, 0)._importer._waiting)) == (4, 4))
        turns.release()
        wait_until(lambda: len(prefilled) == 5)
        turns.release(8)
    assert "b" in prefilled[:5]
