"""Reads the definition of a tool, of any kind and in any API's format, as a function."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field

from infc.errors import RequestError
from infc.runtime.chat.rendering.content import as_json
from infc.runtime.requests.conversation import MAX_TOOLS, SCHEMA_KEYS, Json
from infc.runtime.requests.text_parts import paragraphs
from infc.runtime.server.fields.body import BodyModel, without_nulls
from infc.runtime.server.tools.builtin import RESPONSES_TOOLS, messages_tool
from infc.runtime.server.tools.custom import GrammarPatterns, InputFormat, custom_function

ToolList = Annotated[list[Json], Field(max_length=MAX_TOOLS, fail_fast=True)]
TOP_LEVEL = None, "", "functions"
"""The namespaces that stand for none."""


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
    format: InputFormat = Field(default_factory=InputFormat)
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
        self._patterns = GrammarPatterns()

    def read(self, tools: Iterable[Json], namespace: str | None = None) -> Iterator[DefinedTool]:
        for kind, fields in map(unwrapped, tools):
            if kind == "namespace":
                yield from self._members(_ToolDefinition.parse(fields))
            elif kind == "custom" and "input_schema" not in fields:
                own = _ToolDefinition.parse(fields)
                if not (pattern := self._patterns.pattern_for(own.format)) and own.format.definition:
                    self.ignored.add("custom.grammar")
                function = custom_function(own.description, own.format, pattern)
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
