"""The tile arithmetic and the choices of one configuration of the Triton matmul."""

from dataclasses import dataclass
from functools import cached_property

from infc.artifact.schema.kernels import LaunchGrid
from infc.formats.arithmetic import Arithmetic
from infc.formats.weights import DenseFormat, QuantizedFormat, WeightFormat, packed_bytes
from infc.targets.cuda.costs import LaunchCost
from infc.templates.expressions import Load, constant_loads
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Linear, LinearOutput
from infc.templates.triton.configs import FEW_TOKENS
from infc.templates.triton.jobs import Candidate, max_rows
from infc.templates.triton.matmul.configs import MatmulConfig
from infc.templates.triton.matmul.costs import matmul_cost
from infc.templates.triton.matmul.decoder import Decoder, QuantizedDecoder
from infc.templates.triton.matmul.fused_prologue import FusedPrologue
from infc.templates.triton.matmul.low_precision import LowPrecisionOperand
from infc.templates.triton.matmul.prologue import lists_offset, operand_end

_PREFETCH_SECONDS = 4e-6
"""About how long a matmul's programs wait for their operand. They prefetch what memory delivers in that time."""


@dataclass(frozen=True)
class OutputGroup:
    """Outputs whose matrices have the same formats, and so share one main loop."""

    outputs: list[LinearOutput]
    formats: tuple[WeightFormat, ...]
    first_row: int
    end_row: int
    is_masked: bool
    """Whether a mask picks the output to store. Triton 3.6 fails on a lone token's product in several branches."""
    halves: list[str]
    """The suffixes of the parts of a tile's tokens that have a dot each. There is one part, or two."""

    @property
    def products(self) -> range:
        return range(len(self.formats))

    @property
    def has_branches(self) -> bool:
        return len(self.outputs) > 1 and not self.is_masked


