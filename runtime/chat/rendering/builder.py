"""A request's prompt as tokens: raw, filled in the middle, or through the chat template."""

import logging
import secrets
from functools import cached_property, partial
from typing import TYPE_CHECKING

from infc.errors import PromptTooLong, RequestError
from infc.runtime.chat.analysis.analyzer import analyze_template
from infc.runtime.chat.analysis.capabilities import TemplateCapabilities, say
from infc.runtime.chat.formats.chat_format import ChatFormat
from infc.runtime.chat.formats.response_template import HERMES
from infc.runtime.chat.prompt import TokenizedPrompt, reasoning_budget
from infc.runtime.chat.rendering.checkpoints import CheckpointFinder
from infc.runtime.chat.rendering.content import ContentReader
from infc.runtime.chat.rendering.escaping import ControlTokenEscaper
from infc.runtime.chat.rendering.history import fitted
from infc.runtime.chat.rendering.pdf import PdfCache, PdfReader
from infc.runtime.chat.rendering.tool_schemas import fitted_tools
from infc.runtime.requests.conversation import ROLES, Json, Message
from infc.tokenizer.codec import TextCodec

if TYPE_CHECKING:
    from infc.runtime.requests.request import Request

_SLICE = 1 << 16
_INFILL = (
    ("<|fim_prefix|>", "prefix", "<|fim_suffix|>", "suffix", "<|fim_middle|>"),
    ("<fim_prefix>", "prefix", "<fim_suffix>", "suffix", "<fim_middle>"),
    (
        "<\uff5cfim\u2581begin\uff5c>",
        "prefix",
        "<\uff5cfim\u2581hole\uff5c>",
        "suffix",
        "<\uff5cfim\u2581end\uff5c>",
    ),
    ("\u2581<PRE>", "prefix", "\u2581<SUF>", "suffix", "\u2581<MID>"),
    ("[SUFFIX]", "suffix", "[PREFIX]", "prefix"),
)
"""Qwen, StarCoder, DeepSeek, Code Llama and Codestral."""
_INFILL_ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "\u2581<EOT>",
)


def _newest_question(messages: list[Message]) -> Message | None:
    """What the user has just sent, and so can still change. Clients put a result's pictures in a message after it."""
    match [message for message in messages if message.role not in ("system", "developer")][-2:]:
        case [Message(role="tool"), _]:
            return None
        case [*_, Message(role="user") as last]:
            return last
    return None


