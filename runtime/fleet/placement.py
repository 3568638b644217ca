"""Gives each stage of each worker a machine, and a card or a share of the cores."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import StagePlan, by_stage
from infc.errors import DeviceError
from infc.host.processor import usable_cores, usable_memory
from infc.runtime.devices.base import CardsMissing, PhysicalCard, Platform
from infc.targets.experts import ExpertSizes


@dataclass(frozen=True)
class Machine:
    id: str
    name: str
    cores: int
    """0 for one that is to run no stage on its CPU."""
    memory: int
    cards: Mapping[PhysicalCard, int]
    """The cards that no worker has, with their free memory."""


@dataclass(frozen=True)
class DeviceAssignment:
    """Where one device of a stage is."""

    machine: str
    machine_name: str
    card: PhysicalCard | None
    ram_weights: int
    """The bytes of weights that the machine's CPU computes for it."""
    threads: int = 1
    sharers: int = 1
    """The stages on its machine, which divide the RAM."""
    rank: int = 0


class ResourceRequest(NamedTuple):
    """A worker that needs devices."""

    name: str
    manifest: Manifest
    platform: Platform


def survey(
    platforms: Iterable[Platform],
    taken: Collection[DeviceAssignment],
    id: str = "",
    name: str = "this machine",
) -> Machine:
    """What this machine has free, for workers on these platforms."""
    cards: dict[PhysicalCard, int] = {}
    for platform in {type(each): each for each in platforms}.values():
        cards |= platform.free_cards(id, name, {each.card for each in taken})
    return Machine(id, name, usable_cores(), usable_memory(), cards)


def place(
    requests: Sequence[ResourceRequest],
    machines: Sequence[Machine],
    taken: Sequence[DeviceAssignment],
    threads: int | None,
) -> list[tuple[DeviceAssignment, ...]]:
    """Assign devices to workers, beside those that are `taken`. `threads` are those of each machine."""
    assignments, placed = list(taken), []
    for request in requests:
        placed.append(own := _place_one(request, machines, assignments))
        assignments += own
    computing = Counter(each.machine for each in assignments if each.ram_weights)
    sharers = Counter(each.machine for each in assignments)
    cores = {machine.id: machine.cores for machine in machines}

    def shared(each: DeviceAssignment) -> DeviceAssignment:
        share = (threads or cores[each.machine]) // max(1, computing[each.machine])
        return replace(each, threads=max(1, share), sharers=sharers[each.machine])

    return [tuple(map(shared, own)) for own in placed]


def _place_one(
    request: ResourceRequest, machines: Sequence[Machine], taken: Sequence[DeviceAssignment]
) -> list[DeviceAssignment]:
    stages, manifest = request.platform.stages(request.manifest), request.manifest
    own = _assign_cards(request, machines, taken)
    for group in (group for group in by_stage(stages) if group[0] not in own):
        weights = [manifest.program_of(stage).weight_bytes(*stage.layers) for stage in group]
        size = sum(stage.memory or each for stage, each in zip(group, weights, strict=True))
        machine = _machine_for_cpu(
            size, machines, [*taken, *own.values()], {each.machine for each in own.values()}
        )
        for stage, each in zip(group, weights, strict=True):
            own[stage] = DeviceAssignment(machine.id, machine.name, None, each, rank=stage.rank)
    return [own[stage] for stage in stages]


def _assign_cards(
    request: ResourceRequest, machines: Sequence[Machine], taken: Sequence[DeviceAssignment]
) -> dict[StagePlan, DeviceAssignment]:
    used, program = {each.card for each in taken}, request.manifest.program
    free = {card: size for machine in machines for card, size in machine.cards.items() if card not in used}
    try:
        cards = request.platform.choose_cards(request.manifest, free)
    except CardsMissing as required:
        left = ", ".join(f"{card} on {card.machine_name}" for card in free) or "none"
        raise DeviceError(
            f"{request.name} needs {required}, and the free cards are: {left}. Add cards, ask for fewer "
            "workers, or compile it for the cards that there are."
        ) from None

    def in_ram(stage: StagePlan) -> int:
        return ExpertSizes.of(program, stage.layers).bytes if stage.host_shard else 0

    return {
        stage: DeviceAssignment(card.machine, card.machine_name, card, in_ram(stage), rank=stage.rank)
        for stage, card in cards.items()
    }


def _machine_for_cpu(
    size: int, machines: Sequence[Machine], taken: Sequence[DeviceAssignment], near: Collection[str]
) -> Machine:
    """Of the machines that a stage fits, the one with the fewest CPU stages, which share its memory's bandwidth."""

    def burden(machine: Machine) -> tuple[object, ...]:
        others = [each.ram_weights for each in taken if each.machine == machine.id and each.ram_weights]
        lacking = max(0, sum(others) + size - machine.memory)
        return lacking, len(others), machine.id not in near, -machine.cores, machine.name, machine.id

    if not (able := [machine for machine in machines if machine.cores]):
        raise DeviceError(
            "No machine of the cluster offers its CPU. Start one with `ray start --num-cpus N`."
        )
    return min(able, key=burden)
