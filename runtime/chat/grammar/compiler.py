"""Compiles a request's tools and structured output into an llguidance matcher."""

import re
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from infc.artifact.schema.program import ModelInfo
from infc.errors import RequestError
from infc.runtime.chat import harmony
from infc.runtime.chat.chat_format import ChatFormat
from infc.runtime.chat.formats import ContentTags, ToolCallFormat
from infc.runtime.chat.grammar.call_rules import CallRules
from infc.runtime.chat.grammar.lark import (
    ANY_BYTES,
    LarkBuilder,
    MatcherVocabulary,
    containing,
    expression,
    quoted,
    with_stack_for,
)
from infc.runtime.chat.grammar.value_rules import INDENTED, json_rule
from infc.runtime.chat.markup import CONTROL, KEY, NAME, SPACE, token_of
from infc.runtime.chat.prompt import TokenizedPrompt, reasoning_budget
from infc.runtime.requests.request import Request
from infc.tokenizer.codec import TextCodec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_BEFORE_REASONING, _AFTER_REASONING = "a", "b"
"""The model never writes these. They let one matcher serve both before the reasoning and after it."""
_LITERALS = re.compile(r"""(?://|#).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\\n])++/?""")
"""Lark's comments, strings and regular expressions."""
_GBNF_PARTS = re.compile(r"""#.*|"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|\.|[*+?}]\s*+\)""")
"""GBNF's comments, strings and classes, which stay as they are, then a dot, and a repetition that ends a group."""
_MAX_RULES = 1000
"""The time to read GBNF grows with the square of its rules."""


@dataclass(frozen=True)
class Grammar:
    """A request's compiled grammar. Each of its choices follows a copy of the matcher."""

    matcher: "LLMatcher"
    tokenizer: "LLTokenizer"
    is_lazy: bool = False
    """Whether the answer is free until it begins a tool call."""
    allows_reasoning: bool = False
    """If so, the matcher first takes `_BEFORE_REASONING` or `_AFTER_REASONING`."""

    def tokens_for(self, begun: str = "", has_reasoned: bool = False) -> list[int]:
        """Any tokens that take the matcher from its start through this text, in the notation of markup.py."""
        start = (_AFTER_REASONING if has_reasoned else _BEFORE_REASONING) * self.allows_reasoning
        tokens = self.tokenizer.greedy_tokenize(start)
        for index, part in enumerate(re.split(f"({CONTROL.pattern})", begun)):
            tokens += [token_of(part)] if index % 2 else self.tokenizer.greedy_tokenize(part)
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
            self._grammar(_text_rule(request), LarkBuilder())
        elif request.is_constrained:
            text = rules.rule(_text_rule(request))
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
        before, after = quoted(_BEFORE_REASONING), quoted(_AFTER_REASONING)
        start = f"{before} ({start} | {opener} /(?s:.+)/?) | {after} {start}"
        return self._grammar(start, rules, allows_reasoning=True)

    def _grammar(
        self, start: str, rules: LarkBuilder, is_lazy: bool = False, allows_reasoning: bool = False
    ) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        source = rules.source(start)
        limits, tokenizer = LLParserLimits(verbose_errors=False), self.tokenizer
        matcher = with_stack_for(source, lambda: LLMatcher(tokenizer, source, log_level=0, limits=limits))
        grammar = Grammar(matcher, tokenizer, is_lazy, allows_reasoning)
        matcher.consume_tokens(grammar.tokens_for())
        # The first mask is often the slowest, and shows a grammar that is too complex.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"Invalid schema, pattern or grammar: {matcher_error(matcher)}")
        return grammar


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


def _text_rule(request: Request) -> str:
    """The right side of a Lark rule for the request's JSON schema, regex, choice or grammar."""
    from llguidance import regex_to_lark

    if (schema := request.json_schema) is not None:
        options = own if isinstance(own := schema.get("x-guidance"), dict) else {}
        if request.whitespace_pattern is not None:
            options = options | {"whitespace_pattern": request.whitespace_pattern}
        elif options.get("whitespace_flexible") is not False:
            options = INDENTED | options
        return json_rule(schema, options.get("lenient") is not True, options)
    if request.regex is not None:
        return f"/{regex_to_lark(request.regex, 'dw')}/"
    if request.choice is not None:
        return " | ".join(map(quoted, request.choice))
    return f"%lark {{\n{_as_lark(request.grammar or '')}\n}}"


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    if is_lark_syntax(grammar):
        # llguidance cannot take drafts back under the first two, and leaves the third to a sampler of its own.
        if found := re.search(r"\b(stop|max_tokens|temperature)\s*=", _LITERALS.sub("", grammar)):
            raise RequestError(
                f"A grammar's rules cannot have {found[1]}. Use suffix, or the request's own fields."
            )
        return grammar
    if grammar.count("::=") > _MAX_RULES:
        raise RequestError(f"The grammar has over {_MAX_RULES:,} rules. Shorten it.")
    try:
        lark = gbnf_to_lark(_GBNF_PARTS.sub(_rewrite_gbnf_part, grammar))
    except Exception as error:
        raise RequestError(
            f"The grammar is neither GBNF with a root rule nor Lark with a start rule: {str(error)[:200]}."
        ) from None
    if re.findall(r"\b[a-z]\w*", _LITERALS.sub("", lark)) != ["llguidance", "start"]:
        return lark
    # With no recursion, it can be one terminal. Between terminals the lexer is greedy, and GBNF is not.
    return re.sub(r"(?m)^start:", "start: INFC_ROOT\nINFC_ROOT:", lark)


def _rewrite_gbnf_part(found: re.Match[str]) -> str:
    """Works around llguidance, which would keep the dot from line breaks, and drop the brackets of `([0-9]+)?`."""
    part = found[0]
    if part == ".":
        return r'([^\n] | "\n")'
    return f'{part[:-1]} "")' if part[0] in "*+?}" else part
