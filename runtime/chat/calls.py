"""Turns the text of tool calls into pieces of JSON, as it comes. A grammar has made that text well formed."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import from_json

from infc.runtime.chat.conversation import CallDelta, Json
from infc.runtime.chat.scanner import Scanner

VALUE_END = "\n</parameter>\n"
QUOTE = '<|"|>'
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>(?=\n)|</function>")
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates write earlier calls with these, and so models do."""


class CallParser:
    """For the forms in which a header with the name comes before a JSON object."""

    def __init__(self, header: re.Pattern[str], schemas: Mapping[str, Json]) -> None:
        self._header, self._schemas = header, schemas
        self.count = 0
        self._text, self._schema, self._inside = "", Json(), False
        self._depth, self._quoted, self._escaped = 0, False, False

    def feed(self, piece: str) -> Iterator[CallDelta]:
        self._text += piece
        while True:
            if not self._inside:
                if not (found := self._header.search(self._text)):
                    return
                self._text, self._schema, self._inside = (
                    self._text[found.end() :],
                    self._schemas[found[1]],
                    True,
                )
                self.count += 1
                yield CallDelta(self.count - 1, id=f"call_{secrets.token_hex(12)}", name=found[1])
            if arguments := self._arguments():
                yield CallDelta(self.count - 1, arguments)
            if self._inside:
                return

    def _arguments(self) -> str:
        """Take what belongs to the open call from the text."""
        text = self._text if self._depth else self._text.lstrip()
        end = len(text)
        for place, letter in enumerate(text):
            if self._quoted:
                self._quoted = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
                continue
            self._quoted = letter == '"'
            self._depth += (letter == "{") - (letter == "}")
            if not self._depth:
                end, self._inside = place + 1, False
                break
        self._text = text[end:]
        return text[:end]


class XmlCallParser(CallParser):
    """Qwen's `<parameter=NAME>` values are bare, so the tool's schema tells a string from a number."""

    _value: Scanner | None = None
    _lead = "{"

    def _arguments(self) -> str:
        written = ""
        while self._inside:
            if self._value:
                text, ended, self._text = self._value.feed(self._text)
                written += self._write(text, bool(ended))
                if not ended:
                    break
                self._value = None
            elif found := _PARAMETER.search(self._text):
                self._text = self._text[found.end() :]
                written += self._begin(found[1]) if found[1] else self._end()
            else:
                break
        return written

    def _begin(self, name: str) -> str:
        self._kinds = kinds_of(properties_of(self._schema).get(name), self._schema)
        self._value, self._so_far = Scanner([VALUE_END]), ""
        lead, self._lead = self._lead, ", "
        return f"{lead}{json.dumps(name, ensure_ascii=False)}: " + '"' * (self._kinds == {"string"})

    def _end(self) -> str:
        lead, self._lead, self._inside = self._lead, "{", False
        return "{}" if lead == "{" else "}"

    def _write(self, text: str, ended: bool) -> str:
        # A value starts after the line end that follows its tag.
        fresh = text if self._so_far else text[1:]
        if self._kinds == {"string"}:
            self._so_far = self._so_far or text
            return json.dumps(fresh, ensure_ascii=False)[1:-1] + '"' * ended
        self._so_far += text
        return json.dumps(_typed(self._so_far[1:], self._kinds), ensure_ascii=False) if ended else ""


class GemmaCallParser(CallParser):
    """Gemma 4's keys are bare, and its strings lie between two `QUOTE` tokens with nothing escaped."""

    _word = ""

    def _arguments(self) -> str:
        text, self._text = self._text, ""
        # The token comes as a piece of its own, and its spelling in a string does not.
        if text == QUOTE:
            self._quoted = not self._quoted
            return '"'
        if self._quoted:
            return json.dumps(text, ensure_ascii=False)[1:-1]
        written = ""
        for place, letter in enumerate(text):
            if letter not in "{}[]:,":
                self._word += letter
                continue
            word, self._word = self._word.strip(), ""
            is_key = bool(word) and letter == ":"
            written += json.dumps(word, ensure_ascii=False) if is_key else _PYTHON_WORDS.get(word, word)
            written += letter + " " * (letter in ":,")
            self._depth += (letter == "{") - (letter == "}")
            if not self._depth:
                self._text, self._inside = text[place + 1 :], False
                break
        return written


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def kinds_of(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema names. None at all means that it does not say."""
    kinds: set[str] = set()
    waiting, followed = [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(), dict):
            continue
        kinds.update(map(str, _listed(each.get("type"))))
        kinds.update(map(kind_of, _listed(each.get("enum")) + [each.get("const")] * ("const" in each)))
        waiting += [inner for key in ("anyOf", "oneOf", "allOf") for inner in _listed(each.get(key))]
        if isinstance(reference := each.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            waiting.append(referred(reference, root))
    return kinds


def referred(reference: Any, root: Json) -> Any:
    target: Any = root
    for key in str(reference).split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def _typed(text: str, kinds: set[str]) -> Any:
    try:
        value = from_json(_PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    kind = kind_of(value)
    fits = "string" not in kinds or kind in kinds or (kind == "integer" and "number" in kinds)
    return value if fits and kind != "string" else text
