"""The prompt of a request as tokens, with what the output parser has to know of it."""

from dataclasses import dataclass

from infc.runtime.chat.formats.chat_format import ChatFormat
from infc.runtime.requests.request import Request


@dataclass(frozen=True)
class TokenizedPrompt:
    tokens: list[int]
    stop_tokens: tuple[int, ...] = ()
    """Tokens that end the answer, beside the model's own."""
    chat_format: ChatFormat | None = None
    """The format to parse the answer by. It is None if the answer is plain text."""
    in_reasoning: bool = False
    """Whether the answer starts inside the reasoning."""
    may_reason: bool = False
    """Whether the answer may start by opening the reasoning."""
    checkpoints: tuple[int, ...] = ()
    """Counts of tokens that later prompts are likely to share: the system prompt, and all before the last header."""


def reasoning_budget(request: Request) -> int | None:
    return 0 if request.reasoning is False else request.reasoning_budget
