from contextlib import ExitStack
from functools import cache

import pytest

import scripted
import support
from infc.runtime.generation.request_state import InputProcessor


@pytest.fixture(scope="session")
def chat_artifact(once):
    """`chat_artifact(form)` is the scripted model, with a template of that form."""

    def build(form, folder):
        (template := folder.with_suffix(".jinja")).write_text(scripted.TEMPLATES[form])
        support.compile_for_here(
            once("checkpoint-chat", scripted.save_checkpoint), "cpu", folder, chat_template=template
        )

    return lambda form="hermes": once(f"chat-{form}", lambda folder: build(form, folder))


@pytest.fixture(scope="module")
def server_for(chat_artifact):
    with ExitStack() as running:
        yield cache(lambda form: running.enter_context(scripted.serving(chat_artifact(form))))


@pytest.fixture
def server(server_for):
    return server_for("hermes")


@pytest.fixture
def script(monkeypatch):
    (made := scripted.Script()).install(monkeypatch)
    return made


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that an engine of this process makes from now on."""
    texts, make = [], InputProcessor.prompt

    def record(setting, *arguments):
        prompt = make(setting, *arguments)
        texts.append(setting.codec.decode(prompt.tokens))
        return prompt

    monkeypatch.setattr(InputProcessor, "prompt", record)
    return texts


@pytest.fixture
def read(server, prompts):
    """`read(route, **body)` is what the model reads of a request, which must succeed."""

    def prompt(route, raw=None, **body):
        response = server.post(route, raw or {"max_tokens": 1} | body)
        assert response.status_code == 200, (response.text, body)
        return prompts[-1]

    return prompt
