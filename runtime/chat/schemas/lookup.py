"""Looks things up in a tool's JSON schema, which may be malformed."""

from collections.abc import Container
from typing import Any

from infc.runtime.requests.conversation import Json

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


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
    return type_of(value) in types or (type(value) is int and "number" in types)


def types_of(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema names. None at all means that it does not say."""
    types: set[str] = set()
    waiting, followed = [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(), dict):
            continue
        types.update(map(str, _listed(each.get("type"))))
        types.update(map(type_of, _listed(each.get("enum")) + [each.get("const")] * ("const" in each)))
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


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")
