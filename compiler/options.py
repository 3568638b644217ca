"""The checks on a build's options that need no model, and so no slow imports."""

from collections.abc import Sequence

from infc.artifact.cubin import runs_on
from infc.artifact.formats import FORMATS
from infc.artifact.pages import CACHE_FORMATS
from infc.errors import InfcError
from infc.runtime.devices.discovery import cards_here
from infc.runtime.devices.driver import FoundCard
from infc.targets.catalog import GB, Card, Slot, cards, parse_targets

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
    return tuple(Slot(nearest_card(found)) for found in cards_here()) or (Slot(),)


def nearest_card(found: FoundCard) -> Card:
    """The target that is most like a real card, with that card's memory."""
    alike = [card for card in cards().values() if runs_on(card.capability, found.capability)]
    if not alike:
        raise InfcError(
            f"No target has the architecture of this machine's {found}. "
            "Name one with --target; `infc targets` lists them."
        )
    nearest = max(
        alike, key=lambda card: (card.capability, -abs(card.multiprocessors - found.multiprocessors))
    )
    return nearest.model_copy(update={"memory_gb": found.memory / GB})
