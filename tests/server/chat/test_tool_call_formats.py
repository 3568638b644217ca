"""What holds in every form of call: markers inside values, strict schemas, tool_choice, budgets and stop strings."""

import json
import random
from functools import cache
from itertools import product

import jsonschema
import numpy as np
import pytest

import scripted
from infc.errors import RequestError
from infc.runtime.generation.request_state import RequestState
from infc.runtime.requests.outputs import Completion
from infc.runtime.requests.request import Request
from made_up_templates import LAYOUTS, made_up
from short_templates import ARGUMENTS, BARE, NAME, each_argument, each_call, template
from written_turns import (
    BARE_CALL,
    MARKER_KINDS,
    QUESTION,
    THOUGHT,
    TOOLS,
    TURNS,
    WORDS,
    Case,
    Model,
    Turn,
    model_for,
)

TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"
HERMES_CALL = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'


def xml(name="get_weather", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function={name}>\n{parameters}</function>"


@cache
def scripted_model(form, kind="added tokens"):
    return model_for(scripted.TEMPLATES[form], kind, TAGS, [xml(city="Köln"), HERMES_CALL])


def read(form, written, kind="added tokens", **fields):
    """It must not matter where the tokens are cut."""
    model, fields = scripted_model(form, kind), {"reasoning": False} | fields
    first, *others = (model.read(written + "<end>", cut, **fields) for cut in ("longest", "shortest", 0))
    assert others == [first, first]
    return first


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize("closer", ["", "\n</tool_call>"])
def test_a_function_with_no_tool_call_tag_before_it_is_a_call(kind, closer):
    written = f"Now.\n\n{xml(city='Rome')}{closer}\n{xml('get')}{closer}\n{xml(days=2)}{closer}"
    calls = [("get_weather", {"city": "Rome"}), BARE_CALL, ("get_weather", {"days": 2})]
    assert read("xml", written, kind) == Turn(None, "Now.", calls)


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}], ids=["free", "demanded"])
@pytest.mark.parametrize(
    "value", ["a\n</parameter>\nb", "</parameter>", "\n</parameter>\n\n", "a\n</function>\nb"]
)
def test_an_argument_may_hold_its_own_closing_tag(value, fields):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}}]
    written = f"<tool_call>\n{xml('f', a=value, b=3)}\n</tool_call>"
    assert read("xml", written, tools=tools, **fields).calls == [("f", {"a": value, "b": 3})]


def test_a_strict_argument_may_be_an_xml_file_with_the_same_tags():
    value = "<parameters>\n  <parameter>\n  </parameter>\n  <parameter>\n  </parameter>\n </parameters>"
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}, "required": ["a", "b"]}
    tools, written = [{"name": "f", "parameters": schema, "strict": True}], xml("f", a=value, b=value)
    assert read("xml", written, tools=tools).calls == [("f", {"a": value, "b": value})]
    # A model that would leave out the second is stopped at the tag, and not deep inside it.
    with pytest.raises(AssertionError, match="refuses b'/function>"):
        scripted_model("xml").answer(xml("f", a="x"), "shortest", tools=tools, reasoning=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [6, 7, 8, 9, 12, 14, 21, 22, 23, 29])
def test_a_strict_string_with_limits_can_be_written_and_ended_in_any_place(seed):
    """A long `maxLength` beside the rule against closing tags must stay within llguidance's limits."""
    case, model = made_up_case(seed)
    limits = {"minLength": 2, "maxLength": 4000}, {"pattern": "b+c"}, {"pattern": "^a|z$", "minLength": 3}, {}
    for limit, required in product(limits, ([], ["city", "code"])):
        properties = {name: {"type": "string"} | limit for name in ("city", "code")}
        tools = [
            {"name": "f", "parameters": {"properties": properties, "required": required}, "strict": True}
        ]
        written, expected = case.render(Turn(calls=[("f", {"city": "abc <é> </", "code": "abc\n<"})] * 2))
        assert model.read(written, 0, tools=tools, reasoning=False) == expected


def test_the_last_argument_may_hold_the_start_of_the_calls_end():
    value = "a\n</parameter>\n</function>\nb"
    assert read("xml", f"<tool_call>\n{xml(city=value)}\n</tool_call>").calls[0][1] == {"city": value}


def test_a_closing_tag_need_not_have_a_line_of_its_own():
    written = "<tool_call><function=get_weather><parameter=city>a</parameter><parameter=days>2</parameter></function>"
    assert read("xml", written + "</tool_call>").calls == [("get_weather", {"city": "a", "days": 2})]


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize(
    ("form", "call"), [("hermes", HERMES_CALL), ("xml", f"<tool_call>{xml('get')}</tool_call>")]
)
def test_two_calls_with_nothing_between_them_are_two_calls(form, call, kind):
    assert read(form, call * 2, kind).calls == [BARE_CALL] * 2


