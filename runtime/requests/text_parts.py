"""Helpers for the texts in a conversation."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

TEXT_TYPES = "text", "input_text", "output_text", "reasoning_text", "summary_text"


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
