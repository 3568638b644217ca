"""Shortens a prompt, which happens only when its request asks for that."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from infc.errors import PromptTooLong
from infc.runtime.chat.prompt import TokenizedPrompt
from infc.runtime.requests.conversation import SYSTEM_ROLES
from infc.runtime.requests.request import Request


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
