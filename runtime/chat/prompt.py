"""The prompt of a request as tokens, and the two ways in which a request may ask to shorten it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile

from infc.errors import PromptTooLong
from infc.runtime.chat.chat_format import ChatFormat
from infc.runtime.requests.conversation import SYSTEM_ROLES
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


def cut_tokens(prompt: TokenizedPrompt, request: Request, context: int) -> TokenizedPrompt:
    """Applies `truncate_prompt_tokens`, as vLLM does."""
    count = request.truncate_prompt_tokens
    if count == -1:
        count = context - min(request.max_tokens or 1, context // 2)
    if count is None or len(prompt.tokens) <= count:
        return prompt
    tokens = prompt.tokens[-count:] if request.truncation_side == "left" else prompt.tokens[:count]
    return replace(prompt, tokens=tokens, checkpoints=())


def drop_oldest(request: Request, context: int, make: Callable[[Request], TokenizedPrompt]) -> Request:
    """Applies OpenAI's `truncation: "auto"`. The system prompt stays, and no tool's result loses its call."""
    messages = request.messages or []
    system = list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))
    starts = [index for index, message in enumerate(messages) if message.role in ("user", "assistant")]

    def since(start: int) -> Request:
        return request.model_copy(update={"messages": [*system, *messages[start:]]})

    def fits(shorter: Request, max_length: int) -> bool:
        try:
            return len(make(shorter).tokens) <= max_length
        except PromptTooLong:
            return False

    if not starts or fits(request, context - 1):
        return request
    max_length = context - min(request.max_tokens or context, context // 4)
    return since(starts[bisect_left(starts[:-1], True, key=lambda start: fits(since(start), max_length))])
