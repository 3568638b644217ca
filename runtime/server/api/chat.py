"""OpenAI's Chat Completions API."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import Field

from infc.errors import RequestError
from infc.runtime.requests.client_text import TEXT_TYPES, joined
from infc.runtime.requests.conversation import MAX_MESSAGES, CallDelta, Json, ToolCall, parts_of
from infc.runtime.requests.outputs import Completion, Delta
from infc.runtime.requests.request import Request
from infc.runtime.server.api.handler import ChoicesHandler
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.fields.parser import Api, BodyModel
from infc.runtime.server.tools.definitions import InputDecoder, ToolList


class _ChatRequest(BodyModel):
    messages: list[Any] = Field(max_length=MAX_MESSAGES)
    tools: ToolList = Field(default_factory=list)
    functions: ToolList = Field(default_factory=list)
    function_call: str | Json | None = None


def chat_request(body: Json, builder: RequestBuilder) -> Request:
    parsed = _ChatRequest.parse(body)
    tools, choice = parsed.tools, body.get("tool_choice")
    if parsed.functions and tools:
        raise RequestError("Give either functions or tools.")
    if parsed.function_call:
        if choice:
            raise RequestError("Give either function_call or tool_choice.")
        is_named = isinstance(choice := parsed.function_call, dict)
        choice = {"type": "function", "function": choice} if is_named else choice
    builder.tools.declare(tools or parsed.functions)
    request = builder.build_chat(list(map(builder.tools.renamed, parsed.messages)), choice)
    # The older answer has room for one call.
    return request.model_copy(update={"parallel_tool_calls": False}) if parsed.functions else request


class ChatHandler(ChoicesHandler):
    api, id_prefix, chunk_type = Api.CHAT, "chatcmpl-", "chat.completion.chunk"

    def __init__(self, body: Json, builder: RequestBuilder) -> None:
        super().__init__(body, builder)
        self._without_content = set(range(self.num_choices))
        self._has_functions = bool(body.get("functions"))
        final = (self.states[0].request.messages or [])[-1]
        texts = (each["text"] for each in parts_of(final.content) if each["type"] in TEXT_TYPES)
        self._echo = joined(texts) if self.options.echo and final.role == "assistant" else ""
        self._decoders: dict[int, InputDecoder | None] = {}
        """The decoder of each choice whose latest call is to a custom tool."""

    def parse(self, body: Json) -> Sequence[Request]:
        return [chat_request(body, self.builder)]

    def start_events(self) -> Iterable[Json]:
        # OpenAI's stream helper needs to meet the choices in their order.
        delta = {"role": "assistant", "content": self._echo or None}
        first, *others = (self._chunk(index, delta) for index in range(self.num_choices))
        return [first | self.token_ids("prompt_token_ids", self.states[0].prompt.tokens), *others]

    def _chunk(self, index: int, delta: Json, **fields: Any) -> Json:
        return self.chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **fields})

    def delta_events(self, prompt: int, delta: Delta) -> Iterable[Json]:
        message = _reasoning(delta.reasoning)
        if delta.text or delta.tool_calls:
            self._without_content.discard(delta.choice)
        if delta.text or (delta.finish_reason and delta.choice in self._without_content):
            message["content"] = delta.text
        extras = self._token_fields(delta)
        # Some clients read only one call from a chunk, and some read nothing from the last.
        changes = [message] * bool(message or delta.logprobs or self.options.with_token_ids)
        for piece in delta.tool_calls:
            changes.append(self._calls_field([{"index": piece.index, **self._call(delta.choice, piece)}]))
        for change in changes:
            yield self._chunk(delta.choice, change, **extras)
            extras = {}
        if delta.finish_reason:
            yield self._chunk(delta.choice, {}, finish_reason=self._finish_reason(delta.finish_reason))

    def full_response(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        folded = Completion.fold(None, list(deltas[0]))
        choices = [self._choice(index, each) for index, each in enumerate(folded.choices or [folded])]
        ids = self.token_ids("prompt_token_ids", self.states[0].prompt.tokens)
        return self.envelope("chat.completion", choices) | self.totals() | ids

    def _choice(self, index: int, answer: Completion) -> Json:
        text = self._echo + answer.text
        message = {"role": "assistant", "content": text, "refusal": None} | _reasoning(answer.reasoning)
        if answer.tool_calls:
            calls = [self._call(index, call) for call in answer.tool_calls]
            message |= {"content": text or None} | self._calls_field(calls)
        reason = self._finish_reason(answer.finish_reason)
        return {"index": index, "message": message, "finish_reason": reason} | self._token_fields(answer)

    def _token_fields(self, output: Delta | Completion) -> Json:
        logprobs = {"content": self.logprobs(output.logprobs), "refusal": None} if output.logprobs else None
        return {"logprobs": logprobs} | self.token_ids("token_ids", output.token_ids)

    def _calls_field(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._has_functions else {"tool_calls": calls}

    def _finish_reason(self, reason: str) -> str:
        return "function_call" if self._has_functions and reason == "tool_calls" else reason

    def _call(self, choice: int, piece: CallDelta | ToolCall) -> Json:
        """A whole call, or the next piece of a choice's latest one."""
        call: Json = {}
        if piece.id and piece.name:
            tool = self.builder.tools[piece.name]
            self._decoders[choice] = InputDecoder() if tool.kind == "custom" else None
            call = {"name": tool.name}
        decoder = self._decoders[choice]
        call |= {"input": decoder.feed(piece.arguments)} if decoder else {"arguments": piece.arguments}
        kind = "custom" if decoder else "function"
        return {"id": piece.id, "type": kind, kind: call} if piece.id else {kind: call}


def _reasoning(text: str | None) -> Json:
    """The fields for reasoning, which clients know by one name or the other."""
    return {"reasoning_content": text, "reasoning": text} if text else {}
