"""Gives each target its layers, or says by how much the model does not fit and what would."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from infc.artifact.formats import format_for
from infc.artifact.manifest import Planning, Program, Stage
from infc.artifact.pages import PAGE_TOKENS
from infc.artifact.step import table_words
from infc.compiler.options import Options
from infc.compiler.plan import CONSTANTS
from infc.compiler.precision import Choices
from infc.errors import InfcError
from infc.passes.settings import MIXES
from infc.sizes import format_size
from infc.targets.catalog import Slot
from infc.targets.memory import footprint, has_draft, reserve
from infc.targets.offload import experts_in_ram, layers_with_experts, ram_bytes
from infc.targets.placement import USUAL_TOKENS, Planner, Room, Split, split_by_counts

_LEAST_TOKENS = 1024
"""With no --max-context, a plan that holds less than this does not fit."""
_POOL_SHARES = 1, 1 / 2, 1 / 4, 1 / 8
_USUAL_FORMATS = "f16", "q8_0", "q6_k", "q5_k_m", "q5_k", "q4_k_m", "q4_k", "q4_0"
_LAST_RESORTS = "q3_k", "q2_k"
"""They lose much, so they are offered only when nothing else fits."""


@dataclass(frozen=True)
class Demand:
    model: Program
    draft: Program | None
    context: int
    vocabulary: int
    scratch_bytes: Mapping[str, int]
    """The most that each target's kernels can need, whichever candidates are chosen."""
    choices: Mapping[str, Choices] = field(default_factory=dict)
    """By role. A program with none has one format for all its weights, and one for its caches."""


def plan_stages(demand: Demand, slots: Sequence[Slot], options: Options) -> tuple[Program, Planning]:
    """The model with its stages."""
    wanted, host = (
        options.max_context or min(demand.context, USUAL_TOKENS),
        _host_of_experts(demand, slots, options),
    )
    slots, held_first = (
        [slot for slot in slots if slot is not host],
        demand.context if options.optimize == "context" else wanted,
    )
    fit = _Fit(demand, slots, options) if host else _with_room_for(held_first, demand, slots, options)
    planner, in_ram = fit.planner(), tuple[int, ...]()
    if host and planner.most_tokens() < held_first:
        split, in_ram = _offload(fit, host, held_first)
        planner = fit.planner(experts_in_ram=in_ram)
    elif planner.most_tokens() < fit.needed:
        raise InfcError(f"{fit.shortfall(planner)}\n{fit.advice()}")
    else:
        split = planner.choose(options.optimize, wanted)
    if (held := planner.tokens(split)) < demand.context:
        logging.getLogger("infc").warning(
            "The plan holds about %s tokens of the model's context of %s. For more, try --kv fp8, a smaller --quant%s.",
            f"{held:,.0f}",
            f"{demand.context:,}",
            " or --optimize context" if planner.most_tokens() > held else " or more memory",
        )
    stages = tuple(
        Stage(
            target=slot.name,
            memory=slot.cap,
            layers=layers,
            kv_tokens=None if tokens == math.inf else int(tokens),
            experts_in_ram=tuple(layer for layer in in_ram if layer in range(*layers)),
        )
        for slot, layers, tokens in zip(slots, split, planner.stage_tokens(split), strict=True)
    )
    cards = tuple(slot.card.model_dump(mode="json") if slot.card else None for slot in slots)
    return fit.demand.model.model_copy(update={"stages": stages}), Planning(
        goal=options.optimize,
        by_hand=bool(options.split),
        tokens=wanted,
        cards=cards,
        hosts_experts=bool(host),
    )


def _with_room_for(tokens: int, demand: Demand, slots: Sequence[Slot], options: Options) -> "_Fit":
    """Window pages and states give up memory, and so streams, for as long as the context does not fit."""
    for share in _POOL_SHARES if demand.model.window or demand.model.has_states else (1,):
        fit = _Fit(
            replace(demand, model=demand.model.model_copy(update={"pool_share": share})), slots, options
        )
        if fit.planner().most_tokens() >= tokens:
            break
    return fit


