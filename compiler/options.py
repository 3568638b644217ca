"""The checks on a build's options that need no model, and so no slow imports."""

from collections.abc import Sequence

from infc.artifact.formats import FORMATS
from infc.artifact.pages import CACHE_FORMATS
from infc.errors import InfcError
from infc.runtime.devices.discovery import cards_here
from infc.targets.catalog import Slot, cards, parse_targets

LONGEST_CONTEXT = 1 << 24
"""Positions are computed in fp32, which is exact up to here."""


def check_options(quant: str | None, kv: str, weights: str, max_context: int | None) -> None:
    for flag, value, known in (
        ("--quant", quant, [None, *FORMATS]),
        ("--kv", kv, CACHE_FORMATS),
        ("--weights", weights, ["copy", "random"]),
    ):
        if value not in known:
            raise InfcError(f"Unknown {flag} {value!r}. Choose from {', '.join(filter(None, known))}.")
    if max_context is not None and not 2 <= max_context <= LONGEST_CONTEXT:
        raise InfcError(f"--max-context must be between 2 and {LONGEST_CONTEXT:,}, not {max_context}.")


def resolve_targets(target: str | Sequence[str]) -> tuple[Slot, ...]:
    text = target if isinstance(target, str) else ",".join(target)
    if text.strip().lower() != "auto":
        return parse_targets(text)
    slots = []
    for found in cards_here():
        alike = [card for card in cards().values() if card.capability == found.capability]
        if not alike:
            raise InfcError(
                f"No target has the architecture of this machine's {found}. "
                "Name one with --target; `infc targets` lists them."
            )
        nearest = min(alike, key=lambda card: abs(card.multiprocessors - found.multiprocessors))
        slots.append(Slot(nearest.model_copy(update={"memory_gb": found.memory / 2**30})))
    return tuple(slots) or (Slot(),)
