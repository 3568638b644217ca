"""Renders short conversations with a chat template, to see how it writes an assistant's turn."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, product
from typing import Any, get_args

from infc.errors import RequestError
from infc.runtime.chat.formats.markup import (
    CONTROL,
    ID,
    KEY,
    NAME,
    TEXT,
    common_start,
    control,
    marked,
    token_of,
)
from infc.runtime.chat.formats.messages import MessageFormat, ToolsAs
from infc.runtime.requests.conversation import REASONING_KEYS, Json, Tool
from infc.tokenizer.codec import TextCodec

Call = tuple[str, Json]
VALUE, THOUGHT = map(chr, range(0xFDE0, 0xFDE2))
"""They stand for a string argument and the reasoning of a probe."""

NAMES, STRING, KEYS = ("zqfirst", "zqsecond"), "zqvalue", tuple(f"zqkey{letter}" for letter in "abcdefgh")
WORDS, REASONING, DESCRIPTION = "zqtext", "zqthought", "zqdescription"
SIMPLE_CALL: Call = NAMES[0], {KEYS[0]: STRING}
TOOLS = [
    Tool(
        name=name,
        description=DESCRIPTION,
        parameters={"type": "object", "properties": {KEYS[0]: {"type": "string", "description": "A key."}}},
    ).plain()
    for name in NAMES
]
_QUESTION: Json = {"role": "user", "content": "zqquestion"}
_RESULT, _IDS = "zqresult", ("zqcallida", "zqcallidb")
_SLOTS = {STRING: VALUE, WORDS: TEXT, REASONING: THOUGHT}
_SLOTS |= dict.fromkeys(NAMES, NAME) | dict.fromkeys(KEYS, KEY) | dict.fromkeys(_IDS, ID)


def slotted(text: str) -> str:
    """With a slot in the place of each word that a probe put in."""
    return re.sub("|".join(_SLOTS), lambda found: _SLOTS[found[0]], text)


def message(calls: Sequence[Call] = (), has_text: bool = False, has_reasoning: bool = False) -> Json:
    written = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, (name, arguments) in zip(_IDS, calls, strict=False)
    ]
    reasoning = dict.fromkeys(REASONING_KEYS, REASONING) if has_reasoning else {}
    return {"role": "assistant", "content": WORDS * has_text, **reasoning} | (
        {"tool_calls": written} if calls else {}
    )


class TemplateProber:
    """What a template refuses to render is the empty text."""

    def __init__(self, codec: TextCodec, spelling: MessageFormat) -> None:
        self._codec, self.spelling = codec, spelling
        stops = {text: id for text, id in codec.added_tokens.items() if id in codec.stop_tokens}
        self.controls = codec.control_tokens | stops
        self._stop = re.compile("|".join(map(control, stops.values())) or "(?!)")
        self._has_tools, self._trailer = bool(self.introduction()), ""
        ending, asking = (self._after_question([], is_asked) for is_asked in (False, True))
        if asking != ending and asking.startswith(ending):
            # Command R+ has a turn of instructions after every conversation, which is no part of an answer.
            self._trailer = "".join(self._stop.split(ending, maxsplit=1)[1:]).lstrip()
        self.prompt = self.generation_prompt(is_thinking=True)

    def marked(self, text: str) -> str:
        return marked(text, self.controls)

    def spelled(self, text: str) -> str:
        return CONTROL.sub(lambda found: self._codec.tokenizer.id_to_token(token_of(found[0])) or "", text)

    def whole(self, messages: list[Json], has_tools: bool, is_asked: bool = True, **variables: Any) -> str:
        messages, tools = self.spelling.apply(messages, TOOLS * has_tools)
        try:
            return self._codec.template.render(messages, is_asked, tools | variables)
        except RequestError:
            return ""

    def introduction(self, **variables: Any) -> str:
        """The whole prompt of a request with tools."""
        return self.whole([_QUESTION], True, **variables)

    def _after_question(self, messages: list[Json], is_asked: bool, is_thinking: bool = True) -> str:
        switches = {"enable_thinking": is_thinking, "thinking": is_thinking}
        text = self.whole([_QUESTION, *messages], self._has_tools, is_asked, **switches)
        text = self.marked(text.rpartition(_QUESTION["content"])[2])
        return "".join(text.rsplit(self._trailer, 1)) if self._trailer else text

    def generation_prompt(self, is_thinking: bool) -> str:
        return self._after_question([], True, is_thinking)

    def turn(self, answer: Json, *later: Json) -> str:
        """What a model would have to write after the generation prompt, to give this answer."""
        text = self._after_question([answer, *later], False)
        shared = common_start(re.split("zq", text)[0], self.prompt)
        return text[len(shared) :]

    def up_to_stop(self, text: str) -> str:
        return self._stop.split(text)[0]

    def before_result(self) -> str:
        """A turn with a call, and what leads from it to the call's result."""
        result = {"role": "tool", "content": _RESULT, "tool_call_id": _IDS[0], "name": NAMES[0]}
        return self.turn(message([SIMPLE_CALL]), result).partition(_RESULT)[0]

    def drops_before(self, closer: str) -> bool:
        """Whether the template takes all before this marker in an earlier answer for reasoning."""
        answer = {"role": "assistant", "content": REASONING + closer + WORDS}
        text = self.whole([_QUESTION, answer, _QUESTION], has_tools=False)
        return WORDS in text and REASONING not in text


def probes_for(codec: TextCodec) -> TemplateProber:
    """With the spelling in which the template writes the most of a call and of reasoning."""
    tried = (TemplateProber(codec, MessageFormat(tools_as=each)) for each in get_args(ToolsAs))
    usual = next(tried)
    probes = next((each for each in chain([usual], tried) if DESCRIPTION in each.introduction()), usual)

    def call(spelling: MessageFormat) -> str:
        probes.spelling = spelling
        return probes.turn(message([SIMPLE_CALL]))

    def fault(spelling: MessageFormat) -> tuple[bool, bool, bool, int]:
        """Given the wrong types, a template fails, leaves the call out, prints Python's words or adds a turn."""
        text = call(spelling)
        extras = len(re.findall(f"None|{CONTROL.pattern}", text)) if STRING in text else 0
        return STRING not in text, f"{{'{KEYS[0]}'" in text, spelling.arguments_as_text, extras

    def shows_reasoning(spelling: MessageFormat) -> bool:
        """A template that only prints the parts does not count."""
        probes.spelling = spelling
        text = probes.turn(message(has_text=True, has_reasoning=True))
        return REASONING in text and not re.search("type['\"]: ['\"]thinking", text)

    types = product((False, True), repeat=2)
    best = min(
        [replace(probes.spelling, arguments_as_text=text, null_content=null) for text, null in types],
        key=fault,
    )
    if NAMES[0] not in (text := call(best)) and ID in slotted(text):
        best = replace(best, names_in_ids=True)
    best = max(best, replace(best, thinking_parts=True), key=shows_reasoning)
    if STRING in call(best) and STRING not in probes.whole(
        [_QUESTION, message([SIMPLE_CALL])], has_tools=False
    ):
        best = replace(best, calls_need_tools=True)
    probes.spelling = best
    return probes
