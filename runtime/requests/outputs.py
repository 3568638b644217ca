"""What an engine gives back: a `Delta` for each token, and the `Completion` that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

from infc.runtime.requests.conversation import CallDelta, ToolCall, fold_calls

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model's raw logits, before temperature and penalties."""

    token_id: int
    token: str
    logprob: float
    top_logprobs: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    reasoning_tokens: int = 0
    """They count among the completion tokens too."""

    @classmethod
    def of_choices(cls, choices: "list[Usage]") -> Self:
        """Add up the choices of one request, whose prompt counts once."""
        return cls(
            choices[0].prompt_tokens,
            min(choice.cached_tokens for choice in choices),
            sum(choice.completion_tokens for choice in choices),
            sum(choice.drafted_tokens for choice in choices),
            sum(choice.accepted_tokens for choice in choices),
            sum(choice.reasoning_tokens for choice in choices),
        )


@dataclass(frozen=True)
class Delta:
    """The next token of an answer. Each choice's last one has a finish reason and that choice's usage."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...] | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    choice: int = 0
    reasoning: str = ""
    tool_calls: tuple[CallDelta, ...] = ()
    stop_string: str | None = None
    prompt_logprobs: tuple[TokenLogprob, ...] | None = None
    """In a choice's first delta, for each token of the prompt but its first."""


@dataclass(frozen=True)
class Completion:
    id: str | int | None
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage
    logprobs: list[TokenLogprob] | None = None
    choices: "list[Completion] | None" = None
    """With `n` above 1, every answer. The fields above are then the first one's, with the usage of all."""
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None

    @classmethod
    def fold(cls, id: str | int | None, deltas: Iterable[Delta]) -> Self:
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.choice, []).append(delta)
        choices = [cls._of_one(id, by_choice[choice]) for choice in sorted(by_choice)]
        if len(choices) == 1:
            return choices[0]
        usage = Usage.of_choices([each.usage for each in choices])
        return replace(choices[0], usage=usage, choices=list(choices))

    @classmethod
    def _of_one(cls, id: str | int | None, deltas: list[Delta]) -> Self:
        last = deltas[-1]
        assert last.finish_reason and last.usage
        logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
        prompt_logprobs = deltas[0].prompt_logprobs
        return cls(
            id,
            "".join(delta.text for delta in deltas),
            [token for delta in deltas for token in delta.token_ids],
            last.finish_reason,
            last.usage,
            None if last.logprobs is None else logprobs,
            reasoning="".join(delta.reasoning for delta in deltas) or None,
            tool_calls=fold_calls(piece for delta in deltas for piece in delta.tool_calls) or None,
            prompt_logprobs=None if prompt_logprobs is None else list(prompt_logprobs),
        )
