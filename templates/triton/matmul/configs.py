"""The configurations of the Triton matmul, and the work that each would give a card."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from infc.formats.arithmetic import ARITHMETIC_BITS, Arithmetic
from infc.formats.weights import DenseFormat
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import WARP_PRODUCT, LaunchCost
from infc.templates.expressions import summed_width
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Linear
from infc.templates.render import power_of_two
from infc.templates.triton.configs import FEW_TOKENS, SOME_TOKENS, LaunchConfig, uses_warp_groups
from infc.templates.triton.matmul.fused_prologue import FusedPrologue
from infc.templates.triton.matmul.low_precision import LowPrecisionOperand

_LEAST_COLUMNS = 128
"""A split matmul never gives a program fewer columns than this, or a lone turn, which would hide no load."""
_MOST_VECTORS, _SMALL_MATRIX = 16, 1 << 20
_DEPTHS = 2, 3, 4
# Rows of the matrix, tokens and warps.
_FEW_TILES = (64, 16, 4), (32, 16, 2), (128, 16, 4), (128, 16, 8), (256, 16, 8)
# Rows of the matrix, warps, and warps that share a row.
_VECTOR_TILES = (
    (32, 2, 1),
    (64, 4, 1),
    (128, 4, 1),
    (128, 8, 1),
    (16, 4, 4),
    (32, 4, 4),
    (16, 8, 8),
    (32, 8, 8),
)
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
_WGMMA_TILES = (128, 256, 8), (64, 256, 4)
_NARROW_NUMBER_TILES = (*_WIDE_TILES, (64, 128, 8), (64, 256, 8))
_SUM_COSTS = {"f16": (1.2, 0), "f16acc": (1.7, 2), "int8": (2.1, 6), "fp8": (2.1, 2), "fp4": (2.1, 2)}
"""The registers of each element of the product, and the instructions that add a turn's sums to it."""


