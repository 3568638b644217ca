"""One launch on a card, with its candidates in the order of their estimated times."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import Any

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_SEQUENCES, MAX_STEP_TOKENS
from infc.formats.arithmetic import ARITHMETIC_BITS, Arithmetic
from infc.targets.cuda import costs
from infc.targets.cuda.card import Card
from infc.targets.cuda.cubin import Cubin
from infc.templates.expressions import constant_loads
from infc.templates.jobs import KernelConfig, TuningJob, TuningShape, shape_of, templates_digest
from infc.templates.kernels import (
    Kernel,
)
from infc.templates.render import render
from infc.templates.triton import printer
from infc.templates.triton.configs import LaunchConfig, RowConfig, row_work

_MOST_SCRATCH_BYTES = 256 << 20
"""What split programs may take for their parts."""
_SPLITS = "splits", "programs"
_ARITHMETIC = "activation_bits", "accumulator_bits"


@dataclass(frozen=True)
class Candidate:
    template: str
    config: LaunchConfig
    grid: LaunchGrid
    works: tuple[costs.LaunchCost, ...]
    """One for each of the job's loads."""
    scratch_bytes: int = 0
    counters: int = 0
    parameters: Mapping[str, object] = field(default_factory=dict)
    warp_groups: bool = True

    @property
    def arithmetic(self) -> Arithmetic:
        return self.works[0].arithmetic

    def seconds(self, card: Card) -> float:
        return geometric_mean(costs.seconds(work, card) for work in self.works)

    def as_compiled(self, cubin: Cubin, shared_bytes: int) -> "Candidate":
        """With a cubin's own figures in place of the predicted ones."""
        known: dict[str, Any] = {"registers": cubin.registers, "shared_bytes": shared_bytes}
        if loop := cubin.main_loop:
            known["instructions"] = loop.instructions
            if loop.warp_products:
                known["multiply_adds"] = (
                    loop.warp_products
                    * costs.WARP_PRODUCT
                    * 16
                    // ARITHMETIC_BITS[self.arithmetic]
                    * self.config.warps
                )
        return replace(self, works=tuple(replace(work, **known) for work in self.works))


@dataclass(frozen=True)
class TritonJob(TuningJob):
    """One launch."""

    card: Card
    candidates: Mapping[KernelConfig, Candidate]

    def source(self, candidate: Candidate) -> str:
        return render(
            f"triton/{candidate.template}.py.j2",
            name=self.name,
            kernel=self.kernel,
            config=candidate.config,
            overlaps=self.card.overlaps_launches,
            print_row=printer.print_row,
            print_columns=printer.print_columns,
            print_factor=printer.print_factor,
            constant_loads=constant_loads,
            print_heads=printer.print_heads,
            print_epilogue=printer.print_epilogue,
            **candidate.parameters,
        )


def in_compile_order(configs: Sequence[KernelConfig]) -> list[KernelConfig]:
    """The order to compile in: the best of each arithmetic and tile, then other depths. Splits hardly matter."""

    def firsts(*ignored: str) -> Iterable[KernelConfig]:
        first: dict[object, KernelConfig] = {}
        for config in configs:
            first.setdefault(
                tuple(value for name, value in vars(config).items() if name not in ignored), config
            )
        return first.values()

    others = [name for name in vars(configs[0]) if name not in _ARITHMETIC] if configs else []
    return list(dict.fromkeys([*firsts(*others), *firsts(*_SPLITS, "stages"), *firsts(*_SPLITS)]))


def ranked_job(
    kernel: Kernel,
    card: Card,
    part: str,
    rows: tuple[int, int],
    loads: tuple[TuningShape, ...],
    found: Iterable[Candidate],
) -> TritonJob:
    def rank(candidate: Candidate) -> tuple[bool, float]:
        """What is expected to spill or overflow goes last, since only a cubin can tell."""
        work = candidate.works[0]
        if work.registers > costs.MAX_REGISTERS or not costs.occupancy(work, card):
            return True, work.shared_bytes
        return False, candidate.seconds(card)

    small = (each for each in found if each.grid.third == 1 or each.scratch_bytes <= _MOST_SCRATCH_BYTES)
    ranked: dict[KernelConfig, Candidate] = {
        candidate.config: candidate for candidate in sorted(small, key=rank)
    }
    return TritonJob(kernel, part, rows, loads, tuple(ranked), templates_digest("triton"), card, ranked)


def max_rows(kernel: Kernel) -> int:
    return MAX_STEP_TOKENS if kernel.axis == "tokens" else MAX_SEQUENCES


def row_job(
    kernel: Kernel,
    card: Card,
    template: str,
    part: str,
    configs: Iterable[RowConfig],
    grid: LaunchGrid,
    scratch: int = 0,
    least: int = 1,
    **parameters: object,
) -> TritonJob:
    most = max_rows(kernel)
    loads = shape_of(kernel, least), shape_of(kernel, most // 4)

    def candidate(config: RowConfig) -> Candidate:
        works = tuple(row_work(config, load.rows * grid.second * grid.third) for load in loads)
        return Candidate(template, config, grid, works, scratch, 0, parameters)

    return ranked_job(kernel, card, part, (least, most), loads, map(candidate, configs))
