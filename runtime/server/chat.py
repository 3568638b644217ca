"""OpenAI's Chat Completions API."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import Field

from infc.errors import RequestError
from infc.runtime.chat.conversation import MOST_TOOLS, CallDelta, Json
from infc.runtime.requests import Completion, Delta, Request
from infc.runtime.server.bodies import Body
from infc.runtime.server.desk import Desk, Effort
from infc.runtime.server.reply import ChoicesReply


class _Asked(Body):
    messages: list[Any]
    tools: list[Json] = Field(default_factory=list, max_length=MOST_TOOLS, fail_fast=True)
    max_completion_tokens: int | None = None
    reasoning_effort: str | None = None
    reasoning: Effort = Field(default_factory=Effort)
    modalities: list[str] = Field(default_factory=list)


def chat_request(body: Json, desk: Desk) -> Request:
    asked = _Asked.parse(body)
    if body.get("audio") or set(asked.modalities) - {"text"}:
        raise RequestError("Audio and image output are not supported, only text.")
    if body.get("functions"):
        raise RequestError("functions is not supported. Give them as tools.")
    effort = Effort(effort=asked.reasoning_effort or asked.reasoning.effort)
    request = desk.request(
        body,
        messages=asked.messages,
        tools=desk.functions(asked.tools),
        max_tokens=asked.max_completion_tokens,
        reasoning=effort.is_on,
        **{name: body.get(name) for name in ("tool_choice", "parallel_tool_calls", "continue_final_message")},
    )
    return effort.applied(request, desk)


class Chat(ChoicesReply):
    id_prefix, chunk_kind = "chatcmpl-", "chat.completion.chunk"

    def __init__(self, body: Json, desk: Desk) -> None:
        super().__init__(body, desk)
        self._silent = set(range(self.jobs[0].request.n))

    def requests(self, body: Json) -> Sequence[Request]:
        return [chat_request(body, self.desk)]

    def opening(self) -> Iterable[Json]:
        # OpenAI's stream helper needs to meet the choices in their order.
        role = {"delta": {"role": "assistant", "content": None}, "logprobs": None, "finish_reason": None}
        return [self.chunk({"index": index} | role) for index in sorted(self._silent)]

    def events(self, prompt: int, delta: Delta) -> Iterable[Json]:
        said = _reasoning(delta.reasoning)
        if delta.text or delta.tool_calls:
            self._silent.discard(delta.choice)
        if delta.text or (delta.finish_reason and delta.choice in self._silent):
            said["content"] = delta.text
        logprobs = {"content": self.logprobs(delta.logprobs), "refusal": None} if delta.logprobs else None
        # Some clients read only one call from a chunk, and some read nothing from the last.
        changes = [said] * bool(said or logprobs) + [
            {"tool_calls": [_call(each)]} for each in delta.tool_calls
        ]
        for change in changes:
            yield self.chunk(
                {"index": delta.choice, "delta": change, "logprobs": logprobs, "finish_reason": None}
            )
            logprobs = None
        if reason := delta.finish_reason:
            yield self.chunk({"index": delta.choice, "delta": {}, "logprobs": None, "finish_reason": reason})

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        folded = Completion.fold(None, list(deltas[0]))
        choices = [self._choice(index, each) for index, each in enumerate(folded.choices or [folded])]
        return self.envelope("chat.completion", choices) | self.totals()

    def _choice(self, index: int, answer: Completion) -> Json:
        message = {"role": "assistant", "content": answer.text, "refusal": None} | _reasoning(
            answer.reasoning
        )
        if answer.tool_calls:
            message["content"] = answer.text or None
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in answer.tool_calls
            ]
        logprobs = {"content": self.logprobs(answer.logprobs), "refusal": None} if answer.logprobs else None
        return {
            "index": index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": answer.finish_reason,
        }


def _reasoning(text: str | None) -> Json:
    """Clients know it by one name or the other."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _call(piece: CallDelta) -> Json:
    if piece.id is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": piece.id, "type": "function", "function": function}
