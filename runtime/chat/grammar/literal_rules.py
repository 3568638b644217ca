"""Grammar rules for nested values that are not JSON: Gemma 4's `{days:3,tags:[<|"|>a<|"|>]}`, or Python's."""

import json
import re
from typing import Any

from infc.errors import RequestError
from infc.runtime.chat.formats import AFTER_STRING, ValueSyntax
from infc.runtime.chat.grammar.lark import ANY, LarkBuilder, containing, quoted
from infc.runtime.chat.grammar.value_rules import json_rule, text_terminal
from infc.runtime.chat.markup import CONTROL
from infc.runtime.chat.schemas import enum_of, integer_at, is_of_type, properties_of, required_of, resolve_ref
from infc.runtime.requests.conversation import Json

_BARE_KEY = r"""[^\s:,{}\[\]"']([^\n:,{}\[\]]*[^\s:,{}\[\]])?"""
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
_UNENFORCED = {
    *("allOf", "oneOf", "not", "if", "uniqueItems", "contains", "unevaluatedItems"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_CONSTRAINTS = _UNENFORCED.union({"type", "enum", "const", "anyOf", "$ref"}, *_KEYWORDS.values())
_MAX_DEPTH, _MAX_COUNTED_ITEMS = 64, 1000
_ESCAPE = r"""\\(["'\\bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})"""
_WORDS = {True: '("true" | "True")', False: '("false" | "False")', None: '("null" | "None")'}
"""Templates write Python's words in earlier calls."""


class LiteralRules:
    """Rules for strings and keys in one syntax, and for values that follow no schema."""

    def __init__(self, rules: LarkBuilder, syntax: ValueSyntax) -> None:
        self.rules, self.syntax = rules, syntax
        rules.define("COMMA", "/, ?/")
        rules.define("COLON", "/: ?/")
        rules.define("NUMBER", r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/")
        escaped = " | ".join(rf"/{quote}([^{quote}\\]|{_ESCAPE})*{quote}/" for quote in "\"'")
        raw = [self._raw(ANY, *syntax.quotes)] if syntax.quotes else []
        rules.define("any_string", " | ".join(raw + [escaped] * (syntax.is_python or not raw)))
        rules.define("any_key", f"/{_BARE_KEY}/ | " * syntax.has_bare_keys + "any_string")
        rules.define("any_object", '"{" (any_key COLON any_value (COMMA any_key COLON any_value)*)? "}"')
        rules.define("any_array", '"[" (any_value (COMMA any_value)*)? "]"')
        rules.define("any_but_string", " | ".join(["any_object | any_array | NUMBER", *_WORDS.values()]))
        rules.define("any_value", "any_string | any_but_string")

    def string(self, schema: Json, exact: bool) -> str:
        if (text := text_terminal(schema, exact)) == ANY:
            return "any_string"
        if self.syntax.quotes:
            return self._raw(text, *self.syntax.quotes)
        single = self.rules.terminal(rf"""/'/ (({text}) & /[^'\\]*/) /'/""")
        limits = {name: schema[name] for name in sorted(schema.keys() & _KEYWORDS["string"])}
        return f"{single} | {json_rule({'type': 'string'} | limits, exact)}"

    def _raw(self, text: str, opener: str, closer: str) -> str:
        rules = self.rules
        if CONTROL.search(opener + closer):
            return f"{rules.sequence(opener)} {rules.up_to(text, closer)}"
        ended = containing(f"{quoted(closer)} /{AFTER_STRING}/")
        return rules.terminal(f"{quoted(opener)} ((({text}) {quoted(closer)}) & ~{ended})")

    def key(self, name: str) -> str:
        is_bare = self.syntax.has_bare_keys and re.fullmatch(_BARE_KEY, name)
        return quoted(name) if is_bare else self.constant(name)

    def constant(self, value: Any) -> str:
        match value:
            case str() if quotes := self.syntax.quotes:
                return self.rules.rule(self._raw(quoted(value), *quotes))
            case str():
                return f"({quoted(json.dumps(value, ensure_ascii=False))} | {quoted(repr(value))})"
            case list():
                return f'"[" {" COMMA ".join(map(self.constant, value))} "]"'
            case dict():
                names = sorted(value, key=str.lower) if self.syntax.quotes else value
                members = (f"{self.key(name)} COLON {self.constant(value[name])}" for name in names)
                return f'"{{" {" COMMA ".join(members)} "}}"'
        return _WORDS[value] if isinstance(value, bool | None) else quoted(json.dumps(value))


class SchemaRules:
    """Rules for the values of one tool, which follow its schema."""

    def __init__(self, literals: LiteralRules, root: Json, exact: bool, is_sorted: bool) -> None:
        self._literals, self._root, self._exact, self._is_sorted = literals, root, exact, is_sorted
        self._rules = literals.rules
        self._references: dict[str, str] = {}

    def _unsupported(self, what: str) -> None:
        """Refuses a strict tool. For any other, the rule just allows more."""
        if self._exact:
            raise RequestError(
                f"This model does not write a tool's arguments as JSON, so a strict one cannot have {what}. "
                "Leave that out, or leave out strict."
            )

    def rule(self, schema: Any, depth: int = 0) -> str:
        if schema is False or depth > _MAX_DEPTH:
            self._unsupported("a schema of false" if schema is False else "references this deep")
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or not schema.keys() & _CONSTRAINTS:
            return "any_value"
        if schema.keys() & _CONSTRAINTS == {"$ref"}:
            return self._reference(str(schema["$ref"]), depth)
        if (branches := self._branches(schema)) is not None:
            return self._rules.rule(*(self.rule(each, depth + 1) for each in branches))
        if unenforced := [name for name in schema if name in _UNENFORCED and schema[name] is not False]:
            self._unsupported(unenforced[0])
        types = schema.get("type", list(_KEYWORDS))
        types = types if isinstance(types, list) else [types]
        if (choices := enum_of(schema)) is not None:
            options = [self._literals.constant(each) for each in choices if is_of_type(each, types)]
        else:
            options = [self._of_type(kind, schema, depth + 1) for kind in types]
        if not options:
            self._unsupported("a schema that no value fits")
        return self._rules.rule(*options) if options else "any_value"

    def _reference(self, reference: str, depth: int) -> str:
        if reference not in self._references:
            # Its name comes first, as the schema may refer to itself.
            name = self._references[reference] = self._rules.declare()
            self._rules.define(name, self.rule(self._target(reference), depth + 1))
        return self._references[reference]

    def _target(self, reference: Any) -> Any:
        if (target := resolve_ref(reference, self._root)) is None:
            self._unsupported("a $ref that leads outside its schema")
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
            beside = {
                name: value for name, value in schema.items() if name in _CONSTRAINTS and name != keyword
            }
            # Each branch has a copy, so the limit is checked on the way.
            self._rules.count(len(branches) * len(json.dumps(beside)))
            branches = [each if isinstance(each, dict) else {} for each in branches if each is not False]
            if any(each.get(name, value) != value for each in branches for name, value in beside.items()):
                self._unsupported(f"one keyword both in and beside {keyword}")
            return [each | beside for each in branches] or None
        return None

    def _of_type(self, kind: Any, schema: Json, depth: int) -> str:
        match kind:
            case "object":
                return self._object(schema, depth)
            case "array":
                return self._array(schema, depth)
            case "string":
                return self._literals.string(schema, self._exact)
            case "boolean":
                return f"{_WORDS[True]} | {_WORDS[False]}"
            case "null":
                return _WORDS[None]
        bounds = {name: value for name, value in schema.items() if name in _KEYWORDS["number"]}
        return json_rule({"type": kind, **bounds}, self._exact)

    def _object(self, schema: Json, depth: int) -> str:
        others, required = schema.get("additionalProperties", True), required_of(schema)
        properties = dict.fromkeys(required, others) | properties_of(schema)
        if not properties and others is not False and (others is not True or "properties" not in schema):
            member = self._rules.rule(f"any_key COLON {self.rule(others, depth)}")
            return f'"{{" ({member} (COMMA {member})*)? "}}"'
        # From the last property back: how the members go on after an earlier one, and how they can begin.
        rest, first, may_be_empty = "", "", True
        for name in reversed(sorted(properties, key=str.lower) if self._is_sorted else list(properties)):
            if properties[name] is False and name not in required:
                continue
            member = f"{self._literals.key(name)} COLON {self.rule(properties[name], depth)}"
            if name in required:
                first, may_be_empty = "", False
            first = self._rules.rule(f"{member} {rest}" + f" | {first}" * bool(first))
            rest = self._rules.rule(f"(COMMA {member}){'?' * (name not in required)} {rest}")
        return f'"{{" {first}{"?" * (may_be_empty and bool(first))} "}}"'

    def _array(self, schema: Json, depth: int) -> str:
        fixed, others = schema.get("prefixItems"), schema.get("items", True)
        fixed = fixed if isinstance(fixed, list) else []
        if isinstance(others, list):
            fixed, others = others, schema.get("additionalItems", True)
        low, high = integer_at(schema, "minItems") or 0, integer_at(schema, "maxItems")
        if others is False:
            high = len(fixed) if high is None else min(high, len(fixed))
        if not 0 <= low <= (_MAX_COUNTED_ITEMS if high is None else min(high, _MAX_COUNTED_ITEMS)):
            self._unsupported("this minItems")
            return "any_array"
        if high == 0:
            return '"[" "]"'
        items = [self.rule(each, depth) for each in fixed[:high]]
        tail = ""
        if high is None or high > len(items):
            item = self.rule(others, depth)
            items = items or [item]
            upper = "" if high is None else min(high, _MAX_COUNTED_ITEMS + len(items)) - len(items)
            tail = "" if upper == 0 else f"(COMMA {item}){{{max(low - len(items), 0)},{upper}}}"
        for index in reversed(range(len(items))):
            tail = self._rules.rule(f"{'COMMA' * bool(index)} {items[index]} {tail}") + "?" * (index >= low)
        return f'"[" {tail} "]"'
