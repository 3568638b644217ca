"""A route that is only a handler and a line of the table has every guard that the others have."""

import json
import logging

import pytest

import support
from infc.runtime.requests.outputs import Completion
from infc.runtime.server import launcher
from infc.runtime.server.accounts import ApiKey, Keyring
from infc.runtime.server.api.handler import ApiHandler
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.endpoints import generating
from infc.runtime.server.fields.parser import Api
from infc.runtime.server.http.limits import MAX_BODY_BYTES
from infc.runtime.server.http.middleware import ApiRoute
from scripted import serving

KEYS = [ApiKey(key="free", name="free"), ApiKey(key="capped", name="capped", max_tokens=2, max_requests=1)]
BODY = {"prompt": "Hello", "max_tokens": 5, "temperature": 0, "ignore_eos": True}


class TokensHandler(ApiHandler):
    api = Api.COMPLETIONS

    def parse(self, body):
        return [self.builder.build(prompt=body.get("prompt"))]

    def delta_events(self, prompt, delta):
        return [{"tokens": delta.token_ids}]

    def full_response(self, deltas):
        return {"tokens": Completion.fold(None, deltas[0]).token_ids}


@pytest.fixture(scope="module")
def server(chat_artifact):
    with pytest.MonkeyPatch.context() as patch:
        # The path is that of a route with no key, whose exemption must not rub off.
        added = [ApiRoute("POST", path, generating(TokensHandler)) for path in ("/v1/tokens", "/health")]
        patch.setattr(launcher, "ROUTES", (*launcher.ROUTES, *added))
        with serving(chat_artifact(), ServerConfig(Keyring(lambda: KEYS))) as served:
            yield served


def post(server, body=BODY, key="free", path="/v1/tokens"):
    return server.post(path, body, headers={"x-api-key": key})


def test_it_gives_the_engines_tokens_whole_and_streamed(server):
    expected = server.engine.generate(**BODY).token_ids
    events = post(server, BODY | {"stream": True}).text.split("data: ")[1:]
    assert post(server).json()["tokens"] == [json.loads(each)["tokens"][0] for each in events] == expected


@pytest.mark.parametrize("path", ["/v1/tokens", "/health"])
def test_it_needs_a_key(server, path):
    assert [post(server, key=key, path=path).status_code for key in ("wrong", "free")] == [401, 200]


def test_it_keeps_to_the_keys_caps_the_limit_on_bodies_and_the_table_of_fields(server):
    assert len(post(server, key="capped").json()["tokens"]) == 2
    assert "may have 1 open" in post(server, BODY | {"n": 2}, "capped").text
    assert post(server, b" " * (MAX_BODY_BYTES + 1)).status_code == 413
    assert "mirostat is not supported" in post(server, BODY | {"mirostat": 2}).text


def test_it_is_logged_and_counted(server, caplog):
    caplog.set_level(logging.INFO, "infc.requests")
    id = post(server).headers["x-request-id"]
    support.wait_until(lambda: f"status=200 route=/v1/tokens id={id} key=free" in caplog.text)
    metrics = server.http.get("/metrics", headers={"x-api-key": "free"}).text
    assert 'infc_responses_total{route="/v1/tokens",status="200"}' in metrics


def test_the_error_for_an_unknown_path_names_it(server):
    assert "/v1/tokens" in post(server, path="/nowhere").text
    assert "For /v1/tokens, end the client's base URL with /v1" in post(server, path="/tokens").text
