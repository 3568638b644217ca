"""Builds the grammar of a model's tool calls from the description of its form."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from infc.errors import RequestError
from infc.runtime.chat.formats.markup import CONTROL, KEY, NAME, SPACE, TEXT, shared
from infc.runtime.chat.formats.output import (
    CallSuffixes,
    TaggedArguments,
    ToolCallFormat,
    ValueSyntax,
    ValueTags,
)
from infc.runtime.chat.grammar.lark import ANY, LarkBuilder, containing, expression, quoted
from infc.runtime.chat.grammar.literal_rules import LiteralRules, SchemaRules
from infc.runtime.chat.grammar.value_rules import INDENTED_CALL, ONE_LINE, BareStringRules, json_rule, part_of
from infc.runtime.chat.schemas.lookup import kinds_of, properties_of
from infc.runtime.requests.conversation import Json, Tool

_ANY_OBJECT: Json = {"type": "object"}
_ONLY_FOR_OBJECTS = {
    *("$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
}


class _Way(NamedTuple):
    """One way to go on after a value: the text that shows it, and the rules for all that follows."""

    sign: str
    then: str


class CallRules:
    def __init__(
        self, rules: LarkBuilder, form: ToolCallFormat, forced: bool, parallel: bool, has_text: bool
    ) -> None:
        """Only `forced` and strict calls follow their schemas. A schema fixes the order of properties, which could
        cost a free model one that it names late. With `has_text`, free text may follow where the template has it."""
        self._rules, self._form, self._forced, self._parallel = rules, form, forced, parallel
        self._call, self._has_text = rules.declare(), has_text
        if has_text and form.before_later_text:
            # It cannot begin as another call would, so the two are never confused.
            firsts = "".join(
                f"\\x{{{ord(start[0]):x}}}" for start in form.starts if start[:1] and not CONTROL.match(start)
            )
            rules.define("LATER_TEXT", rf"/[^\s{firsts}](?s:.*)/")
        self._syntax = (
            form.arguments.syntax if isinstance(form.arguments, TaggedArguments) else form.arguments
        )

    def calls(self, tools: Sequence[Tool]) -> str:
        """The rule for everything from the first call's start to the end of the answer."""
        rules = self._rules
        rules.define(
            self._call, " | ".join(dict.fromkeys(each for tool in tools for each in self._tool(tool)))
        )
        return rules.rule(*(f"{rules.sequence(start)} {self._call}" for start in self._form.starts))

    @cached_property
    def _literals(self) -> LiteralRules:
        return LiteralRules(self._rules, self._syntax)

    def _tool(self, tool: Tool) -> list[str]:
        """The tool's name is one lexeme with the sign after it, so that it is told from a longer name."""
        form, rules = self._form, self._rules
        schema = tool.schema_of_arguments if self._forced or tool.strict else None
        exits = self._ways(form.exits, tool.name)
        if isinstance(form.arguments, TaggedArguments):
            arguments = _TagRules(self, rules, form, tool, exits).arguments(schema)
        else:
            arguments = f"{self._object(schema, bool(tool.strict))} {_either(rules, exits)}"
        ways = [_Way(head, arguments) for head in form.heads] if arguments else []
        if not (schema and schema.get("required") and ways):
            ways += self._ways(form.empty)
        after_name: dict[str, list[_Way]] = {}
        for sign, then in ways:
            lexeme = found[0] if (found := re.match(f"{NAME}[.:/@-]?", sign)) else ""
            after_name.setdefault(lexeme, []).append(_Way(sign[len(lexeme) :].replace(NAME, tool.name), then))
        return [
            f"{quoted(lexeme.replace(NAME, tool.name)) if lexeme else ''} {_either(rules, each)}"
            for lexeme, each in after_name.items()
        ]

    def _ways(self, exits: CallSuffixes, name: str = NAME) -> list[_Way]:
        rests: dict[str, list[str]] = {}
        for sign, rest, has_more in exits.each():
            if (self._parallel or not has_more) and (self._has_text or TEXT not in sign + rest):
                then = f"{self._rules.sequence(rest.replace(NAME, name))} {self._call * has_more}"
                rests.setdefault(sign.replace(NAME, name), []).append(then)
        return [_Way(sign, self._rules.rule(*each)) for sign, each in rests.items()]

    def _object(self, schema: Json | None, exact: bool) -> str:
        if not self._syntax.is_json:
            return self.literal(schema and schema | _ANY_OBJECT, schema or {}, exact, "any_object")
        closed = {"additionalProperties": False} if schema and "properties" in schema else {}
        return self._json(closed | (schema or {}) | _ANY_OBJECT, exact)

    def _json(self, schema: Json, exact: bool) -> str:
        if self._form.is_sorted:
            schema = json.loads(json.dumps(schema, sort_keys=True))
        return self._rules.rule(
            json_rule(schema, exact, INDENTED_CALL if self._syntax.is_indented else ONE_LINE)
        )

    def literal(self, schema: Any, root: Json, exact: bool, free: str) -> str:
        """A value in the form's own syntax. It is the rule `free` if there is no schema."""
        if not isinstance(schema, dict):
            return self._literals.rules.rule(free)
        if not self._syntax.is_json:
            try:
                return SchemaRules(self._literals, root, exact, self._form.is_sorted).rule(schema)
            except RequestError:
                # JSON is read as Python too, and more of a schema can be enforced in it.
                if self._syntax != ValueSyntax(is_python=True):
                    raise
        words = {"boolean": '"True" | "False"', "null": '"None"'}
        is_plain = not re.search(r'"(enum|const|allOf|oneOf|not|\$ref)"', json.dumps(schema))
        python = [words[kind] for kind in sorted(kinds_of(schema, root) & words.keys()) if is_plain]
        return self._rules.rule(self._json(part_of(schema, root, self._rules), exact), *python)


