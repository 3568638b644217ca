"""The launch that pools blocks of tokens into the entries that attention reads."""

from dataclasses import dataclass

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_STEP_TOKENS
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import LaunchCost
from infc.templates.jobs import TuningShape
from infc.templates.kernels import PoolBlocks
from infc.templates.triton.jobs import Candidate, TritonJob, ranked_job
from infc.templates.triton.rows import RowConfig


@dataclass
class PoolCandidate(Candidate):
    """A thread takes one column of one sequence through its tokens."""

    kernel: PoolBlocks
    config: RowConfig

    def __post_init__(self) -> None:
        self.template = "attention/pool_blocks"
        runs = -(-self.kernel.width // self.config.tile_columns)
        self.grid = LaunchGrid(rows_per_program=0, program_per_sequence=True, second=runs)

    def cost(self, shape: TuningShape) -> LaunchCost:
        channels = self.kernel.halves * self.config.tile_columns
        return LaunchCost(
            programs=(shape.decodes or 1) * self.grid.second,
            turns=shape.prompt or 1,
            warps=self.config.warps,
            registers=40,
            memory_bytes=8 * channels,
            loaded_bytes=12 * channels,
            instructions=30 + 60 * self.kernel.halves,
        )


def pool_job(kernel: PoolBlocks, card: Card) -> TritonJob:
    shapes = TuningShape(decodes=1), TuningShape(prompt=512, context=512)
    candidates = (PoolCandidate(kernel, card, RowConfig(warps, 1, 32 * warps)) for warps in (1, 2, 4))
    return ranked_job(kernel, card, "", (1, MAX_STEP_TOKENS), shapes, candidates)
