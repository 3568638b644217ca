"""How answers in Gemma's forms and gpt-oss's are read and steered, alone and through each API."""

import json
import random
from contextlib import ExitStack
from functools import cache

import jsonschema
import numpy as np
import pytest

import scripted
import support
from channel_forms import (
    ARGUMENTS,
    CALLING,
    MADE,
    NEXT,
    SAYS,
    TEMPLATES,
    THINKS,
    Q,
    setting,
    tokenizer,
    tool_turns,
)
from infc.errors import RequestError
from infc.runtime.generation.request_state import RequestState
from infc.runtime.requests.outputs import Completion
from infc.runtime.requests.request import Request
from scripted import ANSWER, CALLS, CHAT_TOOLS, THOUGHT, user

both_forms = pytest.mark.parametrize("form", THINKS)


@cache
def spellings():
    codec = setting("harmony").codec
    return {codec.token_bytes(token): token for token in range(tokenizer().get_vocab_size())}


def answer(form, wanted="", seed=0, **fields):
    """A model that writes `wanted` in tokens of random lengths, as far as it may, and otherwise anything allowed.

    Its answer, and the text of its tokens.
    """
    rng, codec, rest = random.Random(seed), setting(form).codec, wanted.encode()
    job = RequestState(Request.parse({"messages": user(), "max_tokens": 600} | fields), setting(form), True)
    [generation], controls = job.choices, [text.encode() for text in codec.control_tokens]
    ends = [spellings()[text.encode()] for text in (Q, "}", "]", '"', ",", "<|end|>", "<channel|>")]
    while True:
        mask = generation.sampling_at(len(generation.tokens)).mask
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little") if mask is not None else None
        size = min(rest.find(text) % (len(rest) + 1) for text in controls)
        runs = [rest[:end] for end in range(1, min(size, 5) + 1)] or list(filter(rest.startswith, controls))
        tokens = [spellings()[run] for run in runs if run in spellings()]
        tokens = [token for token in tokens if allowed is None or allowed[token]]
        if tokens:
            rest = rest[len(codec.token_bytes(token := rng.choice(tokens))) :]
        elif allowed is None:
            token = spellings()[b"<turn|>"]
        else:
            closers = [each for each in ends if allowed[each] and rng.random() < 0.4]
            token = int(rng.choice(closers or np.flatnonzero(allowed[: len(spellings())]).tolist()))
        could_turn = (
            not (guide := generation.grammar_state)
            or not guide.has_fixed_mask
            or generation.parser.may_change_mask(token)
        )
        job.pending_outputs.append(generation.append(token, None))
        assert could_turn or not generation.mask_changed
        if generation.is_finished:
            whole = Completion.fold(None, job.pending_outputs)
            return whole, codec.decode(whole.token_ids)


def gist(whole):
    calls = [(call.name, json.loads(call.arguments)) for call in whole.tool_calls or ()]
    return whole.reasoning, whole.text, calls, whole.finish_reason


PREAMBLE = f"<|channel|>commentary<|message|>{ANSWER}{NEXT}"
IN_ROLE = f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"
TO_BROWSER = "<|channel|>commentary to=browser.open<|message|>1<|call|>"
NESTED = f"<|tool_call>call:clock{{a:[1.5e3, {{b c:None,{Q}d:{Q}:true}},[]],e:{Q}{Q}}}<tool_call|>"


@pytest.mark.parametrize(
    ("form", "written", "expected"),
    [
        ("harmony", THINKS["harmony"] + PREAMBLE + CALLING["harmony"], (THOUGHT, ANSWER, CALLS[:1])),
        ("harmony", IN_ROLE, (None, "", CALLS[:1])),
        (
            "harmony",
            THINKS["harmony"] * 2 + SAYS["harmony"].format(ANSWER),
            (f"{THOUGHT}\n\n{THOUGHT}", ANSWER, []),
        ),
        ("harmony", TO_BROWSER, ("1", "", [])),
        ("harmony", " today", (None, " today", [])),
        ("gemma-4", THINKS["gemma-4"] + ANSWER + CALLING["gemma-4"], (THOUGHT, ANSWER, CALLS)),
        ("gemma-4", f"<|channel>thought\n{THOUGHT}" + CALLING["gemma-4"], (THOUGHT, "", CALLS)),
        ("gemma-4", "Yes <|channel>thought\nHm<channel|>and no<channel|>", ("Hm", "Yes and no", [])),
        ("gemma-4", NESTED, (None, "", [("clock", {"a": [1500, {"b c": None, "d:": True}, []], "e": ""})])),
    ],
)
def test_an_answer_reads_the_same_wherever_its_tokens_are_cut(form, written, expected):
    for seed in range(4):
        whole, _ = answer(form, written + "<|tool_response>", seed, tools=CHAT_TOOLS)
        assert gist(whole) == (*expected, "tool_calls" if expected[2] else "stop")