@pytest.mark.parametrize(
    "text",
    [
        "Write <tool_call> first, or `<tool_call>`.",
        f"Like this:\n```xml\n{HERMES_CALL}\n```\nSee?",
        'A JSON answer: {"name": "get", "arguments": {}}',
    ],
)
def test_a_call_that_is_only_mentioned_stays_text(text):
    assert read("hermes", text) == Turn(None, text)
    assert read("hermes", f"{text} {HERMES_CALL}") == Turn(None, text, [BARE_CALL])


def test_a_call_in_a_code_block_counts_if_nothing_was_said_before():
    assert read("hermes", f"```xml\n{HERMES_CALL}").calls == [BARE_CALL]


def test_the_spelling_of_a_control_token_begins_no_call():
    spelled = HERMES_CALL.replace("<", "<\0")
    assert read("hermes", spelled, "control tokens") == Turn(None, HERMES_CALL)


def test_models_may_write_calls_as_they_are_known_to():
    call = '"name": "get", "parameters": {}}'
    llama = Model(scripted.TEMPLATES["llama"], controls=["<|python_tag|>"])
    for written in f"<|python_tag|>{{{call}; {{{call}", f'{{"type": "function", {call}\n{{{call}':
        assert llama.read(written + "<end>") == Turn(calls=[BARE_CALL] * 2)
    listed = '<tool_call>[{"name": "get", "arguments": {}}, {"name": "get", "arguments": {}}]</tool_call>'
    assert read("plain", listed).calls == [BARE_CALL] * 2


def test_a_json_answer_is_told_from_a_call_that_has_no_marker():
    model, schema = scripted_model("llama"), {"type": "object"}
    for text in '{"x": 1}', '{"name": "Bob", "parameters": {}}':
        assert model.read(text + "<end>", json_schema=schema) == Turn(None, text)
    assert model.read('{"name": "get", "parameters": {}}<end>', json_schema=schema).calls == [BARE_CALL]


def test_a_long_answer_is_never_read_twice(monkeypatch):
    """No scanner may keep more than a bounded text, whatever the model repeats."""
    from infc.runtime.chat.parsing import scanner

    scripted_model("xml").prompt()
    lengths, search = [], scanner._earliest
    monkeypatch.setattr(scanner, "_earliest", lambda *given: lengths.append(len(given[1])) or search(*given))
    filler = " " * 600 + "<" * 600 + "</parameter>\n" * 50
    written = f"{filler}</think>{filler}\n<tool_call>\n{xml(city=filler, days='1' * 600)}\n</tool_call><end>"
    assert scripted_model("xml").read(written, "shortest").calls[0][1]["city"] == filler
    assert max(lengths) < 300


@cache
def made_up_case(seed):
    template = made_up(seed)
    case = Case(template.source, template.markers)
    return case, case.model(MARKER_KINDS[(seed + seed // len(LAYOUTS)) % 3])


def at_random(model, seed, begun="", **fields):
    """An answer that begins as given, as far as it may, and then has any tokens that are allowed."""
    job = RequestState(
        Request.parse({"messages": QUESTION, "max_tokens": 2000} | fields), model.setting, True
    )
    [generation], rng, rest = job.choices, random.Random(seed), begun.encode()
    size = model.codec.tokenizer.get_vocab_size()
    while True:
        mask = generation.sampling_at(len(generation.tokens)).mask
        allowed = (
            np.ones(size) if mask is None else np.unpackbits(mask.view(np.uint8), bitorder="little")[:size]
        )
        wanted = [token for token in model.next_tokens(rest) if allowed[token]]
        token = wanted[0] if wanted else int(rng.choice(np.flatnonzero(allowed).tolist()))
        rest = rest[len(model.codec.token_bytes(token)) :] if wanted else rest
        job.pending_outputs.append(generation.append(token, None))
        if generation.is_finished:
            return Completion.fold(None, job.pending_outputs)


STRICT = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 3},
        "kind": {"type": ["string", "null"], "enum": ["a", "b c", None]},
        "size": {"type": "integer", "minimum": 1, "maximum": 30},
        "flag": {"type": "boolean"},
        "short": {"type": "string", "minLength": 1, "maxLength": 4},
        "some": {"type": "array", "items": {"$ref": "#/properties/code"}, "maxItems": 2},
        "twig": {"type": "object", "properties": {"a": {"const": "x"}}, "additionalProperties": False},
    },
    "required": ["size", "short"],
    "additionalProperties": False,
}
every_layout = pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.slow] * (seed not in (7, 11)))
        for seed in range(3 * len(LAYOUTS))
    ],
)


