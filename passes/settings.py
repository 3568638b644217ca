"""What the passes are told about a build."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from infc.targets.catalog import Slot
from infc.targets.placement import NOTHING, Footprint


@dataclass(frozen=True)
class Settings:
    max_context: int
    quant: str | None = None
    source_formats: Mapping[str, str] = field(default_factory=dict)
    kv: str = "f16"
    slots: tuple[Slot, ...] = (Slot(),)
    split: tuple[int, ...] | None = None
    draft: Footprint = NOTHING
    """What the draft model takes of the first device."""
