"""Builds the engine's `Request` from a body's fields, in the same way for every API."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from infc.artifact.schema.program import ModelInfo
from infc.errors import RequestError
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.request import Request
from infc.runtime.server.accounts import Account
from infc.runtime.server.errors import HttpError
from infc.runtime.server.fields.parser import Api, ParsedFields, without_nulls
from infc.runtime.server.fields.readers import MAX_BIAS
from infc.runtime.server.fields.table import FIELDS
from infc.runtime.server.tools.registry import ToolRegistry


@dataclass(frozen=True)
class ResponseOptions:
    """The settings that shape the response, and not the answer."""

    stream: bool = False
    include_usage: bool = False
    echo: bool = False
    with_token_ids: bool = False
    tokens_as_ids: bool = False


def served_name(name: str | None, base: str, model: ModelInfo) -> str:
    """The model that answers to a name. Many clients send one of their own, so a lone model takes any."""
    if name and model.adapters and name not in (base, model.name, *model.adapters):
        choices = ", ".join((base, *model.adapters))
        raise HttpError(
            404, f"This server has no model named {name[:128]!r}. Choose from {choices}.", "model_not_found"
        )
    return name if name and name in model.adapters else base


@dataclass
class RequestBuilder:
    """Serves one HTTP request. `read_fields` takes the body, and then `build` the prompt that its API has read."""

    model: str
    """The name of the model that answers: the base's, until a request asks for an adapter."""
    processor: InputProcessor
    account: Account | None
    reasoning_budget: int | None
    tools: ToolRegistry = field(default_factory=ToolRegistry)
    options: ResponseOptions = field(default_factory=ResponseOptions)
    _parsed: ParsedFields = field(default_factory=ParsedFields)

    def read_fields(self, body: Json, api: Api) -> None:
        self._parsed = FIELDS[api].read(body)
        settings = self._parsed.settings
        self.model = served_name(settings.pop("model", None), self.model, self.processor.model)
        names = settings.keys() & vars(self.options)
        self.options = ResponseOptions(**{name: settings.pop(name) for name in names})

    def amend(self, body: Json, changes: dict[str, Json], api: Api) -> None:
        """Reads the body again, with the changes that the conversation has made to objects in it."""
        for name, change in changes.items():
            body = body | {name: (old if isinstance(old := body.get(name), dict) else {}) | change}
        if changes:
            self.read_fields(body, api)

    def build(self, **api_fields: Any) -> Request:
        """Makes a request from the body's fields and `api_fields`: the prompt, the tools and the API's defaults."""
        settings, sent_names = self._parsed.settings.copy(), self._parsed.sent_names.copy()
        defaults: Json = {"temperature": 1.0, **self.processor.model.sampling} | without_nulls(api_fields)
        if self.model in self.processor.model.adapters:
            settings["model"] = self.model
        if settings.pop("greedy", False):
            settings["temperature"] = 0
        if "logit_bias" in settings:
            settings["logit_bias"] = self._by_token(settings["logit_bias"])
        _resolve_constraint(settings, sent_names)
        if "messages" in defaults:
            self._resolve_reasoning(settings, defaults)
        best_of = settings.pop("best_of", 1)
        request = Request.parse(defaults | settings, sent_names)
        if best_of not in (1, request.n):
            raise RequestError("best_of is not supported, unless it is 1 or equals n.")
        return request.model_copy(update=self.account.overrides(request)) if self.account else request

    def build_chat(self, messages: list[Any], tool_choice: Any, **api_fields: Any) -> Request:
        """Makes a request from a conversation, with the tools that have been declared to `tools`."""
        return self.build(**self.tools.request_fields(messages, tool_choice), **api_fields)

    def _by_token(self, biases: Iterable[tuple[int | str, float]]) -> dict[int, float]:
        sums: Counter[int] = Counter()
        for what, bias in biases:
            tokens = [what] if isinstance(what, int) else self.processor.codec.encode(what, False)
            sums.update(dict.fromkeys(tokens, bias))
        return {token: max(-MAX_BIAS, min(bias, MAX_BIAS)) for token, bias in sums.items()}

    def _resolve_reasoning(self, settings: Json, defaults: Json) -> None:
        is_wanted, effort = settings.pop("wants_reasoning", False), settings.pop("effort", None)
        settings.setdefault("reasoning", is_wanted or defaults.get("reasoning", "auto"))
        if settings["reasoning"] is not False:
            settings.setdefault("reasoning_budget", self.reasoning_budget)
        variables = self.processor.prompt_builder.chat_format.effort(effort) | settings.pop("variables", {})
        if "documents" in variables and "documents" not in (self.processor.codec.template_source or ""):
            raise RequestError(
                "documents is not supported by this model's chat template. Put them in a message."
            )
        settings["chat_template_kwargs"] = variables | settings.get("chat_template_kwargs", {})


def _resolve_constraint(settings: Json, sent_names: dict[str, str]) -> None:
    """Sets the one field for structured output. Asking for any JSON object goes with a schema, which narrows it."""
    any_object = ("json_schema", {"type": "object"}) if settings.pop("json_object", False) else None
    if not (constraint := settings.pop("constraint", any_object)):
        return
    kind, settings[constraint[0]] = constraint
    sent_names[kind] = sent_names.get("constraint", kind)
    if any_object and kind != "json_schema":
        raise RequestError(f"{sent_names['json_object']} and {sent_names[kind]} disagree. Give one of them.")
