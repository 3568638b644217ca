"""Gives each target its layers, and the CPU the experts that the cards have no room for."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from infc.artifact.schema.program import Program
from infc.artifact.schema.stages import PlannerSettings, StagePlan
from infc.compiler.options import CompileOptions
from infc.compiler.planning.fit_errors import advice, shortfall
from infc.compiler.planning.memory import MemoryRequirements, PlacementProblem
from infc.errors import InfcError
from infc.targets.catalog import TargetDevice
from infc.targets.memory import reserve
from infc.targets.offload import experts_in_ram, layers_with_experts, ram_bytes
from infc.targets.placement import DEFAULT_KV_TOKENS, LayerSplit, PreviousPlan
from infc.utils.sizes import format_size

_POOL_SHARES = 1, 1 / 2, 1 / 4, 1 / 8


def plan_stages(
    demand: MemoryRequirements,
    slots: Sequence[TargetDevice],
    options: CompileOptions,
    earlier: PreviousPlan | None = None,
) -> tuple[Program, PlannerSettings]:
    """The model with its stages."""
    wanted = earlier.tokens if earlier else options.max_context or min(demand.context, DEFAULT_KV_TOKENS)
    held_first = demand.context if options.optimize == "context" else wanted
    host = _host_of_experts(demand, slots, options)
    slots = [slot for slot in slots if slot is not host]
    fit = (
        PlacementProblem(demand, slots, options)
        if host
        else _with_room_for(held_first, demand, slots, options)
    )
    planner, in_ram = fit.planner(), tuple[int, ...]()
    if host and planner.most_tokens() < held_first:
        split, in_ram = _offload(fit, host, held_first)
        planner = fit.planner(experts_in_ram=in_ram)
    elif planner.most_tokens() < fit.needed:
        needs_model = " --quant, --kv and --max-context need the source model." * bool(earlier)
        raise InfcError(f"{shortfall(fit, planner)}\n{advice(fit)}{needs_model}")
    else:
        split = planner.choose(options.optimize, wanted)
        # Pages in a disk cache belong to one split, so it stays while it holds enough.
        if earlier and earlier.split and not options.split and len(earlier.split) == len(split):
            holds_enough = planner.tokens(earlier.split) >= min(held_first, planner.tokens(split))
            split = earlier.split if holds_enough else split
    if (held := planner.tokens(split)) < demand.context:
        logging.getLogger("infc").warning(
            "The plan holds about %s tokens of the model's context of %s. For more, try --kv fp8, a smaller --quant%s.",
            f"{held:,.0f}",
            f"{demand.context:,}",
            " or --optimize context" if planner.most_tokens() > held else " or more memory",
        )
    stages = tuple(
        StagePlan(
            target=slot.name,
            memory=slot.cap,
            layers=layers,
            kv_tokens=None if tokens == math.inf else int(tokens),
            experts_in_ram=tuple(layer for layer in in_ram if layer in range(*layers)),
        )
        for slot, layers, tokens in zip(slots, split, planner.stage_tokens(split), strict=True)
    )
    cards = tuple(slot.card.model_dump(mode="json") if slot.card else None for slot in slots)
    return fit.demand.model.model_copy(update={"stages": stages}), PlannerSettings(
        goal=options.optimize,
        by_hand=bool(options.split),
        tokens=wanted,
        cards=cards,
        hosts_experts=bool(host),
        host_memory=host.cap if host else None,
    )


def _with_room_for(
    tokens: int, demand: MemoryRequirements, slots: Sequence[TargetDevice], options: CompileOptions
) -> PlacementProblem:
    """Window pages and states give up memory, and so streams, for as long as the context does not fit."""
    for share in _POOL_SHARES if demand.model.window or demand.model.has_states else (1,):
        fit = PlacementProblem(
            replace(demand, model=demand.model.model_copy(update={"pool_share": share})), slots, options
        )
        if fit.planner().most_tokens() >= tokens:
            break
    return fit


def _host_of_experts(
    demand: MemoryRequirements, slots: Sequence[TargetDevice], options: CompileOptions
) -> TargetDevice | None:
    """A CPU beside cards takes experts in place of layers, if the cards hold all the rest and --split gives it none."""
    movable, cards = layers_with_experts(demand.model), [slot for slot in slots if slot.card]
    if not (movable and cards) or len(slots) != len(cards) + 1 or len(options.split or cards) != len(cards):
        return None
    fit = PlacementProblem(demand, cards, options)
    holds_the_rest = fit.planner(experts_in_ram=movable).most_tokens() >= fit.needed
    return next(slot for slot in slots if not slot.card) if holds_the_rest or options.split else None


def _offload(fit: PlacementProblem, host: TargetDevice, wanted: int) -> tuple[LayerSplit, tuple[int, ...]]:
    program = fit.demand.model
    whole, bare = fit.planner(), fit.planner(experts_in_ram=layers_with_experts(program))
    if (tokens := int(min(wanted, bare.most_tokens()))) < fit.needed:
        raise InfcError(
            f"{shortfall(fit, bare)}\nThat is with every expert in RAM. Try a smaller --quant, or --kv fp8."
        )

    def moved(split: LayerSplit) -> tuple[int, ...]:
        stages = zip(split, fit.rooms, strict=True)
        return sum(
            (experts_in_ram(program, whole.ledgers[True], own, room.bytes, tokens) for own, room in stages),
            (),
        )

    # Where every card is about as short of room, none has any left over.
    splits = (
        split
        for split in (whole.closest_split(tokens), bare.closest_split(tokens))
        if bare.tokens(split) >= tokens
    )
    in_ram = moved(split := min(splits, key=lambda split: len(moved(split))))
    size, room = ram_bytes(program, in_ram), host.memory - reserve(host.memory) if host.memory else math.inf
    if size > room:
        raise InfcError(
            f"The model does not fit, by {format_size(size - room)}: the experts of {len(in_ram)} layers take "
            f"{format_size(size)} of RAM, and {host} has room for {format_size(room)}. Try a smaller --quant."
        )
    logging.getLogger("infc").warning(
        "The experts of %d of %d layers stay in RAM (%s), and the CPU computes them.",
        *(len(in_ram), len(program.layers), format_size(size)),
    )
    return split, in_ram
