"""Finds a model's `ChatFormat` from its chat template and its response template, never from the model's name."""

import json
import re
from collections.abc import Sequence
from dataclasses import astuple, replace

import regex

from infc.errors import RequestError
from infc.runtime.chat import harmony
from infc.runtime.chat.analysis import probes, text_format
from infc.runtime.chat.analysis.call_format import (
    TRICKY_ARGUMENTS,
    TRICKY_SCHEMA,
    derive_call_format,
    merge_formats,
    parse_calls,
    with_later_text,
    with_lists,
    with_variants,
)
from infc.runtime.chat.analysis.probes import Call
from infc.runtime.chat.chat_format import EFFORTS, ChatFormat
from infc.runtime.chat.formats import ContentTags, ReasoningTags, TaggedArguments, ToolCallFormat
from infc.runtime.chat.grammar.call_rules import CallRules
from infc.runtime.chat.grammar.lark import LarkBuilder, MatcherVocabulary
from infc.runtime.chat.markup import (
    CONTROL,
    END,
    MARKER,
    NAME,
    SPACE,
    TEXT,
    control,
    distinct,
    relax_spaces,
    token_of,
)
from infc.runtime.chat.parsing.scanner import call_openers
from infc.runtime.chat.response_template import HERMES, KNOWN_WRITERS, CallWriter, read_response_template
from infc.runtime.requests.conversation import Json, Tool
from infc.tokenizer.codec import TextCodec

_EXAMPLE: Call = "the_functions_name", {"a_parameter": "its value"}
_ONLY_JSON = re.compile(rf'(?:[\[{{:,"{SPACE}]|"\w+")*')
_SENTENCE = "Zq 1."
_PYTHON_TAG = "<|python_tag|>"
_CHARACTER = re.compile(f"(?s){CONTROL.pattern}|.")
_BYTES = 0xF5
"""UTF-8 has no byte from here on."""


def analyze_template(codec: TextCodec) -> ChatFormat:
    codec.template  # noqa: B018  It says so if there is none.
    return _TemplateAnalyzer(codec).analyze()


