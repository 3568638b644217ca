"""The ways in which models write tool calls. Each has the texts that begin a call, a grammar and a parser."""

import re
from collections.abc import Callable, Sequence

from infc.runtime.chat.calls import QUOTE, CallParser, GemmaCallParser, XmlCallParser, properties_of
from infc.runtime.chat.conversation import Json, Tool
from infc.runtime.chat.gemma_values import GemmaValues, any_value_rules
from infc.runtime.chat.values import BareValues, json_rule

Spell = Callable[[str], str]
"""Gives a text as part of a Lark grammar, with the model's own tokens for its markers."""
_ANY_OBJECT: Json = {"type": "object"}
_MORE_TAGGED = r'("\n" tagged)* "\n"?'
_MORE_LISTED, _MORE_BARE = '(", " call)*', r'(("; " | "\n") call)*'
_MISTRAL_ID = "/[a-zA-Z0-9]{9}/"


def _arguments(tool: Tool, forced: bool) -> str:
    """A schema fixes the order of properties, which could cost a free model one that it names late."""
    if not (forced or tool.strict):
        return json_rule(_ANY_OBJECT, exact=False)
    schema = tool.schema_of_arguments
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return json_rule(closed | schema | _ANY_OBJECT, bool(tool.strict))


class Form:
    name: str
    markers: tuple[str, ...] = ()
    """Texts that may be control tokens, which are otherwise left out of an answer."""
    only_first = False
    """Whether calls can only be the start of an answer."""
    ends_reasoning_after = "\n"
    """What must come before an opener in the reasoning, for it to begin a call."""
    _header = re.compile(r'"name": "([^"]+)", "(?:arguments|parameters)":')
    _parser = CallParser

    def openers(self, tools: Sequence[Tool]) -> list[str]:
        return [self.markers[0]]

    def parser(self, tools: Sequence[Tool]) -> CallParser:
        return self._parser(self._header, {tool.name: tool.schema_of_arguments for tool in tools})

    def grammar(self, tools: Sequence[Tool], forced: bool, parallel: bool, spell: Spell) -> str:
        """Lark rules, of which `calls` is everything from the opener to the end of the answer."""
        rules = [f"tool_{index}: {self._tool(tool, forced, spell)}" for index, tool in enumerate(tools)]
        call = " | ".join(f"tool_{index}" for index in range(len(tools)))
        calls = self._calls(spell, lambda rule: rule if parallel else "")
        return "\n".join([f"calls: {calls}", f"call: {call}", *rules])

    def headed(self, start: str, spell: Spell) -> str:
        """The rule `calls` or `text` with what leads to it, for a grammar that makes the choice."""
        return start

    def _calls(self, spell: Spell, more: Spell) -> str:
        """`more` keeps a part of the rule only if there may be several calls."""
        raise NotImplementedError

    def _tool(self, tool: Tool, forced: bool, spell: Spell) -> str:
        raise NotImplementedError


def _named(tool: Tool, key: str) -> str:
    return f'"name": "{tool.name}", "{key}":'


class Hermes(Form):
    """`<tool_call>{"name": …, "arguments": {…}}</tool_call>`. SmolLM2 puts a list between the tags."""

    name, markers = "Hermes", ("<tool_call>", "</tool_call>")

    def _calls(self, spell: Spell, more: Spell) -> str:
        opener, closer = map(spell, self.markers)
        tagged = f'{opener} "\\n"? (call | "[" call {more(_MORE_LISTED)} "]") "\\n"? {closer}'
        return f"tagged {more(_MORE_TAGGED)}\ntagged: {tagged}"

    def _tool(self, tool: Tool, forced: bool, spell: Spell) -> str:
        return f'{spell("{" + _named(tool, "arguments") + " ")} {_arguments(tool, forced)} "}}"'


class QwenXml(Form):
    """`<tool_call><function=…><parameter=…>…</parameter></function></tool_call>`, a tag to a line."""

    name, markers = "Qwen XML", Hermes.markers
    _header, _parser = re.compile("<function=([^>]+)>"), XmlCallParser

    def _calls(self, spell: Spell, more: Spell) -> str:
        opener, closer = map(spell, self.markers)
        return "\n".join(
            [
                f"tagged {more(_MORE_TAGGED)}",
                f'tagged: {opener} "\\n" call "</function>\\n" {closer}',
                r"any: /<parameter=[^>\n]{1,128}>\n/ bare",
                r"bare[lazy]: /((?s:.*)\n)?<\/parameter>\n/",
            ]
        )

    def _tool(self, tool: Tool, forced: bool, spell: Spell) -> str:
        head, schema = spell(f"<function={tool.name}>\n"), tool.schema_of_arguments
        if not (forced or tool.strict) or "properties" not in schema:
            return f"{head} any*"
        required = schema.get("required")
        values = BareValues(schema, bool(tool.strict), f"VALUE_{tool.name.encode().hex().upper()}")
        parameters = [
            "({} {}){}".format(
                spell(f"<parameter={name}>\n"),
                values.rule(own),
                "" if isinstance(required, list) and name in required else "?",
            )
            for name, own in properties_of(schema).items()
            if re.fullmatch(r"[^>\n]+", name)
        ]
        return "\n".join([" ".join([head, *parameters]), *values.terminals])


