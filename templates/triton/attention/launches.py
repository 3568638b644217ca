"""The launches of paged attention on a card: their configurations, tile arithmetic and costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_SEQUENCES, MAX_STEP_TOKENS
from infc.formats.kv_cache import PAGE_TOKENS
from infc.formats.weights import round_up
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import WARP_PRODUCT, LaunchCost
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Attention, SparseAttention
from infc.templates.render import power_of_two
from infc.templates.triton.jobs import (
    FEW_TOKENS,
    Candidate,
    LaunchConfig,
    TritonJob,
    can_use_wgmma,
    ranked_job,
)
from infc.templates.triton.rows import row_ops_job

AttentionPart = Literal["tokens", "decodes", "prompts", "all", "selected"]
"""What a launch takes: each token of a small step, the sequences with one new token, those with several, or all.
Sparse attention has one launch, which takes each token's selection."""
_DECODING = "tokens", "decodes", "selected"
_SMALL_STEPS, _LARGE_STEPS = (1, FEW_TOKENS), (FEW_TOKENS + 1, MAX_STEP_TOKENS)
_PARTS: dict[AttentionPart, tuple[tuple[int, int], list[TuningShape]]] = {
    "tokens": (_SMALL_STEPS, [TuningShape(1, 0, 512), TuningShape(1, 0, 8192), TuningShape(8, 0, 1024)]),
    # The decodes may be a large batch, or a long one beside a prompt.
    "decodes": (_LARGE_STEPS, [TuningShape(32, 0, 2048), TuningShape(1, 16, 8192)]),
    "prompts": (_LARGE_STEPS, [TuningShape(0, 256, 4096), TuningShape(0, 2048, 2048)]),
    "all": ((1, MAX_STEP_TOKENS), [TuningShape(8, 0, 1024), TuningShape(0, 512, 2048)]),
    "selected": ((1, MAX_STEP_TOKENS), [TuningShape(1, 0, 8192), TuningShape(MAX_SEQUENCES, 0, 2048)]),
}
"""Each launch's range of rows, and the decodes, prompt and context of its typical steps."""


@dataclass(frozen=True)
class AttentionConfig(LaunchConfig):
    tile_rows: int
    tile_keys: int
    programs: int
    """For each multiprocessor."""
    warp_groups: bool
    """Whether it uses Hopper's large tensor-core instructions."""


def _tile_width(kernel: Attention) -> int:
    return max(32, power_of_two(kernel.cache.width))


def _group(kernel: Attention) -> int:
    """The query heads that a program takes together. All of a latent's would not fit its registers."""
    limit = 16 if kernel.is_latent else kernel.group
    return max(size for size in range(1, limit + 1) if kernel.group % size == 0)


