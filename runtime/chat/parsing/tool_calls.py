"""Turns the text of tool calls into pieces of JSON, as it comes. A grammar has made that text well formed."""

import html
import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import regex
from pydantic_core import from_json

from infc.runtime.chat.formats import (
    AFTER_STRING,
    StringEncoding,
    TaggedArguments,
    ToolCallFormat,
    ValueSyntax,
    ValueTags,
)
from infc.runtime.chat.markup import END, KEY, NAME, SPACE, SPACES, any_of, to_regex, without_controls
from infc.runtime.chat.parsing.scanner import ParserInput, ParserStep
from infc.runtime.chat.schemas import is_of_type, properties_of, types_of
from infc.runtime.requests.conversation import CallDelta, Json

_ANY_SPACE = f"[{SPACES}]*"
_CDATA = regex.compile(r"(?s)<!\[CDATA\[(.*)\]\]>")
_Write = Callable[[str], object]
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates write earlier calls with these, and so models do."""


_NOT_SPACE, _PUNCTUATION = regex.compile(f"[^{SPACES}]"), regex.compile(r"[{}\[\]:,]")
_END_OF_SCALAR = regex.compile(r"[^\w.+-]")
_COLON, _QUOTE = regex.compile(":"), regex.compile("[\"']")
_STOPS = {quote: regex.compile(rf"[\\{quote}]") for quote in "\"'"}
_ESCAPE = regex.compile(r"\\(?:x(?<code>[0-9a-fA-F]{2})|U(?<code>000[0-9a-fA-F]{5})|[^xU])")
_CHARACTER = regex.compile("(?s:.)")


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
                yield from _read_literal(source, arguments, self._written.append)
            if patterns.late_name and (found := (yield from source.take(patterns.late_name))):
                self._begin(found["name"])
            self.flush()
            self._is_named = False
        if (yield from source.take(patterns.before_text)):
            self.later_text = source.rest

    def _read_tags(self, tags: TaggedArguments, schema: Json) -> ParserStep[None]:
        source, patterns, lead = self.source, self._patterns, "{"
        while key := (yield from source.take(patterns.key)):
            self._written.append(f'{lead}"{_escaped(name := key[1].rstrip())}": ')
            for opener, value_tags in patterns.openers:
                if not (yield from source.take(opener)):
                    continue
                if value_tags == tags.string:
                    types = {"string"} if tags.literals else types_of(properties_of(schema).get(name), schema)
                    yield from self._read_bare(tags, value_tags, name, types)
                else:
                    yield from _read_literal(source, tags.syntax, self._written.append)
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
            yield from _read_raw_string(source, end, write)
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
            written = _as_json(text, syntax) if is_nested else _PYTHON_WORDS.get(text.strip(), text)
            value = from_json(written, allow_inf_nan=False)
            json.dumps(value, allow_nan=False)
            if not isinstance(value, str) and ("string" not in types or is_of_type(value, types)):
                return value
    return text


def _escaped(text: str) -> str:
    """The text as it is written inside a JSON string."""
    return json.dumps(without_controls(text), ensure_ascii=False)[1:-1]


@lru_cache(16)
def _raw_quotes(opener: str, closer: str) -> tuple[regex.Pattern[str], regex.Pattern[str]]:
    return regex.compile(to_regex([opener])), regex.compile(f"{to_regex([closer])}(?={AFTER_STRING}|{END})")


def _read_literal(source: ParserInput, syntax: ValueSyntax, write: _Write) -> ParserStep[None]:
    """Turns one value in JSON, Python's syntax or Gemma's into JSON. It checks nothing, as the grammar has."""
    depth, raw = 0, _raw_quotes(*syntax.quotes) if syntax.quotes else None
    while True:
        yield from source.until(_NOT_SPACE, len)
        if sign := (yield from source.take(_PUNCTUATION)):
            write(sign[0] + " " * (sign[0] in ":,"))
            depth += (sign[0] in "{[") - (sign[0] in "}]")
        elif raw and (yield from source.take(raw[0])):
            yield from _read_raw_string(source, raw[1], write)
        elif quote := (yield from source.take(_QUOTE)):
            yield from _escaped_string(source, quote[0], write)
        else:
            parts: list[str] = []
            yield from source.until(_PUNCTUATION if depth else _END_OF_SCALAR, parts.append)
            word = "".join(parts).strip(SPACES)
            is_key = depth and (yield from source.take(_COLON))
            write(f'"{_escaped(word)}": ' if is_key else _PYTHON_WORDS.get(word, word))
        if depth <= 0:
            return


def _read_raw_string(source: ParserInput, closer: regex.Pattern[str], write: _Write) -> ParserStep[None]:
    """Reads a string in which nothing is escaped, up to and with its closer."""
    write('"')
    yield from source.until(closer, lambda text: write(_escaped(text)))
    yield from source.take(closer)
    write('"')


def _escaped_string(source: ParserInput, quote: str, write: _Write) -> ParserStep[None]:
    write('"')
    while True:
        yield from source.until(_STOPS[quote], lambda text: write(_escaped(text)))
        if not (escape := (yield from source.take(_ESCAPE))):
            yield from source.take(_CHARACTER)
            write('"')
            return
        if escape["code"]:
            write(json.dumps(chr(int(escape["code"], 16)))[1:-1])
        else:
            write("'" if escape[0] == "\\'" else escape[0])


def _as_json(text: str, syntax: ValueSyntax) -> str:
    """Converts a whole text to JSON. It raises ValueError unless that is one whole value."""
    source, parts = ParserInput(text.rstrip(SPACES) + END), list[str]()

    def read() -> ParserStep[None]:
        yield from _read_literal(source, syntax, parts.append)
        if not (yield from source.take(regex.compile(END))):
            yield

    if next(read(), True) is None:
        raise ValueError("not one value")
    return "".join(parts)
