"""What the engine does for the fields that rule tokens out, and for the prompt's own."""

import json
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

import infc
import support
from infc.cli.commands import run
from infc.errors import RequestError
from infc.runtime.generation.request_state import ChoiceState

PROMPT, LENGTH = support.sequences(12)[0].tolist(), 16


@pytest.fixture(scope="module")
def engine(staged_artifact):
    """The model is its own draft, so each rule also meets drafted rows."""
    with infc.Engine(staged_artifact, threads=1, speculate="draft") as opened:
        yield opened


@pytest.fixture(scope="module")
def model(deep_checkpoint):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(deep_checkpoint)


def reference(model, prompt=PROMPT, **options):
    import torch

    made = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=LENGTH, **options)
    return made[0, len(prompt) :].tolist()


def ours(engine, **fields):
    return engine.generate(PROMPT, max_tokens=LENGTH, **fields).token_ids


def test_stop_tokens_min_tokens_and_allowed_tokens_give_transformers_tokens(engine, model):
    free = reference(model)
    ends = [free[1], *range(0, 256, 3)]
    early = reference(model, eos_token_id=ends)
    assert ours(engine, stop_token_ids=ends) == early and len(early) <= 2
    late = reference(model, eos_token_id=[*ends, support.END_OF_TEXT], min_new_tokens=6)
    assert ours(engine, stop_token_ids=ends, min_tokens=6) == late and 6 < len(late) < LENGTH
    letters = list(range(64, 90))
    only = reference(model, prefix_allowed_tokens_fn=lambda *_: letters)
    assert ours(engine, allowed_token_ids=letters) == only != free


def test_bad_words_give_transformers_tokens(engine, model):
    letters, codec = list(range(64, 90)), engine.processor.codec
    text = engine.generate(PROMPT, max_tokens=LENGTH, allowed_token_ids=letters).text
    for word in text[2], text[3:6]:
        expected = reference(
            model, prefix_allowed_tokens_fn=lambda *_: letters, bad_words_ids=[codec.encode(word, False)]
        )
        assert ours(engine, allowed_token_ids=letters, bad_words=[word]) == expected
        assert word not in codec.decode(expected)


@pytest.mark.parametrize("window", [0, 3, 14])
def test_penalties_count_only_their_window(engine, model, window):
    """Penalties below 1 and 0 reward repetition, so that the window's edge shows."""
    tokens = PROMPT.copy()
    for _ in range(LENGTH):
        logits = support.reference_logits(model, tokens)[-1]
        first = max(0, len(tokens) - window)
        for token in set(tokens[first:]):
            logits[token] *= 1 / 0.3 if logits[token] > 0 else 0.3
        for token, count in Counter(tokens[max(first, len(PROMPT)) :]).items():
            logits[token] -= 2 * count - 0.5
        tokens.append(int(np.argmax(logits)))
    penalties = {
        "repetition_penalty": 0.3,
        "frequency_penalty": 2,
        "presence_penalty": -0.5,
        "ignore_eos": True,
    }
    assert (
        ours(engine, repeat_last_n=window, **penalties) == tokens[len(PROMPT) :] != ours(engine, **penalties)
    )


def test_a_prompt_is_scored_once_for_all_its_choices(engine, monkeypatch):
    prompt, score, rows = support.sequences(100)[0].tolist(), ChoiceState.add_prompt_logprobs, []
    fields = {"prompt_logprobs": True, "max_tokens": 3, "temperature": 1, "seed": 1, "n": 8}

    def counted(choice, start, logits):
        rows.extend(logits := list(logits))
        score(choice, start, logits)

    alone = engine.generate(prompt, **fields | {"n": 1})
    monkeypatch.setattr(ChoiceState, "add_prompt_logprobs", counted)
    choices = engine.generate(prompt, **fields).choices
    assert len(rows) <= len(prompt)
    assert all(choice.prompt_logprobs == alone.prompt_logprobs for choice in choices)
    assert [choice.usage.cached_tokens for choice in choices] == [0] + [96] * 7
    unscored = engine.generate(prompt, **fields | {"prompt_logprobs": False}).choices
    assert [each.token_ids for each in choices] == [each.token_ids for each in unscored]


