"""Parses and prints sizes in bytes, such as 20GB."""

import re

from infc.errors import InfcError

GB = 2**30
"""A binary gigabyte, as the memory of graphics cards is counted."""
_UNITS = {"k": 2**10, "m": 2**20, "g": GB, "t": 2**40}


def parse_size(text: str, minimum: int = 1) -> int:
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([kmgt])(?:i?b)?|0", text.strip().lower())
    size = int(float(found[1]) * _UNITS[found[2]]) if found and found[1] else 0
    if not found or size < minimum:
        raise InfcError(f"{text!r} is not a size. Write it like 20GB or 512MB.")
    return size


def format_size(size: float) -> str:
    unit = "g" if size >= GB else "m" if size >= 2**20 else "k"
    return f"{size / _UNITS[unit]:.1f} {unit.upper()}B"
