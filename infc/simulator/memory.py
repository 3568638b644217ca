"""Device memory. Allocations lie a terabyte apart, so a stray address never lands in another one."""

from collections.abc import Mapping

import numpy as np

from infc.runtime.devices.driver import CudaError

SPACING_BITS = 40
POISON = 0xFF
"""Fresh bytes, which read as NaN in every float format and as -1 in integers."""


def base_of(address: int) -> int:
    return address >> SPACING_BITS << SPACING_BITS


class Memory:
    """Some allocations, by their address."""

    def __init__(self, allocations: Mapping[int, np.ndarray]) -> None:
        self.allocations = allocations

    def span(self, address: int, size: int) -> np.ndarray:
        data, start = self.allocations.get(base_of(address)), address - base_of(address)
        if data is None or start + size > len(data):
            where = (
                "any allocation of this context" if data is None else f"its allocation of {len(data)} bytes"
            )
            raise CudaError(
                "CUDA_ERROR_ILLEGAL_ADDRESS", f"{size} bytes at {address:#x} are outside {where}."
            )
        return data[start : start + size]

    def elements(self, addresses: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """An array, and the indices in it of some addresses."""
        first = int(addresses.min())
        data = self.span(first, int(addresses.max()) - first + dtype.itemsize)
        if (addresses & np.uint64(dtype.itemsize - 1)).any():
            raise CudaError("CUDA_ERROR_MISALIGNED_ADDRESS", f"an access to {dtype} near {first:#x}.")
        return data.view(dtype), (addresses - np.uint64(first)).astype(np.int64) // dtype.itemsize
