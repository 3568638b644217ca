"""The configurations of the Triton templates, ranked for a card by estimates.

These only order the candidates. Whether one fits is decided by its compiled cubin.
"""

import math
from dataclasses import dataclass
from itertools import product

from infc.targets.catalog import Card
from infc.templates.kernels import Attention, Linear
from infc.templates.render import power_of_two

FEW, SOME = 16, 128
"""The most tokens of the two smaller tile classes."""
LEAST_SHARE = 128
"""Attention never gives a program fewer cached tokens than this."""
_LEAST_COLUMNS = 128
"""Nor does a split matmul give one fewer columns than this."""
_MOST_PART_BYTES = 256 << 20
"""The scratch memory for a split matmul's parts."""
_MEMORY_LATENCY = 0.6e-6


@dataclass(frozen=True, kw_only=True)
class Config:
    warps: int
    stages: int = 1


@dataclass(frozen=True, kw_only=True)
class RowConfig(Config):
    tile_columns: int


@dataclass(frozen=True, kw_only=True)
class MatmulConfig(Config):
    tile_rows: int
    tile_tokens: int
    tile_columns: int
    splits: int
    decode_in_registers: bool
    """Each warp decodes the weights that it multiplies. With many tokens several warps need the same
    ones, and it is cheaper to decode once and pass them through shared memory."""


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(Config):
    tile_rows: int
    tile_keys: int
    splits: int


