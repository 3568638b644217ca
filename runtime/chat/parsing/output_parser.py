"""One answer's state machine. It takes a token at a time, so it cannot tell how they were grouped into steps.

    opening ──► reasoning ──► lead ──► text ──► calls
       └───────────────────────▲

The lead is any markup before the text. Stop strings count only in the text. Once calls begin, the grammar allows
nothing else, unless the template writes its text after its calls.
In the Harmony form, `HarmonyParser` takes the place of all but the calls.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from regex import Match, Pattern

from infc.runtime.chat.formats.markup import END, SPACES, control, without_controls
from infc.runtime.chat.grammar.compiler import Grammar, GrammarCompiler
from infc.runtime.chat.grammar.state import GrammarState
from infc.runtime.chat.parsing.harmony_parser import HarmonyParser
from infc.runtime.chat.parsing.patterns import patterns_for
from infc.runtime.chat.parsing.scanner import PatternScanner, StringScanner
from infc.runtime.chat.parsing.tool_calls import ToolCallParser
from infc.runtime.chat.prompt import TokenizedPrompt, reasoning_budget
from infc.runtime.requests.conversation import CallDelta
from infc.tokenizer.codec import TextCodec

if TYPE_CHECKING:
    from infc.runtime.requests.request import Request

_NEWLINES = "\r\n"


class OutputParser:
    """After `take`, `text`, `reasoning` and `calls` hold what that token has added."""

    def __init__(
        self,
        request: "Request",
        prompt: TokenizedPrompt,
        codec: TextCodec,
        stop_tokens: frozenset[int],
        guide: GrammarState | None,
        grammar: Grammar | None,
        grammars: GrammarCompiler,
    ) -> None:
        self._codec, self._stop_tokens, self._guide, self._grammars = codec, stop_tokens, guide, grammars
        self._eager = grammar if grammar and not grammar.is_lazy else None
        """The grammar, if it binds the answer from its start."""
        # SentencePiece drops the first space of a new text, which a grammar may have asked for.
        is_fresh = request.messages and not (request.continue_final_message or self._eager)
        self._decode = codec.decoder([] if is_fresh else prompt.tokens)
        self.stops = StringScanner(request.stop) if request.stop and not request.min_tokens else None
        """With `min_tokens`, it is set once there are that many."""
        self.text = self.reasoning = ""
        self.calls: tuple[CallDelta, ...] = ()
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self._budget = reasoning_budget(request) if guide else None
        self._texts = _texts_of_controls(request, prompt, codec)
        self._parser: ToolCallParser | None = None
        self._phase: Callable[[OutputParser, str, bool], None] = OutputParser._read_plain
        """Unbound, as a cycle would keep the grammar until the next full collection."""
        self._is_decoding = False
        """Whether the decoder holds a part of a character."""
        if guide and self._eager and not (prompt.dialect and prompt.dialect.is_harmony):
            guide.follow(self._eager.opening)
        if prompt.dialect:
            self._begin(request, prompt, grammar)

    def _begin(self, request: "Request", prompt: TokenizedPrompt, grammar: Grammar | None) -> None:
        dialect = prompt.dialect
        assert dialect
        schemas = {tool.name: tool.schema_of_arguments for tool in request.tool_choice.allowed(request.tools)}
        if dialect.form and schemas:
            self._parser = ToolCallParser(dialect.form, schemas)
        if dialect.is_harmony:
            self._phase = OutputParser._read_channels
            self._channels = HarmonyParser(
                request, dialect, self._codec, self._guide, grammar, self._grammars
            )
            return
        self._tags, self._wrappers = dialect.reasoning, dialect.wrappers
        self._patterns = patterns_for(dialect, bool(schemas), bool(self._eager))
        self._scanner, self._tools = PatternScanner(self._patterns.first_text), schemas.keys()
        self._held = ""
        """The start of a part, while it may still become a marker."""
        self._trims = _NEWLINES * ("\n" in self._wrappers.lead and not self._eager)
        """The characters to drop from the start of the part that is being read."""
        self._closed: list[str] = []
        """A marker that closes the text, and the white space after it. It is text after all if more follows."""
        self._has_spoken = False
        if prompt.in_reasoning:
            self._begin_reasoning()
        elif request.continue_final_message:
            self._phase, self._trims = OutputParser._read_text, ""
        else:
            may_reason = prompt.may_reason and (not self._eager or self._eager.opening)
            self._phase = OutputParser._read_opening if self._tags and may_reason else OutputParser._read_lead

    @property
    def has_called(self) -> bool:
        return bool(self._parser and self._parser.count)

    def take(self, token: int, last: bool) -> bool:
        """Say whether the answer has ended of itself, as opposed to by its length."""
        guide, ends = self._guide, token in self._stop_tokens
        self.text = self.reasoning = ""
        self.calls = ()
        piece = "" if ends else self._texts.get(token) or self._decode(token)
        self._is_decoding = not piece
        if guide and not ends:
            if guide.forced and self._phase == OutputParser._read_lead:
                piece = ""
            guide.note(token)
            ends = guide.is_complete
        if guide:
            guide.check()
        self._phase(self, piece, last or ends)
        if ends and self._parser and guide and guide.may_end and self._phase == OutputParser._read_calls:
            self.calls += self._parser.feed(END)
        return ends or self.stop_string is not None

    def may_change_mask(self, token: int) -> bool:
        """Whether a token could change the guide's rule. It errs towards yes."""
        phase = self._phase
        if phase in (OutputParser._read_plain, OutputParser._read_calls):
            return False
        text = self._texts.get(token) or self._codec.token_text(token)
        if self._is_decoding or "\ufffd" in text:
            return True
        if phase == OutputParser._read_channels:
            return self._channels.may_change_mask(text)
        if phase == OutputParser._read_reasoning and self.reasoning_tokens + 1 == self._budget:
            return True
        return phase not in (
            OutputParser._read_reasoning,
            OutputParser._read_text,
        ) or self._scanner.would_match(text)

    def _read_plain(self, piece: str, last: bool) -> None:
        """Adds to the text, up to any stop string."""
        if self.stop_string is not None:
            return
        if self.stops:
            piece, self.stop_string, _ = self.stops.feed(piece, last)
        self.text += piece

    def _read_channels(self, piece: str, last: bool) -> None:
        for part, text in self._channels.feed(piece, last):
            if part == "call":
                self._begin_calls(text, last)
                break
            self.reasoning += text * (part == "reasoning")
            self._read_plain(text * (part == "text"), part != "text")
        self._read_plain("", last)
        self.reasoning_tokens = self._channels.reasoning_tokens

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
            if known[0] and self._guide and self._eager:
                self._guide.forbid_ending()
            self._phase = OutputParser._read_label if known[0] else OutputParser._read_lead
            self._phase(self, known[1], last)

    def _read_label(self, piece: str, last: bool) -> None:
        if known := self._after(self._patterns.label, piece, last):
            self._begin_reasoning()
            self._think(known[1], last)

    def _begin_reasoning(self) -> None:
        assert self._tags
        self._phase, self._is_closing = OutputParser._read_reasoning, False
        self._scanner = PatternScanner(self._patterns.reasoning)
        self._trims = _NEWLINES + " " * self._tags.label.endswith(" ")
        if self._guide and self._eager:
            self._guide.forbid_ending()
        self._keep_to_budget()

    def _keep_to_budget(self) -> None:
        is_spent = self._budget is not None and self.reasoning_tokens >= self._budget
        if self._guide and self._tags and is_spent and not self._is_closing:
            self._is_closing = True
            self._guide.force(self._codec.encode(self._tags.gap[:1] + self._tags.closer, False))

    def _read_reasoning(self, piece: str, last: bool) -> None:
        self.reasoning_tokens += 1
        self._keep_to_budget()
        self._think(piece, last)

    def _think(self, piece: str, last: bool) -> None:
        assert self._tags
        thought, closer, rest = self._scanner.feed(piece, last)
        self.reasoning += without_controls(self._trimmed(thought.rstrip(SPACES) if closer else thought))
        if not closer:
            return
        self._scanner = PatternScanner(self._patterns.text if self._has_spoken else self._patterns.first_text)
        self._trims = _NEWLINES + self._tags.gap
        self._phase = OutputParser._read_text if self._has_spoken else OutputParser._read_lead
        if self._guide:
            self._guide.force(())
        if self._guide and self._eager:
            rest, self._trims = self._follow_after_reasoning(self._guide, self._eager, rest), ""
        self._phase(self, (closer["call"] or "") + rest, last)

    def _follow_after_reasoning(self, guide: GrammarState, grammar: Grammar, rest: str) -> str:
        """A grammar starts where the answer usually does. Gives what counts of the closer's token after the closer."""
        assert self._tags
        begun = rest.lstrip(SPACES)
        if begun and guide.follow(grammar.answer + self._grammars.tokens_for(begun)):
            return begun
        guide.force(self._codec.encode(self._tags.gap[len(rest) :], False))
        guide.follow(grammar.answer)
        return ""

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
            self._trims = _NEWLINES * (not self._eager) + self._wrappers.lead

    def _read_text(self, piece: str, last: bool) -> None:
        piece = self._trimmed(piece)
        if self._patterns.has_no_markers:
            self._read_plain(without_controls(piece), last)
            return
        while True:
            text, found, piece = self._scanner.feed(piece, last)
            if not found:
                self._say(text)
                self._read_plain("", last)
                return
            if found["closer"]:
                self._close(text, found[0])
            elif found["fence"]:
                self._toggle_code(text, found[0])
            elif found["reasoning"]:
                # Gemma 4 may open its thought channel in mid-answer.
                self._say(text)
                self._read_plain("", True)
                self._phase = OutputParser._read_label
                self._read_label(piece, last)
                return
            elif self._accepts(text, found, piece):
                self._say(text.rstrip(SPACES))
                self._begin_calls(found[0] + piece, last)
                return
            else:
                letter, again = self._scanner.reject(found)
                self._say(text + letter)
                piece = again + piece

    def _accepts(self, text: str, opener: Match[str], rest: str) -> bool:
        """Whether calls begin here. If so, the grammar follows them."""
        assert self._guide
        if (self._eager or opener["first"]) and (self._has_spoken or text.strip(SPACES)):
            return False
        if self._eager:
            return opener.groupdict().get("tool") in (None, *self._tools)
        return self._guide.follow(self._grammars.tokens_for(opener[0] + rest))

    def _close(self, text: str, closer: str) -> None:
        if self._has_spoken or text.strip(SPACES):
            self._say(text)
        else:
            self._closed.append(text)
        self._closed.append(closer)

    def _toggle_code(self, text: str, fence: str) -> None:
        self._say(text)
        # Small models put a real call in a code block, but then they say nothing before it.
        if self._has_spoken:
            is_open = self._scanner.pattern is self._patterns.code
            self._scanner.pattern = self._patterns.text if is_open else self._patterns.code
        self._say(fence)

    def _say(self, text: str) -> None:
        if not text:
            return
        is_blank = text.isspace()
        if self._closed:
            self._closed.append(text)
            text, self._closed = ("", self._closed) if is_blank else ("".join(self._closed), [])
        if not (is_blank or self._has_spoken):
            self._has_spoken, self._scanner.pattern = True, self._patterns.text
        self._read_plain(without_controls(text), False)

    def _begin_calls(self, text: str, last: bool) -> None:
        self._read_plain("", True)
        if self.stop_string is None:
            self._phase = OutputParser._read_calls
            self._read_calls(text, last)

    def _read_calls(self, piece: str, last: bool) -> None:
        assert self._parser
        self.calls = self._parser.feed(piece)
        if text := self._parser.later_text:
            self._phase, self._scanner = OutputParser._read_text, PatternScanner(self._patterns.later_text)
            self._has_spoken, self._closed = True, []
            self._read_text(text, last)


def _texts_of_controls(request: "Request", prompt: TokenizedPrompt, codec: TextCodec) -> dict[int, str]:
    """A control token has no text, unless it is markup, that is asked for, or a stop string is its spelling."""
    texts = {}
    if codec.tokenizer_source and (request.stop or not request.skip_special_tokens):
        controls = codec.control_tokens
        shown = controls.keys() & request.stop if request.skip_special_tokens else controls
        texts = {controls[text]: text for text in shown}
    return texts | {token: control(token) for _, token in (prompt.dialect.controls if prompt.dialect else ())}
