"""Kernel images and loaded modules, with the rules by which a driver refuses to load or launch them."""

import re
from dataclasses import dataclass

from infc.artifact.reader import Artifact
from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda.driver import MIN_OVERLAP_DRIVER
from infc.simulator.contexts import require
from infc.simulator.executor import SimulatedLaunch
from infc.targets.cuda.cubin import Cubin, read_cubin, runs_on

_GRID_LIMITS = 2**31 - 1, 65535, 65535
_REGISTER_FILE = 65536


@dataclass(frozen=True)
class ModuleImage:
    """A cubin or PTX that a driver may be given, with the PTX that the simulator runs for it."""

    cubin: Cubin
    is_ptx: bool
    ptx: bytes
    shared_bytes: int
    min_driver: int

    def check_loadable(self, card: PhysicalCard, driver_version: int) -> None:
        built_for = self.cubin.capability
        # PTX compiles for any later card, unless it has the instructions that end with one architecture.
        fits = runs_on(built_for, card.capability) or (self.is_ptx and built_for < min(90, card.capability))
        require(
            fits, "NO_BINARY_FOR_GPU", f"{self.cubin.entry} is for sm_{built_for}, and the card is {card}."
        )
        require(self.min_driver <= driver_version, "INVALID_IMAGE", "the image needs a newer driver.")
        # Unlike a cubin, PTX needs a driver as new as its toolkit. PTX 8.7 came with CUDA 12.8, and 9.1 with 13.1.
        if ptx := self.is_ptx and re.search(rb"\.version (\d+)\.(\d+)", self.ptx):
            major, minor = int(ptx[1]) + 4, int(ptx[2])
            needed = 1000 * major + 10 * (minor + (major == 12 and minor > 5))
            require(needed <= driver_version, "UNSUPPORTED_PTX_VERSION", "the PTX needs a newer driver.")


@dataclass(eq=False)
class SimulatedModule:
    context: int
    image: ModuleImage
    allowed_shared: int = 48 * 1024

    def check_launch(self, how: SimulatedLaunch, driver_version: int) -> None:
        cubin, needed, shared = self.image.cubin, self.image.shared_bytes, how.shared_bytes

        def check(holds: bool, problem: str) -> None:
            require(holds, "INVALID_VALUE", f"{cubin.entry}: {problem}.")

        fits = all(0 < size <= limit for size, limit in zip(how.grid, _GRID_LIMITS, strict=True))
        check(fits, f"the grid {how.grid} is out of range")
        check(how.threads == cubin.threads, f"it needs {cubin.threads} threads, not {how.threads}")
        check(how.threads * cubin.registers <= _REGISTER_FILE, "its block has too many registers")
        check(shared <= self.allowed_shared, f"{shared} bytes of shared memory were not asked for")
        check(shared >= needed, f"it needs {needed} bytes of shared memory")
        sizes = cubin.parameter_sizes
        check((8,) * len(how.arguments) == sizes, f"it takes {len(sizes)} pointers")
        check(not any(address % 16 for address in how.arguments), "it was promised pointers that 16 divides")
        if how.overlapping:
            check(cubin.capability >= 90, "it cannot wait for the launch that it overlaps")
            check(driver_version >= MIN_OVERLAP_DRIVER, "this driver cannot overlap it")


def images_of(artifact: Artifact) -> dict[bytes, ModuleImage]:
    images = {}
    for kernels in artifact.manifest.cards.values():
        for launch in kernels.launches:
            assembled, ptx = artifact.read(launch.cubin), artifact.ptx(launch)
            cubin = read_cubin(assembled)
            for data in assembled, ptx:
                images[data] = ModuleImage(cubin, data is ptx, ptx, launch.shared_bytes, kernels.min_driver)
    return images
