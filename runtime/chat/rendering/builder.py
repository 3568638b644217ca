"""Turns a request's prompt into tokens: raw, filled in the middle, or through the chat template."""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile

from infc.errors import PromptTooLong, RequestError
from infc.runtime.chat.analysis.analyzer import analyze_template
from infc.runtime.chat.analysis.capabilities import TemplateCapabilities, probe_message
from infc.runtime.chat.chat_format import ChatFormat
from infc.runtime.chat.prompt import TokenizedPrompt, reasoning_budget
from infc.runtime.chat.rendering.content import ContentReader
from infc.runtime.chat.rendering.escaping import ControlTokenEscaper
from infc.runtime.chat.rendering.history import adapt_messages, count_leading_system
from infc.runtime.chat.rendering.pdf import PdfCache
from infc.runtime.chat.rendering.tool_schemas import adapt_tools
from infc.runtime.chat.response_template import HERMES
from infc.runtime.requests.conversation import ROLES, SYSTEM_ROLES, Json, Message
from infc.runtime.requests.request import Request
from infc.tokenizer.codec import TextCodec

_SLICE = 1 << 16
_DEEPSEEK = "<\uff5cfim\u2581{}\uff5c>"
_INFILL = (
    ("<|fim_prefix|>", "prefix", "<|fim_suffix|>", "suffix", "<|fim_middle|>"),
    ("<fim_prefix>", "prefix", "<fim_suffix>", "suffix", "<fim_middle>"),
    (_DEEPSEEK.format("begin"), "prefix", _DEEPSEEK.format("hole"), "suffix", _DEEPSEEK.format("end")),
    ("\u2581<PRE>", "prefix", "\u2581<SUF>", "suffix", "\u2581<MID>"),
    ("[SUFFIX]", "suffix", "[PREFIX]", "prefix"),
)
"""The layouts of a fill-in-the-middle prompt for Qwen, StarCoder, DeepSeek, Code Llama and Codestral."""
_INFILL_ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "\u2581<EOT>",
)
_MARK, _OTHER_MARK = secrets.token_hex(8), secrets.token_hex(8)
_USER: Json = {"role": "user", "content": _MARK}


def _newest_question(messages: list[Message]) -> Message | None:
    """The message that the user has just sent, and can still change. One that follows a result has its pictures."""
    match [message for message in messages if message.role not in SYSTEM_ROLES][-2:]:
        case [Message(role="tool"), _]:
            return None
        case [*_, Message(role="user") as last]:
            return last
    return None


