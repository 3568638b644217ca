"""For each kernel, the launches that carry it out on a card, with their grids, scratch and candidates."""

import math
from collections.abc import Iterable, Iterator

from infc.artifact.arithmetic import DEFAULT_ACTIVATION_BITS
from infc.artifact.formats import Format, packed_bytes, round_up
from infc.artifact.manifest import Grid
from infc.artifact.step import MOST_SEQUENCES, MOST_TOKENS
from infc.targets.card import Card
from infc.templates import triton_rows
from infc.templates import triton_spaces as spaces
from infc.templates.card_jobs import Candidate, CardJob, ranked_job
from infc.templates.jobs import Load, load_of
from infc.templates.kernels import (
    Attention,
    Convolution,
    Delta,
    Embedding,
    Kernel,
    Linear,
    Recall,
    Rows,
    Sample,
    Section,
)
from infc.templates.narrow import Narrow, narrow_form
from infc.templates.recurrent_spaces import programs_of, recurrent_configs, recurrent_work
from infc.templates.render import QUEUE_COUNTERS, power_of_two
from infc.templates.triton_spaces import FEW, SOME, RowConfig

_WIDEST_INNER_PROLOGUE = 8192
"""A matmul's few warps hold a token's whole row in registers. A wider one has a launch of its own."""
_EARLY_SECONDS = 4e-6
"""About how long a matmul's programs wait for their operand. They prefetch what memory delivers in that time."""


