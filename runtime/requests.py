"""What goes into the engine, and what comes out."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from infc.artifact.step import MOST_BIASES
from infc.errors import RequestError, explain

FinishReason = Literal["stop", "length"]
MOST_CHOICES = 64
_TopCount = Annotated[StrictInt, Field(ge=0, le=20)]
_StopString = Annotated[str, Field(min_length=1, max_length=1024)]


class _TextPart(BaseModel):
    model_config = ConfigDict(defer_build=True)

    type: Literal["text"]
    text: str


class Message(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    role: str
    content: str | list[_TextPart]

    def plain(self) -> dict[str, Any]:
        """As a chat template expects it."""
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return self.model_dump() | {"content": text}


class Request(BaseModel):
    """A raw `prompt` (text or token ids) or chat `messages`, and how to sample the answer."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    id: str | StrictInt | None = None
    prompt: str | list[StrictInt] | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float = Field(0.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict, max_length=MOST_BIASES
    )
    stop: list[_StopString] = Field(default_factory=list, max_length=64)
    ignore_eos: StrictBool = False
    logprobs: StrictBool | _TopCount = False
    """True, or the number of alternatives to report beside each token."""
    top_logprobs: _TopCount = 0
    tenant: str | None = None
    """Tenants share the engine fairly, and share nothing that is cached."""
    priority: int = 0
    """Lower numbers go first."""

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None}
            if isinstance(fields, dict)
            else fields
        )

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self

    @classmethod
    def parse(cls, fields: object) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise RequestError(f"Invalid request: {explain(error)}.") from None

    @property
    def alternatives(self) -> int | None:
        """How many to report, or None if no logprobs are wanted."""
        if isinstance(self.logprobs, bool):
            return self.top_logprobs if self.logprobs or self.top_logprobs else None
        return max(self.logprobs, self.top_logprobs)


@dataclass(frozen=True)
class TokenLogprob:
    """From the model's raw logits, before temperature and penalties."""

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

    @classmethod
    def of_choices(cls, choices: "list[Usage]") -> Self:
        """The prompt counts once."""
        return cls(
            choices[0].prompt_tokens,
            min(choice.cached_tokens for choice in choices),
            sum(choice.completion_tokens for choice in choices),
            sum(choice.drafted_tokens for choice in choices),
            sum(choice.accepted_tokens for choice in choices),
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

    @classmethod
    def fold(cls, id: str | int | None, deltas: list[Delta]) -> Self:
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.choice, []).append(delta)
        first, *others = (cls._of_one(id, by_choice[choice]) for choice in sorted(by_choice))
        if not others:
            return first
        return replace(
            first, usage=Usage.of_choices([each.usage for each in (first, *others)]), choices=[first, *others]
        )

    @classmethod
    def _of_one(cls, id: str | int | None, deltas: list[Delta]) -> Self:
        last = deltas[-1]
        assert last.finish_reason and last.usage
        logprobs = (
            None if last.logprobs is None else [entry for delta in deltas for entry in delta.logprobs or ()]
        )
        token_ids = [token for delta in deltas for token in delta.token_ids]
        return cls(
            id, "".join(delta.text for delta in deltas), token_ids, last.finish_reason, last.usage, logprobs
        )
