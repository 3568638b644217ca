"""Finds a card for each stage, by its properties and never by its name or place in the list."""

import math
from collections.abc import Collection, Iterator, Mapping

from infc.artifact.schema.kernels import CudaKernels
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import StagePlan
from infc.errors import DeviceError
from infc.runtime.devices.cuda.driver import CudaError, Driver, PhysicalCard
from infc.targets.catalog import targets_of
from infc.targets.cuda.card import Card
from infc.targets.cuda.cubin import runs_on
from infc.utils.sizes import GB

_DRIVER_RELEASES = {12000: 525, 12080: 570, 13000: 580}


def _cuda(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def free_memory(driver: Driver, card: PhysicalCard) -> int:
    try:
        context = driver.retain_context(card.ordinal)
    except CudaError:
        # The card is full, or another process has it to itself.
        return 0
    try:
        driver.set_context(context)
        return driver.free_memory()
    finally:
        driver.release_context(card.ordinal)


def _difference(planned: Card | None, found: PhysicalCard) -> float:
    """Cards of one architecture run each other's kernels, but their tiles and layers were chosen for these figures."""
    if planned is None:
        return 0
    bandwidth = found.bytes_per_second / 1e9 / planned.bandwidth_gb_per_second or 1
    return abs(math.log(found.multiprocessors / planned.multiprocessors)) + abs(math.log(bandwidth))


def match_cards(
    manifest: Manifest, driver: Driver, ordinals: Collection[int] | None = None
) -> dict[StagePlan, PhysicalCard]:
    cards = [card for card in driver.cards() if ordinals is None or card.ordinal in ordinals]
    # Asking for free memory opens a context, which is worth it only where some card will stay unused.
    has_spare = len(cards) > sum(stage.target != "cpu" for stage in manifest.program.stages)
    best = choose_cards(
        manifest, {card: free_memory(driver, card) if has_spare else card.memory for card in cards}
    )
    if best is None:
        raise DeviceError(
            f"The artifact needs {required_cards(manifest)}, and this machine has "
            f"{' and '.join(map(str, cards)) or 'none'}. "
            "Compile it for these cards with `infc compile --target auto`, or run it with --device cpu."
        )
    for stage in best:
        check_driver(manifest, stage, driver.version())
    return best


def required_cards(manifest: Manifest) -> str:
    targets = [stage.target for stage in manifest.program.stages if stage.target != "cpu"]
    listed = " and ".join(f"{target} (sm_{manifest.cards[target].capability})" for target in targets)
    return f"a card for {'each of ' * (len(targets) > 1)}{listed}"


def check_driver(manifest: Manifest, stage: StagePlan, version: int, machine: str = "this machine") -> None:
    if (needed := manifest.cards[stage.target].min_driver) > version:
        release = (
            f", which is release {_DRIVER_RELEASES[needed]} or later" if needed in _DRIVER_RELEASES else ""
        )
        raise DeviceError(
            f"The kernels for {stage.target} need a driver for {_cuda(needed)}{release}, and {machine}'s "
            f"is for {_cuda(version)}. Upgrade the NVIDIA driver."
        )


def choose_cards(
    manifest: Manifest, room: Mapping[PhysicalCard, int]
) -> dict[StagePlan, PhysicalCard] | None:
    """Of cards that are as good, those on the fewest machines."""
    program, cards = manifest.program, list(room)
    stages = [stage for stage in program.stages if stage.target != "cpu"]
    planned = dict(zip(program.stages, targets_of(manifest), strict=True))
    figures = {
        card: (card.capability, card.multiprocessors, card.bytes_per_second, room[card] // GB)
        for card in cards
    }
    outfits = {
        machine: tuple(sorted(figures[card] for card in cards if card.machine == machine))
        for machine in {card.machine for card in cards}
    }

    def suits(kernels: CudaKernels, card: PhysicalCard) -> bool:
        shared = max(launch.shared_bytes for launch in kernels.launches)
        return runs_on(kernels.capability, card.capability) and shared <= card.shared_bytes_per_block

    def assignments(chosen: dict[StagePlan, PhysicalCard]) -> Iterator[dict[StagePlan, PhysicalCard]]:
        if len(chosen) == len(stages):
            yield chosen
            return
        stage, tried = stages[len(chosen)], set()
        for card in cards:
            sharers = [stage, *(other for other, its in chosen.items() if its is card)]
            alone = len(sharers) == 1
            # Free cards that are alike are interchangeable, which keeps a rack of them quick to search.
            is_near = any(its.machine == card.machine for its in chosen.values())
            kind = (figures[card], card.machine if is_near else outfits[card.machine]) if alone else card
            capped = all(other.memory for other in sharers)
            if kind not in tried and (alone or capped) and suits(manifest.cards[stage.target], card):
                tried.add(kind)
                yield from assignments(chosen | {stage: card})

    def merit(chosen: dict[StagePlan, PhysicalCard]) -> tuple[float, ...]:
        spare = [room[card] - program.weight_bytes(*stage.layers) for stage, card in chosen.items()]
        exact = sum(
            manifest.cards[stage.target].capability == card.capability for stage, card in chosen.items()
        )
        unlike = sum(_difference(planned[stage].card, card) for stage, card in chosen.items())
        machines = len({card.machine for card in chosen.values()})
        return min(spare) > 0, len(set(chosen.values())), exact, -machines, -round(unlike, 2), min(spare)

    return max(assignments({}), key=merit, default=None)
