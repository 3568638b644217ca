"""Finds this machine's NVIDIA driver and cards."""

import ctypes
from pathlib import Path

from infc.errors import DeviceError
from infc.runtime.devices.driver import CudaError, Driver, FoundCard


def has_nvidia_hardware() -> bool:
    """Whether a card is on the bus, with or without a driver."""
    return any(
        (device / "vendor").read_text().strip() == "0x10de"
        and (device / "class").read_text().startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def open_driver() -> Driver | None:
    """None where there is no NVIDIA hardware at all. Hardware with a broken driver is an error."""
    try:
        ctypes.CDLL("libcuda.so.1")
        from infc.runtime.devices.bindings import BindingsDriver

        return BindingsDriver()
    except (OSError, RuntimeError, CudaError) as error:
        absent = not isinstance(error, CudaError) or error.code in (
            "CUDA_ERROR_NO_DEVICE",
            "CUDA_ERROR_STUB_LIBRARY",
        )
        if absent and not has_nvidia_hardware():
            return None
        raise DeviceError(
            f"The NVIDIA driver does not work ({str(error).rstrip('.')}). Check it with `nvidia-smi`, and check "
            "CUDA_VISIBLE_DEVICES. To go without cards, use `run --device cpu` or `compile --target cpu`."
        ) from None


def cards_here() -> list[FoundCard]:
    driver = open_driver()
    return driver.cards() if driver else []
