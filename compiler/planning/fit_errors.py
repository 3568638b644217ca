"""Says by how much a model does not fit, and which options would make it."""

import math
from collections.abc import Iterator, Sequence

from infc.compiler.planning.memory import MIN_KV_TOKENS, PlacementProblem
from infc.formats.kv_cache import PAGE_TOKENS
from infc.targets.memory import has_draft
from infc.targets.offload import layers_with_experts
from infc.targets.placement import SplitPlanner
from infc.utils.sizes import format_size

_USUAL_FORMATS = "f16", "q8_0", "q6_k", "q5_k_m", "q5_k", "q4_k_m", "q4_k", "q4_0"
_LAST_RESORTS = "q3_k", "q2_k"
"""They lose much, so they are offered only when nothing else fits."""


def shortfall(fit: PlacementProblem, planner: SplitPlanner) -> str:
    lines, lacking = [], 0.0
    for stage, (first, end) in enumerate(planner.closest_split(fit.needed)):
        memory, room = planner.memory(stage, (first, end)), fit.rooms[stage]
        total = memory.total(fit.needed)
        lacking += max(0, total - room.bytes)
        has = "" if room.bytes == math.inf else f", and has room for {format_size(room.bytes)}"
        draft = " and the draft" * has_draft(fit.demand.model, fit.demand.draft, (first, end))
        lines.append(
            f"  {room.name}, with layers {first} to {end - 1}"
            f"{draft}, needs {format_size(total)}{has}: "
            f"{format_size(memory.weights)} of weights, {format_size(memory.buffers)} of buffers and "
            f"{format_size(total - memory.total(0))} of KV for {fit.needed:,} tokens."
        )
    return "\n".join([f"The model does not fit, by {format_size(lacking)}.", *lines])


def advice(fit: PlacementProblem) -> str:
    for formats in (_smaller_formats(fit, names) for names in (_USUAL_FORMATS, _LAST_RESORTS)):
        if ways := list(_single_changes(fit, formats)) or list(_changes_together(fit, formats)):
            return f"It would fit with {', or with '.join(ways)}."
    return (
        f"No --quant, --kv or --max-context would fit: in {_LAST_RESORTS[-1]}"
        f"{', with the overrides,' * bool(fit.options.quant_override)} the weights alone take "
        f"{format_size(_weight_bytes(fit, _LAST_RESORTS[-1]))}. Add a card, or a cpu stage as in "
        f"--target {fit.target},cpu."
    )


def _longest_context(fit: PlacementProblem, quant: str | None = None, kv: str | None = None) -> int:
    """A shorter context also has smaller tables. The first step counts none, and the second enough."""
    context = int(min(fit.needed, fit.planner(quant, kv, context=PAGE_TOKENS).most_tokens()))
    return context and int(min(context, fit.planner(quant, kv, context=context).most_tokens()))


def _weight_bytes(fit: PlacementProblem, quant: str | None) -> int:
    return fit.stored_as("model", quant, None).weight_bytes(0, len(fit.demand.model.layers))


def _smaller_formats(fit: PlacementProblem, names: Sequence[str]) -> list[str]:
    """One for each size."""
    now, by_size = _weight_bytes(fit, None), {_weight_bytes(fit, name): name for name in names}
    return [name for size, name in by_size.items() if size < now]


def _single_changes(fit: PlacementProblem, formats: Sequence[str]) -> Iterator[str]:
    movable, has_cpu = layers_with_experts(fit.demand.model), not all(room.card for room in fit.rooms)
    if movable and not has_cpu and fit.planner(experts_in_ram=movable).most_tokens() >= fit.needed:
        yield f"--target {fit.target},cpu, which keeps some experts in RAM"
    if fit.fixed and fit.planner(by_hand=False).most_tokens() >= fit.needed:
        yield "no --split"
    for quant in formats:
        if fit.planner(quant).most_tokens() >= fit.needed:
            yield f"--quant {quant}"
            break
    if fit.planner(kv="fp8").most_tokens() >= fit.needed:
        yield "--kv fp8"
    if (tokens := _longest_context(fit)) >= max(PAGE_TOKENS, min(fit.needed // 4, MIN_KV_TOKENS)):
        yield f"--max-context {tokens}"


def _changes_together(fit: PlacementProblem, formats: Sequence[str]) -> Iterator[str]:
    """The mildest, with a shorter context only if nothing else will do."""
    held = {quant: _longest_context(fit, quant, "fp8") for quant in [None, *formats]}
    for least in fit.needed, MIN_KV_TOKENS, PAGE_TOKENS:
        for quant, tokens in held.items():
            if tokens >= least:
                flags = [f"--quant {quant}"] * bool(quant) + ["--kv fp8"]
                shorter = fit.planner(quant, "fp8").most_tokens() < fit.needed
                yield " ".join(flags + [f"--max-context {tokens}"] * shorter)
                return
