"""One artifact with two adapters, through the engine, the command line and the server."""

import json
from contextlib import closing
from hashlib import blake2b

import pytest
from click.testing import CliRunner

import infc
import scripted
import support
from adapter_support import SPARSE, WIDE, assert_matches, save_adapter
from infc.artifact.reader import Artifact
from infc.cli import answers
from infc.cli.commands import run
from infc.runtime.cache.keys import tenant_seed
from infc.runtime.loading.loader import load_executor
from infc.runtime.requests.outputs import Delta, Usage
from infc.runtime.server.app import Server
from infc.runtime.server.config import ServerConfig

BASE, NAMES = "checkpoint-llama", ["wide", "team/sparse"]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        folder / "wide": save_adapter(llama, folder / "wide", **WIDE),
        folder / "sparse/adapter_model.safetensors": save_adapter(
            llama, folder / "sparse", "float16", **SPARSE
        ),
    }


@pytest.fixture(scope="module")
def artifact(once, checkpoint, tuned):
    lora = dict(zip(NAMES, tuned, strict=True))
    return once(
        "adapted",
        lambda folder: support.compile_for_here(checkpoint("llama"), "cpu,cpu", folder, lora=lora),
    )


def test_two_adapters_and_the_base_match_peft_in_one_ragged_batch(artifact, llama, tuned):
    with closing(load_executor(Artifact(artifact), max_batch=3)) as executor:
        assert_matches(executor, (llama, *tuned.values()), (34, 70, 24), 23)


def test_answers_are_equal_alone_and_mixed_and_the_bases_are_those_without_adapters(artifact, cpu_artifact):
    names = [None, *NAMES, BASE, *NAMES]
    requests = [
        each | {"model": name, "max_tokens": 8} for each, name in zip(support.MIXED, names, strict=True)
    ]
    with infc.Engine(artifact, threads=1) as engine:
        mixed = support.answers(support.together(engine, requests))
        assert support.answers(engine.generate(**each, tenant="cold") for each in requests) == mixed
    with infc.Engine(cpu_artifact, threads=1) as engine:
        plain = support.answers(engine.generate(**each | {"model": None}) for each in requests)
    assert [ours == theirs for ours, theirs in zip(mixed, plain, strict=True)] == [
        name not in NAMES for name in (*names, names[-1])
    ]


def test_one_prompt_under_two_adapters_has_no_hit_between_them_even_on_disk(artifact, tmp_path):
    [prompt] = support.sequences(70)

    def cached(*names):
        with infc.Engine(artifact, threads=1, disk_cache=tmp_path) as engine:
            return [
                engine.generate(prompt.tolist(), model=name, max_tokens=1).usage.cached_tokens
                for name in names
            ]

    assert cached(None, "wide", BASE, "wide") == [0, 0, 64, 64]
    assert cached("team/sparse", "wide") == [0, 64]


def test_the_bases_seed_is_as_without_adapters_and_no_tenant_can_spell_an_adapters():
    identity = blake2b(b"model", digest_size=20).digest()
    assert tenant_seed(b"model", "ann") == blake2b(identity + b":ann", digest_size=20).digest()
    names = None, "", "#1", "1", "#1:"
    seeds = [tenant_seed(b"", tenant, None, adapter) for tenant in names for adapter in (0, 1, 11)]
    assert len(set(seeds)) == len(seeds)


def test_run_takes_an_adapter_as_a_flag_and_from_batch_lines(artifact):
    lines = "\n".join(json.dumps({"prompt": "Hi", "model": name}) for name in (None, "wide", BASE, "wdie"))
    options = [str(artifact), "--threads", "1", "-n", "6", "--json"]
    done = CliRunner().invoke(run.command, [*options, "--adapter", "wide", "--batch", "-"], input=lines)
    default, named, base, wrong = map(json.loads, done.stdout.splitlines())
    assert default["token_ids"] == named["token_ids"] != base["token_ids"]
    assert "'wdie'" in wrong["error"] and f"{BASE}, wide, team/sparse" in wrong["error"]
    done = CliRunner().invoke(run.command, [*options, "--raw", "-p", "Hi"])
    assert json.loads(done.stdout)["token_ids"] == base["token_ids"] and "--adapter" in done.stderr


def test_run_shows_reasoning_on_standard_error(capsys):
    class Reasoner:
        def stream(self, **fields):
            yield Delta("", (1,), reasoning="Two and \x1b")
            yield Delta("", (2,), reasoning="two.")
            yield Delta("4", (3,), finish_reason="stop", usage=Usage(1, 0, 3, 0, 0))

    answers.answer(Reasoner(), "2 + 2", history := [], {}, as_json=False)
    assert capsys.readouterr() == ("4\n", "Two and \ufffdtwo.\n")
    assert history[-1]["content"] == "4"


def test_a_mistyped_adapter_is_a_404_with_the_names(artifact):
    with scripted.serving(artifact, ServerConfig(alias="house")) as server:
        responses = [
            server.post(route, fields | {"model": "wdie"})
            for route, fields in (
                ("/v1/completions", {"prompt": "a"}),
                ("/v1/chat/completions", {"messages": HELLO}),
                ("/v1/responses", {"input": HELLO}),
                ("/v1/messages", {"messages": HELLO}),
                ("/v1/messages/count_tokens", {"messages": HELLO}),
            )
        ]
        for response in *responses, server.http.get("/v1/models/wdie"):
            assert response.status_code == 404
            assert "'wdie'. Choose from house, wide, team/sparse" in response.json()["error"]["message"]
        assert responses[1].json()["error"]["code"] == "model_not_found"


def test_every_route_gives_the_named_adapter_and_says_who_answered(artifact):
    with scripted.serving(artifact, ServerConfig(alias="house")) as server:
        listed = server.http.get("/v1/models").json()["data"]
        assert [(each["id"], each.get("parent")) for each in listed] == [
            ("house", None),
            *((name, "house") for name in NAMES),
        ]
        assert server.http.get("/v1/models/team/sparse").json() == listed[2]
        texts = set()
        for asked, adapter in ("house", None), (BASE, None), (None, None), *zip(NAMES, NAMES, strict=True):
            whole = server.engine.generate(messages=HELLO, model=adapter, max_tokens=6)
            prompt = server.http.post("/tokenize", json={"model": asked, "messages": HELLO}).json()["tokens"]
            body = {"model": asked, "temperature": 0, "max_tokens": 6}
            for route, fields, text in (
                ("completions", {"prompt": prompt}, lambda got: got["choices"][0]["text"]),
                (
                    "chat/completions",
                    {"messages": HELLO},
                    lambda got: got["choices"][0]["message"]["content"],
                ),
                ("messages", {"messages": HELLO}, lambda got: got["content"][0]["text"]),
                (
                    "responses",
                    {"input": HELLO, "max_output_tokens": 6},
                    lambda got: got["output"][0]["content"][0]["text"],
                ),
            ):
                got = server.http.post(f"/v1/{route}", json=body | fields).json()
                assert (got["model"], text(got)) == (adapter or "house", whole.text)
                streamed = server.http.post(f"/v1/{route}", json=body | fields | {"stream": True}).text
                assert f'"model": "{adapter or "house"}"' in streamed
            texts.add(whole.text)
        assert len(texts) == 3
        with pytest.raises(infc.InfcError, match="another --alias"):
            Server(server.engine, ServerConfig(alias="wide"))
