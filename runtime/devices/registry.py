"""The runtime's back ends, and the choice between them. The rest of the runtime imports none of them directly."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal, cast, get_args

from infc.artifact.reader import Artifact
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import StagePlan
from infc.errors import DeviceError, InfcError
from infc.runtime.devices.base import Device, Platform, StageCards
from infc.runtime.devices.cpu.device import CpuPlatform
from infc.runtime.devices.cuda.driver import Driver
from infc.runtime.devices.cuda.platform import CudaPlatform
from infc.targets.catalog import TargetDevice

DeviceChoice = Literal["auto", "cpu"]
DriverMaker = Callable[[Sequence[Artifact]], Driver]
"""Makes a stand-in for the machine's driver. It is called on each machine, with each worker's artifact."""

HOST_PLATFORM = CpuPlatform()
"""It runs every stage that has no card, since each artifact has kernels for it."""
_ACCELERATORS: dict[str, Callable[[Callable[[], Driver] | None], Platform]] = {"cuda": CudaPlatform}
"""By back end. Each takes a function that makes its driver, or None for the machine's own."""


def parse_device(word: str) -> DeviceChoice:
    """The value of `--device`. Each is also the `--target` of a build for that device."""
    if word not in get_args(DeviceChoice):
        raise InfcError(f'Unknown device {word!r}. Choose "auto" or "cpu".')
    return cast(DeviceChoice, word)


def platform_for(
    manifest: Manifest, device: str = "auto", make_driver: Callable[[], Driver] | None = None
) -> Platform:
    """The platform that an artifact asks for. It opens no driver until it is used."""
    if parse_device(device) == "auto":
        for kernels in manifest.kernels.values():
            if kernels.backend in _ACCELERATORS:
                return _ACCELERATORS[kernels.backend](make_driver)
    return HOST_PLATFORM


def select_platform(
    artifact: Artifact, device: str = "auto", driver: Driver | None = None, cpu_fallback: bool = True
) -> Platform:
    """The platform that runs an artifact on this machine. With `cpu_fallback`, the CPU stands in for missing cards."""
    platform = platform_for(artifact.manifest, device, (lambda: driver) if driver else None)
    if platform.is_available():
        return platform
    if not cpu_fallback:
        raise DeviceError(
            f"The artifact is for {platform.vendor} cards, and this machine has none. Add --device cpu to use the CPU."
        )
    # A kernel that is lacking should be found here, not on the day that the artifact reaches its cards.
    for file in platform.kernel_files(artifact.manifest):
        artifact.sized_file(file)
    logging.getLogger("infc").warning(
        "This machine has no %s card, so the artifact runs on the CPU.", platform.vendor
    )
    return HOST_PLATFORM


def open_device(
    platform: Platform, artifact: Artifact, stage: StagePlan, cards: StageCards, threads: int, overlap: bool
) -> Device:
    return (platform if stage in cards else HOST_PLATFORM).open(artifact, stage, cards, threads, overlap)


def local_targets() -> list[TargetDevice]:
    """This machine's cards, as the targets of a build."""
    return [target for platform in _ACCELERATORS.values() for target in platform(None).targets()]


def local_bus_bytes_per_second() -> float | None:
    rates = (platform(None).bus_bytes_per_second() for platform in _ACCELERATORS.values())
    return min(filter(None, rates), default=None)
