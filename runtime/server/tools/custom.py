"""OpenAI's custom tools, which take raw text. To the model, each is a function with one string, `input`."""

import json
import re
from typing import Any, Literal

from pydantic import model_validator

from infc.errors import RequestError
from infc.runtime.chat.grammar.deep_stack import with_stack_for
from infc.runtime.chat.schemas.lark_regex import lark_pattern
from infc.runtime.chat.schemas.regexes import whole_match
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.text_parts import paragraphs, whole_characters
from infc.runtime.server.fields.body import BodyModel

_MAX_GRAMMARS, _MAX_PATTERN_CHARACTERS = 64, 50_000
_HOW_TO_CALL = "Here, give the tool's raw text as the string `input`."
_OPENING = re.compile(r'[^:]*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\ud[89ab]..(?:\\u....|(?=[^\\]|\\[^u]))|\\u(?!d[89ab])....)*+', re.IGNORECASE
)


class InputFormat(BodyModel):
    """What a custom tool's input must be: any text, or one that matches a grammar."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    @model_validator(mode="before")
    @classmethod
    def _may_be_nested(cls, fields: Any) -> Any:
        """Chat Completions has the fields under `grammar`."""
        match fields:
            case {"grammar": dict(grammar)}:
                return fields | grammar
        return fields


class GrammarPatterns:
    """Makes the patterns that enforce the grammars of one request, as long as its allowance for them lasts."""

    def __init__(self) -> None:
        self._patterns: dict[tuple[str, str], str | None] = {}
        self._characters_left = _MAX_PATTERN_CHARACTERS

    def pattern_for(self, format: InputFormat) -> str | None:
        """The pattern for a format. It is None if the text is free, or if its grammar cannot be enforced."""
        key = format.syntax, format.definition
        if format.definition and key not in self._patterns and len(self._patterns) < _MAX_GRAMMARS:
            self._patterns[key] = self._make(format)
        return self._patterns.get(key)

    def _make(self, format: InputFormat) -> str | None:
        from llguidance import LLMatcher

        regex = format.definition if format.syntax == "regex" else lark_pattern(format.definition)
        if not regex or len(regex) > self._characters_left:
            return None
        self._characters_left -= len(regex)
        pattern = f"^(?:{regex})$"
        try:
            whole_match(pattern)
        except RequestError:
            return None
        grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
        return None if with_stack_for(grammar, lambda: LLMatcher.validate_grammar(grammar)) else pattern


def custom_function(description: str, format: InputFormat, pattern: str | None) -> Json:
    """The function for a custom tool. The model sees the client's grammar, and the pattern binds the sampling."""
    kind = "Lark grammar" if format.syntax == "lark" else "regular expression"
    grammar = f"It must match this {kind}:\n{format.definition.strip()}" if format.definition else ""

    def schema(**more: str) -> Json:
        text = {"type": "string", "description": "The raw text.", **more}
        return {"type": "object", "properties": {"input": text}, "required": ["input"]}

    return {
        "description": paragraphs(description, paragraphs(_HOW_TO_CALL, grammar, between=" ")),
        "parameters": schema(pattern=pattern) if pattern else schema(),
        "shown_parameters": schema(),
        "strict": True,
    }


class InputDecoder:
    """Takes the JSON arguments of one call in pieces, and gives the text of `input` as it comes."""

    def __init__(self) -> None:
        self._held, self._has_begun = "", False

    def feed(self, piece: str) -> str:
        self._held += piece
        if not self._has_begun:
            if not (opening := _OPENING.match(self._held)):
                return ""
            self._held, self._has_begun = self._held[opening.end() :], True
        found = _WHOLE_CHARACTERS.match(self._held)
        assert found
        self._held = self._held[found.end() :]
        return whole_characters(json.loads(f'"{found[0]}"', strict=False))
