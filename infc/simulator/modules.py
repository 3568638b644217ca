"""Links a module's image to the PTX that it was assembled from."""

from dataclasses import dataclass

from infc.artifact.reader import Artifact
from infc.targets.cuda.cubin import Cubin, read_cubin


@dataclass(frozen=True)
class ModuleImage:
    cubin: Cubin
    is_ptx: bool
    ptx: bytes
    shared_bytes: int
    min_driver: int


def images_of(artifact: Artifact) -> dict[bytes, ModuleImage]:
    images = {}
    for kernels in artifact.manifest.cards.values():
        for launch in kernels.launches:
            assembled, ptx = artifact.read(launch.cubin), artifact.ptx(launch)
            cubin = read_cubin(assembled)
            for data in assembled, ptx:
                images[data] = ModuleImage(cubin, data is ptx, ptx, launch.shared_bytes, kernels.min_driver)
    return images
