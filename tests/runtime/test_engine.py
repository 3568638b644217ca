import asyncio
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import infc
import support
from infc.errors import DeviceError, RequestError
from infc.runtime.config import EngineConfig, EngineOptions
from infc.utils.sizes import parse_size
from support import MIXED, answers, kv_memory, paused


@pytest.fixture(scope="module")
def engine(cpu_artifact):
    with infc.Engine(cpu_artifact) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))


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


def test_requests_from_many_threads_give_the_same_answers(engine):
    with ThreadPoolExecutor(6) as pool:
        threaded = list(pool.map(lambda fields: engine.generate(**fields), MIXED))
    assert answers(threaded) == answers(engine.generate_batch(MIXED))


def test_seeds_choose_the_noise(engine):
    answers = [
        tuple(engine.generate("a", max_tokens=12, temperature=1, seed=seed, ignore_eos=True).token_ids)
        for seed in (1, 1, 2, None, None)
    ]
    assert answers[0] == answers[1] and len(set(answers)) == 4


def test_a_chat_prompt_has_the_tokens_that_transformers_gives(engine, tokenizer):
    messages = [{"role": "user", "content": "héllo"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids.count(support.BEGIN) == 1
    parts = [{"role": "user", "content": [{"type": "text", "text": "héllo"}]}]
    by_ids, *by_messages = (
        engine.generate(max_tokens=5, logprobs=0, **fields)
        for fields in ({"prompt": ids}, {"messages": messages}, {"messages": parts})
    )
    assert answers(by_messages) == answers([by_ids, by_ids])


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


def test_a_small_pool_refuses_long_prompts_and_ends_long_answers(staged_artifact):
    with infc.Engine(staged_artifact, kv_memory=kv_memory(staged_artifact, 16), speculate="ngram") as engine:
        assert engine.model.max_context == 1024
        with pytest.raises(RequestError, match=r"300 tokens, and the context holds 256.*KV memory"):
            engine.generate([1] * 300)
        assert engine.statistics().steps == 0
        answer = engine.generate([1] * 250, max_tokens=1000, ignore_eos=True)
        assert (answer.finish_reason, answer.usage.completion_tokens) == ("length", 6)


def test_a_closed_stream_stops_its_work_and_gives_its_pages_back(staged_artifact):
    with infc.Engine(staged_artifact, speculate="off") as engine:
        stream = engine.stream([1] * 50, ignore_eos=True)
        next(stream)
        stream.close()
        engine.generate([1], max_tokens=4)
        statistics = engine.statistics()
    assert statistics.steps < 900 and statistics.running == statistics.pages_in_use == 0


def test_statistics_count_a_shared_page_once(cpu_artifact):
    with infc.Engine(cpu_artifact, speculate="off") as engine:
        engine.generate([1] * 33, max_tokens=1)
        seen, core = [], engine.client
        update = core._update
        core._update = lambda *arguments: (
            seen.append(core.stats.snapshot()),
            update(*arguments),
        )
        support.together(engine, [{"prompt": [1] * length, "max_tokens": 1} for length in (34, 35)])
    assert (seen[0].pages_in_use, seen[0].tokens_in_use) == (4, 32 + 2 + 3)


def test_choices_differ_share_their_prompt_and_start_with_the_lone_answer(engine):
    fields = {"prompt": [7] * 100, "max_tokens": 9, "temperature": 1, "seed": 5, "ignore_eos": True}
    several = engine.generate(n=4, tenant="choices", **fields)
    assert len({tuple(choice.token_ids) for choice in several.choices}) == 4
    assert sorted(choice.usage.cached_tokens for choice in several.choices) == [0, 96, 96, 96]
    assert (several.usage.prompt_tokens, several.usage.cached_tokens, several.usage.completion_tokens) == (
        100,
        0,
        36,
    )
    assert several.token_ids == engine.generate(**fields).token_ids


def test_the_host_prepares_decodes_ahead_and_every_stage_has_a_step_of_one_prompt(staged_artifact):
    with infc.Engine(staged_artifact, speculate="off") as engine:
        engine.generate([1] * 1000, max_tokens=1)
        prompt = engine.statistics()
        engine.generate([2], max_tokens=20, ignore_eos=True)
        answer = engine.statistics()
    assert prompt.most_steps_in_flight == 2
    assert (answer.steps - prompt.steps, answer.steps_prepared_ahead) == (20, 19)


def test_the_async_api_gives_the_same_answers_and_cancels(engine):
    async def main():
        awaitable = infc.AsyncEngine(engine)
        whole = await asyncio.gather(*(awaitable.generate(**fields) for fields in MIXED))
        streamed = [delta async for delta in awaitable.stream(**MIXED[1])]
        with pytest.raises(RequestError, match="no token"):
            await awaitable.generate([999])
        before = engine.statistics().steps
        with paused(engine):
            task = asyncio.create_task(awaitable.generate([1], ignore_eos=True))
            while engine.client.input_queue.empty():
                await asyncio.sleep(0.001)
            task.cancel()
            await asyncio.wait([task])
        assert engine.statistics().steps == before
        return whole, infc.Completion.fold(None, streamed)

    whole, streamed = asyncio.run(main())
    assert answers([*whole, streamed]) == answers(engine.generate_batch([*MIXED, MIXED[1]]))


def test_a_device_fault_fails_the_open_requests_and_all_later_ones(cpu_artifact):
    with infc.Engine(cpu_artifact) as engine:
        engine.client.executor.stages[0].device.fault = DeviceError("the card fell off the bus")
        for _ in range(2):
            with pytest.raises(DeviceError, match=r"has stopped.*fell off"):
                engine.generate("a")


def test_keywords_replace_the_fields_of_a_configuration_and_are_normalised(cpu_artifact):
    config = EngineConfig(max_batch=3, max_queue=9, kv_memory="2MB", weights_from="here")
    with infc.Engine(cpu_artifact, replace(config, weights_from=None), max_queue=4, max_batch=None) as engine:
        assert engine.config == EngineConfig(max_queue=4, kv_memory=config.kv_memory)
        assert engine.client.max_open == 256 + 4
    assert (config.kv_memory, config.weights_from) == (parse_size("2MB"), ("here",))
    with pytest.raises(TypeError, match=r"Engine has no option 'max_bach'\. Did you mean 'max_batch'"):
        infc.Engine(cpu_artifact, max_bach=1)
    assert EngineOptions.__annotations__.keys() == vars(config).keys()


@pytest.mark.parametrize("replicas", [1, 2])
def test_statistics_are_a_snapshot_that_later_steps_do_not_change(cpu_artifact, replicas):
    with infc.Engine(cpu_artifact, replicas=replicas, threads=2) as engine:
        engine.generate([1, 2], max_tokens=3, ignore_eos=True)
        before = engine.statistics()
        copied = deepcopy(before)
        engine.generate([1, 2], max_tokens=3, ignore_eos=True)
        assert (engine.statistics().answered_tokens, before) == (6, copied)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "draft"}, "--draft MODEL"),
        ({"speculate": "yes"}, "auto, off, ngram, draft"),
        ({"step_budget": 0}, "milliseconds"),
        ({"ram_cache": "lots"}, "not a size"),
        ({"ram_cache": 10}, "less than one page"),
        ({"disk_cache_size": "1GB"}, "Add --disk-cache DIR"),
        ({"disk_cache": "/proc/cache"}, "cannot be the disk cache"),
        ({"ngram_corpus": "nowhere"}, "nowhere is not a file or a folder"),
    ],
)
def test_a_bad_option_names_its_fix(cpu_artifact, options, message):
    with pytest.raises(infc.InfcError, match=message):
        infc.Engine(cpu_artifact, **options)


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
    assert answers([before, after]) == answers([engine.generate(**good)] * 2)
