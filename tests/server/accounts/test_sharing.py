"""Keys, their caches and caps, CORS, and the files that set them."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import support
from infc.cli.server_config import read_keys
from infc.errors import InfcError
from infc.runtime.requests.request import Request
from infc.runtime.server.accounts import ApiKey, Keyring
from infc.runtime.server.app import Server
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.routes import ROUTES
from scripted import server_process, serving, user

KEYS = [
    ApiKey(key="one"),
    ApiKey(key="two"),
    ApiKey(key="agent-1", name="first", group="agents"),
    ApiKey(key="agent-2", name="second", group="agents"),
    ApiKey(key="capped", name="capped", max_requests=2, max_tokens=3),
    ApiKey(key="metered", name="metered", tokens_per_minute=60),
]
SITE = "https://chat.example"


@pytest.fixture(scope="module")
def server(chat_artifact):
    with serving(chat_artifact(), ServerConfig(Keyring(lambda: KEYS), "house-model", [SITE + "/"])) as served:
        yield served


def ask(server, key, **fields):
    body = {"messages": user("A shared prompt. " * 5), "max_tokens": 1, "ignore_eos": True, **fields}
    return server.post("/v1/chat/completions", body, headers={"Authorization": f"Bearer {key}"})


def test_every_route_but_health_and_the_page_needs_a_key(server):
    routes = list(Server(server.engine, ServerConfig(), ROUTES).app.router.routes())
    assert len(routes) > 15
    for route in routes:
        method, path = (
            route.method.replace("*", "GET"),
            route.resource.canonical.replace("{", "").replace("}", ""),
        )
        for headers in (
            {},
            {"Authorization": "Bearer on"},
            {"x-api-key": "onE"},
            {"Authorization": "Basic one"},
        ):
            status = server.http.request(method, path, headers=headers).status_code
            assert status == (200 if path in ("/", "/health") else 401), path
        assert server.http.request(method, path, headers={"x-api-key": "one"}).status_code != 401
    with pytest.raises(openai.AuthenticationError):
        server.openai.models.list()
    assert server.anthropic.with_options(api_key="two").models.list().data[0].id == "house-model"


def test_each_key_has_its_own_cache_unless_it_joins_a_group(server):
    def cached(key, **fields):
        return ask(server, key, **fields).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("one"), cached("one"), cached("agent-1"), cached("agent-2")] == [0, 96, 0, 96]
    assert cached("two", tenant=KEYS[0].tenant, cache_group="agents") == 0


def test_caps(server):
    assert ask(server, "capped", max_tokens=None).json()["usage"]["completion_tokens"] == 3
    assert ask(server, "capped", n=3).status_code == 400
    with ThreadPoolExecutor() as pool, support.paused(server.engine):
        held = pool.submit(ask, server, "capped", n=2)
        support.wait_until(lambda: server.engine.client.input_queue.qsize())
        refused = ask(server, "capped")
    assert (held.result().status_code, refused.status_code, refused.headers["Retry-After"]) == (200, 429, "1")
    assert ask(server, "capped").status_code == 200
    assert ask(server, "metered", max_tokens=16).json()["usage"]["total_tokens"] == 120
    refused = ask(server, "metered")
    assert refused.status_code == 429 and 30 < int(refused.headers["Retry-After"]) <= 60


def test_a_request_cannot_go_ahead_of_its_key():
    account = Keyring(lambda: [ApiKey(key="a", priority=2)]).find("a")
    assert [account.overrides(Request(prompt="a", priority=asked))["priority"] for asked in (-9, 0, 5)] == [
        2,
        2,
        5,
    ]


def test_cors_only_for_the_sites_that_were_named(server, server_for):
    def allowed(served, origin, method="OPTIONS"):
        headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        response = served.http.request(method, "/v1/chat/completions", headers=headers)
        return response.status_code, response.headers.get("Access-Control-Allow-Origin")

    assert [allowed(server, SITE), allowed(server, SITE, "POST")] == [(204, SITE), (401, SITE)]
    assert allowed(server, SITE + ".other") == (401, None)
    assert allowed(server_for("hermes"), SITE) == (405, None)


def test_options_and_keys_from_files_and_sighup(chat_artifact, tmp_path):
    config, file = tmp_path / "infc.toml", tmp_path / "keys.txt"
    options = f'artifact = "{chat_artifact()}"\nalias = "from-file"\nport = 1\nmax-batch = 4\napi_key_file = "{file}"\n'
    config.write_bytes(
        b"\xef\xbb\xbf" + (options + '[keys.ann]\nkey = "named"\n').replace("\n", "\r\n").encode()
    )
    file.write_bytes(b"\xef\xbb\xbf# The office\r\n listed  # Bo's\r\n\r\n")
    environment = os.environ | {"INFC_API_KEY": "first, second"}
    arguments = "--config", config, "--api-key", "flag"
    with server_process(*arguments, env=environment, stderr=subprocess.PIPE) as (process, client):

        def accepted(*keys):
            def works(key):
                try:
                    return client.with_options(api_key=key).models.list().data[0].id == "from-file"
                except openai.AuthenticationError:
                    return False

            return list(filter(works, keys))

        def reload(expected):
            process.send_signal(signal.SIGHUP)
            assert any(expected in line for line in iter(process.stderr.readline, ""))

        every = "flag", "first", "second", "listed", "named", "new"
        assert accepted(*every) == list(every[:5])
        config.write_text(options + "[keys.ann")
        reload("The keys stay as they were")
        assert accepted(*every) == list(every[:5])
        config.write_text(options + '[keys.ann]\nkey = "new"\n')
        file.write_text("")
        reload("There are 4")
        assert accepted(*every) == ["flag", "first", "second", "new"]


def test_taking_every_key_away_lets_nobody_in():
    keys = [ApiKey(key="a")]
    keyring = Keyring(lambda: keys)
    keys.clear()
    keyring.reload()
    assert keyring.is_required and not keyring.find("a")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("prot = 1", "Did you mean port?"),
        ("port = true", "port: 'True' is not a valid integer"),
        ("port = [1]", "text or a number"),
        ("max_batch = 1\nmax-batch = 2", "twice"),
        ("port: 1", "not valid TOML"),
        ('keys = ["a"]', "[keys.alice]"),
        ("[keys]", "gives no keys"),
        ('[keys.a]\nkey = "s3cret"\nmax_token = 1', "keys.a: max_token"),
        ('[keys.a]\nkey = "s3cret"\n[keys.b]\nkey = "s3cret"', "same secret"),
        ('api_key = "s3cret "', "no spaces"),
        ('api_key_file = "nowhere"', "Cannot read nowhere"),
    ],
)
def test_a_bad_config_file_is_refused_and_no_secret_is_shown(tmp_path, text, phrase):
    from click.testing import CliRunner

    from infc.cli import infc as command

    (tmp_path / "infc.toml").write_text(text)
    done = CliRunner().invoke(
        command, ["serve", str(tmp_path / "none"), "--config", str(tmp_path / "infc.toml")]
    )
    assert done.exit_code == 2 and phrase in done.stderr and "s3cret" not in done.stderr


def test_an_empty_variable_or_a_file_in_utf16_never_leaves_the_server_open(tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("secret", "utf-16")
    with pytest.raises(InfcError, match="UTF-8"):
        read_keys([], [str(tmp_path / "keys")], None)
    monkeypatch.setenv("INFC_API_KEY", "")
    with pytest.raises(InfcError, match="INFC_API_KEY"):
        read_keys([], [], None)


def test_with_no_keys_another_sites_page_cannot_start_work(server_for):
    def status(origin, site):
        headers = {"Origin": origin, "Sec-Fetch-Site": site}
        return server_for("hermes").post("/tokenize", {"prompt": "a"}, headers=headers).status_code

    assert [status(SITE, "cross-site"), status(SITE, "same-origin"), status("app://chat", "cross-site")] == [
        403,
        200,
        200,
    ]


def test_one_keys_slow_requests_leave_threads_for_the_others(server, monkeypatch):
    free, entered, prompt = threading.Event(), [], server.engine.processor.prompt

    def slow(request, made):
        if request.seed:
            entered.append(request)
            free.wait(60)
        return prompt(request, made)

    monkeypatch.setattr(server.engine.processor, "prompt", slow)
    with ThreadPoolExecutor(20) as pool:
        held = [pool.submit(ask, server, "agent-1", seed=1) for _ in range(20)]
        support.wait_until(lambda: len(entered) >= 2)
        try:
            assert ask(server, "agent-2").status_code == 200 and len(entered) == 2
        finally:
            free.set()
    assert {each.result().status_code for each in held} == {200}
