"""The notation in which a format's fixed texts are kept, and in which an answer is read.

A control token is two lone surrogates that hold its id. No decoded text has those, so the token is never confused
with its spelling. The parts of a format that vary, such as a tool's name, are Unicode noncharacters.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from os.path import commonprefix

import regex

NAME, ID, INDEX, KEY, SPACE, TEXT = map(chr, range(0xFDD0, 0xFDD6))
"""Slots for a tool's name, a call's id and number, an argument's name, optional white space, and the answer's text."""
SPACES, MAX_SPACES = " \t\r\n", 32
CONTROL = re.compile("[\ud800-\udbff][\udc00-\udfff]")
MARKER = regex.compile(
    r"<{2,}[^<>\s][^<>\n]{0,63}>{2,}|<[^<>\s][^<>\n]{0,63}(?:>|(?<open>\Z))"
    f"|{CONTROL.pattern}"
    r"|\[\[/?[A-Za-z_][\w /:-]*\]\]|\[/?[A-Za-z_][\w /:-]*\]"
    r"|(?![\x00-\x7f])[\p{Ps}«◁][^\p{Pe}»▷\n]{1,63}[\p{Pe}»▷]"
    r"|(?<fence>[@#§%$~^*|!¤]+)[\w/-]+\g<fence>"
)
"""What stands out from ordinary text: a control token, or a word in brackets. `open` is set for `<function=`."""
_ATOM = regex.compile(rf"{MARKER.pattern}|\w+|(?s:.)")
_WORD_EDGE = re.compile(rf"[\w{NAME}{ID}{INDEX}{KEY}]?")


def control(token: int) -> str:
    return chr(0xD800 + (token >> 10)) + chr(0xDC00 + (token & 1023))


def token_of(text: str) -> int:
    return (ord(text[0]) - 0xD800) << 10 | ord(text[1]) - 0xDC00


END = control((1 << 20) - 1)
"""The end of an answer that has stopped by itself."""


def marked(text: str, controls: Mapping[str, int]) -> str:
    """Turns the spellings of control tokens into the tokens."""
    if not (present := sorted(filter(text.__contains__, controls), key=len, reverse=True)):
        return text
    return re.sub("|".join(map(re.escape, present)), lambda found: control(controls[found[0]]), text)


def without_controls(text: str) -> str:
    return text if text.isascii() else CONTROL.sub("", text)


def _atoms(text: str) -> list[str]:
    return [found[0] for found in _ATOM.finditer(text)]


def common_start(*texts: str) -> str:
    """The text with which they all begin. It never ends inside a marker or a word."""
    return "".join(commonprefix(list(map(_atoms, texts))))  # noqa: RUF071


def common_end(*texts: str) -> str:
    """The text with which they all end. It never begins inside a marker or a word."""
    return "".join(reversed(commonprefix([_atoms(text)[::-1] for text in texts])))  # noqa: RUF071


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def relax_spaces(text: str) -> str:
    """Makes white space optional after each marker, and wherever the text has some that is not between two words."""

    def loosen(space: re.Match[str]) -> str:
        neighbours = text[: space.start()][-1:], text[space.end() :][:1]
        return space[0] if all(map(_WORD_EDGE.fullmatch, neighbours)) else SPACE

    spaced = re.sub(r"\s+", loosen, text)
    spaced = MARKER.sub(lambda found: found[0] + SPACE * (found["open"] is None), spaced)
    return re.sub(f"{SPACE}+|(?<=>)(?=<)", SPACE, spaced)


def id_pattern(following: str) -> str:
    """A pattern for a call's id that this text follows."""
    punctuation = "".join(delimiter for delimiter in ".:-" if delimiter != following[:1])
    return f"[A-Za-z0-9_{punctuation}]{{1,64}}"


def to_regex(texts: Iterable[str], key: str = "") -> str:
    """A pattern for any of these texts, given the pattern for an argument's name. A tool's is the group `tool`."""
    slots = {
        NAME: r"(?<tool>[\w.:/@-]{1,128})",
        KEY: key,
        INDEX: "[0-9]{1,6}",
        SPACE: f"[{SPACES}]{{0,{MAX_SPACES}}}",
    }

    def convert(text: str) -> str:
        text = re.sub(f"{SPACE}+", SPACE, text)
        return "".join(
            id_pattern(text[place + 1 :]) if char == ID else slots.get(char, re.escape(char))
            for place, char in enumerate(text)
        )

    longest_first = sorted(set(texts), key=lambda text: (-len(text), text))
    return f"(?:{'|'.join(map(convert, longest_first))})" if longest_first else "(?!)"


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these plain texts. As a tree, it takes no longer for a thousand than for a few."""
    rests = sorted(set(texts))
    branches = [
        re.escape(char) + any_of(text[1:] for text in group)
        for char, group in groupby(filter(None, rests), lambda text: text[0])
    ]
    if "" not in rests and len(branches) < 2:
        return branches[0] if branches else "(?!)"
    return f"(?:{'|'.join(branches)}){'?' * ('' in rests)}" if branches else ""


def distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
