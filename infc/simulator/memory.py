"""Device memory. Allocations lie a terabyte apart, so a stray address never lands in another one."""

from collections.abc import Mapping

import numpy as np

from infc.runtime.devices.cuda.driver import CudaError

SPACING_BITS = 40
POISON = 0xFF
"""Fresh bytes, which read as NaN in every float format and as -1 in integers."""


def base_of(address: int) -> int:
    return address >> SPACING_BITS << SPACING_BITS


class Allocation:
    """The bytes of one allocation, and the record of its use that the core checks overlapped launches by."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        # Whether a kernel has written it, and whether one has read it during the launch before.
        self._usage = np.zeros(2, np.uint8)
        self.pointers = data.ctypes.data, self._usage.ctypes.data


def span(allocations: Mapping[int, Allocation], address: int, size: int) -> np.ndarray:
    found, start = allocations.get(base_of(address)), address - base_of(address)
    if found is None or start + size > len(found.data):
        where = f"its allocation of {len(found.data)} bytes" if found else "any allocation of this context"
        raise CudaError("CUDA_ERROR_ILLEGAL_ADDRESS", f"{size} bytes at {address:#x} are outside {where}.")
    return found.data[start : start + size]
