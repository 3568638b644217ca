"""A job on a card is one launch, with its candidates in the order of their estimated times."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_SEQUENCES, MAX_STEP_TOKENS
from infc.formats.arithmetic import Arithmetic
from infc.targets.cuda.card import Card
from infc.targets.cuda.costs import MAX_REGISTERS, LaunchCost, mean_seconds, occupancy
from infc.templates.jobs import KernelConfig, TuningJob, TuningShape, templates_digest
from infc.templates.kernels import Kernel
from infc.templates.render import render
from infc.templates.triton import printer

FEW_TOKENS, SOME_TOKENS = 16, 128
"""The largest steps of the jobs named "few" and "some"."""
_MAX_SCRATCH_BYTES = 256 << 20
"""What split programs may take for their parts."""
_SPLITS = "splits", "programs"
_ARITHMETIC = "activation_bits", "accumulator_bits"


@dataclass(frozen=True)
class LaunchConfig(KernelConfig):
    """Triton's own options, `num_warps` and `num_stages`."""

    warps: int
    stages: int

    @property
    def threads(self) -> int:
        return 32 * self.warps


def can_use_wgmma(card: Card, rows: int, warps: int) -> bool:
    """Whether a tile is large enough for Hopper's tensor-core instruction, which four warps run together."""
    return card.has_wgmma and rows >= 64 and warps >= 4


@dataclass
class Candidate(ABC):
    """One configuration of a launch. Each template has a subclass, whose `__post_init__` makes its decisions.

    The template's variables are the members of that subclass and the fields of its `config`.
    """

    kernel: Kernel
    card: Card
    config: LaunchConfig
    template: str = field(init=False)
    grid: LaunchGrid = field(init=False)
    scratch_bytes: int = field(init=False, default=0)
    counters: int = field(init=False, default=0)
    """The integers with which its programs learn which of them is the last to finish."""
    arithmetic: Arithmetic = field(init=False, default="f16")
    warp_groups: bool = field(init=False, default=True)
    """Whether Triton may multiply with wgmma."""

    @abstractmethod
    def cost(self, shape: TuningShape) -> LaunchCost:
        """Predicts the work of a step. Registers, shared memory and instructions are fitted to Triton 3.7's cubins.

        They decide what is worth compiling, and then the cubin's own figures replace them.
        """


@dataclass(frozen=True)
class TritonJob(TuningJob):
    """One launch on one card."""

    card: Card
    candidates: Mapping[KernelConfig, Candidate]

    def source(self, candidate: Candidate) -> str:
        variables = {"name": self.name, "pointers": ", ".join(self.kernel.pointer_names), "printer": printer}
        return render(f"triton/{candidate.template}.py.j2", candidate, **variables, **vars(candidate.config))


def ranked_job(
    kernel: Kernel,
    card: Card,
    part: str,
    rows: tuple[int, int],
    shapes: tuple[TuningShape, ...],
    candidates: Iterable[Candidate],
) -> TritonJob:
    """Makes a job of a launch's candidates, for the steps whose rows are in a range."""

    def rank(candidate: Candidate) -> tuple[bool, float]:
        """What is expected to spill or overflow goes last, since only a cubin can tell."""
        costs = [candidate.cost(shape) for shape in shapes]
        if costs[0].registers > MAX_REGISTERS or not occupancy(costs[0], card):
            return True, costs[0].shared_bytes
        return False, mean_seconds(costs, card)

    small = (each for each in candidates if each.grid.third == 1 or each.scratch_bytes <= _MAX_SCRATCH_BYTES)
    ranked: dict[KernelConfig, Candidate] = {each.config: each for each in sorted(small, key=rank)}
    return TritonJob(kernel, part, rows, shapes, tuple(ranked), templates_digest("triton"), card, ranked)


def in_compile_order(configs: Sequence[KernelConfig]) -> list[KernelConfig]:
    """Sorts ranked configurations for compiling: the best of each arithmetic and tile, then other depths."""

    def firsts(*ignored: str) -> Iterable[KernelConfig]:
        first: dict[object, KernelConfig] = {}
        for config in configs:
            kept = tuple(value for name, value in vars(config).items() if name not in ignored)
            first.setdefault(kept, config)
        return first.values()

    others = [name for name in vars(configs[0]) if name not in _ARITHMETIC] if configs else []
    return list(dict.fromkeys([*firsts(*others), *firsts(*_SPLITS, "stages"), *firsts(*_SPLITS)]))


def max_rows(kernel: Kernel) -> int:
    return MAX_STEP_TOKENS if kernel.axis == "tokens" else MAX_SEQUENCES
