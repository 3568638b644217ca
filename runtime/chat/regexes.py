"""Takes regular expressions apart, to give a schema's `pattern` its meaning and to make a text that one matches."""

import re
from collections.abc import Iterator, Mapping, Sequence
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
_MAX_LENGTH, _MAX_DEPTH = 200_000, 100


@dataclass(frozen=True)
class _RegexNode:
    text: str
    """An atom, or the text that opens a group."""
    low: int = 1
    high: int | None = 1
    branches: "Sequence[list[_RegexNode]]" = ()

    @property
    def is_lookaround(self) -> bool:
        return self.text in ("(?=", "(?!", "(?<=", "(?<!")

    @property
    def has_anchor(self) -> bool:
        inner = (item.has_anchor for branch in self.branches for item in branch)
        return self.text in _STARTS + _ENDS or (not self.is_lookaround and any(inner))

    @property
    def may_be_empty(self) -> bool:
        return not self.low or any(all(item.may_be_empty for item in branch) for branch in self.branches)

    def __str__(self) -> str:
        inner = "|".join("".join(map(str, each)) for each in self.branches) + ")" * bool(self.branches)
        # A group may be written twice, and a name may not.
        return re.sub(r"^\(\?P?<\w+>", "(", self.text) + inner + _count(self.low, self.high)


def _count(low: int, high: int | None) -> str:
    return "" if low == high == 1 else f"{{{low},{'' if high is None else high}}}"


def _bounds(count: str | None) -> tuple[int, int | None]:
    count = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}.get(count or "", count or "{1}")
    low, comma, high = count.strip("{}").partition(",")
    return int(low), (int(high) if high else None) if comma else int(low)


def _parse(tokens: Iterator[re.Match[str]], opener: str = "", depth: int = 0) -> _RegexNode:
    branches: list[list[_RegexNode]] = [[]]
    for token in tokens:
        text = token["atom"]
        if text == ")" and opener:
            return _RegexNode(opener, *_bounds(token["count"]), branches)
        if text == ")" or (text == "|" and token["count"]) or depth > _MAX_DEPTH:
            break
        if text == "|":
            branches.append([])
        elif text.startswith("(") and not text.endswith(")"):
            branches[-1].append(_parse(tokens, text, depth + 1))
        else:
            branches[-1].append(_RegexNode(_in_rust_syntax(text), *_bounds(token["count"])))
    else:
        if not opener:
            return _RegexNode("(?:", branches=branches)
    raise RequestError("Invalid schema or pattern: its brackets do not match, or are nested too deeply.")


def _in_rust_syntax(atom: str) -> str:
    """An atom for llguidance. JavaScript takes `[^]` for any character, and the dash in `[\\w-.]` for itself."""
    if atom == "[^]":
        return "(?s:.)"
    return re.sub(r"(\\[wds])-|\\.", lambda found: found[1] + r"\-" if found[1] else found[0], atom)


_Cases = dict[tuple[bool, bool], tuple[str, bool]]
"""By whether a match touches `^` and `$`: a pattern with no anchors, and whether it matches the empty text."""
_EMPTY: _Cases = {(False, False): ("", True)}


def _add(cases: _Cases, anchors: tuple[bool, bool], pattern: str, may_be_empty: bool) -> None:
    if anchors in cases:
        pattern, may_be_empty = f"(?:{cases[anchors][0]}|{pattern})", may_be_empty or cases[anchors][1]
    if len(pattern) > _MAX_LENGTH:
        raise RequestError("Invalid schema or pattern: it has too many anchors inside repeated groups.")
    cases[anchors] = pattern, may_be_empty


def _concatenated(first: _Cases, second: _Cases) -> _Cases:
    """The cases of one pattern followed by another. All that comes before a `^` or after a `$` must be empty."""
    cases: _Cases = {}
    for ((starts, ends), (left, is_left_empty)), ((restarts, also_ends), (right, is_right_empty)) in product(
        first.items(), second.items()
    ):
        if (is_left_empty or not restarts) and (is_right_empty or not ends):
            pattern = left * (not restarts) + right * (not ends)
            _add(cases, (starts or restarts, ends or also_ends), pattern, is_left_empty and is_right_empty)
    return cases


def _cases_of(item: _RegexNode) -> _Cases:
    once: _Cases = {}
    if not item.branches:
        once[item.text in _STARTS, item.text in _ENDS] = "", True
    for branch in item.branches:
        cases = _EMPTY
        for has_anchor, run in groupby(branch, lambda each: each.has_anchor):
            items = list(run)
            plain = "".join(map(str, items)), all(each.may_be_empty for each in items)
            for part in map(_cases_of, items) if has_anchor else [{(False, False): plain}]:
                cases = _concatenated(cases, part)
        flags = item.text if item.text.endswith(":") else "(?:"
        for anchors, (pattern, may_be_empty) in cases.items():
            _add(once, anchors, f"{flags}{pattern})", may_be_empty)
    return _repeated(once, item.low, item.high)


def _repeated(once: _Cases, low: int, high: int | None) -> _Cases:
    """The cases of a repeated pattern. Only the first and the last of its matches can touch an anchor."""
    counts = [_EMPTY] * (low == 0) + [once] * (low <= 1 and high != 0)
    if high is None or high > 1:
        pattern, may_be_empty = once.get((False, False), (_NOTHING, False))
        middle = f"(?:{pattern}){_count(max(low - 2, 0), high and high - 2)}", may_be_empty or low <= 2
        counts.append(_concatenated(_concatenated(once, {(False, False): middle}), once))
    cases: _Cases = {}
    for count in counts:
        for anchors, case in count.items():
            _add(cases, anchors, *case)
    return cases


def whole_match(pattern: str) -> str:
    """A pattern with no anchors for the whole of every text in which a schema's `pattern` is found."""
    if len(pattern) > _MAX_LENGTH:
        raise RequestError(f"A schema's pattern is over {_MAX_LENGTH:,} characters. Shorten it.")
    if flags := re.match(r"\((\?[a-zA-Z]+)\)", pattern):
        pattern = f"({flags[1]}:{pattern[flags.end() :]})"
    cases = _cases_of(_parse(_TOKEN.finditer(pattern)))
    branches = [_ANY * (not starts) + text + _ANY * (not ends) for (starts, ends), (text, _) in cases.items()]
    return f"(?:{'|'.join(branches) or _NOTHING})"


def example(pattern: str, groups: Mapping[str, str]) -> str:
    """A short text that the pattern matches, with these texts for its named groups. It has optional white space."""

    def written(item: _RegexNode) -> str:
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
            chars = "\n 0a" + item.text
            text = next((each for each in chars if regex.fullmatch(item.text, each)), "")
            is_wanted = item.text in (r"\s", r"\n", "\n", " ")
        return (text * min(max(item.low, is_wanted), 64))[:1024]

    return written(_parse(_TOKEN.finditer(pattern)))
