"""Finds a model's dialect from its chat template and its response template, never from the model's name."""

import re
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

from infc.errors import RequestError
from infc.runtime.chat.analysis.call_format import AWKWARD, AWKWARD_SCHEMA, derive_form
from infc.runtime.chat.analysis.probes import (
    DESCRIPTION,
    NAMES,
    SIMPLE_CALL,
    STRING,
    WORDS,
    Call,
    message,
    probes_for,
    slotted,
)
from infc.runtime.chat.analysis.round_trip import RoundTripParser
from infc.runtime.chat.analysis.text_format import (
    derive_reasoning,
    derive_wrappers,
    with_wrappers,
    without_reasoning,
    without_wrappers,
)
from infc.runtime.chat.analysis.variants import merged, widened, with_later_text, with_lists
from infc.runtime.chat.formats import harmony
from infc.runtime.chat.formats.chat_format import EFFORTS, ChatFormat
from infc.runtime.chat.formats.markup import (
    CONTROL,
    END,
    MARKER,
    NAME,
    SPACE,
    TEXT,
    distinct,
    loosened,
    token_of,
)
from infc.runtime.chat.formats.output import ContentTags, ReasoningTags, TaggedArguments, ToolCallFormat
from infc.runtime.chat.formats.response_template import (
    HERMES,
    KNOWN_WRITERS,
    CallWriter,
    read_response_template,
)
from infc.tokenizer.codec import TextCodec

_EXAMPLE: Call = "the_functions_name", {"a_parameter": "its value"}
_ONLY_JSON = re.compile(rf'(?:[\[{{:,"{SPACE}]|"\w+")*')
_SENTENCE = "Zq 1."
_PYTHON_TAG = "<|python_tag|>"


def analyze_template(codec: TextCodec) -> ChatFormat:
    codec.template  # noqa: B018  It says so if there is none.
    return _Finder(codec).dialect()


def _controls_in(value: Any) -> list[str]:
    if isinstance(value, tuple):
        return [each for part in value for each in _controls_in(part)]
    return CONTROL.findall(value.replace(END, "")) if isinstance(value, str) else []


