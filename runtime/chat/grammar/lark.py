"""Collects the rules of a grammar in llguidance's Lark syntax, and has what llguidance needs to compile it."""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from infc.errors import RequestError
from infc.runtime.chat import markup
from infc.runtime.chat.markup import CONTROL, END, ID, INDEX, KEY, SPACE, TEXT, id_pattern, token_of

ANY = "/(?s:.*)/"
ANY_BYTES = r"(~/[^\s\S]/)"
"""Any bytes, for use under `~`. `ANY` would leave invalid UTF-8 there, which takes llguidance long to rule out."""
_NO_FORCING = '%llguidance {"no_forcing": true}'
"""Without this option, a fixed text is allowed in only one tokenisation, which may hold a control token."""
_MAX_GRAMMAR_LENGTH = 200_000
_SLOTS = f"[{ID}{INDEX}{KEY}{SPACE}{TEXT}]"
_LEXEMES = re.compile(rf'(?s){CONTROL.pattern}|"\w+"|\w+|\s+|.')
_RUNS = re.compile(f"{CONTROL.pattern}|{_SLOTS}|(?:(?!{_SLOTS})[^\ud800-\udfff])+")
_Result = TypeVar("_Result")
_USUAL_STACK, _STACK_PER_CHARACTER = 8 << 20, 2048
_sizing = threading.Lock()
"""The size of new threads' stacks is one setting of the process."""


@dataclass(frozen=True)
class MatcherVocabulary:
    """What llguidance needs to know of a tokenizer."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenises only the text that it forces."""
        return []


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def containing(expression: str) -> str:
    return f"({ANY_BYTES} ({expression}) {ANY_BYTES})"


@lru_cache(1024)
def _to_lark(text: str, key: str, lexemes: re.Pattern[str]) -> str:
    text = re.sub(f"{SPACE}+", SPACE, text.replace(END, ""))
    slots = {SPACE: "SPACE?", INDEX: "/[0-9]{1,6}/", KEY: key, TEXT: "LATER_TEXT"}

    def convert(part: re.Match[str]) -> str:
        if CONTROL.match(part[0]):
            return f"<[{token_of(part[0])}]>"
        if part[0] == ID:
            return f"/{id_pattern(text[part.end() :])}/"
        return slots.get(part[0]) or quoted(part[0])

    return " ".join(map(convert, lexemes.finditer(text)))


def expression(text: str, key: str = "") -> str:
    """A text with no control token, for use in a terminal."""
    return _to_lark(text, key, _RUNS)


class LarkBuilder:
    """Builds one grammar, in which equal rules share a name. It takes texts in the notation of markup.py."""

    def __init__(self, joins_lexemes: bool = False) -> None:
        """llguidance's lexer keeps to the longest lexeme that still fits, and never goes back. So a fixed text is cut
        where JSON would be, to be told from a JSON answer. Beside a regular expression, it is better left whole."""
        self._joins_lexemes = joins_lexemes
        self.lines = [rf"SPACE: /[ \t\r\n]{{1,{markup.MAX_SPACES}}}/"]
        self._names: dict[tuple[str, str], str] = {}
        self._length = self._declared = 0

    def count(self, characters: int) -> None:
        """Adds to the grammar's length. References can repeat a schema, so the limit is checked on the way."""
        self._length += characters
        if self._length > _MAX_GRAMMAR_LENGTH:
            raise RequestError(
                f"The schemas to enforce are over {_MAX_GRAMMAR_LENGTH:,} characters. Shorten them."
            )

    def declare(self) -> str:
        """The name of a rule that is defined later, as it refers to itself."""
        self._declared += 1
        return f"r{self._declared}"

    def define(self, name: str, body: str) -> None:
        self.count(len(name) + len(body))
        self.lines.append(f"{name}: {body}")

    def source(self, start: str) -> str:
        self.define("start", start)
        return "\n".join([_NO_FORCING, *self.lines])

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.declare().upper() if kind == "terminal" else self.declare()
            self.define(name + "[lazy]" * (kind == "lazy"), body)
        return self._names[kind, body]

    def rule(self, *alternatives: str) -> str:
        return self._named("rule", " | ".join(dict.fromkeys(each.strip() or '""' for each in alternatives)))

    def terminal(self, body: str) -> str:
        return self._named("terminal", body)

    def sequence(self, text: str, key: str = "") -> str:
        """The text, for use in a rule. `key` is the terminal for an argument's name."""
        return _to_lark(text, key, _RUNS if self._joins_lexemes else _LEXEMES)

    def up_to(self, value: str, ending: str, key: str = "") -> str:
        """A terminal's text, as far as the first place where `ending` follows it."""
        if not (found := CONTROL.search(ending)):
            return self._named("lazy", f"({value}) {expression(ending, key)}")
        body = f"({value}) {expression(ending[: found.start()], key)}"
        return f"{self.terminal(body)} {self.sequence(ending[found.start() :], key)}"


def with_stack_for(source: str, task: Callable[[], _Result]) -> _Result:
    """Runs a task of llguidance's on a thread with the stack that this grammar can need.

    It recurses along a grammar's references, so a chain of a thousand would overflow a usual stack and end the process.
    """
    with ThreadPoolExecutor(1, "infc-grammar") as thread:
        with _sizing:
            usual = threading.stack_size(_USUAL_STACK + _STACK_PER_CHARACTER * len(source))
            try:
                running = thread.submit(task)
            finally:
                threading.stack_size(usual)
        return running.result()
