"""No key can lock out, read or outspend another, and a revoked one never works."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

import raw_http
import support
from infc.errors import DeviceError
from infc.runtime.server.accounts import ApiKey, Keyring
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.http.limits import BodyLimiter
from infc.runtime.server.monitoring import HealthCheck
from scripted import serving

ROUTE = "/v1/completions"
SHORT = {"prompt": [5] * 40, "max_tokens": 10, "ignore_eos": True}
ENDLESS = {"prompt": [6], "max_tokens": 4000, "ignore_eos": True, "logprobs": 20, "stream": True}
KEYS = [
    *(ApiKey(key=name, name=name) for name in ("greedy", "modest", "reader", "writer")),
    ApiKey(key="metered", tokens_per_minute=100),
    ApiKey(key="watcher", name="watcher", operator=True),
]


@pytest.fixture(scope="module")
def keys():
    return KEYS.copy()


@pytest.fixture(scope="module")
def keyring(keys):
    return Keyring(lambda: keys)


@pytest.fixture(scope="module")
def server(chat_artifact, keyring):
    settings = ServerConfig(keyring, max_connections=80)
    with serving(chat_artifact(), settings, max_batch=4, max_queue=26, speculate="off") as served:
        yield served


@pytest.fixture
def connect(server):
    with ExitStack() as connections:
        yield lambda **options: connections.enter_context(raw_http.connect(server.url, **options))
    server.wait_until_idle()


def ask(server, key, body=SHORT):
    return server.post(ROUTE, body, headers={"x-api-key": key})


def metrics(server, key):
    families = text_string_to_metric_families(server.http.get("/metrics", headers={"x-api-key": key}).text)
    samples = (each for family in families for each in family.samples)
    return {(each.name.removeprefix("infc_"), *each.labels.values()): each.value for each in samples}


def test_one_keys_stalled_uploads_leave_room_for_another(server, connect):
    body = b" " * (16 << 20)
    held = [raw_http.post(connect(), ROUTE, body, "greedy", missing=1) for _ in range(17)]
    support.wait_until(lambda: any(map(raw_http.has_news, held)))
    assert ask(server, "modest", b'{"prompt": "a"}' + b" " * (15 << 20)).status_code == 200
    # The other key's bytes may push one more out.
    assert [raw_http.response(each).status for each in held if raw_http.has_news(each)] in ([429], [429, 429])


def test_one_keys_open_connections_leave_room_for_another(server, connect):
    held = [raw_http.post(connect(), ROUTE, SHORT, "greedy", missing=1) for _ in range(100)]
    # Those that are served stay under half of the limit.
    support.wait_until(lambda: sum(not raw_http.has_news(each) for each in held) == 36)
    assert ask(server, "modest").status_code == 200 and ask(server, "greedy").status_code == 429


def test_one_key_that_fills_the_queue_and_the_batch_leaves_a_place_for_another(server, connect):
    raw_http.post(connect(), ROUTE, ENDLESS | {"n": 30, "logprobs": None, "stream": False}, "greedy")
    support.wait_until(lambda: server.engine.statistics().running == 4)
    assert [ask(server, key).status_code for key in ("greedy", "modest")] == [429, 200]
    now = server.engine.statistics()
    assert now.running + now.waiting == 30


def test_requests_at_once_cannot_overshoot_tokens_per_minute(server, connect):
    """Each is 50 tokens, of 100 a minute."""
    with support.paused(server.engine):
        sent = [raw_http.post(connect(), ROUTE, SHORT, "metered") for _ in range(24)]
        support.wait_until(lambda: sum(map(raw_http.has_news, sent)) == 22)
    assert sorted(raw_http.response(each).status for each in sent) == [200] * 2 + [429] * 22


def test_metrics_show_a_key_only_its_own_requests(server):
    usages = [ask(server, "reader", SHORT | {"n": n}).json()["usage"] for n in (1, 2)]
    own, everyones = metrics(server, "reader"), metrics(server, "watcher")
    assert own["prompt_tokens_total",] == sum(usage["prompt_tokens"] for usage in usages) == 80
    assert own["output_tokens_total",] == sum(usage["completion_tokens"] for usage in usages) == 30
    assert (own["cached_tokens_total",], own["computed_prompt_tokens_total",]) == (32, 48)
    assert (own["first_token_seconds_count",], own["token_gap_seconds_count",]) == (2, 27)
    with ThreadPoolExecutor() as pool, support.paused(server.engine):
        other = pool.submit(ask, server, "writer")
        support.wait_until(lambda: metrics(server, "writer")["requests_waiting",])
        during = metrics(server, "reader")
    assert other.result().status_code == 200
    for later in during, metrics(server, "reader"):
        assert {key: value for key, value in later.items() if "/metrics" not in key} == own
    assert metrics(server, "watcher")["output_tokens_total",] == everyones["output_tokens_total",] + 10
    assert ("metrics_scope", "key") in own and ("metrics_scope", "server") in everyones


def test_only_a_key_that_has_always_been_alone_sees_the_whole_server():
    keys = [ApiKey(key="a")]
    keyring = Keyring(lambda: keys)
    assert keyring.may_see_all(keyring.find("a"))
    for change in lambda: keys.append(ApiKey(key="b")), keys.pop:
        change()
        keyring.reload()
        assert not keyring.may_see_all(keyring.find("a"))


def test_health_names_its_fault_only_to_a_key(server, monkeypatch):
    async def check(health):
        raise DeviceError("The card of the machine vault failed.")

    monkeypatch.setattr(HealthCheck, "check", check)
    shown = [server.http.get("/health", headers=own) for own in ({}, {"x-api-key": "modest"})]
    assert [(each.status_code, "vault" in each.text) for each in shown] == [(503, False), (503, True)]


def test_a_revoked_key_loses_its_streams_queued_requests_uploads_and_connections(
    server, connect, keys, keyring
):
    def replace(secret):
        keys[len(KEYS) :] = [ApiKey(key=secret, name="leaver")]
        keyring.is_stale = True

    replace("old")
    kept_alive = raw_http.post(connect(), ROUTE, SHORT, "old")
    assert raw_http.response(kept_alive).read()
    stream = raw_http.post(connect(window=4096), ROUTE, ENDLESS, "old")
    support.wait_until(lambda: metrics(server, "old")["output_tokens_total",] > 10)
    with support.paused(server.engine):
        upload = raw_http.post(connect(), ROUTE, SHORT, "old", missing=1)
        queued, others = (raw_http.post(connect(), ROUTE, SHORT, key) for key in ("old", "modest"))
        support.wait_until(lambda: len(keyring.find("old").usage.open) == 2)
        replace("new")
        raw_http.post(kept_alive, ROUTE, SHORT, "old")
        assert [raw_http.response(each).status for each in (kept_alive, upload, queued)] == [401] * 3
    *answer, last = raw_http.events(stream)
    assert len(answer) < 4000 and last["error"]["code"] == "invalid_api_key"
    assert raw_http.response(others).status == ask(server, "new").status_code == 200


def test_a_key_whose_bodies_are_slow_to_parse_gets_only_part_of_the_time(keyring, monkeypatch):
    clock = iter([0.0, 100.0, 0.0, 100.0, 0.0, 0.0])
    monkeypatch.setattr("infc.runtime.server.http.limits.time", type("", (), {"thread_time": clock.__next__}))

    async def main():
        limiter, own = BodyLimiter(keyring), Keyring(lambda: KEYS)
        for _ in range(2):
            await limiter.run_in_thread(time.time, own.find("greedy"))
        resting = asyncio.create_task(limiter.run_in_thread(time.time, own.find("greedy")))
        await limiter.run_in_thread(time.time, own.find("modest"))
        return resting.done()

    assert not asyncio.run(main())
