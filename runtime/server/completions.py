"""OpenAI's Completions API: its requests in the engine's terms, and the engine's deltas in its terms."""

import time
import uuid
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, StrictBool, StrictInt, ValidationError, model_validator

from infc.errors import RequestError, explain
from infc.runtime.requests import MOST_CHOICES, Delta, Request, Usage

Json = dict[str, Any]
_DEFAULTS = {"max_tokens": 16, "temperature": 1.0}
"""Where the API's differ from the engine's."""
_PASSED_ON = {*Request.model_fields, "max_completion_tokens"} - {"id", "prompt", "messages"}


class _StreamOptions(BaseModel):
    include_usage: StrictBool | None = None


class CompletionRequest(BaseModel):
    """Clients send many fields of other servers, so unknown ones are ignored."""

    model_config = ConfigDict(extra="allow")

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    stream: StrictBool | None = None
    stream_options: _StreamOptions | None = None
    echo: StrictBool | None = None
    suffix: str | None = None
    best_of: StrictInt | None = None

    @model_validator(mode="after")
    def _asks_only_for_what_exists(self) -> Self:
        others = self.model_extra or {}
        unsupported = {
            "echo": self.echo,
            "suffix": self.suffix,
            "best_of": self.best_of not in (None, 1, others.get("n")),
            "response_format": others.get("response_format") not in (None, {"type": "text"}),
        }
        for name, given in unsupported.items():
            if given:
                raise ValueError(f"{name} is not supported, so leave it out")
        return self

    @classmethod
    def parse(cls, body: bytes) -> tuple[Self, list[Request]]:
        """With one request of the engine for each prompt."""
        try:
            parsed = cls.model_validate_json(body)
        except ValidationError as error:
            if all(finding["loc"][:1] == ("prompt",) for finding in error.errors()):
                raise RequestError(
                    "Invalid request: prompt must be text, token ids, or a list of either."
                ) from None
            raise RequestError(f"Invalid request: {explain(error)}.") from None
        given = {name: value for name, value in (parsed.model_extra or {}).items() if value is not None}
        fields = _DEFAULTS | {name: value for name, value in given.items() if name in _PASSED_ON}
        fields["max_tokens"] = fields.pop("max_completion_tokens", fields["max_tokens"])
        prompt: Any = parsed.prompt
        prompts = (
            prompt if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
        )
        first = Request.parse({"prompt": prompts[0], **fields})
        if len(prompts) * first.n > MOST_CHOICES:
            raise RequestError(
                f"The request has {len(prompts) * first.n:,} choices, and the limit is {MOST_CHOICES}. Split it."
            )
        return parsed, [first.model_copy(update={"prompt": each}) for each in prompts]


class Transcript:
    """Turns one request's deltas into chunks. A whole response is one chunk of all its deltas."""

    def __init__(self, model: str, requests: list[Request]) -> None:
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._choices = requests[0].n
        self._usages: list[list[Usage]] = [[] for _ in requests]
        self._characters = [0] * (len(requests) * self._choices)

    def chunk(self, deltas: Iterable[tuple[int, Delta]]) -> Json:
        """Each delta comes with the number of its prompt."""
        choices: dict[int, Json] = {}
        for prompt, delta in deltas:
            index = prompt * self._choices + delta.choice
            choice = choices.setdefault(index, {"index": index, "text": "", "logprobs": None})
            choice["text"] += delta.text
            choice["finish_reason"] = delta.finish_reason
            for entry in delta.logprobs or ():
                # The likeliest of tokens that are spelled alike stands for them.
                top = {other.token: other.logprob for other in (entry, *reversed(entry.top_logprobs))}
                row = entry.token, entry.logprob, top, self._characters[index]
                names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
                choice["logprobs"] = choice["logprobs"] or {name: [] for name in names}
                for name, value in zip(names, row, strict=True):
                    choice["logprobs"][name].append(value)
            self._characters[index] += len(delta.text)
            if delta.usage:
                self._usages[prompt].append(delta.usage)
        return self._head | {"choices": [choices[index] for index in sorted(choices)]}

    def usage(self) -> Json:
        usages = [Usage.of_choices(choices) for choices in self._usages]
        prompt, cached, completion, drafted, accepted = (
            sum(getattr(usage, f"{name}_tokens") for usage in usages)
            for name in ("prompt", "cached", "completion", "drafted", "accepted")
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }
