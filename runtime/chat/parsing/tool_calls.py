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

from infc.runtime.chat.formats.markup import END, KEY, NAME, SPACE, SPACES, any_of, to_regex, without_controls
from infc.runtime.chat.formats.output import (
    StringEncoding,
    TaggedArguments,
    ToolCallFormat,
    ValueSyntax,
    ValueTags,
)
from infc.runtime.chat.parsing.literals import PYTHON_WORDS, as_json, escaped, read_literal, read_raw_string
from infc.runtime.chat.parsing.scanner import ParserInput, ParserStep
from infc.runtime.chat.schemas.lookup import is_of_type, properties_of, types_of
from infc.runtime.requests.conversation import CallDelta, Json

_ANY_SPACE = f"[{SPACES}]*"
_CDATA = regex.compile(r"(?s)<!\[CDATA\[(.*)\]\]>")


class _CallPatterns:
    """What the parser looks for, in one format and for one set of tools."""

    def __init__(self, format: ToolCallFormat, names: tuple[str, ...]) -> None:
        known, tags = f"(?<name>{any_of(names)})", format.arguments
        self._key_pattern = format.key_pattern
        after_empty = (more.removeprefix(NAME) for more in format.empty.more)
        leads = *format.starts, *format.suffixes.more, *after_empty
        heads = self._any(*(head.removeprefix(NAME) for head in format.heads))
        first = self._any(KEY + tags.after_key if isinstance(tags, TaggedArguments) else SPACE + "{")
        empty = self._any(*(suffix.delimiter.removeprefix(NAME) for suffix in format.empty.each()))
        name = known * format.heads[0].startswith(NAME)
        self.header = regex.compile(
            f"{_ANY_SPACE}{self._any(*leads)}{name}(?:{heads}(?={first})|(?<empty>(?={empty})))"
        )
        """It reaches from the last call's arguments, or the start, up to the next call's."""
        self.before_text = regex.compile(
            f"{_ANY_SPACE}{self._any(*format.before_later_text)}(?=[^{SPACES}\ud800-\udfff])"
        )
        self.late_name = None
        if not name:
            parts = (suffix.partition(NAME) for suffix in (*format.suffixes.more, *format.suffixes.ends))
            # Only a character that must follow the name tells it from the beginning of a longer one.
            named = "|".join(
                self._any(before) + known + self._any(after[: 1 + after.startswith(SPACE)])
                for before, _, after in parts
            )
            self.late_name = regex.compile(f"(?={_ANY_SPACE}(?:{named}))")
        if isinstance(tags, TaggedArguments):
            after_calls = (suffix.delimiter for suffix in format.suffixes.each())
            self._after_value = self._any(tags.next_argument, *after_calls)
            self.key = regex.compile(f"{_ANY_SPACE}({self._key_pattern}){self._any(tags.after_key)}")
            self.separator = regex.compile(
                f"{_ANY_SPACE}(?={self._any(tags.next_argument)}){self._any(tags.separator)}"
            )
            all_tags = sorted(filter(None, (tags.string, *tags.literals)), key=lambda each: -len(each.opener))
            self.openers = [(regex.compile(self._any(each.opener)), each) for each in all_tags]

    def _any(self, *texts: str) -> str:
        return to_regex(texts, self._key_pattern)

    def end_of_string(self, value_tags: ValueTags, key: str) -> regex.Pattern[str]:
        """The end of an unquoted string. A closer counts only before the next argument or the call's end."""
        closer = self._any(value_tags.closer.replace(KEY, key))
        return regex.compile(f"{self._any(value_tags.trail)}?{closer}(?={self._after_value})|(?={END})")

    def closer(self, value_tags: ValueTags) -> regex.Pattern[str]:
        return regex.compile(f"{_ANY_SPACE}{self._any(value_tags.closer.rstrip(SPACE))}")


_patterns_for = lru_cache(32)(_CallPatterns)


class ToolCallParser:
    """Parses the text from the first call's start, which `END` follows if the answer stops by itself."""

    def __init__(self, format: ToolCallFormat, schemas: Mapping[str, Json]) -> None:
        self.state = _ParserState(format, schemas)
        self._steps = self.state.read()

    def feed(self, piece: str) -> tuple[CallDelta, ...]:
        self.state.source.add(piece)
        next(self._steps, None)
        self.state.flush()
        deltas, self.state.deltas = self.state.deltas, []
        return tuple(deltas)


class _ParserState:
    """The parser's state. It is apart from the generator that refers to it, so that the two make no cycle."""

    def __init__(self, format: ToolCallFormat, schemas: Mapping[str, Json]) -> None:
        self._format, self._schemas, self._patterns = format, schemas, _patterns_for(format, tuple(schemas))
        self.source, self.count, self._is_named = ParserInput(), 0, False
        self.deltas: list[CallDelta] = []
        self._written: list[str] = []
        self.later_text = ""
        """The start of a text that has begun after the calls. The parser takes no more then."""

    def flush(self) -> None:
        if self._written and self._is_named:
            self.deltas.append(CallDelta(self.count - 1, "".join(self._written)))
            self._written.clear()

    def _begin(self, name: str) -> None:
        self.deltas.append(CallDelta(self.count, id=f"call_{secrets.token_hex(12)}", name=name))
        self.count, self._is_named = self.count + 1, True

    def read(self) -> ParserStep[None]:
        source, patterns, arguments = self.source, self._patterns, self._format.arguments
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
        if (yield from source.take(patterns.before_text)):
            self.later_text = source.rest

    def _read_tags(self, tags: TaggedArguments, schema: Json) -> ParserStep[None]:
        source, patterns, lead = self.source, self._patterns, "{"
        while key := (yield from source.take(patterns.key)):
            self._written.append(f'{lead}"{escaped(name := key[1].rstrip())}": ')
            for opener, value_tags in patterns.openers:
                if not (yield from source.take(opener)):
                    continue
                if value_tags == tags.string:
                    types = {"string"} if tags.literals else types_of(properties_of(schema).get(name), schema)
                    yield from self._read_bare(tags, value_tags, name, types)
                else:
                    yield from read_literal(source, tags.syntax, self._written.append)
                    yield from source.take(patterns.closer(value_tags))
                break
            if not (yield from source.take(patterns.separator)):
                break
            lead = ", "
        self._written.append("}")

    def _read_bare(
        self, tags: TaggedArguments, value_tags: ValueTags, key: str, types: set[str]
    ) -> ParserStep[None]:
        source, write, end = self.source, self._written.append, self._patterns.end_of_string(value_tags, key)
        yield from source.take(regex.compile(to_regex([value_tags.lead])))
        if types == {"string"} and tags.encoding == "raw":
            yield from read_raw_string(source, end, write)
            return
        parts: list[str] = []
        yield from source.until(end, parts.append)
        value = _typed(_decoded("".join(parts), tags.encoding), types, tags.syntax)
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


def _typed(text: str, types: set[str], syntax: ValueSyntax) -> Any:
    """The value that a bare text stands for. The schema's types decide whether `007` or `30` is a string."""
    text = without_controls(text)
    if types != {"string"}:
        with suppress(ValueError, RecursionError):
            is_nested = not syntax.is_json and text.lstrip().startswith(("[", "{"))
            written = as_json(text, syntax) if is_nested else PYTHON_WORDS.get(text.strip(), text)
            value = from_json(written, allow_inf_nan=False)
            json.dumps(value, allow_nan=False)
            if not isinstance(value, str) and ("string" not in types or is_of_type(value, types)):
                return value
    return text
