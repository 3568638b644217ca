"""What is known of one HTTP request, and its line in the log. That line never has a user's text."""

import asyncio
import json
import re
import time
import uuid
from dataclasses import dataclass, field

from infc.errors import InfcError
from infc.runtime.server.accounts.keys import Account
from infc.runtime.server.accounts.quotas import Reservation
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.http.response_writer import ResponseWriter
from infc.runtime.timeouts import Timeout


def printable(name: str) -> str:
    return re.sub(r"[^\w./-]", "?", name[:40], flags=re.ASCII)


@dataclass(eq=False)
class RequestContext:
    route: str
    id: str = field(default_factory=lambda: f"req_{uuid.uuid4().hex[:16]}")
    began: float = field(default_factory=time.monotonic)
    account: Account | None = None
    secret: str = field(default="", repr=False)
    memory: Reservation = field(init=False)
    scope: asyncio.Timeout = field(init=False)
    """The handler runs within it, so that it can be interrupted wherever it waits."""
    interruption: InfcError | None = None
    upload: Timeout | None = None
    """While its body is being read."""
    desk: RequestBuilder | None = None
    exchange: ResponseWriter | None = None
    error: tuple[str, str] | None = None
    """Its kind and its cause. Its message may quote the request."""

    def interrupt(self, error: InfcError) -> None:
        if self.interruption:
            return
        self.interruption = error
        if self.exchange:
            self.exchange.fail(error)
        # A stream has sent its status, so it ends with an error event.
        if not (self.exchange and self.exchange.reply.streamed):
            self.scope.reschedule(0)

    def line(self, status: int) -> str:
        fields: dict[str, object] = {"status": status, "route": self.route, "id": self.id}
        if self.account:
            fields["key"] = self.account.label
        if self.exchange and (status in (200, 499) or self.exchange.outcome == "error"):
            fields |= _work(self.exchange)
        if self.desk and self.desk.ignored_tools:
            fields["ignored_tools"] = ",".join(sorted(map(printable, self.desk.ignored_tools))[:8])
        if error := (self.exchange and self.exchange.error) or self.error:
            fields["error"], fields["cause"] = error[0], json.dumps(error[1])
        fields["ms"] = round(1000 * (time.monotonic() - self.began))
        return " ".join(f"{name}={value}" for name, value in fields.items())


def _work(exchange: ResponseWriter) -> dict[str, object]:
    reply = exchange.reply
    usage, timings, job = reply.usage(), reply.timings(), reply.jobs[0]
    fields: dict[str, object] = {"prompt": usage.prompt_tokens, "cached": usage.cached_tokens}
    if job.request.messages and usage.cached_tokens:
        tokens, ends = job.prompt.tokens, reply.desk.setting.model.stop_tokens
        turn, turns = (1 + sum(map(each.count, ends)) for each in (tokens[: usage.cached_tokens], tokens))
        fields["left_cache_in_turn"] = f"{turn}/{turns}"
    fields |= {"answer": usage.completion_tokens, "end": exchange.outcome}
    return fields | {name: round(timings[name]) for name in ("queue_ms", "first_token_ms")}
