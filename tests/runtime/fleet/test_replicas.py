"""Replicas in one process. tests/cluster has them on Ray."""

import asyncio
import threading
import time
from dataclasses import replace

import pytest

import infc
from fleet_support import INTERRUPTED, streams_through, wait_for_restart, workers
from infc.errors import DeviceError, InfcError
from infc.runtime.fleet.launcher import LocalCluster
from infc.runtime.requests.outputs import Completion
from support import MIXED, alone, answers, kv_memory, sequences, together, wait_until


def core(engine, index):
    return engine.client.supervisors[index].connection.worker.core


def slow_down(engine, *indexes):
    """So that no toy's answer is over before the accident."""
    for own in (core(engine, index) for index in indexes):
        own.runner.wait = lambda handle, wait=own.runner.wait: (time.sleep(0.02), wait(handle))[1]


def break_device(engine, index):
    core(engine, index).executor.stages[0].device.fault = DeviceError("the card fell off the bus")


@pytest.fixture
def pair(whole_artifact):
    with infc.Engine(whole_artifact, replicas=2, threads=2) as engine:
        yield engine


def test_two_replicas_give_the_answers_of_one_engine(pair, whole_artifact):
    assert answers(pair.generate_batch(MIXED)) == answers(alone(whole_artifact, MIXED))
    counts = [worker.statistics.answered_tokens for worker in workers(pair).values()]
    assert min(counts) > 0
    assert pair.statistics().answered_tokens == sum(counts) == 7 * 40


def test_a_prompt_finds_the_replica_that_has_it(pair):
    prompts = [prompt.tolist() for prompt in sequences(100, 101, 102)]
    for prompt in prompts:
        pair.generate(prompt, max_tokens=1)
    assert all(worker.statistics.pages_cached for worker in workers(pair).values())
    assert [pair.generate(prompt, max_tokens=1).usage.cached_tokens for prompt in prompts[::-1]] == [96] * 3


@pytest.mark.parametrize("model", ["whole_artifact", "hybrid_artifact"])
def test_the_requests_of_a_failed_replica_go_on_with_the_same_tokens(model, request):
    artifact = request.getfixturevalue(model)
    with infc.Engine(artifact, replicas=2, threads=2) as engine:
        slow_down(engine, 0)
        before = engine.statistics().steps
        streams = streams_through(engine, INTERRUPTED, lambda: break_device(engine, 0))
        completions, expected = (
            [Completion.fold(None, each) for each in streams],
            alone(artifact, INTERRUPTED),
        )
        assert answers(completions) == answers(expected)
        assert completions[0].prompt_logprobs == expected[0].prompt_logprobs
        assert sum(delta.prompt_logprobs is not None for delta in streams[0]) == 1
        assert workers(engine)["replica-1"].resumed > 0
        wait_for_restart(engine, "replica-1")
        assert answers(engine.generate_batch(MIXED)) == answers(alone(artifact, MIXED))
        assert workers(engine)["replica-1"].statistics.steps > 0
        assert (engine.statistics().steps > before, engine.statistics().pages_in_use) == (True, 0)


def test_a_request_without_a_seed_keeps_one_and_its_finished_choices(pair):
    slow_down(pair, 0, 1)
    sent = []
    for supervisor in pair.client.supervisors:
        supervisor.connection.send = lambda message, send=supervisor.connection.send: (
            sent.append(message),
            send(message),
        )
    fields = {
        "prompt": [1, 2],
        "n": 16,
        "temperature": 1.0,
        "max_tokens": 60,
        "ignore_eos": True,
        "stop": list("abc"),
    }
    stream, deltas = pair.stream(**fields), []
    while not (deltas and deltas[-1].finish_reason):
        deltas.append(next(stream))
    break_device(pair, 0)
    resumed = Completion.fold(None, deltas + list(stream))
    first, second = filter(None, sent)
    assert {each.is_finished for each in second.progress} == {True, False}
    assert answers([resumed]) == answers([pair.generate(**fields, seed=first.request.seed)])


def test_an_asyncio_stream_outlives_its_replica(pair, whole_artifact):
    async def deltas():
        stream = infc.AsyncEngine(pair).stream(**INTERRUPTED[0])
        first = await anext(stream)
        break_device(pair, 0)
        return [first] + [delta async for delta in stream]

    slow_down(pair, 0)
    assert answers([Completion.fold(None, asyncio.run(deltas()))]) == answers(
        alone(whole_artifact, INTERRUPTED[:1])
    )
    assert workers(pair)["replica-1"].resumed == 1


