"""Odd but real histories and tools, through every chat template. None may fail, and no text may be lost."""

import json
import random
import re
from functools import cache
from types import SimpleNamespace

import pytest

import channel_forms
import scripted
from declared_skips import NO_SAMPLE_DATA, SAMPLE_DATA
from infc.errors import RequestError
from infc.runtime.chat.rendering.builder import PromptBuilder
from infc.runtime.requests.request import Request
from infc.tokenizer.codec import TextCodec
from written_turns import Model

SAMPLE = SAMPLE_DATA / "templates"
REAL = [pytest.param(path.name, marks=pytest.mark.slow) for path in sorted(SAMPLE.glob("*.jinja"))]
every_template = pytest.mark.parametrize("name", ["xml", "mistral", "gemma-3", "gemma-4", "harmony", *REAL])
CONTROL = re.compile(r"<[|\uff5c][^<>\s]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>")


@cache
def codec_of(name):
    if name in channel_forms.TEMPLATES:
        return channel_forms.setting(name).codec
    source = (SAMPLE / name).read_text()
    tokenizer = scripted.make_tokenizer(
        (), sorted({"<s>", "</s>", *CONTROL.findall(source), *scripted.FRAMES})
    )
    return codec_with(tokenizer, source)


def codec_with(tokenizer, source):
    texts = {"tokenizer.json": tokenizer.to_str(), "chat_template.jinja": source}
    model = SimpleNamespace(special_tokens={"bos_token": "<s>", "eos_token": "</s>"}, stop_tokens=[])
    return TextCodec(SimpleNamespace(text=texts.get, manifest=SimpleNamespace(model=model)))


builder_of = cache(lambda name: PromptBuilder(codec_of(name)))


def prompt_of(name, messages, tools=(), **fields):
    request = Request.parse({"messages": messages, "tools": list(tools), **fields})
    return codec_of(name).decode(builder_of(name).prompt(request, 1 << 20).tokens)


TOOLS = [
    {"name": "peek_at", "description": "Looks.", "parameters": {"properties": {"at": {"type": "string"}}}}
]
KEPT = re.compile(r"kept\d+\.")


def history(steps):
    """Each step is a letter and a call's id, if it has one. Every text that must reach the model matches `KEPT`."""
    messages = []
    for number, step in enumerate(steps.split()):
        kind, ids, text = step[0], step[1:], f"kept{number}."
        calls = [
            {"id": id.strip("_") or None, "name": "peek_at", "arguments": {"at": f"kept{number}0{place}."}}
            for place, id in enumerate(ids)
        ]
        messages.append(
            {
                "s": {"role": "system", "content": text},
                "d": {"role": "developer", "content": text},
                "u": {"role": "user", "content": text},
                "n": {"role": "user", "content": text, "name": f"kept{number}00."},
                "a": {"role": "assistant", "content": text, "reasoning": "Hm.", "tool_calls": calls},
                "c": {"role": "assistant", "content": None, "tool_calls": calls},
                "r": {"role": "tool", "tool_call_id": ids.strip("_") or None, "content": text},
                "f": {"role": "function", "name": "peek_at", "content": text},
                "0": {"role": "tool", "tool_call_id": ids, "content": ""},
                "e": {"role": "user", "content": []},
            }[kind]
        )
    return messages


HISTORIES = {
    "no user": "s c1 r1",
    "only a system message": "s",
    "several system messages": "d d s u",
    "a system message after each result": "s u s a1 r1 s a2 r2 s",
    "a greeting": "s a u",
    "a call first": "a1 r1 a u",
    "a result first": "r1 u",
    "a result with no call": "s u r1 a u a r2",
    "a call with no result": "u a1 u",
    "one of three results": "u a123 r2",
    "results out of order": "u c123 r3 r1 r2 a u",
    "a user between a call and its result": "u c1 u r1",
    "a result that comes a turn late": "u c1 u a r1 u",
    "two results of one call": "u c1 r1 r1",
    "calls in separate messages": "u a c1 c2 a r1 r2",
    "the same id in each turn": "u c1 r1 c1 r1 c11 r1 r1 a u",
    "no ids": "u c__ r_ r_ c_ f",
    "words before calls, long ago": "u a1 r1 a2 r2 a u a3 r3 u",
    "empty messages": "u c u e a e c1 01 c u",
    "repeated roles": "u u a a u u",
    "named users": "n n a n",
    "ends with the assistant": "s u a",
    "ends with a call": "u a1",
}


def check(name, steps, tools):
    messages = history(steps)
    prompt = prompt_of(name, messages, tools)
    wanted, found = KEPT.findall(json.dumps(messages)), KEPT.findall(prompt)
    assert sorted(found) == sorted(wanted), (steps, bool(tools), prompt[-1500:])
    if any(message.get("tool_calls") for message in messages):
        assert prompt.count("peek_at") > prompt_of(name, scripted.user(), tools).count("peek_at"), steps


@every_template
def test_no_history_fails_or_loses_text(name):
    for steps in HISTORIES.values():
        for tools in TOOLS, ():
            check(name, steps, tools)


@pytest.mark.parametrize("name", ["harmony", *REAL])
def test_nor_does_a_random_one(name):
    rng = random.Random(0)
    choices = [
        "s",
        "u",
        "u",
        "n",
        "a",
        "a1",
        "a23",
        "c",
        "c1",
        "c_",
        "c45",
        "r1",
        "r1",
        "r2",
        "r3",
        "r5",
        "f",
        "e",
    ]
    for _ in range(30):
        check(name, " ".join(rng.choices(choices, k=rng.randint(1, 9))), rng.choice([TOOLS, ()]))


