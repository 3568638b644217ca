"""Cards, one TOML file each, and the `--target` list."""

import difflib
import re
import tomllib
from dataclasses import dataclass
from importlib.resources import files

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from infc.errors import InfcError

GB = 2**30
"""As on a card's box."""
_UNITS = {"k": 2**10, "m": 2**20, "g": GB, "t": 2**40}


class Card(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    title: str
    capability: PositiveInt
    multiprocessors: PositiveInt
    shared_bytes_per_block: PositiveInt
    shared_bytes_per_multiprocessor: PositiveInt
    memory_gb: PositiveFloat
    bandwidth_gb_per_second: PositiveFloat
    fp16_tflops: PositiveFloat

    @property
    def memory(self) -> int:
        return int(self.memory_gb * GB)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


@dataclass(frozen=True)
class Slot:
    """One device of a pipeline: a card, or the CPU."""

    card: Card | None = None
    cap: int | None = None
    """The size after the colon."""

    @property
    def name(self) -> str:
        return self.card.name if self.card else "cpu"

    @property
    def memory(self) -> int | None:
        return self.cap or (self.card.memory if self.card else None)


def cards() -> dict[str, Card]:
    paths = {
        path.name.removesuffix(".toml"): path
        for path in files(__package__).iterdir()
        if path.name.endswith(".toml")
    }
    return {name: Card(name=name, **tomllib.loads(paths[name].read_text())) for name in sorted(paths)}


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(?:i?b)?", text.strip().lower())
    if not found or not float(found[1]):
        raise InfcError(f"{text!r} is not a size. Write it like 20GB or 512MB.")
    return int(float(found[1]) * _UNITS[found[2]])


def format_size(size: float) -> str:
    unit = "g" if size >= GB else "m" if size >= 2**20 else "k"
    return f"{size / _UNITS[unit]:.1f} {unit.upper()}B"


def parse_targets(text: str) -> tuple[Slot, ...]:
    known, slots = cards(), []
    for entry in text.split(","):
        spelled, colon, size = entry.partition(":")
        name = re.sub(r"[\s_-]", "", spelled.lower())
        if name != "cpu" and name not in known:
            near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
            raise InfcError(
                f"Unknown target {spelled.strip()!r}.{near} The targets are cpu, {', '.join(known)}; "
                "`infc targets` describes them."
            )
        slots.append(Slot(known.get(name), parse_size(size) if colon else None))
    return tuple(slots)
