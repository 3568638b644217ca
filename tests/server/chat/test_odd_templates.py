"""Templates that take their tools in a way of their own, and forms of call that are hard or impossible to read."""

import pytest

from infc.errors import RequestError
from infc.tokenizer.chat_template import ChatTemplate
from short_templates import ARGUMENTS, BARE, NAME, each_argument, each_call, template
from written_turns import BARE_CALL, QUESTION, RICH_CALL, TOOLS, WORDS, Case, Model, Turn

CALLS = each_call(f"<do>{NAME}:{ARGUMENTS}</do>")
ID = "{{ c.id }}"


@pytest.mark.parametrize(
    "tools",
    [
        "{% for tool in tools or [] %}{{ tool.name + ' does: ' + tool.description }}{% endfor %}",
        "{{ 'On ' + datetime + ', use ' + functions }}",
    ],
    ids=["flat", "as text"],
)
def test_a_template_gets_its_tools_in_the_shape_that_it_needs(tools):
    source = template(CALLS, tools)
    model = Model(source)
    prompt = model.prompt(tools=TOOLS)
    assert prompt.count("Gets.") == 2 and "You can call" not in prompt
    assert model.read("<do>get:{}</do><end>").calls == [BARE_CALL]
    # The compiler tries a template with nothing but a question.
    assert "Well?" in ChatTemplate(source, {}).render(QUESTION)


@pytest.mark.parametrize(("use", "text"), [("tools | length", "0"), ("'Use ' + functions", "Use []")])
def test_a_template_gets_tool_variables_that_it_needs_only_after_a_result(use, text):
    source = "{% for m in messages %}{{ " + use + " if m.role == 'tool' else tools is none }} {% endfor %}"
    chat = ChatTemplate(source, {})
    assert chat.render(QUESTION) == "True "
    assert chat.render([*QUESTION, {"role": "tool", "content": "Snow."}]) == f"False {text} "
    assert chat.render(QUESTION) == "True "


def test_earlier_calls_are_kept_where_a_template_writes_them_only_with_tools():
    call = {"role": "assistant", "tool_calls": [{"id": "a", "name": "get", "arguments": {"at": "Oslo"}}]}
    messages = [*QUESTION, call, {"role": "tool", "tool_call_id": "a", "content": "Snow."}]
    model = Model(template(f"{{% if tools %}}{CALLS}{{% endif %}}"))
    assert '<do>get:{"at": "Oslo"}</do>' in model.prompt(messages, tools=TOOLS)
    assert "Oslo" in model.prompt(messages).partition("Snow.")[0]


def test_reasoning_reaches_a_template_that_calls_it_thoughts():
    model = Model(template(text="<hm>{{ m.thoughts }}</hm>{{ m.content }}"))
    answer = {"role": "assistant", "content": "Yes.", "reasoning": "Let me see."}
    assert "<hm>Let me see.</hm>Yes." in model.prompt([*QUESTION, answer, *QUESTION])


def test_instructions_after_every_conversation_are_no_part_of_a_call():
    source = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}"
        f"{{% if m.tool_calls %}}{CALLS}{{% else %}}<end>{{% endif %}}{{% endfor %}}"
        "<|turn|>system:Be brief.<end>{{ '<|turn|>assistant:' if add_generation_prompt }}"
    )
    model = Model(source, controls=["<|turn|>"])
    assert model.read("Now.<do>get:{}</do><end>") == Turn(None, "Now.", [BARE_CALL])
    with pytest.raises(AssertionError, match="the grammar refuses"):
        model.read("<do>get:{}</do><|turn|>system:Be brief.<end>")


READABLE = {
    "deep indentation": each_call(
        f"<do>{NAME}:{{{{ c.function.arguments | tojson(indent=4) | indent(8) }}}}</do>"
    ),
    "a line's end after a key": each_call(
        f"<do>{NAME}:" + each_argument(f"<arg>{{{{ k ~ '\\n' }}}}{BARE}</arg>") + "</do>"
    ),
    "a name that ends the call": each_call(f"<do>{ARGUMENTS}{NAME}", "\n"),
}


@pytest.mark.parametrize("name", READABLE)
def test_an_awkward_format_reads_back(name):
    case = Case(template(READABLE[name]))
    written, expected = case.render(turn := Turn(None, WORDS, [BARE_CALL, RICH_CALL]))
    assert case.model("added tokens").read(written, "shortest") == expected == turn


NESTED = (
    "{% if v is mapping %}{% for i in v %}<|at|><{{ i }}>{{ v[i] }}{% endfor %}{% else %}{{ v }}{% endif %}"
)
UNREADABLE = {
    "an id that runs into the text": each_call(f"{ID}={NAME} {ARGUMENTS}</do>"),
    "an id that runs into a word": each_call(f"<do>{NAME}{ARGUMENTS}{ID}next "),
    "a list that looks like more arguments": each_call(
        f"<do>{NAME}:" + each_argument(f"{{{{ k }}}},{BARE}, ") + "</do>"
    ),
    "control tokens inside values": each_call(
        f"<do>{NAME}:" + each_argument(f"<arg {{{{ k }}}}>{NESTED}</arg>") + "</do>"
    ),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_format_that_would_be_misread_is_refused_and_plain_chat_still_works(name):
    model = Model(template(UNREADABLE[name]), controls=["<|at|>"])
    with pytest.raises(RequestError, match="tools are not supported for this model"):
        model.prompt(tools=TOOLS)
    assert model.read(WORDS + "<end>", tools=[]) == Turn(None, WORDS)
