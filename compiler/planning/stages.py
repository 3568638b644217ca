"""Gives each target its layers, and the CPU the experts that the cards have no room for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from infc.artifact.schema.program import Program
from infc.artifact.schema.stages import PlannerSettings, StagePlan, by_stage
from infc.compiler.planning.fit_errors import advice, shortfall
from infc.compiler.planning.memory import PlacementProblem, shard_name
from infc.errors import InfcError, warn
from infc.targets.catalog import TargetDevice
from infc.targets.experts import ExpertSizes, layers_with_experts
from infc.targets.memory import reserve
from infc.targets.placement import DEFAULT_KV_TOKENS, LayerSplit, PreviousPlan, SplitPlanner
from infc.utils.sizes import format_size

CARD_SHARD, HOST_SHARD = "card", "host"
"""The names of the two shards of a model whose experts may stay in RAM."""
_POOL_SHARES = 1, 1 / 2, 1 / 4, 1 / 8


def _wanted_tokens(problem: PlacementProblem, previous: PreviousPlan | None) -> int:
    usual = min(problem.main.model.max_context, DEFAULT_KV_TOKENS)
    return previous.tokens if previous else problem.options.max_context or usual


def goal_tokens(problem: PlacementProblem, previous: PreviousPlan | None) -> int:
    """The tokens of KV for which a plan gives up speed."""
    is_all = problem.options.optimize == "context"
    return problem.main.model.max_context if is_all else _wanted_tokens(problem, previous)


def plan_stages(
    problem: PlacementProblem, previous: PreviousPlan | None = None
) -> tuple[dict[str, Program], PlannerSettings]:
    """Returns every program with its stages, and what a load needs in order to plan again."""
    options, context = problem.options, problem.main.model.max_context
    wanted, goal = _wanted_tokens(problem, previous), goal_tokens(problem, previous)
    if host := _host_of_experts(problem):
        problem = replace(problem, targets=[target for target in problem.targets if target is not host])
    else:
        problem = _shrink_pools(problem, goal)
    planner = problem.planner(with_experts=not host)
    if planner.max_tokens() < problem.min_tokens:
        needs_model = " --quant, --kv and --max-context need the source model." * bool(previous)
        remedy = (
            "That is with every expert in RAM. Try a smaller --quant, or --kv fp8."
            if host
            else advice(problem)
        )
        raise InfcError(f"{shortfall(problem, planner)}\n{remedy}{needs_model}")
    if host and problem.planner().max_tokens() < goal:
        split = _split_for_caches(problem.main, planner, int(min(goal, planner.max_tokens())))
    else:
        split = problem.planner().choose(options.optimize, wanted)
    # Pages in a disk cache belong to one split, so it stays while it holds enough.
    if previous and previous.split and not options.split and len(previous.split) == len(split):
        holds_enough = planner.tokens(previous.split) >= min(goal, planner.tokens(split))
        split = previous.split if holds_enough else split
    stages = tuple(_device_plans(problem, planner, split))
    if host:
        stages = _with_expert_caches(problem, planner, stages, host, int(min(goal, planner.tokens(split))))
    if (held := min(math.inf if each.kv_tokens is None else each.kv_tokens for each in stages)) < context:
        warn(
            "The plan holds about %s tokens of the model's context of %s. For more, try --kv fp8, a smaller --quant%s.",
            f"{held:,.0f}",
            f"{context:,}",
            " or --optimize context" if planner.max_tokens() > held else " or more memory",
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
        machine=problem.machine,
    )


def _device_plans(problem: PlacementProblem, planner: SplitPlanner, split: LayerSplit) -> Iterator[StagePlan]:
    for index, (stage, layers) in enumerate(zip(by_stage(problem.targets), split, strict=True)):
        for target, tokens in zip(stage, planner.device_tokens(index, layers), strict=True):
            yield StagePlan(
                target=target.name,
                memory=target.cap,
                layers=layers,
                kv_tokens=None if tokens == math.inf else int(tokens),
                rank=target.rank,
                shard=shard_name(index, target.rank) if stage[1:] else None,
            )


def _beside(stages: Sequence[StagePlan], program: Program) -> tuple[StagePlan]:
    """The one stage of a program other than the main one: on the first device, or on the last if it borrows from it."""
    return (by_stage(stages)[-1 if program.borrowed else 0][0].for_whole(len(program.layers)),)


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
    if problem.shards:
        warn(
            "Cards that are joined with + have no expert cache, so the CPU takes whole layers. With commas between "
            "the cards it computes only the experts that they lack, which is faster."
        )
        return None
    holds_the_rest = replace(problem, targets=cards).fits(with_experts=False)
    return next(target for target in targets if target not in cards) if holds_the_rest or split else None


def _split_for_caches(program: Program, bare: SplitPlanner, tokens: int) -> LayerSplit:
    """The split in which the card that lacks the largest share of its experts lacks the least."""
    sizes = cache(partial(ExpertSizes.of, program))
    return bare.maximize_worst_stage(
        lambda stage, layers: bare.spare_bytes(stage, layers, tokens) / max(1, sizes(layers).whole_cache)
    )


def _with_expert_caches(
    problem: PlacementProblem,
    bare: SplitPlanner,
    stages: Sequence[StagePlan],
    host: TargetDevice,
    tokens: int,
) -> tuple[StagePlan, ...]:
    """Each card's cache takes what these tokens leave. One that holds every expert leaves the rest to KV."""
    program, is_exact, plans, in_ram, total = problem.main, problem.options.deterministic, [], 0.0, 0
    for index, stage in enumerate(stages):
        [(budget, memory)], sizes = bare.memories(index, stage.layers), ExpertSizes.of(program, stage.layers)
        size = int(min(sizes.whole_cache, budget.bytes - memory.total(tokens)))
        if size < sizes.layer_bytes and is_exact:
            raise InfcError(
                f"With --deterministic the card computes every expert, so it needs room for one layer's, which take "
                f"{format_size(sizes.layer_bytes)}. {stage.target} has {format_size(size)} left. Try a smaller "
                "--quant or --max-context."
            )
        in_ram, total = in_ram + sizes.lacking(size) * sizes.bytes, total + sizes.bytes
        own = [layer for layer in layers_with_experts(program) if layer in range(*stage.layers)]
        changes = {
            "shard": CARD_SHARD,
            "host_shard": HOST_SHARD,
            "expert_cache": size,
            "kv_tokens": int(memory.tokens_in(budget.bytes - size)),
            "experts_in_ram": tuple(own) if sizes.lacking(size) else (),
        }
        plans.append(stage.model_copy(update=changes))
    if in_ram > (room := host.memory - reserve(host.memory) if host.memory else math.inf):
        raise InfcError(
            f"The model does not fit, by {format_size(in_ram - room)}: the experts that no card has room for take "
            f"{format_size(in_ram)} of RAM, and {host} has room for {format_size(room)}. Try a smaller --quant."
        )
    if in_ram:
        warn(
            "The expert cache holds %.0f%% of the experts. The other %s stay in RAM, and %s.",
            100 * (1 - in_ram / total),
            format_size(in_ram),
            "cross the bus when a step needs them" if is_exact else "the CPU computes them",
        )
    return tuple(plans)
