"""Takes regular expressions apart, to give a schema's `pattern` its meaning and to make a text that one matches."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, product

import regex

from infc.errors import RequestError

_TOKEN = re.compile(
    r"(?s)(?P<atom>\\[pPxu]\{[^}]*\}|\\u\w{4}|\\x\w\w|\\[pP]\w|\\."
    r"|\[\^?(?:\\.|\[:\w+:\]|[^\]\\])*+\]|\(\?(?:P?<\w+>|<?[=!]|[a-zA-Z-]*[:)])|.)"
    r"(?:(?P<count>[*+?]|\{\d{1,9}(?:,\d{0,9})?\})[?+]?)?"
)
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\Z", r"\z")
_ANY, _NOTHING = "(?s:.*)", r"[^\s\S]"
_LONGEST, _DEEPEST = 200_000, 100


@dataclass(frozen=True)
class _Item:
    text: str
    """An atom, or the text that opens a group."""
    least: int = 1
    most: int | None = 1
    branches: "list[list[_Item]] | None" = None

    @property
    def is_lookaround(self) -> bool:
        return self.text in ("(?=", "(?!", "(?<=", "(?<!")

    @property
    def has_anchor(self) -> bool:
        inner = (item for branch in self.branches or () for item in branch)
        return self.text in _STARTS + _ENDS or (
            not self.is_lookaround and any(item.has_anchor for item in inner)
        )

    @property
    def may_be_empty(self) -> bool:
        return not self.least or any(
            all(item.may_be_empty for item in branch) for branch in self.branches or ()
        )

    def __str__(self) -> str:
        inner = (
            "" if self.branches is None else "|".join("".join(map(str, each)) for each in self.branches) + ")"
        )
        # A group may be written twice, and a name may not.
        return re.sub(r"^\(\?P?<\w+>", "(", self.text) + inner + _count(self.least, self.most)


def _count(least: int, most: int | None) -> str:
    return "" if least == most == 1 else f"{{{least},{'' if most is None else most}}}"


def _bounds(count: str | None) -> tuple[int, int | None]:
    count = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}.get(count or "", count or "{1}")
    least, comma, most = count.strip("{}").partition(",")
    return int(least), (int(most) if most else None) if comma else int(least)


def _parse(tokens: Iterator[re.Match[str]], opener: str = "", depth: int = 0) -> _Item:
    branches: list[list[_Item]] = [[]]
    for token in tokens:
        text = token["atom"]
        if text == ")" and opener:
            return _Item(opener, *_bounds(token["count"]), branches)
        if text == ")" or (text == "|" and token["count"]) or depth > _DEEPEST:
            break
        if text == "|":
            branches.append([])
        elif text.startswith("(") and not text.endswith(")"):
            branches[-1].append(_parse(tokens, text, depth + 1))
        else:
            branches[-1].append(_Item(_in_rust_syntax(text), *_bounds(token["count"])))
    else:
        if not opener:
            return _Item("(?:", branches=branches)
    raise RequestError("Invalid schema or pattern: its brackets do not match, or are nested too deeply.")


def _in_rust_syntax(atom: str) -> str:
    """JavaScript takes `[^]` for any character, and the dash in `[\\w-.]` for itself."""
    if atom == "[^]":
        return "(?s:.)"
    return re.sub(r"(\\[wds])-|\\.", lambda found: found[1] + r"\-" if found[1] else found[0], atom)


_Ways = dict[tuple[bool, bool], tuple[str, bool]]
"""By whether a match touches `^` and `$`: a pattern with no anchors, and whether it matches the empty text."""


def _add(ways: _Ways, anchors: tuple[bool, bool], pattern: str, may_be_empty: bool) -> None:
    if anchors in ways:
        pattern, may_be_empty = f"(?:{ways[anchors][0]}|{pattern})", may_be_empty or ways[anchors][1]
    if len(pattern) > _LONGEST:
        raise RequestError("Invalid schema or pattern: it has too many anchors inside repeated groups.")
    ways[anchors] = pattern, may_be_empty


def _joined(first: _Ways, second: _Ways) -> _Ways:
    """All that comes before a `^` or after a `$` must be empty."""
    ways: _Ways = {}
    for ((starts, ends), (left, is_left_empty)), ((restarts, also_ends), (right, is_right_empty)) in product(
        first.items(), second.items()
    ):
        if (is_left_empty or not restarts) and (is_right_empty or not ends):
            pattern = left * (not restarts) + right * (not ends)
            _add(ways, (starts or restarts, ends or also_ends), pattern, is_left_empty and is_right_empty)
    return ways


def _ways_of(item: _Item) -> _Ways:
    once: _Ways = {}
    if item.branches is None:
        once[item.text in _STARTS, item.text in _ENDS] = "", True
    for branch in item.branches or ():
        ways: _Ways = {(False, False): ("", True)}
        for has_anchor, run in groupby(branch, lambda each: each.has_anchor):
            items = list(run)
            plain = "".join(map(str, items)), all(each.may_be_empty for each in items)
            for part in map(_ways_of, items) if has_anchor else [{(False, False): plain}]:
                ways = _joined(ways, part)
        flags = item.text if item.text.endswith(":") else "(?:"
        for anchors, (pattern, may_be_empty) in ways.items():
            _add(once, anchors, f"{flags}{pattern})", may_be_empty)
    return _repeated(once, item.least, item.most)


def _repeated(once: _Ways, least: int, most: int | None) -> _Ways:
    """Only the first and the last of several matches can touch an anchor."""
    cases = [{(False, False): ("", True)}] * (least == 0) + [once] * (least <= 1 and most != 0)
    if most is None or most > 1:
        pattern, may_be_empty = once.get((False, False), (_NOTHING, False))
        middle = f"(?:{pattern}){_count(max(least - 2, 0), most and most - 2)}", may_be_empty or least <= 2
        cases.append(_joined(_joined(once, {(False, False): middle}), once))
    ways: _Ways = {}
    for case in cases:
        for anchors, way in case.items():
            _add(ways, anchors, *way)
    return ways


def whole_match(pattern: str) -> str:
    """A pattern with no anchors for the whole of every text in which a schema's `pattern` is found."""
    if len(pattern) > _LONGEST:
        raise RequestError(f"A schema's pattern is over {_LONGEST:,} characters. Shorten it.")
    if flags := re.match(r"\((\?[a-zA-Z]+)\)", pattern):
        pattern = f"({flags[1]}:{pattern[flags.end() :]})"
    ways = _ways_of(_parse(_TOKEN.finditer(pattern)))
    branches = [_ANY * (not starts) + text + _ANY * (not ends) for (starts, ends), (text, _) in ways.items()]
    return f"(?:{'|'.join(branches) or _NOTHING})"


def example(pattern: str, groups: Mapping[str, str]) -> str:
    """A short text that the pattern matches, with these texts for its named groups. It has optional white space."""

    def written(item: _Item) -> str:
        if (name := re.fullmatch(r"\(\?P?<(\w+)>", item.text)) and name[1] in groups:
            return groups[name[1]]
        is_flag = item.text.startswith("(?") and not item.branches
        if item.is_lookaround or is_flag or item.text in (*_STARTS, *_ENDS, r"\b"):
            return ""
        if item.branches:
            texts = ["".join(map(written, branch)) for branch in item.branches]
            text = max(texts, key=lambda each: (any(value in each for value in groups.values()), bool(each)))
            is_wanted = any(value in text for value in groups.values())
        else:
            letters = "\n 0a" + item.text
            text = next((each for each in letters if regex.fullmatch(item.text, each)), "")
            is_wanted = item.text in (r"\s", r"\n", "\n", " ")
        return (text * min(max(item.least, is_wanted), 64))[:1024]

    return written(_parse(_TOKEN.finditer(pattern)))
