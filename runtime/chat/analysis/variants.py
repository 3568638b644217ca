"""Extends a derived format of calls by what models write although their templates do not."""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise, product

from infc.runtime.chat.formats.markup import END, ID, INDEX, MARKER, NAME, SPACE, TEXT, relax_spaces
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
            first = first.extended(
                starts=other.starts, heads=other.heads, suffixes=other.suffixes, empty=other.empty
            )
    return first


def _with_optional_ids(format: ToolCallFormat) -> ToolCallFormat:
    """Allows calls with no id or number. Those are the server's to give, and some models leave them out."""

    def without_ids(texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(_ID.sub("", text) for text in texts)

    format = format.extended(starts=without_ids(format.starts), heads=without_ids(format.heads))
    return _with_suffixes(format, lambda suffixes: CallSuffixes(*map(without_ids, suffixes)))


def _with_suffixes(format: ToolCallFormat, added: Callable[[CallSuffixes], CallSuffixes]) -> ToolCallFormat:
    return format.extended(suffixes=added(format.suffixes), empty=added(format.empty))


def _joint(text: str) -> tuple[int, int] | None:
    """The end of the first marker that another follows at once, and the start of that other."""
    pairs = pairwise(MARKER.finditer(text))
    return next(((a.end(), b.start()) for a, b in pairs if not text[a.end() : b.start()].strip(SPACE)), None)


def _without_outer_markers(format: ToolCallFormat) -> ToolCallFormat:
    """Allows `<function=…>` with no `<tool_call>` before it, with or without the closer, as Qwen3-Coder writes it."""
    start = format.starts[0]
    inner = [start[joint[1] :]] if (joint := _joint(start)) else []

    def added(suffixes: CallSuffixes) -> CallSuffixes:
        ends = [closer[: found[0]] + SPACE for closer in suffixes.closers if (found := _joint(closer))]
        leads = [each.removesuffix(start) for each in suffixes.more if each.endswith(start)]
        leads += ends if suffixes.more else []
        return CallSuffixes(tuple(map("".join, product(leads, inner))), tuple(end + END for end in ends))

    return _with_suffixes(format.extended(starts=inner), added)


def _with_more_calls(format: ToolCallFormat) -> ToolCallFormat:
    """Allows several calls where the template takes one at a time, since its model may still write more."""

    def added(suffixes: CallSuffixes) -> CallSuffixes:
        ends = [end.removesuffix(END) for end in suffixes.ends[:1] if not suffixes.more]
        return CallSuffixes(tuple(map("".join, product(ends, ("", ";" + SPACE), format.starts))))

    return _with_suffixes(format, added)


def with_later_text(format: ToolCallFormat, before_text: ToolCallFormat, closers: str) -> ToolCallFormat:
    """Allows text after calls. `before_text` is the format of such calls, and `closers` may follow that text."""

    def added(own: CallSuffixes, other: CallSuffixes) -> CallSuffixes:
        leads = [end.removesuffix(END) for end in other.ends[:1]]
        # After a bare value, only the call's closer shows that it has ended.
        leads = [each for each in leads if each.startswith(own.closers) or format.empty == CallSuffixes()]
        return CallSuffixes(ends=tuple(each + TEXT + last + END for each in leads for last in ("", closers)))

    suffixes, empty = added(format.suffixes, before_text.suffixes), added(format.empty, before_text.empty)
    return format.extended(suffixes=suffixes, empty=empty)


def with_lists(format: ToolCallFormat) -> ToolCallFormat:
    """Allows a JSON list of calls between Hermes's tags, as SmolLM2 writes it."""
    start, end = format.starts[0].replace("{", "[{"), format.suffixes.ends[0].replace("}", "}]")
    return format.extended(
        starts=[start], suffixes=CallSuffixes((relax_spaces("}, ") + _JSON_START,), (end,))
    )


def with_variants(format: ToolCallFormat, python_tag: str | None) -> ToolCallFormat:
    """The format with all common variants. `python_tag` is Llama 3's token for a call's start, if the model has it."""
    format = _with_optional_ids(_without_outer_markers(format))
    if format.starts[0] == _JSON_START and format.arguments == ValueSyntax():
        typed = relax_spaces('{"type": "function", ') + _JSON_START[1:]
        format = format.extended(starts=[typed], first_starts=[typed] * (_JSON_START in format.first_starts))
    format = _with_more_calls(format)
    if python_tag and not MARKER.search(format.starts[0]):
        format = format.extended(starts=[python_tag + SPACE + each for each in format.starts])
    return format
