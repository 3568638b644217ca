"""What a build's programs need of its targets' memory: as compiled, or with other formats and a shorter context."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from infc.artifact.schema.program import Program, find_draft
from infc.artifact.schema.stages import HostMachine, by_stage
from infc.artifact.step import table_words
from infc.compiler.options import CompileOptions
from infc.compiler.planning.precision import FormatChoices
from infc.compiler.planning.program import is_constant
from infc.formats.weights import format_for
from infc.passes.options import QUANT_MIXES
from infc.targets.catalog import TargetDevice
from infc.targets.memory import reserve
from infc.targets.placement import DeviceBudget, SplitPlanner, split_by_counts

MIN_KV_TOKENS = 1024
"""With no --max-context, a plan that holds less than this does not fit."""


def shard_name(stage: int, rank: int) -> str:
    return f"stage{stage}.rank{rank}"


@dataclass(frozen=True)
class PlacementProblem:
    """The programs of a build, the main one first, and the targets that must hold them."""

    programs: Mapping[str, Program]
    targets: Sequence[TargetDevice]
    options: CompileOptions
    scratch_bytes: Mapping[str, int]
    """The most that each target's kernels can need, whichever candidates are chosen."""
    choices: Mapping[str, FormatChoices] = field(default_factory=dict)
    """By program. One that has none has one format for all its weights, and one for its caches."""
    shards: Mapping[str, Program] = field(default_factory=dict)
    """What the devices of tensor-parallel stages run, by `shard_name`."""

    @property
    def machine(self) -> HostMachine:
        return HostMachine.model_validate(self.options.machine)

    @property
    def main_name(self) -> str:
        return next(iter(self.programs))

    @property
    def main(self) -> Program:
        return self.programs[self.main_name]

    @property
    def min_tokens(self) -> int:
        """A plan whose KV memory holds fewer does not fit."""
        return self.options.max_context or min(self.main.model.max_context, MIN_KV_TOKENS)

    def _room(self, target: TargetDevice) -> float:
        if target.memory is None:
            return math.inf
        scratch = target.traits.footprint(self.scratch_bytes[target.name])
        return max(0, target.memory - reserve(target.memory) - scratch)

    def planner(
        self,
        quant: str | None = None,
        fp8_kv: bool = False,
        by_hand: bool = True,
        context: int | None = None,
        with_experts: bool = True,
    ) -> SplitPlanner:
        """A planner for the programs as they are, or as they would be under other options."""
        model, draft_name, stages = self.main.model, find_draft(self.programs), by_stage(self.targets)
        context = context or model.max_context

        def changed(name: str, shard: Program | None = None) -> Program:
            return _with_context(self.with_formats(name, quant, fp8_kv, shard), model.max_context, context)

        main, draft = changed(self.main_name), changed(draft_name) if draft_name else None
        budgets = []
        for index, stage in enumerate(stages):
            for target in stage:
                shard = self.shards.get(shard_name(index, target.rank))
                budgets.append(
                    DeviceBudget(target, self._room(target), shard and changed(self.main_name, shard))
                )
        fixed = split_by_counts((by_hand and self.options.split) or None, len(stages), len(main.layers))
        words = table_words(context, model.vocabulary, bool(main.window))
        return SplitPlanner(main, draft, words, budgets, self.machine, fixed, with_experts)

    def fits(self, **changes: Any) -> bool:
        """Whether some split holds `min_tokens`, with these arguments of `planner`."""
        return self.planner(**changes).max_tokens() >= self.min_tokens

    def with_formats(
        self, program_name: str, quant: str | None, fp8_kv: bool = False, shard: Program | None = None
    ) -> Program:
        """A program, or a shard of it, with the sizes that it would have under another --quant, or --kv fp8."""
        program, choices = shard or self.programs[program_name], self.choices.get(program_name)
        weights, caches = dict(program.weights), dict(program.caches)
        chosen = choices.weights(quant) if choices and quant else {}
        for name, weight in weights.items():
            if quant and weight.format != "table" and not is_constant(weight):
                usual = format_for(QUANT_MIXES.get(quant, [quant])[0], weight.shape[1]).name
                weights[name] = weight.model_copy(update={"format": chosen.get(weight.whole or name, usual)})
        for name, pages in caches.items() if fp8_kv else ():
            format = choices.fp8_caches.get(name, pages.format) if choices else "fp8"
            caches[name] = pages.model_copy(update={"format": format})
        return program.model_copy(update={"weights": weights, "caches": caches})


def _with_context(program: Program, context: int, shorter: int) -> Program:
    """The tables that were computed for each position have fewer rows."""
    tables = {
        name: weight.model_copy(update={"shape": (shorter, *weight.shape[1:])})
        for name, weight in program.weights.items()
        if is_constant(weight) and weight.format == "table" and weight.shape[:1] == (context,)
    }
    return program.model_copy(update={"weights": program.weights | tables})