@both_forms
def test_reasoning_comes_apart_unasked_and_only_the_answer_has_stop_strings(form):
    whole, _ = answer(form, THINKS[form] + SAYS[form].format(ANSWER), stop="Stop")
    assert gist(whole) == (THOUGHT, ANSWER.partition("Stop")[0], [], "stop")


@pytest.mark.parametrize(
    ("form", "budget", "tools", "beginning"),
    [
        ("harmony", 3, [], f"<|channel|>analysis<|message|>zzz{NEXT}<|channel|>final<|message|>"),
        ("harmony", 0, [], "<|channel|>final<|message|>"),
        ("gemma-4", 3, [], "<|channel>thought\nzzz<channel|>"),
        ("gemma-4", 0, CHAT_TOOLS, "<|channel>thought\n<channel|>"),
    ],
)
def test_a_spent_budget_leads_to_the_answer(form, budget, tools, beginning):
    whole, written = answer(
        form, THINKS[form].partition(THOUGHT)[0] + "z" * 9, reasoning_budget=budget, tools=tools
    )
    assert written.startswith(beginning) and whole.reasoning == ("z" * budget or None)
    assert whole.text.endswith("z" * (9 - budget))


@both_forms
def test_a_call_can_be_made_with_no_reasoning_or_be_forbidden(form):
    assert gist(answer(form, CALLING[form], tools=CHAT_TOOLS, reasoning=False)[0])[2] == MADE[form]
    forbidden, _ = answer(
        form, THINKS[form] + CALLING[form], tools=CHAT_TOOLS, tool_choice="none", max_tokens=99
    )
    assert (forbidden.reasoning, forbidden.tool_calls) == (THOUGHT, None)
    unknown, _ = answer(form, CALLING[form], tools=CHAT_TOOLS[1:], max_tokens=99)
    assert {call.name for call in unknown.tool_calls} == {"clock"}


@both_forms
@pytest.mark.parametrize("thinks", [True, False])
def test_a_schema_or_a_demanded_call_follows_any_reasoning(form, thinks):
    thought, lead = THOUGHT if thinks else None, THINKS[form] * thinks
    whole, _ = answer(form, lead + SAYS[form].format("[7]"), json_schema={"enum": [[1]]})
    assert (whole.reasoning, json.loads(whole.text), whole.finish_reason) == (thought, [1], "stop")
    choice = {"type": "function", "name": "clock"}
    whole, _ = answer(form, lead + CALLING[form], tools=CHAT_TOOLS, tool_choice=choice)
    assert gist(whole) == (thought, "", [("clock", {})], "tool_calls")


@both_forms
@pytest.mark.parametrize("choice", ["auto", "none"])
def test_a_final_message_is_continued(form, choice):
    messages = [*user(), {"role": "assistant", "content": "Yes,"}]
    fields = {"continue_final_message": True, "tools": CHAT_TOOLS, "tool_choice": choice}
    assert gist(answer(form, " so.<|return|>", messages=messages, **fields)[0]) == (None, " so.", [], "stop")


TREE = {
    "type": "object",
    "properties": {
        "Size": {"type": "integer", "minimum": 3, "maximum": 12},
        "a:b": {"type": ["string", "null"], "pattern": "^[a-c]+$", "maxLength": 3},
        "kind": {"enum": ["", "x", 1.5, None, {"k": [True]}]},
        "pair": {
            "type": "array",
            "prefixItems": [{"type": "boolean"}, {"const": 2}],
            "items": False,
            "minItems": 1,
        },
        "flags": {"type": "object", "additionalProperties": {"type": "boolean"}},
        "some": {"type": "array", "items": {"$ref": "#/properties/Size"}, "minItems": 2, "maxItems": 3},
        "twig": {"anyOf": [{"$ref": "#/$defs/twig"}, {"type": "null"}]},
    },
    "required": ["Size", "some"],
    "$defs": {"twig": {"type": "object", "properties": {"next": {"$ref": "#/$defs/twig"}}}},
}


def strictly(schema):
    tools = [{"name": "f", "parameters": schema, "strict": True}]
    return {"tools": tools, "tool_choice": {"type": "function", "name": "f"}, "reasoning": False}


