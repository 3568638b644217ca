"""The shipped cards, and the `--target` list."""

import difflib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from infc.artifact.schema.kernels import HOST
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import HostMachine, by_stage
from infc.errors import InfcError
from infc.targets.accelerator import Accelerator
from infc.targets.cuda.card import Card, plain_name, read_card
from infc.targets.traits import TRAITS, DeviceTraits, Throughput, cpu_throughput
from infc.utils.paths import user_path
from infc.utils.sizes import GB, parse_size

FOLDER = Path(__file__).parent
MAX_RANKS = 8


@dataclass(frozen=True)
class TargetDevice:
    """One device of a pipeline: a card, or the CPU."""

    card: Accelerator | None = None
    cap: int | None = None
    """The memory that it may use, which is the size after the colon in `--target`."""
    rank: int = 0
    """How many devices come before it in its tensor-parallel stage."""

    def __str__(self) -> str:
        return self.name + (f":{self.cap / GB:g}GB" if self.cap else "")

    @property
    def name(self) -> str:
        return self.card.name if self.card else HOST

    @property
    def backend(self) -> str:
        """The name of the back end that builds and runs its kernels."""
        return self.card.backend if self.card else HOST

    @property
    def traits(self) -> DeviceTraits:
        return TRAITS[self.backend]

    def throughput(self, machine: HostMachine, ranks: int = 1) -> Throughput:
        """`ranks` are the devices of its stage. CPUs divide one machine between them."""
        if not self.card:
            return cpu_throughput(machine, ranks)
        return replace(self.card.throughput, link_bytes_per_second=machine.bus_gb_per_second * 1e9)

    @property
    def memory(self) -> int | None:
        return self.cap or (self.card.memory if self.card else None)


@cache
def cards() -> dict[str, Card]:
    return {path.stem: read_card(path) for path in sorted(FOLDER.glob("*.toml"))}


def find_card(spelled: str) -> Card:
    """A shipped card by any of its names, or a user's file."""
    if spelled.lower().endswith(".toml"):
        return read_card(user_path(spelled))
    name = plain_name(spelled)
    spellings = {
        plain_name(each).removeprefix("rtx"): card
        for card in cards().values()
        for each in (card.name, card.title, *card.aliases)
    }
    if card := spellings.get(name.removeprefix("rtx")):
        return card
    if sized := re.fullmatch(r"(.*\S)[ _-](\d+) ?gb?", spelled, re.IGNORECASE):
        card = spellings.get(plain_name(sized[1]).removeprefix("rtx"))
        if card and int(sized[2]):
            return card.model_copy(update={"memory_gb": float(sized[2])})
    close = difflib.get_close_matches(name.removeprefix("rtx"), spellings, 1)
    near = "".join(f" Did you mean {spellings[match].name}?" for match in close)
    raise InfcError(
        f"Unknown target {spelled!r}.{near} The targets are cpu, {', '.join(cards())}; `infc targets` "
        "describes them. For another card, give auto or a .toml file."
    )


def find_target(spelled: str, cap: int | None = None) -> TargetDevice:
    return TargetDevice(None if spelled.lower() == HOST else find_card(spelled), cap)


def parse_targets(text: str) -> tuple[TargetDevice, ...]:
    """Commas separate the stages of a pipeline, and a plus joins devices into one stage."""
    return tuple(target for entry in text.split(",") for target in _parse_stage(entry))


def _parse_stage(entry: str) -> list[TargetDevice]:
    # A file's name may have a plus of its own.
    parts = [entry] if os.path.isfile(user_path(entry.partition(":")[0].strip())) else entry.split("+")  # noqa: PTH113
    targets = []
    for rank, part in enumerate(parts):
        spelled, colon, size = (each.strip() for each in part.partition(":"))
        if parts[1:] and spelled.lower() in ("", "auto"):
            raise InfcError(
                f"A + joins two named devices, as in rtx3090+rtx3090, unlike the one in {entry.strip()!r}."
            )
        targets.append(replace(find_target(spelled, parse_size(size) if colon else None), rank=rank))
    if len({target.backend for target in targets}) > 1:
        raise InfcError(
            f"A + joins cards with cards, or cpu with cpu, unlike {entry.strip()!r}. To give the CPU the experts or "
            "layers that do not fit, use a comma."
        )
    if len(targets) > MAX_RANKS:
        raise InfcError(
            f"A + joins up to {MAX_RANKS} devices, not {len(targets)}. Use commas between the groups."
        )
    return targets


def target_flag(targets: Iterable[TargetDevice]) -> str:
    """The reverse of `parse_targets`."""
    return ",".join("+".join(map(str, stage)) for stage in by_stage(targets))


def targets_of(manifest: Manifest) -> list[TargetDevice]:
    """The target of each of an artifact's devices."""
    kinds = {kind.backend: kind for kind in Accelerator.__subclasses__()}
    targets = []
    for card, stage in zip(manifest.planning.cards, manifest.program.stages, strict=True):
        kind = kinds.get(manifest.kernels[stage.target].backend, Card)
        targets.append(TargetDevice(kind.model_validate(card) if card else None, stage.memory, stage.rank))
    return targets
