"""The state of one HTTP request, and its line in the access log. That line never has a user's text."""

import asyncio
import json
import re
import time
import uuid
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field

from infc.errors import InfcError
from infc.runtime.server.accounts.keys import Account
from infc.runtime.server.accounts.quotas import Reservation
from infc.runtime.server.http.response_writer import ResponseWriter
from infc.runtime.server.monitoring.redaction import LoggedError
from infc.runtime.timeouts import Timeout

CLIENT_CLOSED_REQUEST = 499


def printable(name: str) -> str:
    return re.sub(r"[^\w./-]", "?", name[:40], flags=re.ASCII)


@dataclass(eq=False)
class RequestContext:
    """What the middleware and the endpoint both know of a request. `CONTEXT` has that of the running task."""

    route: str
    needs_key: bool
    id: str = field(default_factory=lambda: f"req_{uuid.uuid4().hex[:16]}")
    start_time: float = field(default_factory=time.monotonic)
    account: Account | None = None
    secret: str = field(default="", repr=False)
    memory: Reservation = field(init=False)
    cancel_scope: asyncio.Timeout = field(init=False)
    """The endpoint runs within it, so that it can be interrupted wherever it waits."""
    interruption: InfcError | None = None
    upload: Timeout | None = None
    """The time limit for the body, while that is being read."""
    ignored_tools: Collection[str] = ()
    writer: ResponseWriter | None = None
    error: LoggedError | None = None

    def interrupt(self, error: InfcError) -> None:
        if self.interruption:
            return
        self.interruption = error
        if self.writer:
            self.writer.fail(error)
        # A stream has sent its status, so it ends with an error event.
        if not (self.writer and self.writer.handler.options.stream):
            self.cancel_scope.reschedule(0)

    def log_line(self, status: int) -> str:
        fields: dict[str, object] = {"status": status, "route": self.route, "id": self.id}
        if self.account:
            fields["key"] = self.account.label
        if self.writer and (status in (200, CLIENT_CLOSED_REQUEST) or self.writer.error):
            fields |= _generation_fields(self.writer)
        if self.ignored_tools:
            fields["ignored_tools"] = ",".join(sorted(map(printable, self.ignored_tools))[:8])
        if error := (self.writer and self.writer.error) or self.error:
            fields["error"], fields["cause"] = error.kind, json.dumps(error.cause)
        fields["ms"] = round(1000 * (time.monotonic() - self.start_time))
        return " ".join(f"{name}={value}" for name, value in fields.items())


CONTEXT: ContextVar[RequestContext] = ContextVar("context")


def _generation_fields(writer: ResponseWriter) -> dict[str, object]:
    handler = writer.handler
    usage, timings, state = handler.usage(), handler.timings(), handler.states[0]
    fields: dict[str, object] = {"prompt": usage.prompt_tokens, "cached": usage.cached_tokens}
    if state.request.messages and usage.cached_tokens:
        tokens, ends = state.prompt.tokens, handler.codec.stop_tokens
        turn, turns = (1 + sum(map(each.count, ends)) for each in (tokens[: usage.cached_tokens], tokens))
        fields["left_cache_in_turn"] = f"{turn}/{turns}"
    fields |= {"answer": usage.completion_tokens, "end": "error" if writer.error else writer.finish_reason}
    return fields | {name: round(timings[name]) for name in ("queue_ms", "first_token_ms")}