@every_layout
def test_a_strict_call_fits_its_schema_whatever_the_model_wants(seed):
    fields = {"tools": [{"name": "f", "parameters": STRICT, "strict": True}], "reasoning": False}
    for attempt in range(6):
        whole = at_random(
            made_up_case(seed)[1], attempt, tool_choice={"type": "function", "name": "f"}, **fields
        )
        [call] = whole.tool_calls
        assert (whole.text, whole.finish_reason) == ("", "tool_calls")
        jsonschema.validate(json.loads(call.arguments), STRICT)


@every_layout
def test_budgets_stop_strings_schemas_and_none_work_in_every_format(seed):
    case, model = made_up_case(seed)
    (with_calls, _), (with_words, _) = case.turns[0], case.turns[4]
    assert model.read(with_words, 1, reasoning=True, stop=["It is", "so"]) == Turn(
        THOUGHT, WORDS.partition("so")[0]
    )
    cut = at_random(model, 0, with_words, reasoning=True, reasoning_budget=3, max_tokens=90)
    assert THOUGHT.startswith(cut.reasoning or "") and cut.reasoning != THOUGHT and cut.text
    forbidden = at_random(
        model, 0, with_calls, reasoning=True, tools=TOOLS, tool_choice="none", max_tokens=150
    )
    assert (forbidden.reasoning, forbidden.tool_calls) == (THOUGHT, None) and forbidden.text.startswith(WORDS)
    as_json = with_words.replace(WORDS, '{"a": [1]}')
    assert model.read(as_json, 2, reasoning=True, json_schema={"type": "object"}) == Turn(
        THOUGHT, '{"a": [1]}'
    )
    assert model.read(with_words.replace(WORDS, "ab"), 3, reasoning=True, regex="[a-c]{2}") == Turn(
        THOUGHT, "ab"
    )


@every_layout
def test_the_next_turn_begins_with_the_tokens_of_this_one(seed):
    case, model = made_up_case(seed)
    written = case.turns[0][0]
    whole = model.answer(written, reasoning=True)
    # The made-up templates write an id as it is, and a model cannot know the one that its call will get.
    calls = [vars(call) | {"id": f"call0000{number}"} for number, call in enumerate(whole.tool_calls)]
    history = [
        *QUESTION,
        {"role": "assistant", "content": whole.text, "reasoning": whole.reasoning, "tool_calls": calls},
    ]
    history += [{"role": "tool", "tool_call_id": call["id"], "content": "R"} for call in calls]
    first, second = (
        model.setting.prompt(Request.parse({"messages": each, "tools": TOOLS, "reasoning": True})).tokens
        for each in (QUESTION, history)
    )
    expected = first + model.codec.encode(written, False)
    assert second[: len(expected)] == expected


@pytest.mark.slow
@pytest.mark.parametrize("form", ["hermes", "xml"])
def test_hundreds_of_tools_or_dozens_of_strict_ones_can_be_followed(form):
    many = [
        {"name": f"mcp__server__tool_{number}", "parameters": STRICT, "deferred": number > 0}
        for number in range(512)
    ]
    arguments = {"size": 3, "short": "a"}
    call = json.dumps({"name": many[31]["name"], "arguments": arguments})
    written = (
        f"<tool_call>\n{xml(many[31]['name'], **arguments) if form == 'xml' else call}\n</tool_call><end>"
    )
    for tools in many, [tool | {"strict": True} for tool in many[:64]]:
        assert scripted_model(form).read(written, tools=tools, reasoning=False).calls == [
            (many[31]["name"], arguments)
        ]


def test_a_strict_schema_that_tags_cannot_follow_is_refused_by_name():
    tools = [
        {"name": "f", "strict": True, "parameters": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}}
    ]
    with pytest.raises(RequestError, match="cannot have anyOf"):
        scripted_model("xml").answer("", tools=tools)


