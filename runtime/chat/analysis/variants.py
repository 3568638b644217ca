"""Widens a derived form by what models write although their templates do not."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

from infc.runtime.chat.formats.markup import END, ID, INDEX, MARKER, NAME, SPACE, TEXT, distinct, loosened
from infc.runtime.chat.formats.output import CallSuffixes, ToolCallFormat, ValueSyntax

_ID_MEMBER = rf'"\w+":{SPACE}?"?[{ID}{INDEX}]"?'
_ID = re.compile(
    rf",{SPACE}?{_ID_MEMBER}(?={SPACE}?\}})|{_ID_MEMBER},{SPACE}?"
    rf"|(?<={NAME})(?:\[\w+\]|[\ud800-\udfff]{{2}}){SPACE}?{ID}"
)
_JSON_START = f'{{"name":{SPACE}"'


def merged(first: ToolCallFormat, *others: ToolCallFormat) -> ToolCallFormat:
    """One form for several that write their arguments alike."""
    for other in others:
        if other.arguments == first.arguments:
            first = replace(
                first,
                starts=distinct(first.starts + other.starts),
                heads=distinct(first.heads + other.heads),
                exits=first.exits | other.exits,
                empty=first.empty | other.empty,
            )
    return first


def _changed(form: ToolCallFormat, change: Callable[[str], str]) -> ToolCallFormat:
    def each(texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(change, texts))

    exits, empty = (
        CallSuffixes(each(some.more), each(some.ends), each(some.closers))
        for some in (form.exits, form.empty)
    )
    return replace(form, starts=each(form.starts), heads=each(form.heads), exits=exits, empty=empty)


def _with_exits(form: ToolCallFormat, added: Callable[[CallSuffixes], CallSuffixes]) -> ToolCallFormat:
    return replace(form, exits=form.exits | added(form.exits), empty=form.empty | added(form.empty))


def _joint(text: str) -> tuple[int, int] | None:
    """The end of the first marker that another follows at once, and the start of that other."""
    pairs = pairwise(MARKER.finditer(text))
    return next(((a.end(), b.start()) for a, b in pairs if not text[a.end() : b.start()].strip(SPACE)), None)


def _without_outer_markers(form: ToolCallFormat) -> ToolCallFormat:
    """Qwen3-Coder often writes `<function=…>` with no `<tool_call>` before it, and with or without the closer."""
    start = form.starts[0]
    inner = [start[joint[1] :]] if (joint := _joint(start)) else []

    def added(exits: CallSuffixes) -> CallSuffixes:
        ends = [closer[: found[0]] + SPACE for closer in exits.closers if (found := _joint(closer))]
        leads = [each.removesuffix(start) for each in exits.more if each.endswith(start)] + ends * bool(
            exits.more
        )
        return CallSuffixes(
            tuple(lead + each for lead in leads for each in inner), tuple(end + END for end in ends)
        )

    return _with_exits(replace(form, starts=distinct([*form.starts, *inner])), added)


def _with_more_calls(form: ToolCallFormat) -> ToolCallFormat:
    """A template that takes one call at a time has a model that may still write several."""

    def added(exits: CallSuffixes) -> CallSuffixes:
        ends = [end.removesuffix(END) for end in exits.ends[:1] if not exits.more]
        return CallSuffixes(
            tuple(end + gap + start for end in ends for gap in ("", ";" + SPACE) for start in form.starts)
        )

    return _with_exits(form, added)


def with_later_text(form: ToolCallFormat, before_text: ToolCallFormat, closers: str) -> ToolCallFormat:
    """`before_text` is the form of calls that text follows, and `closers` is what may follow that text."""

    def added(own: CallSuffixes, other: CallSuffixes) -> CallSuffixes:
        leads = [end.removesuffix(END) for end in other.ends[:1]]
        # After a bare value, only the call's closer shows that it has ended.
        leads = [each for each in leads if each.startswith(own.closers) or form.empty == CallSuffixes()]
        return own | CallSuffixes(
            ends=tuple(each + TEXT + last + END for each in leads for last in ("", closers))
        )

    return replace(
        form, exits=added(form.exits, before_text.exits), empty=added(form.empty, before_text.empty)
    )


def with_lists(form: ToolCallFormat) -> ToolCallFormat:
    """SmolLM2 puts a JSON list of calls between Hermes's tags."""
    start, end = form.starts[0].replace("{", "[{"), form.exits.ends[0].replace("}", "}]")
    listed = CallSuffixes((loosened("}, ") + _JSON_START,), (end,))
    return replace(form, starts=(*form.starts, start), exits=form.exits | listed)


def widened(form: ToolCallFormat, python_tag: str | None) -> ToolCallFormat:
    """`python_tag` is Llama 3's token for the start of a call, if the model has it."""
    form = _without_outer_markers(form)
    # An id or a number is the server's to give, and some models leave it out.
    form = merged(form, _changed(form, lambda text: _ID.sub("", text)))
    if form.starts[0] == _JSON_START and form.arguments == ValueSyntax():
        typed = loosened('{"type": "function", ') + _JSON_START[1:]
        is_first = _JSON_START in form.first_starts
        form = replace(
            form, starts=(*form.starts, typed), first_starts=form.first_starts + (typed,) * is_first
        )
    form = _with_more_calls(form)
    if python_tag and not MARKER.search(form.starts[0]):
        form = replace(form, starts=(*form.starts, *(python_tag + SPACE + each for each in form.starts)))
    return form
