"""The one place where errors get a status, and each API's shape."""

import logging
import traceback
from dataclasses import dataclass

from aiohttp import web

from infc.errors import InfcError, PromptTooLong, QueueFull, RequestError
from infc.runtime.requests.conversation import Json

_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_KINDS = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class HttpError(RequestError):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(frozen=True)
class ApiError:
    status: int
    error: InfcError

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case HttpError():
                return cls(error.status, error)
            case QueueFull():
                return cls(429, error)
            case RequestError():
                return cls(400, error)
            case InfcError():
                return cls(503, error)
        # Its message may quote the request.
        place = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        logging.getLogger("infc").error("A request failed with %s.\n%s", type(error).__name__, place)
        return cls(500, InfcError("The server failed on this request. Its log has the details."))

    def for_openai(self) -> Json:
        code = (
            "context_length_exceeded"
            if isinstance(self.error, PromptTooLong)
            else getattr(self.error, "code", None) or _OPENAI_CODES.get(self.status)
        )
        kind = _OPENAI_KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self.error), "type": kind, "param": None, "code": code}}

    def for_anthropic(self) -> Json:
        message = str(self.error)
        if isinstance(self.error, PromptTooLong):
            # Agents look for these words, and then compact the conversation.
            message = f"prompt is too long: {self.error.tokens} tokens > {self.error.most} maximum. {message}"
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response(self, request: web.Request) -> web.Response:
        is_anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        response = web.json_response(
            self.for_anthropic() if is_anthropic else self.for_openai(), status=self.status
        )
        if self.status in (429, 503):
            response.headers["Retry-After"] = str(
                self.error.retry_seconds if isinstance(self.error, QueueFull) else 5
            )
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response
