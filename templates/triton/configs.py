"""The configurations of the Triton templates, and the work that each would give a card.

Registers, shared memory and instructions are predictions here, fitted to cubins of Triton 3.7. They decide
what is worth compiling, and then the cubin's own figures replace them.
"""

import math
from dataclasses import dataclass

from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import LaunchCost
from infc.templates.jobs import KernelConfig

FEW_TOKENS, SOME_TOKENS = 16, 128
"""The most tokens of the two smaller tile classes."""


@dataclass(frozen=True, kw_only=True)
class LaunchConfig(KernelConfig):
    warps: int
    stages: int = 1


@dataclass(frozen=True, kw_only=True)
class RowConfig(LaunchConfig):
    tile_columns: int


def row_configs(elements: int) -> list[RowConfig]:
    """A whole tile sits in registers, with 4 to 32 of its values in each thread where that can be."""
    least, most = (min(32, max(1, elements // (32 * each))) for each in (32, 4))
    return [
        RowConfig(warps=warps, tile_columns=elements)
        for warps in (1, 2, 4, 8, 16, 32)
        if least <= warps <= most
    ]


def row_work(config: RowConfig, programs: int) -> LaunchCost:
    each = config.tile_columns / (32 * config.warps)
    return LaunchCost(
        programs=programs,
        turns=1,
        warps=config.warps,
        registers=min(64, 24 + int(2 * each)),
        loaded_bytes=8 * config.tile_columns,
        instructions=60 + 12 * each + 15 * math.log2(config.warps),
    )


def uses_warp_groups(card: Card, rows: int, warps: int) -> bool:
    """Hopper's large tensor-core instructions read their operands from shared memory."""
    return card.has_wgmma and rows >= 64 and warps >= 4
