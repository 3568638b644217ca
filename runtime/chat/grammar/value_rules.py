"""Grammar rules for values: as JSON, or as strings in which nothing is escaped."""

import json
from typing import Any

from infc.errors import RequestError
from infc.runtime.chat.grammar.lark import ANY, LarkBuilder, quoted
from infc.runtime.chat.regexes import whole_match
from infc.runtime.chat.schemas import enum_of, format_pattern, integer_at, resolve_ref, types_of
from infc.runtime.requests.conversation import Json

INDENTED = {"whitespace_pattern": r"[ \n\t]{1,24}"}
"""White space that is enough to indent, and too little for a model to get lost in."""
INDENTED_CALL = {"whitespace_pattern": r"[ \n\t]{1,64}"}
"""A template may indent by four spaces, inside a list of calls."""
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""The spacing with which templates write earlier calls, so that a call is a cache hit in the next turn."""
_ONLY_FOR_JSON = "allOf", "oneOf", "not"
_NAMED_SCHEMAS = "properties", "patternProperties", "$defs", "definitions", "dependentSchemas"
_NOT_SCHEMAS = "const", "enum", "default", "examples"
_MAX_REFERENCE_DEPTH = 8


def _with_plain_patterns(schema: Any) -> Any:
    """The schema with each `pattern` rewritten for llguidance, which takes anchors only at the ends of one."""
    if not isinstance(schema, dict):
        return list(map(_with_plain_patterns, schema)) if isinstance(schema, list) else schema

    def rewritten(keyword: str, value: Any) -> Any:
        if keyword == "pattern" and isinstance(value, str):
            return f"^{whole_match(value)}$"
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            return {name: _with_plain_patterns(each) for name, each in value.items()}
        return value if keyword in _NOT_SCHEMAS else _with_plain_patterns(value)

    return {keyword: rewritten(keyword, value) for keyword, value in schema.items()}


def json_rule(schema: Json, exact: bool, spacing: Json = ONE_LINE) -> str:
    options = spacing | {
        "lenient": not exact,
        "coerce_one_of": not exact,
        "json_allow_general_unicode_escapes": True,
    }
    return "%json " + json.dumps(_with_plain_patterns(schema) | {"x-guidance": options})


def part_of(schema: Json, root: Json, rules: LarkBuilder) -> Json:
    """A schema that can stand alone, although its references start from `root`."""
    if '"$ref"' not in (text := json.dumps(schema)):
        return schema
    whole = f'{{"allOf": [{text}], "$defs": {{"tool": {json.dumps(root)}}}}}'
    rules.count(len(whole) // 4)
    return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/tool'))


class BareStringRules:
    """Terminals for those values of one tool that may be strings and are written bare."""

    def __init__(self, rules: LarkBuilder, root: Json, exact: bool, is_typed: bool) -> None:
        """With `is_typed`, the tags say that the value is a string, so it cannot stand for anything else."""
        self._rules, self._root, self._exact, self._is_typed = rules, root, exact, is_typed

    def terminal(self, schema: Any, depth: int = 0) -> str:
        if not isinstance(schema, dict) or depth > _MAX_REFERENCE_DEPTH:
            return ANY
        self._rules.count(len(json.dumps(schema)) // 4)
        limits, rule = text_terminal(schema, self._exact), self._apart_from_limits(schema, depth)
        if limits == ANY:
            return rule
        nulls = ' | "null" | "None"' * ("null" in types_of(schema, self._root) and not self._is_typed)
        return f"({rule}) & (({limits}){nulls})"

    def _apart_from_limits(self, schema: Json, depth: int) -> str:
        if "$ref" in schema:
            return self.terminal(resolve_ref(schema["$ref"], self._root), depth + 1)
        if choices := enum_of(schema):
            texts = [each for each in choices if isinstance(each, str)]
            others = [each for each in choices if not (isinstance(each, str) or (self._is_typed and texts))]
            return " | ".join(map(quoted, [*texts, *map(json.dumps, others), *["None"] * (None in others)]))
        if schema.get("type") == "null":
            return '"null" | "None"'
        if isinstance(branches := schema.get("anyOf"), list) and branches and depth < 2:
            if self._is_typed:
                branches = [
                    each for each in branches if "string" in (types_of(each, self._root) or {"string"})
                ]
            return " | ".join(f"({self.terminal(each, depth + 1)})" for each in branches) or ANY
        types = {"string"} if self._is_typed else types_of(schema, self._root)
        if self._exact and (types - {"string", "null"} or schema.keys() & {*_ONLY_FOR_JSON, "anyOf"}):
            raise RequestError(
                "This model writes a tool's strings bare, so a strict one cannot have allOf or oneOf, or "
                "share its place with numbers or objects. Leave that out, or leave out strict."
            )
        return ANY


def text_terminal(schema: Json, exact: bool) -> str:
    """A terminal for a string with nothing escaped, of the schema's length, pattern and format."""
    from llguidance import regex_to_lark

    low, high, rules = integer_at(schema, "minLength"), integer_at(schema, "maxLength"), []
    if (low, high) != (None, None):
        rules.append(f"/(?s:.{{{low or 0},{'' if high is None else high}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        rules.append(f"/{regex_to_lark(whole_match(pattern), 'dw')}/")
    if known := format_pattern(schema):
        rules.append(f"/{known}/")
    elif exact and "format" in schema:
        raise RequestError(
            f"This model does not write a tool's strings as JSON, so a strict one cannot have the format "
            f"{str(schema['format'])[:40]!r}. Use a pattern, or leave out strict."
        )
    return " & ".join(rules) or ANY