def _either(rules: LarkBuilder, ways: Sequence[_Way], key: str = "") -> str:
    return rules.rule(*(f"{rules.sequence(sign, key)} {then}" for sign, then in ways))


class _TagRules:
    """Rules for one tool's arguments, where they are written one by one."""

    def __init__(
        self, calls: CallRules, rules: LarkBuilder, form: ToolCallFormat, tool: Tool, exits: list[_Way]
    ) -> None:
        assert isinstance(form.arguments, TaggedArguments)
        self._calls, self._rules, self._tags, self._exits = calls, rules, form.arguments, exits
        self._is_sorted, self._root, self._exact = form.is_sorted, tool.schema_of_arguments, bool(tool.strict)
        self._strings = BareStringRules(rules, self._root, self._exact, bool(self._tags.literals))
        # No lexeme can hold a control token, so the pattern need not bar them.
        key = self._tags.key_pattern.replace(r"\ud800-\udfff", "").replace("/", r"\/")
        self._key = rules.terminal(f"/{key}/")
        exit_signs = (exit.sign.replace(NAME, tool.name) for exit in form.exits.each())
        self._signs = list(dict.fromkeys([self._tags.next_argument, *exit_signs]))
        """After any of these, the parser takes a value to have ended."""

    def arguments(self, schema: Json | None) -> str:
        """From the first key to the end of the answer. It is empty if the tool takes no arguments."""
        if schema and self._exact and (unenforced := sorted(schema.keys() & _ONLY_FOR_OBJECTS)):
            raise RequestError(
                f"This model writes a tool's arguments one by one, so a strict tool cannot have {unenforced[0]} "
                "beside its properties. Leave that out, or leave out strict."
            )
        others = schema.get("additionalProperties", True) if schema else True
        required = schema["required"] if schema and isinstance(schema.get("required"), list) else []
        if not schema or not ("properties" in schema or required or others is False):
            return self._any_arguments(others)
        properties = properties_of(schema).copy()
        properties |= {name: others for name in map(str, required) if name not in properties}
        order = [name for name in properties if properties[name] is not False]
        # From the last property back: the arguments that may come next, and whether the call may end instead.
        following: list[_Way] = []
        exits = self._exits
        for name in reversed(sorted(order, key=str.lower) if self._is_sorted else order):
            if not re.fullmatch(self._tags.key_pattern, name):
                if self._exact and name in required:
                    raise RequestError(
                        f"This model cannot write an argument named {name[:128]!r}. Rename it."
                    )
                continue
            value = self._value(name, properties[name], [*self._next(following), *exits])
            argument = _Way(name + self._tags.after_key, value)
            following, exits = (
                ([argument], []) if name in required else ([argument, *self._folded(following)], exits)
            )
        return self._first(following) if following else ""

    def _any_arguments(self, schema: Any) -> str:
        """Left recursion keeps the parser's rows short, however many arguments there are."""
        rules, lead = self._rules, KEY + self._tags.after_key
        names = [name for name in properties_of(self._root) if re.fullmatch(self._tags.key_pattern, name)]
        if names and self._tags.string and KEY in self._tags.string.closer:
            # A grammar can repeat a key in the closer only if it knows the key.
            arguments = [_Way(name + self._tags.after_key, rules.declare()) for name in names]
            for name, argument in zip(names, arguments, strict=True):
                rules.define(argument.then, self._value(name, schema, [*self._next(arguments), *self._exits]))
            return self._first(arguments)
        if self._tags.has_marked_keys:
            sign = self._tags.next_argument
            onward = _Way(sign, rules.sequence(self._tags.separator[len(sign) :] + lead, self._key))
        else:
            onward = _Way(self._tags.next_argument, "")
        signs = [onward, *self._exits]
        others, last = self._value(KEY, schema, [onward], signs), self._value(KEY, schema, self._exits, signs)
        return f"{rules.sequence(lead, self._key)} {others}* {last}"

    def _first(self, arguments: list[_Way]) -> str:
        """Each key is one lexeme with the sign after it, so that it is told from a longer key."""

        def spelled(sign: str) -> str:
            name = sign.removesuffix(self._tags.after_key)
            cut = len(name) + bool(re.match("[ -~]", self._tags.after_key))
            return f"{quoted(sign[:cut])} {self._rules.sequence(sign[cut:])}" if sign else ""

        return self._rules.rule(*(f"{spelled(sign)} {then}" for sign, then in arguments))

    def _folded(self, arguments: list[_Way]) -> list[_Way]:
        """As one rule where that is possible, which keeps the grammar's size in proportion to the schema's."""
        return [_Way("", self._first(arguments))] if arguments and self._tags.has_marked_keys else arguments

    def _next(self, arguments: list[_Way]) -> list[_Way]:
        tags = self._tags
        if not (arguments and tags.has_marked_keys):
            return [_Way(tags.separator + sign, then) for sign, then in arguments]
        rest = self._rules.sequence(tags.separator[len(tags.next_argument) :])
        return [_Way(tags.next_argument, f"{rest} {self._first(arguments)}")]

    def _value(self, key: str, schema: Any, ways: list[_Way], allowed: list[_Way] | None = None) -> str:
        """From the end of `after_key` on. `allowed` are all the ways on, if these are only some of them."""
        tags, rules, kinds = self._tags, self._rules, kinds_of(schema, self._root)
        options, may_be_bare = [], not kinds or "string" in kinds
        if tags.string and may_be_bare:
            options.append(self._string(tags.string, key, schema, ways, allowed or ways))
        if kinds != {"string"} or not tags.string:
            wrappers = tags.literals or ((tags.string,) if tags.string and not options else ())
            if tags.string and may_be_bare:
                schema = schema | {"type": sorted(kinds - {"string"})} if kinds else None
            for each in wrappers:
                value = self._calls.literal(
                    schema, self._root, self._exact, "any_but_string" if tags.string else "any_value"
                )
                closer = SPACE * bool(each.trail) + each.closer.replace(KEY, key)
                after = _either(rules, [_Way(closer + sign, then) for sign, then in ways], self._key)
                options.append(f"{rules.sequence(each.opener + SPACE * bool(each.lead))} {value} {after}")
        return rules.rule(*options)

    def _string(self, tags: ValueTags, key: str, schema: Any, ways: list[_Way], allowed: list[_Way]) -> str:
        rules, closer, text = self._rules, tags.closer.replace(KEY, key), self._strings.terminal(schema)
        ruled_out = [sign for sign in self._signs if sign not in dict(allowed)]
        barred = (closer + sign for sign in (ruled_out if text == ANY else self._signs))
        body = f"({text})"
        if endings := " | ".join(
            f"({expression(each, self._key)})" for each in barred if not CONTROL.search(each)
        ):
            body = f"({body} & ~{containing(endings)})"
        value = rules.terminal(
            body if text == ANY else f"{expression(tags.lead)} {body} {expression(tags.trail)}"
        )
        options = [f"{rules.up_to(value, closer + sign, self._key)} {then}" for sign, then in ways]
        # A model that heads for a tag that is ruled out would go on inside the value, with markup in it. So where
        # the closer and the start of a tag stand just as the template writes them, the value ends.
        start = "".join(shared(*self._signs))
        exact = tags.trail * (text == ANY) + closer.rstrip(SPACE) + tags.gap + start
        if ruled_out and start and self._tags.has_marked_keys and not re.search("[\ud800-\udfff]", exact):
            onward = _either(rules, [_Way(sign[len(start) :], then) for sign, then in ways], self._key)
            options.append(f"{rules.up_to(value, exact, self._key)} {onward}")
        return f"{rules.sequence(tags.opener)} {rules.rule(*options)}"
