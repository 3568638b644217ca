"""OpenAI's Chat Completions API."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import Field

from infc.errors import RequestError
from infc.runtime.requests.conversation import MOST_MESSAGES, CallDelta, Json, parts_of
from infc.runtime.requests.outputs import Completion, Delta
from infc.runtime.requests.request import Request
from infc.runtime.requests.text_parts import TEXT_TYPES, joined
from infc.runtime.server.api.handler import ChoicesHandler
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.fields.body import BodyModel
from infc.runtime.server.fields.parser import Api
from infc.runtime.server.tools.custom import InputDecoder
from infc.runtime.server.tools.definitions import ToolList


class _Asked(BodyModel):
    messages: list[Any] = Field(max_length=MOST_MESSAGES)
    tools: ToolList = Field(default_factory=list)
    functions: ToolList = Field(default_factory=list)
    function_call: str | Json | None = None


def chat_request(body: Json, desk: RequestBuilder) -> Request:
    asked = _Asked.parse(body)
    tools, choice = asked.tools, body.get("tool_choice")
    if asked.functions and tools:
        raise RequestError("Give either functions or tools.")
    if asked.function_call:
        if choice:
            raise RequestError("Give either function_call or tool_choice.")
        is_named = isinstance(choice := asked.function_call, dict)
        choice = {"type": "function", "function": choice} if is_named else choice
    desk.toolbox.declare(tools or asked.functions)
    request = desk.request(**desk.toolbox.fields(list(map(desk.toolbox.renamed, asked.messages)), choice))
    # The older answer has room for one call.
    return request.model_copy(update={"parallel_tool_calls": False}) if asked.functions else request


class ChatHandler(ChoicesHandler):
    api, id_prefix, chunk_kind = Api.CHAT, "chatcmpl-", "chat.completion.chunk"

    def __init__(self, body: Json, desk: RequestBuilder) -> None:
        super().__init__(body, desk)
        request = self.jobs[0].request
        self._silent = set(range(request.n))
        self._has_functions = bool(body.get("functions"))
        final = (request.messages or [])[-1]
        texts = (each["text"] for each in parts_of(final.content) if each["type"] in TEXT_TYPES)
        self._echo = joined(texts) if desk.presentation.echo and final.role == "assistant" else ""
        self._decoders: dict[int, InputDecoder | None] = {}
        """For each choice whose latest call is to a custom tool."""

    def requests(self, body: Json) -> Sequence[Request]:
        return [chat_request(body, self.desk)]

    def opening(self) -> Iterable[Json]:
        # OpenAI's stream helper needs to meet the choices in their order.
        delta = {"role": "assistant", "content": self._echo or None}
        first, *others = (
            self.chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            for index in sorted(self._silent)
        )
        return [first | self.token_ids("prompt_token_ids", self.jobs[0].prompt.tokens), *others]

    def events(self, prompt: int, delta: Delta) -> Iterable[Json]:
        said = _reasoning(delta.reasoning)
        if delta.text or delta.tool_calls:
            self._silent.discard(delta.choice)
        if delta.text or (delta.finish_reason and delta.choice in self._silent):
            said["content"] = delta.text
        logprobs = {"content": self.logprobs(delta.logprobs), "refusal": None} if delta.logprobs else None
        ids = self.token_ids("token_ids", delta.token_ids)
        # Some clients read only one call from a chunk, and some read nothing from the last.
        changes = [said] * bool(said or logprobs or ids)
        changes += [self._calls([self._call(delta.choice, each)]) for each in delta.tool_calls]
        for change in changes:
            yield self.chunk(
                {"index": delta.choice, "delta": change, "logprobs": logprobs, "finish_reason": None, **ids}
            )
            logprobs, ids = None, {}
        if delta.finish_reason:
            reason = self._reason(delta.finish_reason)
            yield self.chunk({"index": delta.choice, "delta": {}, "logprobs": None, "finish_reason": reason})

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        folded = Completion.fold(None, list(deltas[0]))
        choices = [self._choice(index, each) for index, each in enumerate(folded.choices or [folded])]
        ids = self.token_ids("prompt_token_ids", self.jobs[0].prompt.tokens)
        return self.envelope("chat.completion", choices) | self.totals() | ids

    def _choice(self, index: int, answer: Completion) -> Json:
        text = self._echo + answer.text
        message = {"role": "assistant", "content": text, "refusal": None} | _reasoning(answer.reasoning)
        if answer.tool_calls:
            calls = [self._opened(call.id, call.name, call.arguments)[0] for call in answer.tool_calls]
            message |= {"content": text or None} | self._calls(calls)
        logprobs = {"content": self.logprobs(answer.logprobs), "refusal": None} if answer.logprobs else None
        return {
            "index": index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": self._reason(answer.finish_reason),
        } | self.token_ids("token_ids", answer.token_ids)

    def _calls(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._has_functions else {"tool_calls": calls}

    def _reason(self, reason: str) -> str:
        return "function_call" if self._has_functions and reason == "tool_calls" else reason

    def _opened(self, id: str, name: str, arguments: str) -> tuple[Json, InputDecoder | None]:
        """A call with its arguments so far, and for a custom tool what decodes the rest of them."""
        tool = self.desk.toolbox[name]
        decoder = InputDecoder() if tool.kind == "custom" else None
        kind, fields = _grown(decoder, arguments)
        return {"id": id, "type": kind, kind: {"name": tool.name, **fields}}, decoder

    def _call(self, choice: int, piece: CallDelta) -> Json:
        if piece.id and piece.name:
            call, self._decoders[choice] = self._opened(piece.id, piece.name, piece.arguments)
        else:
            call = dict([_grown(self._decoders[choice], piece.arguments)])
        return {"index": piece.index, **call}


def _grown(decoder: InputDecoder | None, arguments: str) -> tuple[str, Json]:
    return (
        ("custom", {"input": decoder.feed(arguments)}) if decoder else ("function", {"arguments": arguments})
    )


def _reasoning(text: str | None) -> Json:
    """Clients know it by one name or the other."""
    return {"reasoning_content": text, "reasoning": text} if text else {}
