"""Answers that follow a schema or a pattern. The model's weights are random, so only the grammar helps it."""

import json
import random
import re

import jsonschema
import pytest

import infc
import support
from infc.artifact.reader import Artifact
from infc.errors import RequestError
from infc.simulator.driver import SimulatedDriver
from scripted import CHAT_TOOLS, REASONED, WRITTEN_CALLS, user


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1)

    low = rng.randint(-50, 50)
    leaves = [
        {"type": "boolean"},
        {"type": "null"},
        {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 500)},
        {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": rng.randint(2, 9)},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 1.5},
        {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 9)},
        {"type": "string", "pattern": "^[a-f]{2}-[0-9]{1,3}$"},
        {"type": "string", "format": "date"},
        {"enum": rng.sample(["red", 'a "b"', "né", 3, 2.5, None, [1], "<end>"], 3)},
        {"const": {"k": low}},
    ]
    kind = rng.choice(
        ["object", "object", "array", "tuple", "anyOf"] + ["leaf"] * (1 + 4 * depth)
        if depth < 3
        else ["leaf"]
    )
    if kind == "object":
        names = rng.sample(["a", "name", "x y", "größe", 'q"', "id"], rng.randint(1, 4))
        required = rng.sample(names, rng.randint(0, len(names)))
        return {
            "type": kind,
            "properties": {name: inner() for name in names},
            "required": required,
            "additionalProperties": False,
        }
    if kind == "array":
        return {"type": kind, "items": inner(), "minItems": rng.randint(0, 2), "maxItems": 3}
    if kind == "tuple":
        return {"type": "array", "prefixItems": [inner(), inner()], "items": False, "minItems": 2}
    return {"anyOf": [inner(), inner()]} if kind == "anyOf" else rng.choice(leaves)


SCHEMAS = [random_schema(random.Random(seed)) for seed in range(200)]


def requests_for(schemas):
    common = {"prompt": "JSON:", "max_tokens": 900, "temperature": 1}
    return [{"json_schema": schema, "seed": seed, **common} for seed, schema in enumerate(schemas)]


def test_200_random_schemas_give_200_valid_answers(whole_artifact):
    with infc.Engine(whole_artifact) as engine:
        answers = list(engine.generate_batch(requests_for(SCHEMAS)))
    for schema, answer in zip(SCHEMAS, answers, strict=True):
        assert answer.finish_reason == "stop", schema
        jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("speculate", ["ngram", "draft"])
def test_batches_stages_and_drafts_change_no_structured_answer(whole_artifact, staged_artifact, speculate):
    requests = [*requests_for(SCHEMAS[:16]), *support.MIXED[:2], {"prompt": "a", "regex": "(abc, ){20}[0-9]"}]
    with infc.Engine(whole_artifact, speculate="off") as engine:
        expected = support.answers(engine.generate(**fields) for fields in requests)
    with infc.Engine(staged_artifact, speculate=speculate) as engine:
        found = support.together(engine, requests)
    assert support.answers(found) == expected
    assert found[-1].usage.accepted_tokens > 20


def test_drafts_cross_from_reasoning_into_calls(chat_artifact, script):
    script.say(f"{REASONED}Well.\n{WRITTEN_CALLS['hermes']}")
    with infc.Engine(chat_artifact(), speculate="ngram") as engine:
        first, again = (engine.generate(messages=user(), tools=CHAT_TOOLS, reasoning=True) for _ in range(2))
    assert again.token_ids == first.token_ids and len(again.tool_calls) == 2
    assert again.usage.accepted_tokens > len(again.token_ids) / 2


@pytest.mark.slow
def test_the_cards_sampling_kernel_follows_a_mask(tmp_path, checkpoint):
    folder = support.compile_for_here(checkpoint("llama"), "rtx4090", tmp_path / "card", candidates=1)
    driver = SimulatedDriver.for_artifact(Artifact(folder))
    with infc.Engine(folder, driver=driver, kv_memory="1MB") as engine:
        answer = engine.generate("a", regex="[x-z][0-4]é", temperature=1, seed=1)
    assert re.fullmatch("[x-z][0-4]é", answer.text)