@dataclass(frozen=True, kw_only=True)
class MatmulConfig(LaunchConfig):
    tile_rows: int
    tile_tokens: int
    tile_columns: int
    splits: int
    decode_in_registers: bool
    """Every input of the decode is a load, so Triton does it in the registers that feed the tensor cores."""
    activation_bits: int = 16
    accumulator_bits: int = 32
    warp_splits: int = 1
    """The warps that share each row of the tile. They split the program's columns, as programs split the matrix's."""

    def turns(self, kernel: Linear) -> int:
        """Of the main loop."""
        return -(-kernel.columns // (self.tile_columns * self.warp_splits * self.splits))

    def vectors(self, kernel: Linear) -> int:
        """What the tensor cores multiply by at once: tokens, or a lone token's activations for each turn."""
        return self.tile_tokens if self.tile_tokens > 1 else max(8, power_of_two(self.turns(kernel)))


def _splits_well(turns: int, splits: int) -> bool:
    """Whether programs share so many turns evenly. Where few numbers divide them, the last may get a little less."""
    own, is_awkward = -(-turns // splits), all(turns % divisor for divisor in range(3, 9))
    return turns % splits == 0 or (is_awkward and 0 < own * splits - turns <= own // 2)


def has_few_token_tiles(kernel: Linear, rows: tuple[int, int]) -> bool:
    """Whether steps of this range bring each matrix so few tokens that a tile takes at most 16."""
    return rows[0] <= (SOME_TOKENS if kernel.routing else FEW_TOKENS)


def matmul_configs(kernel: Linear, card: Card, rows: tuple[int, int]) -> Iterator[MatmulConfig]:
    if rows[1] == 1:
        yield from vector_configs(kernel)
        return
    few, many = has_few_token_tiles(kernel, rows), rows[0] > SOME_TOKENS
    # Half a word of group scales needs a shift by the loop's counter, which keeps the decode out of registers.
    short_turns = (64,) * all(format.span == 64 for format in kernel.formats)
    for (tile_rows, tile_tokens, warps), tile_columns, stages, splits in product(
        _FEW_TILES if few else _WIDE_TILES + _WGMMA_TILES * (card.has_wgmma and not kernel.routing),
        (256, 128, *short_turns) if few else (64, 128),
        _DEPTHS,
        (1,)
        if many or (kernel.routing and rows[1] > FEW_TOKENS)
        else range(1, 33 if rows[1] <= FEW_TOKENS else 17),
    ):
        if (
            kernel.columns % tile_columns == 0
            and _splits_well(kernel.columns // tile_columns, splits)
            and (splits == 1 or kernel.columns // splits >= max(_LEAST_COLUMNS, 2 * tile_columns))
            and (many or tile_tokens <= 64)
            # A short matrix needs short tiles to reach most multiprocessors.
            and (not few or tile_rows <= max(128, sum(section.rows for section in kernel.sections) // 4))
            and all(section.padded_rows % tile_rows == 0 for section in kernel.sections)
        ):
            yield MatmulConfig(
                warps=warps,
                stages=stages,
                tile_rows=tile_rows,
                tile_tokens=tile_tokens,
                tile_columns=tile_columns,
                splits=splits,
                decode_in_registers=few or tile_columns > 64 or card.has_wgmma,
            )


def converts_cheaply(kernel: Linear, config: MatmulConfig) -> bool:
    """Whether a loop that makes its own operand has enough weights to spread that work over.

    Dense weights leave instructions to spare, and a small matrix takes less time than a launch for its prologue.
    """
    weights = sum(section.padded_rows * len(section.matrices) for section in kernel.sections) * kernel.columns
    if weights < _SMALL_MATRIX or all(isinstance(format, DenseFormat) for format in kernel.formats):
        return True
    rows = config.tile_rows * max(len(section.matrices) for section in kernel.sections)
    return rows >= max(128, 32 * config.warps)


def vector_configs(kernel: Linear) -> Iterator[MatmulConfig]:
    """For a lone token. A program's turns are the columns of one tile of the tensor cores."""
    span = max(format.span for format in kernel.formats)
    # Triton does not pipeline the loads of dense weights that warps share out.
    has_dense = any(isinstance(format, DenseFormat) for format in kernel.formats)
    for (tile_rows, warps, warp_splits), tile_columns, stages, turns in product(
        _VECTOR_TILES, (256, 128, *(64,) * (span <= 64)), _DEPTHS, range(1, _MOST_VECTORS + 1)
    ):
        own_columns = warp_splits * turns * tile_columns
        splits = -(-kernel.columns // own_columns)
        if warp_splits > 1:
            shares_out = not has_dense and kernel.columns % own_columns == turns * tile_columns % span == 0
        else:
            every, rest = divmod(kernel.columns, tile_columns)
            shares_out = not rest and turns == -(-every // splits) and (every % splits == 0 or turns > 5)
        if (
            shares_out
            and (splits == 1 or turns >= 2)
            and all(section.padded_rows % tile_rows == 0 for section in kernel.sections)
        ):
            yield MatmulConfig(
                warps=warps,
                stages=stages,
                tile_rows=tile_rows,
                tile_tokens=1,
                tile_columns=tile_columns,
                splits=splits,
                decode_in_registers=True,
                warp_splits=warp_splits,
            )


def narrow_configs(kernel: Linear, narrow: LowPrecisionOperand) -> Iterator[MatmulConfig]:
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


def _warps_along_tokens(config: MatmulConfig) -> int:
    """Triton halves the longer side of a tile, for each doubling of warps. These all decode the same weights."""
    if config.tile_tokens == 1:
        return 1
    rows, tokens = config.tile_rows // 16, config.tile_tokens // 8
    for _ in range(config.warps.bit_length() - 1):
        rows, tokens = (rows // 2, tokens) if rows >= tokens else (rows, tokens // 2)
    return config.tile_tokens // 8 // tokens


def uses_wgmma(card: Card, config: MatmulConfig) -> bool:
    """With few tokens it would only cost registers."""
    return config.tile_tokens > FEW_TOKENS and uses_warp_groups(card, config.tile_rows, config.warps)


def halves_tokens(card: Card, config: MatmulConfig, arithmetic: Arithmetic) -> bool:
    """Whether a lone matrix meets its tokens in two dots, which spreads the warps along its rows."""
    is_tall = config.tile_rows >= max(16 * config.warps, config.tile_tokens // 2)
    return arithmetic == "int8" and is_tall and not uses_wgmma(card, config)


def matmul_work(
    kernel: Linear,
    card: Card,
    config: MatmulConfig,
    load: TuningShape,
    arithmetic: Arithmetic,
    fused: FusedPrologue | None,
) -> LaunchCost:
    rows, tokens, columns, threads = (
        config.tile_rows * config.warp_splits,
        config.vectors(kernel),
        config.tile_columns,
        32 * config.warps,
    )
    formats = max(
        ([matrix.format for matrix in section.matrices] for section in kernel.sections),
        key=lambda formats: sum(format.bits for format in formats),
    )
    size = ARITHMETIC_BITS[arithmetic] / 8
    sum_registers, sum_instructions = _SUM_COSTS[arithmetic]
    quantized = sum(not isinstance(format, DenseFormat) for format in formats)
    weight_bytes = rows * columns * sum(4 * format.words / format.span for format in formats)
    grouped, token_tiles = (
        uses_wgmma(card, config),
        -(-load.rows // config.tile_tokens),
    )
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
    is_vector = config.tile_tokens == 1
    operand_bytes = size * columns * config.warp_splits
    # A loop that makes its own operand loads fp32, and keeps one tile of fp16.
    read = 0 if is_vector else 2 * fused.loads if fused else 1
    operands = (config.stages - (not grouped)) * read + bool(is_vector or fused)
    converted = columns * tokens / threads if fused else 0
    buffers = (config.stages - 1) * weight_bytes + operands * operand_bytes * tokens
    # A lone token's program reads its own columns in fp32, and the whole row for a norm.
    prologue_bytes = is_vector * 4 * (kernel.columns / config.splits + summed_width(kernel.prologue))
    decoding_space = min(rows, 16 * config.warps) * columns if quantized else weight_bytes
    split = config.splits > 1
    return LaunchCost(
        programs=sum(section.padded_rows for section in kernel.sections)
        // config.tile_rows
        * token_tiles
        * config.splits,
        turns=config.turns(kernel),
        warps=config.warps,
        stages=config.stages,
        registers=int(48 + sum_registers * sums + (0.75 if grouped else 0.22) * decoded + 5 * converted),
        shared_bytes=int(buffers + grouped * decoding_space),
        # Tiles of tokens run side by side, so they share each read of the weights.
        memory_bytes=weight_bytes / sharers,
        loaded_bytes=weight_bytes + read * operand_bytes * min(tokens, own_rows),
        multiply_adds=multiply_adds,
        arithmetic=arithmetic,
        instructions=40
        + 4 * decoded
        + 6 * converted
        + (0.25 if grouped else 1) * size * multiply_adds / config.warps / WARP_PRODUCT
        + sum_instructions * sums,
        common_bytes=size * own_rows * kernel.columns,
        closing_trips=split * (3 if tokens <= FEW_TOKENS else 1 + config.splits),
        closing_bytes=split * 8 * rows * min(tokens, own_rows) * len(formats) + prologue_bytes / 2,
    )
