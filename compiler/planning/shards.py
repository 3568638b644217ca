"""Makes the programs of devices that share layers, and chooses between joining cards and a pipeline."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from infc.artifact.schema.program import Program
from infc.artifact.schema.stages import PlannerSettings, by_stage
from infc.compiler.planning.memory import PlacementProblem, shard_name
from infc.compiler.planning.program import CompiledProgram, plan_shard
from infc.compiler.planning.stages import CARD_SHARD, HOST_SHARD, goal_tokens, plan_stages
from infc.errors import InfcError
from infc.ir.verifier import verify
from infc.passes.offload_experts import offload_experts
from infc.passes.options import PassOptions
from infc.passes.shard import Sharder
from infc.targets.catalog import TargetDevice
from infc.targets.placement import PreviousPlan
from infc.targets.speed import tokens_per_second

_TOWARDS_MEMORY = 0, 0.25, 0.5, 0.75, 1
"""Shares follow the devices' speed, and move this far towards their memory until the context fits."""
_TYPICAL_PROMPT, _TYPICAL_ANSWER, _MIN_GAIN = 2000, 400, 1.1
"""Cards are joined if that makes such a request, alone, this much quicker."""


@dataclass(frozen=True)
class Placement:
    """The programs with their stages, and the shards that those name."""

    programs: dict[str, Program]
    planning: PlannerSettings
    shards: dict[str, CompiledProgram]


class ShardPlanner:
    def __init__(self, main: CompiledProgram, previous: PreviousPlan | None) -> None:
        self._main, self._previous = main, previous
        self._options = PassOptions(main.program.model.max_context)
        self._shard = cache(self._shard_anew)

    def place(self, problem: PlacementProblem) -> Placement:
        shards, reason = dict[str, CompiledProgram](), self._previous.reason if self._previous else ""
        cards = [target for target in problem.targets if target.card]
        if any(target.rank for target in problem.targets):
            problem, shards = self._with_shards(problem)
        elif problem.options.may_join and len(cards) > 1 and not problem.options.split:
            problem, shards, reason = self._join_if_better(problem, cards)
            logging.getLogger("infc").warning("%s", reason)
        programs, planning = plan_stages(problem, self._previous)
        if planning.hosts_experts:
            modules = zip(
                (CARD_SHARD, HOST_SHARD), offload_experts(self._main.module, self._options), strict=True
            )
            shards = {name: plan_shard(module, self._main.program) for name, module in modules}
        for shard in shards.values():
            verify(shard.module)
        return Placement(programs, planning.model_copy(update={"reason": reason}), shards)

    @cached_property
    def _sharder(self) -> Sharder:
        return Sharder(self._main.module)

    def _shard_anew(self, shares: tuple[float, ...]) -> list[CompiledProgram]:
        modules = self._sharder.shard(shares, self._options)
        return [plan_shard(module, self._main.program) for module in modules]

    def _with_shards(self, problem: PlacementProblem) -> tuple[PlacementProblem, dict[str, CompiledProgram]]:
        """The fastest shares that hold the context, or else those that hold the most."""
        tried = []
        for shards in self._candidates(problem):
            sharded = replace(problem, shards={name: each.program for name, each in shards.items()})
            tried.append((sharded.planner().max_tokens(), sharded, shards))
            if tried[-1][0] >= goal_tokens(problem, self._previous):
                break
        return max(tried, key=lambda each: each[0])[1:]

    def _candidates(self, problem: PlacementProblem) -> Iterator[dict[str, CompiledProgram]]:
        for weight in _TOWARDS_MEMORY:
            shards = {}
            for stage, group in enumerate(by_stage(problem.targets)):
                speeds = np.array([each.throughput(problem.machine).bytes_per_second for each in group])
                sizes = np.array([each.memory or 0 for each in group], float)
                sizes = sizes if sizes.all() else speeds
                shares = (1 - weight) * speeds / speeds.sum() + weight * sizes / sizes.sum()
                for rank, shard in enumerate(
                    self._shard(tuple(shares.round(3).tolist())) if group[1:] else ()
                ):
                    shards[shard_name(stage, rank)] = shard
            yield shards

    def _join_if_better(
        self, pipeline: PlacementProblem, cards: Sequence[TargetDevice]
    ) -> tuple[PlacementProblem, dict[str, CompiledProgram], str]:
        wanted, kept = goal_tokens(pipeline, self._previous), "The cards form a pipeline"
        joined = replace(pipeline, targets=[replace(card, rank=rank) for rank, card in enumerate(cards)])
        if len(pipeline.targets) > len(cards):
            return pipeline, {}, f"{kept}, since the CPU is among the targets."
        try:
            joined, shards = self._with_shards(joined)
        except InfcError:
            return pipeline, {}, f"{kept}, since the model has too few heads and columns to share."
        held, held_joined = (each.planner().max_tokens() for each in (pipeline, joined))
        if held_joined < max(min(wanted, held), pipeline.min_tokens):
            return (
                pipeline,
                {},
                f"{kept}, which holds {held:,.0f} tokens. Joined, they would hold {held_joined:,.0f}.",
            )
        rates = [self._rates(each, wanted) for each in (pipeline, joined)]
        seconds = [_TYPICAL_ANSWER / decode + _TYPICAL_PROMPT / prefill for decode, prefill in rates]
        as_pipeline, as_one = (
            f"{decode:,.0f} tokens/s for one stream and {prefill:,.0f} for a prompt"
            for decode, prefill in rates
        )
        bus = f"on a bus of {pipeline.machine.bus_gb_per_second:g} GB/s"
        if seconds[0] < _MIN_GAIN * seconds[1] and held >= pipeline.min_tokens:
            return (
                pipeline,
                {},
                f"{kept}, with an estimated {as_pipeline}. Joined {bus}, they would give {as_one}.",
            )
        how = f"The cards are joined for tensor parallel {bus}"
        return joined, shards, f"{how}, with an estimated {as_one}. A pipeline would give {as_pipeline}."

    @staticmethod
    def _rates(problem: PlacementProblem, tokens: int) -> tuple[float, float]:
        planner = problem.planner()
        split = planner.choose(problem.options.optimize, tokens)
        return tokens_per_second([planner.time(stage, layers) for stage, layers in enumerate(split)])
