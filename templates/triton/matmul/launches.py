"""The launches of a linear kernel on a card."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_STEP_TOKENS
from infc.formats.arithmetic import Arithmetic
from infc.formats.weights import DenseFormat, WeightFormat, packed_bytes
from infc.targets.cuda.card import Card
from infc.templates.jobs import shape_of
from infc.templates.kernels import Linear, LinearOutput
from infc.templates.render import power_of_two
from infc.templates.triton.configs import FEW_TOKENS, SOME_TOKENS, row_configs
from infc.templates.triton.jobs import Candidate, TritonJob, max_rows, ranked_job, row_job
from infc.templates.triton.matmul import configs as spaces
from infc.templates.triton.matmul.fused_prologue import FusedPrologue, fuse_prologue
from infc.templates.triton.matmul.low_precision import (
    LowPrecisionOperand,
    accumulates_in_f16,
    low_precision_operand,
)

_EARLY_SECONDS = 4e-6
"""About how long a matmul's programs wait for their operand. They prefetch what memory delivers in that time."""


@dataclass(frozen=True)
class _TileClass:
    name: str
    rows: tuple[int, int]
    """The least and the most of its steps."""
    typical: tuple[int, ...]
    fused: FusedPrologue | None = None
    """If its main loop does the prologue."""
    narrow: LowPrecisionOperand | None = None
    f16acc: bool = False
    """Whether the prologue leaves room to accumulate in fp16."""

    @property
    def needs_prologue(self) -> bool:
        return self.rows[1] > 1 and not self.fused


def linear_jobs(kernel: Linear, card: Card, deterministic: bool, activation_bits: int) -> Iterator[TritonJob]:
    most, classes = max_rows(kernel), _tile_classes(kernel, card, deterministic)
    end = _operand_end(kernel, most)
    narrow = low_precision_operand(
        kernel, card, 16 if deterministic else activation_bits, SOME_TOKENS + 1, end
    )
    f16acc = not (narrow or deterministic) and accumulates_in_f16(kernel, card)
    # Only decoded weights come in another order than wgmma's own.
    reorders = card.has_wgmma and not all(isinstance(format, DenseFormat) for format in kernel.formats)
    wide = [each.rows[0] for each in classes if not spaces.has_few_token_tiles(kernel, each.rows)]
    wgmma_from = min(wide, default=0) * reorders
    yield row_job(
        kernel,
        card,
        "prologue",
        "prologue",
        row_configs(power_of_two(kernel.columns)),
        LaunchGrid(second=1 + bool(kernel.routing), choices=kernel.input_rows),
        4 * (narrow.end if narrow else end),
        least=next(each.rows[0] for each in classes if each.needs_prologue),
        narrow=narrow,
        lists_at=_lists_at(kernel, most),
        wgmma_from=wgmma_from,
        f16acc_from=(SOME_TOKENS + 1) * f16acc,
    )
    for each in classes:
        tiles = replace(each, narrow=narrow, f16acc=f16acc) if each.name == "many" else each
        yield _matmul_job(kernel, card, tiles, in_wgmma_order=0 < wgmma_from <= each.rows[0])