class PromptBuilder:
    """Builds the prompts of one model. It analyses the chat template when the first conversation comes."""

    def __init__(self, codec: TextCodec, finds_checkpoints: bool = False) -> None:
        self._codec, self._finds_checkpoints, self._has_warned = codec, finds_checkpoints, False
        self._pdfs = PdfCache()

    @cached_property
    def chat_format(self) -> ChatFormat:
        return analyze_template(self._codec)

    @cached_property
    def _capabilities(self) -> dict[bool, TemplateCapabilities]:
        """The template's capabilities, by whether a request has tools."""
        return {each: TemplateCapabilities(self._codec, self.chat_format, each) for each in (False, True)}

    @cached_property
    def _escaper(self) -> ControlTokenEscaper:
        """The escaper, which also knows the added tokens between turns: DeepSeek's are not marked as special."""
        if not self._codec.has_chat_template:
            return ControlTokenEscaper(self._codec)
        between, tags = self._capabilities[False].between_turns, self.chat_format.reasoning
        for tag in (tags.opener, tags.closer) if tags else ():
            between = between.replace(tag.strip(), "")
        markers = {
            text for text in self._codec.added_tokens if text.startswith(("<", "[")) and text in between
        }
        return ControlTokenEscaper(self._codec, markers)

    def prompt(self, request: Request, max_tokens: int) -> TokenizedPrompt:
        """Builds a prompt. A text that is far over `max_tokens` is refused without tokenising it all."""
        if request.messages:
            return self._chat(request, max_tokens)
        if not isinstance(request.prompt, str):
            return TokenizedPrompt(list(request.prompt or ()))
        self._check_length([request.prompt, request.suffix or ""], max_tokens)
        if request.suffix:
            return self._infill(request.prompt, request.suffix, request.add_special_tokens is not False)
        return TokenizedPrompt(self._codec.encode(request.prompt, request.add_special_tokens is not False))

    def _check_length(self, texts: list[str], max_tokens: int) -> None:
        if (characters := sum(map(len, texts))) <= max(5 * max_tokens, 2 * _SLICE):
            return
        text, tokens = "".join(texts), 0
        for first in range(0, characters, _SLICE):
            # A cut can split a token into a few.
            tokens += len(self._codec.encode(text[first : first + _SLICE], False)) - 16
            if tokens > max_tokens:
                raise PromptTooLong(
                    f"The prompt has {characters:,} characters and over {tokens:,} tokens.",
                    tokens,
                    max_tokens,
                )

    def _infill(self, prefix: str, suffix: str, add_special_tokens: bool) -> TokenizedPrompt:
        added, escaper = self._codec.added_tokens, self._escaper
        texts = {"prefix": escaper.escape(prefix), "suffix": escaper.escape(suffix)}
        for layout in _INFILL:
            if all(part in added or part in texts for part in layout):
                tokens = escaper.encode("".join(texts.get(part, part) for part in layout), add_special_tokens)
                return TokenizedPrompt(tokens, tuple(added[end] for end in _INFILL_ENDS if end in added))
        raise RequestError("suffix is not supported by this model, which has no fill-in-the-middle tokens.")

    def _chat(self, request: Request, max_tokens: int) -> TokenizedPrompt:
        chat_format, messages = self.chat_format, self._read_messages(request)
        contents = [message["content"] for message in messages]
        self._check_length(contents, max_tokens)
        tools = self._tools(request)
        text = self._render(request, messages, tools, request.continue_final_message)
        if len(text) > sum(map(len, contents)) + 2 * _SLICE:
            self._check_length([text], max_tokens)
        asks_for_reasoning = (request.reasoning, request.reasoning_budget) != (None, None)
        is_parsed = bool(tools) or request.is_constrained or asks_for_reasoning or chat_format.has_channels
        closing, in_reasoning, may_reason = (
            self._reasoning_after(text, request, contents[-1]) if is_parsed else ("", False, False)
        )
        tokens = self._escaper.encode(text + closing)
        prompt = TokenizedPrompt(tokens, (), chat_format if is_parsed else None, in_reasoning, may_reason)
        if not self._finds_checkpoints:
            return prompt
        finder = _CheckpointFinder(
            text, closing, tokens, partial(self._render, request), self._escaper.encode
        )
        return replace(prompt, checkpoints=finder.find(messages, tools, request.continue_final_message))

    def _tools(self, request: Request) -> list[Json]:
        """The tools that the prompt lists. If all are deferred it has them all, or it would not say how to call one."""
        chat_format, listed = self.chat_format, [each for each in request.tools if not each.deferred]
        if not (tools := self._escaper.escape([each.for_template() for each in listed or request.tools])):
            return []
        if chat_format.message_format.writer == HERMES and not (chat_format.knows_tools or self._has_warned):
            self._has_warned = True
            logging.getLogger("infc").warning(
                "The chat template knows nothing of tools, so they are given in the Hermes form."
            )
        is_listed_by_template = chat_format.call_format and not chat_format.example
        return adapt_tools(tools, self._capabilities[True]) if is_listed_by_template else tools

    def _read_messages(self, request: Request) -> list[Json]:
        """The messages with their contents as text."""
        messages, reader = request.messages or [], ContentReader(self._pdfs, request.tenant)
        for role in {message.role for message in messages}.difference(ROLES):
            self._check_role(role, self._capabilities[bool(request.tools)])
        if request.continue_final_message and messages[-1].tool_calls:
            raise RequestError(
                "The final message has tool calls, so it cannot be continued. Send their results."
            )
        newest = _newest_question(messages)
        return [message.for_template(partial(reader.text, is_new=message is newest)) for message in messages]

    def _check_role(self, role: str, caps: TemplateCapabilities) -> None:
        """Refuses an unusual role unless the template names it, since many write any role that they are given."""
        source = f"{self._codec.template_source}{self._codec.tool_template_source}"
        is_named = f"'{role}'" in source or f'"{role}"' in source
        if not (is_named and caps.render_fully(probe_message("user", "a"), probe_message(role, "b"))):
            raise RequestError(
                f"Invalid request: there is no role {role[:40]!r}. Choose from {', '.join(ROLES)}."
            )

    def _with_tags_kept(self, message: Json) -> Json:
        """Escapes the closer of reasoning where an answer only mentions it, or templates would cut it there."""
        tags, text = self.chat_format.reasoning, message["content"]
        if not (tags and message["role"] == "assistant" and tags.closer in text):
            return message
        before, _, after = text.partition(tags.closer)
        # Where the prompt opens the reasoning, an answer has only the closer. A mention follows a space or a quote.
        is_mention = tags.opener in before or before.endswith((" ", "`", "'", '"'))
        is_closed = not is_mention or after.startswith("\n\n")
        if (is_closed or text.lstrip().startswith(tags.opener)) and "reasoning" not in message:
            return message
        return message | {"content": self._escaper.escape_tag(text, tags.closer)}

    def _reasoning_after(self, text: str, request: Request, last: str) -> tuple[str, bool, bool]:
        """The text to add that closes open and unwanted reasoning, then `in_reasoning` and `may_reason`."""
        is_continued, end = request.continue_final_message, text.rstrip()
        if not (tags := self.chat_format.reasoning):
            return "", False, self.chat_format.has_channels and not is_continued
        # The spelling of a control token in a message is only text.
        begun = last if is_continued and self.chat_format.marked(tags.closer) == tags.closer else ""
        is_opened = end.endswith(tags.opener + tags.label.rstrip())
        if is_opened or begun.rfind(tags.opener) > begun.rfind(tags.closer):
            if reasoning_budget(request) == 0:
                return "\n" * text.endswith("\n") + tags.closer + tags.gap, False, False
            return "", True, False
        return "", False, not (is_continued or end.endswith(tags.closer))

    def _render(
        self, request: Request, messages: list[Json], tools: list[Json], is_continued: bool = False
    ) -> str:
        chat_format, budget = self.chat_format, reasoning_budget(request)
        variables = chat_format.effort("none" if budget == 0 else None) | request.chat_template_kwargs
        if budget == 0 or request.reasoning is True:
            variables["enable_thinking"] = variables["thinking"] = budget != 0
        messages, variables = self._escaper.escape([messages, variables])
        earlier = len(messages) - is_continued
        messages[:earlier] = map(self._with_tags_kept, messages[:earlier])
        messages = chat_format.with_tool_prompt(messages, tools)
        messages = adapt_messages(messages, bool(tools), self._capabilities[bool(tools)])
        if is_continued:
            messages[-1]["content"] += (cut := secrets.token_hex(16))
        messages, listed = chat_format.template_inputs(messages, tools)
        add_generation_prompt = not is_continued and request.add_generation_prompt is not False
        text = self._codec.template.render(messages, add_generation_prompt, variables | listed)
        if not is_continued:
            return text
        text, found, _ = text.partition(cut)
        if not found:
            raise RequestError("The chat template leaves out the final message, so it cannot be continued.")
        return text


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common beginning."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(place for place in range(length) if first[place] != second[place])


