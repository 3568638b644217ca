"""Splits one answer into reasoning, text and tool calls. It takes a token at a time, whatever the steps were.

    opening ──► reasoning ──► lead ──► text ──► calls
       └───────────────────────▲

The lead is any markup before the text. Stop strings count only in the text. Once calls begin, the grammar allows
nothing else, unless the template writes its text after its calls.
In the Harmony format, `HarmonyParser` takes the place of all but the calls.
"""

from collections.abc import Callable

from regex import Match, Pattern

from infc.runtime.chat.chat_format import ChatFormat
from infc.runtime.chat.grammar.state import GrammarState
from infc.runtime.chat.markup import END, SPACES, control, without_controls
from infc.runtime.chat.parsing.harmony_parser import HarmonyParser
from infc.runtime.chat.parsing.scanner import PatternScanner, StringScanner, patterns_for
from infc.runtime.chat.parsing.tool_calls import ToolCallParser
from infc.runtime.chat.prompt import TokenizedPrompt, reasoning_budget
from infc.runtime.requests.conversation import CallDelta
from infc.runtime.requests.request import Request
from infc.tokenizer.codec import TextCodec

_NEWLINES = "\r\n"


class OutputParser:
    """A state machine for one choice. After `feed`, `text`, `reasoning` and `calls` hold what that token has added."""

    def __init__(
        self,
        request: Request,
        prompt: TokenizedPrompt,
        codec: TextCodec,
        stop_tokens: frozenset[int],
        grammar_state: GrammarState | None,
    ) -> None:
        self._codec, self._stop_tokens, self._grammar = codec, stop_tokens, grammar_state
        self._eager = grammar_state if grammar_state and grammar_state.is_eager else None
        """The grammar's state, if it binds the answer from its start."""
        # SentencePiece drops the first space of a new text, which a grammar may have asked for.
        is_fresh = request.messages and not (request.continue_final_message or self._eager)
        self._decode = codec.decoder([] if is_fresh else prompt.tokens)
        self.stops = StringScanner(request.stop) if request.stop and not request.min_tokens else None
        """The scanner for stop strings. With `min_tokens`, it is set once there are that many."""
        self.text = self.reasoning = ""
        self.calls: tuple[CallDelta, ...] = ()
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self._budget = reasoning_budget(request) if grammar_state else None
        self._texts = _texts_of_controls(request, prompt, codec)
        self._call_parser: ToolCallParser | None = None
        self._phase: Callable[[OutputParser, str, bool], None] = OutputParser._read_plain
        """The state, as an unbound method, since a cycle would keep the grammar until the next full collection."""
        self._is_decoding = False
        """Whether the decoder holds a part of a character."""
        if self._eager and not (prompt.chat_format and prompt.chat_format.is_harmony):
            self._eager.follow()
        if prompt.chat_format:
            self._begin(request, prompt, prompt.chat_format)

    def _begin(self, request: Request, prompt: TokenizedPrompt, chat_format: ChatFormat) -> None:
        schemas = {tool.name: tool.schema_of_arguments for tool in request.tool_choice.allowed(request.tools)}
        if chat_format.call_format and schemas:
            self._call_parser = ToolCallParser(chat_format.call_format, schemas)
        if chat_format.is_harmony:
            self._phase = OutputParser._read_harmony
            self._harmony = HarmonyParser(request, chat_format, self._grammar)
            return
        self._tags, self._content_tags = chat_format.reasoning, chat_format.content_tags
        self._patterns = patterns_for(chat_format, bool(schemas), bool(self._eager))
        self._scanner, self._tools = PatternScanner(self._patterns.first_text), schemas.keys()
        self._held = ""
        """The start of a part, while it may still become a marker."""
        self._trims = _NEWLINES * ("\n" in self._content_tags.lead and not self._eager)
        """The characters to drop from the start of the part that is being read."""
        self._closed: list[str] = []
        """A marker that closes the text, and the white space after it. It is text after all if more follows."""
        self._has_text = False
        if prompt.in_reasoning:
            self._begin_reasoning()
        elif request.continue_final_message:
            self._phase, self._trims = OutputParser._read_text, ""
        else:
            may_reason = prompt.may_reason and (not self._eager or self._eager.allows_reasoning)
            self._phase = OutputParser._read_opening if self._tags and may_reason else OutputParser._read_lead

    @property
    def has_called(self) -> bool:
        return bool(self._call_parser and self._call_parser.state.count)

    def feed(self, token: int, last: bool) -> bool:
        """Takes the next token, and says whether the answer has ended of itself, as opposed to by its length."""
        grammar_state, ends = self._grammar, token in self._stop_tokens
        self.text = self.reasoning = ""
        self.calls = ()
        piece = "" if ends else self._texts.get(token) or self._decode(token)
        self._is_decoding = not piece
        if grammar_state and not ends:
            if grammar_state.forced and self._phase == OutputParser._read_lead:
                piece = ""
            grammar_state.accept_token(token)
            ends = grammar_state.is_complete
        if grammar_state:
            grammar_state.check()
        self._phase(self, piece, last or ends)
        is_in_calls = ends and self._phase == OutputParser._read_calls
        if is_in_calls and self._call_parser and grammar_state and grammar_state.may_end:
            self.calls += self._call_parser.feed(END)
        return ends or self.stop_string is not None

    def may_change_mask(self, token: int) -> bool:
        """Whether a token could change the rule for the next mask. It errs towards yes."""
        phase = self._phase
        if phase in (OutputParser._read_plain, OutputParser._read_calls):
            return False
        text = self._texts.get(token) or self._codec.token_text(token)
        if self._is_decoding or "\ufffd" in text:
            return True
        if phase == OutputParser._read_harmony:
            return self._harmony.may_change_mask(text)
        if phase == OutputParser._read_reasoning and self.reasoning_tokens + 1 == self._budget:
            return True
        is_scanning = phase in (OutputParser._read_reasoning, OutputParser._read_text)
        return not is_scanning or self._scanner.would_match(text)

    def _read_plain(self, piece: str, last: bool) -> None:
        """Adds to the text, up to any stop string."""
        if self.stop_string is not None:
            return
        if self.stops:
            piece, self.stop_string, _ = self.stops.feed(piece, last)
        self.text += piece

    def _read_harmony(self, piece: str, last: bool) -> None:
        for part, text in self._harmony.feed(piece, last):
            if part == "call":
                self._begin_calls(text, last)
                break
            self.reasoning += text * (part == "reasoning")
            self._read_plain(text * (part == "text"), part != "text")
        self._read_plain("", last)
        self.reasoning_tokens = self._harmony.reasoning_tokens

    def _after(self, pattern: Pattern[str], piece: str, last: bool) -> tuple[bool, str] | None:
        """Whether the part begins with the pattern, and its other text. It is None while that is not yet known."""
        text, self._held = self._held + piece, ""
        if not (found := pattern.match(text, partial=not last)):
            return False, text
        if not found.partial:
            return True, text[found.end() :]
        self._held = text
        return None

    def _read_opening(self, piece: str, last: bool) -> None:
        if known := self._after(self._patterns.opening, piece, last):
            if known[0] and self._eager:
                self._eager.forbid_ending()
            self._phase = OutputParser._read_label if known[0] else OutputParser._read_lead
            self._phase(self, known[1], last)

    def _read_label(self, piece: str, last: bool) -> None:
        if known := self._after(self._patterns.label, piece, last):
            self._begin_reasoning()
            self._add_reasoning(known[1], last)

    def _begin_reasoning(self) -> None:
        assert self._tags
        self._phase, self._is_closing = OutputParser._read_reasoning, False
        self._scanner = PatternScanner(self._patterns.reasoning)
        self._trims = _NEWLINES + " " * self._tags.label.endswith(" ")
        if self._eager:
            self._eager.forbid_ending()
        self._keep_to_budget()

    def _keep_to_budget(self) -> None:
        is_spent = self._budget is not None and self.reasoning_tokens >= self._budget
        if self._grammar and self._tags and is_spent and not self._is_closing:
            self._is_closing = True
            self._grammar.force(self._tags.gap[:1] + self._tags.closer)

    def _read_reasoning(self, piece: str, last: bool) -> None:
        self.reasoning_tokens += 1
        self._keep_to_budget()
        self._add_reasoning(piece, last)

    def _add_reasoning(self, piece: str, last: bool) -> None:
        assert self._tags
        reasoning, closer, rest = self._scanner.feed(piece, last)
        self.reasoning += without_controls(self._trimmed(reasoning.rstrip(SPACES) if closer else reasoning))
        if not closer:
            return
        self._scanner = PatternScanner(self._patterns.text if self._has_text else self._patterns.first_text)
        self._trims = _NEWLINES + self._tags.gap
        self._phase = OutputParser._read_text if self._has_text else OutputParser._read_lead
        if self._grammar:
            self._grammar.force("")
        if self._eager:
            # The grammar starts where the answer usually does, unless the closer's token has begun the answer.
            gap, rest, self._trims = self._tags.gap[len(rest) :], rest.lstrip(SPACES), ""
            if not (rest and self._eager.follow(rest, has_reasoned=True)):
                rest = ""
                self._eager.force(gap)
                self._eager.follow(has_reasoned=True)
        self._phase(self, (closer["call"] or "") + rest, last)

    def _trimmed(self, piece: str) -> str:
        if self._trims:
            piece = piece.lstrip(self._trims)
            self._trims *= not piece
        return piece

    def _read_lead(self, piece: str, last: bool) -> None:
        while known := self._after(self._patterns.lead, piece, last):
            is_markup, piece = known
            if not is_markup:
                self._phase = OutputParser._read_text
                self._read_text(piece, last)
                return
            self._trims = _NEWLINES * (not self._eager) + self._content_tags.lead

    def _read_text(self, piece: str, last: bool) -> None:
        piece = self._trimmed(piece)
        if self._patterns.has_no_markers:
            self._read_plain(without_controls(piece), last)
            return
        while True:
            text, found, piece = self._scanner.feed(piece, last)
            if not found:
                self._add_text(text)
                self._read_plain("", last)
                return
            if found["closer"]:
                self._close(text, found[0])
            elif found["fence"]:
                self._toggle_code(text, found[0])
            elif found["reasoning"]:
                # Gemma 4 may open its thought channel in mid-answer.
                self._add_text(text)
                self._read_plain("", True)
                self._phase = OutputParser._read_label
                self._read_label(piece, last)
                return
            elif self._accepts(text, found, piece):
                self._add_text(text.rstrip(SPACES))
                self._begin_calls(found[0] + piece, last)
                return
            else:
                char, again = self._scanner.reject(found)
                self._add_text(text + char)
                piece = again + piece

    def _accepts(self, text: str, opener: Match[str], rest: str) -> bool:
        """Whether calls begin here. If so, the grammar follows them."""
        assert self._grammar
        if (self._eager or opener["first"]) and (self._has_text or text.strip(SPACES)):
            return False
        if self._eager:
            return opener.groupdict().get("tool") in (None, *self._tools)
        return self._grammar.follow(opener[0] + rest)

    def _close(self, text: str, closer: str) -> None:
        if self._has_text or text.strip(SPACES):
            self._add_text(text)
        else:
            self._closed.append(text)
        self._closed.append(closer)

    def _toggle_code(self, text: str, fence: str) -> None:
        self._add_text(text)
        # Small models put a real call in a code block, but then they say nothing before it.
        if self._has_text:
            is_open = self._scanner.pattern is self._patterns.code
            self._scanner.pattern = self._patterns.text if is_open else self._patterns.code
        self._add_text(fence)

    def _add_text(self, text: str) -> None:
        if not text:
            return
        is_blank = text.isspace()
        if self._closed:
            self._closed.append(text)
            text, self._closed = ("", self._closed) if is_blank else ("".join(self._closed), [])
        if not (is_blank or self._has_text):
            self._has_text, self._scanner.pattern = True, self._patterns.text
        self._read_plain(without_controls(text), False)

    def _begin_calls(self, text: str, last: bool) -> None:
        self._read_plain("", True)
        if self.stop_string is None:
            self._phase = OutputParser._read_calls
            self._read_calls(text, last)

    def _read_calls(self, piece: str, last: bool) -> None:
        assert self._call_parser
        self.calls = self._call_parser.feed(piece)
        if text := self._call_parser.state.later_text:
            self._phase, self._scanner = OutputParser._read_text, PatternScanner(self._patterns.later_text)
            self._has_text, self._closed = True, []
            self._read_text(text, last)


def _texts_of_controls(request: Request, prompt: TokenizedPrompt, codec: TextCodec) -> dict[int, str]:
    """The control tokens that have a text: those that are markup, are asked for, or are a stop string."""
    texts = {}
    if codec.tokenizer_source and (request.stop or not request.skip_special_tokens):
        controls = codec.control_tokens
        shown = controls.keys() & request.stop if request.skip_special_tokens else controls
        texts = {controls[text]: text for text in shown}
    markup = prompt.chat_format.controls if prompt.chat_format else ()
    return texts | {token: control(token) for _, token in markup}
