"""What a client is told of an error, in OpenAI's or Anthropic's format, and what the log may say of it.

The log never has a request's text. So a message may show that text only in quotes, after a colon, or as the name of
an `UnknownNameError`, and the log keeps what comes before. A test holds every message to this rule.
"""

import logging
import re
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from aiohttp import web
from pydantic import ValidationError

from infc.errors import InfcError, PromptTooLong, QueueFull, RequestError
from infc.runtime.requests.client_text import UnknownNameError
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
_OWN_WORDS = re.compile(r"""((?:Invalid request: )?(?:[^:'"]|(?<=\w)')*)(['"]?)""")
_MAX_LENGTH = 400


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
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {message}"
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


class LoggedError(NamedTuple):
    kind: str
    cause: str


def redact(error: BaseException) -> LoggedError:
    return LoggedError(type(error).__name__, _cause(error)[:_MAX_LENGTH])


def own_words(message: str) -> str:
    """The message up to its first colon or opening quote."""
    words, quote = _OWN_WORDS.findall(message[:_MAX_LENGTH])[0]
    return words + "..." * bool(quote)


def _cause(error: BaseException) -> str:
    if not isinstance(error, RequestError):
        # A fault of the engine never quotes a request. The message of a bug may have anything in it.
        return str(error) if isinstance(error, InfcError) else "..."
    origin: BaseException | None = error
    while isinstance(origin, RequestError):
        origin = origin.__context__
    if isinstance(origin, ValidationError):
        return "; ".join(_findings(origin))
    return error.without_name if isinstance(error, UnknownNameError) else own_words(str(error))


def _findings(invalid: ValidationError) -> Iterator[str]:
    for finding in invalid.errors(include_url=False, include_input=False)[:4]:
        # Deeper names may be the request's own, as the keys of an object are.
        field = finding["loc"][: finding["type"] != "extra_forbidden"]
        inner = finding.get("ctx", {}).get("error")
        yield ": ".join(
            [*map(str, field), own_words(str(inner)) if type(inner) is ValueError else finding["type"]]
        )
