"""Health, metrics, pings, clients that leave, and the ways that a server stops."""

import gc
import json
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import support
from infc.errors import DeviceError, StuckError
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.server.accounts import ApiKey, Keyring
from infc.runtime.server.config import ServerConfig
from scripted import server_process, serving, user

LONG = {"ignore_eos": True, "max_tokens": 3000}
BODIES = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": user()},
    "/v1/messages": {"messages": user()},
    "/v1/responses": {"input": "Hello"},
}


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (each.name.removeprefix("infc_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }


def device_of(server):
    return server.engine.client.executor.stages[0].device


def send(server, route, body):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60)
    data = json.dumps(body).encode()
    connection.sendall(
        f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    return connection


def test_metrics_count_what_the_responses_say(staged_artifact):
    pages = {"kv_memory": support.kv_memory(staged_artifact, 8, ("model", "draft")), "ram_cache": "1MB"}
    with serving(staged_artifact, speculate="draft", **pages) as server:
        assert server.http.get("/health").status_code == 200 and metrics(server)["steps_total",] == 1
        usages = [
            server.post("/v1/completions", {"prompt": [token] * 100, "ignore_eos": True}).json()["usage"]
            for token in (1, 1, 2, 1)
        ]
        server.wait_until_idle()
        found = metrics(server)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    accepted = sum(usage["completion_tokens_details"]["accepted_prediction_tokens"] for usage in usages)
    expected = {"prompt_tokens_total": 400, "cached_tokens_total": 192, "output_tokens_total": 64}
    expected |= {
        "first_token_seconds_count": 4,
        "token_gap_seconds_count": 60,
        "accepted_tokens_total": accepted,
    }
    assert {name: found[name,] for name in expected} == expected and accepted and cached == 192
    assert (
        found["kv_hits_total", "device"] + found["kv_hits_total", "ram"] == 12
        and found["kv_hits_total", "ram"]
    )
    assert found["kv_evictions_total", "device"] and found["responses_total", "/v1/completions", "200"] == 4
    assert sum(value for key, value in found.items() if key[0] == "kv_pages" and "device" in key) == 8
    assert len([value for key, value in found.items() if key[0] == "stage_seconds_total" and value > 0]) == 2


@pytest.mark.parametrize("route", BODIES)
def test_a_silent_stream_gets_pings_and_its_connection_is_used_again(chat_artifact, route):
    with serving(chat_artifact(), ServerConfig(ping_seconds=0.01)) as server:
        # Two sampled tokens may spell nothing, and then make no events.
        body = BODIES[route] | {"stream": True, "max_tokens": 2, "temperature": 0}
        device_of(server).put((free := threading.Event()).wait)
        with server.http.stream("POST", route, json=body) as response:
            connection, lines = response.extensions["network_stream"], response.iter_lines()
            assert ("event: ping" if "messages" in route else ": ping") in lines
            free.set()
            assert len(list(lines)) > 4
        assert server.post(route, body).extensions["network_stream"] is connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "restoring", "decoding"])
def test_a_client_that_leaves_stops_its_work(chat_artifact, tmp_path, monkeypatch, stage, stream):
    body, free = {"messages": user("a" * 200), "stream": stream, **LONG}, threading.Event()
    if stage == "restoring":
        with serving(chat_artifact(), disk_cache=tmp_path) as server:
            server.post("/v1/messages", body | {"max_tokens": 1})
    with serving(chat_artifact(), max_batch=1, disk_cache=tmp_path, speculate="off") as server:
        engine, core = server.engine, server.engine.client
        disk, update = core.kv_manager.cache.disk, core._update
        monkeypatch.setattr(
            disk, "_read", lambda *arguments, read=disk._read: free.wait(60) and read(*arguments)
        )
        # Slow steps, so that no answer can end before its client has left.
        monkeypatch.setattr(core, "_update", lambda *arguments: (free.wait(0.02), update(*arguments)))
        first = send(server, "/v1/messages", body)
        support.wait_until(
            lambda: (
                engine.statistics().moving if stage == "restoring" else engine.statistics().answered_tokens
            )
        )
        if stage == "queued":
            with send(server, "/v1/messages", body):
                support.wait_until(lambda: engine.statistics().waiting)
            support.wait_until(lambda: not engine.statistics().waiting)
            assert engine.statistics().running == 1
        first.close()
        support.wait_until(lambda: not core._request_of)
        free.set()
        server.wait_until_idle()
        assert engine.statistics().answered_tokens < 1000 and engine.statistics().prompt_tokens <= 219


