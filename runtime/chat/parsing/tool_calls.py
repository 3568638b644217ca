"""Turns the text of tool calls into pieces of JSON, as it comes. A grammar has made that text well formed."""

import html
import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import regex
from pydantic_core import from_json

from infc.runtime.chat.formats.markup import END, KEY, NAME, SPACE, SPACES, to_regex, without_controls
from infc.runtime.chat.formats.output import (
    StringEncoding,
    TaggedArguments,
    ToolCallFormat,
    ValueSyntax,
    ValueTags,
)
from infc.runtime.chat.parsing.literals import PYTHON_WORDS, as_json, escaped, read_literal
from infc.runtime.chat.parsing.scanner import ParserInput, ParserStep
from infc.runtime.chat.rendering.escaping import any_of
from infc.runtime.chat.schemas.lookup import kind_of, kinds_of, properties_of
from infc.runtime.requests.conversation import CallDelta, Json

_ANY_SPACE = f"[{SPACES}]*"
_CDATA = regex.compile(r"(?s)<!\[CDATA\[(.*)\]\]>")


class _Patterns:
    """What the parser looks for, in one form and for one set of tools."""

    def __init__(self, form: ToolCallFormat, names: tuple[str, ...]) -> None:
        known, tags = f"(?<name>{any_of(names)})", form.arguments
        self._key = tags.key_pattern if isinstance(tags, TaggedArguments) else ""
        leads = *form.starts, *form.exits.more, *(more.removeprefix(NAME) for more in form.empty.more)
        heads = self._any(*(head.removeprefix(NAME) for head in form.heads))
        first = self._any(KEY + tags.after_key if isinstance(tags, TaggedArguments) else SPACE + "{")
        empty = self._any(*(exit.sign.removeprefix(NAME) for exit in form.empty.each()))
        name = known * form.heads[0].startswith(NAME)
        self.header = regex.compile(
            f"{_ANY_SPACE}{self._any(*leads)}{name}(?:{heads}(?={first})|(?<empty>(?={empty})))"
        )
        """It reaches from the last call's arguments, or the start, up to the next call's."""
        self.before_text = regex.compile(
            f"{_ANY_SPACE}{self._any(*form.before_later_text)}(?=[^{SPACES}\ud800-\udfff])"
        )
        self.late_name = None
        if not name:
            parts = (exit.partition(NAME) for exit in (*form.exits.more, *form.exits.ends))
            # Only a character that must follow the name tells it from the beginning of a longer one.
            named = "|".join(
                self._any(before) + known + self._any(after[: 1 + after.startswith(SPACE)])
                for before, _, after in parts
            )
            self.late_name = regex.compile(f"(?={_ANY_SPACE}(?:{named}))")
        if isinstance(tags, TaggedArguments):
            self._after_value = self._any(tags.next_argument, *(exit.sign for exit in form.exits.each()))
            self.key = regex.compile(f"{_ANY_SPACE}({self._key}){self._any(tags.after_key)}")
            self.separator = regex.compile(
                f"{_ANY_SPACE}(?={self._any(tags.next_argument)}){self._any(tags.separator)}"
            )
            ways = sorted(filter(None, (tags.string, *tags.literals)), key=lambda way: -len(way.opener))
            self.openers = [(regex.compile(self._any(way.opener)), way) for way in ways]

    def _any(self, *texts: str) -> str:
        return to_regex(texts, self._key)

    def end_of_string(self, way: ValueTags, key: str) -> regex.Pattern[str]:
        """A closer counts only before the next argument or the call's end. Elsewhere it is part of the value."""
        closer = self._any(way.closer.replace(KEY, key))
        return regex.compile(f"{self._any(way.trail)}?{closer}(?={self._after_value})|(?={END})")

    def closer(self, way: ValueTags) -> regex.Pattern[str]:
        return regex.compile(f"{_ANY_SPACE}{self._any(way.closer.rstrip(SPACE))}")


_patterns_for = lru_cache(32)(_Patterns)


class ToolCallParser:
    """It takes the text from the first call's start, and then `END` if the answer stops by itself."""

    def __init__(self, form: ToolCallFormat, schemas: Mapping[str, Json]) -> None:
        self._calls = _Calls(form, schemas)
        self._steps = self._calls.read()

    @property
    def count(self) -> int:
        return self._calls.count

    @property
    def later_text(self) -> str | None:
        """The start of a text that has begun after the calls. The parser takes no more then."""
        return self._calls.source.rest if self._calls.has_text else None

    def feed(self, piece: str) -> tuple[CallDelta, ...]:
        self._calls.source.add(piece)
        next(self._steps, None)
        self._calls.flush()
        deltas, self._calls.deltas = self._calls.deltas, []
        return tuple(deltas)


