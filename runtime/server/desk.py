"""What the APIs have in common on the way in: a body's fields become a request of the engine."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field, model_validator

from infc.errors import RequestError
from infc.runtime.chat.conversation import Json
from infc.runtime.generation import Setting
from infc.runtime.requests import Request
from infc.runtime.server.bodies import Body, given
from infc.runtime.server.keys import Account

_SMALLEST_TOP_P = 1e-6
_NUMBERS = (
    "max_tokens",
    "n",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "priority",
)
_PASSED_ON = (*_NUMBERS, "logit_bias", "stop", "ignore_eos", "logprobs", "top_logprobs", "tenant")


class _Schema(Body):
    schema_: Json = Field(default_factory=dict, alias="schema")
    strict: bool = True


class Format(_Schema):
    """Chat Completions nests the schema under `json_schema`, and the other two APIs do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "Format":
        if self.type == "json_schema" and "schema_" not in (self.json_schema or self).model_fields_set:
            raise ValueError("a json_schema format needs a schema")
        return self

    def wanted(self) -> Json | None:
        inner = self.json_schema or self
        schema = inner.schema_ if inner.strict else inner.schema_ | {"x-guidance": {"lenient": True}}
        return {"text": None, "json_object": schema or {"type": "object"}, "json_schema": schema}[self.type]


class Effort(Body):
    effort: str | None = None

    @property
    def is_on(self) -> bool | None:
        return None if self.effort is None else self.effort != "none"

    def applied(self, request: Request, desk: "Desk") -> Request:
        """With the level as a variable of the template, if the model has levels."""
        if not (variables := desk.setting.prompter.dialect.effort(self.effort)):
            return request
        return request.model_copy(update={"chat_template_kwargs": variables | request.chat_template_kwargs})


class _Structure(Body):
    json_: Json | None = Field(default=None, alias="json")
    regex: str | None = None


class _Extras(Body):
    """With the names that vLLM and llama.cpp give them."""

    response_format: Format | None = None
    structured_outputs: _Structure = Field(default_factory=_Structure)
    json_schema: Json | None = None
    guided_json: Json | None = None
    regex: str | None = None
    guided_regex: str | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    reasoning_budget: int | None = None
    thinking_token_budget: int | None = None


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


@dataclass
class Desk:
    """One for each HTTP request."""

    model: str
    """The name of the model that answers: the base's, until a request asks for an adapter."""
    setting: Setting
    account: Account | None
    reasoning_budget: int | None
    ignored_tools: set[str] = field(default_factory=set)

    def functions(self, tools: list[Json], kinds: tuple[str, ...] = ("function",)) -> list[Json]:
        """Other kinds are left out and logged."""
        self.ignored_tools.update(
            str(tool["type"]) for tool in tools if tool.get("type") not in (None, *kinds)
        )
        return [tool | {"type": "function"} for tool in tools if tool.get("type") in (None, *kinds)]

    def request(self, body: Json, **own: Any) -> Request:
        """`own` are what an API has read from its own fields."""
        if refused := next(
            (name for name in ("grammar", "guided_grammar", "guided_choice") if body.get(name)), None
        ):
            raise RequestError(f"{refused} is not supported. Give a JSON schema or a regex.")
        # Many clients send a name of their own, so all others reach the base.
        if body.get("model") in self.setting.model.adapters:
            self.model = own["model"] = body["model"]
        shared = {name: body.get(name) for name in _PASSED_ON}
        fields = (
            {"temperature": 1.0, **self.setting.model.sampling} | given(shared) | _extras(body) | given(own)
        )
        if "messages" in fields:
            for name in _NUMBERS:
                if isinstance(fields.get(name), str | bool):
                    raise RequestError(f"Invalid request: {name} must be a number.")
            fields.setdefault("reasoning", "auto")
            fields.setdefault(
                "reasoning_budget", None if fields["reasoning"] is False else self.reasoning_budget
            )
        # Clients of llama.cpp send these for "no limit", "only the best token" and "no stop string".
        if fields.get("max_tokens") == -1:
            del fields["max_tokens"]
        if fields.get("top_p") == 0:
            fields["top_p"] = _SMALLEST_TOP_P
        if isinstance(stop := fields.get("stop"), str | list):
            fields["stop"] = [each for each in ([stop] if isinstance(stop, str) else stop) if each != ""]
        request = Request.parse(fields)
        return request.model_copy(update=self.account.confine(dict(request))) if self.account else request


def _extras(body: Json) -> Json:
    extras = _Extras.parse(body)
    structure, budget = (
        extras.structured_outputs,
        _first(extras.reasoning_budget, extras.thinking_token_budget),
    )
    formatted = extras.response_format.wanted() if extras.response_format else None
    return given(
        {
            "json_schema": _first(formatted, structure.json_, extras.guided_json, extras.json_schema),
            "regex": _first(structure.regex, extras.guided_regex, extras.regex),
            "chat_template_kwargs": extras.chat_template_kwargs,
            "reasoning": extras.chat_template_kwargs.get("enable_thinking"),
            "reasoning_budget": None if budget == -1 else budget,
        }
    )
