"""Gives each target its layers, and the CPU the experts that the cards have no room for."""

import math
from collections.abc import Sequence
from dataclasses import replace

from infc.artifact.schema.program import Program
from infc.artifact.schema.stages import PlannerSettings, StagePlan
from infc.compiler.planning.fit_errors import advice, shortfall
from infc.compiler.planning.memory import PlacementProblem
from infc.errors import InfcError, warn
from infc.targets.catalog import TargetDevice
from infc.targets.memory import layers_with_experts, ram_bytes, reserve
from infc.targets.placement import DEFAULT_KV_TOKENS, LayerSplit, PreviousPlan
from infc.utils.sizes import format_size

_POOL_SHARES = 1, 1 / 2, 1 / 4, 1 / 8


def plan_stages(
    problem: PlacementProblem, previous: PreviousPlan | None = None
) -> tuple[dict[str, Program], PlannerSettings]:
    """Returns every program with its stages, and what a load needs in order to plan again."""
    options, context = problem.options, problem.main.model.max_context
    wanted = previous.tokens if previous else options.max_context or min(context, DEFAULT_KV_TOKENS)
    goal_tokens = context if options.optimize == "context" else wanted
    if host := _host_of_experts(problem):
        problem = replace(problem, targets=[target for target in problem.targets if target is not host])
    else:
        problem = _shrink_pools(problem, goal_tokens)
    planner, in_ram = problem.planner(), tuple[int, ...]()
    if host and planner.max_tokens() < goal_tokens:
        split, in_ram = _offload(problem, host, goal_tokens)
        planner = problem.planner(experts_in_ram=in_ram)
    elif planner.max_tokens() < problem.min_tokens:
        needs_model = " --quant, --kv and --max-context need the source model." * bool(previous)
        raise InfcError(f"{shortfall(problem, planner)}\n{advice(problem)}{needs_model}")
    else:
        split = planner.choose(options.optimize, wanted)
        # Pages in a disk cache belong to one split, so it stays while it holds enough.
        if previous and previous.split and not options.split and len(previous.split) == len(split):
            holds_enough = planner.tokens(previous.split) >= min(goal_tokens, planner.tokens(split))
            split = previous.split if holds_enough else split
    if (held := planner.tokens(split)) < context:
        warn(
            "The plan holds about %s tokens of the model's context of %s. For more, try --kv fp8, a smaller --quant%s.",
            f"{held:,.0f}",
            f"{context:,}",
            " or --optimize context" if planner.max_tokens() > held else " or more memory",
        )
    stages = tuple(
        StagePlan(
            target=target.name,
            memory=target.cap,
            layers=layers,
            kv_tokens=None if tokens == math.inf else int(tokens),
            experts_in_ram=tuple(layer for layer in in_ram if layer in range(*layers)),
        )
        for target, layers, tokens in zip(problem.targets, split, planner.stage_tokens(split), strict=True)
    )
    programs = {}
    for name, program in problem.programs.items():
        own = stages if program is problem.main else _beside(stages, program)
        programs[name] = program.model_copy(update={"stages": own})
    return programs, PlannerSettings(
        goal=options.optimize,
        by_hand=bool(options.split),
        tokens=wanted,
        cards=tuple(
            target.card.model_dump(mode="json") if target.card else None for target in problem.targets
        ),
        hosts_experts=bool(host),
        host_memory=host.cap if host else None,
    )


def _beside(stages: Sequence[StagePlan], program: Program) -> tuple[StagePlan]:
    """The one stage of a program other than the main one: on the first device, or on the last if it borrows from it."""
    stage = stages[-1 if program.borrowed else 0]
    return (stage.model_copy(update={"layers": (0, len(program.layers)), "experts_in_ram": ()}),)


def _shrink_pools(problem: PlacementProblem, tokens: int) -> PlacementProblem:
    """Window pages and states give up memory, and so streams, for as long as these tokens do not fit."""
    for share in _POOL_SHARES if problem.main.window or problem.main.has_states else (1,):
        main = problem.main.model_copy(update={"pool_share": share})
        problem = replace(problem, programs={**problem.programs, problem.main_name: main})
        if problem.planner().max_tokens() >= tokens:
            break
    return problem


def _host_of_experts(problem: PlacementProblem) -> TargetDevice | None:
    """A CPU beside cards takes experts in place of layers, if the cards hold all the rest and --split gives it none."""
    targets, split = problem.targets, problem.options.split
    movable = layers_with_experts(problem.main)
    cards = [target for target in targets if not target.traits.shares_host_memory]
    if not (movable and cards) or len(targets) != len(cards) + 1 or len(split or cards) != len(cards):
        return None
    holds_the_rest = replace(problem, targets=cards).fits(experts_in_ram=movable)
    return next(target for target in targets if target not in cards) if holds_the_rest or split else None


def _offload(
    problem: PlacementProblem, host: TargetDevice, wanted: int
) -> tuple[LayerSplit, tuple[int, ...]]:
    """Chooses the split, and the layers whose experts stay in RAM."""
    program = problem.main
    whole, bare = problem.planner(), problem.planner(experts_in_ram=layers_with_experts(program))
    if (tokens := int(min(wanted, bare.max_tokens()))) < problem.min_tokens:
        raise InfcError(
            f"{shortfall(problem, bare)}\nThat is with every expert in RAM. Try a smaller --quant, or --kv fp8."
        )

    def moved(split: LayerSplit) -> tuple[int, ...]:
        layers: list[int] = []
        for own, room in zip(split, whole.budgets, strict=True):
            layers += whole.memory_model(room.target.traits).experts_to_move(own, room.bytes, tokens)
        return tuple(layers)

    # Where every card is about as short of room, none has any left over.
    closest = whole.closest_split(tokens), bare.closest_split(tokens)
    splits = (split for split in closest if bare.tokens(split) >= tokens)
    in_ram = moved(split := min(splits, key=lambda split: len(moved(split))))
    size, room = ram_bytes(program, in_ram), host.memory - reserve(host.memory) if host.memory else math.inf
    if size > room:
        raise InfcError(
            f"The model does not fit, by {format_size(size - room)}: the experts of {len(in_ram)} layers take "
            f"{format_size(size)} of RAM, and {host} has room for {format_size(room)}. Try a smaller --quant."
        )
    warn(
        "The experts of %d of %d layers stay in RAM (%s), and the CPU computes them.",
        *(len(in_ram), len(program.layers), format_size(size)),
    )
    return split, in_ram