def test_a_request_is_freed_without_the_cycle_collector(chat_artifact, monkeypatch):
    alive, prompt = weakref.WeakValueDictionary(), InputProcessor.prompt

    def watched(setting, request, made):
        alive[id(request)] = request
        return prompt(setting, request, made)

    monkeypatch.setattr(InputProcessor, "prompt", watched)
    keys, headers = Keyring(lambda: [ApiKey(key="a", max_requests=1)]), {"x-api-key": "a"}
    with serving(chat_artifact(), ServerConfig(keys)) as server, ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        for route, body in BODIES.items():
            for more in {}, {"stream": True, "regex": "a+"}, {"n": 2}, {"regex": "("}:
                server.post(route, body | more | {"max_tokens": 3}, headers=headers)
        with server.http.stream("POST", route, json=body | LONG | {"stream": True}, headers=headers):
            assert alive
        server.post("/tokenize", {"prompt": "a"}, headers=headers)
        support.wait_until(lambda: not alive)


def test_a_failed_launch_reaches_each_sdk_as_an_error(chat_artifact):
    with serving(chat_artifact()) as server:
        with support.paused(server.engine):
            asked = {"model": "any", "stream": True}
            chat = server.openai.chat.completions.create(messages=user(), **asked)
            messages = server.anthropic.messages.create(messages=user(), max_tokens=5, **asked)
            responses = server.openai.responses.create(input="a", **asked)
            device_of(server).fault = DeviceError("the card fell off the bus")
        with pytest.raises(openai.APIError, match="fell off"):
            list(chat)
        with pytest.raises(anthropic.APIError, match="fell off"):
            list(messages)
        assert "fell off" in list(responses)[-1].response.error.message
    assert isinstance(server.fault, DeviceError)


def test_a_step_that_never_ends_fails_health_and_then_the_clients(chat_artifact):
    free = threading.Event()
    with serving(chat_artifact(), ServerConfig(step_timeout=1.5)) as server, ThreadPoolExecutor() as pool:
        device_of(server).put(lambda: free.wait(60))
        asking = pool.submit(server.post, "/v1/completions", {"prompt": "a"})
        support.wait_until(lambda: server.http.get("/health").status_code == 503)
        assert asking.result().status_code == 503 and "has not finished" in asking.result().text
    free.set()
    assert isinstance(server.fault, StuckError)


def test_a_stuck_process_exits_with_an_error(cpu_artifact):
    code = (
        "import time, infc.cli, infc.runtime.core.model_runner as module;"
        "module.ModelRunner.wait = lambda *arguments: time.sleep(600); infc.cli.main()"
    )
    command = [sys.executable, "-c", code, "serve", cpu_artifact, "--port", "0", "--step-timeout", "0.3"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=support.ROOT
    ) as process:
        try:
            url = process.stdout.readline().strip()
            with openai.DefaultHttpxClient(trust_env=False) as http:
                assert http.post(url + "/v1/completions", json={"prompt": "a"}).status_code == 503
            assert process.wait(30) == 2 and "--step-timeout" in process.stderr.read()
        finally:
            process.kill()


def test_sigterm_lets_answers_end_and_the_restart_is_warm(chat_artifact, tmp_path):
    arguments = chat_artifact(), "--disk-cache", tmp_path, "--speculate", "off"
    asked = {"model": "any", "prompt": [7] * 500, "temperature": 0, "extra_body": {"ignore_eos": True}}
    with server_process(*arguments, stderr=subprocess.PIPE) as (process, client):
        stream = client.completions.create(stream=True, max_tokens=2000, **asked)
        next(stream)
        process.send_signal(signal.SIGTERM)
        assert sum(1 for _ in stream) == 1999 and process.wait(30) == 0
        assert (
            "status=200 route=/v1/completions" in (log := process.stderr.read())
            and "answer=2000 end=length" in log
        )
    with server_process(*arguments, "--drain-seconds", 0) as (process, client):
        assert (
            client.completions.create(max_tokens=1, **asked).usage.prompt_tokens_details.cached_tokens == 496
        )
        stream = client.completions.create(stream=True, max_tokens=3500, n=64, **asked)
        process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
        assert process.wait(30) == 0
