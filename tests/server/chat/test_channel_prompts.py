"""How a conversation reaches Gemma's templates and gpt-oss's, and where its checkpoints fall."""

import pytest

from channel_forms import NEXT, TEMPLATES, setting, tool_turns
from infc.runtime.chat.rendering.builder import PromptBuilder
from infc.runtime.requests.request import Request
from scripted import CHAT_TOOLS, user


def prompt_of(form, messages, **fields):
    tokens = setting(form).prompt(Request.parse({"messages": messages, **fields})).tokens
    return setting(form).codec.decode(tokens)


GEMMA_CALLS = (
    "<|tool_call>call:weather{days:1}<tool_call|><|tool_call>call:clock{}<tool_call|>"
    "<|tool_response>R0<tool_response|><|tool_response>R1<tool_response|>"
)


@pytest.mark.parametrize(
    ("form", "ending"),
    [
        (
            "harmony",
            f"Q{NEXT}<|channel|>analysis<|message|>Hm.\n\nWait.{NEXT} to=functions.weather<|channel|>commentary json"
            f'<|message|>{{"days": 1}}<|call|><|start|>functions.weather<|message|>R0{NEXT} to=functions.clock'
            f"<|channel|>commentary json<|message|>{{}}<|call|><|start|>functions.clock<|message|>R1{NEXT}",
        ),
        ("gemma-4", f"Q<turn|><|turn>model\n<|channel>thought\nHm.\n<channel|>Wait.{GEMMA_CALLS}"),
        ("early gemma-4", f"Q<turn|><|turn>model\n<|channel>thought\nHm.\n\nWait.\n<channel|>{GEMMA_CALLS}"),
        (
            "gemma-3",
            "</tool_call><end>user:<tool_response>\nR0\n</tool_response>\n"
            "<tool_response>\nR1\n</tool_response><end>assistant:",
        ),
    ],
    ids=["harmony", "gemma-4", "early gemma-4", "gemma-3"],
)
def test_earlier_reasoning_words_calls_and_results_keep_their_order(form, ending):
    assert prompt_of(form, tool_turns(), tools=CHAT_TOOLS).endswith(ending)


def test_a_system_message_alone_reaches_a_template_that_needs_a_user():
    assert prompt_of("gemma-3", [{"role": "system", "content": "Rhyme."}]) == "user:Rhyme.\n\n<end>assistant:"


SYSTEM = [{"role": "developer", "content": "Q is<end> a letter."}]
BEGUN = {"role": "assistant", "content": "Yes,"}


@pytest.mark.parametrize(
    ("form", "messages", "fields", "system_ends", "rest"),
    [
        ("hermes", SYSTEM + user("Q"), {}, "letter.", "<end>assistant:\n"),
        ("hermes", user(), {}, None, "<end>assistant:\n"),
        (
            "hermes",
            [*SYSTEM, *user(), BEGUN],
            {"continue_final_message": True},
            "letter.",
            "<end>assistant:\nYes,",
        ),
        ("xml", tool_turns(), {"tools": CHAT_TOOLS}, "}}}}]", "<end>assistant:\n<think>\n"),
        ("xml", user(), {"reasoning": False}, None, "<end>assistant:\n<think>\n\n</think>\n\n"),
        ("harmony", SYSTEM + tool_turns(), {"tools": CHAT_TOOLS}, "letter.", NEXT),
        ("gemma-4", tool_turns(), {"reasoning": True}, None, "<tool_response|><|channel>thought\n"),
        ("gemma-3", SYSTEM + user(), {}, "letter.", "<end>assistant:"),
    ],
)
def test_checkpoints_follow_the_system_prompt_and_precede_the_last_header(
    form, messages, fields, system_ends, rest
):
    codec, request = setting(form).codec, Request.parse({"messages": messages, **fields})
    prompt, plain = (
        PromptBuilder(codec, True).prompt(request, 4096),
        PromptBuilder(codec).prompt(request, 4096),
    )
    *first, last = prompt.checkpoints
    assert (plain.tokens, plain.checkpoints) == (prompt.tokens, ())
    assert codec.decode(prompt.tokens[last:]) == rest
    assert [codec.decode(prompt.tokens[:count]).endswith(system_ends) for count in first] == [True] * bool(
        system_ends
    )


def test_a_template_that_refuses_the_probes_only_loses_its_checkpoints(monkeypatch):
    picky = "{% if messages[-1].content != 'Hello' %}{{ raise_exception('No.') }}{% endif %}{{ messages | length }}"
    monkeypatch.setitem(TEMPLATES, "picky", picky)
    prompt = PromptBuilder(setting("picky").codec, True).prompt(
        Request(messages=[*SYSTEM, BEGUN, *user()]), 4096
    )
    assert prompt.tokens and prompt.checkpoints == ()
