"""The readers that the table of fields uses. Each turns a field's value into settings, or raises a ValueError.

A setting is a field of `Request` or `ResponseOptions`, or one of a few more that `RequestBuilder` resolves.
"""

import secrets
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import from_json

from infc.artifact.step import MAX_BIASES
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.request import MAX_STOP_STRINGS
from infc.runtime.server.fields.parser import BodyModel, FieldReader, Honoured

_MIN_TOP_P = 1e-6
_MAX_BIASED_TEXT = 128
MAX_BIAS = 100
_LEVELS = {level: level for level in ("minimal", "low", "medium", "high", "xhigh", "max")} | {"ultra": "max"}
_WRAPPER_KEYS = {"name", "description", "schema", "strict"}
_FILTERS = ["top_k", "top_p", "min_p"]


def to(setting: str, check: Callable[[Any], Any] = lambda value: value) -> FieldReader:
    """Gives the value to one setting. `Request` validates further what `check` lets through."""
    return lambda value: {setting: check(value)}


def direct(
    names: str, note: str, check: Callable[[Any], Any] = lambda value: value, **options: Any
) -> Honoured:
    """A row for a field whose first name is also that of its setting."""
    return Honoured(names, note, to(names.split()[0], check), **options)


def unless_empty(read: FieldReader) -> FieldReader:
    """Passes over an empty value, which clients with a box for every field send too."""
    return lambda value: {} if value in ("", [], {}) else read(value)


def among(settings: dict[str, Json]) -> FieldReader:
    def read(value: Any) -> Json:
        if not isinstance(value, str) or value not in settings:
            raise ValueError(f"must be one of {', '.join(settings)}")
        return settings[value]

    return read


def when(value: bool, **settings: Any) -> FieldReader:
    """Reads a switch that gives these settings at one value, and does nothing at the other."""
    return lambda sent: settings if flag(sent) is value else {}


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a string")
    return value


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("must be a number")
    return value


def limit(value: Any) -> float | None:
    """Reads a limit. For llama.cpp and Ollama, -1 and -2 mean that there is none."""
    return None if number(value) in (-1, -2) else number(value)


def top_p(value: Any) -> float:
    """Reads `top_p`, for which clients of llama.cpp send 0 to get the best token alone."""
    return number(value) or _MIN_TOP_P


def strings(value: Any) -> list[str]:
    listed = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in listed):
        raise ValueError("must be a string or a list of them")
    return [each for each in listed if each]


def stop_strings(value: Any) -> list[str]:
    if len(listed := strings(value)) > MAX_STOP_STRINGS:
        raise ValueError(f"must have at most {MAX_STOP_STRINGS} strings")
    return listed


def biases(value: Any) -> list[tuple[int | str, float]]:
    """OpenAI's object, or llama.cpp's pairs, in which a token may be a text and a bias of false is a ban."""
    if not isinstance(value, dict | list) or len(value) > MAX_BIASES:
        raise ValueError(f"must be an object or a list of pairs, for up to {MAX_BIASES:,} tokens")
    if isinstance(value, dict):
        value = [[int(key) if _is_id(key) else key, bias] for key, bias in value.items()]
    return list(map(_bias, value))


def _is_id(key: str) -> bool:
    return len(key) < _MAX_BIASED_TEXT and key.strip().removeprefix("-").isdecimal()


def _bias(pair: Any) -> tuple[int | str, float]:
    token, bias = pair if isinstance(pair, list) and len(pair) == 2 else (None, None)
    if not (type(token) is int or (isinstance(token, str) and len(token) <= _MAX_BIASED_TEXT)):
        raise ValueError("must pair each token id, or short text, with a number")
    bias = -MAX_BIAS if bias is False else bias
    if bias is True or not isinstance(bias, int | float) or abs(bias) > MAX_BIAS:
        raise ValueError(f"must have numbers from -{MAX_BIAS} to {MAX_BIAS}, or false")
    return token, bias


def samplers(value: Any) -> Json:
    """Refuses another order of samplers. llama.cpp's own passes, as it is that server's way to ask for nothing."""
    used = [name for name in strings(value) if name in (*_FILTERS, "temperature")]
    if value and used not in (["temperature", *_FILTERS], [*_FILTERS, "temperature"]):
        raise ValueError("cannot reorder temperature, top_k, top_p and min_p, or leave one out")
    return {}


