"""Turns as transformers renders them with any template, and a model without weights that writes them."""

import json
import random
import re
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import tokenizers

from infc.artifact.layout import RESPONSE_TEMPLATE
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.generation.request_state import RequestState
from infc.runtime.requests.outputs import Completion
from infc.runtime.requests.request import Request
from infc.tokenizer.codec import TextCodec

VOCABULARY, CONTEXT = 4096, 1 << 15
MARKER_KINDS = "control tokens", "added tokens", "plain text"
QUESTION = [{"role": "user", "content": "Well?"}]
THOUGHT, WORDS = "Is 1 < 2?\n\nIt is, 我想.", 'Yes: [1] < {2}, "so" 😀.\nNow.'
_STRING = {"type": "string", "description": "Text."}
SCHEMAS = {
    "get": {"type": "object", "properties": {}},
    "get_weather": {
        "type": "object",
        "properties": {
            "city": _STRING,
            "code": _STRING,
            "days": {"type": "integer", "description": "How many."},
            "exact": {"type": "boolean", "description": "Whether."},
            "filter": {"type": "object", "description": "Nested."},
            "hours": {"type": "array", "description": "When."},
        },
        "required": ["city"],
    },
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Gets.", "parameters": own}}
    for name, own in SCHEMAS.items()
]
RICH_CALL = (
    "get_weather",
    {
        "city": '\n  Köln "am" Rhein\'s }]) 😀\\n\n\ttwo \n',
        "code": "007",
        "days": -30,
        "exact": True,
        "filter": {"a": [1.5, None, {"b": "c'\" é"}], "d": {}},
        "hours": [False, "9", []],
    },
)
BARE_CALL, SHORT_CALL = ("get", {}), ("get_weather", {"city": "", "code": "true"})


@dataclass(frozen=True)
class Turn:
    reasoning: str | None = None
    text: str = ""
    calls: list = field(default_factory=list)


TURNS = (
    Turn(THOUGHT, WORDS, [RICH_CALL, BARE_CALL]),
    Turn(None, "", [BARE_CALL, SHORT_CALL]),
    Turn(THOUGHT, "", [RICH_CALL]),
    Turn(None, WORDS, [BARE_CALL]),
    Turn(THOUGHT, WORDS),
    Turn(None, WORDS),
)