def test_each_spelling_of_a_pattern_and_of_json_mode(server):
    pattern = r"(yes|no), \d{3}/[é-ë]"
    for extra in {"regex": pattern}, {"guided_regex": pattern}, {"structured_outputs": {"regex": pattern}}:
        chat = server.post("/v1/chat/completions", {"messages": user(), "reasoning_effort": "none", **extra})
        assert re.fullmatch(pattern, chat.json()["choices"][0]["message"]["content"])
        assert re.fullmatch(
            pattern, server.post("/v1/completions", {"prompt": "a", **extra}).json()["choices"][0]["text"]
        )
    closing = {server.engine.processor.codec.encode(letter, False)[0]: 9 for letter in '"}1'}
    asked = {
        "prompt": "a",
        "response_format": {"type": "json_object"},
        "logit_bias": closing,
        "max_tokens": 300,
    }
    choices = server.post("/v1/completions", asked | {"n": 8, "seed": 1}).json()["choices"]
    finished = [json.loads(choice["text"]) for choice in choices if choice["finish_reason"] == "stop"]
    assert finished and all(isinstance(value, dict) for value in finished)


def test_a_bad_schema_fails_only_its_own_request(whole_artifact):
    requests = [
        {"json_schema": {"type": "text"}},
        {"regex": "("},
        {"json_schema": {"$ref": "#/nowhere"}},
        {"regex": "a"},
    ]
    with infc.Engine(whole_artifact) as engine:
        *refusals, answer = engine.generate_batch({"prompt": "a"} | each for each in requests)
    assert all(isinstance(each, RequestError) for each in refusals) and answer.text == "a"


def test_a_schema_may_spell_a_control_token(server):
    assert server.engine.generate("a", json_schema={"const": "a<end><think>"}).text == '"a<end><think>"'


@pytest.mark.parametrize("speculate", ["off", "draft"])
def test_a_grammar_that_fails_in_mid_answer_is_an_error_and_not_an_end(staged_artifact, speculate):
    # Any of these names may follow the first, which is more than llguidance tracks.
    wide = {
        "properties": {f"p{number}": {"const": 1} for number in range(400)},
        "additionalProperties": False,
    }
    schema = {"anyOf": [wide | {"type": "object", "title": str(n)} for n in range(8)]}
    schema = {"type": "array", "prefixItems": [{"const": "first"}, schema], "minItems": 2}
    with (
        infc.Engine(staged_artifact, speculate=speculate) as engine,
        pytest.raises(RequestError, match="to follow"),
    ):
        engine.generate("a", json_schema=schema, max_tokens=200)


def test_strict_false_passes_over_what_cannot_be_enforced(server):
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    for strict, status in (True, 400), (False, 200):
        format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        assert (
            server.post("/v1/completions", {"prompt": "a", "response_format": format}).status_code == status
        )


def test_sentencepiece_keeps_its_spaces(tmp_path):
    import tokenizers
    import transformers
    from tokenizers import decoders

    support.random_model(*support.FAMILIES["llama"]).save_pretrained(tmp_path)
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "<end>", "\u2581a"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    steps = (
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    )
    tokenizer.decoder = decoders.Sequence(list(steps))
    tokenizer.add_special_tokens(pieces[256:259])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=support.CHAT_TEMPLATE
    ).save_pretrained(tmp_path)
    with infc.Engine(support.compile_for_here(tmp_path, "cpu", tmp_path / "out")) as engine:
        answer = engine.generate(messages=user(), regex="( a){2}é", logit_bias={259: 100}, logprobs=True)
    assert answer.text == " a aé" and [entry.token for entry in answer.logprobs[:2]] == [" a", " a"]