def test_a_replica_that_comes_back_smaller_gets_only_what_fits(pair, whole_artifact, monkeypatch):
    def start(self, artifact, worker_config, progress, start=LocalCluster.start):
        options = replace(worker_config.engine, kv_memory=kv_memory(whole_artifact, 2, ("model", "draft")))
        return start(self, artifact, replace(worker_config, engine=options), progress)

    monkeypatch.setattr(LocalCluster, "start", start)
    break_device(pair, 0)
    pair.generate([1], max_tokens=1)
    wait_for_restart(pair, "replica-1")
    requests = [
        {"prompt": [index], "max_tokens": length, "ignore_eos": True}
        for index, length in enumerate((99, 99, 9))
    ]
    assert [len(each.token_ids) for each in together(pair, requests)] == [99, 99, 9]
    assert workers(pair)["replica-1"].statistics.answered_tokens == 9


def test_replicas_that_were_dead_already_do_not_count_against_a_request(whole_artifact):
    def unreachable(messages):
        raise DeviceError("The machine is gone.")

    with infc.Engine(whole_artifact, replicas=4, threads=1) as engine:
        for supervisor in engine.client.supervisors[:3]:
            supervisor.connection.worker.send = unreachable
        assert engine.generate([1, 2], max_tokens=3).token_ids
        assert sum(worker.resumed for worker in workers(engine).values()) == 3


def test_counts_never_fall_when_a_replica_starts_again(pair):
    pair.generate([1, 2], max_tokens=9, ignore_eos=True)
    assert pair.statistics().answered_tokens == 9
    break_device(pair, 0)
    pair.generate([3, 4], max_tokens=5, ignore_eos=True)
    wait_for_restart(pair, "replica-1")
    assert pair.statistics().answered_tokens == 14


def test_a_stuck_replica_is_replaced(whole_artifact):
    with infc.Engine(whole_artifact, replicas=2, threads=2, step_timeout=2) as engine:
        core(engine, 0).executor.stages[0].device.put((freed := threading.Event()).wait)
        try:
            assert answers([engine.generate(**MIXED[0])]) == answers(alone(whole_artifact, MIXED[:1]))
            wait_for_restart(engine, "replica-1")
        finally:
            freed.set()


def test_with_no_replica_left_requests_fail_until_one_is_back(pair, monkeypatch, caplog):
    def refuse(*arguments):
        raise DeviceError("There is no card.")

    with monkeypatch.context() as patch:
        patch.setattr(LocalCluster, "start", refuse)
        break_device(pair, 0)
        break_device(pair, 1)
        for _ in range(2):
            with pytest.raises(DeviceError, match=r"replica-2 has stopped.*fell off the bus"):
                pair.generate([1, 2], max_tokens=3)
        wait_until(lambda: "replica-1 cannot start yet. There is no card." in caplog.text)
        assert pair.client.health() == (None, None, 0)
    wait_for_restart(pair, "replica-1")
    assert pair.generate([1, 2], max_tokens=3).token_ids


def test_a_request_that_brings_replicas_down_is_given_up(whole_artifact):
    with infc.Engine(whole_artifact, replicas=4, threads=1) as engine:
        slow_down(engine, 0, 1, 2)
        for index in range(3):
            break_device(engine, index)
        with pytest.raises(DeviceError, match="3 replicas stopped under this request"):
            engine.generate([1, 2], max_tokens=3)
        assert workers(engine)["replica-4"].statistics.steps == 0


def test_replicas_open_the_disk_cache_of_a_lone_engine(whole_artifact, tmp_path):
    [prompt] = sequences(100)
    for replicas, cached in (1, 0), (2, 96):
        with infc.Engine(whole_artifact, replicas=replicas, disk_cache=tmp_path) as engine:
            assert engine.generate(prompt.tolist(), max_tokens=1).usage.cached_tokens == cached


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"replicas": 0}, "--replicas must be between 1 and 256"),
        ({"prefill_from": 100}, "Add --prefill"),
        ({"prefill": "nowhere"}, "nowhere is not an artifact"),
        ({"replicas": 2, "kv_memory": 1}, "--kv-memory is less than one page"),
        ({"cluster": "ray://127.0.0.1:10001"}, "is not an address"),
        ({"cluster": ""}, "is not an address"),
        ({"cluster": "127.0.0.1:99999"}, "is not an address"),
    ],
)
def test_bad_options_are_refused(whole_artifact, options, phrase):
    with pytest.raises(InfcError, match=phrase):
        infc.Engine(whole_artifact, **options)
