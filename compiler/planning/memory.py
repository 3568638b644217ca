"""What a model asks of its devices: as it was traced, or with other formats and a shorter context."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from infc.artifact.schema.program import Program
from infc.artifact.step import table_words
from infc.compiler.options import CompileOptions
from infc.compiler.planning.precision import FormatChoices
from infc.compiler.planning.program import is_constant
from infc.formats.weights import format_for
from infc.passes.options import QUANT_MIXES
from infc.targets.catalog import TargetDevice
from infc.targets.memory import footprint, reserve
from infc.targets.placement import DeviceBudget, SplitPlanner, split_by_counts

MIN_KV_TOKENS = 1024
"""With no --max-context, a plan that holds less than this does not fit."""


@dataclass(frozen=True)
class MemoryRequirements:
    model: Program
    draft: Program | None
    context: int
    vocabulary: int
    scratch_bytes: Mapping[str, int]
    """The most that each target's kernels can need, whichever candidates are chosen."""
    choices: Mapping[str, FormatChoices] = field(default_factory=dict)
    """By role. A program with none has one format for all its weights, and one for its caches."""


class PlacementProblem:
    """A demand on some targets."""

    def __init__(
        self, demand: MemoryRequirements, slots: Sequence[TargetDevice], options: CompileOptions
    ) -> None:
        self.demand, self.options = demand, options
        self.needed = options.max_context or min(demand.context, MIN_KV_TOKENS)
        self.fixed = split_by_counts(options.split or None, len(slots), len(demand.model.layers))
        self.rooms, self.target = [self._room(slot) for slot in slots], ",".join(map(str, slots))
        self._cache_formats = cache(
            lambda role, kv: demand.choices[role].caches(kv) if role in demand.choices else {}
        )

    def _room(self, slot: TargetDevice) -> DeviceBudget:
        if slot.memory is None:
            return DeviceBudget(slot.name, None, math.inf)
        scratch = footprint(self.demand.scratch_bytes[slot.name], slot.card is not None)
        return DeviceBudget(slot.name, slot.card, max(0, slot.memory - reserve(slot.memory) - scratch))

    def planner(
        self,
        quant: str | None = None,
        kv: str | None = None,
        by_hand: bool = True,
        context: int | None = None,
        experts_in_ram: tuple[int, ...] = (),
    ) -> SplitPlanner:
        demand, context = self.demand, context or self.demand.context

        def changed(role: str) -> Program:
            return _with_context(self.stored_as(role, quant, kv), demand.context, context)

        model, draft = changed("model"), demand.draft and changed("draft")
        words = table_words(context, demand.vocabulary, bool(model.window))
        return SplitPlanner(model, draft, words, self.rooms, self.fixed if by_hand else None, experts_in_ram)

    def stored_as(self, role: str, quant: str | None, kv: str | None) -> Program:
        """The program's sizes with other formats."""
        program, choices = getattr(self.demand, role), self.demand.choices.get(role)
        weights, caches = dict(program.weights), dict(program.caches)
        chosen = choices.weights(quant) if choices and quant else {}
        for name, weight in weights.items():
            if quant and weight.format != "table" and not is_constant(weight):
                format = (
                    chosen.get(name) or format_for(QUANT_MIXES.get(quant, [quant])[0], weight.shape[1]).name
                )
                weights[name] = weight.model_copy(update={"format": format})
        for name, pages in caches.items() if kv else ():
            format = self._cache_formats(role, kv).get(name, pages.format if choices else str(kv))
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
