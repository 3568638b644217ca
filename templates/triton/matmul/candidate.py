"""One configuration of the Triton matmul: its tile arithmetic, its choices and its cost."""

import math
from dataclasses import dataclass

from infc.artifact.schema.kernels import LaunchGrid
from infc.formats.arithmetic import ARITHMETIC_BITS
from infc.formats.weights import DenseFormat, WeightFormat, packed_bytes
from infc.targets.cuda.costs import WARP_PRODUCT, LaunchCost
from infc.templates.expressions import Load, subexpressions
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Linear, LinearOutput
from infc.templates.render import power_of_two
from infc.templates.triton.jobs import FEW_TOKENS, Candidate, can_use_wgmma, max_rows
from infc.templates.triton.matmul.configs import MatmulConfig
from infc.templates.triton.matmul.decoder import Decoder
from infc.templates.triton.matmul.fused_prologue import FusedPrologue
from infc.templates.triton.matmul.operand import LowPrecisionOperand, lists_offset, operand_end

_SUM_COSTS = {"f16": (1.2, 0), "f16acc": (1.7, 2), "int8": (2.1, 6), "fp8": (2.1, 2), "fp4": (2.1, 2)}
"""The registers of each element of the product, and the instructions that add a turn's sums to it."""
_PREFETCH_SECONDS = 4e-6
"""About how long a matmul's programs wait for their operand. They prefetch what memory delivers in that time."""


class OutputGroup:
    """Outputs whose matrices have the same formats, and so share one main loop."""

    def __init__(self, outputs: list[LinearOutput], first_row: int, matmul: "MatmulCandidate") -> None:
        self.outputs, self.first_row = outputs, first_row
        self.end_row = first_row + sum(output.padded_rows for output in outputs)
        self.formats = outputs[0].formats
        self.products = range(len(self.formats))
        self.is_masked = len(outputs) > 1 and matmul.is_vector
        """Whether a mask picks the output to store. Triton 3.6 fails on a lone token's product in branches."""
        self.has_branches = len(outputs) > 1 and not matmul.is_vector
        self.halves = ["_front", "_back"] if len(self.formats) == 1 and matmul.halves_tokens else [""]
        """The suffixes of the parts of a tile's tokens that have a dot each."""