class Model:
    """A template with a tokenizer that has a token for each byte, and for short runs of the bytes of `texts`."""

    def __init__(self, source, texts=(), controls=(), added=(), stops=("<end>",), response_template=None):
        splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pieces = dict.fromkeys(sorted(splitter.alphabet()))
        for text, _ in splitter.pre_tokenize_str("".join(texts)):
            pieces |= dict.fromkeys(text[at : at + size] for at in range(len(text)) for size in (2, 3, 5))
        pieces = [piece for piece in pieces if piece not in {*controls, *added, *stops}][: VOCABULARY - 200]
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [])
        )
        tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens([*stops, *controls])
        tokenizer.add_tokens(
            [tokenizers.AddedToken(text, normalized=False) for text in added if text not in stops]
        )
        model = SimpleNamespace(
            special_tokens={"bos_token": "", "eos_token": stops[0]},
            stop_tokens=tuple(map(tokenizer.token_to_id, stops)),
            vocabulary=VOCABULARY,
            max_context=CONTEXT,
        )
        manifest = SimpleNamespace(model=model, program=SimpleNamespace(window=0, has_states=False))
        files = {
            "tokenizer.json": tokenizer.to_str(),
            "chat_template.jinja": source,
            RESPONSE_TEMPLATE: json.dumps(response_template),
        }
        self.codec = TextCodec(SimpleNamespace(text=files.get, manifest=manifest))
        self.setting = InputProcessor(self.codec, manifest, CONTEXT, b"")
        self._tokens = {self.codec.token_bytes(id): id for id in range(tokenizer.get_vocab_size())}
        self._control = re.compile(b"|".join(re.escape(text.encode()) for text in self.codec.control_tokens))
        self._lengths = sorted(set(map(len, self._tokens)), reverse=True)

    def prompt(self, messages=QUESTION, **fields):
        return self.codec.decode(self.setting.prompt(Request.parse({"messages": messages, **fields})).tokens)

    def next_tokens(self, rest):
        """Those that begin the bytes, longest first. A NUL inside a control token's spelling makes it plain text."""
        if found := self._control.match(rest):
            return [self._tokens[found[0]]]
        end = found.start() if (found := self._control.search(rest[:99])) else len(rest)
        return [
            self._tokens[rest[:size]] for size in self._lengths if size <= end and rest[:size] in self._tokens
        ]

    def answer(self, written, cut="longest", **fields):
        """What infc makes of the text, every token of which the grammar must allow. `cut` may also be a seed."""
        job = RequestState(Request.parse({"messages": QUESTION, "tools": TOOLS} | fields), self.setting, True)
        [generation], rng, rest = job.choices, random.Random(cut), written.encode()
        while True:
            mask, tokens = generation.sampling_at(len(generation.tokens)).mask, self.next_tokens(rest)
            tokens = [
                each for each in tokens if mask is None or mask.view(np.uint32)[each // 32] >> each % 32 & 1
            ]
            if generation.grammar_state:
                generation.grammar_state.check()
            assert tokens, f"the grammar refuses {rest!r} in {written!r}"
            token = tokens[0] if cut == "longest" else tokens[-1] if cut == "shortest" else rng.choice(tokens)
            rest = rest[len(self.codec.token_bytes(token)) :].removeprefix(b"\0")
            guide = generation.grammar_state
            could_turn = not guide or not guide.has_fixed_mask or generation.parser.may_change_mask(token)
            job.pending_outputs.append(generation.append(token, None))
            assert could_turn or not generation.mask_changed
            if generation.is_finished:
                return Completion.fold(None, job.pending_outputs)

    def read(self, written, cut="longest", **fields):
        whole = self.answer(written, cut, **fields)
        calls = [(call.name, json.loads(call.arguments)) for call in whole.tool_calls or ()]
        assert whole.finish_reason == ("tool_calls" if calls else "stop")
        return Turn(whole.reasoning, whole.text, calls)


def model_for(source, kind, markers, texts, stops=("<end>",), **options):
    tokens = {"control tokens": {"controls": markers}, "added tokens": {"added": markers}}.get(kind, {})
    return Model(source, texts, stops=stops, **tokens, **options)


@cache
def _compiled(source):
    """By transformers. Two templates of the sample were written for llama.cpp, and need what only that allows."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source.replace("| map(attribute='function') |", "| list |"))
    template.environment.is_safe_attribute = lambda *_: True
    return template


def rendered(source, turn, stops=("<end>",), as_text=False, content="", named_ids=False):
    """The text that follows the prompt when transformers renders a turn, and as much of the turn as is in that.

    With `as_text`, the template gets the arguments as a string. `content` is what it gets for no text.
    """
    message = {"role": "assistant", "content": turn.text or content}
    if turn.reasoning:
        message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), turn.reasoning)
    if turn.calls:
        message["tool_calls"] = [
            {
                "id": f"functions.{name}:{number}" if named_ids else f"call0000{number}",
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": json.dumps(own, ensure_ascii=False) if as_text else own,
                },
            }
            for number, (name, own) in enumerate(turn.calls)
        ]
    variables = dict.fromkeys(("enable_thinking", "thinking"), bool(turn.reasoning))
    variables |= {"tools": TOOLS, "bos_token": "", "eos_token": stops[0]}
    prompt, whole = (
        _compiled(source)
        .render(messages=QUESTION + more, add_generation_prompt=not more, **variables)
        .rpartition("Well?")[2]
        for more in ([], [message])
    )
    shared = next(prompt[:end] for end in range(len(prompt), -1, -1) if whole.startswith(prompt[:end]))
    # A prompt may open or close reasoning that the template leaves out of an earlier turn.
    written = whole[len(shared if shared == prompt else re.sub("<[^>]*$", "", shared)) :]
    written = re.split("(?<=" + ")|(?<=".join(map(re.escape, stops)) + ")", written + stops[0])[0]
    if turn.reasoning and turn.reasoning not in written and prompt.rstrip().endswith("<think>"):
        gap = "\n\n" * prompt.endswith("\n")
        written = f"{turn.reasoning}</think>{gap}{written.removeprefix('</think>')}"
    reasoning = turn.reasoning if turn.reasoning and turn.reasoning in written else None
    return written, Turn(reasoning, turn.text * (turn.text in written), turn.calls)


ENDS_OF_TURNS = (
    *(
        "<|im_end|>",
        "<seed:eos>",
        "<|END_OF_TURN_TOKEN|>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "<turn|>",
    ),
    *("<|eot_id|>", "<|call|>", "<|return|>"),
)
TOKEN = re.compile(r"<\|[^<>]+>|<[^<>]+\|>|</?[a-z:_]+>|<\uff5c[^<>=]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]+\]")
"""What the real models have as single tokens."""


class Case:
    """A template, with each turn as it writes it."""

    def __init__(self, source, markers=None, stops=("<end>",), named_ids=False):
        self.source, self.stops, self.named_ids = source, stops, named_ids
        self.turns = list(filter(None, map(self.render, TURNS)))
        self.markers = markers or sorted(set(TOKEN.findall(source + "".join(text for text, _ in self.turns))))

    @classmethod
    def real(cls, path):
        source = path.read_text()
        return cls(source, stops=("</s>", *filter(source.__contains__, ENDS_OF_TURNS)))

    def render(self, turn):
        """With less of the turn, or other types, if the template refuses it or leaves out a call."""
        lesser = [
            replace(turn, calls=turn.calls[:count], text=text) for count in (2, 1) for text in (turn.text, "")
        ]
        for each, as_text, content in product(lesser, (False, True), ("", None)):
            try:
                written, expected = rendered(self.source, each, self.stops, as_text, content, self.named_ids)
            except Exception:
                continue
            names = [re.search(rf"\b{name}\b", written) for name, _ in each.calls]
            # gpt-oss's template takes the text before a call for reasoning.
            is_misplaced = each.calls and each.text and "<|message|>" in written
            if all(names) and not is_misplaced:
                return written, expected
        return None

    def switch(self, turn):
        """gpt-oss has no switch. With reasoning off, infc chooses the channel, and not as the template does."""
        return bool(turn.reasoning) or "<|message|>" in self.source

    @property
    def writes_calls(self):
        return any(turn.calls for _, turn in self.turns)

    def model(self, kind):
        return model_for(self.source, kind, self.markers, [text for text, _ in self.turns], self.stops)

    def check(self, kind, cuts=("longest", "shortest", 0)):
        model = self.model(kind)
        for (written, expected), cut in product(self.turns, cuts):
            assert model.read(written, cut, reasoning=self.switch(expected)) == expected

    def check_by_schema(self, kind):
        """A call that is demanded, or is strict, follows its schema and still has the template's spelling."""
        model, strict = self.model(kind), [tool["function"] | {"strict": True} for tool in TOOLS]
        for written, expected in self.turns:
            if expected.calls and not expected.text:
                fields = {"reasoning": bool(expected.reasoning), "tools": strict, "tool_choice": "required"}
                assert model.read(written, 1, **fields) == expected

    def check_markers_in_values(self, kind):
        """A control token's spelling is plain text to the model, so it has a NUL in the script."""
        model, (text, _) = self.model(kind), self.render(Turn(calls=[RICH_CALL]))
        markers = sorted(
            {*re.findall(r"</?[^<>\n]+>", text), *filter(text.__contains__, self.markers)} - {*self.stops}
        )
        value = "".join(f"a\n{marker}\nb {marker}" for marker in markers) + " c"
        turn = Turn(calls=[("get_weather", {"city": value, "code": value, "days": 1})])
        written, expected = self.render(turn)
        for spelled in {value, json.dumps(value, ensure_ascii=False)[1:-1]}:
            plain = re.sub(
                "|".join(map(re.escape, model.codec.control_tokens)),
                lambda found: f"{found[0][0]}\0{found[0][1:]}",
                spelled,
            )
            written = written.replace(spelled, plain)
        for choice in "auto", "required":
            assert model.read(written, 2, reasoning=self.switch(expected), tool_choice=choice) == expected
