"""Grammar rules for a tool's arguments in Gemma 4's syntax: `{days:3,tags:[<|"|>a<|"|>]}`."""

import json
import re
from typing import Any

from infc.errors import RequestError
from infc.runtime.chat.calls import kind_of, properties_of, referred
from infc.runtime.chat.conversation import Json
from infc.runtime.chat.values import check_length, json_rule, quoted, text_terminal

_BARE_KEY = r"""[^\s:,{}\[\]"']([^\n:,{}\[\]]*[^\s:,{}\[\]])?"""
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
_UNENFORCED = {
    *("allOf", "oneOf", "not", "if", "format", "uniqueItems", "contains", "unevaluatedItems"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_DEMANDS = _UNENFORCED.union({"type", "enum", "const", "anyOf", "$ref"}, *_KEYWORDS.values())
_DEEPEST, _LONGEST_COUNTED = 64, 1000


def any_value_rules(quote: str) -> str:
    """`any_object`, and the rules that those of `GemmaValues` refer to."""
    return "\n".join(
        [
            f"quote: {quote}",
            'any_object: "{" (any_key COLON any_value (COMMA any_key COLON any_value)*)? "}"',
            'any_array: "[" (any_value (COMMA any_value)*)? "]"',
            'any_value: any_object | any_array | any_string | NUMBER | "true" | "false" | null',
            "any_string: quote /(?s:.+)/? quote",
            f"any_key: /{_BARE_KEY}/ | any_string",
            # Its template writes Python's word in earlier calls.
            'null: "null" | "None"',
            r"NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
            "COMMA: /, ?/",
            "COLON: /: ?/",
        ]
    )


class GemmaValues:
    """Rules for one tool. Properties come in alphabetical order, as in all that the model was trained on."""

    def __init__(self, root: Json, exact: bool, prefix: str) -> None:
        self._root, self._exact, self._prefix = root, exact, prefix
        self.rules: list[str] = []
        self._references: dict[str, str] = {}
        self._length = 0

    def arguments(self) -> str:
        return self._value(self._root | {"type": "object"}, 0)

    def _named(self, body: str, is_terminal: bool = False) -> str:
        self._length += len(body) + len(self._prefix)
        check_length(self._length)
        name = f"{self._prefix}_{len(self.rules)}"
        name = name.upper() if is_terminal else name
        self.rules.append(f"{name}: {body}")
        return name

    def _cannot(self, what: str) -> None:
        if self._exact:
            raise RequestError(
                f"This model does not write a tool's arguments as JSON, so a strict one cannot have {what}. "
                "Leave that out, or leave out strict."
            )

    def _value(self, schema: Any, depth: int) -> str:
        if schema is False or depth > _DEEPEST:
            self._cannot("a schema of false" if schema is False else "references this deep")
        if not isinstance(schema, dict) or depth > _DEEPEST or not schema.keys() & _DEMANDS:
            return "any_value"
        if schema.keys() & _DEMANDS == {"$ref"}:
            return self._reference(str(schema["$ref"]), depth)
        if (branches := self._branches(schema)) is not None:
            return self._named(" | ".join(self._value(each, depth + 1) for each in branches))
        if unenforced := [name for name in schema if name in _UNENFORCED and schema[name] is not False]:
            self._cannot(unenforced[0])
        kinds = schema.get("type", list(_KEYWORDS))
        kinds = kinds if isinstance(kinds, list) else [kinds]
        if isinstance(choices := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            options = [_literal(each) for each in choices if _is_of(each, kinds)]
        else:
            options = [self._of_kind(kind, schema, depth + 1) for kind in kinds]
        if not options:
            self._cannot("a schema that no value fits")
        return self._named(" | ".join(options)) if options else "any_value"

    def _reference(self, reference: str, depth: int) -> str:
        if reference not in self._references:
            # Its name comes first, as the schema may refer to itself.
            place, name = len(self.rules), self._named("")
            self._references[reference] = name
            self.rules[place] += self._value(self._target(reference), depth + 1)
        return self._references[reference]

    def _target(self, reference: Any) -> Any:
        if (target := referred(reference, self._root)) is None:
            self._cannot("a $ref that leads outside its schema")
        return target

    def _branches(self, schema: Json) -> list[Json] | None:
        """The schemas of which a value fits any, each with the keywords that stood beside it."""
        for keyword in "$ref", "anyOf", "oneOf", "allOf":
            if keyword not in schema:
                continue
            branches = [self._target(schema[keyword])] if keyword == "$ref" else schema[keyword]
            is_choice = keyword == "anyOf" or (keyword == "oneOf" and not self._exact)
            if not (isinstance(branches, list) and branches and (is_choice or len(branches) == 1)):
                continue
            beside = {name: value for name, value in schema.items() if name in _DEMANDS and name != keyword}
            # Each branch has a copy, so the limit is checked on the way.
            self._length += len(branches) * len(json.dumps(beside))
            check_length(self._length)
            branches = [each if isinstance(each, dict) else {} for each in branches if each is not False]
            if any(each.get(name, value) != value for each in branches for name, value in beside.items()):
                self._cannot(f"one keyword both in and beside {keyword}")
            return [each | beside for each in branches] or None
        return None

    def _of_kind(self, kind: Any, schema: Json, depth: int) -> str:
        match kind:
            case "object":
                return self._object(schema, depth)
            case "array":
                return self._array(schema, depth)
            case "string" if schema.keys() & _KEYWORDS["string"]:
                return f"quote {self._named(text_terminal(schema), is_terminal=True)} quote"
            case "string":
                return "any_string"
            case "null":
                return "null"
        bounds = {name: value for name, value in schema.items() if name in _KEYWORDS["number"]}
        return json_rule({"type": kind, **bounds}, self._exact)

    def _object(self, schema: Json, depth: int) -> str:
        others, required = schema.get("additionalProperties", True), schema.get("required")
        required = list(map(str, required)) if isinstance(required, list) else []
        properties = dict.fromkeys(required, others) | properties_of(schema)
        if not properties and others is not False and (others is not True or "properties" not in schema):
            member = self._named(f"any_key COLON {self._value(others, depth)}")
            return f'"{{" ({member} (COMMA {member})*)? "}}"'
        # From the last property back: how the members go on after an earlier one, and how they can begin.
        rest, first, may_be_empty = "", "", True
        for name in sorted(properties, key=str.lower, reverse=True):
            if properties[name] is False and name not in required:
                continue
            member = f"{_key(name)} COLON {self._value(properties[name], depth)}"
            if name in required:
                first, may_be_empty = "", False
            first = self._named(f"{member} {rest}" + f" | {first}" * bool(first))
            rest = self._named(f"(COMMA {member}){'?' * (name not in required)} {rest}")
        return f'"{{" {first}{"?" * (may_be_empty and bool(first))} "}}"'

    def _array(self, schema: Json, depth: int) -> str:
        fixed, others = schema.get("prefixItems"), schema.get("items", True)
        fixed = fixed if isinstance(fixed, list) else []
        if isinstance(others, list):
            fixed, others = others, schema.get("additionalItems", True)
        least, most = schema.get("minItems"), schema.get("maxItems")
        least, most = least if isinstance(least, int) else 0, most if isinstance(most, int) else None
        if others is False:
            most = len(fixed) if most is None else min(most, len(fixed))
        if not 0 <= least <= (_LONGEST_COUNTED if most is None else min(most, _LONGEST_COUNTED)):
            self._cannot("this minItems")
            return "any_array"
        if most == 0:
            return '"[" "]"'
        items = [self._value(each, depth) for each in fixed[:most]]
        tail = ""
        if most is None or most > len(items):
            item = self._value(others, depth)
            items = items or [item]
            upper = "" if most is None else min(most, _LONGEST_COUNTED + len(items)) - len(items)
            tail = "" if upper == 0 else f"(COMMA {item}){{{max(least - len(items), 0)},{upper}}}"
        for index in reversed(range(len(items))):
            tail = self._named(f"{'COMMA' * bool(index)} {items[index]} {tail}") + "?" * (index >= least)
        return f'"[" {tail} "]"'


def _is_of(value: Any, kinds: list[Any]) -> bool:
    kind = kind_of(value)
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _key(name: str) -> str:
    return quoted(name) if re.fullmatch(_BARE_KEY, name) else _literal(name)


def _literal(value: Any) -> str:
    match value:
        case str():
            return f"quote {quoted(value) if value else ''} quote"
        case list():
            return f'"[" {" COMMA ".join(map(_literal, value))} "]"'
        case dict():
            members = (f"{_key(name)} COLON {_literal(value[name])}" for name in sorted(value, key=str.lower))
            return f'"{{" {" COMMA ".join(members)} "}}"'
    return "null" if value is None else quoted(json.dumps(value))
