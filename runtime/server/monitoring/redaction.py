"""Says in the log why a request failed, without any of its text.

A refusal's message may quote the request. So the log keeps only the phrases that are written in infc's own source,
and the names and counts between them. All the rest becomes "...".
"""

import re
import sys
import traceback
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

from pydantic import ValidationError

from infc.errors import InfcError, RequestError

_READERS = "infc.runtime.server.", "infc.runtime.chat."
"""The packages whose tables and helpers make messages that others raise."""
_LEAST_PHRASE, _MOST_NAMES, _LONGEST = 8, 3, 400


def cause_of(error: BaseException) -> str:
    message = str(error)[:_LONGEST]
    if isinstance(error, InfcError) and not isinstance(error, RequestError):
        return message
    if isinstance(invalid := error.__context__, ValidationError):
        return "; ".join(_findings(invalid))[:_LONGEST]
    raisers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [name for name in list(sys.modules) if name.startswith(_READERS)]
    return _redacted(
        message, list(map(_vocabulary, modules + [name for name in raisers if name.startswith("infc.")]))
    )


def _findings(invalid: ValidationError) -> Iterator[str]:
    for finding in invalid.errors(include_url=False, include_input=False)[:4]:
        # Deeper names may be the request's own, as the keys of an object are.
        place = finding["loc"][: finding["type"] != "extra_forbidden"]
        inner = finding.get("ctx", {}).get("error")
        yield ": ".join(
            [*map(str, place), cause_of(inner) if isinstance(inner, ValueError) else finding["type"]]
        )


@cache
def _vocabulary(module: str) -> tuple[set[str], set[str]]:
    """The phrases among its strings, and their words."""
    loader: Any = sys.modules[module].__loader__
    strings = set(_strings(loader.get_code(module)))
    phrases = {each for each in strings if " " in each and len(each) >= _LEAST_PHRASE}
    return phrases, {word for each in strings for word in re.findall(r"[\w-]+", each)}


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for each in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings(each)


def _redacted(message: str, vocabularies: list[tuple[set[str], set[str]]]) -> str:
    def is_known(gap: str) -> bool:
        """What is quoted never is, since quotes are in no word."""
        words = re.findall(r"\d+(?:[,.]\d+)*|[^\s.,:]+", gap)
        return len(words) <= _MOST_NAMES and all(
            re.fullmatch(r"[\d,.]{1,12}", word) or any(word in own for _, own in vocabularies)
            for word in words
        )

    found = sorted({each for phrases, _ in vocabularies for each in phrases if each in message}, key=len)
    parts = re.split(f"({'|'.join(map(re.escape, reversed(found)))})", message) if found else [message]
    return "".join(part if index % 2 or is_known(part) else "..." for index, part in enumerate(parts))
