"""Grammar rules for a tool's arguments: as JSON, or bare as Qwen's XML has them."""

import json
import re
from typing import Any

from infc.errors import RequestError
from infc.runtime.chat.calls import VALUE_END, kinds_of, referred
from infc.runtime.chat.conversation import Json

_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""As templates write earlier calls, so that a call is a cache hit in the next turn."""
_ONLY_FOR_JSON = "format", "allOf", "oneOf", "not"
_DEEPEST_REFERENCE = 8
_LONGEST_GRAMMAR = 200_000


def check_length(characters: int) -> None:
    if characters > _LONGEST_GRAMMAR:
        raise RequestError(f"The schemas to enforce are over {_LONGEST_GRAMMAR:,} characters. Shorten them.")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: Json, exact: bool, spacing: Json = _SPACING) -> str:
    options = spacing | {
        "lenient": not exact,
        "coerce_one_of": not exact,
        "json_allow_general_unicode_escapes": True,
    }
    return "%json " + json.dumps(schema | {"x-guidance": options})


class BareValues:
    """Rules for one tool's values, each with its closing tag. They refer to `bare`, and to `terminals`."""

    def __init__(self, root: Json, exact: bool, prefix: str) -> None:
        self._root, self._exact, self._prefix = root, exact, prefix
        self.terminals: list[str] = []
        self._read = 0
        """A reference can bring in the same text many times, so the limit is checked on the way."""

    def _count(self, schema: Any) -> None:
        self._read += len(json.dumps(schema))
        check_length(self._read // 4)

    def rule(self, schema: Any) -> str:
        if not (kinds := kinds_of(schema, self._root)):
            return "bare"
        if "string" not in kinds:
            is_flag = schema.get("type") == "boolean" and not {"enum", "const"} & schema.keys()
            words = '| "True" | "False"' * is_flag
            return f"({self._json(schema)} {words}) {quoted(VALUE_END)}"
        # One terminal, as the lexer never gives back what might have been the start of the closing tag.
        end, name = quoted(VALUE_END), f"{self._prefix}_{len(self.terminals)}"
        self.terminals.append(
            f'{name}: (({self._text(schema, 0)}) & ~(/(?s:.*)/ "</parameter>" /(?s:.*)/)) {end}'
        )
        return name

    def _json(self, schema: Json) -> str:
        if '"$ref"' in (text := json.dumps(schema)):
            self._count(self._root)
            # References start from the tool's schema, and not from this part of it.
            whole = f'{{"allOf": [{text}], "$defs": {{"tool": {json.dumps(self._root)}}}}}'
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/tool'))
        return json_rule(schema, self._exact)

    def _text(self, schema: Any, depth: int) -> str:
        """What a value that may be a string can be."""
        if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
            return "/(?s:.*)/"
        self._count(schema)
        if "$ref" in schema:
            return self._text(referred(schema["$ref"], self._root), depth + 1)
        if (
            isinstance(choices := [schema["const"]] if "const" in schema else schema.get("enum"), list)
            and choices
        ):
            return " | ".join(quoted(each if isinstance(each, str) else json.dumps(each)) for each in choices)
        if schema.get("type") == "null":
            return '"null"'
        if isinstance(branches := schema.get("anyOf"), list) and branches and depth < 2:
            return " | ".join(f"({self._text(each, depth + 1)})" for each in branches)
        is_text = kinds_of(schema, self._root) <= {"string", "null"}
        if self._exact and (not is_text or schema.keys() & {*_ONLY_FOR_JSON, "anyOf"}):
            raise RequestError(
                "This model writes a tool's strings bare, so a strict one cannot have a format, allOf or oneOf, or "
                "share its place with numbers or objects. Use a pattern, or leave out strict."
            )
        if not is_text:
            return "/(?s:.*)/"
        rule = text_terminal(schema)
        return f'({rule}) | "null"' if "null" in kinds_of(schema, self._root) else rule


def text_terminal(schema: Json) -> str:
    """For a string with nothing escaped, of the schema's length and pattern."""
    from llguidance import regex_to_lark

    least, most = (schema.get(name) for name in ("minLength", "maxLength"))
    rule = f"/(?s:.{{{least if isinstance(least, int) else 0},{most if isinstance(most, int) else ''}}})/"
    if isinstance(pattern := schema.get("pattern"), str):
        rule += f" & /{regex_to_lark(_unanchored(pattern), 'dw')}/"
    return rule


def _unanchored(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a grammar's must match the whole."""
    starts, ends = pattern.startswith("^"), bool(re.search(r"(?<!\\)\$$", pattern))
    return "(?s:.*)" * (not starts) + f"(?:{pattern[starts : len(pattern) - ends]})" + "(?s:.*)" * (not ends)
