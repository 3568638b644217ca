"""Compares infc's speed with the card's measured bandwidth, with PyTorch, and with the project's goals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from infc.selftest.tasks import FigureGroup, SpeedFigure

_DECODE_GOALS = {"f16": 0.8, "q5_k": 0.7, "q6_k": 0.6}


@dataclass(frozen=True)
class SpeedGoal:
    """A minimum speed for some work, and what was measured."""

    work: str
    minimum: float
    against: str
    """What it is a multiple of. Without it, it is a share of bandwidth."""
    figure: float | None

    def show(self, value: float) -> str:
        return f"{value:.2f} times {self.against}" if self.against else f"{value:.1%} of bandwidth"

    @property
    def cells(self) -> tuple[str, ...]:
        if self.figure is None:
            return self.work, self.show(self.minimum), "not measured", ""
        return (
            self.work,
            self.show(self.minimum),
            self.show(self.figure),
            "met" if self.figure >= self.minimum else "MISSED",
        )


class SpeedFigures:
    """A run's timings, from which shares of bandwidth and speedups over PyTorch follow."""

    def __init__(self, figures: Sequence[SpeedFigure]) -> None:
        self._figures, self._peers = (
            figures,
            {each.work: each.seconds for each in figures if each.group == "peer"},
        )
        rates = [each.bytes_read / each.seconds for each in self.of("bandwidth") if each.bytes_read]
        self.bandwidth = max(rates, default=None)

    def of(self, *groups: FigureGroup) -> list[SpeedFigure]:
        return [each for each in self._figures if each.group in groups]

    def share(self, figure: SpeedFigure) -> float | None:
        return (
            figure.bytes_read / figure.seconds / self.bandwidth
            if figure.bytes_read and self.bandwidth
            else None
        )

    def peer_seconds(self, figure: SpeedFigure) -> float | None:
        return self._peers.get(figure.peer or "")

    def _speedup(self, figures: Sequence[SpeedFigure]) -> float | None:
        """PyTorch's total time for these figures over infc's."""
        peers = [seconds for each in figures if (seconds := self.peer_seconds(each))]
        return (
            sum(peers) / sum(each.seconds for each in figures)
            if peers and len(peers) == len(figures)
            else None
        )

    def _find(
        self, group: FigureGroup, format: str, is_decode: bool, is_single: bool = False
    ) -> list[SpeedFigure]:
        return [
            each
            for each in self.of(group)
            if (each.format, bool(each.bytes_read), each.rows == 1) == (format, is_decode, is_single)
        ]

    def goals(self) -> Iterator[SpeedGoal]:
        for quant, minimum in _DECODE_GOALS.items():
            shares = map(self.share, self._find("model", quant, True, True))
            yield SpeedGoal(f"Whole-model decode, one stream, {quant}", minimum, "", next(shares, None))
        for is_single, tokens in (True, "1 token"), (False, "16 tokens"):
            speedup = self._speedup(self._find("matmul", "q4_k", True, is_single))
            yield SpeedGoal(f"q4_k matmuls of a layer, {tokens}", 2.5, "cuBLAS", speedup)
        for quant in "q4_k", "q5_k", "q6_k":
            speedup = self._speedup(self._find("matmul", quant, False))
            yield SpeedGoal(f"{quant} matmuls of a layer, 2,048 tokens", 0.8, "cuBLAS", speedup)
        for kv in "f16", "fp8":
            shares = map(self.share, self._find("attention", kv, True))
            yield SpeedGoal(
                f"Paged decode attention, 32 streams of 8,000 tokens, {kv} KV", 0.85, "", next(shares, None)
            )
        for kv in "f16", "fp8":
            speedup = self._speedup(self._find("attention", kv, False))
            yield SpeedGoal(f"Paged prefill attention, {kv} KV", 0.9, "PyTorch's flash attention", speedup)