class _Calls:
    """The parser's state. It is apart from the generator that refers to it, so that the two make no cycle."""

    def __init__(self, form: ToolCallFormat, schemas: Mapping[str, Json]) -> None:
        self._form, self._schemas, self._patterns = form, schemas, _patterns_for(form, tuple(schemas))
        self.source, self.count = ParserInput(), 0
        self.deltas: list[CallDelta] = []
        self._written: list[str] = []
        self._is_named = self.has_text = False

    def flush(self) -> None:
        if self._written and self._is_named:
            self.deltas.append(CallDelta(self.count - 1, "".join(self._written)))
            self._written.clear()

    def _begin(self, name: str) -> None:
        self.deltas.append(CallDelta(self.count, id=f"call_{secrets.token_hex(12)}", name=name))
        self.count, self._is_named = self.count + 1, True

    def read(self) -> ParserStep[None]:
        source, patterns, arguments = self.source, self._patterns, self._form.arguments
        while header := (yield from source.take(patterns.header)):
            if not patterns.late_name:
                self._begin(header["name"])
            if header["empty"] is not None:
                self._written.append("{}")
            elif isinstance(arguments, TaggedArguments):
                yield from self._read_tags(arguments, self._schemas[header["name"]])
            else:
                yield from read_literal(source, arguments, self._written.append)
            if patterns.late_name and (found := (yield from source.take(patterns.late_name))):
                self._begin(found["name"])
            self.flush()
            self._is_named = False
        self.has_text = bool((yield from source.take(patterns.before_text)))

    def _read_tags(self, tags: TaggedArguments, schema: Json) -> ParserStep[None]:
        source, patterns, lead = self.source, self._patterns, "{"
        while key := (yield from source.take(patterns.key)):
            self._written.append(f'{lead}"{escaped(name := key[1].rstrip())}": ')
            for opener, way in patterns.openers:
                if not (yield from source.take(opener)):
                    continue
                if way == tags.string:
                    kinds = {"string"} if tags.literals else kinds_of(properties_of(schema).get(name), schema)
                    yield from self._read_bare(tags, way, name, kinds)
                else:
                    yield from read_literal(source, tags.syntax, self._written.append)
                    yield from source.take(patterns.closer(way))
                break
            if not (yield from source.take(patterns.separator)):
                break
            lead = ", "
        self._written.append("}")

    def _read_bare(
        self, tags: TaggedArguments, way: ValueTags, key: str, kinds: set[str]
    ) -> ParserStep[None]:
        source, write, end = self.source, self._written.append, self._patterns.end_of_string(way, key)
        yield from source.take(regex.compile(to_regex([way.lead])))
        if kinds == {"string"} and tags.encoding == "raw":
            write('"')
            yield from source.until(end, lambda text: write(escaped(text)))
            write('"')
        else:
            parts: list[str] = []
            yield from source.until(end, parts.append)
            value = _typed(_decoded("".join(parts), tags.encoding), kinds, tags.syntax)
            write(json.dumps(value, ensure_ascii=False))
        yield from source.take(end)


def _decoded(text: str, encoding: StringEncoding) -> str:
    match encoding:
        case "cdata" if found := _CDATA.fullmatch(text):
            return found[1]
        case "entities":
            return html.unescape(text)
        case "stripped":
            return text.strip()
    return text


def _typed(text: str, kinds: set[str], syntax: ValueSyntax) -> Any:
    """The value that a bare text stands for. The schema's types decide whether `007` or `30` is a string."""
    text = without_controls(text)
    if kinds != {"string"}:
        with suppress(ValueError, RecursionError):
            is_nested = not syntax.is_json and text.lstrip().startswith(("[", "{"))
            written = as_json(text, syntax) if is_nested else PYTHON_WORDS.get(text.strip(), text)
            value = from_json(written, allow_inf_nan=False)
            json.dumps(value, allow_nan=False)
            kind = kind_of(value)
            fits = "string" not in kinds or kind in kinds or (kind == "integer" and "number" in kinds)
            if fits and kind != "string":
                return value
    return text
