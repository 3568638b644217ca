"""For each kernel, the launches that carry it out on a card, and each launch's candidates, best first."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field

from infc.artifact.formats import Format, round_up
from infc.artifact.manifest import Grid
from infc.artifact.step import MOST_SEQUENCES, MOST_TOKENS
from infc.targets.catalog import Card
from infc.templates import triton_rows
from infc.templates.kernels import Attention, Embedding, Kernel, Linear, Rows, Sample, Section
from infc.templates.render import power_of_two, render
from infc.templates.triton_spaces import (
    FEW,
    LEAST_SHARE,
    SOME,
    AttentionConfig,
    Config,
    RowConfig,
    attention_configs,
    matmul_configs,
    row_configs,
)


@dataclass(frozen=True)
class Candidate:
    template: str
    config: Config
    grid: Grid
    scratch_bytes: int = 0
    counters: int = 0
    parameters: Mapping[str, object] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, int]:
        return {name: int(value) for name, value in asdict(self.config).items()}


@dataclass(frozen=True)
class Job:
    """One launch to choose a candidate for."""

    kernel: Kernel
    part: str
    rows: tuple[int, int]
    candidates: tuple[Candidate, ...]

    @property
    def name(self) -> str:
        return f"{self.kernel.name}_{self.part}".rstrip("_")

    def source(self, candidate: Candidate) -> str:
        return render(
            f"triton/{candidate.template}.py.j2",
            name=self.name,
            kernel=self.kernel,
            config=candidate.config,
            print_row=triton_rows.print_row,
            print_epilogue=triton_rows.print_epilogue,
            **candidate.parameters,
        )


def jobs_for(kernel: Kernel, card: Card, deterministic: bool = False) -> Iterator[Job]:
    """In launch order. A step runs those whose range holds its rows.

    Tile shapes decide the order of sums, so a deterministic kernel has one cubin for every step.
    """
    most = MOST_TOKENS if kernel.axis == "tokens" else MOST_SEQUENCES
    match kernel:
        case Linear():
            yield from _linear_jobs(kernel, card, most, deterministic)
        case Attention():
            yield from _attention_jobs(kernel, card, deterministic)
        case Rows():
            tiles = (
                power_of_two(output.row.groups) * power_of_two(output.row.width) for output in kernel.outputs
            )
            grid = Grid(second=len(kernel.outputs))
            yield Job(
                kernel,
                "",
                (1, most),
                tuple(Candidate("rows", config, grid) for config in row_configs(max(tiles))),
            )
        case Embedding():
            config = RowConfig(warps=4, tile_columns=512)
            grid = Grid(second=-(-kernel.columns // config.tile_columns))
            yield Job(kernel, "", (1, most), (Candidate("embedding", config, grid),))
        case Sample():
            widest = min(8192, max(128, power_of_two(kernel.vocabulary)))
            configs = [
                RowConfig(warps=max(1, widest // 512), tile_columns=widest // fewer) for fewer in (1, 2, 4)
            ]
            candidates = tuple(
                Candidate(
                    "sample", config, Grid(), 4 * most * round_up(kernel.vocabulary, config.tile_columns)
                )
                for config in configs
            )
            yield Job(kernel, "", (1, most), candidates)


def _linear_jobs(kernel: Linear, card: Card, most: int, deterministic: bool) -> Iterator[Job]:
    def operand_end(rows: int) -> int:
        """Scratch holds each token's scale, then the fp16 operand, then any partial products."""
        return MOST_TOKENS + rows * kernel.columns // 2

    configs = row_configs(power_of_two(kernel.columns))
    yield Job(
        kernel,
        "prologue",
        (1, most),
        tuple(Candidate("prologue", config, Grid(), 4 * operand_end(most)) for config in configs),
    )

    classes = {"few": (1, FEW), "some": (FEW + 1, SOME), "many": (SOME + 1, most)}
    if kernel.axis == "samples":
        classes = {"few": (1, FEW), "some": (FEW + 1, most)}
    if deterministic:
        classes = {"all": (1, most)}
    widest = max(len(section.matrices) for section in kernel.sections)
    # Sections whose matrices have the same formats share one main loop.
    families: dict[tuple[Format, ...], list[Section]] = {}
    for section in kernel.sections:
        families.setdefault(tuple(matrix.format for matrix in section.matrices), []).append(section)
    for part, rows in classes.items():
        candidates = []
        for config in matmul_configs(kernel, card, rows):
            row_tiles = sum(section.padded_rows for section in kernel.sections) // config.tile_rows
            grid = Grid(rows_per_program=config.tile_tokens, second=row_tiles, third=config.splits)
            tiles = grid.at(rows[1])[0] * row_tiles if config.splits > 1 else 0
            parts = tiles * config.splits * widest * config.tile_rows * config.tile_tokens
            parameters = {
                "parts_at": operand_end(rows[1]),
                "widest": widest,
                "families": list(families.values()),
            }
            candidates.append(
                Candidate("matmul", config, grid, 4 * (operand_end(rows[1]) + parts), tiles, parameters)
            )
        yield Job(kernel, part, rows, tuple(candidates))


def _attention_jobs(kernel: Attention, card: Card, deterministic: bool) -> Iterator[Job]:
    def candidate(takes: str, config: AttentionConfig, most: int) -> Candidate:
        per_program = {"tokens": 1, "decodes": 0}.get(takes, config.tile_rows // kernel.group)
        grid = Grid(
            rows_per_program=per_program,
            program_per_sequence=takes != "tokens",
            second=kernel.cache.heads,
            third=config.splits,
        )
        units = grid.at(most)[0] * kernel.cache.heads if config.splits > 1 else 0
        scratch = 4 * units * kernel.group * config.splits * (kernel.cache.width + 4)
        parameters = {"takes": takes, "has_fp8": card.has_fp8, "least_share": LEAST_SHARE}
        return Candidate("attention", config, grid, scratch, units, parameters)

    ranges = {"tokens": (1, FEW), "decodes": (FEW + 1, MOST_TOKENS), "prompts": (FEW + 1, MOST_TOKENS)}
    for takes, rows in ({"all": (1, MOST_TOKENS)} if deterministic else ranges).items():
        configs = attention_configs(kernel, card, takes)
        yield Job(kernel, takes, rows, tuple(candidate(takes, config, rows[1]) for config in configs))
