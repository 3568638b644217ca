"""A toy chat model that says what a test tells it to, behind a real engine and server.

The script only adds to the logits, so the kernels, grammars and drafts all do their usual work.
"""

import asyncio
import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import anthropic
import numpy as np
import openai
import pytest

import infc
import support
from infc.runtime.generation.request_state import ChoiceState
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.launcher import bind, serve

CONTEXT = 4096
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
CONTROLS = [
    *("<s>", "</s>", "<end>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"),
    *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
]
FRAMES = [
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|tool_response>", "<tool_response|>"),
]
"""gpt-oss's and Gemma 4's control tokens."""
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END = "<end>"

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "code": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
SCHEMAS = {"weather": WEATHER, "clock": {"type": "object", "properties": {}}}
CALLS = [("weather", {"city": 'Köln "am" Rhein}\n', "code": "007", "days": 30}), ("clock", {})]
CHAT_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": own}} for name, own in SCHEMAS.items()
]
MESSAGES_TOOLS = [{"name": name, "input_schema": own} for name, own in SCHEMAS.items()]
RESPONSES_TOOLS = [{"type": "function", "name": name, "parameters": own} for name, own in SCHEMAS.items()]


def _dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _xml(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


_HERMES = "\n".join(
    f"<tool_call>\n{_dumps({'name': name, 'arguments': own})}\n</tool_call>" for name, own in CALLS
)
WRITTEN_CALLS = {
    "hermes": _HERMES,
    "xml": "\n".join(_xml(*call) for call in CALLS),
    "llama": "; ".join(_dumps({"name": name, "parameters": own}) for name, own in CALLS),
    "mistral": "[TOOL_CALLS]" + _dumps([{"name": name, "arguments": own} for name, own in CALLS]),
    "mistral-named": "".join(f"[TOOL_CALLS]{name}[ARGS]{_dumps(own)}" for name, own in CALLS),
    "plain": _HERMES,
}
"""`CALLS`, as a model of each form writes them."""
THOUGHT, ANSWER = "Is 1 < 2? Stop and think.", "Yes: 1 < 2, 我想 😀. Stop here."
REASONED = f"<think>\n{THOUGHT}\n</think>\n\n"

_TOOLS = "{% if tools %}tools: {{ tools | tojson }}<end>{% endif %}"
_THINKING = "{% if m.reasoning %}<think>\n{{ '' }}{{ m.reasoning }}\n</think>\n\n{% endif %}"
_BETWEEN = "{% if m.content or not loop.first %}{{ '\\n' }}{% endif %}"
_ONLY_FIRST_SYSTEM = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('No.') }}{% endif %}"
_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('Nine letters, please.') }}{% endif %}"


def _template(call, before="", opening="", closing="", tools=_TOOLS):
    calls = f"{{% if m.tool_calls %}}{opening}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{closing}{{% endif %}}"
    return (
        f"{{{{ bos_token }}}}{tools}{{% for m in messages %}}{{{{ m.role }}}}:\n{before}{{{{ m.content }}}}{calls}<end>"
        "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
    )


_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_OBJECT = '{"name": "' + _NAME + '", "arguments": ' + _ARGUMENTS + "}"
TEMPLATES = {
    "hermes": _template(f"{_BETWEEN}<tool_call>\n{_OBJECT}\n</tool_call>", _THINKING),
    "xml": _template(
        f"{_BETWEEN}<tool_call>\n<function={_NAME}>\n{{% for key, value in c.function.arguments.items() %}}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        _ONLY_FIRST_SYSTEM + _THINKING,
    )
    + "{% if add_generation_prompt %}<think>\n"
    + "{% if enable_thinking is false %}{{ '\\n' }}</think>\n\n{% endif %}{% endif %}",
    "llama": _template(
        "{% if not loop.first %}{{ raise_exception('One call at a time.') }}{% endif %}"
        + "{{ '' }}"
        + _OBJECT.replace('"arguments"', '"parameters"')
    ),
    "mistral": _template(_SHORT_ID + _OBJECT + "{{ '' if loop.last else ', ' }}", "", "[TOOL_CALLS][", "]"),
    "mistral-named": _template(f"{_SHORT_ID}[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}"),
    "plain": _template("", tools=""),
}


def make_tokenizer(scripts, controls):
    """A token for each byte, and for every short run of bytes in the scripts. A prompt is only single bytes."""
    import tokenizers

    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = dict.fromkeys(sorted(splitter.alphabet()))
    for script in scripts:
        [(text, _)] = splitter.pre_tokenize_str(script)
        pieces |= dict.fromkeys(text[at : at + size] for at in range(len(text)) for size in range(2, 6))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in MARKERS])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", len(pieces))]
    )
    return tokenizer


def save_checkpoint(folder, tokenizer=None, sizes=None):
    import transformers

    scripts = REASONED + ANSWER, *(f"{ANSWER}\n{calls}" for calls in WRITTEN_CALLS.values())
    tokenizer = tokenizer or make_tokenizer(scripts, CONTROLS)
    ids = {"bos_token_id": tokenizer.token_to_id("<s>"), "eos_token_id": tokenizer.token_to_id("</s>")}
    sizes = {
        "vocab_size": tokenizer.get_vocab_size() + 3,
        "num_hidden_layers": 1,
        "max_position_embeddings": CONTEXT,
    } | (sizes or {})
    support.random_model("llama", support.GROUPED | sizes | ids).save_pretrained(folder)
    advice = {"do_sample": True, "temperature": 0.7, "top_k": 40, "top_p": 0.95}
    (folder / "generation_config.json").write_text(json.dumps(ids | advice))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATES["hermes"]
    ).save_pretrained(folder)


