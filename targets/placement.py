"""Shares a model's layers between a pipeline's devices by their memory and speed, when compiling and again at load."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from infc.artifact.schema.program import Block, Program, argument_names
from infc.artifact.schema.stages import OptimizationGoal
from infc.errors import InfcError
from infc.formats.kv_cache import pages_for
from infc.targets.catalog import TargetDevice
from infc.targets.memory import MemoryModel, StageMemory
from infc.targets.traits import CPU_THROUGHPUT, Throughput

TYPICAL_CONTEXT = 1024
DEFAULT_KV_TOKENS = 32768
"""With no --max-context, speed is not given up to hold more than this."""
LayerRange = tuple[int, int]
LayerSplit = tuple[LayerRange, ...]
"""Each stage's first layer, and the one after its last."""


class StageTime(NamedTuple):
    decode_seconds: float
    """For a step of one token."""
    prefill_seconds: float
    """For each token of a long prompt."""


def _block_time(program: Program, block: Block, rates: Throughput) -> StageTime:
    weights = (program.weights[name] for name in argument_names((block,), "weight"))
    matrices = [weight for weight in weights if weight.format != "table"]
    read = sum(matrix.bytes * matrix.share for matrix in matrices)
    for spec in (program.caches[name] for name in argument_names((block,), "cache")):
        # A state is read and written.
        context = min(TYPICAL_CONTEXT, spec.window or TYPICAL_CONTEXT)
        read += spec.page_bytes * (2 if spec.kind == "state" else pages_for(context))
    operations = 2 * sum(math.prod(matrix.shape) * matrix.share for matrix in matrices)
    decode = read / rates.bytes_per_second + rates.call_seconds * len(block.calls)
    return StageTime(decode, operations / rates.operations_per_second)


class SpeedModel:
    """The estimated time of any run of a model's layers on one device. `infc inspect` shows it too."""

    def __init__(self, program: Program, rates: Throughput, experts_in_ram: Sequence[int] = ()) -> None:
        def layer_time(index: int, block: Block) -> StageTime:
            if index not in experts_in_ram:
                return _block_time(program, block, rates)
            parts = map(_block_time, (program, program), block.split_experts(), (rates, CPU_THROUGHPUT))
            return StageTime(*map(sum, zip(*parts, strict=True)))

        layers = [layer_time(index, block) for index, block in enumerate(program.layers)]
        self._decode, self._prefill = ([0.0, *accumulate(times)] for times in zip(*layers, strict=True))
        # The embedding reads one row, and a prompt passes the head only with its last token.
        if program.head:
            self._decode[-1] += _block_time(program, program.head, rates).decode_seconds

    def of(self, first: int, end: int) -> StageTime:
        return StageTime(self._decode[end] - self._decode[first], self._prefill[end] - self._prefill[first])


def tokens_per_second(stages: Sequence[StageTime]) -> tuple[float, float]:
    """Of one decoding stream, which passes the stages in turn, and of a long prompt, which keeps all busy."""
    decode, prefill = zip(*stages, strict=True)
    return 1 / sum(decode), 1 / max(prefill)


class PreviousPlan(NamedTuple):
    """The plan of the artifact that a build starts from."""

    tokens: int
    """What it had to hold, if it could."""
    split: LayerSplit | None
    """None if the targets or the goal are new."""


@dataclass(frozen=True)
class DeviceBudget:
    """A device, and the bytes that it has for weights, buffers and KV. Infinite for a CPU of unstated size."""

    target: TargetDevice
    bytes: float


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
    """Chooses which layers each device takes. It considers only `fixed`, if given, and leaves out `experts_in_ram`."""

    def __init__(
        self,
        model: Program,
        draft: Program | None,
        table_words: int,
        budgets: Sequence[DeviceBudget],
        fixed: LayerSplit | None = None,
        experts_in_ram: tuple[int, ...] = (),
    ) -> None:
        self.budgets, self._model, self._fixed = budgets, model, fixed
        self.memory_model = cache(partial(MemoryModel, model, draft, table_words))
        self._memory = cache(
            lambda traits, layers: self.memory_model(traits).of(layers[0], layers[1], experts_in_ram)
        )
        self._tokens = cache(lambda stage, layers: self.memory(stage, layers).tokens_in(budgets[stage].bytes))

    def memory(self, stage: int, layers: LayerRange) -> StageMemory:
        return self._memory(self.budgets[stage].target.traits, layers)

    def stage_tokens(self, split: LayerSplit) -> list[float]:
        return [self._tokens(stage, layers) for stage, layers in enumerate(split)]

    def tokens(self, split: LayerSplit) -> float:
        """The tokens of KV that a split holds. Every stage keeps a share of each, so the fullest one decides."""
        return min(self.stage_tokens(split))

    def max_tokens(self) -> float:
        return self.tokens(self._maximize_worst_stage(self._tokens))

    def closest_split(self, tokens: int) -> LayerSplit:
        """The split that comes nearest to holding some tokens."""
        return self._maximize_worst_stage(
            lambda stage, layers: self.budgets[stage].bytes - self.memory(stage, layers).total(tokens)
        )

    def choose(self, goal: OptimizationGoal, tokens: int) -> LayerSplit:
        """The fastest split that holds these tokens, or for "context", or when none does, the most that any holds.

        Fastest means the least sum of two times for a token: alone, when it passes the stages in turn, and under
        load, when every stage waits for the slowest. So like cards share evenly, and a far slower one helps only
        with memory.
        """
        needed = min(self.max_tokens(), tokens if goal == "speed" else math.inf)
        speeds = [SpeedModel(self._model, budget.target.throughput) for budget in self.budgets]
        count = len(speeds)

        @cache
        def pareto_front(stage: int, first: int) -> list[tuple[float, float, LayerSplit]]:
            """The ways to place the remaining layers that no other beats in both slowest and total time."""
            if stage == count:
                return [(0.0, 0.0, ())]
            ways = []
            for layers in self._choices(stage, first):
                if self._tokens(stage, layers) >= needed:
                    # Rounded, so that the last bit of a sum does not choose between like splits.
                    own = round(speeds[stage].of(*layers).decode_seconds * 1e9)
                    rest = pareto_front(stage + 1, layers[1])
                    ways += [(max(own, worst), own + total, (layers, *split)) for worst, total, split in rest]
            kept: list[tuple[float, float, LayerSplit]] = []
            for way in sorted(ways):
                if not kept or way[1] < kept[-1][1]:
                    kept.append(way)
            return kept

        return min(pareto_front(0, 0), key=lambda way: count * way[0] + way[1])[2]

    def _choices(self, stage: int, first: int) -> Iterator[LayerRange]:
        later, layers = len(self.budgets) - stage - 1, len(self._model.layers)
        ends = range(first + 1 if later else layers, layers - later + 1)
        return iter([self._fixed[stage]] if self._fixed else ((first, end) for end in ends))

    def _maximize_worst_stage(self, score: Callable[[int, LayerRange], float]) -> LayerSplit:
        @cache
        def best(stage: int, first: int) -> tuple[float, LayerSplit]:
            if stage == len(self.budgets):
                return math.inf, ()
            options = ((layers, *best(stage + 1, layers[1])) for layers in self._choices(stage, first))
            return max(
                (min(worst, score(stage, layers)), (layers, *split)) for layers, worst, split in options
            )

        return best(0, 0)[1]
