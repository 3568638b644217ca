"""The tile arithmetic and the cost of one configuration of an attention launch."""

import math
from dataclasses import dataclass
from typing import Literal

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_SEQUENCES
from infc.formats.kv_cache import PAGE_TOKENS
from infc.formats.weights import round_up
from infc.targets.cuda.costs import WARP_PRODUCT, LaunchCost
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Attention, RowOutput
from infc.templates.render import power_of_two
from infc.templates.triton.configs import FEW_TOKENS, LaunchConfig
from infc.templates.triton.jobs import Candidate

AttentionPart = Literal["tokens", "decodes", "prompts", "all"]
"""What a launch takes: each token of a small step, the sequences with one new token, those with several, or all."""
DECODING = "tokens", "decodes"


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(LaunchConfig):
    tile_rows: int
    tile_keys: int
    programs: int
    """For each multiprocessor."""
    warp_groups: bool
    """Whether it uses Hopper's large tensor-core instructions."""


def tile_width_of(kernel: Attention) -> int:
    return max(32, power_of_two(kernel.cache.width))


@dataclass(frozen=True)
class AttentionCandidate(Candidate):
    """No grid follows the contexts or the sequences. Programs find their own work in the step table."""

    kernel: Attention
    config: AttentionConfig
    part: AttentionPart

    template = "attention/attention"
    max_tokens = FEW_TOKENS
    unsplit_tiles = 3
    """A context of up to this many tiles is read sooner than its parts could be merged."""
    starting_tiles = 2
    """Starting and finishing a sequence takes about as long as reading this many."""
    prefetched_pages = 128 // PAGE_TOKENS
    page_shift = PAGE_TOKENS.bit_length() - 1
    log2_e = math.log2(math.e)

    @property
    def is_decoding(self) -> bool:
        """Whether a tile has one token, whose context is split between programs."""
        return self.part in DECODING

    @property
    def tile_width(self) -> int:
        return tile_width_of(self.kernel)

    @property
    def tile_group(self) -> int:
        return power_of_two(self.kernel.group)

    @property
    def tile_tokens(self) -> int:
        return self.config.tile_rows // self.kernel.group

    @property
    def tile_pages(self) -> int:
        return self.config.tile_keys // PAGE_TOKENS

    @property
    def is_chained(self) -> bool:
        """With mma.sync, Triton gives each warp whole rows only in chained products no wider than they are high."""
        return not (self.is_decoding or self.kernel.cache.format.largest_code or self.config.warp_groups)

    @property
    def in_halves(self) -> bool:
        """Whether values are multiplied in two halves, which makes those products square."""
        return self.is_chained and self.tile_width == 2 * self.config.tile_rows == self.config.threads

    @property
    def writes(self) -> list[RowOutput]:
        """The keys and values that it computes and caches itself."""
        return [output for output in self.kernel.outputs if output.cache and self.part == "tokens"]

    @property
    def stored(self) -> list[RowOutput]:
        """The row ops' other outputs."""
        return [output for output in self.kernel.outputs if not output.cache]

    @property
    def written(self) -> int:
        """The new tokens that are cached at once: those that give each thread one 128-bit load."""
        return min(FEW_TOKENS, max(1, 4 * self.config.threads // self.tile_width))

    @property
    def merged(self) -> int:
        """The parts that are merged at once: those that give each thread up to 64 numbers."""
        return min(16, max(2, 64 * self.config.threads // (self.tile_group * self.tile_width)))

    @property
    def part_floats(self) -> int:
        """A part is each query's result, then each one's log-sum."""
        return self.kernel.group * self.kernel.cache.width + round_up(self.kernel.group, 16)

    @property
    def grid(self) -> LaunchGrid:
        heads, tokens = self.kernel.cache.heads, {"tokens": 1, "decodes": 0}.get(self.part, self.tile_tokens)
        programs = max(1, self.config.programs * self.card.multiprocessors // heads)
        return LaunchGrid(rows_per_program=tokens, programs=programs, second=heads)

    @property
    def counters(self) -> int:
        return {"tokens": FEW_TOKENS, "decodes": MAX_SEQUENCES}.get(self.part, 0) * self.kernel.cache.heads

    @property
    def scratch_bytes(self) -> int:
        parts = self.grid.programs * self.kernel.cache.heads + self.counters
        return 4 * parts * self.part_floats * self.is_decoding

    @property
    def warp_groups(self) -> bool:
        return self.config.warp_groups

    def cost(self, shape: TuningShape) -> LaunchCost:
        kernel, config, cache, merged = self.kernel, self.config, self.kernel.cache, self.merged
        rows, keys, width, threads = config.tile_rows, config.tile_keys, self.tile_width, config.threads
        context = min(shape.context, kernel.window or shape.context)
        if not shape.decodes:
            tiles = programs = -(-shape.prompt // self.tile_tokens)
            turns, parts = max(context - shape.prompt / 2, context / 2) / keys + 0.5, 1.0
        else:
            tiles, length = 1, -(-context // keys)
            limit = self.grid.programs / shape.decodes if self.is_decoding else 1
            parts = min(limit, math.sqrt(length * merged), length if length > self.unsplit_tiles else 1)
            turns = math.ceil(length / (max(1, int(parts)) if self.part == "tokens" else parts))
            programs, parts = math.ceil(shape.decodes * length / turns), math.ceil(length / turns)
        tile_bytes = 2 * keys * width * cache.format.code_bytes
        converted = 2 * keys * width / threads * (cache.format.code_bytes == 1)
        # A warp takes at least 8 keys, so with too few the warps repeat each other's scores.
        repeats = max(1, 8 * config.warps * 16 / (rows * keys))
        multiply_adds, sums = (1 + repeats) * rows * keys * width, rows * (width + keys) / threads
        wgmma, stages = config.warp_groups, config.stages
        return LaunchCost(
            programs=programs * cache.heads,
            turns=turns,
            warps=config.warps,
            stages=stages,
            registers=int(min(250, 64 + 1.5 * sums + converted / 2)),
            shared_bytes=(stages - (not wgmma)) * tile_bytes + 2 * rows * width,
            memory_bytes=tile_bytes / tiles,
            loaded_bytes=tile_bytes,
            multiply_adds=multiply_adds,
            instructions=150
            + rows * (6 * keys + width) / threads
            + tile_bytes / threads / 4
            + 2 * converted
            + (0.2 if wgmma else 2) * multiply_adds / config.warps / WARP_PRODUCT,
            closing_trips=(parts > 1) * (1 + math.ceil(parts / merged)),
            closing_bytes=(parts > 1) * 8 * kernel.group * width,
        )
