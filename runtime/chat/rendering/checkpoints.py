"""Finds a chat prompt's checkpoints: the places up to which a later prompt is likely to be the same.

A template does not say where a message begins, so short conversations with a mark for a message's text show it.
A count leaves out the tokens that end the message before, and so is early by a few.
"""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from infc.errors import RequestError
from infc.runtime.chat.rendering.history import count_leading_system
from infc.runtime.requests.conversation import Json

_MARK, _OTHER_MARK = secrets.token_hex(8), secrets.token_hex(8)
_USER: Json = {"role": "user", "content": _MARK}


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common beginning."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(place for place in range(length) if first[place] != second[place])


@dataclass(frozen=True)
class CheckpointFinder:
    text: str
    """What the template wrote."""
    closing: str
    """What infc added to it."""
    tokens: list[int]
    render: Callable[[list[Json], list[Json]], str]
    """Turns messages and tools into a prompt's text."""
    encode: Callable[[str], list[int]]

    def find(self, messages: list[Json], tools: list[Json], is_continued: bool) -> tuple[int, ...]:
        """The checkpoints, as counts of tokens. A place that the template does not show is left out."""
        counts = set()
        with suppress(RequestError):
            counts.add(self._after_system(messages, tools))
        with suppress(RequestError):
            counts.add(self._before_last_header(messages, tools, is_continued))
        return tuple(sorted(count for count in counts if count > 0))

    def _after_system(self, messages: list[Json], tools: list[Json]) -> int:
        system = messages[: count_leading_system(messages)]
        if not (system or tools):
            return 0
        before, found, _ = self.render([*system, _USER], tools).partition(_MARK)
        brief = self.render([{"role": "system", "content": _OTHER_MARK}, _USER], [])
        header = brief.partition(_MARK)[0].rpartition(_OTHER_MARK)[2]
        before = before[: len(before) - _common_length(header[::-1], before[::-1])]
        is_prefix = found and self.text.startswith(before)
        return _common_length(self.encode(before), self.tokens) if is_prefix else 0

    def _before_last_header(self, messages: list[Json], tools: list[Json], is_continued: bool) -> int:
        if not (complete := messages[:-1] if is_continued else messages):
            return 0
        # What follows a tool's result can depend on its call.
        results = len(list(takewhile(lambda each: each["role"] == "tool", reversed(complete))))
        turn = [*complete[-results - 1 : -1], complete[-1] | {"content": _MARK}]
        last = [{"role": "user", "content": _OTHER_MARK}, *turn] if results else [_USER]
        _, found, header = self.render(last, []).rpartition(_MARK)
        text = self.render(complete, tools) if is_continued else self.text
        if not (found and text.endswith(header)):
            return 0
        rest = self.encode(self.text[_common_length(text.removesuffix(header), self.text) :] + self.closing)
        count = len(self.tokens) - len(rest)
        # A token may lie across the cut.
        return count - (self.tokens[count:] != rest)
