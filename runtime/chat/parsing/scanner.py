"""Finds markers in a text that comes in pieces. Each scanner takes time in proportion to the text's length."""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from regex import Match, Pattern

from infc.runtime.chat.formats.markup import SPACES

_MAX_HELD_SPACES, _MAX_MATCH_LENGTH = 256, 1024
_Result = TypeVar("_Result")
ParserStep = Generator[None, None, _Result]
"""A step of a parser, which yields whenever it needs more text."""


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
