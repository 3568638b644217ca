"""Derives the format of a model's tool calls from samples, and extends it by what models write beyond those.

The samples' names, keys and values are known words, so all between those is the format's own text. A format counts
only if the parser then reads a tricky sample back exactly.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product

from infc.runtime.chat import markup
from infc.runtime.chat.analysis.probes import KEYS, NAMES, SIMPLE_CALL, STRING, VALUE, Call, with_slots
from infc.runtime.chat.formats import (
    CallSuffixes,
    StringEncoding,
    TaggedArguments,
    ToolCallFormat,
    ValueSyntax,
    ValueTags,
)
from infc.runtime.chat.markup import END, ID, INDEX, KEY, MARKER, NAME, SPACE, TEXT
from infc.runtime.chat.parsing.tool_calls import ToolCallParser
from infc.runtime.requests.conversation import Json, fold_calls

WriteCalls = Callable[[Sequence[Call]], str]
"""Gives the text of calls, from their start to the end of the answer."""

_LITERALS = (
    (731, "731"),
    (True, "[Tt]rue"),
    ([STRING], rf"\[[^\]{VALUE}]*{VALUE}[^\]]*\]"),
    ({"zqinner": STRING}, rf"\{{[^{{}}]*zqinner[^{{}}]*{VALUE}[^{{}}]*\}}"),
    (None, "null|None"),
)
"""A value of each kind but a string, and a pattern that finds it."""
_TRICKY = "a \"b\" 'c' \\n <d> & é\nf", -1.5, False, [1, 2, 3, "g", {"h": True}], {"i": "j'", "k": []}, "007"
TRICKY_ARGUMENTS: Json = dict(zip(KEYS, _TRICKY, strict=False))
_TYPES = {key: {"type": "string"} if isinstance(each, str) else {} for key, each in TRICKY_ARGUMENTS.items()}
TRICKY_SCHEMA: Json = {"properties": _TYPES}
_ENCODINGS: tuple[StringEncoding, ...] = "raw", "cdata", "entities"
_OBJECT = re.compile(rf"\{{[^{{}}{NAME}]*{KEY}[^{{}}]*{VALUE}[^{{}}]*?\}}")
_MEMBER = re.compile(
    rf"\{{(?P<indent>\s*)(?P<key>.*?){KEY}.*?:\s*(?P<opener>.*){VALUE}(?P<closer>.*?)\s*\}}", re.S
)
_ID_MEMBER = rf'"\w+":{SPACE}?"?[{ID}{INDEX}]"?'
_ID = re.compile(
    rf",{SPACE}?{_ID_MEMBER}(?={SPACE}?\}})|{_ID_MEMBER},{SPACE}?"
    rf"|(?<={NAME})(?:\[\w+\]|[\ud800-\udfff]{{2}}){SPACE}?{ID}"
)
_JSON_START = f'{{"name":{SPACE}"'


def derive_call_format(write: WriteCalls, ending: str = "", follower: str = "") -> ToolCallFormat | None:
    """Finds the format. `ending` ends a turn with no calls, and `follower` is a marker between calls and results."""
    deriver = _CallFormatDeriver(write, ending, follower)
    return next(filter(deriver.round_trips, deriver.candidates()), None)


def parse_calls(format: ToolCallFormat, schemas: dict[str, Json], pieces: Sequence[str]) -> list[Call] | None:
    """The calls in a text that comes in these pieces. It is None if a call's arguments are not JSON."""
    parser = ToolCallParser(format, schemas)
    try:
        found = fold_calls([delta for piece in (*pieces, END) for delta in parser.feed(piece)])
        return [(call.name, json.loads(call.arguments)) for call in found]
    except ValueError:
        return None


def _syntax_of(text: str) -> ValueSyntax | None:
    """The syntax of values, from an object with one string in it."""
    if not ((found := _MEMBER.fullmatch(text)) and found["opener"] and found["closer"]):
        return None
    quotes = found["opener"], found["closer"]
    raw_quotes = None if quotes in (('"', '"'), ("'", "'")) else quotes
    return ValueSyntax(quotes[0] == "'", raw_quotes, not found["key"], bool(found["indent"]))


def _relaxed(text: str) -> str:
    return markup.relax_spaces(text).rstrip(SPACE)


