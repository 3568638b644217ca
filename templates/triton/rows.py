"""The launches that give each row of a step its own programs: row ops, lookups, hashes and recall."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from infc.artifact.schema.kernels import LaunchGrid
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import LaunchCost
from infc.templates.jobs import TuningShape, shape_of
from infc.templates.kernels import Attention, Embedding, NgramHash, Recall, Rows, Shift
from infc.templates.triton.jobs import Candidate, LaunchConfig, TritonJob, max_rows, ranked_job
from infc.templates.triton.printer import RowPartition, partition_of


@dataclass(frozen=True)
class RowConfig(LaunchConfig):
    tile_columns: int


def row_configs(elements: int) -> list[RowConfig]:
    """A whole tile sits in registers, with 4 to 32 of its values in each thread where that can be."""
    low, high = (min(32, max(1, elements // (32 * each))) for each in (32, 4))
    fitting = [warps for warps in (1, 2, 4, 8, 16, 32) if low <= warps <= high]
    return [RowConfig(warps, stages=1, tile_columns=elements) for warps in fitting]


@dataclass
class RowCandidate(Candidate):
    """A launch whose programs each load, compute and store one tile, with no loop."""

    config: RowConfig

    def cost(self, shape: TuningShape) -> LaunchCost:
        config = self.config
        each = config.tile_columns / config.threads
        return LaunchCost(
            programs=shape.rows * self.grid.second * self.grid.third,
            turns=1,
            warps=config.warps,
            registers=min(64, 24 + int(2 * each)),
            loaded_bytes=8 * config.tile_columns,
            instructions=60 + 12 * each + 15 * math.log2(config.warps),
        )


def row_job(candidates: Sequence[RowCandidate], part: str = "", min_rows: int = 1) -> TritonJob:
    kernel, card = candidates[0].kernel, candidates[0].card
    shapes = shape_of(kernel, min_rows), shape_of(kernel, max_rows(kernel) // 4)
    return ranked_job(kernel, card, part, (min_rows, max_rows(kernel)), shapes, candidates)


@dataclass
class RowOpsCandidate(RowCandidate):
    partitions: list[RowPartition]
    """One for each of the kernel's outputs."""

    def __post_init__(self) -> None:
        self.template = "rows"
        self.grid = LaunchGrid(second=len(self.partitions), third=max(each.parts for each in self.partitions))


def row_ops_job(kernel: Rows | Attention, card: Card, part: str = "", min_rows: int = 1) -> TritonJob:
    partitions = list(map(partition_of, kernel.outputs))
    configs = row_configs(max(each.groups * each.columns for each in partitions))
    return row_job([RowOpsCandidate(kernel, card, config, partitions) for config in configs], part, min_rows)


@dataclass
class LookupCandidate(RowCandidate):
    width: int

    def __post_init__(self) -> None:
        self.template = self.kernel.kind
        listed = self.kernel.listed if isinstance(self.kernel, Embedding) else 0
        self.grid = LaunchGrid(second=-(-self.width // self.config.tile_columns), choices=listed or 1)


def lookup_job(kernel: Embedding | Recall | Shift | NgramHash, card: Card, width: int) -> TritonJob:
    return row_job([LookupCandidate(kernel, card, config, width) for config in row_configs(512)])
