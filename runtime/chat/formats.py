"""Describes how a model writes its reasoning, its text and its tool calls.

The parser and the grammar builder both read these descriptions. Except in `ReasoningTags`, texts are in the notation of
markup.py. The calls of an answer are

    start head arguments (more head arguments)* end

For example, Hermes has the start `<tool_call>{"name": "`, the head `NAME", "arguments": ` and the end `}</tool_call>`.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from infc.runtime.chat.markup import END, KEY, MARKER, NAME, SPACE, TEXT, distinct, without_controls


@dataclass(frozen=True)
class ReasoningTags:
    """The markup around a model's reasoning, with its control tokens spelled out."""

    opener: str
    closer: str
    gap: str = ""
    """The white space between the closer and the answer."""
    label: str = ""
    """What usually follows the opener: white space, or a channel's name."""
    lead: str = ""
    """The white space before the opener."""


@dataclass(frozen=True)
class ContentTags:
    """The markup around an answer's text. A model may leave out any of it."""

    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    lead: str = ""
    """The white space that the template writes before the text."""


AFTER_STRING = r"[,:}\])]"
"""A quote that is plain text, and cannot be escaped, ends a string only before one of these."""


@dataclass(frozen=True)
class ValueSyntax:
    """A way to write nested values. The default is JSON."""

    is_python: bool = False
    """Whether strings may be in single quotes."""
    quotes: tuple[str, str] | None = None
    """The markers around a string in which nothing is escaped."""
    has_bare_keys: bool = False
    is_indented: bool = False

    @property
    def is_json(self) -> bool:
        return not (self.is_python or self.quotes or self.has_bare_keys)


class ValueTags(NamedTuple):
    """The texts around one value. `lead` and `trail` are the white space on the value's side of each.

    `gap` is the white space that the template writes after the closer.
    """

    opener: str
    lead: str
    trail: str
    closer: str
    gap: str


StringEncoding = Literal["raw", "cdata", "entities", "stripped"]


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments that are written one by one, as `<parameter=KEY>value</parameter>` or `KEY="value"`."""

    separator: str
    """The text from one value's closer to the next key."""
    after_key: str
    string: ValueTags | None
    """The tags of an unquoted string. With no `literals` every value has them, and the schema gives its type."""
    literals: tuple[ValueTags, ...]
    """The tags of values that are written in `syntax`."""
    syntax: ValueSyntax
    encoding: StringEncoding = "raw"

    @property
    def has_marked_keys(self) -> bool:
        return bool(MARKER.search(self.separator))

    @property
    def next_argument(self) -> str:
        """What shows that another argument follows. A comma alone would not."""
        return self.separator.rstrip(SPACE) if self.has_marked_keys else self.separator + KEY + self.after_key

    @property
    def key_pattern(self) -> str:
        """A key's regex. It bars the character that ends a key, and all with its first byte: lexers read bytes."""
        after = without_controls(self.after_key.lstrip(SPACE)[:2])[:1].strip(SPACE)
        low_bits = {2: 0x3F, 3: 0xFFF, 4: 0xFFFF}.get(len(after.encode()))
        ending = (
            f"{chr(ord(after) & ~low_bits or 0x800)}-{chr(ord(after) | low_bits)}"
            if low_bits
            else "".join(f"\\x{ord(char):02x}" for char in after)
        )
        barred = r"<>\n\ud800-\udfff" + ending
        if self.has_marked_keys:
            return rf"[^\s{barred}][^{barred}]{{0,127}}"
        return rf"(?:[A-Za-z0-9_.$@-]|[^\x00-\x7f{barred}]){{1,128}}"


class CallSuffix(NamedTuple):
    """One text that can follow a call's arguments."""

    delimiter: str
    """Its start, which must follow a value's closer for that closer not to be part of the value."""
    rest: str
    has_more: bool


class CallSuffixes(NamedTuple):
    """All that can follow a call's arguments: `more` leads to another call's head, and `ends` end the calls."""

    more: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    """Those beginnings of the others that show by themselves that the call is complete."""

    def each(self) -> list[CallSuffix]:
        def split(text: str, has_more: bool) -> CallSuffix:
            delimiter = next(filter(text.startswith, self.closers), text.rstrip(SPACE))
            return CallSuffix(delimiter, text[len(delimiter) :], has_more)

        return [split(text, True) for text in self.more] + [split(text, False) for text in self.ends]

    def __or__(self, other: "CallSuffixes") -> "CallSuffixes":
        return CallSuffixes(*(distinct(own + more) for own, more in zip(self, other, strict=True)))


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes its tool calls."""

    starts: tuple[str, ...]
    heads: tuple[str, ...]
    """They begin with the tool's name. If that comes after the arguments, there is one empty head."""
    arguments: ValueSyntax | TaggedArguments
    suffixes: CallSuffixes
    empty: CallSuffixes = field(default_factory=CallSuffixes)
    """What follows the start of a call with no arguments, from its name on, where that is not just `{}`."""
    first_starts: tuple[str, ...] = ()
    """Those of the starts that count only at the beginning of an answer, since they look like ordinary text."""
    is_sorted: bool = False
    """Whether the arguments come in alphabetical order."""

    def extended(self, **more: Any) -> "ToolCallFormat":
        """The format with more alternatives in some of its fields."""

        def union(own: Any, added: Any) -> Any:
            return own | added if isinstance(own, CallSuffixes) else distinct([*own, *added])

        return replace(self, **{name: union(getattr(self, name), added) for name, added in more.items()})

    @property
    def key_pattern(self) -> str:
        return self.arguments.key_pattern if isinstance(self.arguments, TaggedArguments) else ""

    @property
    def before_later_text(self) -> list[str]:
        """What leads from the last call to the answer's text, if the template writes that after its calls."""
        ends = *self.suffixes.ends, *(end.removeprefix(NAME) for end in self.empty.ends)
        return [end.partition(TEXT)[0] for end in ends if TEXT in end]

    def triggers(self, start: str) -> list[str]:
        """The texts that show wherever they stand that a call of a given tool has begun."""
        first = KEY + self.arguments.after_key if isinstance(self.arguments, TaggedArguments) else "{"
        without_arguments = (each.delimiter.removesuffix(SPACE + END) for each in self.empty.each())
        return [start + rest for rest in (*(head + first for head in self.heads), *without_arguments)]

    def early_trigger(self, start: str) -> str | None:
        """The text that begins a call unless a sentence only mentions it. From there on, a grammar leads the model."""
        if not (found := MARKER.search(start)):
            return None
        if found["open"] is None:
            return start[: found.end()]
        return start + self.heads[0][:2].rstrip(SPACE) if self.heads[0].startswith(NAME) else None
