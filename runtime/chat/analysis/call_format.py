"""Derives the form of a model's tool calls from samples of them.

The samples' names, keys and values are known words, so all between those is the form's own text. A form counts only
if the parser then reads an awkward sample back exactly.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from infc.runtime.chat.analysis.probes import KEYS, NAMES, SIMPLE_CALL, STRING, VALUE, Call, slotted
from infc.runtime.chat.analysis.round_trip import parsed
from infc.runtime.chat.formats.markup import (
    END,
    INDEX,
    KEY,
    MARKER,
    NAME,
    SPACE,
    common_end,
    common_start,
    distinct,
    leading_space,
    loosened,
    trailing_space,
)
from infc.runtime.chat.formats.output import (
    CallSuffixes,
    StringEncoding,
    TaggedArguments,
    ToolCallFormat,
    ValueSyntax,
    ValueTags,
)
from infc.runtime.requests.conversation import Json

Write = Callable[[Sequence[Call]], str]
"""Gives the text of calls, from their start to the end of the answer."""

_LITERALS = (
    (731, "731"),
    (True, "[Tt]rue"),
    ([STRING], rf"\[[^\]{VALUE}]*{VALUE}[^\]]*\]"),
    ({"zqinner": STRING}, rf"\{{[^{{}}]*zqinner[^{{}}]*{VALUE}[^{{}}]*\}}"),
    (None, "null|None"),
)
"""A value of each kind but a string, and a pattern that finds it."""
AWKWARD: Json = dict(
    zip(
        KEYS,
        ["a \"b\" 'c' \\n <d> & é\nf", -1.5, False, [1, 2, 3, "g", {"h": True}], {"i": "j'", "k": []}, "007"],
        strict=False,
    )
)
AWKWARD_SCHEMA: Json = {
    "properties": {key: {"type": "string"} if isinstance(each, str) else {} for key, each in AWKWARD.items()}
}
_ENCODINGS: tuple[StringEncoding, ...] = "raw", "cdata", "entities"
_OBJECT = re.compile(rf"\{{[^{{}}{NAME}]*{KEY}[^{{}}]*{VALUE}[^{{}}]*?\}}")
_MEMBER = re.compile(
    rf"\{{(?P<indent>\s*)(?P<key>.*?){KEY}.*?:\s*(?P<opener>.*){VALUE}(?P<closer>.*?)\s*\}}", re.S
)


def derive_form(write: Write, ending: str = "", follower: str = "") -> ToolCallFormat | None:
    """`ending` is what ends a turn with no calls, and `follower` a marker that comes between calls and results."""
    derivation = _Derivation(write, ending, follower)
    return next(filter(derivation.reads_back, derivation.candidates()), None)


def _syntax_of(text: str) -> ValueSyntax | None:
    """From an object with one string in it."""
    if not (found := _MEMBER.fullmatch(text)):
        return None
    quotes = found["opener"], found["closer"]
    is_escaped = quotes in (('"', '"'), ("'", "'"))
    if not all(quotes):
        return None
    return ValueSyntax(
        quotes[0] == "'", None if is_escaped else quotes, not found["key"], bool(found["indent"])
    )


def _value_tags(opener: str, closer: str) -> ValueTags:
    """A closer that is only white space is never optional."""
    trail = leading_space(closer) if closer.strip() else ""
    loose = loosened(closer.strip()).rstrip(SPACE) + SPACE if closer.strip() else closer
    return ValueTags(
        loosened(opener.rstrip()).rstrip(SPACE), trailing_space(opener), trail, loose, trailing_space(closer)
    )


class _Derivation:
    def __init__(self, write: Write, ending: str, follower: str) -> None:
        self._write, self._ending, self._follower = write, ending, follower
        one, two = slotted(write([SIMPLE_CALL])), slotted(write([SIMPLE_CALL, (NAMES[1], SIMPLE_CALL[1])]))
        self._is_parallel = two.count(VALUE) == 2
        numbers = [set(re.findall("[0-9]+", text)) for text in (one, two)]
        self._is_numbered = self._is_parallel and numbers[1] > numbers[0]

    def _text(self, arguments: Json, count: int = 1) -> str:
        """That many calls with these arguments, with slots for all that varies."""
        text = slotted(self._write([(name, arguments) for name in NAMES[:count]]))
        return re.sub("(?<![0-9])[0-2](?![0-9])", INDEX, text) if self._is_numbered else text

    def candidates(self) -> Iterator[ToolCallFormat]:
        one = self._text(SIMPLE_CALL[1])
        if one.count(VALUE) != 1 or KEY not in one or NAME not in one:
            return
        if (found := _OBJECT.search(one)) and (syntax := _syntax_of(found[0])):
            if f"['{VALUE}']" not in self._text({KEYS[0]: [STRING]}):
                yield from self._form(syntax, _OBJECT)
            # A template may write only its outer strings in a way of its own, and leave the others to Python.
            yield from self._form(replace(syntax, is_python=True), _OBJECT)
        if one.index(NAME) < one.index(KEY) < one.index(VALUE):
            yield from self._tagged_forms(one)

    def _tagged_forms(self, one: str) -> Iterator[ToolCallFormat]:
        opener, after = one[one.index(KEY) + 1 :].split(VALUE)
        pair = self._text(dict.fromkeys(KEYS[:2], STRING)).split(VALUE)
        if len(pair) != 3 or not pair[1].endswith(KEY + opener):
            return
        between = pair[1].removesuffix(KEY + opener)
        closer = common_start(between, after)
        separator, keys = between[len(closer) :], 1 + closer.count(KEY)
        literals, syntax = self._literals(separator, keys)
        openers = [opener, *(each for each, _ in literals)]
        after_key = common_start(*openers).rstrip() or common_start(*openers)
        if not after_key:
            return
        string, *others = (
            _value_tags(before[len(after_key) :], behind) for before, behind in [(opener, closer), *literals]
        )
        loose = loosened(separator) if closer.strip() else separator
        own = tuple(each for each in dict.fromkeys(others) if each != string)
        tags = TaggedArguments(loose, loosened(after_key).rstrip(SPACE), string, own, syntax)
        arguments = re.compile(re.escape(KEY + opener + VALUE + closer))
        for encoding in _ENCODINGS:
            yield from self._form(replace(tags, encoding=encoding), arguments)
        # Strings may be quoted and escaped, like the other values.
        if opener[-1:] in "\"'" and closer[:1] == opener[-1:]:
            quoted = _value_tags(opener[len(after_key) : -1], closer[1:])
            yield from self._form(
                replace(tags, string=None, literals=tuple(dict.fromkeys([quoted, *own]))), arguments
            )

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
            written = (
                found[0].replace("zqinner", KEY)
                if isinstance(value, dict)
                else f'{{"{KEY}":{found[0][1:-1]}}}'
            )
            if isinstance(value, dict | list) and (nested := _syntax_of(written)) and nested != ValueSyntax():
                syntax = nested
        return around, syntax

    def _form(
        self, arguments: ValueSyntax | TaggedArguments, pattern: re.Pattern[str]
    ) -> Iterator[ToolCallFormat]:
        """`pattern` finds a sample's arguments."""
        before, end = pattern.split(self._text(SIMPLE_CALL[1]))
        start, name, head = before.partition(NAME)
        head = name + head
        two = pattern.split(self._text(SIMPLE_CALL[1], 2)) if self._is_parallel else []
        if two and not (len(two) == 3 and two[1].endswith(head)):
            return
        exits = self._exits([two[1].removesuffix(head)] if two else [], [end, *two[2:]])
        reversed_keys = self._write([(NAMES[0], {KEYS[1]: STRING, KEYS[0]: STRING})])
        form = ToolCallFormat((loosened(start.lstrip()),), (loosened(head),), arguments, exits)
        form = replace(form, is_sorted=reversed_keys.find(KEYS[0]) < reversed_keys.find(KEYS[1]))
        empty = self._text({}).removeprefix(start)
        if empty.startswith(NAME) and not (
            isinstance(arguments, ValueSyntax) and re.match(re.escape(head) + r"\{\s*\}", empty)
        ):
            count = empty.count(NAME)
            names = self._text({}, 2).removeprefix(start).split(NAME) if two else []
            more, ends = [NAME.join(names[: count + 1])], [NAME.join(["", *names[count + 1 :]])]
            form = replace(form, empty=self._exits(more, [empty, *ends]) if two else self._exits([], [empty]))
        yield form

    def _exits(self, more: list[str], ends: list[str]) -> CallSuffixes:
        """What also ends a turn of text, or leads to a result, is optional: the answer may stop before it."""
        closers, endings = [], []
        for end in map(str.rstrip, ends):
            shared = common_end(end, self._ending.rstrip())
            own = end.removesuffix(shared).rstrip() if MARKER.search(shared) else end
            closers += [loosened(own).rstrip(SPACE)] * bool(MARKER.search(own))
            endings += [loosened(each) for each in (own, end, end + self._follower)]
        finished = distinct(each.rstrip(SPACE) + SPACE + END for each in endings)
        onward = tuple(map(loosened, more))
        # The grammar could not end the calls if it took the start of their end for the start of another call.
        ambiguous = [
            each for each in onward if MARKER.search(each) and any(end.startswith(each) for end in finished)
        ]
        return CallSuffixes(onward, finished, distinct([*ambiguous, *closers]))

    def reads_back(self, form: ToolCallFormat) -> bool:
        calls: list[Call] = [(NAMES[0], AWKWARD), (NAMES[1], {})]
        return all(
            parsed(form, dict.fromkeys(NAMES, AWKWARD_SCHEMA), [self._write(sample)]) == sample
            for sample in ((calls, calls[::-1]) if self._is_parallel else (calls[:1], calls[1:]))
        )
