"""Builds the grammar of a model's tool calls from the description of their format."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from infc.errors import RequestError
from infc.runtime.chat.formats import CallSuffixes, TaggedArguments, ToolCallFormat, ValueSyntax, ValueTags
from infc.runtime.chat.grammar.lark import ANY, LarkBuilder, containing, expression, quoted
from infc.runtime.chat.grammar.literal_rules import LiteralRules, SchemaRules
from infc.runtime.chat.grammar.value_rules import INDENTED_CALL, ONE_LINE, BareStringRules, json_rule, part_of
from infc.runtime.chat.markup import CONTROL, KEY, NAME, SPACE, TEXT
from infc.runtime.chat.schemas import properties_of, required_of, types_of
from infc.runtime.requests.conversation import Json, Tool

_ANY_OBJECT: Json = {"type": "object"}
_ONLY_FOR_OBJECTS = {
    *("$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
}


class _Branch(NamedTuple):
    """One way to go on after a value: the text that selects it, and the rules for all that follows."""

    delimiter: str
    then: str


class CallRules:
    """Adds the rules for the calls of one request to a grammar."""

    def __init__(
        self, rules: LarkBuilder, format: ToolCallFormat, forced: bool, parallel: bool, has_text: bool
    ) -> None:
        """Only `forced` and strict calls follow their schemas. A schema fixes the order of properties, which could
        cost a free model one that it names late. With `has_text`, free text may follow where the template has it."""
        self.rules, self.format, self._forced, self._parallel = rules, format, forced, parallel
        self._call, self._has_text = rules.declare(), has_text
        if has_text and format.before_later_text:
            # It cannot begin as another call would, so the two are never confused.
            starts = (start for start in format.starts if start and not CONTROL.match(start))
            firsts = "".join(f"\\x{{{ord(start[0]):x}}}" for start in starts)
            rules.define("LATER_TEXT", rf"/[^\s{firsts}](?s:.*)/")
        arguments = format.arguments
        self._syntax = arguments.syntax if isinstance(arguments, TaggedArguments) else arguments

    def calls(self, tools: Sequence[Tool]) -> str:
        """The rule for everything from the first call's start to the end of the answer."""
        rules = self.rules
        alternatives = dict.fromkeys(each for tool in tools for each in self._tool(tool))
        rules.define(self._call, " | ".join(alternatives))
        return rules.rule(*(f"{rules.sequence(start)} {self._call}" for start in self.format.starts))

    @cached_property
    def _literals(self) -> LiteralRules:
        return LiteralRules(self.rules, self._syntax)

    def _tool(self, tool: Tool) -> list[str]:
        """The rules for calls to a tool. Its name is one lexeme with what follows, to tell it from longer ones."""
        format, rules = self.format, self.rules
        schema = tool.schema_of_arguments if self._forced or tool.strict else None
        suffixes = self._branches(format.suffixes, tool.name)
        if isinstance(format.arguments, TaggedArguments):
            arguments = _TaggedArgumentRules(self, tool, suffixes).arguments(schema)
        else:
            arguments = f"{self._object(schema, bool(tool.strict))} {_either(rules, suffixes)}"
        branches = [_Branch(head, arguments) for head in format.heads] if arguments else []
        if not (schema and schema.get("required") and branches):
            branches += self._branches(format.empty)
        after_name: dict[str, list[_Branch]] = {}
        for delimiter, then in branches:
            lexeme = found[0] if (found := re.match(f"{NAME}[.:/@-]?", delimiter)) else ""
            rest = delimiter[len(lexeme) :].replace(NAME, tool.name)
            after_name.setdefault(lexeme, []).append(_Branch(rest, then))
        return [
            f"{quoted(lexeme.replace(NAME, tool.name)) if lexeme else ''} {_either(rules, each)}"
            for lexeme, each in after_name.items()
        ]

    def _branches(self, suffixes: CallSuffixes, name: str = NAME) -> list[_Branch]:
        rests: dict[str, list[str]] = {}
        for delimiter, rest, has_more in suffixes.each():
            if (self._parallel or not has_more) and (self._has_text or TEXT not in delimiter + rest):
                then = f"{self.rules.sequence(rest.replace(NAME, name))} {self._call * has_more}"
                rests.setdefault(delimiter.replace(NAME, name), []).append(then)
        return [_Branch(delimiter, self.rules.rule(*each)) for delimiter, each in rests.items()]

    def _object(self, schema: Json | None, exact: bool) -> str:
        if not self._syntax.is_json:
            return self.literal(schema and schema | _ANY_OBJECT, schema or {}, exact, "any_object")
        closed = {"additionalProperties": False} if schema and "properties" in schema else {}
        return self._json(closed | (schema or {}) | _ANY_OBJECT, exact)

    def _json(self, schema: Json, exact: bool) -> str:
        if self.format.is_sorted:
            schema = json.loads(json.dumps(schema, sort_keys=True))
        spacing = INDENTED_CALL if self._syntax.is_indented else ONE_LINE
        return self.rules.rule(json_rule(schema, exact, spacing))

    def literal(self, schema: Any, root: Json, exact: bool, free: str) -> str:
        """A value in the format's own syntax. It is the rule `free` if there is no schema."""
        if not isinstance(schema, dict):
            return self._literals.rules.rule(free)
        if not self._syntax.is_json:
            try:
                return SchemaRules(self._literals, root, exact, self.format.is_sorted).rule(schema)
            except RequestError:
                # JSON is read as Python too, and more of a schema can be enforced in it.
                if self._syntax != ValueSyntax(is_python=True):
                    raise
        words = {"boolean": '"True" | "False"', "null": '"None"'}
        is_plain = not re.search(r'"(enum|const|allOf|oneOf|not|\$ref)"', json.dumps(schema))
        python = [words[kind] for kind in sorted(types_of(schema, root) & words.keys()) if is_plain]
        return self.rules.rule(self._json(part_of(schema, root, self.rules), exact), *python)


