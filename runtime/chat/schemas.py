"""Looks things up in a tool's JSON schema, which may be malformed."""

from collections.abc import Container
from typing import Any

from infc.runtime.requests.conversation import Json

_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAYS})|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_YEARS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+=?^_`{|}~-]+"
_BYTE, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def _groups(low: int, high: int) -> str:
    """A pattern for this many groups of an IPv6 address."""
    return f"({_GROUP}(:{_GROUP}){{{max(0, low - 1)},{high - 1}}}){'' if low else '?'}" if high else ""


_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_YEARS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
"""The formats of strings that OpenAI's strict tools take, for models that do not write arguments as JSON.

Each pattern matches only valid texts, but leaves out rare spellings, such as a leap second or a quoted mailbox.
"""


def format_pattern(schema: Json) -> str | None:
    """The pattern for a schema's format. It is None if the schema has none, or one that is not known here."""
    return _FORMAT_PATTERNS.get(name) if isinstance(name := schema.get("format"), str) else None


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Json) -> list[str]:
    return list(map(str, required)) if isinstance(required := schema.get("required"), list) else []


def enum_of(schema: Json) -> list[Any] | None:
    """The only values that the schema allows, if it has `const` or `enum`."""
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else None


def integer_at(schema: Json, keyword: str) -> int | None:
    return value if isinstance(value := schema.get(keyword), int) else None


def is_of_type(value: Any, types: Container[Any]) -> bool:
    return _type_of(value) in types or (type(value) is int and "number" in types)


def types_of(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema names. None at all means that it does not say."""
    types: set[str] = set()
    waiting, followed = [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(), dict):
            continue
        types.update(map(str, _listed(each.get("type"))))
        types.update(map(_type_of, _listed(each.get("enum")) + [each.get("const")] * ("const" in each)))
        waiting += [inner for key in ("anyOf", "oneOf", "allOf") for inner in _listed(each.get(key))]
        if isinstance(reference := each.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            waiting.append(resolve_ref(reference, root))
    return types


def resolve_ref(reference: Any, root: Json) -> Any:
    target: Any = root
    for key in str(reference).split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")