class _TemplateAnalyzer:
    def __init__(self, codec: TextCodec) -> None:
        self._codec = codec
        self._prober = prober = probes.make_prober(codec)
        self._tool_prompt = prober.tool_prompt()
        self._call = prober.decode_controls(prober.turn([probes.SIMPLE_CALL]))
        self._writes_calls = probes.STRING in self._call or probes.NAMES[0] in self._call
        self._lists_tools = probes.DESCRIPTION in self._tool_prompt or probes.NAMES[1] in self._tool_prompt
        self._declared = read_response_template(codec.response_template, self._call)
        self._reasoning, self._content_tags = self._find_reasoning(), ContentTags()

    def analyze(self) -> ChatFormat:
        prober, is_harmony = self._prober, harmony.is_harmony(self._call)
        format: ToolCallFormat | None
        if is_harmony:
            format, writer, tags = harmony.call_format(prober.marked), None, None
        else:
            self._content_tags, tags = self._find_content_tags(), self._reasoning
            format, writer = self._find_call_format()
        texts = [astuple(each) for each in (format, tags, self._content_tags) if each]
        texts += [tuple(map(prober.marked, harmony.MARKERS * is_harmony))]
        controls = CONTROL.findall(json.dumps(texts, ensure_ascii=False).replace(END, ""))
        example = writer.write([_EXAMPLE]) if writer else prober.decode_controls(self._written([_EXAMPLE]))
        history_writer = None if self._writes_calls else writer or HERMES
        return ChatFormat(
            call_format=format,
            reasoning=tags and ReasoningTags(*map(prober.decode_controls, astuple(tags))),
            content_tags=self._content_tags,
            message_format=replace(prober.message_format, writer=history_writer),
            knows_tools=self._writes_calls or self._lists_tools,
            example=None if self._lists_tools else example,
            controls=tuple((prober.decode_controls(each), token_of(each)) for each in distinct(controls)),
            is_harmony=is_harmony,
            efforts=self._efforts(is_harmony),
        )

    def _efforts(self, is_harmony: bool) -> tuple[str, ...]:
        """The usual three levels and any other that the template names, unless it refuses them."""
        if "reasoning_effort" not in self._prober.source:
            return ()
        quoted = () if is_harmony else re.findall(r"['\"](\w+)['\"]", self._prober.source)
        named = (each for each in EFFORTS if each in ("low", "medium", "high", *quoted))
        return tuple(each for each in named if self._prober.tool_prompt(reasoning_effort=each))

    def _find_reasoning(self) -> ReasoningTags | None:
        """The reasoning's tags. If both templates agree, the chat template's are kept for their white space."""
        derived = text_format.derive_reasoning(self._prober)
        before, after = map(self._prober.marked, self._declared.reasoning)
        opener, closer = before.strip(), after.strip()
        if not (opener and closer) or (derived and derived.closer in closer):
            return derived
        return ReasoningTags(opener, closer, label=before.lstrip()[len(opener) :])

    def _find_content_tags(self) -> ContentTags:
        prober = self._prober
        # Granite 3's template only asks the model for its tags.
        asked = re.findall(r"<(response|answer)></\1>", self._prober.source)[:1]
        openers = *self._declared.openers, *(f"<{name}>" for name in asked)
        closers = *self._declared.closers, *(f"</{name}>" for name in asked)
        return text_format.with_content_tags(
            text_format.derive_content_tags(prober, self._reasoning),
            list(map(prober.marked, openers)),
            [prober.up_to_stop(prober.marked(each)) for each in closers],
        )

    def _find_call_format(self) -> tuple[ToolCallFormat | None, CallWriter | None]:
        """The format of calls, with what wrote its samples if that was not the chat template."""
        format, writers = self._from_template() if self._writes_calls else None, self._declared.writers
        # A chat template may leave out the escapes that Python's strings have.
        is_bare = format and isinstance(format.arguments, TaggedArguments) and format.arguments.string
        lacks_escapes = is_bare and any(each.is_python for each in writers)
        if format and self._declared.reads_sample and not lacks_escapes:
            writers = ()
        elif not (self._declared.has_calls or self._writes_calls):
            writers = self._known_writers()
        declared = self._from_writers(writers)
        python_tag = self._prober.marked(_PYTHON_TAG) if _PYTHON_TAG in self._codec.added_tokens else None
        if declared:
            return with_variants(declared, python_tag), writers[0]
        format = format and with_variants(format, python_tag)
        return format if format and self._round_trips(format) else None, None

    def _round_trips(self, format: ToolCallFormat) -> bool:
        """Whether whole turns come back as they were given. One tool's name is the beginning of the other's."""
        calls: list[Call] = [(probes.NAMES[0] + "_more", TRICKY_ARGUMENTS), (probes.NAMES[0], {})]
        try:
            parser = _RoundTripParser(format, {name: TRICKY_SCHEMA for name, _ in calls})
        except RequestError:
            return False
        for sample in calls, calls[::-1], calls[:1], calls[1:]:
            turn = self._written(sample, has_text=len(sample) == 1)
            # A template may refuse a second call, or leave it out.
            if not (written := [call for call in sample if re.search(f"{call[0]}(?!_more)", turn)]):
                continue
            before, found = parser.read(turn.replace(probes.CONTENT, _SENTENCE).rstrip(), _SENTENCE)
            lead, _, rest = before.partition(_SENTENCE)
            closers = ContentTags(closers=self._content_tags.closers)
            if found != written or lead.strip() or text_format.strip_content_tags(rest, closers):
                return False
        return True

    def _after_text(self, turn: str) -> str:
        turn = text_format.strip_reasoning(turn, self._reasoning)
        return self._prober.up_to_stop(text_format.strip_content_tags(turn, self._content_tags))

    def _written(self, calls: Sequence[Call], has_text: bool = False) -> str:
        return self._after_text(self._prober.turn(calls, has_text=has_text))

    def _from_template(self) -> ToolCallFormat | None:
        prober, alone = self._prober, self._written([probes.SIMPLE_CALL])
        ending = prober.up_to_stop(prober.slotted_turn(has_text=True).partition(TEXT)[2])
        follower = MARKER.match(self._after_text(prober.before_result()).removeprefix(alone).lstrip())
        if not (format := derive_call_format(self._written, ending, follower[0] if follower else "")):
            return None
        start = probes.with_slots(alone).partition(NAME)[0]

        def added_in(turn: str) -> str:
            """What the template writes before its calls, beyond what it writes when they are alone."""
            before, name, _ = self._after_text(turn).partition(NAME)
            return before.removesuffix(start) if name and before.endswith(start) else ""

        with_text = prober.slotted_turn([probes.SIMPLE_CALL], has_text=True)
        with_reasoning = prober.slotted_turn([probes.SIMPLE_CALL], has_reasoning=True)
        self._content_tags = text_format.with_content_tags(self._content_tags, [added_in(with_reasoning)])
        answer = prober.up_to_stop(with_text)
        if re.search(f"(?s){NAME}.*{TEXT}", answer) and (
            other := derive_call_format(lambda calls: self._written(calls, True).partition(probes.CONTENT)[0])
        ):
            closers = answer.partition(TEXT)[2].rstrip()
            format = with_later_text(format, other, closers)
            self._content_tags = text_format.with_content_tags(self._content_tags, [], [closers])
        follows_text = bool(re.search(f"(?s){TEXT}.*{NAME}", with_text))
        added = added_in(with_text) * follows_text
        is_first = (added or not follows_text) and _ONLY_JSON.fullmatch(format.starts[0])
        starts = distinct([*format.starts, relax_spaces(added) + format.starts[0]])
        return replace(format, starts=starts, first_starts=format.starts if is_first else ())

    def _from_writers(self, writers: Sequence[CallWriter]) -> ToolCallFormat | None:
        def derive(writer: CallWriter) -> ToolCallFormat | None:
            prober = self._prober
            return derive_call_format(lambda calls: prober.up_to_stop(prober.marked(writer.write(calls))))

        if not (formats := list(filter(None, map(derive, writers)))):
            return None
        format = merge_formats(*formats)
        if isinstance(format.arguments, TaggedArguments) and writers[0].strips_strings:
            format = replace(format, arguments=replace(format.arguments, encoding="stripped"))
        return with_lists(format) if writers[0] == HERMES else format

    def _known_writers(self) -> Sequence[CallWriter]:
        """Writers for a template that writes no calls. If it lists tools, only its markers can tell the format."""
        if not self._lists_tools:
            # One that fails on a call and has code for them has a format that the probes could not bring out.
            return [] if "tool_calls" in self._prober.source and not self._call else [HERMES]
        if "<tool_call>" in self._tool_prompt and '"arguments"' in self._tool_prompt:
            return [HERMES]
        known = self._tool_prompt.replace("<|tool_list_", "<|tool_call_") + "".join(self._codec.added_tokens)
        matching = (each for each in KNOWN_WRITERS if each[0].opener in known and each[0].closer in known)
        return next(matching, ())


