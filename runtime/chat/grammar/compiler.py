"""Compiles a request's tools and structured output into an llguidance matcher."""

import re
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from infc.artifact.schema.program import ModelInfo
from infc.errors import RequestError
from infc.runtime.chat.formats import harmony
from infc.runtime.chat.formats.chat_format import ChatFormat
from infc.runtime.chat.formats.markup import CONTROL, KEY, NAME, SPACE, token_of
from infc.runtime.chat.formats.output import ContentTags, ToolCallFormat
from infc.runtime.chat.grammar.call_rules import CallRules
from infc.runtime.chat.grammar.constraints import text_rule
from infc.runtime.chat.grammar.deep_stack import with_stack_for
from infc.runtime.chat.grammar.lark import (
    ANY_BYTES,
    LarkBuilder,
    MatcherVocabulary,
    containing,
    expression,
    quoted,
)
from infc.runtime.chat.prompt import TokenizedPrompt, reasoning_budget
from infc.runtime.requests.request import Request
from infc.tokenizer.codec import TextCodec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

BEFORE_REASONING, AFTER_REASONING = "a", "b"
"""The model never writes these. They let one matcher serve both before the reasoning and after it."""


@dataclass(frozen=True)
class Grammar:
    """A request's compiled grammar. Each of its choices follows a copy of the matcher."""

    matcher: "LLMatcher"
    tokenizer: "LLTokenizer"
    is_lazy: bool = False
    """Whether the answer is free until it begins a tool call."""
    allows_reasoning: bool = False
    """If so, the matcher first takes `BEFORE_REASONING` or `AFTER_REASONING`."""


def tokens_for(text: str, tokenizer: "LLTokenizer") -> list[int]:
    """Any tokens that a matcher reads as this text, which is in the notation of markup.py."""
    tokens = []
    for index, part in enumerate(re.split(f"({CONTROL.pattern})", text)):
        tokens += [token_of(part)] if index % 2 else tokenizer.greedy_tokenize(part)
    return tokens


def matcher_error(matcher: "LLMatcher") -> str:
    """A matcher's error message, without the generated grammar, which llguidance quotes."""
    message = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error()).partition("\n   1 |")[0]
    message = message.replace("<non-verbose/>", "")
    message = re.sub(r"Enable '?coerce_one_of.*", "Use anyOf, or set strict to false.", message)
    return " ".join(re.split(r"\n\s*\d+ \|", message)[0].split())[:300]


