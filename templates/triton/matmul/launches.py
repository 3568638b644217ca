"""The launches of a linear kernel on a card: its prologue, and a matmul for each class of step sizes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from infc.formats.weights import DenseFormat
from infc.targets.cuda.card import Card
from infc.templates.jobs import shape_of
from infc.templates.kernels import Linear
from infc.templates.render import power_of_two
from infc.templates.triton.jobs import FEW_TOKENS, SOME_TOKENS, TritonJob, max_rows, ranked_job
from infc.templates.triton.matmul.candidate import MatmulCandidate
from infc.templates.triton.matmul.configs import converts_cheaply, has_few_token_tiles, matmul_configs
from infc.templates.triton.matmul.fused_prologue import FusedPrologue, fuse_prologue
from infc.templates.triton.matmul.operand import PrologueCandidate, accumulates_in_f16, low_precision_operand
from infc.templates.triton.rows import row_configs, row_job


@dataclass(frozen=True)
class _StepClass:
    """The steps that one matmul serves."""

    name: str
    rows: tuple[int, int]
    typical_rows: tuple[int, ...]
    fused: FusedPrologue | None = None


def linear_jobs(kernel: Linear, card: Card, deterministic: bool, activation_bits: int) -> Iterator[TritonJob]:
    classes, bits = _step_classes(kernel, card, deterministic), 16 if deterministic else activation_bits
    low_precision = low_precision_operand(kernel, card, bits)
    f16acc = not (low_precision or deterministic) and accumulates_in_f16(kernel, card)
    # Only decoded weights come in another order than wgmma's own.
    reorders = card.has_wgmma and not all(isinstance(format, DenseFormat) for format in kernel.formats)
    wide = [each.rows[0] for each in classes if not has_few_token_tiles(kernel, each.rows)]
    wgmma_from = min(wide, default=0) * reorders
    prologues = [
        PrologueCandidate(kernel, card, config, low_precision, f16acc, wgmma_from)
        for config in row_configs(power_of_two(kernel.columns))
    ]
    first_unfused = next(each.rows[0] for each in classes if each.rows[1] > 1 and not each.fused)
    yield row_job(prologues, "prologue", first_unfused)
    for each in classes:
        operand = low_precision if each.name == "many" else None
        configs = list(matmul_configs(kernel, card, each.rows, operand))
        if f16acc and each.name == "many":
            configs += [replace(config, accumulator_bits=16) for config in configs]
        in_wgmma_order = 0 < wgmma_from <= each.rows[0]
        candidates = [
            MatmulCandidate(kernel, card, config, each.rows[1], each.fused, operand, in_wgmma_order)
            for config in configs
            if not each.fused or converts_cheaply(kernel, config)
        ]
        shapes = tuple(shape_of(kernel, rows) for rows in each.typical_rows)
        yield ranked_job(kernel, card, each.name, each.rows, shapes, candidates)


def _step_classes(kernel: Linear, card: Card, deterministic: bool) -> list[_StepClass]:
    limit = max_rows(kernel)
    if deterministic:
        return [_StepClass("all", (1, limit), (1, FEW_TOKENS, limit // 4))]
    # Small steps need no launch for the prologue, unless it has to put the columns in another order.
    first, fused = (1, None) if kernel.places else (2, fuse_prologue(kernel.prologue))
    if not any(converts_cheaply(kernel, each) for each in matmul_configs(kernel, card, (first, FEW_TOKENS))):
        fused = None
    some, typical = SOME_TOKENS if kernel.axis == "tokens" else limit, (32, SOME_TOKENS)
    if routing := kernel.routing:
        # An expert sees only a share of a step's tokens.
        some = min(limit, max(SOME_TOKENS, power_of_two(FEW_TOKENS * routing.experts // routing.choices)))
        typical = 32, some
    classes = (
        _StepClass("one", (1, first - 1), (1,)),
        _StepClass("few", (first, FEW_TOKENS), (first, FEW_TOKENS), fused),
        _StepClass("some", (FEW_TOKENS + 1, some), typical),
        _StepClass("many", (some + 1, limit), (limit,) if routing else (512, limit)),
    )
    return [each for each in classes if each.rows[0] <= each.rows[1]]
