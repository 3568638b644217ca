"""The patterns with which the output parser finds where an answer's parts begin and end."""

from functools import lru_cache

import regex

from infc.runtime.chat.formats.chat_format import ChatFormat
from infc.runtime.chat.formats.markup import CONTROL, SPACE, to_regex
from infc.runtime.chat.formats.output import ToolCallFormat

_NEVER = "(?!)"
_NOT_MENTIONED = "(?<![ `'\"])"
"""A sentence that mentions a marker has a space or a quote before it."""
_FENCE = r"(?<=\n)```[^`\n]{0,32}\n"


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
