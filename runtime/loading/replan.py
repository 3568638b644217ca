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

_ACCEPTED_SHARE = 0.95
"""A plan stays while it holds this share of the tokens that it was made for."""


def replan_layers(
    manifest: Manifest,
    draft: Program | None,
    table_words: int,
    stages: Sequence[StagePlan],
    free: Sequence[int | None],
    wanted: int,
) -> LayerSplit:
    """`free` is the free memory of each device that has its own. The engine would keep up to `wanted` tokens."""
    planning, planned = manifest.planning, tuple(stage.layers for stage in stages)
    # The kind of device decides a layer's arithmetic.
    if manifest.deterministic or len(stages) == 1 or planning.hosts_experts or set(free) == {None}:
        return planned
    budgets = [
        DeviceBudget(
            target, (target.cap - reserve(target.cap) if target.cap else math.inf) if own is None else own
        )
        for target, own in zip(targets_of(manifest), free, strict=True)
    ]
    planner = SplitPlanner(manifest.program, draft, table_words, budgets)
    held = planner.tokens(planned)
    expected = min(wanted, *(math.inf if stage.kv_tokens is None else stage.kv_tokens for stage in stages))
    # A split that is the user's own gives way only if it cannot run.
    if held and (planning.by_hand or held >= _ACCEPTED_SHARE * expected):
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


def replan_experts(
    manifest: Manifest, stage: StagePlan, memory: MemoryModel, free: int, wanted: int
) -> tuple[int, ...]:
    planning, planned = manifest.planning, stage.experts_in_ram
    if manifest.deterministic or not planning.hosts_experts:
        return planned
    tokens = int(_ACCEPTED_SHARE * min(wanted, planning.tokens, stage.kv_tokens or wanted))
    if len(needed := experts_in_ram(manifest.program, memory, stage.layers, free, tokens)) <= len(planned):
        return planned
    logging.getLogger("infc").warning(
        "Less memory is free on %s than planned, so the experts of %d of its layers stay in RAM, not %d.",
        *(stage.target, len(needed), len(planned)),
    )
    return needed
