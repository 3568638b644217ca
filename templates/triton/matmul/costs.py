"""Predicts the work that a configuration of the Triton matmul gives a card."""

import math

from infc.formats.arithmetic import ARITHMETIC_BITS, Arithmetic
from infc.formats.weights import DenseFormat
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import WARP_PRODUCT, LaunchCost
from infc.templates.expressions import summed_width
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Linear
from infc.templates.triton.configs import FEW_TOKENS
from infc.templates.triton.matmul.configs import MatmulConfig
from infc.templates.triton.matmul.fused_prologue import FusedPrologue

_SUM_COSTS = {"f16": (1.2, 0), "f16acc": (1.7, 2), "int8": (2.1, 6), "fp8": (2.1, 2), "fp4": (2.1, 2)}
"""The registers of each element of the product, and the instructions that add a turn's sums to it."""


def _warps_along_tokens(config: MatmulConfig) -> int:
    """Triton halves the longer side of a tile, for each doubling of warps. These all decode the same weights."""
    if config.tile_tokens == 1:
        return 1
    rows, tokens = config.tile_rows // 16, config.tile_tokens // 8
    for _ in range(config.warps.bit_length() - 1):
        rows, tokens = (rows // 2, tokens) if rows >= tokens else (rows, tokens // 2)
    return config.tile_tokens // 8 // tokens


def matmul_cost(
    kernel: Linear,
    card: Card,
    config: MatmulConfig,
    shape: TuningShape,
    arithmetic: Arithmetic,
    fused: FusedPrologue | None,
) -> LaunchCost:
    rows, tokens = config.tile_rows * config.warp_splits, config.vectors(kernel)
    columns, threads = config.tile_columns, config.threads
    formats = max(
        ([matrix.format for matrix in output.matrices] for output in kernel.outputs),
        key=lambda formats: sum(format.bits for format in formats),
    )
    size = ARITHMETIC_BITS[arithmetic] / 8
    sum_registers, sum_instructions = _SUM_COSTS[arithmetic]
    quantized = sum(not isinstance(format, DenseFormat) for format in formats)
    weight_bytes = rows * columns * sum(4 * format.words / format.span for format in formats)
    wgmma, token_tiles = config.uses_wgmma(card), -(-shape.rows // config.tile_tokens)
    # The tiles of tokens that read the same weights.
    sharers, own_rows = token_tiles, shape.rows
    if routing := kernel.routing:
        own_rows = math.ceil(shape.rows * routing.choices / routing.reached(shape.rows) - 1e-9)
        sharers = -(-own_rows // tokens)
        token_tiles = round(routing.reached(shape.rows) * sharers)
    repeats = 1 if wgmma or config.halves_tokens(card, arithmetic) else _warps_along_tokens(config)
    decoded = rows * columns * quantized / threads * repeats
    if arithmetic in ("fp8", "fp4"):
        decoded /= 8
    multiply_adds, sums = rows * tokens * columns * len(formats), rows * tokens * len(formats) / threads
    is_vector = config.tile_tokens == 1
    operand_bytes = size * columns * config.warp_splits
    # A loop that makes its own operand loads fp32, and keeps one tile of fp16.
    read = 0 if is_vector else 2 * fused.loads if fused else 1
    operands = (config.stages - (not wgmma)) * read + bool(is_vector or fused)
    converted = columns * tokens / threads if fused else 0
    buffers = (config.stages - 1) * weight_bytes + operands * operand_bytes * tokens
    # A lone token's program reads its own columns in fp32, and the whole row for a norm.
    prologue_bytes = is_vector * 4 * (kernel.columns / config.splits + summed_width(kernel.prologue))
    decoding_space = min(rows, 16 * config.warps) * columns if quantized else weight_bytes
    split = config.splits > 1
    return LaunchCost(
        programs=kernel.padded_rows // config.tile_rows * token_tiles * config.splits,
        turns=config.turns(kernel),
        warps=config.warps,
        stages=config.stages,
        registers=int(48 + sum_registers * sums + (0.75 if wgmma else 0.22) * decoded + 5 * converted),
        shared_bytes=int(buffers + wgmma * decoding_space),
        # Tiles of tokens run side by side, so they share each read of the weights.
        memory_bytes=weight_bytes / sharers,
        loaded_bytes=weight_bytes + read * operand_bytes * min(tokens, own_rows),
        multiply_adds=multiply_adds,
        arithmetic=arithmetic,
        instructions=40
        + 4 * decoded
        + 6 * converted
        + (0.25 if wgmma else 1) * size * multiply_adds / config.warps / WARP_PRODUCT
        + sum_instructions * sums,
        common_bytes=size * own_rows * kernel.columns,
        closing_trips=split * (3 if tokens <= FEW_TOKENS else 1 + config.splits),
        closing_bytes=split * 8 * rows * min(tokens, own_rows) * len(formats) + prologue_bytes / 2,
    )
