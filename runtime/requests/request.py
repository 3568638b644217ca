"""The fields of a request, and the checks that need no model."""

from collections.abc import Mapping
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

from infc.artifact.step import MAX_BIASES
from infc.errors import RequestError, explain_validation_error
from infc.runtime.requests.conversation import MAX_MESSAGES, MAX_TOOLS, Message, Schema, Tool, ToolChoice

MAX_CHOICES = MAX_STOP_STRINGS = 64
_TopCount = Annotated[StrictInt, Field(ge=0, le=20)]
_StopString = Annotated[str, Field(min_length=1, max_length=1024)]
_Pattern = Annotated[str, Field(max_length=1 << 16)]
_BadWord = Annotated[str, Field(pattern=r"\S", max_length=128)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
CONSTRAINTS = "json_schema", "regex", "choice", "grammar"
_NUMBERS = (
    *("max_tokens", "min_tokens", "n", "temperature", "top_k", "top_p", "min_p", "seed", "priority"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "repeat_last_n"),
    "truncate_prompt_tokens",
)
_NEEDING_MESSAGES = (
    *("tools", "reasoning", "reasoning_budget", "chat_template_kwargs"),
    *("add_generation_prompt", "truncation"),
)


class Request(BaseModel):
    """A raw `prompt` (text or token ids) or chat `messages`, and how to sample the answer."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    id: str | StrictInt | None = None
    model: str | None = None
    """An adapter's name, or the base's."""
    prompt: str | TokenIds | None = None
    messages: list[Message] | None = Field(None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    """With 0, the prompt is only prefilled into the cache."""
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(0.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repeat_last_n: int | None = Field(None, ge=0)
    """How many of the last tokens the three penalties count, if not all."""
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict, max_length=MAX_BIASES
    )
    allowed_token_ids: TokenIds | None = Field(None, min_length=1)
    bad_words: list[_BadWord] = Field(default_factory=list, max_length=MAX_BIASES, fail_fast=True)
    stop: list[_StopString] = Field(default_factory=list, max_length=MAX_STOP_STRINGS)
    stop_token_ids: TokenIds = Field(default_factory=list, max_length=MAX_BIASES)
    include_stop_str_in_output: StrictBool = False
    skip_special_tokens: StrictBool = True
    ignore_eos: StrictBool = False
    logprobs: StrictBool | _TopCount = False
    """True, or the number of alternatives to report beside each token."""
    top_logprobs: _TopCount = 0
    prompt_logprobs: StrictBool = False
    suffix: str | None = None
    """The text after the answer, for a model that fills in the middle."""
    add_special_tokens: StrictBool | None = None
    """Whether a raw prompt that is text gets the tokenizer's BOS, as it does by default."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """The most tokens of the prompt to keep. With -1, as many as leave room for the answer."""
    truncation_side: Literal["left", "right"] = "left"
    truncation: Literal["auto", "disabled"] = "disabled"
    """With "auto", a conversation that is too long loses its oldest messages."""
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = Field(default_factory=lambda: ToolChoice(mode="auto"))
    parallel_tool_calls: StrictBool = True
    json_schema: Schema | None = None
    whitespace_pattern: _Pattern | None = None
    """A regular expression for the spaces between the parts of JSON."""
    regex: _Pattern | None = None
    choice: list[str] | None = Field(None, min_length=1, max_length=1 << 14, fail_fast=True)
    grammar: _Pattern | None = None
    """In GBNF or Lark."""
    reasoning: StrictBool | Literal["auto"] | None = None
    """On, off, or as the template has it. Any of them gives the reasoning apart from the text."""
    reasoning_budget: StrictInt | None = Field(None, ge=0)
    include_reasoning: StrictBool = True
    continue_final_message: StrictBool = False
    add_generation_prompt: StrictBool | None = None
    chat_template_kwargs: Schema = Field(default_factory=dict)
    tenant: str | None = None
    """Tenants share the engine fairly, and share nothing that is cached."""
    cache_group: str | None = None
    """Tenants in one group do share what is cached."""
    cache_salt: str | None = Field(None, max_length=1024)
    """Only requests with the same one share what is cached."""
    priority: int = 0
    """Lower numbers go first."""

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator(*_NUMBERS, mode="before")
    @classmethod
    def _is_a_number(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("it must be a number")
        return value

    @field_validator("seed")
    @classmethod
    def _minus_one_is_random(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    @model_validator(mode="after")
    def _fits_its_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if self.suffix and not isinstance(self.prompt, str):
            raise ValueError("suffix needs a prompt that is text")
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens must be at least 1, or -1")
        if not self.messages:
            for name in _NEEDING_MESSAGES:
                if getattr(self, name) not in (None, [], {}, "auto" if name == "reasoning" else "disabled"):
                    raise ValueError(f"{name} cannot go with a raw prompt, so give messages")
        elif self.add_special_tokens:
            raise ValueError("add_special_tokens cannot go with messages, as the chat template writes them")
        if self.continue_final_message and not (self.messages and self.messages[-1].role == "assistant"):
            raise ValueError("continue_final_message needs a final message of the assistant")
        return self

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"give either {given[0]} or {given[1]}")
        if self.continue_final_message and given:
            raise ValueError(f"a final message of the assistant cannot be continued under a {given[0]}")
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("give either continue_final_message or add_generation_prompt")
        if self.allowed_token_ids and self.has_grammar:
            raise ValueError(f"give either allowed_token_ids or {given[0] if given else 'tools'}")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens is {self.min_tokens:,}, over the {self.max_tokens:,} of max_tokens")
        for name in "enable_thinking", "thinking":
            switch = self.chat_template_kwargs.get(name)
            if isinstance(switch, bool) and self.reasoning is (not switch):
                raise ValueError(f"reasoning and chat_template_kwargs.{name} disagree")
        self.tool_choice.check(self.tools)
        return self

    @classmethod
    def parse(cls, fields: object, spellings: Mapping[str, str] | None = None) -> Self:
        """`spellings` has the names that errors give fields, where the user wrote others."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise RequestError(f"Invalid request: {explain_validation_error(error, spellings)}.") from None

    @property
    def is_constrained(self) -> bool:
        """Whether a schema, a regex, a choice or a grammar binds the answer's text."""
        return any(getattr(self, name) is not None for name in CONSTRAINTS)

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools) or self.is_constrained

    @property
    def alternatives(self) -> int | None:
        """How many to report, or None if no logprobs are wanted."""
        if isinstance(self.logprobs, bool):
            return self.top_logprobs if self.logprobs or self.top_logprobs or self.prompt_logprobs else None
        return max(self.logprobs, self.top_logprobs)
