import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import infc
import support
from infc.artifact.reader import Artifact
from infc.errors import RequestError

LENGTHS = (70, 1, 17, 33, 5, 100)
MIXED = [
    {
        "prompt": prompt.tolist(),
        "max_tokens": 40,
        "ignore_eos": True,
        "temperature": index % 3 * 0.6,
        "seed": index,
        "top_p": 0.9,
        "logprobs": True,
    }
    for index, prompt in enumerate(support.sequences(*LENGTHS))
]


@pytest.fixture(scope="module")
def engine(cpu_artifact):
    with infc.Engine(cpu_artifact) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))


def kv_memory(artifact, pages):
    return pages * Artifact(artifact).manifest.program.page_bytes(0, 2)


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_tokens_are_those_of_transformers(engine, llama, penalty):
    prompt = support.sequences(12)[0].tolist()
    expected = llama.generate(
        torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=penalty, eos_token_id=[]
    )
    assert (
        engine.generate(prompt, max_tokens=30, repetition_penalty=penalty, ignore_eos=True).token_ids
        == expected[0, 12:].tolist()
    )


def test_presence_and_frequency_penalties_and_biases_follow_openais_formula(engine, llama):
    tokens, counts = [5, 6, 7], np.zeros(support.VOCABULARY)
    answer = engine.generate(
        tokens,
        max_tokens=30,
        presence_penalty=-1.5,
        frequency_penalty=0.4,
        logit_bias={"9": 3},
        ignore_eos=True,
    )
    for token in answer.token_ids:
        logits = support.reference_logits(llama, tokens)[-1] - 0.4 * counts + 1.5 * (counts > 0)
        logits[9] += 3
        assert token == logits.argmax()
        tokens.append(token)
        counts[token] += 1
    assert counts.max() > 1


def test_logprobs_are_those_of_the_raw_logits(engine, llama):
    answer = engine.generate([5, 6, 7], max_tokens=4, temperature=2, seed=1, repetition_penalty=2, logprobs=3)
    expected = torch.tensor(support.reference_logits(llama, [5, 6, 7, *answer.token_ids])).log_softmax(-1)[
        2:-1
    ]
    for entry, token, row in zip(answer.logprobs, answer.token_ids, expected, strict=True):
        assert entry.token_id == token and entry.logprob == pytest.approx(row[token].item(), abs=1e-2)
        assert [other.token_id for other in entry.top_logprobs] == row.topk(3).indices.tolist()


@pytest.mark.parametrize("fixture", ["cpu_artifact", "cards_artifact"])
def test_batching_threads_and_preemption_change_no_bit(request, fixture):
    artifact = request.getfixturevalue(fixture)
    with infc.Engine(artifact, device="cpu", threads=1) as engine:
        alone = [engine.generate(**fields) for fields in MIXED]
    assert len({tuple(answer.token_ids) for answer in alone}) == len(MIXED)
    for options in {"threads": 3}, {"max_batch": 2}, {"kv_memory": kv_memory(artifact, 10)}:
        with infc.Engine(artifact, device="cpu", **options) as engine:
            assert list(engine.generate_batch(MIXED)) == alone, options


def test_two_stages_and_small_chunks_give_the_bits_of_one(engine, checkpoint, tmp_path):
    with infc.Engine(
        infc.compile(checkpoint("llama"), ["cpu", "cpu"], tmp_path / "out", split=[1, 1])
    ) as staged:
        assert len(staged._pipeline.stages) == 2
        staged._scheduler.step_tokens = 11
        assert list(staged.generate_batch(MIXED)) == list(engine.generate_batch(MIXED))


def test_requests_from_many_threads_give_the_same_answers(engine):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda fields: engine.generate(**fields), MIXED)) == list(
            engine.generate_batch(MIXED)
        )


def test_seeds_choose_the_noise(engine):
    answers = [
        tuple(engine.generate("a", max_tokens=12, temperature=1, seed=seed, ignore_eos=True).token_ids)
        for seed in (1, 1, 2, None, None)
    ]
    assert answers[0] == answers[1] and len(set(answers)) == 4


def test_freed_pages_may_hold_nan(cpu_artifact, engine):
    with infc.Engine(cpu_artifact, kv_memory=kv_memory(cpu_artifact, 10)) as poisoned:
        for fields in MIXED:
            for name, cache in Artifact(cpu_artifact).manifest.program.caches.items():
                ctypes.memset(
                    poisoned._pipeline.stages[0].addresses["cache:" + name], 0xFF, 10 * cache.page_bytes
                )
            assert poisoned.generate(**fields) == engine.generate(**fields)


