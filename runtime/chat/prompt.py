"""Split from builder.py: say what this holds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from infc.runtime.chat.formats.chat_format import ChatFormat

if TYPE_CHECKING:
    from infc.runtime.requests.request import Request


@dataclass(frozen=True)
class TokenizedPrompt:
    tokens: list[int]
    stop_tokens: tuple[int, ...] = ()
    """Beside the model's own."""
    dialect: ChatFormat | None = None
    """Where the answer may have reasoning or calls to read."""
    in_reasoning: bool = False
    """Whether the answer starts inside the reasoning."""
    may_reason: bool = False
    """Whether it may start with the opener."""
    landmarks: tuple[int, ...] = ()
    """Counts of tokens that later prompts are likely to share: the system prompt, and all before the last header."""


def reasoning_budget(request: "Request") -> int | None:
    return 0 if request.reasoning is False else request.reasoning_budget
