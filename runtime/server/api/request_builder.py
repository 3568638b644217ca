"""What the APIs have in common on the way in: a body's fields become a request of the engine."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from infc.errors import RequestError
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.request import Request
from infc.runtime.server.accounts.keys import Account
from infc.runtime.server.errors import HttpError
from infc.runtime.server.fields.body import without_nulls
from infc.runtime.server.fields.parser import Api, ParsedFields
from infc.runtime.server.fields.readers import LARGEST_BIAS
from infc.runtime.server.fields.table import FIELDS
from infc.runtime.server.tools.registry import ToolRegistry


@dataclass(frozen=True)
class ResponseOptions:
    """The settings that shape the response, and not the answer."""

    stream: bool = False
    include_usage: bool = False
    echo: bool = False
    with_token_ids: bool = False
    spells_ids: bool = False


def served_name(name: str | None, base: str, setting: InputProcessor) -> str:
    """The model that answers to a name. Many clients send one of their own, so a lone model takes any."""
    adapters = setting.model.adapters
    if name and adapters and name not in (base, setting.model.name, *adapters):
        raise HttpError(
            404,
            f"This server has no model named {name[:128]!r}. Choose from {', '.join((base, *adapters))}.",
            "model_not_found",
        )
    return name if name and name in adapters else base


@dataclass
class RequestBuilder:
    """One for each HTTP request. `read` takes the body, and then `request` the prompt that its API has read."""

    model: str
    """The name of the model that answers: the base's, until a request asks for an adapter."""
    setting: InputProcessor
    account: Account | None
    reasoning_budget: int | None
    toolbox: ToolRegistry = field(default_factory=ToolRegistry)
    presentation: ResponseOptions = field(default_factory=ResponseOptions)
    _reading: ParsedFields = field(default_factory=ParsedFields)

    @property
    def ignored_tools(self) -> set[str]:
        return self.toolbox.ignored

    def read(self, body: Json, api: Api) -> None:
        self._reading = FIELDS[api].read(body)
        settings = self._reading.settings
        self.model = served_name(settings.pop("model", None), self.model, self.setting)
        self.presentation = ResponseOptions(
            **{
                each.name: settings.pop(each.name)
                for each in fields(ResponseOptions)
                if each.name in settings
            }
        )

    def amend(self, body: Json, changes: dict[str, Json], api: Api) -> None:
        """Reads the body again, with the changes that the conversation has made to objects in it."""
        if changes:
            self.read(body | {name: _object(body.get(name)) | each for name, each in changes.items()}, api)

    def request(self, **own: Any) -> Request:
        """`own` are the prompt, the tools and the API's defaults."""
        asked, spellings = self._reading.settings.copy(), self._reading.spellings.copy()
        defaults: Json = {"temperature": 1.0, **self.setting.model.sampling} | without_nulls(own)
        if self.model in self.setting.model.adapters:
            asked["model"] = self.model
        if asked.pop("greedy", False):
            asked["temperature"] = 0
        if "logit_bias" in asked:
            asked["logit_bias"] = self._by_token(asked["logit_bias"])
        _settle_constraint(asked, spellings)
        if "messages" in defaults:
            self._settle_reasoning(asked, defaults)
        best_of = asked.pop("best_of", 1)
        request = Request.parse(defaults | asked, spellings)
        if best_of not in (1, request.n):
            raise RequestError("best_of is not supported, unless it is 1 or equals n.")
        return request.model_copy(update=self.account.confine(dict(request))) if self.account else request

    def _by_token(self, biases: Iterable[tuple[int | str, float]]) -> dict[int, float]:
        sums: Counter[int] = Counter()
        for what, bias in biases:
            tokens = [what] if isinstance(what, int) else self.setting.codec.encode(what, False)
            sums.update(dict.fromkeys(tokens, bias))
        return {token: max(-LARGEST_BIAS, min(bias, LARGEST_BIAS)) for token, bias in sums.items()}

    def _settle_reasoning(self, asked: Json, defaults: Json) -> None:
        is_wanted, effort = asked.pop("wants_reasoning", False), asked.pop("effort", None)
        asked.setdefault("reasoning", is_wanted or defaults.get("reasoning", "auto"))
        if asked["reasoning"] is not False:
            asked.setdefault("reasoning_budget", self.reasoning_budget)
        variables = self.setting.prompt_builder.dialect.effort(effort) | asked.pop("variables", {})
        if "documents" in variables and "documents" not in (self.setting.codec.template_source or ""):
            raise RequestError(
                "documents is not supported by this model's chat template. Put them in a message."
            )
        asked["chat_template_kwargs"] = variables | asked.get("chat_template_kwargs", {})


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _settle_constraint(asked: Json, spellings: dict[str, str]) -> None:
    """Any JSON object is what a schema then narrows."""
    any_object = ("json_schema", {"type": "object"}) if asked.pop("json_object", False) else None
    if not (constraint := asked.pop("constraint", any_object)):
        return
    kind, asked[constraint[0]] = constraint
    spellings[kind] = spellings.get("constraint", kind)
    if any_object and kind != "json_schema":
        raise RequestError(f"{spellings['json_object']} and {spellings[kind]} disagree. Give one of them.")
