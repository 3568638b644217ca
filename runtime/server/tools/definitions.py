"""Reads the definition of a tool, of any kind and in any API's format, as a function.

OpenAI's custom tools take raw text. To the model, each is a function with one string, `input`.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from infc.errors import RequestError
from infc.runtime.chat.grammar.lark import with_stack_for
from infc.runtime.chat.regexes import whole_match
from infc.runtime.chat.rendering.content import as_json
from infc.runtime.requests.client_text import paragraphs, whole_characters
from infc.runtime.requests.conversation import MAX_TOOLS, SCHEMA_KEYS, Json
from infc.runtime.server.fields.parser import BodyModel, without_nulls
from infc.runtime.server.tools.builtin import RESPONSES_TOOLS, messages_tool
from infc.runtime.server.tools.lark_regex import lark_pattern

_MAX_GRAMMARS, _MAX_PATTERN_CHARACTERS = 64, 50_000
_HOW_TO_CALL = "Here, give the tool's raw text as the string `input`."
_OPENING = re.compile(r'[^:]*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\ud[89ab]..(?:\\u....|(?=[^\\]|\\[^u]))|\\u(?!d[89ab])....)*+', re.IGNORECASE
)
ToolList = Annotated[list[Json], Field(max_length=MAX_TOOLS, fail_fast=True)]
TOP_LEVEL = None, "", "functions"
"""The namespaces that stand for none."""


class _InputFormat(BodyModel):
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


def _custom_function(description: str, format: _InputFormat, pattern: str | None) -> Json:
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


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client knows it. Its kind is `function`, `custom` or one of `RESPONSES_TOOLS`."""

    name: str
    namespace: str | None = None
    kind: str = "function"


class DefinedTool(NamedTuple):
    tool: ClientTool
    function: Json
    """The fields of a `Tool`, but for its name."""
    is_deferred: bool = False


class _ToolDefinition(BodyModel):
    spell_checked = "description", *map(str, SCHEMA_KEYS.choices)
    name: str = Field(min_length=1, max_length=1024)
    description: str = ""
    parameters: Annotated[Json, BeforeValidator(lambda schema: schema or {})] = Field(
        default_factory=dict, validation_alias=SCHEMA_KEYS
    )
    strict: bool | None = None
    defer_loading: bool = False
    format: _InputFormat = Field(default_factory=_InputFormat)
    tools: ToolList = Field(default_factory=list)
    input_examples: Any = None
    output_schema: Any = None
    max_wait_seconds: int | None = None

    @classmethod
    def parse(cls, fields: Json) -> Self:
        try:
            return super().parse(fields)
        except RequestError as error:
            name, cause = str(fields.get("name"))[:128], str(error).removeprefix("Invalid request: ")
            raise RequestError(f"Invalid request, in the tool {name!r}: {cause}") from None

    def function(self) -> Json:
        notes = {
            "Examples of arguments": self.input_examples,
            "Its result, as JSON Schema": self.output_schema,
            "The longest wait, in seconds": self.max_wait_seconds,
        }
        description = paragraphs(
            self.description, *(f"{label}: {as_json(value)}" for label, value in notes.items() if value)
        )
        return {"description": description, "parameters": self.parameters, "strict": self.strict}


def unwrapped(fields: Json) -> tuple[str, Json]:
    """A tool's type and fields. Chat Completions has the fields under the name of the type."""
    if not isinstance(kind := fields.get("type") or "function", str):
        raise RequestError("Invalid request: a tool's type must be a string.")
    return kind, fields[kind] if isinstance(fields.get(kind), dict) else fields


class DefinitionReader:
    """Reads the definitions of one request."""

    def __init__(self) -> None:
        self.ignored: set[str] = set()
        """The types of the tools that were left out, since their provider would run them, for the log."""
        self._patterns: dict[tuple[str, str], str | None] = {}
        self._characters_left = _MAX_PATTERN_CHARACTERS

    def read(self, tools: Iterable[Json], namespace: str | None = None) -> Iterator[DefinedTool]:
        for kind, fields in map(unwrapped, tools):
            if kind == "namespace":
                yield from self._members(_ToolDefinition.parse(fields))
            elif kind == "custom" and "input_schema" not in fields:
                own = _ToolDefinition.parse(fields)
                if not (pattern := self._pattern_for(own.format)) and own.format.definition:
                    self.ignored.add("custom.grammar")
                function = _custom_function(own.description, own.format, pattern)
                yield DefinedTool(ClientTool(own.name, namespace, kind), function, own.defer_loading)
            elif kind in RESPONSES_TOOLS and _is_run_by_client(kind, fields):
                yield DefinedTool(ClientTool(kind, None, kind), _built_in(kind, fields))
            elif kind in ("function", "custom") or messages_tool(kind):
                own = _ToolDefinition.parse((messages_tool(kind) or {}) | fields)
                yield DefinedTool(ClientTool(own.name, namespace), own.function(), own.defer_loading)
            elif get_close_matches(kind[:40].lower(), ["function"], 1, 0.8):
                raise RequestError(f"Invalid request: there is no type of tool {kind!r}. Write 'function'.")
            else:
                self.ignored.add(kind)

    def _members(self, group: _ToolDefinition) -> Iterator[DefinedTool]:
        """The tools of a namespace. The first of them carries the namespace's description."""
        about = f"About the {group.name} tools: {group.description}" if group.description else ""
        for member in self.read(group.tools, None if group.name in TOP_LEVEL else group.name):
            member.function["description"], about = paragraphs(member.function["description"], about), ""
            yield member

    def _pattern_for(self, format: _InputFormat) -> str | None:
        """The pattern for a custom tool. It is None for free text, and for a grammar that cannot be enforced."""
        key = format.syntax, format.definition
        if format.definition and key not in self._patterns and len(self._patterns) < _MAX_GRAMMARS:
            self._patterns[key] = self._make_pattern(format)
        return self._patterns.get(key)

    def _make_pattern(self, format: _InputFormat) -> str | None:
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


def _is_run_by_client(kind: str, fields: Json) -> bool:
    if kind == "tool_search":
        return fields.get("execution") == "client"
    environment = fields.get("environment") or {"type": "local"}
    return isinstance(environment, dict) and environment.get("type") == "local"


def _built_in(kind: str, fields: Json) -> Json:
    """The function for a built-in tool. A search has the client's schema, and the others' calls must fit theirs."""
    if kind == "tool_search":
        return _ToolDefinition.parse(
            RESPONSES_TOOLS[kind] | without_nulls(fields) | {"name": kind}
        ).function()
    skills = (fields.get("environment") or {}).get("skills")
    note = f"These skills are in its folders: {as_json(skills)}" if skills else ""
    function = RESPONSES_TOOLS[kind]
    return function | {"description": paragraphs(function["description"], note), "strict": True}
