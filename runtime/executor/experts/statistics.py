"""What an expert cache has done, and what it holds."""

from dataclasses import dataclass


@dataclass
class ExpertStatistics:
    """An expert counts once for each step that chose it."""

    hits: int = 0
    misses: int = 0
    computed_on_cpu: int = 0
    """The other misses crossed the bus."""
    bytes_moved: int = 0
    """To the card: at load, to replace experts, and for single steps."""
    cached: int = 0
    slots: int = 0
    experts: int = 0

    def __add__(self, other: "ExpertStatistics") -> "ExpertStatistics":
        return ExpertStatistics(*(getattr(self, name) + value for name, value in vars(other).items()))
