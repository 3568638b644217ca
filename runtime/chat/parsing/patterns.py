"""The patterns with which the reader finds where an answer's parts begin and end."""

from functools import lru_cache

import regex

from infc.runtime.chat.formats.chat_format import ChatFormat
from infc.runtime.chat.formats.markup import CONTROL, SPACE, to_regex
from infc.runtime.chat.formats.output import TaggedArguments, ToolCallFormat

_NEVER = "(?!)"
_NOT_MENTIONED = "(?<![ `'\"])"
"""A sentence that mentions a marker has a space or a quote before it."""
_FENCE = r"(?<=\n)```[^`\n]{0,32}\n"


def call_openers(form: ToolCallFormat) -> tuple[str, str, str]:
    """Patterns for the start of calls: by a control token, by a text, and by one that must begin the answer."""
    key = form.arguments.key_pattern if isinstance(form.arguments, TaggedArguments) else ""
    starts = [start for start in form.starts if start not in form.first_starts]
    early = list(filter(None, map(form.early_opener, starts)))
    sure, first = (
        to_regex([each for start in some for each in form.sure_openers(start)], key)
        for some in (starts, form.first_starts)
    )
    return to_regex(filter(CONTROL.search, early)), f"{_NOT_MENTIONED}{to_regex(early)}|{sure}", first


class OutputPatterns:
    """The group that a match has says what it is."""

    def __init__(self, dialect: ChatFormat, may_call: bool, is_eager: bool) -> None:
        form, tags, wrappers = dialect.form if may_call else None, dialect.reasoning, dialect.wrappers
        token, plain, first = call_openers(form) if form else (_NEVER, _NEVER, _NEVER)
        opener, closer = ([dialect.marked(each)] for each in (tags.opener, tags.closer)) if tags else ([], [])
        label = dialect.marked(tags.label.strip()) if tags else ""
        self.opening = regex.compile(to_regex(SPACE + each for each in opener))
        self.label = regex.compile(to_regex([label]) + r"(?:\s|(?=\S))" * bool(label))
        hasty = _NEVER if is_eager else f"{token}|(?<=\n)(?:{plain})"
        self.reasoning = regex.compile(f"{to_regex(closer)}|(?<call>{hasty})")
        """Some models go from their reasoning straight to a call, on a new line."""
        stray = [each for each in closer if each not in "".join(wrappers.closers)]
        self.lead = regex.compile(to_regex(SPACE + each for each in (*wrappers.openers, *stray)))
        """The markup that may come before the text, such as the closer of reasoning that was never opened."""

        closers = to_regex([*wrappers.closers, *(each.lstrip() for each in wrappers.closers)])
        reopener = to_regex(each for each in opener if CONTROL.fullmatch(each) and not is_eager)
        has_fences = form and not is_eager and not any(start.startswith("`") for start in form.starts)

        def text(call: str, first: str, fence: str) -> regex.Pattern[str]:
            return regex.compile(
                f"(?<call>{call})|(?<first>{first})|(?<closer>{closers})|(?<reasoning>{reopener})|(?<fence>{fence})"
            )

        self.has_no_markers = not form and closers == reopener == _NEVER
        """Whether all that follows the start of the text is text too."""
        self.first_text = text(f"{token}|{plain}", first, _FENCE if has_fences else _NEVER)
        """Until the answer has said something."""
        self.text = text(_NEVER if is_eager else f"{token}|{plain}", _NEVER, _FENCE if has_fences else _NEVER)
        self.code = text(token, _NEVER, "```")
        """Inside a code block, a call is only an example."""
        self.later_text = text(_NEVER, _NEVER, _NEVER)
        """After the calls."""


patterns_for = lru_cache(32)(OutputPatterns)
