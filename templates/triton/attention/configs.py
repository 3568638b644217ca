"""The configurations of the Triton attention, and the work that each would give a card."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import WARP_PRODUCT, LaunchCost
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Attention
from infc.templates.render import power_of_two
from infc.templates.triton.configs import FEW_TOKENS, LaunchConfig, uses_warp_groups

UNSPLIT_TILES = 3
"""A context of up to this many tiles is read sooner than its parts could be blended."""
STARTING_TILES = 2
"""Starting and finishing a sequence takes about as long as reading this many."""
PREFETCHED_KEYS = 128


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(LaunchConfig):
    tile_rows: int
    tile_keys: int
    programs: int
    """For each multiprocessor."""
    warp_groups: bool
    """Whether it uses Hopper's large tensor-core instructions."""


def attention_configs(kernel: Attention, card: Card, takes: str) -> Iterator[AttentionConfig]:
    width, least_rows = _tile_width(kernel), max(16, power_of_two(kernel.group))
    decoding = takes in ("tokens", "decodes")
    # In "all", a lone decode pays for a whole tile.
    heights = (16,) if decoding else (16, 32) if takes == "all" else (16, 32, 64, 128)
    for rows, keys, warps, stages, programs in product(
        sorted({max(height, least_rows) for height in heights}),
        (16, 32, 64, 128),
        (4, 8),
        (2, 3, 4),
        (1, 2, 3, 4) if decoding else (2,),
    ):
        # A warp takes 16 rows. With too few the warps share rows, which pays only where registers are short.
        is_spread = decoding or rows >= 16 * warps or rows <= 32 or width > 128
        if rows == least_rows or (is_spread and rows * width <= 4096 * warps):
            for grouped in sorted({False, uses_warp_groups(card, rows, warps)}):
                yield AttentionConfig(
                    warps=warps,
                    stages=stages,
                    tile_rows=rows,
                    tile_keys=keys,
                    programs=programs,
                    warp_groups=grouped,
                )


def programs_for_a_head(kernel: Attention, card: Card, config: AttentionConfig) -> int:
    return max(1, config.programs * card.multiprocessors // kernel.cache.heads)


def blended_at_once(kernel: Attention, config: AttentionConfig) -> int:
    """The parts that give each thread up to 64 numbers."""
    return min(16, max(2, 64 * 32 * config.warps // (power_of_two(kernel.group) * _tile_width(kernel))))


def written_at_once(kernel: Attention, config: AttentionConfig) -> int:
    """The new tokens that give each thread one 128-bit load."""
    return min(FEW_TOKENS, max(1, 4 * 32 * config.warps // _tile_width(kernel)))


def _tile_width(kernel: Attention) -> int:
    return max(32, power_of_two(kernel.cache.width))


def attention_work(
    kernel: Attention, card: Card, takes: str, config: AttentionConfig, load: TuningShape
) -> LaunchCost:
    rows, keys, width, threads = config.tile_rows, config.tile_keys, _tile_width(kernel), 32 * config.warps
    cache, context = kernel.cache, min(load.context, kernel.window or load.context)
    blended = blended_at_once(kernel, config)
    if takes == "prompts" or not load.decodes:
        tiles = programs = -(-load.prompt // (rows // kernel.group))
        turns, parts = max(context - load.prompt / 2, context / 2) / keys + 0.5, 1.0
    else:
        tiles, length = 1, -(-context // keys)
        most = programs_for_a_head(kernel, card, config) / load.decodes if takes != "all" else 1
        parts = min(most, math.sqrt(length * blended), length) if length > UNSPLIT_TILES else min(most, 1)
        turns = math.ceil(length / (max(1, int(parts)) if takes == "tokens" else parts))
        programs, parts = math.ceil(load.decodes * length / turns), math.ceil(length / turns)
    tile_bytes = 2 * keys * width * cache.format.code_bytes
    converted = 2 * keys * width / threads * (cache.format.code_bytes == 1)
    # A warp takes at least 8 keys, so with too few the warps repeat each other's scores.
    repeats = max(1, 8 * config.warps * 16 / (rows * keys))
    multiply_adds, sums = (1 + repeats) * rows * keys * width, rows * (width + keys) / threads
    grouped, stages = config.warp_groups, config.stages
    return LaunchCost(
        programs=programs * cache.heads,
        turns=turns,
        warps=config.warps,
        stages=stages,
        registers=int(min(250, 64 + 1.5 * sums + converted / 2)),
        shared_bytes=(stages - (not grouped)) * tile_bytes + 2 * rows * width,
        memory_bytes=tile_bytes / tiles,
        loaded_bytes=tile_bytes,
        multiply_adds=multiply_adds,
        instructions=150
        + rows * (6 * keys + width) / threads
        + tile_bytes / threads / 4
        + 2 * converted
        + (0.2 if grouped else 2) * multiply_adds / config.warps / WARP_PRODUCT,
        closing_trips=(parts > 1) * (1 + math.ceil(parts / blended)),
        closing_bytes=(parts > 1) * 8 * kernel.group * width,
    )