def row_configs(elements: int) -> list[RowConfig]:
    """A whole row sits in registers, so the fallback is more warps."""
    first = min(16, max(1, elements // 256))
    return [RowConfig(warps=warps, tile_columns=elements) for warps in (1, 2, 4, 8, 16, 32) if warps >= first]


def matmul_configs(kernel: Linear, card: Card, rows: tuple[int, int]) -> list[MatmulConfig]:
    few = rows[0] <= FEW
    many = rows[0] > SOME
    shapes = [(64, 16, 4)] if few else [(128, 128, 8), (64, 128, 4), (128, 64, 4), (64, 64, 4), (64, 32, 4)]
    # Half a word of group scales needs a shift by the loop's counter, which keeps the decode out of registers.
    short_turns = (64,) * all(format.span == 64 for format in kernel.formats)
    products = sum(section.padded_rows * len(section.matrices) for section in kernel.sections)
    configs = [
        MatmulConfig(
            warps=warps,
            stages=stages,
            tile_rows=tile_rows,
            tile_tokens=tile_tokens,
            tile_columns=tile_columns,
            splits=splits,
            decode_in_registers=few,
        )
        for (tile_rows, tile_tokens, warps), tile_columns, stages, splits in product(
            shapes, (256, 128, *short_turns) if few else (64,), (3, 4, 2), (1,) if many else range(1, 17)
        )
        if kernel.columns % (tile_columns * splits) == 0
        and (splits == 1 or kernel.columns // splits >= _LEAST_COLUMNS)
        and (many or tile_tokens <= 64)
        and (splits == 1 or 4 * splits * products * rows[1] <= _MOST_PART_BYTES)
        and all(section.padded_rows % tile_rows == 0 for section in kernel.sections)
    ]
    typical = 4 if few else 512 if many else 64
    times = {config: _matmul_seconds(kernel, card, config, typical) for config in configs}
    ranked = sorted((config for config in configs if times[config] < math.inf), key=times.__getitem__)
    # The split does not change what fits, so only the best one of each shape is worth compiling.
    best = {(c.tile_rows, c.tile_tokens, c.tile_columns, c.stages): c for c in reversed(ranked)}
    return [config for config in ranked if config in best.values()]


def _matmul_seconds(kernel: Linear, card: Card, config: MatmulConfig, tokens: int) -> float:
    """The time of the busiest multiprocessor, or infinity where the tiles cannot fit."""
    rows, tile_tokens, columns = config.tile_rows, config.tile_tokens, config.tile_columns
    matrices = max(len(section.matrices) for section in kernel.sections)
    weight_bytes = (
        rows
        * columns
        * max(
            sum(4 * matrix.format.words / matrix.format.span for matrix in section.matrices)
            for section in kernel.sections
        )
    )
    activation_bytes = 2 * columns * tile_tokens
    staged = 0 if config.decode_in_registers and card.capability != 90 else 2 * rows * columns * matrices
    shared = (config.stages - 1) * (weight_bytes + activation_bytes) + staged
    accumulators = rows * tile_tokens * matrices / (32 * config.warps)
    if shared > card.shared_bytes_per_block or accumulators > 128:
        return math.inf

    tiles = sum(section.padded_rows for section in kernel.sections) // rows * -(-tokens // tile_tokens)
    queued = -(-tiles * config.splits // card.multiprocessors)
    registers = 32 * config.warps * min(255, 96 + accumulators * 1.5)
    resident = max(
        1, min(queued, card.shared_bytes_per_multiprocessor // (shared + 1024), 65536 // registers)
    )
    turns = kernel.columns // columns // config.splits
    bandwidth = card.bandwidth_gb_per_second * 1e9 / card.multiprocessors
    # Activations, and weights that another token tile has just read, come from L2 at several times that.
    cached = activation_bytes * min(1, tokens / tile_tokens) + weight_bytes
    memory = max(weight_bytes / -(-tokens // tile_tokens), cached / 3) / bandwidth
    rate = card.fp16_tflops * 1e12 / card.multiprocessors * min(1, 0.6 + 0.05 * resident * config.warps)
    arithmetic = (
        2 * rows * columns * matrices * (tile_tokens + (0 if config.decode_in_registers else 24)) / rate
    )
    waiting = _MEMORY_LATENCY / (resident * (config.stages - 1))
    # Every turn has a barrier, and every program fills its pipeline and may pass on its part.
    ends = _MEMORY_LATENCY * (2 + (config.splits > 1)) / resident
    parts = (config.splits > 1) * 8 * rows * min(tokens, tile_tokens) * matrices / (3 * bandwidth)
    return queued * (turns * (max(memory, arithmetic) + waiting / 2) + ends + parts)


def attention_configs(kernel: Attention, card: Card, takes: str) -> list[AttentionConfig]:
    width = max(32, power_of_two(kernel.cache.width))
    least_rows = max(16, power_of_two(kernel.group))
    if takes in ("prompts", "all"):
        splits = 1
        shapes = [
            (128, 64, 8),
            (64, 64, 4),
            (64, 32, 4),
            (64, 32, 8),
            (32, 32, 4),
            (32, 32, 8),
            (16, 32, 8),
            (16, 16, 8),
        ]
        shapes = [
            (max(rows, least_rows), keys, warps)
            for rows, keys, warps in shapes
            # A lone decode pays for a whole tile.
            if rows * width <= 2048 * warps and (takes == "prompts" or rows <= 32)
        ]
    else:
        # Enough programs for two on every multiprocessor, from one token or from a batch of sixteen.
        wanted = -(-2 * card.multiprocessors // kernel.cache.heads // (1 if takes == "tokens" else 8))
        context = min(kernel.max_context, kernel.window or kernel.max_context)
        splits = power_of_two(min(wanted, 8192 // width, 64, -(-context // LEAST_SHARE)))
        shapes = [(least_rows, keys, warps) for keys, warps in ((64, 4), (32, 4), (32, 8), (16, 8))]
    # Decoding wants two programs on a multiprocessor, so that one loads while the other computes.
    room = card.shared_bytes_per_block // (1 if takes == "prompts" else 2)

    def shared(config: AttentionConfig) -> int:
        tiles = 2 * config.tile_keys * width * kernel.cache.format.code_bytes
        return max(1, config.stages - 1) * tiles + 2 * config.tile_rows * width

    configs = [
        AttentionConfig(warps=warps, stages=stages, tile_rows=rows, tile_keys=keys, splits=splits)
        for (rows, keys, warps), stages in product(dict.fromkeys(shapes), (3, 2))
    ]
    fitting = [config for config in configs if shared(config) <= card.shared_bytes_per_block]
    return sorted(fitting, key=lambda config: shared(config) > room)