def test_a_request_whose_logits_turn_nan_fails_alone(cpu_artifact, engine):
    with infc.Engine(cpu_artifact) as shared:
        victim, bystander = shared.stream([1, 2, 3], max_tokens=9, ignore_eos=True), shared.stream(**MIXED[2])
        next(victim)
        tokens = list(next(bystander).token_ids)
        ctypes.memset(shared._pipeline.stages[0].addresses["cache:values.0"], 0xFF, 64)
        with pytest.raises(RequestError, match="not finite"):
            list(victim)
        assert tokens + [delta.token_ids[0] for delta in bystander] == engine.generate(**MIXED[2]).token_ids


def test_a_chat_prompt_has_the_tokens_that_transformers_gives(engine, tokenizer):
    messages = [{"role": "user", "content": "héllo"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids.count(support.BEGIN) == 1
    parts = [{"role": "user", "content": [{"type": "text", "text": "hé"}, {"type": "text", "text": "llo"}]}]
    by_ids, *by_messages = (
        engine.generate(max_tokens=5, logprobs=0, **fields)
        for fields in ({"prompt": ids}, {"messages": messages}, {"messages": parts})
    )
    assert all((answer.logprobs, answer.usage) == (by_ids.logprobs, by_ids.usage) for answer in by_messages)


def test_the_end_of_a_turn_stops_the_answer_and_is_not_text(engine):
    fields = {"max_tokens": 3, "logit_bias": {support.END_OF_TURN: 100}}
    answer = engine.generate("a", **fields)
    assert (answer.token_ids, answer.text, answer.finish_reason) == ([support.END_OF_TURN], "", "stop")
    assert engine.generate("a", ignore_eos=True, **fields).finish_reason == "length"


def test_streamed_text_never_splits_a_character(engine, tokenizer):
    lead, trail = tokenizer.encode("é", add_special_tokens=False)
    deltas = list(
        engine.stream("a", max_tokens=40, temperature=50, seed=3, logit_bias={lead: 100, trail: 100}, top_k=2)
    )
    text = "".join(delta.text for delta in deltas)
    assert "é" in text and text.rstrip("\ufffd") == tokenizer.decode(
        [delta.token_ids[0] for delta in deltas]
    ).rstrip("\ufffd")


def test_a_stop_string_ends_the_answer_wherever_it_falls(engine, tokenizer):
    letters = dict.fromkeys(tokenizer.encode("abc", add_special_tokens=False), 100)
    fields = {"prompt": "x", "max_tokens": 24, "temperature": 5, "seed": 0, "logit_bias": letters}
    whole = engine.generate(**fields).text
    assert len(whole) == 24
    for start in range(21):
        stop = whole[start : start + 4]
        answer = engine.generate(stop=["zz", stop], **fields)
        assert (answer.text, answer.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert engine.generate(stop=whole[-2:] + "z", **fields).text == whole


def test_a_small_pool_refuses_long_prompts_and_ends_long_answers(cpu_artifact):
    with infc.Engine(cpu_artifact, kv_memory=kv_memory(cpu_artifact, 4)) as engine:
        with pytest.raises(RequestError, match=r"70 tokens, and the context holds 64.*KV memory"):
            engine.generate([1] * 70)
        answer = engine.generate([1] * 60, max_tokens=1000, ignore_eos=True)
        assert (answer.finish_reason, answer.usage.completion_tokens) == ("length", 4)


def test_a_closed_stream_gives_its_pages_back(engine):
    stream = engine.stream([1] * 50, ignore_eos=True)
    next(stream)
    stream.close()
    engine.generate([1], max_tokens=1)
    assert len(engine._scheduler.free_pages) == engine._pipeline.pages


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "either prompt or messages"),
        ({"prompt": []}, "empty"),
        ({"prompt": [300]}, "no token 300"),
        ({"prompt": [1], "logit_bias": {-1: 1}}, "no token -1"),
        ({"prompt": "a" * 10_000_000}, "10,000,000 characters"),
        ({"prompt": "\udcff"}, "not valid Unicode"),
        ({"prompt": "a", "temperature": float("nan")}, "temperature"),
        ({"prompt": "a", "top_p": 0}, "top_p"),
        ({"prompt": "a", "temprature": 1}, "temprature"),
    ],
)
def test_a_bad_request_is_refused_and_its_neighbours_run(engine, fields, message):
    good = {"prompt": "a", "max_tokens": 2}
    before, refusal, after = engine.generate_batch([good, fields, good])
    assert isinstance(refusal, RequestError) and message in str(refusal)
    assert before == after == engine.generate(**good)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_does_not_hang(engine):
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            engine.generate("a", max_tokens=1)
        except infc.InfcError:
            engine.close()
            os._exit(7)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_closed_engine_says_so(cpu_artifact):
    engine = infc.Engine(cpu_artifact)
    engine.close()
    with pytest.raises(infc.InfcError, match="closed"):
        engine.generate("a")