@dataclass(frozen=True)
class MatmulCandidate(Candidate):
    kernel: Linear
    config: MatmulConfig
    max_tokens: int
    fused: FusedPrologue | None
    """The prologue, if the main loop does it."""
    low_precision: LowPrecisionOperand | None
    in_wgmma_order: bool

    template = "matmul/matmul"

    @property
    def arithmetic(self) -> Arithmetic:
        if self.low_precision and self.config.activation_bits < 16:
            return self.low_precision.arithmetic
        return "f16acc" if self.config.accumulator_bits == 16 else "f16"

    @property
    def is_vector(self) -> bool:
        """Whether it has a lone token, whose prologue each program does before the loop."""
        return self.config.tile_tokens == 1

    @property
    def reads_operand(self) -> bool:
        """Whether the prologue has a launch of its own."""
        return not (self.is_vector or self.fused)

    @property
    def main_loop(self) -> str:
        if not self.reads_operand:
            return "vector" if self.is_vector else "fused"
        return {"int8": "bytes", "fp8": "bytes", "fp4": "fp4"}.get(self.arithmetic, "f16")

    @property
    def turns(self) -> int:
        return self.config.turns(self.kernel)

    @property
    def vectors(self) -> int:
        return self.config.vectors(self.kernel)

    @property
    def program_columns(self) -> int:
        return self.turns * self.config.tile_columns * self.config.warp_splits

    @property
    def is_ragged(self) -> bool:
        """Whether the last of a tile's programs has fewer turns than the others."""
        return self.program_columns * self.config.splits > self.kernel.columns

    @property
    def sums(self) -> range:
        """The indices of the sums that the main loop gathers for a norm."""
        return range(len(self.fused.sums) if self.fused else 0)

    @property
    def groups(self) -> list[OutputGroup]:
        by_formats: dict[tuple[WeightFormat, ...], list[LinearOutput]] = {}
        for output in self.kernel.outputs:
            by_formats.setdefault(tuple(matrix.format for matrix in output.matrices), []).append(output)
        groups, end = [], 0
        for formats, outputs in by_formats.items():
            first, end = end, end + sum(output.padded_rows for output in outputs)
            is_halved = len(formats) == 1 and self.config.halves_tokens(self.card, self.arithmetic)
            halves = ["_front", "_back"] if is_halved else [""]
            groups.append(
                OutputGroup(outputs, formats, first, end, self.is_vector and len(outputs) > 1, halves)
            )
        return groups

    @property
    def decoders(self) -> dict[WeightFormat, Decoder]:
        def decoder(format: WeightFormat) -> Decoder:
            if isinstance(format, DenseFormat):
                return Decoder(format, self.kernel.columns, self.config, "dense")
            if self.arithmetic in ("fp8", "fp4"):
                return Decoder(format, self.kernel.columns, self.config, "native")
            return QuantizedDecoder(
                format,
                self.kernel.columns,
                self.config,
                "quantized",
                self.arithmetic == "int8",
                self.in_wgmma_order,
            )

        return {format: decoder(format) for format in self.kernel.formats}

    @property
    def helpers(self) -> set[str]:
        """The names of the sections of `decoders/helpers.py.j2` that its decoders need."""
        quantized = [format for format in self.kernel.formats if isinstance(format, QuantizedFormat)]
        decoded, is_int8 = quantized * (self.arithmetic not in ("fp8", "fp4")), self.arithmetic == "int8"
        needed = {
            "words": quantized,
            "bytes": self.config.activation_bits < 16,
            "f16": decoded,
            "int8": is_int8,
            "int8 offsets": is_int8 and any(format.has_offset for format in decoded),
            "fp8": any(format.is_fp8 or format.group_scale_type == "e4m3" for format in decoded),
            "codebook": any(format.codebook for format in decoded),
        }
        return {name for name, is_needed in needed.items() if is_needed}

    @property
    def prefetched_columns(self) -> int:
        """The columns that each program prefetches, where all of them together fit half of L2."""
        kernel, card = self.kernel, self.card
        if self.max_tokens > FEW_TOKENS or kernel.routing:
            return 0
        budget = min(_PREFETCH_SECONDS * card.bandwidth_gb_per_second * 1e9, card.l2_mb * 2**19)
        size = sum(
            packed_bytes(each.format, output.rows, kernel.columns)
            for output in kernel.outputs
            for each in output.matrices
        )
        return int(min(1, budget / size) * kernel.columns / self.config.splits) // 64 * 64

    def prefetched_words(self, format: WeightFormat) -> int:
        """The words that it prefetches of each run of records, in whole lines."""
        return max(
            16,
            self.prefetched_columns // self.config.warp_splits * 8 * format.words // format.span // 16 * 16,
        )

    @property
    def prefetched_tables(self) -> list[tuple[Load, int]]:
        """The prologue's constants that fill a line, such as a norm's weights, and their lengths."""
        return [(load, width) for load, width in constant_loads(self.kernel.prologue) if width >= 16]

    @property
    def lists_at(self) -> int:
        return lists_offset(self.kernel, max_rows(self.kernel))

    @property
    def parts_at(self) -> int:
        """Where in scratch memory the partial sums of split programs start."""
        return operand_end(self.kernel, self.max_tokens)

    @property
    def product_words(self) -> int:
        """The words that the products of one tile's programs take there. Their `sums` follow."""
        config, matrices = self.config, max(len(output.matrices) for output in self.kernel.outputs)
        return config.splits * matrices * config.tile_rows * config.tile_tokens

    @property
    def tile_words(self) -> int:
        return self.product_words + self.config.splits * len(self.sums) * self.config.tile_tokens

    @property
    def unrolls_parts(self) -> bool:
        return self.config.tile_tokens <= FEW_TOKENS

    @property
    def in_quarters(self) -> bool:
        """Whether the epilogue of a whole tile would not fit the registers."""
        return self.config.tile_tokens > 128

    @cached_property
    def grid(self) -> LaunchGrid:
        routing = self.kernel.routing
        return LaunchGrid(
            rows_per_program=1 if routing and self.fused else self.config.tile_tokens,
            second=self.kernel.padded_rows // self.config.tile_rows,
            third=self.config.splits,
            choices=routing.choices if routing else 1,
            experts=routing.experts if routing and self.reads_operand else 0,
        )

    @property
    def counters(self) -> int:
        return self.grid.at(self.max_tokens)[0] * self.grid.second if self.config.splits > 1 else 0

    @property
    def scratch_bytes(self) -> int:
        return 4 * (
            self.low_precision.end if self.low_precision else self.parts_at + self.counters * self.tile_words
        )

    @property
    def warp_groups(self) -> bool:
        return self.config.uses_wgmma(self.card)

    def cost(self, shape: TuningShape) -> LaunchCost:
        return matmul_cost(self.kernel, self.card, self.config, shape, self.arithmetic, self.fused)
