"""An unpacked card kit: artifacts and wheels for a machine with a card. `deploy/card_kit.py` builds one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from infc.errors import InfcError
from infc.files.records import FrozenModel
from infc.runtime.devices.base import PhysicalCard
from infc.selftest.suite import Suite
from infc.targets.cuda.card import Card
from infc.targets.cuda.cubin import runs_on

DESCRIPTION, ARTIFACTS, WHEELS = "kit.json", "artifacts", "wheels"


class KitManifest(FrozenModel):
    """The contents of a kit's `kit.json`."""

    python: str
    commit: str
    toolchain: dict[str, str]
    cards: tuple[Card, ...]
    real_model: str | None
    artifacts: dict[str, str]
    """Each one's checksum."""


def kit_suite(card: Card, real: bool, real_model: str | None, ordinal: int = 0) -> Suite:
    """Every case that a kit has for one card."""
    suite = Suite()
    suite.add_timed(card, real)
    suite.add_shapes([card], real)
    suite.add_shared_layers([card], timed=True, real=real)
    suite.add_older_cards([card], ordinal, wide=real)
    if real_model:
        suite.add_known_answer(card, real_model)
    return suite


@dataclass(frozen=True)
class CardKit:
    folder: Path
    contents: KitManifest

    @classmethod
    def open(cls, folder: Path) -> "CardKit":
        try:
            contents = KitManifest.model_validate_json((folder / DESCRIPTION).read_bytes())
            return cls(folder.absolute(), contents)
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            raise InfcError(
                f"{folder} is not a card kit of this infc. Unpack the archive of `make card-kit`."
            ) from None

    def match(self, found: Sequence[PhysicalCard]) -> tuple[Card, PhysicalCard]:
        """The first card here that the kit has kernels for, and the target that is most like it."""
        for real in found:
            if fitting := [card for card in self.contents.cards if runs_on(card.capability, real.capability)]:
                return min(
                    fitting,
                    key=lambda card: (-card.capability, abs(card.multiprocessors - real.multiprocessors)),
                ), real
        raise InfcError(
            f"This kit is for {', '.join(card.name for card in self.contents.cards)}, and this machine has "
            f"{' and '.join(map(str, found)) or 'no NVIDIA card'}. Build one with `make card-kit CARDS=…`, or "
            "rehearse with --device simulated."
        )
