"""Reads an answer in the Harmony form, where it is a row of messages that each name a channel.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>words before a call<|end|>
    <|start|>assistant<|channel|>final<|message|>the answer<|return|>

A header is free, unless a grammar or a spent budget leaves only some channels.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from infc.runtime.chat.formats.chat_format import ChatFormat
from infc.runtime.chat.formats.harmony import MARKERS, RECIPIENT
from infc.runtime.chat.grammar.compiler import Grammar, GrammarCompiler
from infc.runtime.chat.grammar.state import GrammarState
from infc.runtime.chat.parsing.scanner import StringScanner
from infc.runtime.chat.prompt import reasoning_budget
from infc.tokenizer.codec import TextCodec

if TYPE_CHECKING:
    from infc.runtime.requests.request import Request

Part = Literal["header", "reasoning", "text", "call"]
_START, _CHANNEL, _, _MESSAGE, _END, _ = MARKERS
_BETWEEN, _FINAL = f"{_END}{_START}assistant", f"{_CHANNEL}final{_MESSAGE}"
_PRIVATE = re.compile(r"<\|channel\|>\s*analysis| to=(?!assistant)")
"""A message to a tool that was not given, such as the model's own browser, is not for the user either."""


class HarmonyParser:
    def __init__(
        self,
        request: "Request",
        dialect: ChatFormat,
        codec: TextCodec,
        guide: GrammarState | None,
        grammar: Grammar | None,
        grammars: GrammarCompiler,
    ) -> None:
        self._codec, self._guide, self._grammars = codec, guide, grammars
        self._marked, self._markers = dialect.marked, {dialect.marked(each): each for each in MARKERS}
        self._scanner = StringScanner(self._markers)
        self._eager = grammar if grammar and not grammar.is_lazy else None
        self._may_call = bool(request.tool_choice.allowed(request.tools))
        self._budget = reasoning_budget(request) if guide else None
        self.reasoning_tokens = 0
        self._part: Part = "header"
        self._header, self._is_first = "", not request.continue_final_message
        self._spoken: set[Part] = set()
        self._is_closing, self._gap = False, ""
        """What sets a message apart from an earlier one of its kind."""
        if self._is_first:
            self._steer("")
        elif self._eager and not self._follow(_FINAL):
            self._steer(_BETWEEN)
        else:
            self._part = "text"

    def may_change_mask(self, text: str) -> bool:
        is_last_thought = self._part == "reasoning" and self.reasoning_tokens + 1 == self._budget
        text = self._scanner.held + text
        return self._part == "header" or is_last_thought or any(map(text.__contains__, self._markers))

    def feed(self, piece: str, last: bool) -> Iterator[tuple[Part, str]]:
        """Take one token's text. A call comes with its header, and nothing comes after it."""
        self.reasoning_tokens += self._part == "reasoning"
        while True:
            text, marker, piece = self._scanner.feed(piece, last)
            if self._part == "header":
                yield from self._read_header(text, marker, piece)
            elif text:
                self._spoken.add(self._part)
                yield self._part, self._gap + text
                self._gap = ""
            if not marker:
                self._keep_to_budget()
                return
            if self._part == "header":
                self._end_header(self._markers[marker])
            elif (spelled := self._markers[marker]) in (_END, _START, _CHANNEL):
                self._part, self._header, self._is_first = "header", spelled, False
                self._steer(
                    _BETWEEN.partition(spelled)[2].removeprefix(piece), _CHANNEL * (spelled == _CHANNEL)
                )
                yield "header", ""

    @property
    def _is_spent(self) -> bool:
        return self._budget is not None and self.reasoning_tokens >= self._budget

    def _keep_to_budget(self) -> None:
        if self._guide and self._part == "reasoning" and self._is_spent and not self._is_closing:
            self._is_closing = True
            self._guide.force(self._tokens(_END))

    def _read_header(self, text: str, marker: str | None, rest: str) -> Iterator[tuple[Part, str]]:
        header = self._header = self._header + text
        if (
            self._may_call
            and (place := header.find(RECIPIENT, max(0, len(header) - len(text + RECIPIENT)))) >= 0
        ):
            assert self._guide
            call = header[place:] + self._scanner.held + (marker or "") + rest
            if self._eager or self._guide.follow(self._grammars.tokens_for(call)):
                yield "call", call
        if self._is_first and not (header.startswith(MARKERS) or " to=".startswith(header[:4])):
            # The model has left out the header.
            self._begin("text")
            self._spoken.add("text")
            yield "text", header

    def _end_header(self, marker: str) -> None:
        self._header += marker
        if marker == _MESSAGE:
            self._begin("reasoning" if _PRIVATE.search(self._header) else "text")

    def _begin(self, part: Part) -> None:
        self._part, self._gap = part, "\n\n" * (part in self._spoken)
        self._is_closing = False
        if self._guide and self._eager and part == "reasoning":
            self._guide.forbid_ending()

    def _steer(self, lead: str, begun: str = "") -> None:
        """`lead` is what is still to come before a header, and `begun` what has come of that header."""
        if guide := self._guide:
            if self._eager:
                guide.force(self._tokens(lead))
                self._follow(begun)
            elif self._is_spent:
                guide.force(self._tokens(lead + _CHANNEL.removeprefix(begun)))
                guide.offer(*map(self._tokens, ["final" + _MESSAGE, *["commentary"] * self._may_call]))

    def _follow(self, begun: str) -> bool:
        """The model reasons only once, since one that is kept from the channel it wants would do so again and again."""
        assert self._guide and self._eager
        first = self._eager.answer if self.reasoning_tokens else self._eager.opening
        return self._guide.follow(first + self._grammars.tokens_for(self._marked(begun)))

    def _tokens(self, text: str) -> list[int]:
        return self._codec.encode(text, False)