@dataclass
class MatmulCandidate(Candidate):
    """One matmul launch. A job has hundreds, so what is slow to work out and only its source needs is a property."""

    kernel: Linear
    config: MatmulConfig
    max_tokens: int
    fused: FusedPrologue | None
    """The prologue, if the main loop does it."""
    low_precision: LowPrecisionOperand | None
    in_wgmma_order: bool

    template = "matmul/matmul"

    def __post_init__(self) -> None:
        kernel, config, routing = self.kernel, self.config, self.kernel.routing
        rows, tokens, splits = config.tile_rows, config.tile_tokens, config.splits
        if self.low_precision and config.activation_bits < 16:
            self.arithmetic = self.low_precision.arithmetic
        elif config.accumulator_bits == 16:
            self.arithmetic = "f16acc"
        self.is_vector = tokens == 1
        """Whether it has a lone token, whose prologue each program does before the loop."""
        self.reads_operand = not (self.is_vector or self.fused)
        """Whether the prologue has a launch of its own."""
        # With few tokens, wgmma would only cost registers.
        self.warp_groups = tokens > FEW_TOKENS and can_use_wgmma(self.card, rows, config.warps)
        is_tall = rows >= max(16 * config.warps, tokens // 2)
        self.halves_tokens = self.arithmetic == "int8" and is_tall and not self.warp_groups
        """Whether a lone matrix meets its tokens in two dots, which spreads the warps along its rows."""
        self.unrolls_parts = tokens <= FEW_TOKENS
        self.in_quarters = tokens > 128
        """Whether the epilogue of a whole tile would not fit the registers."""

        self.turns = -(-kernel.columns // (config.tile_columns * config.warp_splits * splits))
        self.vectors = max(8, power_of_two(self.turns)) if self.is_vector else tokens
        """What the tensor cores multiply by at once: tokens, or a lone token's activations for each turn."""
        self.program_columns = self.turns * config.tile_columns * config.warp_splits
        self.is_ragged = self.program_columns * splits > kernel.columns
        """Whether the last of a tile's programs has fewer turns than the others."""
        self.sums = range(len(self.fused.sums) if self.fused else 0)
        """The indices of the sums that the main loop gathers for a norm."""
        self.grid = LaunchGrid(
            rows_per_program=1 if routing and self.fused else tokens,
            second=kernel.padded_rows // rows,
            third=splits,
            choices=routing.choices if routing else 1,
            experts=routing.experts if routing and self.reads_operand else 0,
        )
        if routing and self.fused and not routing.pointer:
            self.grid = self.grid.model_copy(update={"rows_per_program": 0, "programs": routing.experts})

        self.lists_at = lists_offset(kernel, max_rows(kernel))
        self.parts_at = operand_end(kernel, self.max_tokens)
        """Where in scratch memory the partial sums of split programs start."""
        self.product_words = splits * max(len(output.matrices) for output in kernel.outputs) * rows * tokens
        """The words that the products of one tile's programs take there. Their `sums` follow."""
        self.tile_words = self.product_words + splits * len(self.sums) * tokens
        self.counters = self.grid.at(self.max_tokens)[0] * self.grid.second if splits > 1 else 0
        parts_end = self.parts_at + self.counters * self.tile_words
        self.scratch_bytes = 4 * (self.low_precision.end if self.low_precision else parts_end)

    @property
    def main_loop(self) -> str:
        if not self.reads_operand:
            return "vector" if self.is_vector else "fused"
        return {"int8": "bytes", "fp8": "bytes", "fp4": "fp4"}.get(self.arithmetic, "f16")

    @property
    def groups(self) -> list[OutputGroup]:
        groups: list[OutputGroup] = []
        for formats in dict.fromkeys(output.formats for output in self.kernel.outputs):
            outputs = [output for output in self.kernel.outputs if output.formats == formats]
            groups.append(OutputGroup(outputs, groups[-1].end_row if groups else 0, self))
        return groups

    @property
    def decoders(self) -> dict[WeightFormat, Decoder]:
        return {
            format: Decoder(format, self.kernel.columns, self.config, self.arithmetic, self.in_wgmma_order)
            for format in self.kernel.formats
        }

    @property
    def helpers(self) -> set[str]:
        """The names of the sections of `decoders/helpers.py.j2` that its decoders need."""
        return {name for decoder in self.decoders.values() for name in decoder.helpers()}

    @property
    def prefetched_columns(self) -> int:
        """The columns that each program prefetches, where all of them together fit half of L2."""
        kernel, card = self.kernel, self.card
        if self.max_tokens > FEW_TOKENS or kernel.routing:
            return 0
        budget = min(_PREFETCH_SECONDS * card.bandwidth_gb_per_second * 1e9, card.l2_mb * 2**19)
        matrices = [(format, output.rows) for output in kernel.outputs for format in output.formats]
        size = sum(packed_bytes(format, rows, kernel.columns) for format, rows in matrices)
        return int(min(1, budget / size) * kernel.columns / self.config.splits) // 64 * 64

    def prefetched_words(self, format: WeightFormat) -> int:
        """The words that it prefetches of each run of records, in whole lines."""
        words = self.prefetched_columns // self.config.warp_splits * 8 * format.words // format.span
        return max(16, words // 16 * 16)

    @property
    def prefetched_tables(self) -> list[tuple[Load, int]]:
        """The prologue's loads that fill a line and are the same for every token, such as a norm's weights."""
        loads = (
            (each, span.width)
            for span in self.kernel.prologue.spans
            if span.width >= 16
            for each in subexpressions(span.value)
            if isinstance(each, Load) and (each.row_stride, each.column_stride, each.pick) == (0, 1, None)
        )
        return list(dict.fromkeys(loads))

    def cost(self, shape: TuningShape) -> LaunchCost:
        kernel, config, arithmetic, fused = self.kernel, self.config, self.arithmetic, self.fused
        rows, tokens = config.tile_rows * config.warp_splits, self.vectors
        columns, threads = config.tile_columns, config.threads
        formats = max(kernel.outputs, key=lambda output: sum(each.bits for each in output.formats)).formats
        size = ARITHMETIC_BITS[arithmetic] / 8
        sum_registers, sum_instructions = _SUM_COSTS[arithmetic]
        quantized = sum(not isinstance(format, DenseFormat) for format in formats)
        weight_bytes = rows * columns * sum(4 * format.words / format.span for format in formats)
        wgmma, token_tiles = self.warp_groups, -(-shape.rows // config.tile_tokens)
        # The tiles of tokens that read the same weights.
        sharers, own_rows = token_tiles, shape.rows
        if routing := kernel.routing:
            own_rows = math.ceil(shape.rows * routing.choices / routing.reached(shape.rows) - 1e-9)
            sharers = -(-own_rows // tokens)
            token_tiles = round(routing.reached(shape.rows) * sharers)
        repeats = 1 if wgmma or self.halves_tokens else _warps_along_tokens(config)
        decoded = rows * columns * quantized / threads * repeats
        if arithmetic in ("fp8", "fp4"):
            decoded /= 8
        multiply_adds, sums = rows * tokens * columns * len(formats), rows * tokens * len(formats) / threads
        operand_bytes = size * columns * config.warp_splits
        # A loop that makes its own operand loads fp32, and keeps one tile of fp16.
        read = 0 if self.is_vector else 2 * fused.loads if fused else 1
        operands = (config.stages - (not wgmma)) * read + bool(self.is_vector or fused)
        converted = columns * tokens / threads if fused else 0
        buffers = (config.stages - 1) * weight_bytes + operands * operand_bytes * tokens
        # A lone token's program reads its own columns in fp32, and the whole row for a norm.
        own_columns = kernel.columns / config.splits
        prologue_bytes = 4 * (own_columns + kernel.prologue.summed_width) if self.is_vector else 0
        decoding_space = min(rows, 16 * config.warps) * columns if quantized else weight_bytes
        split = config.splits > 1
        return LaunchCost(
            programs=kernel.padded_rows // config.tile_rows * token_tiles * config.splits,
            turns=self.turns,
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


def _warps_along_tokens(config: MatmulConfig) -> int:
    """Triton halves the longer side of a tile, for each doubling of warps. These all decode the same weights."""
    if config.tile_tokens == 1:
        return 1
    rows, tokens = config.tile_rows // 16, config.tile_tokens // 8
    for _ in range(config.warps.bit_length() - 1):
        rows, tokens = (rows // 2, tokens) if rows >= tokens else (rows, tokens // 2)
    return config.tile_tokens // 8 // tokens