class Script:
    """What the model wants to say. With `ragged`, the noise chooses how it is cut into tokens."""

    def __init__(self):
        self.text, self.ragged, self._vocabulary = None, False, {}

    def say(self, text, ragged=False):
        self.text, self.ragged = text + END, ragged

    def install(self, patch):
        begin, at, describe = (
            ChoiceState.__init__,
            ChoiceState.sampling_at,
            ChoiceState._update_sampling_needs,
        )

        def scripted_begin(generation, job, index, setting, grammar):
            generation.script, generation.ragged = self.text, self.ragged
            generation.wanted = setting.codec.encode(self.text, False) if self.text else []
            begin(generation, job, index, setting, grammar)

        def scripted_describe(generation):
            describe(generation)
            generation.num_adjusted += 8 * bool(generation.script)
            generation.needs_last_token |= generation.ragged

        def scripted_at(generation, position, drafts=()):
            how, first = at(generation, position, drafts), generation.prompt_length
            if not generation.script:
                return how
            wanted = generation.wanted[position - first :][:1]
            if generation.ragged:
                wanted = self._beginnings(generation, [*generation.tokens[first:], *drafts])
            columns = (
                np.array(wanted, np.int32),
                *(np.full(len(wanted), value, np.float32) for value in (1, 1e4)),
            )
            how = how._replace(adjusted=columns[0], penalties=columns[1], biases=columns[2])
            return how._replace(temperature=50.0, top_k=0, top_p=1.0) if generation.ragged else how

        patch.setattr(ChoiceState, "__init__", scripted_begin)
        patch.setattr(ChoiceState, "sampling_at", scripted_at)
        patch.setattr(ChoiceState, "_update_sampling_needs", scripted_describe)

    def _beginnings(self, generation, said):
        codec = generation._codec
        if not self._vocabulary:
            self._vocabulary = {codec.token_bytes(id): id for id in range(codec.tokenizer.get_vocab_size())}
        rest = generation.script.encode()[sum(len(codec.token_bytes(token)) for token in said) :]
        controls = codec.control_tokens
        whole = [id for text, id in controls.items() if rest.startswith(text.encode())]
        runs = (rest[:size] for size in range(1, min(len(rest), 12) + 1))
        before_control = min(rest.find(text.encode()) % (len(rest) + 1) for text in controls)
        return whole or [
            self._vocabulary[run] for run in runs if run in self._vocabulary and len(run) <= before_control
        ]


@dataclass
class Served:
    engine: infc.Engine
    url: str
    openai: openai.OpenAI
    anthropic: anthropic.Anthropic
    http: object
    fault: Exception | None = None

    def post(self, route, body, **options):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.http.post(route, content=data, **options)

    def prompt_of(self, **body):
        """The text that a chat request gives the model."""
        tokens = self.post("/tokenize", body).raise_for_status().json()["tokens"]
        return self.post("/detokenize", {"tokens": tokens}).json()["prompt"]

    def wait_until_idle(self):
        support.wait_until(lambda: not (now := self.engine.statistics()).pages_in_use and not now.waiting)


@contextmanager
def serving(artifact, settings=None, **options):
    """A server on a thread of this process, with the official clients."""
    ready, loop = threading.Event(), asyncio.new_event_loop()
    with bind("127.0.0.1", 0) as listener, infc.Engine(artifact, **{"threads": 1, **options}) as engine:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        common = {"api_key": "none", "max_retries": 0, "timeout": 60}
        served = Served(
            engine,
            url,
            openai.OpenAI(
                base_url=url + "/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **common
            ),
            anthropic.Anthropic(
                base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **common
            ),
            openai.DefaultHttpxClient(base_url=url, trust_env=False, timeout=60),
        )
        task = loop.create_task(serve(engine, listener, ready.set, settings or ServerConfig()))

        def run():
            try:
                with suppress(asyncio.CancelledError):
                    loop.run_until_complete(task)
            except Exception as error:
                served.fault = error
            ready.set()

        (thread := threading.Thread(target=run, daemon=True)).start()
        try:
            assert ready.wait(60) and not served.fault
            yield served
        finally:
            for client in served.openai, served.anthropic, served.http:
                client.close()
            if not engine.client.health().stopped:
                loop.call_soon_threadsafe(task.cancel)
            thread.join(60)
            loop.close()


@contextmanager
def server_process(*arguments, **options):
    command = [sys.executable, "-m", "infc", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=support.ROOT, **options) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(
                base_url=url + "/v1", api_key="none", max_retries=0, http_client=http
            ) as client:
                yield process, client
        finally:
            process.kill()


def conforms(model):
    """The SDKs build their objects without checking them, so this does."""
    type(model).model_validate(model.to_dict(warnings=False))
    return model


def user(text="Hello"):
    return [{"role": "user", "content": text}]


every_form = pytest.mark.parametrize("form", TEMPLATES)
