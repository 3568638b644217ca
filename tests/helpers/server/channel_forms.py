"""Gemma's forms and gpt-oss's.

The templates are short ones in the real forms. What a model writes follows Google's and OpenAI's descriptions of them.
"""

import json
from functools import cache
from types import SimpleNamespace

import scripted
from infc.runtime.generation.input_processor import InputProcessor
from infc.tokenizer.codec import TextCodec
from scripted import ANSWER, CALLS, THOUGHT, user

Q = '<|"|>'
HARMONY = (
    "<|start|>system<|message|>effort {{ reasoning_effort or 'medium' }}<|end|>"
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('One or the other.') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ m.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def gemma_4(results, stays_open):
    """Its words come after a message's calls and their results, and the turn goes on after results."""
    return (
        "{% if tools %}<|turn>system\n{{ tools | tojson }}<turn|>{% endif %}{% set turn = namespace(open=false) %}"
        "{% for m in messages if m.role != 'tool' %}"
        "{% if not turn.open %}<|turn>{{ m.role | replace('assistant', 'model') }}\n{% endif %}"
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
        "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
        "{% for key, value in c.function.arguments | dictsort %}{{ key }}:{% if value is string %}"
        + f"{Q}{{{{ value }}}}{Q}"
        + "{% else %}{{ value }}{% endif %}{{ '' if loop.last else ',' }}{% endfor %}}<tool_call|>{% endfor %}"
        + f"{{% for r in {results} %}}<|tool_response>{{{{ r.content or r.response }}}}<tool_response|>{{% endfor %}}"
        + f"{{{{ m.content }}}}{{% set turn.open = m.tool_calls and not m.content or {stays_open} %}}"
        + "{% if not turn.open %}<turn|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{% if not turn.open %}<|turn>model\n"
        "{% elif enable_thinking %}<|channel>thought\n{% endif %}{% endif %}"
    )


_RESULTS = "messages if r.role == 'tool' and r.tool_call_id in m.tool_calls | map(attribute='id') | list"
TEMPLATES = scripted.TEMPLATES | {
    "harmony": HARMONY,
    "gemma-4": gemma_4(_RESULTS, "loop.nextitem and m.role == loop.nextitem.role == 'assistant'"),
    "early gemma-4": gemma_4("m.tool_responses", "false").replace(" if m.role != 'tool'", ""),
    "gemma-3": (
        "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages[1 if system else 0:] %}"
        "{% if (m.role == 'user') == (loop.index is even) %}{{ raise_exception('Alternate.') }}{% endif %}"
        "{{ m.role }}:{{ system if loop.first }}{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    ),
}

NEXT = "<|end|><|start|>assistant"
ARGUMENTS = json.dumps(CALLS[0][1], ensure_ascii=False)
THINKS = {
    "harmony": f"<|channel|>analysis<|message|>{THOUGHT}{NEXT}",
    "gemma-4": f"<|channel>thought\n{THOUGHT}\n<channel|>",
}
SAYS = {"harmony": "<|channel|>final<|message|>{}<|return|>", "gemma-4": "{}<turn|>"}
CALLING = {
    "harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    "gemma-4": f"<|tool_call>call:weather{{city:{Q}{CALLS[0][1]['city']}{Q},code:{Q}007{Q},days:30}}<tool_call|>"
    "<|tool_call>call:clock{}<tool_call|><|tool_response>",
}
MADE = {"harmony": CALLS[:1], "gemma-4": CALLS}


@cache
def tokenizer():
    scripts = *THINKS.values(), *CALLING.values(), ANSWER
    return scripted.make_tokenizer(scripts, scripted.CONTROLS + scripted.FRAMES)


@cache
def setting(form):
    """All that an engine has for reading answers, with no model."""
    stops = [
        tokenizer().token_to_id(text) for text in ("<|return|>", "<|call|>", "<turn|>", "<|tool_response>")
    ]
    model = SimpleNamespace(special_tokens={}, stop_tokens=stops, vocabulary=tokenizer().get_vocab_size())
    program = SimpleNamespace(window=16, has_states=False)
    manifest, source = SimpleNamespace(model=model, program=program), tokenizer().to_str()
    texts = {"tokenizer.json": source, "chat_template.jinja": TEMPLATES[form]}
    return InputProcessor(TextCodec(SimpleNamespace(text=texts.get, manifest=manifest)), manifest, 4096, b"")


def tool_turns():
    calls = [
        {"id": name, "name": name, "arguments": own} for name, own in (("weather", {"days": 1}), CALLS[1])
    ]
    return [
        *user("Q"),
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": f"R{n}"} for n, call in enumerate(calls)),
    ]
