"""The checks on a build's options that need no model, and so no slow imports."""

import logging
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
    return tuple(map(Slot, nearest_targets(cards_here()).values())) or (Slot(),)


def nearest_targets(found: Sequence[FoundCard]) -> dict[FoundCard, Card]:
    """For each real card, the target that is most like it, with the card's own memory."""
    nearest = {}
    for real in found:
        alike = [card for card in cards().values() if runs_on(card.capability, real.capability)]
        if alike:
            best = max(
                alike, key=lambda card: (card.capability, -abs(card.multiprocessors - real.multiprocessors))
            )
            nearest[real] = best.model_copy(update={"memory_gb": real.memory / GB})
    if left_out := " and ".join(str(real) for real in found if real not in nearest):
        problem = f"No target has the architecture of this machine's {left_out}"
        if not nearest:
            raise InfcError(f"{problem}. Use the CPU or other cards; `infc targets` lists them.")
        logging.getLogger("infc").warning("%s, which will not be used.", problem)
    return nearest