def _value_tags(opener: str, closer: str) -> ValueTags:
    """The tags around a value. A closer that is only white space is never optional."""
    trail = markup.leading_space(closer) if closer.strip() else ""
    loose = _relaxed(closer.strip()) + SPACE if closer.strip() else closer
    return ValueTags(
        _relaxed(opener.rstrip()), markup.trailing_space(opener), trail, loose, markup.trailing_space(closer)
    )


class _CallFormatDeriver:
    def __init__(self, write: WriteCalls, ending: str, follower: str) -> None:
        self._write, self._ending, self._follower = write, ending, follower
        self._is_numbered = False
        one, two = self._text(SIMPLE_CALL[1]), self._text(SIMPLE_CALL[1], 2)
        self._is_parallel = two.count(VALUE) == 2
        numbers = [set(re.findall("[0-9]+", text)) for text in (one, two)]
        self._is_numbered = self._is_parallel and numbers[1] > numbers[0]

    def _text(self, arguments: Json, count: int = 1) -> str:
        """That many calls with these arguments, with slots for all that varies."""
        text = with_slots(self._write([(name, arguments) for name in NAMES[:count]]))
        return re.sub("(?<![0-9])[0-2](?![0-9])", INDEX, text) if self._is_numbered else text

    def candidates(self) -> Iterator[ToolCallFormat]:
        one = self._text(SIMPLE_CALL[1])
        if one.count(VALUE) != 1 or KEY not in one or NAME not in one:
            return
        if (found := _OBJECT.search(one)) and (syntax := _syntax_of(found[0])):
            if f"['{VALUE}']" not in self._text({KEYS[0]: [STRING]}):
                yield from self._format(syntax, _OBJECT)
            # A template may write only its outer strings in a way of its own, and leave the others to Python.
            yield from self._format(replace(syntax, is_python=True), _OBJECT)
        if one.index(NAME) < one.index(KEY) < one.index(VALUE):
            yield from self._tagged_formats(one)

    def _tagged_formats(self, one: str) -> Iterator[ToolCallFormat]:
        opener, after = one[one.index(KEY) + 1 :].split(VALUE)
        pair = self._text(dict.fromkeys(KEYS[:2], STRING)).split(VALUE)
        if len(pair) != 3 or not pair[1].endswith(KEY + opener):
            return
        between = pair[1].removesuffix(KEY + opener)
        closer = markup.common_start(between, after)
        separator, keys = between[len(closer) :], 1 + closer.count(KEY)
        literals, syntax = self._literals(separator, keys)
        openers = [opener, *(each for each, _ in literals)]
        after_key = markup.common_start(*openers).rstrip() or markup.common_start(*openers)
        if not after_key:
            return
        string, *others = (
            _value_tags(before[len(after_key) :], behind) for before, behind in [(opener, closer), *literals]
        )
        loose = markup.relax_spaces(separator) if closer.strip() else separator
        own = tuple(each for each in dict.fromkeys(others) if each != string)
        tags = TaggedArguments(loose, _relaxed(after_key), string, own, syntax)
        arguments = re.compile(re.escape(KEY + opener + VALUE + closer))
        for encoding in _ENCODINGS:
            yield from self._format(replace(tags, encoding=encoding), arguments)
        # Strings may be quoted and escaped, like the other values.
        if opener[-1:] in "\"'" and closer[:1] == opener[-1:]:
            quoted = _value_tags(opener[len(after_key) : -1], closer[1:])
            quoted_tags = tuple(dict.fromkeys([quoted, *own]))
            yield from self._format(replace(tags, string=None, literals=quoted_tags), arguments)

    def _literals(self, separator: str, keys: int) -> tuple[list[tuple[str, str]], ValueSyntax]:
        """The texts around each kind of value, and the syntax of nested ones."""
        around, syntax = [], ValueSyntax()
        for value, pattern in _LITERALS:
            text = self._text({KEYS[0]: value, KEYS[1]: STRING})
            member = KEY.join(text.split(KEY)[1 : 1 + keys]) if text.count(KEY) == 2 * keys else ""
            if not (member.endswith(separator) and (matches := list(re.finditer(pattern, member)))):
                continue
            found = matches[-1]
            around.append((member[: found.start()], member[found.end() :].removesuffix(separator)))
            is_object = isinstance(value, dict)
            written = found[0].replace("zqinner", KEY) if is_object else f'{{"{KEY}":{found[0][1:-1]}}}'
            if isinstance(value, dict | list) and (nested := _syntax_of(written)) and nested != ValueSyntax():
                syntax = nested
        return around, syntax

    def _format(
        self, arguments: ValueSyntax | TaggedArguments, pattern: re.Pattern[str]
    ) -> Iterator[ToolCallFormat]:
        """The format with these arguments, if the samples fit one. `pattern` finds a sample's arguments."""
        before, end = pattern.split(self._text(SIMPLE_CALL[1]))
        start, name, head = before.partition(NAME)
        head = name + head
        two = pattern.split(self._text(SIMPLE_CALL[1], 2)) if self._is_parallel else []
        if two and not (len(two) == 3 and two[1].endswith(head)):
            return
        suffixes = self._suffixes([two[1].removesuffix(head)] if two else [], [end, *two[2:]])
        reversed_keys = self._write([(NAMES[0], {KEYS[1]: STRING, KEYS[0]: STRING})])
        is_sorted = reversed_keys.find(KEYS[0]) < reversed_keys.find(KEYS[1])
        empty, empty_suffixes = self._text({}).removeprefix(start), CallSuffixes()
        has_empty_object = isinstance(arguments, ValueSyntax) and re.match(
            re.escape(head) + r"\{\s*\}", empty
        )
        if empty.startswith(NAME) and not has_empty_object:
            count = empty.count(NAME)
            names = self._text({}, 2).removeprefix(start).split(NAME) if two else []
            more, ends = [NAME.join(names[: count + 1])], [NAME.join(["", *names[count + 1 :]])]
            empty_suffixes = self._suffixes(more, [empty, *ends]) if two else self._suffixes([], [empty])
        starts, heads = (markup.relax_spaces(start.lstrip()),), (markup.relax_spaces(head),)
        yield ToolCallFormat(starts, heads, arguments, suffixes, empty_suffixes, is_sorted=is_sorted)

    def _suffixes(self, more: list[str], ends: list[str]) -> CallSuffixes:
        """What follows calls. What also ends a turn of text, or leads to a result, is optional: the answer may stop."""
        closers, endings = [], []
        for end in map(str.rstrip, ends):
            shared = markup.common_end(end, self._ending.rstrip())
            own = end.removesuffix(shared).rstrip() if MARKER.search(shared) else end
            closers += [_relaxed(own)] * bool(MARKER.search(own))
            endings += [markup.relax_spaces(each) for each in (own, end, end + self._follower)]
        finished = markup.distinct(each.rstrip(SPACE) + SPACE + END for each in endings)
        next_calls = tuple(map(markup.relax_spaces, more))
        # The grammar could not end the calls if it took the start of their end for the start of another call.
        marked = filter(MARKER.search, next_calls)
        ambiguous = [each for each in marked if any(end.startswith(each) for end in finished)]
        return CallSuffixes(next_calls, finished, markup.distinct([*ambiguous, *closers]))

    def round_trips(self, format: ToolCallFormat) -> bool:
        calls: list[Call] = [(NAMES[0], TRICKY_ARGUMENTS), (NAMES[1], {})]
        return all(
            parse_calls(format, dict.fromkeys(NAMES, TRICKY_SCHEMA), [self._write(sample)]) == sample
            for sample in ((calls, calls[::-1]) if self._is_parallel else (calls[:1], calls[1:]))
        )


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
        starts=[start], suffixes=CallSuffixes((markup.relax_spaces("}, ") + _JSON_START,), (end,))
    )


def with_variants(format: ToolCallFormat, python_tag: str | None) -> ToolCallFormat:
    """The format with all common variants. `python_tag` is Llama 3's token for a call's start, if the model has it."""
    format = _with_optional_ids(_without_outer_markers(format))
    if format.starts[0] == _JSON_START and format.arguments == ValueSyntax():
        typed = markup.relax_spaces('{"type": "function", ') + _JSON_START[1:]
        format = format.extended(starts=[typed], first_starts=[typed] * (_JSON_START in format.first_starts))
    format = _with_more_calls(format)
    if python_tag and not MARKER.search(format.starts[0]):
        format = format.extended(starts=[python_tag + SPACE + each for each in format.starts])
    return format