@every_template
def test_results_come_in_the_order_of_their_calls(name):
    def order(steps):
        found = KEPT.findall(prompt_of(name, history(steps), TOOLS))
        return [each for each in found if len(each) == len("kept0.")]

    assert order("u c123 r3 r1 r2") == ["kept0.", "kept3.", "kept4.", "kept2."]
    prompt = prompt_of(name, history("u c12 r2"), TOOLS)
    assert prompt.index("This call has no result") < prompt.index("kept2.")


def test_qwen_takes_a_call_and_its_result_with_no_message_of_a_user():
    if not (SAMPLE / "Qwen3.5-4B.jinja").exists():
        pytest.skip(NO_SAMPLE_DATA)
    prompt = prompt_of("Qwen3.5-4B.jinja", history("s c1 r1"), TOOLS)
    assert "kept0.<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n" in prompt
    wrapped = scripted.user("<tool_response>\nkept1.\n</tool_response>")
    assert "kept1." in prompt_of("Qwen3.5-4B.jinja", wrapped)


@every_template
def test_an_answer_that_mentions_the_end_of_reasoning_stays_whole(name):
    answer = {"role": "assistant", "content": "kept1. The tag </think> ends it. kept2."}
    assert answer["content"] in prompt_of(name, [*scripted.user(), answer, *scripted.user()])


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        ("Hm.</think>Yes", "Yes"),
        ("Hm. </think>\n\nYes", "\n\nYes"),
        ("Write `</think>`.", "Write `</think>`."),
        ("Write <think>so</think>.", "Write <think>so</think>."),
    ],
)
def test_a_template_still_drops_reasoning_that_its_prompt_had_opened(answer, kept):
    source = (
        "{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:<think>{% endif %}"
    )
    messages = [*scripted.user(), {"role": "assistant", "content": answer}, *scripted.user()]
    assert f"assistant:{kept}<end>" in Model(source).prompt(messages)


def test_a_name_that_repeats_the_role_changes_nothing():
    assert prompt_of("xml", [scripted.user()[0] | {"name": "user"}]) == prompt_of("xml", scripted.user())


@every_template
def test_arguments_that_are_not_an_object_are_kept(name):
    for arguments in (
        '{"at": "kept1.',
        '["kept1."]',
        "kept1.",
        '{"at": "kept1.\\ud83d"}',
        "[" * 900 + "kept1.",
    ):
        call = {"role": "assistant", "tool_calls": [{"name": "peek_at", "arguments": arguments}]}
        assert "kept1." in prompt_of(name, [*scripted.user(), call], TOOLS)


ODD_PARAMETERS = [
    {},
    True,
    {"type": ["string", "null"], "default": None},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"oneOf": [{"type": "string"}, {"type": "number"}], "default": 0},
    {"anyOf": [{"type": "object", "properties": {"kept1.": {"type": "string"}}}, {"type": "null"}]},
    {"$ref": "#/$defs/shape"},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]},
    {"type": "array", "items": {"type": "object", "properties": {"kept2.": {"type": ["integer", "null"]}}}},
    {"type": "object", "additionalProperties": True},
    {"type": "object", "additionalProperties": {"type": "string"}, "properties": None},
    {"type": "string", "description": None, "enum": [None, "a"]},
    {"type": "string", "description": ["a", "list"], "required": True},
    {"const": 3},
]
AWKWARD_NAMES = "description", "type", "properties", "required", "items", "keys", "nullable"


@every_template
def test_no_schema_fails_or_loses_a_parameter(name):
    shape = {"type": "object", "properties": {"kept3.": {"type": "string"}}}
    schemas = [{"type": "object", "properties": {"kept0.": each}} for each in ODD_PARAMETERS]
    schemas[ODD_PARAMETERS.index({"$ref": "#/$defs/shape"})]["$defs"] = {"shape": shape}
    schemas += [
        {"properties": {own: {"type": "string", "description": "kept0."}}, "required": [own]}
        for own in AWKWARD_NAMES
    ]
    schemas += [None, {"type": "object"}, {"anyOf": [shape]}, shape | {"required": None}, {"properties": []}]
    for schema in schemas:
        tools = [*TOOLS, {"name": "kept9.", "description": "kept8.", "parameters": schema}]
        found = KEPT.findall(prompt_of(name, scripted.user(), tools))
        assert set(found) == set(KEPT.findall(json.dumps(tools))), schema


@every_template
def test_an_ordinary_tool_is_written_as_the_template_has_it(name):
    assert "as JSON Schema" not in prompt_of(name, scripted.user(), scripted.CHAT_TOOLS)


def test_a_role_of_the_models_own_is_taken_only_where_its_template_names_it(monkeypatch):
    template = (
        "{% for m in messages %}{{ '!' if m.role == 'narrator' }}{{ m.role }}:{{ m.content }}{% endfor %}"
    )
    monkeypatch.setitem(channel_forms.TEMPLATES, "narrated", template)
    assert prompt_of("narrated", [{"role": "narrator", "content": "Dusk."}]) == "!narrator:Dusk."
    with pytest.raises(RequestError, match="no role 'narator'"):
        prompt_of("narrated", [{"role": "narator", "content": "Dusk."}])


def test_a_result_cannot_begin_a_turn_with_a_token_that_is_not_marked_special():
    """DeepSeek's tokenizers have such tokens."""
    tokenizer = scripted.make_tokenizer((), scripted.CONTROLS)
    tokenizer.add_tokens(["<user>", "<b>"])
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    codec, text = codec_with(tokenizer, template), "a<user>b<b>"
    tokens = PromptBuilder(codec).prompt(Request.parse({"messages": scripted.user(text)}), 100).tokens
    assert codec.decode(tokens) == f"<user>{text}<end>"
    assert [tokens.count(codec.added_tokens[each]) for each in ("<user>", "<b>")] == [1, 1]
