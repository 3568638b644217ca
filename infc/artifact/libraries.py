"""Native libraries: which of an artifact's builds this processor can run, and loading one."""

import ctypes
import hashlib
import os
import platform
from collections.abc import Sequence

from infc.artifact.schema.kernels import CpuLibrary
from infc.errors import DeviceError
from infc.host.processor import processor_features

PROBE_UNITS = 3 << 20
"""The bytes that one task of a library's probes reads, or the products that it makes."""
_LOADED: dict[str, ctypes.CDLL] = {}
"""The libraries by hash. Each stays loaded, and keeps its descriptor, until the process ends."""


def usable_libraries(libraries: Sequence[CpuLibrary]) -> list[CpuLibrary]:
    """Those that this processor can run, fastest first."""
    usable = [
        library
        for library in libraries
        if library.machine == platform.machine() and processor_features().issuperset(library.features)
    ]
    if not usable:
        raise DeviceError(
            f"The artifact's CPU kernels are for {libraries[0].machine}, and this machine is "
            f"{platform.machine()}. Compile it on a machine like this one."
        )
    return usable


def load_library(image: bytes) -> ctypes.CDLL:
    """Loads a copy in memory, since a write to a library's file would change the code under its threads."""
    if (content := hashlib.sha256(image).hexdigest()) not in _LOADED:
        with open(os.memfd_create("infc-kernels.so"), "wb", closefd=False) as copy:
            copy.write(image)
        try:
            _LOADED[content] = ctypes.CDLL(f"/proc/self/fd/{copy.name}")
        except OSError as error:
            raise DeviceError(
                f"The CPU kernels do not load: {error}. Compile the artifact on this machine."
            ) from None
    return _LOADED[content]
