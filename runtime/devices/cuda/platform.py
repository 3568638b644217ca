"""The NVIDIA cards of one machine, as a platform."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache

from infc.artifact.reader import Artifact
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import StagePlan
from infc.errors import DeviceError
from infc.runtime.devices.base import CardsMissing, PhysicalCard, Platform, StageCards
from infc.runtime.devices.cuda import matching
from infc.runtime.devices.cuda.device import CudaDevice, LaunchOptions
from infc.runtime.devices.cuda.discovery import describe_cards, free_memory, open_driver
from infc.runtime.devices.cuda.driver import Driver
from infc.targets.catalog import TargetDevice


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

    def free_cards(self, machine: str, name: str, taken: Collection[object]) -> dict[PhysicalCard, int]:
        cards = (replace(card, machine=machine, machine_name=name) for card in self._cards())
        return {card: free_memory(self._driver, card) for card in cards if card not in taken}

    def choose_cards(self, manifest: Manifest, free: Mapping[PhysicalCard, int]) -> StageCards:
        return matching.choose_cards(manifest, free)

    def local_cards(self, manifest: Manifest, ordinals: Collection[int] | None = None) -> StageCards:
        cards = [card for card in self._cards() if ordinals is None or card.ordinal in ordinals]
        # Asking for free memory opens a context, which is worth it only where some card will stay unused.
        has_spare = len(cards) > len(matching.card_stages(manifest))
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
        options = LaunchOptions(overlap)
        return CudaDevice(self._driver, card, artifact, stage.target, stage.memory, share, options=options)

    def open_all(self, artifact: Artifact) -> Iterator[CudaDevice]:
        cards = self.local_cards(artifact.manifest)
        for target, card in dict.fromkeys((stage.target, card) for stage, card in cards.items()):
            yield CudaDevice(self._driver, card, artifact, target)
