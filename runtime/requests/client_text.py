"""Helpers for the texts and the JSON in a request, which take them as clients really write them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice, pairwise
from typing import Any

from pydantic_core import from_json

from infc.errors import RequestError

TEXT_TYPES = "text", "input_text", "output_text", "reasoning_text", "summary_text"
_SURROGATES = re.compile(
    rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}|\xed[\xa0-\xbf][\x80-\xbf]",
    re.IGNORECASE,
)
"""An escaped backslash or a whole pair, in the group, or else half a pair: escaped, or encoded as if in UTF-8."""


def whole_characters(text: str) -> str:
    """Replaces half of a surrogate pair, as clients leave when they cut a text inside an emoji, by U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def joined(texts: Iterable[str]) -> str:
    """Joins texts. One that would run into the one before it starts a new line."""
    return "".join(
        "\n" * bool(before[-1:].strip() and text[0].strip()) + text
        for before, text in pairwise(["", *filter(None, texts)])
    )


def unique_name(name: str, uses: Counter[str]) -> str:
    """The name, with a number after it if `uses` has it already. The result is added to `uses`."""
    new = name
    while uses[new]:
        uses[name] += 1
        new = f"{name}_{uses[name]}"
    uses[new] += 1
    return new


def paragraphs(*texts: str, between: str = "\n\n") -> str:
    return between.join(filter(None, texts))


class UnknownNameError(RequestError):
    """An error whose message has a name from the request without quotes. The log has `without_name` instead."""

    def __init__(self, message: str, name: str = "{}") -> None:
        """`name` replaces the message's `{}`. `pickle` and `copy` pass only the finished message."""
        super().__init__(message.replace("{}", name))
        self.without_name = message.replace("{}", "...")


def parse_lenient_json(data: bytes | bytearray) -> Any:
    """Parses JSON in which half of a surrogate pair reads as U+FFFD. Any other fault raises ValueError."""
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        return from_json(_SURROGATES.sub(lambda found: found[1] or b"\\ufffd", data), allow_inf_nan=False)


def refuse_misspelled(fields: Any, names: Collection[str], others: Collection[str] = ()) -> Any:
    """Raises ValueError for an unknown key that is nearly one of the names. `others` are known keys too."""
    if isinstance(fields, dict):
        absent = [name for name in names if name not in fields]
        unknown = (key for key, value in fields.items() if value and key not in names and key not in others)
        for key in (str(key)[:40] for key in islice(unknown, 8)):
            if meant := get_close_matches(key.lower(), absent, 1, 0.8):
                raise ValueError(f"there is no key {key!r}. Write {meant[0]!r}")
    return fields
