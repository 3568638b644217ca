"""The launches that keep a state. A program takes some columns of one sequence through its tokens, in order."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_STEP_TOKENS
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import LaunchCost
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Convolution, DeltaRule
from infc.templates.render import power_of_two
from infc.templates.triton.jobs import FEW_TOKENS, Candidate, LaunchConfig, TritonJob, ranked_job

_DECODES = TuningShape(decodes=1), TuningShape(decodes=FEW_TOKENS)
_PROMPT = TuningShape(prompt=512, context=512)
_EVERY_STEP = 1, MAX_STEP_TOKENS


@dataclass(frozen=True)
class RecurrentConfig(LaunchConfig):
    tile_columns: int
    tile_tokens: int = 1

    def turns(self, shape: TuningShape) -> int:
        return -(-(shape.prompt or 1) // self.tile_tokens)


@dataclass
class ConvolutionCandidate(Candidate):
    kernel: Convolution
    config: RecurrentConfig

    def __post_init__(self) -> None:
        self.template = "recurrent/convolution"
        blocks = -(-self.kernel.channels // self.config.tile_columns)
        self.grid = LaunchGrid(rows_per_program=0, program_per_sequence=True, second=blocks)

    def cost(self, shape: TuningShape) -> LaunchCost:
        config = self.config
        tile = config.tile_tokens * config.tile_columns
        return LaunchCost(
            programs=(shape.decodes or 1) * self.grid.second,
            turns=config.turns(shape),
            warps=config.warps,
            registers=48 + 2 * tile // config.threads,
            memory_bytes=8 * tile,
            loaded_bytes=(8 + 4 * (self.kernel.reach + 1)) * tile,
            instructions=100 + 8 * tile / config.threads,
        )


def convolution_job(kernel: Convolution, card: Card) -> TritonJob:
    # The first tile of tokens must reach all that the state holds.
    configs = [
        RecurrentConfig(warps=4, stages=1, tile_columns=columns, tile_tokens=tokens)
        for columns, tokens in ((32, 16), (64, 8), (128, 8), (32, 32))
        if tokens >= kernel.reach
    ]
    candidates = [ConvolutionCandidate(kernel, card, config) for config in configs]
    return ranked_job(kernel, card, "", _EVERY_STEP, (*_DECODES, _PROMPT), candidates)


@dataclass
class DeltaRuleCandidate(Candidate):
    kernel: DeltaRule
    config: RecurrentConfig
    longest: int
    """The longest run of new tokens that goes token by token, or 0 if all do. Longer ones go through tensor cores."""

    def __post_init__(self) -> None:
        self.template = "recurrent/delta_rule" + ("_tiles" if self.config.tile_tokens > 1 else "")
        self.blocks = -(-self.kernel.width // self.config.tile_columns)
        """The programs that share one head's state."""
        programs = self.kernel.heads * self.blocks
        self.grid = LaunchGrid(rows_per_program=0, program_per_sequence=True, second=programs)

    def cost(self, shape: TuningShape) -> LaunchCost:
        config, height = self.config, self.kernel.key_width
        tokens, columns, is_tiled = config.tile_tokens, config.tile_columns, config.tile_tokens > 1
        state, read = height * columns, 8 * tokens * height
        moved = 8 * tokens * columns + 8 * state / config.turns(shape)
        # Sums that cross warps go through shared memory.
        instructions = 120 + 60 * (config.warps > 1) + 5 * state / config.threads
        # Every warp works out how the tile's tokens overlap.
        overlaps = config.warps * tokens * (2 * height + 6 * tokens)
        products = is_tiled * tokens * (3 * state + 2 * tokens * columns + overlaps)
        return LaunchCost(
            programs=(shape.decodes or 1) * self.grid.second,
            turns=config.turns(shape),
            warps=config.warps,
            stages=config.stages,
            registers=48 + 2 * state // config.threads + 64 * is_tiled,
            shared_bytes=is_tiled * (config.stages * read + 4 * state),
            memory_bytes=moved,
            loaded_bytes=moved + read,
            multiply_adds=products,
            instructions=instructions + is_tiled * (500 + products / config.warps / 512),
        )


def delta_rule_jobs(kernel: DeltaRule, card: Card, deterministic: bool) -> Iterator[TritonJob]:
    """Tiles of tokens change the order of sums, and need one decay for all of a head's channels."""
    has_tiles = not (deterministic or kernel.decays_by_channel)
    candidate = partial(DeltaRuleCandidate, kernel, card, longest=FEW_TOKENS if has_tiles else 0)
    # With no pipeline, Triton gives the state a layout in which every sum crosses all lanes.
    by_token = [
        candidate(RecurrentConfig(warps, stages=3, tile_columns=columns))
        for columns, warps in product((8, 16, 32), (1, 2, 4))
        if kernel.width % columns == 0 and power_of_two(kernel.key_width) * columns <= 64 * 32 * warps
    ]
    if not has_tiles:
        yield ranked_job(kernel, card, "", _EVERY_STEP, (*_DECODES, _PROMPT), by_token)
        return
    yield ranked_job(kernel, card, "tokens", _EVERY_STEP, _DECODES, by_token)
    # Longer tiles of tokens spill.
    tiled = [
        candidate(RecurrentConfig(warps, stages=2, tile_columns=columns, tile_tokens=16))
        for columns, warps in ((16, 2), (32, 2), (32, 4), (64, 4), (64, 8))
        if columns <= max(16, power_of_two(kernel.width))
    ]
    yield ranked_job(kernel, card, "prompts", (FEW_TOKENS + 1, MAX_STEP_TOKENS), (_PROMPT,), tiled)
