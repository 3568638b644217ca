"""Looks things up in a tool's JSON schema, which may be malformed."""

from typing import Any

from infc.runtime.requests.conversation import Json

_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def kinds_of(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema names. None at all means that it does not say."""
    kinds: set[str] = set()
    waiting, followed = [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(), dict):
            continue
        kinds.update(map(str, _listed(each.get("type"))))
        kinds.update(map(kind_of, _listed(each.get("enum")) + [each.get("const")] * ("const" in each)))
        waiting += [inner for key in ("anyOf", "oneOf", "allOf") for inner in _listed(each.get(key))]
        if isinstance(reference := each.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            waiting.append(referred(reference, root))
    return kinds


def referred(reference: Any, root: Json) -> Any:
    target: Any = root
    for key in str(reference).split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")
