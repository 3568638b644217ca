"""Finds where an answer's parts begin and end, as its text comes. The time is in proportion to its length."""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

import regex
from regex import Match, Pattern

from infc.runtime.chat.chat_format import ChatFormat
from infc.runtime.chat.formats import ToolCallFormat
from infc.runtime.chat.markup import CONTROL, SPACE, SPACES, to_regex

_MAX_HELD_SPACES, _MAX_MATCH_LENGTH = 256, 1024
_Result = TypeVar("_Result")
ParserStep = Generator[None, None, _Result]
"""A step of a parser, which yields whenever it needs more text."""
_NEVER = "(?!)"
_NOT_MENTIONED = "(?<![ `'\"])"
"""A sentence that mentions a marker has a space or a quote before it."""
_FENCE = r"(?<=\n)```[^`\n]{0,32}\n"


class StringScanner:
    """Finds fixed texts, such as stop strings. It holds back what may be the start of one."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(markers)
        self._starts = re.compile("|".join({re.escape(each[0]) for each in self._markers}))
        self.held = ""

    def feed(self, piece: str, last: bool = False) -> tuple[str, str | None, str]:
        """The text that is known to be no part of a marker, then the marker that follows it and the rest, if any."""
        text, self.held = self.held + piece, ""
        starts = [found.start() for found in self._starts.finditer(text)]
        for place in starts:
            if text.startswith(self._markers, place):
                marker = next(each for each in self._markers if text.startswith(each, place))
                return text[:place], marker, text[place + len(marker) :]
        if last:
            return text, None, ""
        openings = (place for place in starts if any(each.startswith(text[place:]) for each in self._markers))
        end = next(openings, len(text))
        self.held = text[end:]
        return text[:end], None, ""


def _earliest(pattern: Pattern[str], text: str, first: int) -> Match[str] | None:
    """The first match, whole or begun. A search alone prefers a later one that is whole."""
    found = pattern.search(text, first, partial=True)
    if not found or found.partial:
        return found
    earlier = range(max(first, len(text) - _MAX_MATCH_LENGTH), found.start())
    return next(filter(None, (pattern.match(text, place, partial=True) for place in earlier)), found)


class PatternScanner:
    """Finds matches of a pattern. It holds back white space too, so that this comes out with the next match."""

    def __init__(self, pattern: Pattern[str]) -> None:
        self.pattern = pattern
        """It may look one character behind."""
        self._text = "\n"
        """That character, and what is held back."""

    def would_match(self, piece: str) -> bool:
        return bool(self.pattern.search(self._text + piece, 1))

    def reject(self, found: Match[str]) -> tuple[str, str]:
        """Splits the last match into its first character, which is then past, and a text to be fed again."""
        self._text = found[0][0]
        return found[0][0], found[0][1:]

    def feed(self, piece: str, last: bool) -> tuple[str, Match[str] | None, str]:
        """The text that is known to be no part of a match, then the match that follows it and the rest, if any."""
        text = self._text + piece
        found = self.pattern.search(text, 1) if last else _earliest(self.pattern, text, 1)
        if found and not found.partial:
            self._text = found[0][-1]
            return text[1 : found.start()], found, text[found.end() :]
        end = found.start() if found else len(text)
        if not last:
            end = max(1, end - _MAX_HELD_SPACES, len(text[:end].rstrip(SPACES)))
        self._text = text[end - 1 :]
        return text[1:end], None, ""


class ParserInput:
    """The input of a parser that is written as a generator."""

    def __init__(self, text: str = "") -> None:
        self._text, self._place = text, 0

    def add(self, piece: str) -> None:
        self._text, self._place = self._text[self._place :] + piece, 0

    @property
    def rest(self) -> str:
        return self._text[self._place :]

    def take(self, pattern: Pattern[str]) -> ParserStep[Match[str] | None]:
        """Consumes a match of limited length, or gives None as soon as it is certain that none comes next."""
        while (found := pattern.match(self._text, self._place, partial=True)) and found.partial:
            yield
        if found:
            self._place = found.end()
        return found

    def until(self, pattern: Pattern[str], receive: Callable[[str], object]) -> ParserStep[None]:
        """Hands over all text before the next match, as it comes."""
        while True:
            found = _earliest(pattern, self._text, self._place)
            end = found.start() if found else len(self._text)
            if end > self._place:
                receive(self._text[self._place : end])
                self._place = end
            if found and not found.partial:
                return
            yield


def call_openers(format: ToolCallFormat) -> tuple[str, str, str]:
    """Patterns for the start of calls: by a control token, by a text, and by one that must begin the answer."""
    starts = [start for start in format.starts if start not in format.first_starts]
    early = list(filter(None, map(format.early_trigger, starts)))
    certain, first = (
        to_regex([each for start in some for each in format.triggers(start)], format.key_pattern)
        for some in (starts, format.first_starts)
    )
    return to_regex(filter(CONTROL.search, early)), f"{_NOT_MENTIONED}{to_regex(early)}|{certain}", first


class OutputPatterns:
    """A pattern for each state of the output parser. The group that a match has says what it is."""

    def __init__(self, chat_format: ChatFormat, may_call: bool, is_eager: bool) -> None:
        tags, content_tags, marked = chat_format.reasoning, chat_format.content_tags, chat_format.marked
        format = chat_format.call_format if may_call else None
        token, plain, first = call_openers(format) if format else (_NEVER, _NEVER, _NEVER)
        opener, closer = ([marked(tags.opener)], [marked(tags.closer)]) if tags else ([], [])
        label = marked(tags.label.strip()) if tags else ""
        self.opening = regex.compile(to_regex(SPACE + each for each in opener))
        self.label = regex.compile(to_regex([label]) + r"(?:\s|(?=\S))" * bool(label))
        early_call = _NEVER if is_eager else f"{token}|(?<=\n)(?:{plain})"
        self.reasoning = regex.compile(f"{to_regex(closer)}|(?<call>{early_call})")
        """Some models go from their reasoning straight to a call, on a new line."""
        stray_closers = [each for each in closer if each not in "".join(content_tags.closers)]
        self.lead = regex.compile(to_regex(SPACE + each for each in (*content_tags.openers, *stray_closers)))
        """The markup that may come before the text, such as the closer of reasoning that was never opened."""

        closers = to_regex([*content_tags.closers, *(each.lstrip() for each in content_tags.closers)])
        reopener = to_regex(each for each in opener if CONTROL.fullmatch(each) and not is_eager)
        has_fences = format and not is_eager and not any(start.startswith("`") for start in format.starts)

        def text(call: str = _NEVER, first: str = _NEVER, fence: str = _NEVER) -> regex.Pattern[str]:
            return regex.compile(
                f"(?<call>{call})|(?<first>{first})|(?<closer>{closers})|(?<reasoning>{reopener})|(?<fence>{fence})"
            )

        fence = _FENCE if has_fences else _NEVER
        self.has_no_markers = not format and closers == reopener == _NEVER
        """Whether all that follows the start of the text is text too."""
        self.first_text = text(f"{token}|{plain}", first, fence)
        """The pattern for text until the answer has said something."""
        self.text = text(_NEVER if is_eager else f"{token}|{plain}", fence=fence)
        self.code = text(token, fence="```")
        """Inside a code block, a call is only an example."""
        self.later_text = text()
        """The pattern for text after the calls."""


patterns_for = lru_cache(32)(OutputPatterns)