def _host_of_experts(demand: Demand, slots: Sequence[Slot], options: Options) -> Slot | None:
    """A CPU beside cards takes experts in place of layers, if the cards hold all the rest and --split gives it none."""
    movable, cards = layers_with_experts(demand.model), [slot for slot in slots if slot.card]
    if not (movable and cards) or len(slots) != len(cards) + 1 or len(options.split or cards) != len(cards):
        return None
    fit = _Fit(demand, cards, options)
    holds_the_rest = fit.planner(experts_in_ram=movable).most_tokens() >= fit.needed
    return next(slot for slot in slots if not slot.card) if holds_the_rest or options.split else None


def _offload(fit: "_Fit", host: Slot, wanted: int) -> tuple[Split, tuple[int, ...]]:
    program = fit.demand.model
    whole, bare = fit.planner(), fit.planner(experts_in_ram=layers_with_experts(program))
    if (tokens := int(min(wanted, bare.most_tokens()))) < fit.needed:
        raise InfcError(
            f"{fit.shortfall(bare)}\nThat is with every expert in RAM. Try a smaller --quant, or --kv fp8."
        )

    def moved(split: Split) -> tuple[int, ...]:
        stages = zip(split, fit.rooms, strict=True)
        return sum(
            (experts_in_ram(program, whole.ledgers[True], own, room.bytes, tokens) for own, room in stages),
            (),
        )

    # Where every card is about as short of room, none has any left over.
    splits = (
        split for split in (whole.roomiest(tokens), bare.roomiest(tokens)) if bare.tokens(split) >= tokens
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


class _Fit:
    def __init__(self, demand: Demand, slots: Sequence[Slot], options: Options) -> None:
        self.demand, self.options = demand, options
        self.needed = options.max_context or min(demand.context, _LEAST_TOKENS)
        self.fixed = split_by_counts(options.split or None, len(slots), len(demand.model.layers))
        self.rooms, self.target = [self._room(slot) for slot in slots], ",".join(map(str, slots))
        self._cache_formats = cache(
            lambda role, kv: demand.choices[role].caches(kv) if role in demand.choices else {}
        )

    def _room(self, slot: Slot) -> Room:
        if slot.memory is None:
            return Room(slot.name, None, math.inf)
        scratch = footprint(self.demand.scratch_bytes[slot.name], slot.card is not None)
        return Room(slot.name, slot.card, max(0, slot.memory - reserve(slot.memory) - scratch))

    def planner(
        self,
        quant: str | None = None,
        kv: str | None = None,
        by_hand: bool = True,
        context: int | None = None,
        experts_in_ram: tuple[int, ...] = (),
    ) -> Planner:
        demand, context = self.demand, context or self.demand.context

        def changed(role: str) -> Program:
            return _with_context(self._stored_as(role, quant, kv), demand.context, context)

        model, draft = changed("model"), demand.draft and changed("draft")
        words = table_words(context, demand.vocabulary, bool(model.window))
        return Planner(model, draft, words, self.rooms, self.fixed if by_hand else None, experts_in_ram)

    def _longest_context(self, quant: str | None = None, kv: str | None = None) -> int:
        """A shorter context also has smaller tables. The first step counts none, and the second enough."""
        context = int(min(self.needed, self.planner(quant, kv, context=PAGE_TOKENS).most_tokens()))
        return context and int(min(context, self.planner(quant, kv, context=context).most_tokens()))

    def shortfall(self, planner: Planner) -> str:
        lines, lacking = [], 0.0
        for stage, (first, end) in enumerate(planner.roomiest(self.needed)):
            memory, room = planner.memory(stage, (first, end)), self.rooms[stage]
            total = memory.total(self.needed)
            lacking += max(0, total - room.bytes)
            has = "" if room.bytes == math.inf else f", and has room for {format_size(room.bytes)}"
            draft = " and the draft" * has_draft(self.demand.model, self.demand.draft, (first, end))
            lines.append(
                f"  {room.name}, with layers {first} to {end - 1}"
                f"{draft}, needs {format_size(total)}{has}: "
                f"{format_size(memory.weights)} of weights, {format_size(memory.buffers)} of buffers and "
                f"{format_size(total - memory.total(0))} of KV for {self.needed:,} tokens."
            )
        return "\n".join([f"The model does not fit, by {format_size(lacking)}.", *lines])

    def advice(self) -> str:
        for formats in map(self._smaller_formats, (_USUAL_FORMATS, _LAST_RESORTS)):
            if ways := list(self._single_changes(formats)) or list(self._changes_together(formats)):
                return f"It would fit with {', or with '.join(ways)}."
        return (
            f"No --quant, --kv or --max-context would fit: in {_LAST_RESORTS[-1]}"
            f"{', with the overrides,' * bool(self.options.quant_override)} the weights alone take "
            f"{format_size(self._weight_bytes(_LAST_RESORTS[-1]))}. Add a card, or a cpu stage as in "
            f"--target {self.target},cpu."
        )

    def _stored_as(self, role: str, quant: str | None, kv: str | None) -> Program:
        """The program's sizes with other formats."""
        program, choices = getattr(self.demand, role), self.demand.choices.get(role)
        weights, caches = dict(program.weights), dict(program.caches)
        chosen = choices.weights(quant) if choices and quant else {}
        for name, weight in weights.items():
            if quant and weight.format != "table":
                format = chosen.get(name) or format_for(MIXES.get(quant, [quant])[0], weight.shape[1]).name
                weights[name] = weight.model_copy(update={"format": format})
        for name, pages in caches.items() if kv else ():
            format = self._cache_formats(role, kv).get(name, pages.format if choices else str(kv))
            caches[name] = pages.model_copy(update={"format": format})
        return program.model_copy(update={"weights": weights, "caches": caches})

    def _weight_bytes(self, quant: str | None) -> int:
        return self._stored_as("model", quant, None).weight_bytes(0, len(self.demand.model.layers))

    def _smaller_formats(self, names: Sequence[str]) -> list[str]:
        """One for each size."""
        now, by_size = self._weight_bytes(None), {self._weight_bytes(name): name for name in names}
        return [name for size, name in by_size.items() if size < now]

    def _single_changes(self, formats: Sequence[str]) -> Iterator[str]:
        movable, has_cpu = layers_with_experts(self.demand.model), not all(room.card for room in self.rooms)
        if movable and not has_cpu and self.planner(experts_in_ram=movable).most_tokens() >= self.needed:
            yield f"--target {self.target},cpu, which keeps some experts in RAM"
        if self.fixed and self.planner(by_hand=False).most_tokens() >= self.needed:
            yield "no --split"
        for quant in formats:
            if self.planner(quant).most_tokens() >= self.needed:
                yield f"--quant {quant}"
                break
        if self.planner(kv="fp8").most_tokens() >= self.needed:
            yield "--kv fp8"
        if (tokens := self._longest_context()) >= max(PAGE_TOKENS, min(self.needed // 4, _LEAST_TOKENS)):
            yield f"--max-context {tokens}"

    def _changes_together(self, formats: Sequence[str]) -> Iterator[str]:
        """The mildest, with a shorter context only if nothing else will do."""
        held = {quant: self._longest_context(quant, "fp8") for quant in [None, *formats]}
        for least in self.needed, _LEAST_TOKENS, PAGE_TOKENS:
            for quant, tokens in held.items():
                if tokens >= least:
                    flags = [f"--quant {quant}"] * bool(quant) + ["--kv fp8"]
                    shorter = self.planner(quant, "fp8").most_tokens() < self.needed
                    yield " ".join(flags + [f"--max-context {tokens}"] * shorter)
                    return


def _with_context(program: Program, context: int, shorter: int) -> Program:
    """The tables that were computed for each position have fewer rows."""
    tables = {
        name: weight.model_copy(update={"shape": (shorter, *weight.shape[1:])})
        for name, weight in program.weights.items()
        if str(weight.file).endswith(f"/{CONSTANTS}.safetensors") and weight.shape[:1] == (context,)
    }
    return program.model_copy(update={"weights": program.weights | tables})