def test_a_prompt_is_cut_only_when_that_is_asked_for(engine):
    long = support.sequences(1500)[0].tolist()
    for side, kept in ("left", long[-12:]), ("right", long[:12]):
        cut = engine.generate(long, truncate_prompt_tokens=12, truncation_side=side, max_tokens=4)
        assert cut.token_ids == engine.generate(kept, max_tokens=4).token_ids
    state = engine.prepare(long, {"truncate_prompt_tokens": -1, "max_tokens": 24}, streamed=False)
    assert state.prompt.tokens == long[-1000:]


def test_a_long_prompt_names_the_option_that_would_help(engine, staged_artifact):
    for prompt in [1] * 1024, "word " * 50_000:
        with pytest.raises(RequestError, match=r"context holds 1,024.*--max-context") as refusal:
            engine.generate(prompt)
        assert "--kv-memory" not in str(refusal.value)
    with infc.Engine(staged_artifact, threads=1, kv_memory=support.kv_memory(staged_artifact, 16)) as small:
        with pytest.raises(RequestError, match="--kv-memory") as refusal:
            small.generate([1] * 300)
        assert "--max-context" not in str(refusal.value)
        with pytest.raises(RequestError, match=r"--max-context.*--kv-memory"):
            small.generate([1] * 2000)


HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"prompt": "a", "reasoning": False}, "reasoning cannot go with a raw prompt"),
        ({"prompt": "a", "reasoning_budget": 0}, "reasoning_budget"),
        ({"prompt": "a", "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        ({"prompt": "a", "temperature": True}, "temperature: it must be a number"),
        ({"prompt": "a", "repeat_penalty": 2}, "repeat_penalty"),
        ({"prompt": "a", "regex": "a", "choice": ["a"]}, "either regex or choice"),
        ({"prompt": "a", "min_tokens": 3, "max_tokens": 2}, "min_tokens is 3"),
        ({"prompt": "a", "stop_token_ids": [999]}, "no token 999, which is in stop_token_ids"),
        ({"prompt": "a", "allowed_token_ids": [support.END_OF_TEXT], "min_tokens": 1}, "rule out all"),
        ({"messages": HELLO, "add_special_tokens": True}, "add_special_tokens"),
        (
            {"messages": HELLO, "reasoning": True, "chat_template_kwargs": {"enable_thinking": False}},
            "disagree",
        ),
    ],
)
def test_python_refuses_what_it_would_otherwise_drop(engine, fields, phrase):
    with pytest.raises(RequestError, match=phrase):
        engine.generate(**fields)


def test_a_batch_fails_when_none_of_its_lines_succeeds(staged_artifact):
    arguments, bad = (
        [str(staged_artifact), "--threads", "1", "-n", "1", "--batch", "-"],
        'id,prompt\n{"id": 2}\n',
    )
    mixed = CliRunner().invoke(run.command, arguments, input=bad + '{"prompt": "a"}')
    assert mixed.exit_code == 0 and "2 of 3 requests failed" in mixed.stderr
    done = support.infc_command("run", *arguments, input=bad)
    support.assert_refused(done, "No request of the batch succeeded")
    assert ["error" in json.loads(line) for line in done.stdout.splitlines()] == [True, True]


@pytest.mark.slow
def test_replicas_and_hybrids_only_cache_a_prompt_and_score_it_once(hybrid_artifact):
    prompt = support.sequences(70)[0].tolist()
    with infc.Engine(hybrid_artifact, threads=1, replicas=2) as replicas:
        cached = replicas.generate(prompt, max_tokens=0)
        assert (cached.token_ids, cached.finish_reason, cached.logprobs) == ([], "length", None)
        assert replicas.generate(prompt, max_tokens=1).usage.cached_tokens == 64
        first, second = replicas.generate(prompt, max_tokens=2, n=2, prompt_logprobs=True).choices
        assert first.prompt_logprobs == second.prompt_logprobs and len(first.prompt_logprobs) == 69
        assert first.token_ids == second.token_ids