class Llama(Form):
    """A bare `{"name": …, "parameters": {…}}`."""

    name, markers, only_first = "Llama 3", ("<|python_tag|>",), True
    _LEADS = "{", '{"type": "function", '

    def openers(self, tools: Sequence[Tool]) -> list[str]:
        return [*self.markers, *(lead + _named(tool, "parameters") for tool in tools for lead in self._LEADS)]

    def _calls(self, spell: Spell, more: Spell) -> str:
        return f"({spell(self.markers[0])})? call {more(_MORE_BARE)}"

    def _tool(self, tool: Tool, forced: bool, spell: Spell) -> str:
        heads = " | ".join(spell(lead + _named(tool, "parameters") + " ") for lead in self._LEADS)
        return f'({heads}) {_arguments(tool, forced)} "}}"'


class MistralList(Form):
    """`[TOOL_CALLS][{"name": …, "arguments": {…}}, …]`"""

    name, markers = "Mistral", ("[TOOL_CALLS]",)

    def _calls(self, spell: Spell, more: Spell) -> str:
        return f'{spell(self.markers[0])} " "? "[" call {more(_MORE_LISTED)} "]"'

    def _tool(self, tool: Tool, forced: bool, spell: Spell) -> str:
        head, id = spell("{" + _named(tool, "arguments") + " "), spell(', "id": "')
        return f'{head} {_arguments(tool, forced)} ({id} {_MISTRAL_ID} "\\"")? "}}"'


class MistralNamed(Form):
    """`[TOOL_CALLS]NAME[ARGS]{…}` for each call."""

    name, markers = "Mistral", ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    _header = re.compile(r"\[TOOL_CALLS\]([^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")

    def _calls(self, spell: Spell, more: Spell) -> str:
        return f"call {more('call*')}"

    def _tool(self, tool: Tool, forced: bool, spell: Spell) -> str:
        opener, id, arguments = map(spell, self.markers)
        return f"{opener} {spell(tool.name)} ({id} {_MISTRAL_ID})? {arguments} {_arguments(tool, forced)}"


class Gemma(Form):
    """`<|tool_call>call:NAME{key:<|"|>text<|"|>,…}<tool_call|>` for each call."""

    name, markers, ends_reasoning_after = "Gemma 4", ("<|tool_call>", "<tool_call|>", QUOTE), ""
    _header, _parser = re.compile(r"call:([^{]+)(?=\{)"), GemmaCallParser

    def _calls(self, spell: Spell, more: Spell) -> str:
        opener, closer, quote = map(spell, self.markers)
        return f"tagged {more('tagged*')}\ntagged: {opener} call {closer}\n{any_value_rules(quote)}"

    def _tool(self, tool: Tool, forced: bool, spell: Spell) -> str:
        head = spell(f"call:{tool.name}")
        if not (forced or tool.strict):
            return f"{head} any_object"
        values = GemmaValues(tool.schema_of_arguments, bool(tool.strict), f"of_{tool.name.encode().hex()}")
        return "\n".join([f"{head} {values.arguments()}", *values.rules])


class Harmony(Form):
    """`<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{…}`, or with the channel after the name.

    An answer has one call at most, as its `<|call|>` is a stop token.
    """

    name, markers = "Harmony", ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
    RECIPIENT = " to=functions"
    _header = re.compile(r" to=functions\.([^ <]+)[^{]*<\|message\|>")

    def openers(self, tools: Sequence[Tool]) -> list[str]:
        return [self.RECIPIENT]

    def headed(self, start: str, spell: Spell) -> str:
        return '"commentary" calls' if start == "calls" else f'"final" {self._end_of_header(spell)} text'

    def _calls(self, spell: Spell, more: Spell) -> str:
        channel = f'{spell("<|channel|>")} ("commentary" | "analysis")'
        return f"call\nafter_name: ({channel})? {self._end_of_header(spell)}"

    def _tool(self, tool: Tool, forced: bool, spell: Spell) -> str:
        return f"{spell(f'{self.RECIPIENT}.{tool.name}')} after_name {_arguments(tool, forced)}"

    def _end_of_header(self, spell: Spell) -> str:
        return f'(" json" | " "? {spell("<|constrain|>json")})? {spell("<|message|>")}'