def test_gemmas_arguments_keep_to_a_strict_schema():
    made = [gist(answer("gemma-4", seed=seed, **strictly(TREE))[0])[2][0][1] for seed in range(20)]
    for arguments in made:
        jsonschema.validate(arguments, TREE)
    assert set().union(*made) == TREE["properties"].keys()
    with pytest.raises(RequestError, match="cannot have uniqueItems"):
        answer("gemma-4", **strictly({"properties": {"a": {"type": "array", "uniqueItems": True}}}))


def test_gemma_4_goes_on_in_the_thought_that_its_template_opens_after_a_result():
    whole, _ = answer("gemma-4", "So.<channel|>Yes", messages=tool_turns(), tools=CHAT_TOOLS, reasoning=True)
    assert gist(whole) == ("So.", "Yes", [], "stop")


@pytest.fixture(scope="module")
def served(once):
    def build(form, folder):
        (template := folder.with_suffix(".jinja")).write_text(TEMPLATES[form])
        checkpoint = once("checkpoint-channels", lambda place: scripted.save_checkpoint(place, tokenizer()))
        support.compile_for_here(checkpoint, "cpu", folder, chat_template=template)

    with ExitStack() as running:
        yield cache(
            lambda form: running.enter_context(
                scripted.serving(once(f"chat-{form}", lambda folder: build(form, folder)), speculate="ngram")
            )
        )


def through_chat(server, history):
    whole = server.openai.chat.completions.create(model="any", messages=history, tools=CHAT_TOOLS)
    message = whole.choices[0].message
    history += [message.to_dict()]
    history += [
        {"role": "tool", "tool_call_id": call.id, "content": "R"} for call in message.tool_calls or ()
    ]
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return message.reasoning, message.content or "", calls


def through_messages(server, history):
    fields = {"tools": scripted.MESSAGES_TOOLS, "thinking": {"type": "adaptive"}, "max_tokens": 999}
    with server.anthropic.messages.stream(model="any", messages=history, **fields) as stream:
        thought, *blocks = content = stream.get_final_message().content
    uses = [block for block in blocks if block.type == "tool_use"]
    history += [{"role": "assistant", "content": [block.to_dict() for block in content]}]
    history += user([{"type": "tool_result", "tool_use_id": use.id, "content": "R"} for use in uses])
    return thought.thinking, "" if uses else blocks[0].text, [(use.name, use.input) for use in uses]


def through_responses(server, history):
    response = server.openai.responses.create(model="any", input=history, tools=scripted.RESPONSES_TOOLS)
    calls = [item for item in response.output if item.type == "function_call"]
    history += [item.to_dict() for item in response.output]
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": "R"} for call in calls]
    made = [(call.name, json.loads(call.arguments)) for call in calls]
    return response.output[0].content[0].text, response.output_text, made


@both_forms
@pytest.mark.parametrize("ask", [through_chat, through_messages, through_responses])
def test_a_call_and_then_an_answer_in_each_api(served, script, form, ask):
    server, history = served(form), user()
    script.say(THINKS[form] + CALLING[form], ragged=True)
    assert ask(server, history) == (THOUGHT, "", MADE[form])
    is_open = form == "gemma-4" and ask is through_messages
    script.say(
        THINKS[form].removeprefix("<|channel>thought\n" * is_open) + SAYS[form].format(ANSWER), ragged=True
    )
    assert ask(server, history) == (THOUGHT, ANSWER, [])


@both_forms
def test_drafts_cross_from_reasoning_into_a_demanded_call(served, script, form):
    script.say(THINKS[form] + CALLING[form])
    fields = {"messages": user(), "tools": CHAT_TOOLS, "tool_choice": "required"}
    first, again = (served(form).engine.generate(**fields) for _ in range(2))
    assert gist(first) == gist(again) == (THOUGHT, "", MADE[form], "tool_calls")
    assert again.usage.accepted_tokens > len(again.token_ids) / 3


@pytest.mark.parametrize(
    ("route", "fields", "level"),
    [
        ("chat/completions", {"reasoning_effort": "xhigh"}, "high"),
        ("responses", {"input": "Hi", "reasoning": {"effort": "minimal"}}, "low"),
        ("messages", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, "high"),
        ("messages", {}, "low"),
    ],
)
def test_each_apis_effort_reaches_harmonys_template(served, monkeypatch, route, fields, level):
    server, prompts = served("harmony"), []
    start = server.engine.client.submit
    monkeypatch.setattr(
        server.engine.client,
        "submit",
        lambda jobs, **more: prompts.append(jobs[0].prompt) or start(jobs, **more),
    )
    conversation = {} if "input" in fields else {"messages": user()}
    server.post(f"/v1/{route}", conversation | {"max_tokens": 1, **fields}).raise_for_status()
    assert f"effort {level}<|end|>" in server.engine.processor.codec.decode(prompts[0].tokens)