CDATA = "{{ '<![CDATA[' ~ v ~ ']]>' if v is string and ('<' in v or '\\n' in v) else v }}"
KIND = "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number else 'json' }}"
PUBLISHED = {
    "Apertus": template(
        "<|calls|>[" + each_call(f'{{"{NAME}": {{{{ "" + c.function.arguments }}}}}}', ", ") + "]<|/calls|>"
    ),
    "Command R+": template(
        "{{ '\\nAction:\\n```json\\n' }}["
        + each_call(f'{{"tool_name": "{NAME}", "parameters": {ARGUMENTS}}}', ",\n")
        + "]\n```"
    ),
    "Functionary 3.1": template(each_call(f"<function={NAME}>{ARGUMENTS}</function>")),
    "Kimi K2": template(each_call(f"<|call|>{{{{ c.id }}}}<|arguments|>{ARGUMENTS}<|/call|>")),
    "Kimi K3": template(
        "<|open|>tools<|sep|>"
        + each_call(
            f'<|open|>call tool="{NAME}" index="{{{{ loop.index }}}}"<|sep|>'
            + each_argument(
                f'<|open|>argument key="{{{{ k }}}}" type="{KIND}"<|sep|>{BARE}<|close|>argument<|sep|>'
            )
            + "<|close|>call<|sep|>"
        )
        + "<|close|>tools<|sep|>",
        text="{% if thinking %}<|open|>think<|sep|>{{ m.reasoning }}<|close|>think<|sep|>{% endif %}"
        "<|open|>response<|sep|>{{ m.content }}<|close|>response<|sep|>",
        prompt="<|open|>{{ 'think' if thinking else 'response' }}<|sep|>",
    ),
    "Llama 4": template(
        each_call(f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}'),
        text="{{ '<|python_start|>' if m.tool_calls }}{{ m.content }}{{ '<|python_end|>' if m.tool_calls }}",
    ),
    "Llama 4 in Python": template(
        "["
        + each_call(
            f"{NAME}(" + each_argument("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}") + ")", ", "
        )
        + "]"
    ),
    "MiniCPM": template(
        each_call(
            f'<function name="{NAME}">'
            + each_argument(f'<param name="{{{{ k }}}}">{CDATA}</param>')
            + "</function>",
            "\n",
        )
    ),
    "OLMo 3": template(
        "<function_calls>"
        + each_call(
            f"{NAME}(" + each_argument("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}") + ")", "\n"
        )
        + "</function_calls>"
    ),
    "Solar": template(
        each_call(f"<|tool_calls|>{{{{ c.id }}}}<|name|>{NAME}<|args|>{ARGUMENTS}<|/tool_call|>"),
        text="{% if m.reasoning %}<|think|>{{ m.reasoning }}<|end|><|turn|>assistant\n{% endif %}"
        "{% if m.content %}<|content|>{{ m.content }}{% endif %}",
    ),
    "text last": template(
        text=each_call(f"<call={NAME}>" + each_argument(f"<is={{{{ k }}}}>{BARE}</is>") + "</call>", "\n")
        + "{% if m.content %}<say>{{ m.content }}</say>{% endif %}"
    ),
    "escaped XML": template(
        each_call(
            f'<call tool="{NAME}"' + each_argument(f' {{{{ k }}}}="{BARE[:3]}({BARE[3:-3]}) | e }}}}"') + "/>"
        )
    ),
    "lines": template(
        each_call(f"<call>{NAME}\n" + each_argument("{{ k }}: {{ v | tojson }}{{ '\\n' }}") + "</call>")
    ),
    "words": template(
        each_call(f"{{{{ '\\n' }}}}Action: {NAME}\nAction Input: {ARGUMENTS}"),
        text="{% if m.reasoning %}Thought: {{ m.reasoning }}\nAnswer: {% endif %}{{ m.content }}",
    ),
}
"""Short templates in the manner of published ones, with what is unusual about each."""


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_unusual_formats_read_back(name):
    case = Case(PUBLISHED[name], named_ids=name == "Kimi K2")
    assert [(turn.text, turn.calls) for _, turn in case.turns] == [(turn.text, turn.calls) for turn in TURNS]
    for kind in MARKER_KINDS:
        case.check(kind, cuts=[0])
        case.check_by_schema(kind)


HISTORY = [
    *QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a", "name": "get_weather", "arguments": {"city": "R"}}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Sun"},
]


def test_a_template_that_lists_no_tools_gets_a_manual_for_its_own_calls():
    markers = ["<|call|>", "<|is|>"]
    model = Model(template(each_call(f"<|call|>{NAME}<|is|>{ARGUMENTS}"), tools=""), controls=markers)
    tokens = model.setting.prompt(Request.parse({"messages": QUESTION, "tools": TOOLS})).tokens
    prompt = model.codec.decode(tokens)
    assert (
        json.dumps(TOOLS[1]) in prompt
        and "<|call|>the_functions_name<|is|>{" in prompt
        and "tool_call" not in prompt
    )
    assert model.codec.added_tokens["<|call|>"] in tokens


