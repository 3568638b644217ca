"""Says in the log why a request failed, without any of the request's text.

An error's message may show that text only in quotes, after a colon, or as the name of an `UnknownNameError`. The
log keeps what comes before. A test holds every message that a request can cause to this rule.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import ValidationError

from infc.errors import InfcError, RequestError
from infc.runtime.requests.json_input import UnknownNameError

_OWN_WORDS = re.compile(r"""((?:Invalid request: )?(?:[^:'"]|(?<=\w)')*)(['"]?)""")
_MAX_LENGTH = 400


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
