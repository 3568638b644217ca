"""Extends a derived format of calls by what models write although their templates do not."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

from infc.runtime.chat.formats.markup import END, ID, INDEX, MARKER, NAME, SPACE, TEXT, distinct, relax_spaces
from infc.runtime.chat.formats.output import CallSuffixes, ToolCallFormat, ValueSyntax

_ID_MEMBER = rf'"\w+":{SPACE}?"?[{ID}{INDEX}]"?'
_ID = re.compile(
    rf",{SPACE}?{_ID_MEMBER}(?={SPACE}?\}})|{_ID_MEMBER},{SPACE}?"
    rf"|(?<={NAME})(?:\[\w+\]|[\ud800-\udfff]{{2}}){SPACE}?{ID}"
)
_JSON_START = f'{{"name":{SPACE}"'


def merge_formats(first: ToolCallFormat, *others: ToolCallFormat) -> ToolCallFormat:
    """One format for several that write their arguments alike."""
    for other in others:
        if other.arguments == first.arguments:
            first = replace(
                first,
                starts=distinct(first.starts + other.starts),
                heads=distinct(first.heads + other.heads),
                suffixes=first.suffixes | other.suffixes,
                empty=first.empty | other.empty,
            )
    return first


def _changed(format: ToolCallFormat, change: Callable[[str], str]) -> ToolCallFormat:
    def each(texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(change, texts))

    suffixes, empty = CallSuffixes(*map(each, format.suffixes)), CallSuffixes(*map(each, format.empty))
    return replace(
        format, starts=each(format.starts), heads=each(format.heads), suffixes=suffixes, empty=empty
    )


def _with_suffixes(format: ToolCallFormat, added: Callable[[CallSuffixes], CallSuffixes]) -> ToolCallFormat:
    return replace(
        format, suffixes=format.suffixes | added(format.suffixes), empty=format.empty | added(format.empty)
    )


def _joint(text: str) -> tuple[int, int] | None:
    """The end of the first marker that another follows at once, and the start of that other."""
    pairs = pairwise(MARKER.finditer(text))
    return next(((a.end(), b.start()) for a, b in pairs if not text[a.end() : b.start()].strip(SPACE)), None)


def _without_outer_markers(format: ToolCallFormat) -> ToolCallFormat:
    """Qwen3-Coder often writes `<function=…>` with no `<tool_call>` before it, and with or without the closer."""
    start = format.starts[0]
    inner = [start[joint[1] :]] if (joint := _joint(start)) else []

    def added(suffixes: CallSuffixes) -> CallSuffixes:
        ends = [closer[: found[0]] + SPACE for closer in suffixes.closers if (found := _joint(closer))]
        leads = [each.removesuffix(start) for each in suffixes.more if each.endswith(start)]
        leads += ends if suffixes.more else []
        return CallSuffixes(
            tuple(lead + each for lead in leads for each in inner), tuple(end + END for end in ends)
        )

    return _with_suffixes(replace(format, starts=distinct([*format.starts, *inner])), added)


def _with_more_calls(format: ToolCallFormat) -> ToolCallFormat:
    """A template that takes one call at a time has a model that may still write several."""

    def added(suffixes: CallSuffixes) -> CallSuffixes:
        ends = [end.removesuffix(END) for end in suffixes.ends[:1] if not suffixes.more]
        gaps = "", ";" + SPACE
        return CallSuffixes(
            tuple(end + gap + start for end in ends for gap in gaps for start in format.starts)
        )

    return _with_suffixes(format, added)


def with_later_text(format: ToolCallFormat, before_text: ToolCallFormat, closers: str) -> ToolCallFormat:
    """`before_text` is the format of calls that text follows, and `closers` is what may follow that text."""

    def added(own: CallSuffixes, other: CallSuffixes) -> CallSuffixes:
        leads = [end.removesuffix(END) for end in other.ends[:1]]
        # After a bare value, only the call's closer shows that it has ended.
        leads = [each for each in leads if each.startswith(own.closers) or format.empty == CallSuffixes()]
        return own | CallSuffixes(
            ends=tuple(each + TEXT + last + END for each in leads for last in ("", closers))
        )

    return replace(
        format,
        suffixes=added(format.suffixes, before_text.suffixes),
        empty=added(format.empty, before_text.empty),
    )


def with_lists(format: ToolCallFormat) -> ToolCallFormat:
    """SmolLM2 puts a JSON list of calls between Hermes's tags."""
    start, end = format.starts[0].replace("{", "[{"), format.suffixes.ends[0].replace("}", "}]")
    listed = CallSuffixes((relax_spaces("}, ") + _JSON_START,), (end,))
    return replace(format, starts=(*format.starts, start), suffixes=format.suffixes | listed)


def with_variants(format: ToolCallFormat, python_tag: str | None) -> ToolCallFormat:
    """The format with all common variants. `python_tag` is Llama 3's token for a call's start, if the model has it."""
    format = _without_outer_markers(format)
    # An id or a number is the server's to give, and some models leave it out.
    format = merge_formats(format, _changed(format, lambda text: _ID.sub("", text)))
    if format.starts[0] == _JSON_START and format.arguments == ValueSyntax():
        typed = relax_spaces('{"type": "function", ') + _JSON_START[1:]
        first_starts = format.first_starts + (typed,) * (_JSON_START in format.first_starts)
        format = replace(format, starts=(*format.starts, typed), first_starts=first_starts)
    format = _with_more_calls(format)
    if python_tag and not MARKER.search(format.starts[0]):
        format = replace(
            format, starts=(*format.starts, *(python_tag + SPACE + each for each in format.starts))
        )
    return format