def test_a_call_whose_template_writes_only_its_id_gets_one_with_its_name():
    assert "<|call|>functions.get_weather:0<|arguments|>" in Model(PUBLISHED["Kimi K2"]).prompt(
        HISTORY, tools=TOOLS
    )


@pytest.mark.parametrize(
    ("tools", "tokens", "written"),
    [
        (
            "{{ tools }} Use <|tool_call|>.",
            [],
            '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "R"}}]',
        ),
        (
            "<|tool_list_start|>{{ tools }}<|tool_list_end|>",
            [],
            '<|tool_call_start|>[get_weather(city="R")]<|tool_call_end|>',
        ),
        (
            "{{ messages[0].tools }}",
            ["<|tool_call|>", "<|/tool_call|>"],
            '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "R"}}]<|/tool_call|>',
        ),
    ],
    ids=["Granite 3", "LFM2", "Phi-4"],
)
def test_a_template_that_writes_no_calls_keeps_its_models_format(tools, tokens, written):
    model = Model(template(tools=tools), controls=tokens)
    prompt = model.prompt(HISTORY, tools=TOOLS)
    assert (
        f"{written}<end><|turn|>tool\nSun" in prompt
        and prompt.count("How many.") == 1
        and "<tools>" not in prompt
    )
    assert model.read(written + "<end>").calls == [("get_weather", {"city": "R"})]


def test_granite_may_write_its_marker_as_plain_text_and_is_led_to_name_the_tool_first():
    model = Model(template(tools="{{ tools }}"), controls=["<|tool_call|>"])
    assert model.read('<tool_call>[{"name": "get", "arguments": {}}]<end>').calls == [BARE_CALL]
    with pytest.raises(AssertionError, match="refuses b'arguments"):
        model.read('<tool_call>[{"arguments": {}, "name": "get"}]<end>')


@pytest.mark.parametrize(
    "source",
    [
        template(),
        template(each_call(f"<call>{NAME} " + each_argument("{{ v }} ") + "</call>"), tools=""),
        template(each_call(f"<call>{NAME}" + each_argument("<{{ k }}>{{ v | string | upper }}") + "</call>")),
        template("{{ raise_exception('Not like that.') }}", tools=""),
    ],
    ids=["no calls", "no keys", "changed values", "failing"],
)
def test_tools_are_refused_where_the_models_format_cannot_be_derived(source):
    model = Model(source)
    with pytest.raises(RequestError, match="tools are not supported"):
        model.prompt(tools=TOOLS)
    assert model.read("Hello<end>", tools=[]) == Turn(None, "Hello")


@pytest.mark.parametrize(
    ("text", "prompt", "written"),
    [
        ("{{ m.content.split('[/muse]')[-1] }}", "", f"[muse]{THOUGHT}[/muse]"),
        ("{{ m.content }}", "<muse>{{ '' if enable_thinking else '</muse>' }}", f"{THOUGHT}</muse>"),
        ("{{ m.content }}", "{{ '' if enable_thinking else '<on></off>' }}", f"<on>{THOUGHT}</off>"),
    ],
    ids=["cut", "closed", "empty"],
)
def test_reasoning_that_a_template_never_writes_is_found_by_how_it_is_left_out(text, prompt, written):
    model = Model(template(text=text, prompt=prompt, tools=""))
    assert model.read(f"{written}{WORDS}<end>", reasoning=True, tools=[]) == Turn(THOUGHT, WORDS)


def test_a_marker_that_closes_the_text_is_text_if_more_follows():
    model = Model(template(text="<say>{{ m.content }}</say>", tools=""))
    assert model.read("<say>Write </say> last.</say>\n<end>", tools=[]).text == "Write </say> last."


def test_a_token_that_closes_only_the_text_does_not_end_the_turn():
    from infc.compiler.frontend.chat_templates import end_of_turn_tokens

    source = PUBLISHED["Kimi K3"]
    tokenizer = Model(source, controls=["<|open|>", "<|sep|>", "<|close|>"]).codec.tokenizer
    assert end_of_turn_tokens({"default": source}, {}, tokenizer) == {tokenizer.token_to_id("<end>")}


@pytest.mark.parametrize(("asked", "level"), [("none", "none"), ("low", "high"), ("max", "high")])
def test_a_template_gets_the_nearest_effort_that_it_takes(asked, level):
    check = "{{ raise_exception('No.') if reasoning_effort and reasoning_effort not in ['none', 'high'] }}"
    assert Model(template(tools=check)).setting.prompt_builder.chat_format.effort(asked) == {
        "reasoning_effort": level
    }