class PromptBuilder:
    def __init__(self, codec: TextCodec, finds_landmarks: bool = False) -> None:
        self._codec, self._finds_landmarks, self._has_said_hermes = codec, finds_landmarks, False
        self._pdfs = PdfCache()

    @cached_property
    def dialect(self) -> ChatFormat:
        return analyze_template(self._codec)

    @cached_property
    def _shapes(self) -> dict[bool, TemplateCapabilities]:
        """By whether a request has tools."""

        def render(messages: list[Json], tools: list[Json]) -> str:
            messages, variables = self.dialect.spelled(messages, tools)
            return self._codec.template.render(messages, variables=variables)

        return {each: TemplateCapabilities(render, each, self.dialect.knows_tools) for each in (False, True)}

    @cached_property
    def _escaper(self) -> ControlTokenEscaper:
        """DeepSeek's tokenizers do not mark the tokens that begin a turn as special, so the template is asked."""
        if not self._codec.has_chat_template:
            return ControlTokenEscaper(self._codec)
        between, tags = self._shapes[False].between_turns, self.dialect.reasoning
        for tag in (tags.opener, tags.closer) if tags else ():
            between = between.replace(tag.strip(), "")
        added = self._codec.added_tokens
        return ControlTokenEscaper(
            self._codec, {text for text in added if text.startswith(("<", "[")) and text in between}
        )

    def prompt(self, request: "Request", most: int) -> TokenizedPrompt:
        """A text that is far over `most` tokens is refused without reading it all."""
        if request.messages:
            return self._chat(request, most)
        if not isinstance(request.prompt, str):
            return TokenizedPrompt(list(request.prompt or ()))
        self._check_length([request.prompt, request.suffix or ""], most)
        if request.suffix:
            return self._infill(request.prompt, request.suffix, request.add_special_tokens is not False)
        return TokenizedPrompt(self._codec.encode(request.prompt, request.add_special_tokens is not False))

    def _check_length(self, texts: list[str], most: int) -> None:
        if (characters := sum(map(len, texts))) <= max(5 * most, 2 * _SLICE):
            return
        text, tokens = "".join(texts), 0
        for first in range(0, characters, _SLICE):
            # A cut can split a token into a few.
            tokens += len(self._codec.encode(text[first : first + _SLICE], False)) - 16
            if tokens > most:
                raise PromptTooLong(
                    f"The prompt has {characters:,} characters and over {tokens:,} tokens.",
                    tokens,
                    most,
                )

    def _infill(self, prefix: str, suffix: str, add_special_tokens: bool) -> TokenizedPrompt:
        added, escaper = self._codec.added_tokens, self._escaper
        texts = {"prefix": escaper.hide(prefix), "suffix": escaper.hide(suffix)}
        for layout in _INFILL:
            if all(part in added or part in texts for part in layout):
                tokens = escaper.encode("".join(texts.get(part, part) for part in layout), add_special_tokens)
                return TokenizedPrompt(tokens, tuple(added[end] for end in _INFILL_ENDS if end in added))
        raise RequestError("suffix is not supported by this model, which has no fill-in-the-middle tokens.")

    def _chat(self, request: "Request", most: int) -> TokenizedPrompt:
        dialect, messages = self.dialect, self._read(request)
        contents = [message["content"] for message in messages]
        self._check_length(contents, most)
        # A template says how to call a tool only if it lists one.
        tools = [
            tool.plain() for tool in [each for each in request.tools if not each.deferred] or request.tools
        ]
        tools = self._escaper.hide(tools)
        # Where there is an example, infc lists the tools itself.
        if tools and dialect.form and not dialect.example:
            tools = fitted_tools(tools, self._shapes[True])
        if (
            tools
            and dialect.spelling.writer == HERMES
            and not dialect.knows_tools
            and not self._has_said_hermes
        ):
            self._has_said_hermes = True
            logging.getLogger("infc").warning(
                "The chat template knows nothing of tools, so they are given in the Hermes form."
            )
        text = self._render(request, messages, tools, request.continue_final_message)
        if len(text) > sum(map(len, contents)) + 2 * _SLICE:
            self._check_length([text], most)
        asks_for_reasoning = (request.reasoning, request.reasoning_budget) != (None, None)
        is_read = bool(tools) or request.is_constrained or asks_for_reasoning or dialect.has_channels
        closing, in_reasoning, may_reason = (
            self._reasoning_after(text, request, contents[-1]) if is_read else ("", False, False)
        )
        tokens = self._escaper.encode(text + closing)
        landmarks: tuple[int, ...] = ()
        if self._finds_landmarks:
            finder = CheckpointFinder(
                text, closing, tokens, partial(self._render, request), self._escaper.encode
            )
            landmarks = finder.find(messages, tools, request.continue_final_message)
        return TokenizedPrompt(tokens, (), dialect if is_read else None, in_reasoning, may_reason, landmarks)

    def _read(self, request: "Request") -> list[Json]:
        """The messages with their contents as text."""
        messages, reader = request.messages or [], ContentReader(PdfReader(self._pdfs, request.tenant))
        for role in {message.role for message in messages}.difference(ROLES):
            self._check_role(role, self._shapes[bool(request.tools)])
        if request.continue_final_message and messages[-1].tool_calls:
            raise RequestError(
                "The final message has tool calls, so it cannot be continued. Send their results."
            )
        newest = _newest_question(messages)
        return [message.plain(partial(reader.text, is_new=message is newest)) for message in messages]

    def _check_role(self, role: str, shapes: TemplateCapabilities) -> None:
        """Many templates write any role that they are given, so one of a model's own must be named in its template."""
        source = f"{self._codec.template_source}{self._codec.tool_template_source}"
        is_named = f"'{role}'" in source or f'"{role}"' in source
        if not (is_named and shapes.written(say("user", "a"), say(role, "b"))):
            raise RequestError(
                f"Invalid request: there is no role {role[:40]!r}. Choose from {', '.join(ROLES)}."
            )

    def _with_tags_kept(self, message: Json) -> Json:
        """Templates cut an answer at the tag that ends reasoning, which is wrong where the answer only mentions it."""
        tags, text = self.dialect.reasoning, message["content"]
        if not (tags and message["role"] == "assistant" and tags.closer in text):
            return message
        before, _, after = text.partition(tags.closer)
        # Where the prompt opens the reasoning, an answer has only the closer. A mention follows a space or a quote.
        is_mention = tags.opener in before or before.endswith((" ", "`", "'", '"'))
        is_closed = not is_mention or after.startswith("\n\n")
        if (is_closed or text.lstrip().startswith(tags.opener)) and "reasoning" not in message:
            return message
        return message | {"content": self._escaper.disguise(text, tags.closer)}

    def _reasoning_after(self, text: str, request: "Request", last: str) -> tuple[str, bool, bool]:
        """What closes reasoning that is open and unwanted, then `in_reasoning` and `may_reason`."""
        is_continued, end = request.continue_final_message, text.rstrip()
        if not (tags := self.dialect.reasoning):
            return "", False, self.dialect.has_channels and not is_continued
        # The spelling of a control token in a message is only text.
        begun = last if is_continued and self.dialect.marked(tags.closer) == tags.closer else ""
        if end.endswith(tags.opener + tags.label.rstrip()) or begun.rfind(tags.opener) > begun.rfind(
            tags.closer
        ):
            if reasoning_budget(request) == 0:
                return "\n" * text.endswith("\n") + tags.closer + tags.gap, False, False
            return "", True, False
        return "", False, not (is_continued or end.endswith(tags.closer))

    def _render(
        self, request: "Request", messages: list[Json], tools: list[Json], is_continued: bool = False
    ) -> str:
        dialect, budget = self.dialect, reasoning_budget(request)
        variables = dialect.effort("none" if budget == 0 else None) | request.chat_template_kwargs
        if budget == 0 or request.reasoning is True:
            variables["enable_thinking"] = variables["thinking"] = budget != 0
        messages, variables = self._escaper.hide([messages, variables])
        earlier = len(messages) - is_continued
        messages[:earlier] = map(self._with_tags_kept, messages[:earlier])
        messages = fitted(dialect.with_manual(messages, tools), tools, self._shapes[bool(tools)])
        if is_continued:
            messages[-1]["content"] += (cut := secrets.token_hex(16))
        messages, listed = dialect.spelled(messages, tools)
        is_asked = not is_continued and request.add_generation_prompt is not False
        text = self._codec.template.render(messages, is_asked, variables | listed)
        if not is_continued:
            return text
        text, found, _ = text.partition(cut)
        if not found:
            raise RequestError("The chat template leaves out the final message, so it cannot be continued.")
        return text
