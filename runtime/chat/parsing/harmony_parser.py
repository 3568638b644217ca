"""Parses an answer in the Harmony format, where it is a list of messages that each name a channel.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>text before a call<|end|>
    <|start|>assistant<|channel|>final<|message|>the answer<|return|>

A header is free, unless a grammar or a spent budget leaves only some channels.
"""

import re
from collections.abc import Iterator
from typing import Literal

from infc.runtime.chat.chat_format import ChatFormat
from infc.runtime.chat.grammar.state import GrammarState
from infc.runtime.chat.harmony import MARKERS, RECIPIENT
from infc.runtime.chat.parsing.scanner import StringScanner
from infc.runtime.chat.prompt import reasoning_budget
from infc.runtime.requests.request import Request

HarmonyPart = Literal["header", "reasoning", "text", "call"]
_START, _CHANNEL, _, _MESSAGE, _END, _ = MARKERS
_BETWEEN, _FINAL = f"{_END}{_START}assistant", f"{_CHANNEL}final{_MESSAGE}"
_PRIVATE = re.compile(r"<\|channel\|>\s*analysis| to=(?!assistant)")
"""A message to a tool that was not given, such as the model's own browser, is not for the user either."""


class HarmonyParser:
    """Splits an answer into its messages, and constrains their headers where a grammar or a budget asks for it."""

    def __init__(self, request: Request, chat_format: ChatFormat, grammar_state: GrammarState | None) -> None:
        self._grammar, self._is_eager = grammar_state, bool(grammar_state and grammar_state.is_eager)
        self._marked, self._markers = chat_format.marked, {chat_format.marked(each): each for each in MARKERS}
        self._scanner = StringScanner(self._markers)
        self._may_call = bool(request.tool_choice.allowed(request.tools))
        self._budget = reasoning_budget(request) if grammar_state else None
        self.reasoning_tokens = 0
        self._part: HarmonyPart = "header"
        self._header, self._is_first = "", not request.continue_final_message
        self._seen_parts: set[HarmonyPart] = set()
        self._is_closing, self._gap = False, ""
        """What sets a message apart from an earlier one of its kind."""
        if self._is_first:
            self._constrain_header("")
        elif self._is_eager and not self._follow(_FINAL):
            self._constrain_header(_BETWEEN)
        else:
            self._part = "text"

    def may_change_mask(self, text: str) -> bool:
        ends_budget = self._part == "reasoning" and self.reasoning_tokens + 1 == self._budget
        text = self._scanner.held + text
        return self._part == "header" or ends_budget or any(map(text.__contains__, self._markers))

    def feed(self, piece: str, last: bool) -> Iterator[tuple[HarmonyPart, str]]:
        """Takes one token's text. A call comes with its header, and nothing comes after it."""
        self.reasoning_tokens += self._part == "reasoning"
        while True:
            text, marker, piece = self._scanner.feed(piece, last)
            if self._part == "header":
                yield from self._read_header(text, marker, piece)
            elif text:
                self._seen_parts.add(self._part)
                yield self._part, self._gap + text
                self._gap = ""
            if not marker:
                self._keep_to_budget()
                return
            if self._part == "header":
                self._end_header(self._markers[marker])
            elif (name := self._markers[marker]) in (_END, _START, _CHANNEL):
                self._part, self._header, self._is_first = "header", name, False
                lead = _BETWEEN.partition(name)[2].removeprefix(piece)
                self._constrain_header(lead, _CHANNEL * (name == _CHANNEL))
                yield "header", ""

    @property
    def _is_over_budget(self) -> bool:
        return self._budget is not None and self.reasoning_tokens >= self._budget

    def _keep_to_budget(self) -> None:
        if self._grammar and self._part == "reasoning" and self._is_over_budget and not self._is_closing:
            self._is_closing = True
            self._grammar.force(_END)

    def _read_header(self, text: str, marker: str | None, rest: str) -> Iterator[tuple[HarmonyPart, str]]:
        header = self._header = self._header + text
        place = header.find(RECIPIENT, max(0, len(header) - len(text + RECIPIENT)))
        if self._may_call and place >= 0:
            assert self._grammar
            call = header[place:] + self._scanner.held + (marker or "") + rest
            if self._is_eager or self._grammar.follow(call):
                yield "call", call
        if self._is_first and not (header.startswith(MARKERS) or " to=".startswith(header[:4])):
            # The model has left out the header.
            self._begin("text")
            self._seen_parts.add("text")
            yield "text", header

    def _end_header(self, marker: str) -> None:
        self._header += marker
        if marker == _MESSAGE:
            self._begin("reasoning" if _PRIVATE.search(self._header) else "text")

    def _begin(self, part: HarmonyPart) -> None:
        self._part, self._gap = part, "\n\n" * (part in self._seen_parts)
        self._is_closing = False
        if self._grammar and self._is_eager and part == "reasoning":
            self._grammar.forbid_ending()

    def _constrain_header(self, lead: str, begun: str = "") -> None:
        """Limits the next header. `lead` is still to come before it, and `begun` has come of it."""
        if self._grammar and self._is_eager:
            self._grammar.force(lead)
            self._follow(begun)
        elif self._grammar and self._is_over_budget:
            self._grammar.force(lead + _CHANNEL.removeprefix(begun))
            self._grammar.offer("final" + _MESSAGE, *["commentary"] * self._may_call)

    def _follow(self, begun: str) -> bool:
        """Follows the grammar. It allows reasoning once, as a model kept from its channel would reason for ever."""
        assert self._grammar
        return self._grammar.follow(self._marked(begun), has_reasoned=self.reasoning_tokens > 0)