class _RoundTripParser:
    """Parses whole turns under a format's grammar. Its vocabulary is bytes, as the model's is slow to prepare."""

    def __init__(self, format: ToolCallFormat, schemas: dict[str, Json]) -> None:
        from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

        self._format, self._schemas = format, schemas
        token, plain, first = call_openers(format)
        self._opener = regex.compile(f"{token}|{plain}|(?<first>{first})")
        rules, tools = LarkBuilder(), [Tool(name=name, parameters=schema) for name, schema in schemas.items()]
        source = rules.source(CallRules(rules, format, False, True, True).calls(tools))
        controls = distinct([END, *(control(int(each)) for each in re.findall(r"<\[(\d+)\]>", source))])
        self._ids = {each: id for id, each in enumerate(controls, _BYTES)}
        source = re.sub(r"<\[(\d+)\]>", lambda found: f"<[{self._ids[control(int(found[1]))]}]>", source)
        tokens = [bytes([byte]) for byte in range(_BYTES)] + [b"<%d>" % id for id in self._ids.values()]
        vocabulary = MatcherVocabulary(tokens, list(self._ids.values()), self._ids[END])
        self._matcher = LLMatcher(LLTokenizer(TokenizerWrapper(vocabulary), slices=[]), source, log_level=0)
        if self._matcher.is_error():
            raise RequestError(self._matcher.get_error())

    def _allows(self, text: str) -> bool:
        """Whether the grammar allows the text. A control token that it does not have counts as the answer's end."""
        tokens: list[int] = []
        for char in _CHARACTER.findall(text):
            tokens += [self._ids.get(char, _BYTES)] if len(char) > 1 else char.encode()
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def read(self, turn: str, text: str) -> tuple[str, list[Call] | None]:
        """All that precedes the calls, and the calls. `text` is the turn's text."""
        for place in range(len(turn)):
            if not (found := self._opener.match(turn, place)) or (found["first"] and text in turn[:place]):
                continue
            # An opener may end with the first half of a control token.
            if self._allows(turn[place : found.end() + bool(CONTROL.match(turn, found.end() - 1))]):
                if not self._allows(turn[place:] + END):
                    return turn[:place], None
                return turn[:place], parse_calls(self._format, self._schemas, _CHARACTER.findall(turn, place))
        return turn, None
