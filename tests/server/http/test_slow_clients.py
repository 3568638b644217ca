"""Slow, silent and idle clients cost bounded memory and descriptors."""

import resource
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

import raw_http
import support
from infc.runtime.server.accounts import ApiKey, Keyring
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.http import limits, response_writer
from infc.runtime.server.launcher import bind
from scripted import server_process, serving

ROUTE = "/v1/completions"
WIDE = {"prompt": [7, 8], "logprobs": 20, "ignore_eos": True, "seed": 1, "temperature": 1}


@pytest.fixture
def small_buffers(monkeypatch):
    """The kernel would otherwise take some megabytes of an answer that nobody reads."""

    def binding(*address):
        (listener := bind(*address)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 15)
        return listener

    monkeypatch.setattr("scripted.bind", binding)


def answered_when_still(server):
    engine = server.engine
    support.wait_until(lambda: (now := engine.statistics()).answered_tokens and not now.running + now.waiting)
    return engine.statistics().answered_tokens


def test_a_stream_of_64_choices_with_logprobs_that_is_never_read_stops_growing(server, small_buffers):
    server.wait_until_idle()
    before = server.engine.statistics().answered_tokens
    with raw_http.connect(server.url, window=4096) as unread:
        raw_http.post(unread, ROUTE, WIDE | {"n": 64, "max_tokens": 4000, "stream": True})
        support.wait_until(lambda: server.engine.statistics().answered_tokens > before)
        held = answered_when_still(server)
        assert server.post(ROUTE, WIDE | {"max_tokens": 3}).status_code == 200
        now = server.engine.statistics()
    assert now.answered_tokens == held + 3 and held - before < 64 * 400 and not now.pages_in_use


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_reader_that_comes_back_gets_the_whole_answer(chat_artifact, small_buffers, monkeypatch, replicas):
    monkeypatch.setattr(response_writer, "_MAX_STEPS_BEHIND", 21)
    body = WIDE | {"n": 2, "max_tokens": 500}
    with (
        serving(chat_artifact(), ServerConfig(ping_seconds=0.01), replicas=replicas) as server,
        raw_http.connect(server.url, window=4096) as slow,
    ):
        raw_http.post(slow, ROUTE, body | {"stream": True})
        assert answered_when_still(server) < 1000
        # Taking the statistics has made the engine busy for a moment.
        support.wait_until(lambda: server.engine.client.health().busy_since is None)
        chunks = [event["choices"][0] for event in raw_http.events(slow)]
        monkeypatch.undo()
        for whole in server.post(ROUTE, body).json()["choices"]:
            own = [chunk["logprobs"] for chunk in chunks if chunk["index"] == whole["index"]]
            for column in "tokens", "token_logprobs":
                assert [each for part in own for each in part[column]] == whole["logprobs"][column]


def test_whole_answers_are_bounded_too_while_they_grow_and_while_they_are_unread(
    chat_artifact, small_buffers
):
    keyring = Keyring(lambda: [ApiKey(key="none")])
    with serving(chat_artifact(), ServerConfig(keyring, request_memory=2 << 20)) as server:
        server.http.headers["x-api-key"] = "none"
        growing = server.post(ROUTE, WIDE | {"n": 64, "max_tokens": 4000})
        scored = server.post(ROUTE, WIDE | {"prompt": [7] * 1000, "echo": True, "stream": True})
        for refusal in growing, scored:
            assert refusal.status_code == 400 and "fewer choices or logprobs" in refusal.text
        assert answered_when_still(server) < 64 * 400

        # The pool is full at 2 MB, and a key's least share is 16 MB.
        body, statuses = {"tokens": server.engine.processor.codec.encode("</tool_call>", False) * 70_000}, []
        with ExitStack() as unread:
            while 429 not in statuses and len(statuses) < 20:
                connection = unread.enter_context(raw_http.connect(server.url, window=4096))
                statuses.append(raw_http.response(raw_http.post(connection, "/detokenize", body)).status)
            assert statuses == [200] * ((16 << 20) // (2 * 12 * 70_000)) + [429]
        support.wait_until(lambda: server.post("/detokenize", body).status_code == 200)


def test_silent_half_sent_answered_and_unread_connections_are_closed(chat_artifact, small_buffers):
    assert max(ServerConfig.idle_seconds, ServerConfig.upload_seconds, ServerConfig.unread_seconds) <= 120
    settings = ServerConfig(idle_seconds=0.5, upload_seconds=0.5, unread_seconds=1)
    with serving(chat_artifact(), settings) as server, ExitStack() as stack:

        def connect():
            return stack.enter_context(raw_http.connect(server.url, window=4096))

        silent = connect()
        (dripping := connect()).sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nA: ")
        answered = raw_http.post(connect(), "/tokenize", {"prompt": "a"})
        stalled = raw_http.post(connect(), "/tokenize", {"prompt": "a"}, missing=1)
        raw_http.post(connect(), ROUTE, WIDE | {"max_tokens": 4000, "stream": True})
        with suppress(ConnectionError):
            support.wait_until(
                lambda: dripping.sendall(b"a") or time.sleep(0.05) or raw_http.has_news(dripping)
            )
        assert [raw_http.response(each).status for each in (answered, stalled)] == [200, 408]
        for connection in silent, dripping, answered:
            raw_http.wait_for_close(connection)
        support.wait_until(lambda: 'route="/v1/completions",status="499"' in server.http.get("/metrics").text)
        support.wait_until(lambda: not server.engine.client._request_of)


def test_unfinished_headers_and_pipelined_requests_share_a_bound(server, monkeypatch):
    monkeypatch.setattr(limits, "_MAX_UNREAD_BYTES", 300_000)
    start, headers = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n", (b"A: " + b"a" * 8000 + b"\r\n") * 25
    with ExitStack() as stack, support.paused(server.engine):
        pipelined, *unfinished = (stack.enter_context(raw_http.connect(server.url)) for _ in range(4))
        raw_http.post(pipelined, ROUTE, {"prompt": "a"})
        support.wait_until(server.engine.client.input_queue.qsize)
        pipelined.sendall((start + headers + b"\r\n") * 2)
        raw_http.wait_for_close(pipelined)
        for connection in unfinished:
            connection.sendall(start + headers)
        support.wait_until(lambda: sum(map(raw_http.has_news, unfinished)) == 2)
        [left] = (each for each in unfinished if not raw_http.has_news(each))
        left.sendall(b"\r\n")
        assert raw_http.response(left).status == 431


@pytest.mark.slow
def test_at_the_limit_of_descriptors_requests_are_served_and_the_log_does_not_flood(chat_artifact):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    with (
        server_process(chat_artifact(), stderr=subprocess.PIPE, preexec_fn=few_files) as (process, client),
        ExitStack() as stack,
    ):
        for _ in range(400):
            stack.enter_context(raw_http.connect(client.base_url))
        assert client.with_options(timeout=60).models.list().data
        # Now accept(2) itself fails.
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (16, 128))
        waiting = raw_http.post(
            stack.enter_context(raw_http.connect(client.base_url)), "/tokenize", {"prompt": "a"}
        )
        time.sleep(1.5)
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (128, 128))
        assert raw_http.response(waiting).status == 200
        process.terminate()
        log = process.stderr.read()
    assert "connections is reached" in log and len(log.splitlines()) < 8, log
