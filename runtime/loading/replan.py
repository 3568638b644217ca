"""Moves layers or experts between devices at load, when a card has less memory free than the plan counted on."""

import logging
import math
from collections.abc import Sequence

from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.program import Program
from infc.artifact.schema.stages import StagePlan
from infc.targets.catalog import targets_of
from infc.targets.memory import MemoryModel, reserve
from infc.targets.offload import experts_in_ram
from infc.targets.placement import DeviceBudget, LayerSplit, SplitPlanner

_NEARLY = 0.95


def split_for(
    manifest: Manifest, draft: Program | None, table_words: int, free: Sequence[int | None], wanted: int
) -> LayerSplit:
    """`free` is each card's room, and None for a CPU. `wanted` is the most tokens that the engine would keep."""
    stages, planning = manifest.program.stages, manifest.planning
    planned = tuple(stage.layers for stage in stages)
    # The kind of device decides a layer's arithmetic.
    if manifest.deterministic or len(stages) == 1 or planning.hosts_experts:
        return planned
    rooms = [
        DeviceBudget(
            slot.name,
            slot.card,
            (slot.cap - reserve(slot.cap) if slot.cap else math.inf) if room is None else room,
        )
        for slot, room in zip(targets_of(manifest), free, strict=True)
    ]
    planner = SplitPlanner(manifest.program, draft, table_words, rooms)
    held = planner.tokens(planned)
    expected = min(wanted, *(math.inf if stage.kv_tokens is None else stage.kv_tokens for stage in stages))
    # A split that is the user's own gives way only if it cannot run.
    if held and (planning.by_hand or held >= _NEARLY * expected):
        return planned
    split = planner.choose(planning.goal, min(planning.tokens, wanted))
    if planner.tokens(split) <= held:
        return planned
    logging.getLogger("infc").warning(
        "Less memory is free than planned, so the layers are split %s, not %s. That holds %s tokens, not %s.",
        *(",".join(str(end - first) for first, end in each) for each in (split, planned)),
        *(f"{planner.tokens(each):,.0f}" for each in (split, planned)),
    )
    return split


def experts_for(
    manifest: Manifest, stage: StagePlan, ledger: MemoryModel, room: int, wanted: int
) -> tuple[int, ...]:
    planning, planned = manifest.planning, stage.experts_in_ram
    if manifest.deterministic or not planning.hosts_experts:
        return planned
    tokens = int(_NEARLY * min(wanted, planning.tokens, stage.kv_tokens or wanted))
    if len(needed := experts_in_ram(manifest.program, ledger, stage.layers, room, tokens)) <= len(planned):
        return planned
    logging.getLogger("infc").warning(
        "Less memory is free on %s than planned, so the experts of %d of its layers stay in RAM, not %d.",
        *(stage.target, len(needed), len(planned)),
    )
    return needed