class _Finder:
    def __init__(self, codec: TextCodec) -> None:
        self._codec = codec
        self._probes = probes = probes_for(codec)
        self._source = (codec.tool_template_source or "") + (codec.template_source or "")
        self._introduction = probes.introduction()
        self._call = probes.spelled(probes.turn(message([SIMPLE_CALL])))
        self._writes_calls = STRING in self._call or NAMES[0] in self._call
        self._lists_tools = DESCRIPTION in self._introduction or NAMES[1] in self._introduction
        self._declared = read_response_template(codec.response_template, self._call)
        self._reasoning, self._wrappers = self._find_reasoning(), ContentTags()

    def dialect(self) -> ChatFormat:
        probes, is_harmony = self._probes, harmony.is_written_in(self._call)
        form: ToolCallFormat | None
        if is_harmony:
            form, writer, tags = harmony.form(probes.marked), None, None
        else:
            self._wrappers, tags = self._find_wrappers(), self._reasoning
            form, writer = self._find_form()
        markup = [astuple(each) for each in (form, tags, self._wrappers) if each]
        controls = _controls_in((*markup, *map(probes.marked, harmony.MARKERS * is_harmony)))
        example = writer.write([_EXAMPLE]) if writer else probes.spelled(self._written([_EXAMPLE]))
        return ChatFormat(
            form=form,
            reasoning=tags and ReasoningTags(*map(probes.spelled, astuple(tags))),
            wrappers=self._wrappers,
            spelling=replace(probes.spelling, writer=None if self._writes_calls else writer or HERMES),
            knows_tools=self._writes_calls or self._lists_tools,
            example=None if self._lists_tools else example,
            controls=tuple((probes.spelled(each), token_of(each)) for each in distinct(controls)),
            is_harmony=is_harmony,
            efforts=self._efforts(is_harmony),
        )

    def _efforts(self, is_harmony: bool) -> tuple[str, ...]:
        """The usual three levels and any other that the template names, unless it refuses them."""
        if "reasoning_effort" not in self._source:
            return ()
        named = {
            "low",
            "medium",
            "high",
            *(() if is_harmony else re.findall(r"['\"](\w+)['\"]", self._source)),
        }
        return tuple(
            each for each in EFFORTS if each in named and self._probes.introduction(reasoning_effort=each)
        )

    def _find_reasoning(self) -> ReasoningTags | None:
        """Where the two templates agree, the chat template's markup is kept, since it has the white space too."""
        derived = derive_reasoning(self._probes, self._source, self._codec.added_tokens)
        before, after = map(self._probes.marked, self._declared.reasoning)
        opener, closer = before.strip(), after.strip()
        if not (opener and closer) or (derived and derived.closer in closer):
            return derived
        return ReasoningTags(opener, closer, label=before.lstrip()[len(opener) :])

    def _find_wrappers(self) -> ContentTags:
        probes = self._probes
        # Granite 3's template only asks the model for its tags.
        asked = re.findall(r"<(response|answer)></\1>", self._source)[:1]
        openers = *self._declared.openers, *(f"<{name}>" for name in asked)
        closers = *self._declared.closers, *(f"</{name}>" for name in asked)
        return with_wrappers(
            derive_wrappers(probes, self._reasoning),
            list(map(probes.marked, openers)),
            [probes.up_to_stop(probes.marked(each)) for each in closers],
        )

    def _find_form(self) -> tuple[ToolCallFormat | None, CallWriter | None]:
        """With what wrote its samples, if that was not the chat template."""
        form, writers = self._from_template() if self._writes_calls else None, self._declared.writers
        # A chat template may leave out the escapes that Python's strings have.
        is_bare = form and isinstance(form.arguments, TaggedArguments) and form.arguments.string
        if form and self._declared.reads_sample and not (is_bare and any(each.is_python for each in writers)):
            writers = ()
        elif not (self._declared.has_calls or self._writes_calls):
            writers = self._known_writers()
        declared = self._from_writers(writers)
        python_tag = self._probes.marked(_PYTHON_TAG) if _PYTHON_TAG in self._codec.added_tokens else None
        if declared:
            return widened(declared, python_tag), writers[0]
        form = form and widened(form, python_tag)
        return form if form and self._reads_back(form) else None, None

    def _reads_back(self, form: ToolCallFormat) -> bool:
        """Whether whole turns come back as they were given. One tool's name is the beginning of the other's."""
        calls: list[Call] = [(NAMES[0] + "_more", AWKWARD), (NAMES[0], {})]
        try:
            reader = RoundTripParser(form, {name: AWKWARD_SCHEMA for name, _ in calls})
        except RequestError:
            return False
        for sample in calls, calls[::-1], calls[:1], calls[1:]:
            turn = self._after_text(self._probes.turn(message(sample, has_text=len(sample) == 1)))
            # A template may refuse a second call, or leave it out.
            if not (written := [call for call in sample if re.search(f"{call[0]}(?!_more)", turn)]):
                continue
            before, found = reader.read(turn.replace(WORDS, _SENTENCE).rstrip(), _SENTENCE)
            lead, _, rest = before.partition(_SENTENCE)
            closers = ContentTags(closers=self._wrappers.closers)
            if found != written or lead.strip() or without_wrappers(rest, closers):
                return False
        return True

    def _after_text(self, turn: str) -> str:
        return self._probes.up_to_stop(
            without_wrappers(without_reasoning(turn, self._reasoning), self._wrappers)
        )

    def _written(self, calls: Sequence[Call]) -> str:
        return self._after_text(self._probes.turn(message(calls)))

    def _from_template(self) -> ToolCallFormat | None:
        probes, alone = self._probes, self._written([SIMPLE_CALL])
        ending = probes.up_to_stop(slotted(probes.turn(message(has_text=True))).partition(TEXT)[2])
        follower = MARKER.match(self._after_text(probes.before_result()).removeprefix(alone).lstrip())
        if not (form := derive_form(self._written, ending, follower[0] if follower else "")):
            return None
        start = slotted(alone).partition(NAME)[0]

        def added_in(turn: str) -> str:
            """What the template writes before its calls, beyond what it writes when they are alone."""
            before, name, _ = self._after_text(turn).partition(NAME)
            return before.removesuffix(start) if name and before.endswith(start) else ""

        def before_text(calls: Sequence[Call]) -> str:
            return self._after_text(probes.turn(message(calls, has_text=True))).partition(WORDS)[0]

        with_text = slotted(probes.turn(message([SIMPLE_CALL], has_text=True)))
        with_reasoning = slotted(probes.turn(message([SIMPLE_CALL], has_reasoning=True)))
        self._wrappers = with_wrappers(self._wrappers, [added_in(with_reasoning)])
        if re.search(f"(?s){NAME}.*{TEXT}", probes.up_to_stop(with_text)) and (
            other := derive_form(before_text)
        ):
            closers = probes.up_to_stop(with_text).partition(TEXT)[2].rstrip()
            form = with_later_text(form, other, closers)
            self._wrappers = with_wrappers(self._wrappers, [], [closers])
        follows_text = bool(re.search(f"(?s){TEXT}.*{NAME}", with_text))
        added = added_in(with_text) * follows_text
        is_first = (added or not follows_text) and _ONLY_JSON.fullmatch(form.starts[0])
        starts = distinct([*form.starts, loosened(added) + form.starts[0]])
        return replace(form, starts=starts, first_starts=form.starts if is_first else ())

    def _from_writers(self, writers: Sequence[CallWriter]) -> ToolCallFormat | None:
        def derived(writer: CallWriter) -> ToolCallFormat | None:
            return derive_form(
                lambda calls: self._probes.up_to_stop(self._probes.marked(writer.write(calls)))
            )

        if not (forms := list(filter(None, map(derived, writers)))):
            return None
        form = merged(*forms)
        if isinstance(form.arguments, TaggedArguments) and writers[0].strips_strings:
            form = replace(form, arguments=replace(form.arguments, encoding="stripped"))
        return with_lists(form) if writers[0] == HERMES else form

    def _known_writers(self) -> Sequence[CallWriter]:
        """For a template that writes no calls. If it lists tools, only the model's own markers can tell the form."""
        if not self._lists_tools:
            # One that fails on a call and has code for them has a form that the probes could not bring out.
            return [] if "tool_calls" in self._source and not self._call else [HERMES]
        if "<tool_call>" in self._introduction and '"arguments"' in self._introduction:
            return [HERMES]
        known = self._introduction.replace("<|tool_list_", "<|tool_call_") + "".join(self._codec.added_tokens)
        return next(
            (each for each in KNOWN_WRITERS if each[0].opener in known and each[0].closer in known), ()
        )