class GrammarCompiler:
    """Compiles the grammars of one model's requests."""

    def __init__(self, codec: TextCodec, model: ModelInfo) -> None:
        self._codec, self._model = codec, model
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    @property
    def tokenizer(self) -> "LLTokenizer":
        """llguidance's view of the vocabulary, which takes about a second to make."""
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = self._make_tokenizer()
            return self._tokenizer

    def _make_tokenizer(self) -> "LLTokenizer":
        """Lists the tokens itself: from a tokenizer's file, llguidance would bar `<think>` from strings as special."""
        from llguidance import LLTokenizer, TokenizerWrapper

        codec, stops = self._codec, list(self._model.stop_tokens)
        size = max(self._model.vocabulary, codec.tokenizer.get_vocab_size())
        controls = codec.control_tokens.values()
        try:
            if not stops:
                raise ValueError("it has no token that ends an answer")
            tokens = list(map(codec.token_bytes, range(size)))
            vocabulary = MatcherVocabulary(tokens, sorted({*controls, *stops}), stops[0])
            return LLTokenizer(TokenizerWrapper(vocabulary), size, stops)
        except ValueError as error:
            raise RequestError(f"This model's tokenizer cannot follow a grammar: {error}") from None

    def for_request(self, request: Request, prompt: TokenizedPrompt) -> Grammar | None:
        try:
            return self._compile(request, prompt, request.tool_choice.mode == "required")
        except RequestError:
            if request.tool_choice.mode != "required":
                raise
            # Only a strict tool's schema is a promise.
            return self._compile(request, prompt, by_schema=False)

    def _compile(self, request: Request, prompt: TokenizedPrompt, by_schema: bool) -> Grammar | None:
        chat_format, choice = prompt.chat_format, request.tool_choice
        is_json = request.json_schema is not None
        rules = LarkBuilder(joins_lexemes=request.is_constrained and not is_json)
        format, calls, text = chat_format.call_format if chat_format and request.tools else None, "", ""
        if format and (tools := choice.allowed(request.tools)):
            parallel = request.parallel_tool_calls and not choice.once
            has_text = choice.mode == "auto" and not request.is_constrained
            calls = CallRules(rules, format, by_schema, parallel, has_text).calls(tools)
        if request.is_constrained and choice.mode == "required":
            # No answer will follow it, but a bad one is still the request's fault.
            self._grammar(text_rule(request), LarkBuilder())
        elif request.is_constrained:
            text = rules.rule(text_rule(request))
        elif format and not calls:
            text = _text_without_calls(rules, format, request)
        if not (calls or text):
            return None
        if not chat_format or (not text and choice.mode == "auto"):
            return self._grammar(calls or text, rules, is_lazy=bool(calls))
        if chat_format.is_harmony:
            start = _in_channels(rules, chat_format, calls, text)
            opener = rules.sequence(chat_format.marked(harmony.ANALYSIS))
        else:
            start, opener = _in_content_tags(rules, chat_format.content_tags, calls, text, is_json), ""
        if tags := chat_format.reasoning:
            opener = f"({quoted(tags.lead)})? {rules.sequence(chat_format.marked(tags.opener))}"
        if not (opener and prompt.may_reason and reasoning_budget(request) != 0):
            return self._grammar(start, rules)
        before, after = quoted(BEFORE_REASONING), quoted(AFTER_REASONING)
        start = f"{before} ({start} | {opener} /(?s:.+)/?) | {after} {start}"
        return self._grammar(start, rules, allows_reasoning=True)

    def _grammar(
        self, start: str, rules: LarkBuilder, is_lazy: bool = False, allows_reasoning: bool = False
    ) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        source = rules.source(start)
        limits, tokenizer = LLParserLimits(verbose_errors=False), self.tokenizer
        matcher = with_stack_for(source, lambda: LLMatcher(tokenizer, source, log_level=0, limits=limits))
        matcher.consume_tokens(tokens_for(BEFORE_REASONING * allows_reasoning, tokenizer))
        # The first mask is often the slowest, and shows a grammar that is too complex.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"Invalid schema, pattern or grammar: {matcher_error(matcher)}")
        return Grammar(matcher, tokenizer, is_lazy, allows_reasoning)


def _text_without_calls(rules: LarkBuilder, format: ToolCallFormat, request: Request) -> str:
    """Any text that begins no call. No text holds a control token, so the openers with one need no mention."""
    name = rules.terminal(" | ".join(quoted(tool.name) for tool in request.tools))

    def any_opener(starts: tuple[str, ...]) -> str:
        openers = []
        for start in starts:
            openers += [early] if (early := format.early_trigger(start)) else format.triggers(start)
        plain = (each.partition(KEY)[0].split(NAME) for each in openers if not CONTROL.search(each))
        return " | ".join(f"({f' {name} '.join(map(expression, parts))})" for parts in plain)

    barred = ["/(?s:.+)/"]
    if later := any_opener(tuple(each for each in format.starts if each not in format.first_starts)):
        barred.append(f"~{containing(later)}")
    if first := any_opener(format.first_starts):
        barred.append(rf"~(/\s*/ ({first}) {ANY_BYTES})")
    return rules.rule(rules.terminal(" & ".join(barred)) + "?")


def _in_content_tags(rules: LarkBuilder, tags: ContentTags, calls: str, text: str, is_json: bool) -> str:
    """The rule for an answer after its reasoning, with the markup that the model may put around its parts."""
    openers = " | ".join(rules.sequence(each) for each in tags.openers)
    opener = f"(({openers}) ({quoted(tags.lead)})?)?" if openers else ""
    closers = " ".join(f"({rules.sequence(each)})?" for each in tags.closers)
    space = rules.sequence(SPACE)
    # A model that begins with white space must not be left with a call as its only way on.
    lead = space if calls and is_json else ""
    answers = [f"{space} {opener} {closers} {space} {calls}"] * bool(calls)
    return rules.rule(*answers, *[f"{lead} {opener} {text} {closers}"] * bool(text))


def _in_channels(rules: LarkBuilder, chat_format: ChatFormat, calls: str, text: str) -> str:
    """The rule for a message from its header on. A call may have its channel before the tool's name or after it."""
    channel = rules.sequence(chat_format.marked("<|channel|>"))
    ends = " | ".join(rules.sequence(chat_format.marked(each)) for each in harmony.ENDS_OF_HEADER)
    answers = [f'({channel} "commentary")? {calls}'] * bool(calls)
    return rules.rule(*answers, *[f'{channel} "final" ({ends}) {text}'] * bool(text))
