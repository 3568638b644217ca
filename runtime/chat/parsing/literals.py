"""Turns a value in JSON, Python's syntax or Gemma's into JSON, as its text comes."""

import json
from collections.abc import Callable
from functools import lru_cache

import regex

from infc.runtime.chat.formats.markup import END, SPACES, to_regex, without_controls
from infc.runtime.chat.formats.output import AFTER_STRING, ValueSyntax
from infc.runtime.chat.parsing.scanner import ParserInput, ParserStep

Write = Callable[[str], object]
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates write earlier calls with these, and so models do."""


_NOT_SPACE, _PUNCTUATION = regex.compile(f"[^{SPACES}]"), regex.compile(r"[{}\[\]:,]")
_END_OF_SCALAR = regex.compile(r"[^\w.+-]")
_COLON, _QUOTE = regex.compile(":"), regex.compile("[\"']")
_STOPS = {quote: regex.compile(rf"[\\{quote}]") for quote in "\"'"}
_ESCAPE = regex.compile(r"\\(?:x(?<code>[0-9a-fA-F]{2})|U(?<code>000[0-9a-fA-F]{5})|[^xU])")
_CHARACTER = regex.compile("(?s:.)")


def escaped(text: str) -> str:
    """The text as it is written inside a JSON string."""
    return json.dumps(without_controls(text), ensure_ascii=False)[1:-1]


@lru_cache(16)
def _raw_quotes(opener: str, closer: str) -> tuple[regex.Pattern[str], regex.Pattern[str]]:
    return regex.compile(to_regex([opener])), regex.compile(f"{to_regex([closer])}(?={AFTER_STRING}|{END})")


def read_literal(source: ParserInput, syntax: ValueSyntax, write: Write) -> ParserStep[None]:
    """Reads one value. It checks nothing, since a grammar has made the text well formed."""
    depth, raw = 0, _raw_quotes(*syntax.quotes) if syntax.quotes else None
    while True:
        yield from source.until(_NOT_SPACE, len)
        if sign := (yield from source.take(_PUNCTUATION)):
            write(sign[0] + " " * (sign[0] in ":,"))
            depth += (sign[0] in "{[") - (sign[0] in "}]")
        elif raw and (yield from source.take(raw[0])):
            yield from read_raw_string(source, raw[1], write)
        elif quote := (yield from source.take(_QUOTE)):
            yield from _escaped_string(source, quote[0], write)
        else:
            parts: list[str] = []
            yield from source.until(_PUNCTUATION if depth else _END_OF_SCALAR, parts.append)
            word = "".join(parts).strip(SPACES)
            is_key = depth and (yield from source.take(_COLON))
            write(f'"{escaped(word)}": ' if is_key else PYTHON_WORDS.get(word, word))
        if depth <= 0:
            return


def read_raw_string(source: ParserInput, closer: regex.Pattern[str], write: Write) -> ParserStep[None]:
    """Reads a string in which nothing is escaped, up to and with its closer."""
    write('"')
    yield from source.until(closer, lambda text: write(escaped(text)))
    yield from source.take(closer)
    write('"')


def _escaped_string(source: ParserInput, quote: str, write: Write) -> ParserStep[None]:
    write('"')
    while True:
        yield from source.until(_STOPS[quote], lambda text: write(escaped(text)))
        if not (escape := (yield from source.take(_ESCAPE))):
            yield from source.take(_CHARACTER)
            write('"')
            return
        if escape["code"]:
            write(json.dumps(chr(int(escape["code"], 16)))[1:-1])
        else:
            write("'" if escape[0] == "\\'" else escape[0])


def as_json(text: str, syntax: ValueSyntax) -> str:
    """Converts a whole text to JSON. It raises ValueError unless that is one whole value."""
    source, parts = ParserInput(text.rstrip(SPACES) + END), list[str]()

    def read() -> ParserStep[None]:
        yield from read_literal(source, syntax, parts.append)
        if not (yield from source.take(regex.compile(END))):
            yield

    if next(read(), True) is None:
        raise ValueError("not one value")
    return "".join(parts)
