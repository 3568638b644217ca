"""The records that the runner and a case's process exchange. PyTorch's cases import nothing else of infc."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

PHASES = "correctness", "sanitizer", "speed", "tuning"
DeviceKind = Literal["cards", "cpu", "simulated"]
FigureGroup = Literal[
    "bandwidth", "model", "launching", "matmul", "kernel", "attention", "sampling", "stage", "peer", "tuning"
]


@dataclass(frozen=True)
class SelftestTask:
    """One case of the self-test. Its name starts with its phase."""

    name: str
    function: str
    """The dotted name of its function, which takes a `TaskContext` and the arguments, and yields checks and figures."""
    model: str | None = None
    """The name of the artifact that it runs."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    seconds: float = 90
    """Its time limit on a card."""
    card_gb: float = 1.5
    """About what it takes of a card's memory."""
    packages: tuple[str, ...] = ()
    """Without these it is skipped."""
    sanitizer: str | None = None
    """The tool of compute-sanitizer that it runs under."""

    @property
    def phase(self) -> str:
        return self.name.partition("/")[0]

    @property
    def runs_alone(self) -> bool:
        return self.phase in ("speed", "tuning")


class StepShape(NamedTuple):
    """A step that is timed, in which each stream computes the last `tokens` of its context."""

    streams: int
    tokens: int
    context: int

    @property
    def rows(self) -> int:
        return self.streams * self.tokens

    @property
    def model_work(self) -> str:
        return f"decode, {self.streams} at once" if self.tokens == 1 else f"prefill of {self.tokens}"

    @property
    def attention_work(self) -> str:
        if self.tokens == 1:
            return f"decode attention, {self.streams} x {self.context} tokens"
        return f"prefill attention, {self.tokens} tokens"


@dataclass(frozen=True)
class TimedSizes:
    """The sizes of the steps that are timed."""

    decode: StepShape
    batch: StepShape
    prefill: StepShape
    long_decode: StepShape
    budget: float
    """Seconds for one timing."""
    cold_bytes: int
    """What must be read between two reads of the same data for it to leave the cache."""

    @property
    def steps(self) -> tuple[StepShape, ...]:
        """The steps of a whole model."""
        return self.decode, self.batch, self.prefill


_ON_CARDS = TimedSizes(
    StepShape(1, 1, 256), StepShape(16, 1, 256), StepShape(1, 2048, 2048), StepShape(32, 1, 8000), 0.04, 2**28
)
_SIMULATED = TimedSizes(
    StepShape(1, 1, 8), StepShape(2, 1, 8), StepShape(1, 20, 20), StepShape(2, 1, 140), 0, 2**16
)


@dataclass(frozen=True)
class TaskContext:
    """The devices and files that a case runs with."""

    device: DeviceKind
    simulated: tuple[Mapping[str, Any], ...]
    """The contents of the simulated cards' target files."""
    ordinal: int
    """The card that is timed."""
    records: str
    """The file of tuning records."""
    artifact: str = ""

    @property
    def is_real(self) -> bool:
        """Only a real card has the time for the largest steps, and for many repeats."""
        return self.device == "cards"

    @property
    def sizes(self) -> TimedSizes:
        return _ON_CARDS if self.is_real else _SIMULATED


@dataclass(frozen=True)
class CheckSummary:
    """The outcome of some comparisons with one subject."""

    subject: str
    count: int
    summary: str
    failures: tuple[str, ...] = ()


@dataclass(frozen=True)
class SpeedFigure:
    """The measured time of one piece of work."""

    group: FigureGroup
    work: str
    seconds: float
    bytes_read: float | None = None
    """This is given for work that memory bandwidth should bound."""
    peer: str | None = None
    """The `work` of the peer's figure for the same."""
    format: str = ""
    """The format of the weights, or for attention that of the KV cache."""
    rows: int = 0
    detail: str = ""


class CaseSkipped(Exception):
    """The case cannot run here. The message says why."""


def best_seconds(work: Callable[[], object], finish: Callable[[], object], budget: float) -> float:
    """The quickest of three timings, each of as many runs as fill the budget. A budget of 0 runs once."""

    def timed(runs: int) -> float:
        began = time.perf_counter()
        for _ in range(runs):
            work()
        finish()
        return (time.perf_counter() - began) / runs

    first = timed(1)
    if not budget:
        return first
    runs = max(1, min(500, int(budget / timed(1))))
    return min(timed(runs) for _ in range(3))


def matmul_work(rows: int, shape: tuple[int, int]) -> str:
    return f"linear {shape[0]} x {shape[1]}, {rows} tokens"
