"""Describes how a model writes its reasoning, its text and its tool calls.

The parser and the grammar builder both read these descriptions. Except in `ReasoningTags`, texts are in the notation of
markup.py. The calls of an answer are

    start head arguments (more head arguments)* end

For example, Hermes has the start `<tool_call>{"name": "`, the head `NAME", "arguments": ` and the end `}</tool_call>`.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from infc.runtime.chat.formats.markup import END, KEY, MARKER, NAME, SPACE, TEXT, distinct, without_controls


@dataclass(frozen=True)
class ReasoningTags:
    """Control tokens are spelled out here."""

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
    """From one value's closer to the next key."""
    after_key: str
    string: ValueTags | None
    """For a string that is written bare. If there are no `literals`, every value is, and the schema gives its type."""
    literals: tuple[ValueTags, ...]
    """For values that are written in `syntax`."""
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
        """A key cannot hold the character that ends it, nor one with the same first byte, as the lexer reads bytes."""
        after = without_controls(self.after_key.lstrip(SPACE)[:2])[:1].strip(SPACE)
        low_bits = {2: 0x3F, 3: 0xFFF, 4: 0xFFFF}.get(len(after.encode()))
        ending = (
            f"{chr(ord(after) & ~low_bits or 0x800)}-{chr(ord(after) | low_bits)}"
            if low_bits
            else "".join(f"\\x{ord(letter):02x}" for letter in after)
        )
        barred = r"<>\n\ud800-\udfff" + ending
        if self.has_marked_keys:
            return rf"[^\s{barred}][^{barred}]{{0,127}}"
        return rf"(?:[A-Za-z0-9_.$@-]|[^\x00-\x7f{barred}]){{1,128}}"


class CallSuffix(NamedTuple):
    sign: str
    """What must follow a value's closer, for that closer not to be part of the value."""
    rest: str
    has_more: bool


@dataclass(frozen=True)
class CallSuffixes:
    """What can follow a call's arguments."""

    more: tuple[str, ...] = ()
    """Each leads to another call's head."""
    ends: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    """Those beginnings of the others that show by themselves that the call is complete."""

    def each(self) -> list[CallSuffix]:
        def parted(text: str, has_more: bool) -> CallSuffix:
            sign = next(filter(text.startswith, self.closers), text.rstrip(SPACE))
            return CallSuffix(sign, text[len(sign) :], has_more)

        return [parted(text, True) for text in self.more] + [parted(text, False) for text in self.ends]

    def __or__(self, other: "CallSuffixes") -> "CallSuffixes":
        return CallSuffixes(
            distinct(self.more + other.more),
            distinct(self.ends + other.ends),
            distinct(self.closers + other.closers),
        )


@dataclass(frozen=True)
class ToolCallFormat:
    starts: tuple[str, ...]
    heads: tuple[str, ...]
    """They begin with the tool's name. If that comes after the arguments, there is one empty head."""
    arguments: ValueSyntax | TaggedArguments
    exits: CallSuffixes
    empty: CallSuffixes = CallSuffixes()
    """For a call with no arguments, from its name on, where that is not just `{}`."""
    first_starts: tuple[str, ...] = ()
    """Those of the starts that count only at the beginning of an answer, since they look like ordinary text."""
    is_sorted: bool = False
    """Whether the arguments come in alphabetical order."""

    @property
    def before_later_text(self) -> list[str]:
        """What leads from the last call to the answer's text, if the template writes that after its calls."""
        ends = *self.exits.ends, *(end.removeprefix(NAME) for end in self.empty.ends)
        return [end.partition(TEXT)[0] for end in ends if TEXT in end]

    def sure_openers(self, start: str) -> list[str]:
        """The texts that show wherever they stand that a call of a given tool has begun."""
        first = KEY + self.arguments.after_key if isinstance(self.arguments, TaggedArguments) else "{"
        with_arguments = [start + head + first for head in self.heads]
        return with_arguments + [start + exit.sign.removesuffix(SPACE + END) for exit in self.empty.each()]

    def early_opener(self, start: str) -> str | None:
        """The text that begins a call unless a sentence only mentions it. From there on, a grammar leads the model."""
        if not (found := MARKER.search(start)):
            return None
        if found["open"] is None:
            return start[: found.end()]
        return start + self.heads[0][:2].rstrip(SPACE) if self.heads[0].startswith(NAME) else None
