"""The contract of `EngineClient`, which holds for the in-process core and for the replica client alike."""

import gc
import os
import signal
import threading
import time

import pytest

import infc
from infc.errors import DeviceError, InfcError, QueueFull, RequestError
from infc.runtime.core.engine_core import EngineCore
from infc.runtime.core.model_runner import ModelRunner
from infc.runtime.fleet.replica_client import ReplicaClient
from infc.runtime.requests.outputs import Completion
from support import MIXED, alone, answers, paused, submit, wait_until

SHORT = {"prompt": [1], "max_tokens": 2, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 900}


@pytest.fixture(params=[EngineCore, ReplicaClient])
def open_engine(request, cpu_artifact):
    """Opens an engine with that client, in which two requests run at once."""

    def opened(**options):
        sizes = {"max_batch": 2} if request.param is EngineCore else {"max_batch": 1, "replicas": 2}
        engine = infc.Engine(cpu_artifact, threads=1, speculate="off", **sizes, **options)
        assert type(engine.client) is request.param
        return engine

    return opened


@pytest.fixture
def slow_steps(monkeypatch):
    """So that no long answer ends before the test has acted."""
    wait = ModelRunner.wait
    monkeypatch.setattr(ModelRunner, "wait", lambda *arguments: (time.sleep(0.005), wait(*arguments))[1])


def test_requests_get_their_answers_and_are_counted(open_engine, cpu_artifact):
    with open_engine() as engine:
        assert engine.client.health() == (None, engine.client.health().busy_since, 0)
        began, submitted = time.monotonic(), [submit(engine, fields) for fields in MIXED]
        wait_until(lambda: sum(len(outputs) for _, outputs in submitted) == 7 * 40)
        statistics = engine.client.statistics().result()
        assert engine.client.health().last_step_time > began
        wait_until(lambda: engine.client.health().busy_since is None)
        with pytest.raises(RequestError, match="no token 99999"):
            engine.generate([99999])
    completions = [Completion.fold(None, outputs) for _, outputs in submitted]
    assert answers(completions) == answers(alone(cpu_artifact, MIXED))
    assert (statistics.answered_tokens, statistics.running, statistics.pages_in_use) == (7 * 40, 0, 0)


def test_a_full_queue_takes_all_of_a_group_or_none_and_then_takes_requests_again(open_engine):
    with open_engine(max_queue=1) as engine:
        with paused(engine):
            started = [submit(engine, SHORT)[1] for _ in range(2)]
            # There is room for one request, so neither of two starts.
            with pytest.raises(QueueFull):
                engine.client.submit([engine.prepare(None, SHORT, streamed=False) for _ in range(2)])
            started.append(submit(engine, SHORT)[1])
            with pytest.raises(QueueFull, match="--max-queue"):
                engine.generate(**SHORT)
        wait_until(lambda: all(len(outputs) == 2 for outputs in started))
        completions = [*(Completion.fold(None, outputs) for outputs in started), engine.generate(**SHORT)]
        assert len({tuple(completion.token_ids) for completion in completions}) == 1
        assert engine.statistics().answered_tokens == 4 * 2


def test_an_abort_stops_the_work_and_frees_its_pages_and_its_place(open_engine, slow_steps):
    with open_engine(max_queue=0) as engine:
        submitted = [submit(engine, LONG | {"prompt": [token]}) for token in (1, 2)]
        wait_until(lambda: all(outputs for _, outputs in submitted))
        with pytest.raises(QueueFull):
            engine.generate(**SHORT)
        for state, _ in submitted * 2:
            engine.client.abort(state)
        wait_until(lambda: not engine.statistics().pages_in_use)
        assert engine.statistics().answered_tokens < 900
        assert engine.generate(**SHORT).finish_reason == "length"


def test_a_paused_request_holds_no_pages_and_goes_on_with_the_same_tokens(open_engine, slow_steps):
    with open_engine() as engine:
        state, outputs = submit(engine, MIXED[1])
        wait_until(lambda: outputs)
        engine.client.pause(state)
        wait_until(lambda: not engine.statistics().pages_in_use)
        assert len(outputs) < 40
        engine.client.resume(state)
        wait_until(lambda: outputs[-1].finish_reason)
        assert answers([Completion.fold(None, outputs)]) == answers([engine.generate(**MIXED[1])])


def test_closing_fails_open_and_later_requests_and_leaves_no_thread(open_engine, slow_steps):
    before = set(threading.enumerate())
    with open_engine() as engine:
        next(stream := engine.stream(**LONG))
    for use in (lambda: list(stream)), (lambda: engine.generate("a")), engine.statistics:
        with pytest.raises(InfcError, match="closed"):
            use()
    assert "closed" in str(engine.client.health().stopped)
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_the_reason_for_which_it_stopped_accepting_reaches_every_request(open_engine, slow_steps):
    with open_engine() as engine:
        _, outputs = submit(engine, LONG)
        wait_until(lambda: outputs)
        engine.client.stop_accepting(InfcError("It is time to go."))
        with pytest.raises(InfcError, match="time to go"):
            engine.generate(**SHORT)
    assert str(outputs[-1]) == "It is time to go."


def test_a_bug_on_the_engines_thread_fails_running_and_queued_requests(open_engine, slow_steps, caplog):
    with open_engine() as engine:
        _, running = submit(engine, LONG)
        wait_until(lambda: running)
        with paused(engine):
            engine.client.input_queue.put(lambda: 1 / 0)
            _, queued = submit(engine, SHORT)
        engine.client.thread.join(60)
    for outputs in running, queued:
        assert isinstance(outputs[-1], DeviceError) and "has stopped" in str(outputs[-1])
    assert "ZeroDivisionError" in caplog.text


def test_an_engine_that_is_dropped_ends_its_thread(open_engine):
    thread = open_engine().client.thread
    gc.collect()
    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_does_not_hang(open_engine):
    with open_engine() as engine:
        if not (child := os.fork()):
            signal.alarm(20)
            try:
                engine.generate("a", max_tokens=1)
            except InfcError:
                engine.close()
                os._exit(7)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
