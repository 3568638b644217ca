"""Shares a model's layers between a pipeline's devices by their memory and speed, when compiling and again at load."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from infc.artifact.schema.program import Program
from infc.artifact.schema.stages import HostMachine, OptimizationGoal, by_stage
from infc.errors import InfcError
from infc.targets.catalog import TargetDevice
from infc.targets.memory import MemoryModel, PoolSizer, StageMemory
from infc.targets.speed import SpeedModel, StageTime, slowest

DEFAULT_KV_TOKENS = 32768
"""With no --max-context, speed is not given up to hold more than this."""
LayerRange = tuple[int, int]
LayerSplit = tuple[LayerRange, ...]
"""Each stage's first layer, and the one after its last."""


class PreviousPlan(NamedTuple):
    """The plan of the artifact that a build starts from."""

    tokens: int
    """What it had to hold, if it could."""
    split: LayerSplit | None
    """None if the targets or the goal are new."""
    reason: str = ""


@dataclass(frozen=True)
class DeviceBudget:
    """A device, and the bytes that it has for weights, buffers and KV. Infinite for a CPU of unstated size."""

    target: TargetDevice
    bytes: float
    shard: Program | None = None
    """What it runs, if it is one of a tensor-parallel stage."""


def split_by_counts(counts: Sequence[int] | None, stages: int, layers: int) -> LayerSplit | None:
    """The split that `--split` asks for, if it is given."""
    if stages > layers:
        raise InfcError(
            f"{stages} stages need as many layers, and the model has {layers}. Use fewer targets."
        )
    if counts is None:
        return None
    if len(counts) != stages or sum(counts) != layers or min(counts) < 1:
        raise InfcError(
            f"--split {','.join(map(str, counts))} does not suit this build. Give {stages} layer "
            f"count{'s' * (stages > 1)}, one for each target, at least 1 each and {layers} in all."
        )
    return tuple(pairwise([0, *accumulate(counts)]))


class SplitPlanner:
    """Chooses which layers each stage takes. It considers only `fixed`, if given, and may leave the experts out."""

    def __init__(
        self,
        model: Program,
        draft: Program | None,
        table_words: int,
        budgets: Sequence[DeviceBudget],
        machine: HostMachine,
        fixed: LayerSplit | None = None,
        with_experts: bool = True,
    ) -> None:
        self.stages, self._model, self._fixed = by_stage(budgets, lambda each: each.target.rank), model, fixed
        pools, self._memories, self._speeds = PoolSizer(model, draft), [], []
        for stage in self.stages:
            ranks = [(each.shard or model, each.target) for each in stage]
            self._memories.append(
                [MemoryModel(own, draft, table_words, on.traits, pools, on.rank) for own, on in ranks]
            )
            self._speeds.append([SpeedModel(own, on.throughput(machine, len(stage))) for own, on in ranks])
        self._memory = cache(
            lambda stage, layers: [
                each.of(layers[0], layers[1], with_experts) for each in self._memories[stage]
            ]
        )
        self._tokens = cache(lambda stage, layers: min(self.device_tokens(stage, layers)))

    def memories(self, stage: int, layers: LayerRange) -> list[tuple[DeviceBudget, StageMemory]]:
        """Each of a stage's devices, with what it needs for these layers."""
        return list(zip(self.stages[stage], self._memory(stage, layers), strict=True))

    def device_tokens(self, stage: int, layers: LayerRange) -> list[float]:
        return [memory.tokens_in(budget.bytes) for budget, memory in self.memories(stage, layers)]

    def spare_bytes(self, stage: int, layers: LayerRange, tokens: int) -> float:
        """What the fullest of a stage's devices has left."""
        return min(budget.bytes - memory.total(tokens) for budget, memory in self.memories(stage, layers))

    def time(self, stage: int, layers: LayerRange) -> StageTime:
        return slowest(speed.of(*layers) for speed in self._speeds[stage])

    def tokens(self, split: LayerSplit) -> float:
        """The tokens of KV that a split holds. Every device keeps a share of each, so the fullest one decides."""
        return min(self._tokens(stage, layers) for stage, layers in enumerate(split))

    def max_tokens(self) -> float:
        return self.tokens(self.maximize_worst_stage(self._tokens))

    def closest_split(self, tokens: int) -> LayerSplit:
        """The split that comes nearest to holding some tokens."""
        return self.maximize_worst_stage(lambda stage, layers: self.spare_bytes(stage, layers, tokens))

    def choose(self, goal: OptimizationGoal, tokens: int) -> LayerSplit:
        """The fastest split that holds these tokens, or for "context", or when none does, the most that any holds.

        Fastest means the least sum of two times for a token: alone, when it passes the stages in turn, and under
        load, when every stage waits for the slowest. So like cards share evenly, and a far slower one helps only
        with memory.
        """
        needed = min(self.max_tokens(), tokens if goal == "speed" else math.inf)
        count = len(self.stages)

        @cache
        def pareto_front(stage: int, first: int) -> list[tuple[float, float, LayerSplit]]:
            """The ways to place the remaining layers that no other beats in both slowest and total time."""
            if stage == count:
                return [(0.0, 0.0, ())]
            ways = []
            for layers in self._choices(stage, first):
                if self._tokens(stage, layers) >= needed:
                    # Rounded, so that the last bit of a sum does not choose between like splits.
                    own = round(self.time(stage, layers).decode_seconds * 1e9)
                    rest = pareto_front(stage + 1, layers[1])
                    ways += [(max(own, worst), own + total, (layers, *split)) for worst, total, split in rest]
            kept: list[tuple[float, float, LayerSplit]] = []
            for way in sorted(ways):
                if not kept or way[1] < kept[-1][1]:
                    kept.append(way)
            return kept

        return min(pareto_front(0, 0), key=lambda way: count * way[0] + way[1])[2]

    def _choices(self, stage: int, first: int) -> Iterator[LayerRange]:
        later, layers = len(self.stages) - stage - 1, len(self._model.layers)
        ends = range(first + 1 if later else layers, layers - later + 1)
        return iter([self._fixed[stage]] if self._fixed else ((first, end) for end in ends))

    def maximize_worst_stage(self, score: Callable[[int, LayerRange], float]) -> LayerSplit:
        @cache
        def best(stage: int, first: int) -> tuple[float, LayerSplit]:
            if stage == len(self.stages):
                return math.inf, ()
            options = ((layers, *best(stage + 1, layers[1])) for layers in self._choices(stage, first))
            return max(
                (min(worst, score(stage, layers)), (layers, *split)) for layers, worst, split in options
            )

        return best(0, 0)[1]
