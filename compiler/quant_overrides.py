"""`--quant-override PATTERN=FORMAT`, which chooses the formats of matrices by their names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from infc.errors import InfcError
from infc.formats.weights import QUANT_TARGETS

QuantOverrides = str | Sequence[str] | Mapping[str, str]
_NAMES_SHOWN = 8
_VIEW_SUFFIX = re.compile(r"(\.T)?(\[\d+:\d+\])*$")
"""The suffix that names a transposed or sliced view of a tensor."""


def as_rules(given: QuantOverrides | None) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        return tuple(f"{pattern}={format}" for pattern, format in given.items())
    return (given,) if isinstance(given, str) else tuple(given or ())


def parse_rule(rule: str) -> tuple[str, str]:
    pattern, _, format = (part.strip() for part in str(rule).rpartition("="))
    if not pattern:
        raise InfcError(f"--quant-override takes PATTERN=FORMAT, like down_proj=q6_k, not {rule!r}.")
    if format.lower() not in QUANT_TARGETS:
        raise InfcError(
            f"Unknown format in --quant-override {rule!r}. Choose from {', '.join(QUANT_TARGETS)}."
        )
    return pattern, format.lower()


def overridden(rules: Iterable[str], names: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The format of each matrix that a rule matches by one of its names. The last rule wins."""
    formats: dict[str, str] = {}
    for pattern, format in map(parse_rule, rules):
        pattern = _VIEW_SUFFIX.sub("", pattern) or pattern
        # GGUF's output.weight is a whole name, and also part of every attn_output.weight.
        matched = [tensor for tensor, own in names.items() if pattern in own] or [
            tensor
            for tensor, own in names.items()
            if any(pattern in name or fnmatchcase(name, f"*{pattern}*") for name in own)
        ]
        if not matched:
            stored = [own[-1] for own in names.values()]
            shown = dict.fromkeys(
                [*get_close_matches(pattern, stored, 2), *stored[:_NAMES_SHOWN], stored[-1]]
            )
            raise InfcError(
                f"--quant-override {pattern!r} matches none of the model's {len(names)} matrices. Use a part of a "
                f"name such as {', '.join(shown)}. A tied head has the embedding's name."
            )
        formats |= dict.fromkeys(matched, format)
    return formats