@dataclass
class AttentionCandidate(Candidate):
    """No grid follows the contexts or the sequences. Programs find their own work in the step table."""

    kernel: Attention
    config: AttentionConfig
    part: AttentionPart
    deterministic: bool = False

    template = "attention/attention"
    max_tokens = FEW_TOKENS
    unsplit_tiles = 3
    """A context of up to this many tiles is read sooner than its parts could be merged."""
    starting_tiles = 2
    """Starting and finishing a sequence takes about as long as reading this many."""
    prefetched_pages = 128 // PAGE_TOKENS
    page_shift = PAGE_TOKENS.bit_length() - 1
    log2_e = math.log2(math.e)

    def __post_init__(self) -> None:
        kernel, config, cache, part = self.kernel, self.config, self.kernel.cache, self.part
        self.is_decoding = part in _DECODING
        """Whether a tile has one token, whose context is split between programs."""
        self.warp_groups = config.warp_groups
        self.tile_width = _tile_width(kernel)
        self.extra_width = max(32, power_of_two(kernel.extra.cache.width)) if kernel.extra else 0
        self.group = _group(kernel)
        self.heads = cache.heads * kernel.group // self.group
        """The groups of query heads. Each reads its own head of the cache, or all read a latent's only one."""
        self.tile_group = power_of_two(self.group)
        self.tile_tokens = config.tile_rows // self.group
        self.tile_pages = config.tile_keys // PAGE_TOKENS
        self.is_chained = not (self.is_decoding or cache.format.largest_code or config.warp_groups)
        """With mma.sync, Triton gives each warp whole rows only in chained products no wider than they are high."""
        self.in_halves = (
            self.is_chained and not kernel.extra and self.tile_width == 2 * config.tile_rows == config.threads
        )
        """Whether values are multiplied in two halves, which makes those products square."""

        self.writes = [output for output in kernel.outputs if output.cache and part == "tokens"]
        """The keys and values that it computes and caches itself."""
        self.stored = [output for output in kernel.outputs if not output.cache]
        """The row ops' other outputs."""
        self.written = min(FEW_TOKENS, max(1, 4 * config.threads // self.tile_width))
        """The new tokens that are cached at once: those that give each thread one 128-bit load."""
        self.merged = min(16, max(2, 64 * config.threads // (self.tile_group * self.tile_width)))
        """The parts that are merged at once: those that give each thread up to 64 numbers."""
        self.part_floats = self.group * cache.width + round_up(self.group, 16)
        """A part is each query's result, then each one's log-sum."""

        tokens = {"tokens": 1, "decodes": 0, "selected": 0}.get(part, self.tile_tokens)
        programs = max(1, config.programs * self.card.multiprocessors // self.heads)
        self.grid = LaunchGrid(rows_per_program=tokens, programs=programs, second=self.heads)
        if self.is_decoding:
            self.counters = {"tokens": FEW_TOKENS, "decodes": MAX_SEQUENCES}.get(part, programs) * self.heads
            self.scratch_bytes = 4 * (programs * self.heads + self.counters) * self.part_floats

    def cost(self, shape: TuningShape) -> LaunchCost:
        kernel, config, cache, merged = self.kernel, self.config, self.kernel.cache, self.merged
        rows, keys, width, threads = config.tile_rows, config.tile_keys, self.tile_width, config.threads
        limit = kernel.longest_list if isinstance(kernel, SparseAttention) else kernel.window
        context = min(shape.context, limit or shape.context)
        if not shape.decodes:
            tiles = programs = -(-shape.prompt // self.tile_tokens)
            turns, parts = max(context - shape.prompt / 2, context / 2) / keys + 0.5, 1.0
        else:
            tiles, length = 1, -(-context // keys)
            room = max(self.part == "selected", self.grid.programs / shape.decodes)
            parts = min(
                room if self.is_decoding else 1,
                math.sqrt(length * merged),
                length if length > self.unsplit_tiles else 1,
            )
            turns = math.ceil(length / (max(1, int(parts)) if self.part == "tokens" else parts))
            programs, parts = math.ceil(shape.decodes * length / turns), math.ceil(length / turns)
        tile_codes = keys * (width + (self.extra_width if kernel.is_latent else width))
        tile_bytes = tile_codes * cache.format.code_bytes
        converted = tile_codes / threads * (cache.format.code_bytes == 1)
        # A warp takes at least 8 keys, so with too few the warps repeat each other's scores.
        repeats = max(1, 8 * config.warps * 16 / (rows * keys))
        multiply_adds, sums = (1 + repeats) * rows * keys * width, rows * (width + keys) / threads
        wgmma, stages = config.warp_groups, config.stages
        return LaunchCost(
            programs=programs * self.heads,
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
            closing_bytes=(parts > 1) * 8 * self.group * width,
        )


def attention_jobs(kernel: Attention, card: Card, deterministic: bool) -> Iterator[TritonJob]:
    if kernel.outputs:
        # With few tokens, attention does the row ops itself.
        yield row_ops_job(kernel, card, "rows", 1 if deterministic else FEW_TOKENS + 1)
    parts = ["all"] if deterministic else ["tokens", "decodes", "prompts"]
    parts = ["selected"] if isinstance(kernel, SparseAttention) else parts
    for part, (rows, typical) in _PARTS.items():
        if part not in parts:
            continue
        shapes = tuple(replace(shape, context=min(shape.context, kernel.max_context)) for shape in typical)
        candidates = [
            AttentionCandidate(kernel, card, each, part, deterministic)
            for each in _configs(kernel, card, part)
        ]
        if part == "tokens" and card.overlaps_launches:
            candidates = _fitting_beside_matmuls(candidates, card, shapes[0])
        yield ranked_job(kernel, card, part, rows, shapes, candidates)


def _fitting_beside_matmuls(
    candidates: list[AttentionCandidate], card: Card, shape: TuningShape
) -> list[AttentionCandidate]:
    """Keeps those with little enough shared memory to start early, which timing a launch alone would not show."""
    sized = [(each, each.cost(shape).shared_bytes) for each in candidates]
    # Wide heads still get room for a pipeline.
    pipelined = min(size for each, size in sized if each.config.stages > 2 and each.config.tile_keys >= 32)
    return [each for each, size in sized if size <= max(card.shared_bytes_per_multiprocessor // 3, pipelined)]


def _configs(kernel: Attention, card: Card, part: AttentionPart) -> Iterator[AttentionConfig]:
    width, min_rows = _tile_width(kernel), max(16, power_of_two(_group(kernel)))
    decoding = part in _DECODING
    # In "all", a lone decode pays for a whole tile.
    heights = (16,) if decoding else (16, 32) if part == "all" else (16, 32, 64, 128)
    for rows, keys, warps, stages, programs in product(
        sorted({max(height, min_rows) for height in heights}),
        (16, 32, 64, 128),
        (4, 8),
        (2, 3, 4),
        (1, 2, 3, 4) if decoding else (2,),
    ):
        # A warp takes 16 rows. With too few the warps share rows, which pays only where registers are short.
        is_spread = decoding or rows >= 16 * warps or rows <= 32 or width > 128
        if rows == min_rows or (is_spread and rows * width <= 4096 * warps):
            for wgmma in sorted({False, not kernel.is_latent and can_use_wgmma(card, rows, warps)}):
                yield AttentionConfig(warps, stages, rows, keys, programs, warp_groups=wgmma)
