"""The launch that chooses the tokens for sparse attention."""

from dataclasses import dataclass
from itertools import product

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_STEP_TOKENS
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import WARP_PRODUCT, LaunchCost
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Indexer
from infc.templates.render import power_of_two
from infc.templates.triton.jobs import Candidate, LaunchConfig, TritonJob, ranked_job


@dataclass(frozen=True)
class IndexerConfig(LaunchConfig):
    tile_blocks: int


@dataclass
class IndexerCandidate(Candidate):
    """There is a program for each multiprocessor, with scratch memory for one token's scores.

    A block's score does not depend on how the blocks are shared out, so this launch is always deterministic.
    """

    kernel: Indexer
    config: IndexerConfig

    unsplit_tiles = 2
    """A program scores at least this many tiles."""

    def __post_init__(self) -> None:
        kernel, programs = self.kernel, self.card.multiprocessors
        self.template, self.warp_groups = "attention/indexer", False
        self.tile_heads, self.tile_width = (
            max(16, power_of_two(kernel.heads)),
            max(16, power_of_two(kernel.width)),
        )
        self.tile_ranks = 8 * self.config.threads
        """The scores that the search reads at once."""
        self.grid = LaunchGrid(rows_per_program=0, programs=programs)
        self.counters, self.scratch_bytes = programs, 4 * programs * kernel.max_blocks

    def cost(self, shape: TuningShape) -> LaunchCost:
        config, blocks = self.config, shape.context // self.kernel.block + 1
        programs = min(
            self.grid.programs, shape.rows * -(-blocks // (self.unsplit_tiles * config.tile_blocks))
        )
        tile_bytes = 2 * config.tile_blocks * self.tile_width
        multiply_adds = config.tile_blocks * self.tile_width * self.tile_heads
        sums = config.tile_blocks * self.tile_heads / config.threads
        return LaunchCost(
            programs=programs,
            turns=-(-shape.rows * blocks // (programs * config.tile_blocks)),
            warps=config.warps,
            stages=config.stages,
            registers=int(96 + 2 * sums),
            shared_bytes=(config.stages - 1) * tile_bytes + 2 * self.tile_heads * self.tile_width,
            memory_bytes=tile_bytes / (shape.prompt or 1),
            loaded_bytes=tile_bytes,
            multiply_adds=multiply_adds,
            instructions=100 + 4 * sums + 2 * multiply_adds / config.warps / WARP_PRODUCT,
            closing_trips=18 * -(-blocks // self.tile_ranks),
        )


def indexer_job(kernel: Indexer, card: Card) -> TritonJob:
    context = min(32_768, kernel.max_context)
    shapes = TuningShape(decodes=1, context=context), TuningShape(prompt=min(256, context), context=context)
    configs = (
        IndexerConfig(warps, stages, blocks) for warps, stages, blocks in product((8, 4), (3, 2), (128, 64))
    )
    candidates = (IndexerCandidate(kernel, card, config) for config in configs)
    return ranked_job(kernel, card, "", (1, MAX_STEP_TOKENS), shapes, candidates)
