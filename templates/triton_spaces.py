"""The configurations of the Triton templates, and the work that each would give a card.

Registers, shared memory and instructions are predictions here, fitted to cubins of Triton 3.7. They decide
what is worth compiling, and then the cubin's own figures replace them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from infc.artifact.arithmetic import BITS, Arithmetic
from infc.artifact.formats import Dense
from infc.targets.card import Card
from infc.targets.costs import WARP_PRODUCT, Work
from infc.templates.jobs import Config, Load
from infc.templates.kernels import Attention, Linear
from infc.templates.narrow import Narrow
from infc.templates.render import power_of_two

FEW, SOME = 16, 128
"""The most tokens of the two smaller tile classes."""
LEAST_SHARE = 128
"""Attention never gives a program fewer cached tokens than this."""
_LEAST_COLUMNS = 128
"""Nor does a split matmul give one fewer columns than this, or a lone turn, which would hide no load."""
_DEPTHS = 2, 3, 4
_GATHER_DEPTHS = 3, 5
"""Triton gives half the stages to the page numbers, so these keep one tile of the cache in flight, or two."""
# Rows of the matrix, tokens and warps.
_FEW_TILES = (64, 16, 4), (32, 16, 2), (128, 16, 4)
_WIDE_TILES = (
    (256, 128, 8),
    (256, 64, 4),
    (128, 128, 8),
    (128, 64, 8),
    (128, 64, 4),
    (128, 32, 4),
    (64, 128, 4),
    (64, 64, 4),
    (64, 32, 4),
)
_NARROW_NUMBER_TILES = (*_WIDE_TILES, (64, 128, 8), (64, 256, 8))


@dataclass(frozen=True, kw_only=True)
class LaunchConfig(Config):
    warps: int
    stages: int = 1


@dataclass(frozen=True, kw_only=True)
class RowConfig(LaunchConfig):
    tile_columns: int


@dataclass(frozen=True, kw_only=True)
class MatmulConfig(LaunchConfig):
    tile_rows: int
    tile_tokens: int
    tile_columns: int
    splits: int
    decode_in_registers: bool
    """Every input of the decode is a load, so Triton does it in the registers that feed the tensor cores."""
    activation_bits: int = 16


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(LaunchConfig):
    tile_rows: int
    tile_keys: int
    splits: int


def row_configs(elements: int) -> list[RowConfig]:
    """A whole tile sits in registers, with 4 to 32 of its values in each thread where that can be."""
    least, most = (min(32, max(1, elements // (32 * each))) for each in (32, 4))
    return [
        RowConfig(warps=warps, tile_columns=elements)
        for warps in (1, 2, 4, 8, 16, 32)
        if least <= warps <= most
    ]


def row_work(config: RowConfig, programs: int, turns: int = 1) -> Work:
    each = config.tile_columns / (32 * config.warps)
    return Work(
        programs=programs,
        turns=turns,
        warps=config.warps,
        registers=min(64, 24 + int(2 * each)),
        loaded_bytes=8 * config.tile_columns,
        instructions=60 + 12 * each + 15 * math.log2(config.warps),
    )


def matmul_configs(kernel: Linear, rows: tuple[int, int]) -> Iterator[MatmulConfig]:
    few, many = rows[0] <= FEW, rows[0] > SOME
    if kernel.routing:
        few = few or not many
    # Half a word of group scales needs a shift by the loop's counter, which keeps the decode out of registers.
    short_turns = (64,) * all(format.span == 64 for format in kernel.formats)
    for (tile_rows, tile_tokens, warps), tile_columns, stages, splits in product(
        _FEW_TILES if few else _WIDE_TILES,
        (256, 128, *short_turns) if few else (64, 128),
        _DEPTHS,
        (1,) if many or (kernel.routing and rows[1] > FEW) else range(1, 17),
    ):
        if (
            kernel.columns % (tile_columns * splits) == 0
            and (splits == 1 or kernel.columns // splits >= max(_LEAST_COLUMNS, 2 * tile_columns))
            and (many or tile_tokens <= 64)
            and all(section.padded_rows % tile_rows == 0 for section in kernel.sections)
        ):
            yield MatmulConfig(
                warps=warps,
                stages=stages,
                tile_rows=tile_rows,
                tile_tokens=tile_tokens,
                tile_columns=tile_columns,
                splits=splits,
                decode_in_registers=few or tile_columns > 64,
            )


def narrow_configs(kernel: Linear, narrow: Narrow) -> Iterator[MatmulConfig]:
    for (tile_rows, tile_tokens, warps), stages in product(_NARROW_NUMBER_TILES, _DEPTHS):
        if all(section.padded_rows % tile_rows == 0 for section in kernel.sections):
            yield MatmulConfig(
                warps=warps,
                stages=stages,
                tile_rows=tile_rows,
                tile_tokens=tile_tokens,
                tile_columns=narrow.tile_columns,
                splits=1,
                decode_in_registers=True,
                activation_bits=narrow.bits,
            )


def _uses_warp_groups(card: Card, rows: int, warps: int) -> bool:
    """The large tensor-core instructions of Hopper and its successor read their operands from shared memory."""
    return card.capability // 10 in (9, 10) and rows >= 64 and warps >= 4


def _warps_along_tokens(config: MatmulConfig) -> int:
    """Triton halves the longer side of a tile, for each doubling of warps. These all decode the same weights."""
    rows, tokens = config.tile_rows // 16, config.tile_tokens // 8
    for _ in range(config.warps.bit_length() - 1):
        rows, tokens = (rows // 2, tokens) if rows >= tokens else (rows, tokens // 2)
    return config.tile_tokens // 8 // tokens


def halves_tokens(card: Card, config: MatmulConfig, arithmetic: Arithmetic) -> bool:
    """Whether a lone matrix meets its tokens in two dots, which spreads the warps along its rows."""
    is_tall = config.tile_rows >= max(16 * config.warps, config.tile_tokens // 2)
    return arithmetic == "int8" and is_tall and not _uses_warp_groups(card, config.tile_rows, config.warps)


def matmul_work(kernel: Linear, card: Card, config: MatmulConfig, load: Load, arithmetic: Arithmetic) -> Work:
    rows, tokens, columns, threads = (
        config.tile_rows,
        config.tile_tokens,
        config.tile_columns,
        32 * config.warps,
    )
    formats = max(
        ([matrix.format for matrix in section.matrices] for section in kernel.sections),
        key=lambda formats: sum(format.bits for format in formats),
    )
    size, is_narrow = BITS[arithmetic] / 8, arithmetic != "f16"
    quantized = sum(not isinstance(format, Dense) for format in formats)
    weight_bytes = rows * columns * sum(4 * format.words / format.span for format in formats)
    grouped, token_tiles = _uses_warp_groups(card, rows, config.warps), -(-load.rows // tokens)
    # The tiles of tokens that read the same weights.
    sharers, own_rows = token_tiles, load.rows
    if routing := kernel.routing:
        own_rows = math.ceil(load.rows * routing.choices / routing.reached(load.rows) - 1e-9)
        sharers = -(-own_rows // tokens)
        token_tiles = round(routing.reached(load.rows) * sharers)
    decoded = (
        rows
        * columns
        * quantized
        / threads
        * (1 if grouped or halves_tokens(card, config, arithmetic) else _warps_along_tokens(config))
    )
    if arithmetic in ("fp8", "fp4"):
        decoded /= 8
    multiply_adds, sums = rows * tokens * columns * len(formats), rows * tokens * len(formats) / threads
    buffers = (config.stages - 1) * weight_bytes + (config.stages - (not grouped)) * size * columns * tokens
    decoding_space = min(rows, 16 * config.warps) * columns if quantized else weight_bytes
    split = config.splits > 1
    return Work(
        programs=sum(section.padded_rows for section in kernel.sections)
        // rows
        * token_tiles
        * config.splits,
        turns=kernel.columns // columns // config.splits,
        warps=config.warps,
        stages=config.stages,
        registers=int(48 + (1.2 + 0.9 * is_narrow) * sums + (0.75 if grouped else 0.22) * decoded),
        shared_bytes=int(buffers + grouped * decoding_space),
        # Tiles of tokens run side by side, so they share each read of the weights.
        memory_bytes=weight_bytes / sharers,
        loaded_bytes=weight_bytes + size * columns * min(tokens, own_rows),
        multiply_adds=multiply_adds,
        arithmetic=arithmetic,
        instructions=40
        + 4 * decoded
        + (0.25 if grouped else 1) * size * multiply_adds / config.warps / WARP_PRODUCT
        + (6 if arithmetic == "int8" else 2 * is_narrow) * sums,
        common_bytes=size * own_rows * kernel.columns,
        closing_trips=split * (2 if tokens <= FEW else 1 + config.splits),
        closing_bytes=split * 8 * rows * min(tokens, own_rows) * len(formats),
    )


def attention_configs(kernel: Attention, takes: str) -> Iterator[AttentionConfig]:
    width, least_rows = _tile_width(kernel), max(16, power_of_two(kernel.group))
    context = min(kernel.max_context, kernel.window or kernel.max_context)
    # The last program blends every split's result in one tile.
    most_splits = power_of_two(min(8192 // width, 64, -(-context // LEAST_SHARE)))
    decoding = takes in ("tokens", "decodes")
    # In "all", a lone decode pays for a whole tile.
    heights = (16,) if decoding else (16, 32) if takes == "all" else (16, 32, 64, 128)
    for rows, keys, warps, stages, doublings in product(
        sorted({max(height, least_rows) for height in heights}),
        (16, 32, 64),
        (4, 8),
        _GATHER_DEPTHS,
        range(most_splits.bit_length() if decoding else 1),
    ):
        if rows == least_rows or rows * width <= 2048 * warps:
            yield AttentionConfig(
                warps=warps, stages=stages, tile_rows=rows, tile_keys=keys, splits=1 << doublings
            )


def _tile_width(kernel: Attention) -> int:
    return max(32, power_of_two(kernel.cache.width))


def attention_work(kernel: Attention, card: Card, takes: str, config: AttentionConfig, load: Load) -> Work:
    rows, keys, width, threads = config.tile_rows, config.tile_keys, _tile_width(kernel), 32 * config.warps
    cache, context = kernel.cache, min(load.context, kernel.window or load.context)
    if takes == "prompts" or not load.decodes:
        sequences, tiles, active = 1, -(-load.prompt // (rows // kernel.group)), 1
        turns = max(context - load.prompt / 2, context / 2) / keys
    else:
        share = max(math.ceil(context / config.splits / keys) * keys, LEAST_SHARE)
        sequences, tiles, active = load.decodes, 1, -(-context // share)
        turns = math.ceil(min(share, context) / keys)
    tile_bytes = 2 * keys * width * cache.format.code_bytes
    converted = 2 * keys * width / threads * (cache.format.code_bytes == 1)
    # A warp takes at least 8 keys, so with too few the warps repeat each other's scores.
    repeats = max(1, 8 * config.warps * 16 / (rows * keys))
    multiply_adds, sums = (1 + repeats) * rows * keys * width, rows * (width + keys) / threads
    grouped, stages = _uses_warp_groups(card, rows, config.warps), (config.stages + 1) // 2
    return Work(
        programs=sequences * tiles * active * cache.heads,
        turns=turns,
        warps=config.warps,
        stages=stages,
        registers=int(min(250, 64 + 1.5 * sums + converted / 2)),
        shared_bytes=(stages - (not grouped)) * tile_bytes + 2 * rows * width,
        memory_bytes=tile_bytes / tiles,
        loaded_bytes=tile_bytes,
        multiply_adds=multiply_adds,
        instructions=150
        + rows * (9 * keys + width) / threads
        + tile_bytes / threads / 4
        + 2 * converted
        + (0.2 if grouped else 2) * multiply_adds / config.warps / WARP_PRODUCT,
        closing_trips=(active > 1) * (1 + kernel.group),
        closing_bytes=(active > 1) * 8 * kernel.group * width,
    )