def _prefixed(text: str, branches: Sequence[_Branch]) -> list[_Branch]:
    return [_Branch(text + delimiter, then) for delimiter, then in branches]


def _either(rules: LarkBuilder, branches: Sequence[_Branch], key: str = "") -> str:
    return rules.rule(*(f"{rules.sequence(delimiter, key)} {then}" for delimiter, then in branches))


class _TaggedArgumentRules:
    """Rules for one tool's arguments, where they are written one by one."""

    def __init__(self, calls: CallRules, tool: Tool, suffixes: list[_Branch]) -> None:
        rules, format = calls.rules, calls.format
        assert isinstance(format.arguments, TaggedArguments)
        self._calls, self.rules, self._tags, self._suffixes = calls, rules, format.arguments, suffixes
        self._root, self._exact = tool.schema_of_arguments, bool(tool.strict)
        self._strings = BareStringRules(rules, self._root, self._exact, bool(self._tags.literals))
        # No lexeme can hold a control token, so the pattern need not bar them.
        key = self._tags.key_pattern.replace(r"\ud800-\udfff", "").replace("/", r"\/")
        self._key = rules.terminal(f"/{key}/")
        after_calls = (suffix.delimiter.replace(NAME, tool.name) for suffix in format.suffixes.each())
        self._delimiters = list(dict.fromkeys([self._tags.next_argument, *after_calls]))
        """After any of these, the parser takes a value to have ended."""

    def arguments(self, schema: Json | None) -> str:
        """The rule from the first key to the end of the answer. It is empty if the tool takes no arguments."""
        if schema and self._exact and (unenforced := sorted(schema.keys() & _ONLY_FOR_OBJECTS)):
            raise RequestError(
                f"This model writes a tool's arguments one by one, so a strict tool cannot have {unenforced[0]} "
                "beside its properties. Leave that out, or leave out strict."
            )
        others = schema.get("additionalProperties", True) if schema else True
        required = required_of(schema or {})
        if not schema or not ("properties" in schema or required or others is False):
            return self._any_arguments(others)
        properties = properties_of(schema).copy()
        properties |= {name: others for name in required if name not in properties}
        order = [name for name in properties if properties[name] is not False]
        # From the last property back: the arguments that may come next, and whether the call may end instead.
        following: list[_Branch] = []
        suffixes = self._suffixes
        for name in reversed(sorted(order, key=str.lower) if self._calls.format.is_sorted else order):
            if not re.fullmatch(self._tags.key_pattern, name):
                if self._exact and name in required:
                    raise RequestError(
                        f"This model cannot write an argument named {name[:128]!r}. Rename it."
                    )
                continue
            value = self._value(name, properties[name], [*self._next(following), *suffixes])
            argument = _Branch(name + self._tags.after_key, value)
            following = [argument] if name in required else [argument, *self._folded(following)]
            suffixes = [] if name in required else suffixes
        return self._first(following) if following else ""

    def _any_arguments(self, schema: Any) -> str:
        """The rule for arguments in any order. Left recursion keeps the parser's rows short, however many there are."""
        rules, lead = self.rules, KEY + self._tags.after_key
        names = [name for name in properties_of(self._root) if re.fullmatch(self._tags.key_pattern, name)]
        if names and self._tags.string and KEY in self._tags.string.closer:
            # A grammar can repeat a key in the closer only if it knows the key.
            arguments = [_Branch(name + self._tags.after_key, rules.declare()) for name in names]
            for name, (_, rule) in zip(names, arguments, strict=True):
                rules.define(rule, self._value(name, schema, [*self._next(arguments), *self._suffixes]))
            return self._first(arguments)
        delimiter, then = self._tags.next_argument, ""
        if self._tags.has_marked_keys:
            then = rules.sequence(self._tags.separator[len(delimiter) :] + lead, self._key)
        allowed = [_Branch(delimiter, then), *self._suffixes]
        others, last = (self._value(KEY, schema, each, allowed) for each in (allowed[:1], allowed[1:]))
        return f"{rules.sequence(lead, self._key)} {others}* {last}"

    def _first(self, arguments: list[_Branch]) -> str:
        """The rule for one of these arguments. A key is one lexeme with what follows, to tell it from longer ones."""

        def with_key(delimiter: str) -> str:
            name = delimiter.removesuffix(self._tags.after_key)
            cut = len(name) + bool(re.match("[ -~]", self._tags.after_key))
            return f"{quoted(delimiter[:cut])} {self.rules.sequence(delimiter[cut:])}" if delimiter else ""

        return self.rules.rule(*(f"{with_key(delimiter)} {then}" for delimiter, then in arguments))

    def _folded(self, arguments: list[_Branch]) -> list[_Branch]:
        """The branches as one where that is possible, which keeps the grammar's size in proportion to the schema's."""
        can_fold = arguments and self._tags.has_marked_keys
        return [_Branch("", self._first(arguments))] if can_fold else arguments

    def _next(self, arguments: list[_Branch]) -> list[_Branch]:
        tags = self._tags
        if not (arguments and tags.has_marked_keys):
            return _prefixed(tags.separator, arguments)
        rest = self.rules.sequence(tags.separator[len(tags.next_argument) :])
        return [_Branch(tags.next_argument, f"{rest} {self._first(arguments)}")]

    def _value(
        self, key: str, schema: Any, branches: list[_Branch], allowed: list[_Branch] | None = None
    ) -> str:
        """The rule from the end of `after_key` on. `allowed` are all the branches, if these are only some of them."""
        tags, rules, types = self._tags, self.rules, types_of(schema, self._root)
        options, may_be_bare = [], not types or "string" in types
        if tags.string and may_be_bare:
            options.append(self._string(tags.string, key, schema, branches, allowed or branches))
        if types != {"string"} or not tags.string:
            value_tags = tags.literals or ((tags.string,) if tags.string and not options else ())
            if tags.string and may_be_bare:
                schema = schema | {"type": sorted(types - {"string"})} if types else None
            free = "any_but_string" if tags.string else "any_value"
            for each in value_tags:
                value = self._calls.literal(schema, self._root, self._exact, free)
                closer = SPACE * bool(each.trail) + each.closer.replace(KEY, key)
                after = _either(rules, _prefixed(closer, branches), self._key)
                options.append(f"{rules.sequence(each.opener + SPACE * bool(each.lead))} {value} {after}")
        return rules.rule(*options)

    def _string(
        self, tags: ValueTags, key: str, schema: Any, branches: list[_Branch], allowed: list[_Branch]
    ) -> str:
        rules, closer, text = self.rules, tags.closer.replace(KEY, key), self._strings.terminal(schema)
        ruled_out = [delimiter for delimiter in self._delimiters if delimiter not in dict(allowed)]
        barred = (closer + delimiter for delimiter in (ruled_out if text == ANY else self._delimiters))
        body = f"({text})"
        if endings := [f"({expression(each, self._key)})" for each in barred if not CONTROL.search(each)]:
            body = f"({body} & ~{containing(' | '.join(endings))})"
        if text != ANY:
            body = f"{expression(tags.lead)} {body} {expression(tags.trail)}"
        value = rules.terminal(body)
        options = [
            f"{rules.up_to(value, end, self._key)} {then}" for end, then in _prefixed(closer, branches)
        ]
        # A model that heads for a tag that is ruled out would go on inside the value, with markup in it. So where
        # the closer and the start of a tag stand just as the template writes them, the value ends.
        start = commonprefix(self._delimiters)  # noqa: RUF071
        exact = tags.trail * (text == ANY) + closer.rstrip(SPACE) + tags.gap + start
        if ruled_out and start and self._tags.has_marked_keys and not re.search("[\ud800-\udfff]", exact):
            rests = [_Branch(delimiter[len(start) :], then) for delimiter, then in branches]
            after = _either(rules, rests, self._key)
            options.append(f"{rules.up_to(value, exact, self._key)} {after}")
        return f"{rules.sequence(tags.opener)} {rules.rule(*options)}"
