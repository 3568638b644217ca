"""The Completions API, on loopback, as OpenAI's own client sees it."""

import asyncio
import json
import signal
import socket
import threading
import time

import aiohttp
import pytest

import infc
import support
from infc.errors import DeviceError
from infc.runtime.devices.cuda.discovery import has_nvidia_hardware
from infc.runtime.server.http.limits import MAX_BODY_BYTES
from infc.runtime.server.launcher import bind, serve
from scripted import server_process
from support import infc_command, nvml_stand_in, paused

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
ASKED = {"prompt": "Once", "max_tokens": 20, "seed": 3, "logit_bias": dict.fromkeys(range(64, 90), 100)}


@pytest.fixture(scope="module")
def engine(whole_artifact):
    with infc.Engine(whole_artifact) as opened:
        yield opened


@pytest.fixture(scope="module")
def client(whole_artifact):
    with server_process(whole_artifact) as (process, opened):
        yield opened
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


def test_whole_and_streamed_answers_are_the_engines(client, engine):
    expected = engine.generate(temperature=1, logprobs=2, **ASKED)
    whole = client.completions.create(model="any", logprobs=2, **ASKED)
    [choice] = whole.choices
    assert (choice.text, choice.finish_reason, whole.object) == (expected.text, "length", "text_completion")
    assert choice.logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list(expected.text), list(range(20)))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (5, 20, 25)
    *chunks, last = client.completions.create(
        model="any", stream=True, stream_options={"include_usage": True}, **ASKED
    )
    assert [chunk.choices[0].text for chunk in chunks] == list(expected.text)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 19 + ["length"]
    assert not last.choices and last.usage.total_tokens == 25


def test_token_ids_several_prompts_choices_and_cached_tokens(client, engine):
    prompts, fields = [[5] * 100, [6] * 3], {"n": 2, "seed": 1, "logit_bias": {support.END_OF_TEXT: 3}}
    for cached in 0, 96:
        answer = client.completions.create(
            model="any", prompt=prompts, extra_body={"ignore_eos": True}, **fields
        )
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (103, 4 * 16)
        assert answer.usage.prompt_tokens_details.cached_tokens == cached
    expected = [
        engine.generate(prompt, max_tokens=16, temperature=1, ignore_eos=True, **fields) for prompt in prompts
    ]
    texts = [choice.text for completion in expected for choice in completion.choices]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(texts))


def test_echo_scores_the_prompt_as_transformers_does(client, deep_checkpoint):
    import torch
    import transformers

    [tokens] = support.sequences(150)
    model = transformers.AutoModelForCausalLM.from_pretrained(deep_checkpoint)
    expected = torch.tensor(support.reference_logits(model, tokens)).log_softmax(-1).numpy()
    # The second time its pages are cached, and must be computed all the same.
    for length in 0, 1:
        fields = {
            "prompt": [tokens.tolist(), [65, 66]],
            "max_tokens": length,
            "logprobs": 1,
            "temperature": 0,
        }
        scores, short = (
            each.logprobs for each in client.completions.create(model="any", echo=True, **fields).choices
        )
        assert scores.token_logprobs[0] is None and len(short.tokens) == 2 + length
        assert scores.token_logprobs[1:150] == pytest.approx(expected[range(149), tokens[1:]], abs=0.02)
        best = [max(each.values()) for each in scores.top_logprobs[1:]]
        assert best == pytest.approx(expected.max(-1)[: 149 + length], abs=0.02)
    [echoed] = client.completions.create(model="any", echo=True, logprobs=0, **ASKED).choices
    chunks = client.completions.create(model="any", echo=True, stream=True, **ASKED)
    assert (
        echoed.text.startswith("Once") and "".join(chunk.choices[0].text for chunk in chunks) == echoed.text
    )
    assert echoed.logprobs.text_offset == [0, *range(24)]


