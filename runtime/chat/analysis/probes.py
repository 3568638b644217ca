"""Renders short conversations with a chat template, to see how it writes an assistant's turn."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, product
from typing import Any, get_args

from infc.errors import RequestError
from infc.runtime.chat.chat_format import MessageFormat, ToolsPlacement
from infc.runtime.chat.markup import CONTROL, ID, KEY, NAME, TEXT, common_start, control, marked, token_of
from infc.runtime.requests.conversation import REASONING_KEYS, Json, Tool, template_call
from infc.tokenizer.codec import TextCodec

Call = tuple[str, Json]
VALUE, REASONING_SLOT = map(chr, range(0xFDE0, 0xFDE2))
"""Slots for a probe's string argument and for its reasoning."""

NAMES, STRING, KEYS = ("zqfirst", "zqsecond"), "zqvalue", tuple(f"zqkey{char}" for char in "abcdefgh")
CONTENT, REASONING, DESCRIPTION = "zqtext", "zqthought", "zqdescription"
SIMPLE_CALL: Call = NAMES[0], {KEYS[0]: STRING}
_SCHEMA = {"type": "object", "properties": {KEYS[0]: {"type": "string", "description": "A key."}}}
TOOLS = [Tool(name=name, description=DESCRIPTION, parameters=_SCHEMA).for_template() for name in NAMES]
_QUESTION: Json = {"role": "user", "content": "zqquestion"}
_RESULT, _IDS = "zqresult", ("zqcallida", "zqcallidb")
_SLOTS = {STRING: VALUE, CONTENT: TEXT, REASONING: REASONING_SLOT}
_SLOTS |= dict.fromkeys(NAMES, NAME) | dict.fromkeys(KEYS, KEY) | dict.fromkeys(_IDS, ID)


def with_slots(text: str) -> str:
    """The text with a slot in the place of each word that a probe put in."""
    return re.sub("|".join(_SLOTS), lambda found: _SLOTS[found[0]], text)


def _answer(calls: Sequence[Call], has_text: bool = False, has_reasoning: bool = False) -> Json:
    message: Json = {"role": "assistant", "content": CONTENT * has_text}
    message |= dict.fromkeys(REASONING_KEYS, REASONING) if has_reasoning else {}
    if calls:
        message["tool_calls"] = [template_call(id, *call) for id, call in zip(_IDS, calls, strict=False)]
    return message


class TemplateProber:
    """Renders probes with one template. What the template refuses to render is the empty text."""

    def __init__(self, codec: TextCodec, format: MessageFormat) -> None:
        self.codec, self.message_format = codec, format
        self.source = (codec.tool_template_source or "") + (codec.template_source or "")
        stops = {text: id for text, id in codec.added_tokens.items() if id in codec.stop_tokens}
        self.controls = codec.control_tokens | stops
        self._stop = re.compile("|".join(map(control, stops.values())) or "(?!)")
        self._has_tools, self._trailer = bool(self.tool_prompt()), ""
        ending, asking = self._after_question([], False), self.generation_prompt()
        if asking != ending and asking.startswith(ending):
            # Command R+ has a turn of instructions after every conversation, which is no part of an answer.
            self._trailer = "".join(self._stop.split(ending, maxsplit=1)[1:]).lstrip()
        self.prompt = self.generation_prompt()

    def marked(self, text: str) -> str:
        return marked(text, self.controls)

    def decode_controls(self, text: str) -> str:
        return CONTROL.sub(lambda found: self.codec.tokenizer.id_to_token(token_of(found[0])) or "", text)

    def render(
        self, messages: list[Json], has_tools: bool, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        messages, tools = self.message_format.apply(messages, TOOLS * has_tools)
        try:
            return self.codec.template.render(messages, add_generation_prompt, tools | variables)
        except RequestError:
            return ""

    def tool_prompt(self, **variables: Any) -> str:
        """The whole prompt of a request with tools."""
        return self.render([_QUESTION], True, **variables)

    def _after_question(
        self, messages: list[Json], add_generation_prompt: bool, is_thinking: bool = True
    ) -> str:
        switches = {"enable_thinking": is_thinking, "thinking": is_thinking}
        text = self.render([_QUESTION, *messages], self._has_tools, add_generation_prompt, **switches)
        text = self.marked(text.rpartition(_QUESTION["content"])[2])
        return "".join(text.rsplit(self._trailer, 1)) if self._trailer else text

    def generation_prompt(self, is_thinking: bool = True) -> str:
        return self._after_question([], True, is_thinking)

    def _after_prompt(self, *messages: Json) -> str:
        text = self._after_question(list(messages), False)
        return text.removeprefix(common_start(text.partition("zq")[0], self.prompt))

    def turn(self, calls: Sequence[Call] = (), **parts: bool) -> str:
        """What a model would write after the generation prompt, for these calls and `has_text` or `has_reasoning`."""
        return self._after_prompt(_answer(calls, **parts))

    def slotted_turn(self, calls: Sequence[Call] = (), **parts: bool) -> str:
        return with_slots(self.turn(calls, **parts))

    def up_to_stop(self, text: str) -> str:
        return self._stop.split(text)[0]

    def before_result(self) -> str:
        """A turn with a call, and what leads from it to the call's result."""
        result = {"role": "tool", "content": _RESULT, "tool_call_id": _IDS[0], "name": NAMES[0]}
        return self._after_prompt(_answer([SIMPLE_CALL]), result).partition(_RESULT)[0]

    def drops_before(self, closer: str) -> bool:
        """Whether the template takes all before this marker in an earlier answer for reasoning."""
        answer = {"role": "assistant", "content": REASONING + closer + CONTENT}
        text = self.render([_QUESTION, answer, _QUESTION], has_tools=False)
        return CONTENT in text and REASONING not in text


def make_prober(codec: TextCodec) -> TemplateProber:
    """A prober with the message format in which the template writes the most of a call and of reasoning."""
    probers = (TemplateProber(codec, MessageFormat(tools_as=each)) for each in get_args(ToolsPlacement))
    usual = next(probers)
    prober = next((each for each in chain([usual], probers) if DESCRIPTION in each.tool_prompt()), usual)

    def call(format: MessageFormat) -> str:
        prober.message_format = format
        return prober.turn([SIMPLE_CALL])

    def badness(format: MessageFormat) -> tuple[bool, bool, bool, int]:
        """With the wrong types, a template fails, drops the call, prints Python's words or adds a turn."""
        text = call(format)
        extras = len(re.findall(f"None|{CONTROL.pattern}", text)) if STRING in text else 0
        return STRING not in text, f"{{'{KEYS[0]}'" in text, format.arguments_as_text, extras

    def shows_reasoning(format: MessageFormat) -> bool:
        """A template that only prints the parts does not count."""
        prober.message_format = format
        text = prober.turn(has_text=True, has_reasoning=True)
        return REASONING in text and not re.search("type['\"]: ['\"]thinking", text)

    usual_format, types = prober.message_format, product((False, True), repeat=2)
    best = min((replace(usual_format, arguments_as_text=a, null_content=b) for a, b in types), key=badness)
    if NAMES[0] not in (text := call(best)) and ID in with_slots(text):
        best = replace(best, names_in_ids=True)
    best = max(best, replace(best, thinking_parts=True), key=shows_reasoning)
    history = [_QUESTION, _answer([SIMPLE_CALL])]
    if STRING in call(best) and STRING not in prober.render(history, has_tools=False):
        best = replace(best, calls_need_tools=True)
    prober.message_format = best
    return prober
