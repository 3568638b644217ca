"""What the configurations of all Triton templates have in common."""

from dataclasses import dataclass

from infc.targets.cuda.card import Card
from infc.templates.jobs import KernelConfig

FEW_TOKENS, SOME_TOKENS = 16, 128
"""The largest steps of the jobs named "few" and "some"."""


@dataclass(frozen=True, kw_only=True)
class LaunchConfig(KernelConfig):
    """Triton's own options, `num_warps` and `num_stages`."""

    warps: int
    stages: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.warps


def can_use_wgmma(card: Card, rows: int, warps: int) -> bool:
    """Whether a tile is large enough for Hopper's tensor-core instruction, which four warps run together."""
    return card.has_wgmma and rows >= 64 and warps >= 4