def test_models_and_health(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("checkpoint-deep", 1024) and client.models.retrieve(
        model.id
    ) == model
    assert client.get(str(client.base_url.join("/health")), cast_to=object) == {"status": "ok"}


def test_the_disk_cache_survives_kill_9(whole_artifact, tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfa passphrase\r\n")
    options = "--disk-cache", tmp_path / "cache", "--disk-cache-key", tmp_path / "key"
    fields = ASKED | {"prompt": [7] * 200, "max_tokens": 4}
    with server_process(whole_artifact, *options) as (process, client):
        cold = client.completions.create(model="any", **fields)
        support.wait_until(lambda: len(list(tmp_path.glob("cache/pages-v1/" + "?" * 40))) == 12)
        process.send_signal(signal.SIGKILL)
    with infc.Engine(whole_artifact, disk_cache=tmp_path / "cache", disk_cache_key="a passphrase") as engine:
        warm = engine.generate(temperature=1, **fields)
    assert (warm.text, warm.usage.cached_tokens) == (cold.choices[0].text, 192)


def test_serve_refuses_a_port_in_use_and_does_not_fall_back_to_the_cpu(cpu_artifact, cards_artifact):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = infc_command("serve", cpu_artifact, "--port", taken.getsockname()[1])
    support.assert_refused(done, "already in use", "--port")
    if not has_nvidia_hardware():
        support.assert_refused(infc_command("serve", cards_artifact, "--port", 0), "--device cpu")


def served(artifact, scenario, **options):
    """Runs `scenario(engine, post)` beside a server in this process."""

    async def main():
        ready = asyncio.Event()
        with bind("127.0.0.1", 0) as listener, infc.Engine(artifact, **options) as engine:
            server = asyncio.create_task(serve(engine, listener, ready.set))
            await ready.wait()
            async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as session:

                async def post(body, route="/v1/completions"):
                    data = body if isinstance(body, bytes) else json.dumps(body)
                    async with session.post(route, data=data) as response:
                        return response, await response.text()

                await asyncio.wait_for(scenario(engine, post), 60)
            if not engine.client.health().stopped:
                server.cancel()
            await asyncio.wait([server], timeout=30)
            return None if server.cancelled() else server.exception()

    return asyncio.run(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_bad_requests_get_a_4xx_that_names_the_cause(cpu_artifact):
    async def scenario(engine, post):
        for body, status, phrase in (
            (b"{", 400, "JSON"),
            (b"[" * 100_000, 400, "JSON"),
            (b'{"prompt": "\xff"}', 400, "JSON"),
            ([], 400, "object"),
            ({}, 400, "prompt must be"),
            ({"prompt": [1.5]}, 400, "prompt must be"),
            ({"prompt": []}, 400, "empty"),
            ({"prompt": ["a", ""], "max_tokens": "many"}, 400, "max_tokens"),
            ({"prompt": [[1], [300]], "stream": True}, 400, "no token 300"),
            ({"prompt": [1] * 160}, 400, "160 tokens, and the context holds 160"),
            ({"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
            ({"prompt": "a", "best_of": 3}, 400, "best_of is not supported"),
            ({"prompt": ["a"] * 33, "n": 2}, 400, "66 choices"),
            (b" " * (MAX_BODY_BYTES + 1), 413, "16 MB"),
        ):
            response, text = await post(body)
            assert response.status == status and phrase in json.loads(text)["error"]["message"], body
        response, text = await post({}, "/v2/completions")
        assert response.status == 404 and "/v1/completions" in text
        assert (await post({"prompt": "a", "user": "x", "cache_prompt": True, "stop": None}))[0].status == 200
        await until(lambda: not engine.statistics().running)

    served(cpu_artifact, scenario)


def test_a_full_queue_answers_429(cpu_artifact):
    async def scenario(engine, post):
        with paused(engine):
            taken = [asyncio.create_task(post({"prompt": "a"})) for _ in range(2)]
            await until(lambda: engine.client.input_queue.qsize() == 2)
            response, _ = await post({"prompt": "a", "stream": True})
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert [response.status for response, _ in await asyncio.gather(*taken)] == [200, 200]
        assert (await post({"prompt": ["a", "b", "c"]}))[0].status == 200

    served(cpu_artifact, scenario, max_batch=1, max_queue=1)


@pytest.mark.parametrize("stream", [False, True])
def test_when_a_client_leaves_its_work_stops_and_its_pages_return(whole_artifact, stream):
    async def scenario(engine, post):
        # The device is busy until the client has left, in mid-prompt.
        left = threading.Event()
        engine.client.executor.stages[0].device.put(lambda: left.wait(60))
        asking = asyncio.create_task(post({"prompt": [1] * 900, "stream": stream}))
        await until(lambda: engine.client.stats.totals.steps)
        asking.cancel()
        await until(lambda: not engine.client.input_queue.empty())
        left.set()
        await until(lambda: not engine.statistics().pages_in_use)
        assert engine.statistics().steps == 1

    served(whole_artifact, scenario)


def test_a_device_fault_gives_clients_errors_and_ends_the_server(cpu_artifact):
    async def scenario(engine, post):
        with paused(engine):
            asking = [
                asyncio.create_task(post({"prompt": "a", "stream": stream})) for stream in (False, True)
            ]
            await until(lambda: engine.client.input_queue.qsize() == 2)
            engine.client.executor.stages[0].device.fault = DeviceError("the card fell off the bus")
        (whole, whole_text), (_, streamed) = await asyncio.gather(*asking)
        assert whole.status == 503 and "fell off" in whole_text and 'data: {"error"' in streamed

    assert isinstance(served(cpu_artifact, scenario), DeviceError)


def test_bench_measures_a_server_and_its_cards_energy(client, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_stand_in(tmp_path)))
    began = time.monotonic()
    load = "-c", 3, "--prompt-tokens", 60, "--shared-prefix", 40, "--output-tokens", 50, "--json"
    figures = json.loads(infc_command("bench", client.base_url, *load).stdout)
    assert (figures["requests"], figures["failed"]) == (6, 0) and 0.4 < figures["cache_hit_rate"] < 0.7
    assert figures["output_tokens_per_second"] * figures["seconds"] == pytest.approx(6 * 50)
    assert figures["seconds"] < 6 * 50 / figures["output_tokens_per_joule"] / 250 < time.monotonic() - began
    support.assert_refused(
        infc_command("bench", client.base_url, "--prompt-tokens", 5000), "400", "context holds"
    )
