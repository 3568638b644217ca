"""The NVIDIA cards of one machine, as a platform. A stage gets a card by its properties, never by name or order."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache

from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import CudaKernels
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import StagePlan
from infc.errors import DeviceError
from infc.runtime.devices.base import CardsMissing, PhysicalCard, Platform, StageCards
from infc.runtime.devices.cuda.device import CudaDevice, LaunchOptions
from infc.runtime.devices.cuda.discovery import (
    copy_rate,
    describe_card,
    describe_cards,
    free_memory,
    open_driver,
)
from infc.runtime.devices.cuda.driver import Driver
from infc.targets.accelerator import Accelerator
from infc.targets.catalog import TargetDevice, targets_of
from infc.targets.cuda.card import Card
from infc.targets.cuda.cubin import runs_on
from infc.utils.sizes import GB

_DRIVER_RELEASES = {12000: 525, 12080: 570, 13000: 580}


def _cuda(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _difference(planned: Accelerator | None, found: PhysicalCard) -> float:
    """How far a card is from the one for which tiles and layers were chosen. Its architecture may run them anyway."""
    if not isinstance(planned, Card):
        return 0
    bandwidth = found.bytes_per_second / 1e9 / planned.bandwidth_gb_per_second or 1
    return abs(math.log(found.multiprocessors / planned.multiprocessors)) + abs(math.log(bandwidth))


def _card_stages(manifest: Manifest) -> list[StagePlan]:
    return [stage for stage in manifest.program.stages if stage.target in manifest.cards]


def _check_driver(target: str, needed: int, card: PhysicalCard) -> None:
    if needed > card.driver_version:
        number = _DRIVER_RELEASES.get(needed)
        release = f", which is release {number} or later" if number else ""
        raise DeviceError(
            f"The kernels for {target} need a driver for {_cuda(needed)}{release}, and {card.machine_name}'s "
            f"is for {_cuda(card.driver_version)}. Upgrade the NVIDIA driver."
        )


class CudaPlatform(Platform):
    vendor, visibility_variable = "NVIDIA", "CUDA_VISIBLE_DEVICES"

    def __init__(self, make_driver: Callable[[], Driver] | None = None) -> None:
        self._find_driver = cache(make_driver or open_driver)

    @property
    def _driver(self) -> Driver:
        driver = self._find_driver()
        assert driver, "A machine with no driver has no card to open."
        return driver

    def _cards(self) -> list[PhysicalCard]:
        cards = self._driver.cards() if self.is_available() else []
        return [replace(card, driver_version=self._driver.version()) for card in cards]

    def is_available(self) -> bool:
        return self._find_driver() is not None

    def kernel_files(self, manifest: Manifest) -> list[str]:
        return [launch.cubin for kernels in manifest.cards.values() for launch in kernels.launches]

    def targets(self) -> list[TargetDevice]:
        return list(map(TargetDevice, describe_cards(self._cards()).values()))

    def bus_bytes_per_second(self) -> float | None:
        rates = (copy_rate(self._driver, card) for card in self._cards() if describe_card(card))
        return min(filter(None, rates), default=None)

    def free_cards(self, machine: str, name: str, taken: Collection[object]) -> dict[PhysicalCard, int]:
        cards = (replace(card, machine=machine, machine_name=name) for card in self._cards())
        return {card: free_memory(self._driver, card) for card in cards if card not in taken}

    def choose_cards(self, manifest: Manifest, free: Mapping[PhysicalCard, int]) -> StageCards:
        """The best cards, given each one's free bytes. Of cards that are as good, those on the fewest machines."""
        program, cards, stages = manifest.program, list(free), _card_stages(manifest)
        planned = dict(zip(program.stages, targets_of(manifest), strict=True))
        built = {stage: manifest.cards[stage.target] for stage in stages}
        figures = {
            card: (card.capability, card.multiprocessors, card.bytes_per_second, free[card] // GB)
            for card in cards
        }
        machine_figures = {
            machine: tuple(sorted(figures[card] for card in cards if card.machine == machine))
            for machine in {card.machine for card in cards}
        }

        def suits(kernels: CudaKernels, card: PhysicalCard) -> bool:
            shared = max(launch.shared_bytes for launch in kernels.launches)
            return runs_on(kernels.capability, card.capability) and shared <= card.shared_bytes_per_block

        def assignments(chosen: StageCards) -> Iterator[StageCards]:
            if len(chosen) == len(stages):
                yield chosen
                return
            stage, tried = stages[len(chosen)], set()
            for card in cards:
                sharers = [stage, *(other for other, its in chosen.items() if its is card)]
                alone = len(sharers) == 1
                # Free cards that are alike are interchangeable, which keeps a rack of them quick to search.
                is_near = any(its.machine == card.machine for its in chosen.values())
                place = card.machine if is_near else machine_figures[card.machine]
                kind = (figures[card], place) if alone else card
                capped = all(other.memory for other in sharers)
                is_apart = stage.rank and card.machine != chosen[stages[len(chosen) - 1]].machine
                if kind not in tried and (alone or capped) and not is_apart and suits(built[stage], card):
                    tried.add(kind)
                    yield from assignments({**chosen, stage: card})

        def score(chosen: StageCards) -> tuple[float, ...]:
            spare = [
                free[card] - manifest.program_of(stage).weight_bytes(*stage.layers)
                for stage, card in chosen.items()
            ]
            exact = sum(built[stage].capability == card.capability for stage, card in chosen.items())
            unlike = sum(_difference(planned[stage].card, card) for stage, card in chosen.items())
            machines = len({card.machine for card in chosen.values()})
            tightest = min(spare, default=0)
            return tightest > 0, len(set(chosen.values())), exact, -machines, -round(unlike, 2), tightest

        if (best := max(assignments({}), key=score, default=None)) is None:
            listed = " and ".join(f"{each.target} (sm_{built[each].capability})" for each in stages)
            together = ", with those that + joins in one machine" * any(each.rank for each in stages)
            raise CardsMissing(f"a card for {'each of ' * (len(stages) > 1)}{listed}{together}")
        for stage, card in best.items():
            _check_driver(stage.target, built[stage].min_driver, card)
        return best

    def local_cards(self, manifest: Manifest, ordinals: Collection[int] | None = None) -> StageCards:
        cards = [card for card in self._cards() if ordinals is None or card.ordinal in ordinals]
        # Asking for free memory opens a context, which is worth it only where some card will stay unused.
        has_spare = len(cards) > len(_card_stages(manifest))
        free = {card: free_memory(self._driver, card) if has_spare else card.memory for card in cards}
        try:
            return self.choose_cards(manifest, free)
        except CardsMissing as required:
            raise DeviceError(
                f"The artifact needs {required}, and this machine has {' and '.join(map(str, cards)) or 'none'}. "
                "Compile it for these cards with `infc compile --target auto`, or run it with --device cpu."
            ) from None

    def open(
        self, artifact: Artifact, stage: StagePlan, cards: StageCards, threads: int, overlap: bool
    ) -> CudaDevice:
        # Stages that share a card split what is free by their caps. The earlier ones hold only their scratch so far.
        card = cards[stage]
        share = (stage.memory or 1) / sum(other.memory or 1 for other in cards if cards[other] == card)
        # On one card, a launch that started early could fill it while it waits for the other half of its stage.
        is_crowded = any(
            cards[other] == card for other in cards if other != stage and other.layers == stage.layers
        )
        options = LaunchOptions(overlap and not is_crowded)
        return CudaDevice(self._driver, card, artifact, stage.target, stage.memory, share, options=options)

    def open_all(self, artifact: Artifact) -> Iterator[CudaDevice]:
        cards = self.local_cards(artifact.manifest)
        for target, card in dict.fromkeys((stage.target, card) for stage, card in cards.items()):
            yield CudaDevice(self._driver, card, artifact, target)