def jobs_for(
    kernel: Kernel, card: Card, deterministic: bool = False, activation_bits: int = DEFAULT_ACTIVATION_BITS
) -> Iterator[CardJob]:
    """In launch order. A step runs those whose range holds its rows.

    Tile shapes decide the order of sums, so a deterministic kernel has one cubin for every step.
    """
    most = MOST_TOKENS if kernel.axis == "tokens" else MOST_SEQUENCES

    def row_job(
        template: str,
        part: str,
        configs: Iterable[RowConfig],
        grid: Grid,
        scratch: int = 0,
        columns: int = 0,
        least: int = 1,
        **parameters: object,
    ) -> CardJob:
        """With `columns`, each program loops over that many."""
        loads = load_of(kernel, least), load_of(kernel, most // 4)

        def candidate(config: RowConfig) -> Candidate:
            turns = max(1, math.ceil(columns / config.tile_columns))
            works = tuple(
                spaces.row_work(config, load.rows * grid.second * grid.third, turns) for load in loads
            )
            return Candidate(template, config, grid, works, scratch, 0, parameters)

        return ranked_job(kernel, card, part, (least, most), loads, map(candidate, configs))

    match kernel:
        case Linear():
            configs = spaces.row_configs(power_of_two(kernel.columns))
            bits, end = 16 if deterministic else activation_bits, _operand_end(kernel, most)
            narrow = narrow_form(kernel, card, bits, SOME + 1, end)
            is_inner = not deterministic and kernel.columns <= _WIDEST_INNER_PROLOGUE
            scratch, least = 4 * (narrow.end if narrow else end), FEW + 1 if is_inner else 1
            grid, lists_at = (
                Grid(second=1 + bool(kernel.routing), choices=kernel.input_rows),
                _lists_at(kernel, most),
            )
            yield row_job(
                "prologue", "prologue", configs, grid, scratch, least=least, narrow=narrow, lists_at=lists_at
            )
            yield from _matmul_jobs(kernel, card, most, deterministic, is_inner, narrow)
        case Attention():
            yield from _attention_jobs(kernel, card, deterministic)
        case Rows():
            shares = list(map(triton_rows.share_of, kernel.outputs))
            grid = Grid(second=len(shares), third=max(share.parts for share in shares))
            yield row_job(
                "rows", "", spaces.row_configs(max(share.size for share in shares)), grid, shares=shares
            )
        case Embedding():
            yield row_job("embedding", "", spaces.row_configs(512), Grid(second=-(-kernel.columns // 512)))
        case Recall():
            yield row_job("recall", "", spaces.row_configs(512), Grid(second=-(-kernel.width // 512)))
        case Convolution() | Delta():
            yield from _recurrent_jobs(kernel, card, deterministic)
        case Sample():
            widest = min(8192, max(128, power_of_two(kernel.vocabulary)))
            configs = [config for fewer in (1, 2, 4) for config in spaces.row_configs(widest // fewer)]
            scratch = 4 * most * round_up(kernel.vocabulary, widest)
            yield row_job("sample", "", configs, Grid(), scratch, kernel.vocabulary)


def _recurrent_jobs(kernel: Convolution | Delta, card: Card, deterministic: bool) -> Iterator[CardJob]:
    """A program's tokens come one after another. Only the delta rule's tiles of them change the order of its sums."""
    decodes, prompt, every = (
        (Load(decodes=1), Load(decodes=FEW)),
        Load(prompt=512, context=512),
        (1, MOST_TOKENS),
    )
    classes: dict[str, tuple[tuple[int, int], tuple[Load, ...]]] = {"": (every, (*decodes, prompt))}
    if isinstance(kernel, Delta) and not deterministic:
        classes = {"tokens": (every, decodes), "prompts": ((FEW + 1, MOST_TOKENS), (prompt,))}
    for part, (rows, loads) in classes.items():
        template = "delta_tiles" if part == "prompts" else type(kernel).__name__.lower()
        candidates, parameters = [], {"longest": FEW if part else 0}
        for config in recurrent_configs(kernel, tiled=part == "prompts"):
            grid = Grid(rows_per_program=0, program_per_sequence=True, second=programs_of(kernel, config))
            works = tuple(recurrent_work(kernel, config, load) for load in loads)
            candidates.append(Candidate(template, config, grid, works, 0, 0, parameters))
        yield ranked_job(kernel, card, part, rows, loads, candidates)


def _lists_at(kernel: Linear, rows: int) -> int:
    return (MOST_TOKENS + rows * kernel.columns // 2) * kernel.input_rows


def _operand_end(kernel: Linear, rows: int) -> int:
    """Scratch holds each row's scale, the fp16 operand and the experts' lists, then a narrow form or partial sums."""
    if not kernel.routing:
        return _lists_at(kernel, rows)
    # One prologue serves all classes of tile, so the lists lie past the longest operand.
    return _lists_at(kernel, MOST_TOKENS) + (1 + kernel.routing.experts) * MOST_TOKENS


def _early_columns(kernel: Linear, card: Card, config: spaces.MatmulConfig) -> int:
    """The columns that each program prefetches, where all of them together fit half of L2."""
    budget = min(_EARLY_SECONDS * card.bandwidth_gb_per_second * 1e9, card.l2_mb * 2**19)
    size = sum(
        packed_bytes(each.format, section.rows, kernel.columns)
        for section in kernel.sections
        for each in section.matrices
    )
    return int(min(1, budget / size) * kernel.columns / config.splits) // 64 * 64


def _matmul_jobs(
    kernel: Linear, card: Card, most: int, deterministic: bool, inner_prologue: bool, narrow: Narrow | None
) -> Iterator[CardJob]:
    # Each class's range of rows, and the rows of its typical steps.
    classes: dict[str, tuple[tuple[int, int], tuple[int, ...]]] = {
        "few": ((1, FEW), (1, FEW)),
        "some": ((FEW + 1, SOME), (32, SOME)),
        "many": ((SOME + 1, most), (512, most)),
    }
    if kernel.axis == "samples":
        classes = {"few": classes["few"], "some": ((FEW + 1, most), (32, SOME))}
    routing = kernel.routing
    if routing:
        # An expert sees only a share of a step's tokens.
        sparse = min(most, max(SOME, power_of_two(FEW * routing.experts // routing.choices)))
        classes["some"], classes["many"] = ((FEW + 1, sparse), (32, sparse)), ((sparse + 1, most), (most,))
        classes = {part: each for part, each in classes.items() if each[0][0] <= most}
    if deterministic:
        classes = {"all": ((1, most), (1, FEW, most // 4))}
    widest = max(len(section.matrices) for section in kernel.sections)
    # Sections whose matrices have the same formats share one main loop.
    families: dict[tuple[Format, ...], list[Section]] = {}
    for section in kernel.sections:
        families.setdefault(tuple(matrix.format for matrix in section.matrices), []).append(section)
    for part, (rows, typical) in classes.items():
        loads, parts_at = tuple(load_of(kernel, count) for count in typical), _operand_end(kernel, rows[1])
        own = narrow if part == "many" else None
        configs = [*spaces.matmul_configs(kernel, rows), *(spaces.narrow_configs(kernel, own) if own else ())]
        candidates = []
        for config in configs:
            arithmetic = own.arithmetic if own and config.activation_bits < 16 else "f16"
            has_prologue = inner_prologue and part == "few"
            parameters = {
                "parts_at": parts_at,
                "lists_at": _lists_at(kernel, most),
                "widest": widest,
                "families": list(families.values()),
                "arithmetic": arithmetic,
                "narrow": own,
                "halves_tokens": spaces.halves_tokens(card, config, arithmetic),
                "has_prologue": has_prologue,
                "early_columns": _early_columns(kernel, card, config) if part == "few" and not routing else 0,
            }
            row_tiles = sum(section.padded_rows for section in kernel.sections) // config.tile_rows
            grid = Grid(rows_per_program=config.tile_tokens, second=row_tiles, third=config.splits)
            if routing:
                lists = {"rows_per_program": 1} if has_prologue else {"experts": routing.experts}
                grid = grid.model_copy(update={"choices": routing.choices, **lists})
            tiles = grid.at(rows[1])[0] * row_tiles if config.splits > 1 else 0
            parts = tiles * config.splits * widest * config.tile_rows * config.tile_tokens
            works = tuple(spaces.matmul_work(kernel, card, config, load, arithmetic) for load in loads)
            scratch = 4 * (own.end if own else parts_at + parts)
            candidates.append(
                Candidate("matmul", config, grid, works, scratch, QUEUE_COUNTERS + tiles, parameters)
            )
        yield ranked_job(kernel, card, part, rows, loads, candidates)


def _attention_jobs(kernel: Attention, card: Card, deterministic: bool) -> Iterator[CardJob]:
    def load(decodes: int, prompt: int, context: int) -> Load:
        return Load(decodes, prompt, min(context, kernel.max_context))

    # Past 16 rows, the decodes may be a large batch, or a long one beside a prompt.
    classes = {
        "tokens": ((1, FEW), (load(1, 0, 8192), load(8, 0, 1024))),
        "decodes": ((FEW + 1, MOST_TOKENS), (load(32, 0, 1024), load(1, 16, 8192))),
        "prompts": ((FEW + 1, MOST_TOKENS), (load(0, 256, 4096), load(0, 2048, 2048))),
    }
    if deterministic:
        classes = {"all": ((1, MOST_TOKENS), (load(8, 0, 1024), load(0, 512, 2048)))}
    for takes, (rows, loads) in classes.items():
        parameters = {"takes": takes, "least_share": spaces.LEAST_SHARE}
        candidates = []
        for config in spaces.attention_configs(kernel, takes):
            grid = Grid(
                rows_per_program={"tokens": 1, "decodes": 0}.get(takes, config.tile_rows // kernel.group),
                program_per_sequence=takes != "tokens",
                second=kernel.cache.heads,
                third=config.splits,
            )
            units = grid.at(rows[1])[0] * kernel.cache.heads if config.splits > 1 else 0
            scratch = 4 * units * kernel.group * config.splits * (kernel.cache.width + 4)
            works = tuple(spaces.attention_work(kernel, card, takes, config, each) for each in loads)
            candidates.append(Candidate("attention", config, grid, works, scratch, units, parameters))
        yield ranked_job(kernel, card, takes, rows, loads, candidates)
