"""Says by how much a model does not fit, and which options would make it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from infc.artifact.schema.program import find_draft
from infc.compiler.planning.memory import MIN_KV_TOKENS, PlacementProblem
from infc.formats.kv_cache import PAGE_TOKENS
from infc.targets.catalog import target_flag
from infc.targets.experts import layers_with_experts
from infc.targets.memory import has_draft
from infc.targets.placement import SplitPlanner
from infc.utils.sizes import format_size

_COMMON_FORMATS = "f16", "q8_0", "q6_k", "q5_k_m", "q5_k", "q4_k_m", "q4_k", "q4_0"
_LAST_RESORTS = "q3_k", "q2_k"
"""They lose much, so they are offered only when nothing else fits."""


def shortfall(problem: PlacementProblem, planner: SplitPlanner) -> str:
    """Says by how much the closest split misses, and what each of its stages needs."""
    lines, lacking, draft_program = [], 0.0, problem.programs.get(find_draft(problem.programs) or "")
    for stage, (first, end) in enumerate(planner.closest_split(problem.min_tokens)):
        for room, memory in planner.memories(stage, (first, end)):
            total = memory.total(problem.min_tokens)
            lacking += max(0, total - room.bytes)
            has = "" if room.bytes == math.inf else f", and has room for {format_size(room.bytes)}"
            draft = " and the draft" * (
                has_draft(problem.main, draft_program, (first, end)) and not room.target.rank
            )
            lines.append(
                f"  {room.target.name}, with {'its share of ' * bool(room.shard)}layers {first} to {end - 1}"
                f"{draft}, needs {format_size(total)}{has}: "
                f"{format_size(memory.weights)} of weights, {format_size(memory.buffers)} of buffers and "
                f"{format_size(total - memory.total(0))} of KV for {problem.min_tokens:,} tokens."
            )
    return "\n".join([f"The model does not fit, by {format_size(lacking)}.", *lines])


def advice(problem: PlacementProblem) -> str:
    """Names the options with which the model would fit."""
    for formats in (_smaller_formats(problem, names) for names in (_COMMON_FORMATS, _LAST_RESORTS)):
        if ways := list(_single_changes(problem, formats)) or list(_changes_together(problem, formats)):
            return f"It would fit with {', or with '.join(ways)}."
    return (
        f"No --quant, --kv or --max-context would fit: in {_LAST_RESORTS[-1]}"
        f"{', with the overrides,' * bool(problem.options.quant_override)} the weights alone take "
        f"{format_size(_weight_bytes(problem, _LAST_RESORTS[-1]))}. Add a card, or a cpu stage as in "
        f"--target {target_flag(problem.targets)},cpu."
    )


def _longest_context(problem: PlacementProblem, quant: str | None = None, fp8_kv: bool = False) -> int:
    """A shorter context also has smaller tables. The first step counts none, and the second enough."""
    context = int(min(problem.min_tokens, problem.planner(quant, fp8_kv, context=PAGE_TOKENS).max_tokens()))
    return context and int(min(context, problem.planner(quant, fp8_kv, context=context).max_tokens()))


def _weight_bytes(problem: PlacementProblem, quant: str | None) -> int:
    return problem.with_formats(problem.main_name, quant).weight_bytes(0, len(problem.main.layers))


def _smaller_formats(problem: PlacementProblem, names: Sequence[str]) -> list[str]:
    """Those of the formats that would make the weights smaller, one for each size."""
    now, by_size = _weight_bytes(problem, None), {_weight_bytes(problem, name): name for name in names}
    return [name for size, name in by_size.items() if size < now]


def _single_changes(problem: PlacementProblem, formats: Sequence[str]) -> Iterator[str]:
    movable = layers_with_experts(problem.main)
    has_cpu = any(target.traits.shares_host_memory for target in problem.targets)
    apart = replace(problem, targets=[replace(target, rank=0) for target in problem.targets], shards={})
    if movable and not has_cpu and apart.fits(with_experts=False, by_hand=not problem.shards):
        yield f"--target {target_flag(apart.targets)},cpu, which keeps some experts in RAM"
    if problem.options.split and problem.fits(by_hand=False):
        yield "no --split"
    for quant in formats:
        if problem.fits(quant=quant):
            yield f"--quant {quant}"
            break
    if problem.fits(fp8_kv=True):
        yield "--kv fp8"
    if (tokens := _longest_context(problem)) >= max(PAGE_TOKENS, min(problem.min_tokens // 4, MIN_KV_TOKENS)):
        yield f"--max-context {tokens}"


def _changes_together(problem: PlacementProblem, formats: Sequence[str]) -> Iterator[str]:
    """The mildest, with a shorter context only if nothing else will do."""
    held = {quant: _longest_context(problem, quant, fp8_kv=True) for quant in [None, *formats]}
    for minimum in problem.min_tokens, MIN_KV_TOKENS, PAGE_TOKENS:
        for quant, tokens in held.items():
            if tokens >= minimum:
                flags = [f"--quant {quant}"] * bool(quant) + ["--kv fp8"]
                shorter = not problem.fits(quant=quant, fp8_kv=True)
                yield " ".join(flags + [f"--max-context {tokens}"] * shorter)
                return
