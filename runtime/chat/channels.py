"""Reads an answer in the Harmony form, where it is a row of messages that each name a channel.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>words before a call<|end|>
    <|start|>assistant<|channel|>final<|message|>the answer<|return|>

A header is free, unless a grammar or a spent budget leaves only some channels.
"""

import re
from typing import TYPE_CHECKING, Literal

from infc.artifact.text import TextCodec
from infc.runtime.chat.forms import Harmony
from infc.runtime.chat.grammars import Grammar, Grammars
from infc.runtime.chat.guide import Guide
from infc.runtime.chat.prompts import reasoning_budget

if TYPE_CHECKING:
    from infc.runtime.requests import Request

Part = Literal["header", "reasoning", "text", "call"]
_START, _CHANNEL, _, _MESSAGE, _END = Harmony.markers
_BETWEEN = f"{_END}{_START}assistant{_CHANNEL}"
_PRIVATE = re.compile(r"<\|channel\|>\s*analysis| to=(?!assistant)")
"""A message to a tool that was not given, such as the model's own browser, is not for the user either."""


class Channels:
    def __init__(
        self,
        request: "Request",
        codec: TextCodec,
        guide: Guide | None,
        grammar: Grammar | None,
        grammars: Grammars,
    ) -> None:
        self._codec, self._guide, self._grammars = codec, guide, grammars
        self._is_eager = bool(grammar and not grammar.is_lazy)
        self._may_call = bool(request.tool_choice.allowed(request.tools))
        self._budget = reasoning_budget(request) if guide else None
        self.reasoning_tokens = 0
        self._part: Part = "header"
        self._header, self._is_first = "", not request.continue_final_message
        self._spoken: set[Part] = set()
        self._gap = ""
        """What sets a message apart from an earlier one of its kind."""
        if self._is_first:
            self._steer(_CHANNEL)
        elif guide and self._is_eager and not guide.follow(grammars.tokens_for("final" + _MESSAGE)):
            self._steer(_BETWEEN)
        else:
            self._part = "text"

    def may_turn(self, marker: str | None) -> bool:
        is_last_thought = self._part == "reasoning" and self.reasoning_tokens + 1 == self._budget
        return self._part == "header" or marker is not None or is_last_thought

    def feed(self, piece: str) -> tuple[Part, str]:
        """Take one token's text, so that a marker is told from its spelling. A call comes with its header."""
        if self._part == "header":
            return self._read_header(piece)
        self.reasoning_tokens += self._part == "reasoning"
        if piece in (_END, _START, _CHANNEL):
            self._part, self._header, self._is_first = "header", piece, False
            self._steer(_BETWEEN.partition(piece)[2])
            return "header", ""
        self._keep_to_budget()
        if not piece or piece in Harmony.markers:
            return self._part, ""
        self._spoken.add(self._part)
        gap, self._gap = self._gap, ""
        return self._part, gap + piece

    @property
    def _is_spent(self) -> bool:
        return self._budget is not None and self.reasoning_tokens >= self._budget

    def _keep_to_budget(self) -> None:
        if self._guide and self._part == "reasoning" and self._is_spent:
            self._guide.force(self._tokens(_END))

    def _read_header(self, piece: str) -> tuple[Part, str]:
        header = self._header = self._header + piece
        if self._may_call and (place := header.find(Harmony.RECIPIENT)) >= 0:
            assert self._guide
            if self._is_eager or self._guide.follow(self._grammars.tokens_for(header[place:])):
                return "call", header[place:]
        if piece == _MESSAGE:
            self._begin("reasoning" if _PRIVATE.search(header) else "text")
        elif self._is_first and not (header.startswith(Harmony.markers) or " to=".startswith(header[:4])):
            # The model has left out the header.
            self._begin("text")
            return self.feed(header)
        return "header", ""

    def _begin(self, part: Part) -> None:
        self._part, self._gap = part, "\n\n" * (part in self._spoken)
        if self._guide and self._is_eager and part == "reasoning":
            self._guide.forbid_ending()
        self._keep_to_budget()

    def _steer(self, lead: str) -> None:
        """`lead` is what is still to come before a channel's name."""
        if not (guide := self._guide) or not (self._is_eager or self._is_spent):
            return
        guide.force(self._tokens(lead))
        if self._is_eager:
            guide.follow()
            # A model that is kept from the channel it wants would think again and again.
            names = [] if self._is_spent or self.reasoning_tokens else ["analysis" + _MESSAGE]
        else:
            names = ["final" + _MESSAGE, *["commentary"] * self._may_call]
        guide.offer(*map(self._tokens, names))

    def _tokens(self, text: str) -> list[int]:
        return self._codec.encode(text, False)