def fresh_salt(value: Any) -> Json:
    return {} if flag(value) else {"cache_salt": secrets.token_hex(16)}


def included(value: Any) -> Json:
    return {"logprobs": True} if "message.output_text.logprobs" in strings(value) else {}


# Structured output. Its four kinds are one setting, so that any two of them disagree.


def constraint(kind: str) -> FieldReader:
    return unless_empty(lambda value: {"constraint": (kind, value)})


def schema(value: Any) -> Json:
    """Reads a JSON schema, which may also be text, as for vLLM and SGLang, or be in OpenAI's wrapper."""
    if value == "":
        return {}
    try:
        value = from_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"must be a JSON schema: {error}") from None
    if isinstance(value, dict) and "schema" in value and value.keys() <= _WRAPPER_KEYS:
        return response_format(value | {"type": "json_schema"})
    return {"constraint": ("json_schema", value)}


class _JsonSchemaSpec(BodyModel):
    spell_checked = "schema", "json_schema"
    json_value: Json = Field(default_factory=dict, alias="schema")
    strict: bool = True


class _ResponseFormat(_JsonSchemaSpec):
    """Chat Completions nests the schema under `json_schema`, and the other two APIs do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchemaSpec | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        has_schema = "json_value" in (self.json_schema or self).model_fields_set
        if self.type == "json_schema" and not has_schema:
            raise ValueError("a json_schema format needs a schema")
        if self.type == "text" and has_schema:
            raise ValueError("a format with a schema needs the type json_schema")
        return self


def response_format(value: Any) -> Json:
    format = _ResponseFormat.model_validate(value)
    inner = format.json_schema or format
    if format.type == "json_schema" or inner.json_value:
        return schema(inner.json_value | ({} if inner.strict else {"x-guidance": {"lenient": True}}))
    return {"json_object": True} if format.type == "json_object" else {}


def ollama_format(value: Any) -> Json:
    read = schema if isinstance(value, dict) else among({"json": {"json_object": True}, "text": {}})
    return read(value)


# Reasoning.

level = among(
    {name: {"effort": own} for name, own in _LEVELS.items()}
    | {name: {"reasoning": False} for name in ("none", "off", "disable", "disabled")}
    | {"auto": {}, "default": {}}
)


def effort(value: Any) -> Json:
    """Reads a reasoning effort. A level also switches reasoning on, unless another field switches it off."""
    settings = {"reasoning": value} if isinstance(value, bool) else level(value)
    return settings | {"wants_reasoning": True} if "effort" in settings else settings


def budget_that_switches_on(value: Any) -> Json:
    return {"reasoning_budget": limit(value), "wants_reasoning": True}


def keeps_reasoning(keeps: bool) -> Json:
    """Qwen's templates have one of these switches for the reasoning of earlier turns, and GLM's the other."""
    return {"variables": {"preserve_thinking": keeps, "clear_thinking": not keeps}}


def context_edits(value: Any) -> Json:
    match value:
        case []:
            return {}
        case [{"type": str(kind)} as edit] if kind.startswith("clear_thinking_"):
            return keeps_reasoning(edit.get("keep") in ("all", {"type": "all"}))
    raise ValueError("can only clear thinking. Shorten the conversation in the client")


def template_variables(value: Any) -> Json:
    """Reads `chat_template_kwargs`. Some of its variables are fields too, which infc has to know of."""
    if not isinstance(value, dict):
        raise ValueError("must be an object")
    if taken := value.keys() & {"messages", "tools"}:
        raise ValueError(f"cannot have {min(taken)}, which is a field of its own")
    switches = {value[name] for name in ("enable_thinking", "thinking") if isinstance(value.get(name), bool)}
    if len(switches) > 1:
        raise ValueError("has enable_thinking and thinking, which disagree")
    if not isinstance(value.get("enable_thinking"), bool | None):
        raise ValueError("must have true or false for enable_thinking")
    own = {name: value[name] for name in ("add_generation_prompt", "continue_final_message") if name in value}
    return {"chat_template_kwargs": value, **own, **({"reasoning": switches.pop()} if switches else {})}
