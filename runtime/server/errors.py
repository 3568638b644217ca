"""Gives each error its HTTP status, and its JSON body in OpenAI's or Anthropic's format."""

import logging
import traceback

from aiohttp import web

from infc.errors import InfcError, PromptTooLong, QueueFull, RequestError
from infc.runtime.requests.conversation import Json

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class HttpError(RequestError):
    """An error with a status of its own, and perhaps a `code` for OpenAI's clients."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def public_error(error: Exception) -> InfcError:
    """The error to show the client. A bug is logged without its message, which may quote the request."""
    if isinstance(error, InfcError):
        return error
    place = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logging.getLogger("infc").error("A request failed with %s.\n%s", type(error).__name__, place)
    return HttpError(500, "The server failed on this request. Its log has the details.")


def status_of(error: InfcError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return 429 if isinstance(error, QueueFull) else 400 if isinstance(error, RequestError) else 503


def openai_error(error: InfcError) -> Json:
    status = status_of(error)
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else getattr(error, "code", None)
    kind, code = _OPENAI_TYPES.get(status, "invalid_request_error"), code or _OPENAI_CODES.get(status)
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def anthropic_error(error: InfcError) -> Json:
    message = str(error)
    if isinstance(error, PromptTooLong):
        # Agents look for these words, and then compact the conversation.
        message = f"prompt is too long: {error.tokens} tokens > {error.most} maximum. {message}"
    kind = _ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(request: web.Request, error: InfcError) -> web.Response:
    is_anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
    body = anthropic_error(error) if is_anthropic else openai_error(error)
    response = web.json_response(body, status=status_of(error))
    if response.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_seconds if isinstance(error, QueueFull) else 5)
    if response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
