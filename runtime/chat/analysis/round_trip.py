"""Checks a derived format by reading a template's turns as an answer is read: with the grammar and the parser."""

import json
import re
from collections.abc import Sequence

import regex

from infc.errors import RequestError
from infc.runtime.chat.analysis.probes import Call
from infc.runtime.chat.formats.markup import CONTROL, END, control, distinct
from infc.runtime.chat.formats.output import ToolCallFormat
from infc.runtime.chat.grammar.call_rules import CallRules
from infc.runtime.chat.grammar.lark import LarkBuilder, MatcherVocabulary
from infc.runtime.chat.parsing.patterns import call_openers
from infc.runtime.chat.parsing.tool_calls import ToolCallParser
from infc.runtime.requests.conversation import Json, Tool, fold_calls

_CHARACTER = re.compile(f"(?s){CONTROL.pattern}|.")
_BYTES = 0xF5
"""UTF-8 has no byte from here on."""


def parse_calls(format: ToolCallFormat, schemas: dict[str, Json], pieces: Sequence[str]) -> list[Call] | None:
    """The calls in a text that comes in these pieces. It is None if a call's arguments are not JSON."""
    parser = ToolCallParser(format, schemas)
    try:
        found = fold_calls([delta for piece in (*pieces, END) for delta in parser.feed(piece)])
        return [(call.name, json.loads(call.arguments)) for call in found]
    except ValueError:
        return None


class RoundTripParser:
    """Parses whole turns under a format's grammar. Its vocabulary is bytes, as the model's is slow to prepare."""

    def __init__(self, format: ToolCallFormat, schemas: dict[str, Json]) -> None:
        from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

        self._format, self._schemas = format, schemas
        token, plain, first = call_openers(format)
        self._opener = regex.compile(f"{token}|{plain}|(?<first>{first})")
        rules, tools = LarkBuilder(), [Tool(name=name, parameters=schema) for name, schema in schemas.items()]
        source = rules.source(CallRules(rules, format, False, True, True).calls(tools))
        controls = distinct([END, *(control(int(each)) for each in re.findall(r"<\[(\d+)\]>", source))])
        self._ids = {each: id for id, each in enumerate(controls, _BYTES)}
        source = re.sub(r"<\[(\d+)\]>", lambda found: f"<[{self._ids[control(int(found[1]))]}]>", source)
        tokens = [bytes([byte]) for byte in range(_BYTES)] + [b"<%d>" % id for id in self._ids.values()]
        vocabulary = MatcherVocabulary(tokens, list(self._ids.values()), self._ids[END])
        self._matcher = LLMatcher(LLTokenizer(TokenizerWrapper(vocabulary), slices=[]), source, log_level=0)
        if self._matcher.is_error():
            raise RequestError(self._matcher.get_error())

    def _allows(self, text: str) -> bool:
        """Whether the grammar allows the text. A control token that it does not have counts as the answer's end."""
        tokens: list[int] = []
        for char in _CHARACTER.findall(text):
            tokens += [self._ids.get(char, _BYTES)] if len(char) > 1 else char.encode()
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def read(self, turn: str, text: str) -> tuple[str, list[Call] | None]:
        """All that precedes the calls, and the calls. `text` is the turn's text."""
        for place in range(len(turn)):
            if not (found := self._opener.match(turn, place)) or (found["first"] and text in turn[:place]):
                continue
            # An opener may end with the first half of a control token.
            if self._allows(turn[place : found.end() + bool(CONTROL.match(turn, found.end() - 1))]):
                if not self._allows(turn[place:] + END):
                    return turn[:place], None
                return turn[:place], parse_calls(self._format, self._schemas, _CHARACTER.findall(turn, place))
        return turn, None