def _tile_classes(kernel: Linear, card: Card, deterministic: bool) -> list[_TileClass]:
    most = max_rows(kernel)
    if deterministic:
        return [_TileClass("all", (1, most), (1, FEW_TOKENS, most // 4))]
    # Small steps need no launch for the prologue, unless it has to put the columns in another order.
    least, fused = (1, None) if kernel.places else (2, fuse_prologue(kernel.prologue))
    if not any(
        spaces.converts_cheaply(kernel, each)
        for each in spaces.matmul_configs(kernel, card, (least, FEW_TOKENS))
    ):
        fused = None
    some, typical = SOME_TOKENS if kernel.axis == "tokens" else most, (32, SOME_TOKENS)
    if routing := kernel.routing:
        # An expert sees only a share of a step's tokens.
        some = min(most, max(SOME_TOKENS, power_of_two(FEW_TOKENS * routing.experts // routing.choices)))
        typical = 32, some
    classes = (
        _TileClass("one", (1, least - 1), (1,)),
        _TileClass("few", (least, FEW_TOKENS), (least, FEW_TOKENS), fused),
        _TileClass("some", (FEW_TOKENS + 1, some), typical),
        _TileClass("many", (some + 1, most), (most,) if routing else (512, most)),
    )
    return [each for each in classes if each.rows[0] <= each.rows[1]]


def _lists_at(kernel: Linear, rows: int) -> int:
    return (MAX_STEP_TOKENS + rows * kernel.columns // 2) * kernel.input_rows


def _operand_end(kernel: Linear, rows: int) -> int:
    """Scratch holds each row's scale, the fp16 operand and the experts' lists, then a narrow form or partial sums."""
    if not kernel.routing:
        return _lists_at(kernel, rows)
    # One prologue serves all classes of tile, so the lists lie past the longest operand.
    return _lists_at(kernel, MAX_STEP_TOKENS) + (1 + kernel.routing.experts) * MAX_STEP_TOKENS


def _early_columns(kernel: Linear, card: Card, config: spaces.MatmulConfig) -> int:
    """The columns that each program prefetches, where all of them together fit half of L2."""
    budget = min(_EARLY_SECONDS * card.bandwidth_gb_per_second * 1e9, card.l2_mb * 2**19)
    size = sum(
        packed_bytes(each.format, section.rows, kernel.columns)
        for section in kernel.sections
        for each in section.matrices
    )
    return int(min(1, budget / size) * kernel.columns / config.splits) // 64 * 64


def _matmul_job(kernel: Linear, card: Card, tiles: _TileClass, in_wgmma_order: bool) -> TritonJob:
    routing, most, narrow = kernel.routing, tiles.rows[1], tiles.narrow
    loads, parts_at = tuple(shape_of(kernel, rows) for rows in tiles.typical), _operand_end(kernel, most)
    widest = max(len(section.matrices) for section in kernel.sections)
    # Sections whose matrices have the same formats share one main loop.
    families: dict[tuple[WeightFormat, ...], list[LinearOutput]] = {}
    for section in kernel.sections:
        families.setdefault(tuple(matrix.format for matrix in section.matrices), []).append(section)

    def candidate(config: spaces.MatmulConfig) -> Candidate:
        wide: Arithmetic = "f16acc" if config.accumulator_bits == 16 else "f16"
        arithmetic = narrow.arithmetic if narrow and config.activation_bits < 16 else wide
        parameters = {
            "parts_at": parts_at,
            "lists_at": _lists_at(kernel, max_rows(kernel)),
            "widest": widest,
            "families": list(families.values()),
            "arithmetic": arithmetic,
            "narrow": narrow,
            "fused": tiles.fused,
            "halves_tokens": spaces.halves_tokens(card, config, arithmetic),
            "in_wgmma_order": in_wgmma_order,
            "early_columns": _early_columns(kernel, card, config)
            if most <= FEW_TOKENS and not routing
            else 0,
        }
        grid = LaunchGrid(
            rows_per_program=1 if routing and tiles.fused else config.tile_tokens,
            second=sum(section.padded_rows for section in kernel.sections) // config.tile_rows,
            third=config.splits,
            choices=routing.choices if routing else 1,
            experts=routing.experts if routing and tiles.needs_prologue else 0,
        )
        counters = grid.at(most)[0] * grid.second if config.splits > 1 else 0
        sums = len(tiles.fused.sums) if tiles.fused else 0
        parts = counters * config.splits * (widest * config.tile_rows + sums) * config.tile_tokens
        works = tuple(
            spaces.matmul_work(kernel, card, config, load, arithmetic, tiles.fused) for load in loads
        )
        scratch, wgmma = 4 * (narrow.end if narrow else parts_at + parts), spaces.uses_wgmma(card, config)
        return Candidate("matmul", config, grid, works, scratch, counters, parameters, wgmma)

    configs = list(spaces.matmul_configs(kernel, card, tiles.rows))
    if narrow:
        configs += spaces.narrow_configs(kernel, narrow)
    if tiles.f16acc:
        configs += [replace(config, accumulator_bits=16) for config in configs]
    configs = [config for config in configs if not tiles.fused or spaces.converts_cheaply(kernel, config)]
    return ranked_job(kernel, card, tiles.name, tiles.rows, loads, map(candidate, configs))
