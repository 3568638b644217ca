"""The launches of paged attention on a card, and the configurations that each may have."""

from collections.abc import Iterator
from itertools import product

from infc.artifact.step import MAX_STEP_TOKENS
from infc.targets.cuda.card import Card
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Attention
from infc.templates.render import power_of_two
from infc.templates.triton.attention.candidate import (
    DECODING,
    AttentionCandidate,
    AttentionConfig,
    AttentionPart,
    tile_width_of,
)
from infc.templates.triton.configs import FEW_TOKENS, can_use_wgmma
from infc.templates.triton.jobs import TritonJob, ranked_job
from infc.templates.triton.rows import row_ops_job

_SMALL_STEPS, _LARGE_STEPS = (1, FEW_TOKENS), (FEW_TOKENS + 1, MAX_STEP_TOKENS)
_PARTS: dict[AttentionPart, tuple[tuple[int, int], list[tuple[int, int, int]]]] = {
    "tokens": (_SMALL_STEPS, [(1, 0, 512), (1, 0, 8192), (8, 0, 1024)]),
    # The decodes may be a large batch, or a long one beside a prompt.
    "decodes": (_LARGE_STEPS, [(32, 0, 2048), (1, 16, 8192)]),
    "prompts": (_LARGE_STEPS, [(0, 256, 4096), (0, 2048, 2048)]),
    "all": ((1, MAX_STEP_TOKENS), [(8, 0, 1024), (0, 512, 2048)]),
}
"""Each launch's range of rows, and the decodes, prompt and context of its typical steps."""


def attention_jobs(kernel: Attention, card: Card, deterministic: bool) -> Iterator[TritonJob]:
    if kernel.outputs:
        # With few tokens, attention does the row ops itself.
        yield row_ops_job(kernel, card, "rows", 1 if deterministic else FEW_TOKENS + 1)
    for part, (rows, typical) in _PARTS.items():
        if (part == "all") != deterministic:
            continue
        shapes = tuple(
            TuningShape(decodes, prompt, min(end, kernel.max_context)) for decodes, prompt, end in typical
        )
        candidates = [
            AttentionCandidate(kernel, card, config, part) for config in _configs(kernel, card, part)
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
    width, min_rows = tile_width_of(kernel), max(16, power_of_two(kernel.group))
    decoding = part in DECODING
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
            for wgmma in sorted({False, can_use_wgmma(card, rows, warps)}):
                yield AttentionConfig(
                    warps=warps,
                    stages=stages,
                    tile_rows=rows,
                    tile_keys=keys,
                    programs=programs,
                    warp_groups=wgmma,
                )
