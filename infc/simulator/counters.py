"""What a simulated driver has run. These are counts, and say nothing of time."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class KernelCounts:
    launches: int = 0
    programs: int = 0
    instructions: int = 0
    """PTX instructions, each counted once for a warp."""
    bytes_loaded: int = 0
    bytes_stored: int = 0
    """What threads asked of global memory, with no cache between. An atomic counts as both."""

    def __add__(self, other: "KernelCounts") -> "KernelCounts":
        return KernelCounts(*(getattr(self, name) + value for name, value in vars(other).items()))


@dataclass
class Counters:
    """The launches and copies so far. Work is counted when it runs, which is when something waits for it."""

    kernels: defaultdict[str, KernelCounts] = field(default_factory=lambda: defaultdict(KernelCounts))
    bytes_to_device: int = 0
    bytes_to_host: int = 0

    @property
    def total(self) -> KernelCounts:
        return sum(self.kernels.values(), KernelCounts())
