"""The configurations that the Triton matmul may have, for each range of steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from infc.formats.weights import DenseFormat
from infc.targets.cuda.card import Card
from infc.templates.kernels import Linear
from infc.templates.triton.jobs import FEW_TOKENS, SOME_TOKENS, LaunchConfig
from infc.templates.triton.matmul.operand import LowPrecisionOperand

_MIN_COLUMNS = 128
"""A split matmul never gives a program fewer columns than this, or a lone turn, which would hide no load."""
_MAX_VECTORS, _SMALL_MATRIX = 16, 1 << 20
_STAGES = 2, 3, 4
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
_LOW_PRECISION_TILES = (*_WIDE_TILES, (64, 128, 8), (64, 256, 8))


@dataclass(frozen=True)
class MatmulConfig(LaunchConfig):
    """A program multiplies `tile_rows` of a matrix by `tile_tokens`, and takes `tile_columns` in each turn."""

    tile_rows: int
    tile_tokens: int
    tile_columns: int
    splits: int
    """The programs that share a tile's columns (split-K)."""
    decode_in_registers: bool = True
    """Every input of the decode is a load, so Triton does it in the registers that feed the tensor cores."""
    activation_bits: int = 16
    accumulator_bits: int = 32
    warp_splits: int = 1
    """The warps that share each row of the tile. They split the program's columns, as programs split the matrix's."""


def _divides_rows(kernel: Linear, tile_rows: int) -> bool:
    return all(output.padded_rows % tile_rows == 0 for output in kernel.outputs)


def _splits_well(turns: int, splits: int) -> bool:
    """Whether programs share so many turns evenly. Where few numbers divide them, the last may get a little less."""
    own, is_awkward = -(-turns // splits), all(turns % divisor for divisor in range(3, 9))
    return turns % splits == 0 or (is_awkward and 0 < own * splits - turns <= own // 2)


def has_few_token_tiles(kernel: Linear, rows: tuple[int, int]) -> bool:
    """Whether steps of this range bring each matrix so few tokens that a tile takes at most 16."""
    return rows[0] <= (SOME_TOKENS if kernel.routing else FEW_TOKENS)


def matmul_configs(
    kernel: Linear, card: Card, rows: tuple[int, int], operand: LowPrecisionOperand | None = None
) -> Iterator[MatmulConfig]:
    if rows[1] == 1:
        yield from _vector_configs(kernel)
        return
    few, many = has_few_token_tiles(kernel, rows), rows[0] > SOME_TOKENS
    max_splits = 32 if rows[1] <= FEW_TOKENS else 1 if many or kernel.routing else 16
    # Half a word of group scales needs a shift by the loop's counter, which keeps the decode out of registers.
    short_turns = (64,) * all(format.span == 64 for format in kernel.formats)
    for (tile_rows, tile_tokens, warps), tile_columns, stages, splits in product(
        _FEW_TILES if few else _WIDE_TILES + _WGMMA_TILES * (card.has_wgmma and not kernel.routing),
        (256, 128, *short_turns) if few else (64, 128),
        _STAGES,
        range(1, max_splits + 1),
    ):
        if (
            kernel.columns % tile_columns == 0
            and _splits_well(kernel.columns // tile_columns, splits)
            and (splits == 1 or kernel.columns // splits >= max(_MIN_COLUMNS, 2 * tile_columns))
            and (many or tile_tokens <= 64)
            # A short matrix needs short tiles to reach most multiprocessors.
            and (not few or tile_rows <= max(128, sum(output.rows for output in kernel.outputs) // 4))
            and _divides_rows(kernel, tile_rows)
        ):
            in_registers = few or tile_columns > 64 or card.has_wgmma
            yield MatmulConfig(warps, stages, tile_rows, tile_tokens, tile_columns, splits, in_registers)
    if operand:
        columns, bits = operand.tile_columns, operand.bits
        for (tile_rows, tile_tokens, warps), stages in product(_LOW_PRECISION_TILES, _STAGES):
            if _divides_rows(kernel, tile_rows):
                yield MatmulConfig(warps, stages, tile_rows, tile_tokens, columns, 1, activation_bits=bits)


def converts_cheaply(kernel: Linear, config: MatmulConfig) -> bool:
    """Whether a loop that makes its own operand has enough weights to spread that work over.

    Dense weights leave instructions to spare, and a small matrix takes less time than a launch for its prologue.
    """
    weights = sum(output.padded_rows * len(output.matrices) for output in kernel.outputs) * kernel.columns
    if weights < _SMALL_MATRIX or all(isinstance(format, DenseFormat) for format in kernel.formats):
        return True
    rows = config.tile_rows * max(len(output.matrices) for output in kernel.outputs)
    return rows >= max(128, config.threads)


def _vector_configs(kernel: Linear) -> Iterator[MatmulConfig]:
    """The configurations for a lone token. A program's turns are the columns of one tile of the tensor cores."""
    span = max(format.span for format in kernel.formats)
    # Triton does not pipeline the loads of dense weights that warps share out.
    has_dense = any(isinstance(format, DenseFormat) for format in kernel.formats)
    for (tile_rows, warps, warp_splits), tile_columns, stages, turns in product(
        _VECTOR_TILES, (256, 128, *(64,) * (span <= 64)), _STAGES, range(1, _MAX_VECTORS + 1)
    ):
        own_columns = warp_splits * turns * tile_columns
        splits = -(-kernel.columns // own_columns)
        if warp_splits > 1:
            shares_out = not has_dense and kernel.columns % own_columns == turns * tile_columns % span == 0
        else:
            every, rest = divmod(kernel.columns, tile_columns)
            shares_out = not rest and turns == -(-every // splits) and (every % splits == 0 or turns > 5)
        if shares_out and (splits == 1 or turns >= 2) and _divides_rows(kernel, tile_rows):
            yield MatmulConfig(warps, stages, tile_rows, 1, tile_columns, splits, warp_splits=warp_splits)