@dataclass(frozen=True)
class _CheckpointFinder:
    """Finds a chat prompt's checkpoints: the places up to which a later prompt is likely to be the same.

    A template does not say where a message begins, so short conversations with a mark for a message's text show it.
    A count leaves out the tokens that end the message before, and so is early by a few.
    """

    text: str
    """What the template wrote."""
    closing: str
    """What infc added to it."""
    tokens: list[int]
    render: Callable[[list[Json], list[Json]], str]
    """Turns messages and tools into a prompt's text."""
    encode: Callable[[str], list[int]]

    def find(self, messages: list[Json], tools: list[Json], is_continued: bool) -> tuple[int, ...]:
        """The checkpoints, as counts of tokens. A place that the template does not show is left out."""
        counts = set()
        with suppress(RequestError):
            counts.add(self._after_system(messages, tools))
        with suppress(RequestError):
            counts.add(self._before_last_header(messages, tools, is_continued))
        return tuple(sorted(count for count in counts if count > 0))

    def _after_system(self, messages: list[Json], tools: list[Json]) -> int:
        system = messages[: count_leading_system(messages)]
        if not (system or tools):
            return 0
        before, found, _ = self.render([*system, _USER], tools).partition(_MARK)
        brief = self.render([{"role": "system", "content": _OTHER_MARK}, _USER], [])
        header = brief.partition(_MARK)[0].rpartition(_OTHER_MARK)[2]
        before = before[: len(before) - _common_length(header[::-1], before[::-1])]
        is_prefix = found and self.text.startswith(before)
        return _common_length(self.encode(before), self.tokens) if is_prefix else 0

    def _before_last_header(self, messages: list[Json], tools: list[Json], is_continued: bool) -> int:
        if not (complete := messages[:-1] if is_continued else messages):
            return 0
        # What follows a tool's result can depend on its call.
        results = len(list(takewhile(lambda each: each["role"] == "tool", reversed(complete))))
        turn = [*complete[-results - 1 : -1], complete[-1] | {"content": _MARK}]
        last = [{"role": "user", "content": _OTHER_MARK}, *turn] if results else [_USER]
        _, found, header = self.render(last, []).rpartition(_MARK)
        text = self.render(complete, tools) if is_continued else self.text
        if not (found and text.endswith(header)):
            return 0
        rest = self.encode(self.text[_common_length(text.removesuffix(header), self.text) :] + self.closing)
        count = len(self.tokens) - len(rest)
        # A token may lie across the cut.
        return count - (self.tokens[count:] != rest)
