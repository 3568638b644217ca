"""The list of back ends. No other module of the compiler names one."""

from collections.abc import Callable, Mapping
from typing import Any

from infc.compiler.backends.base import Backend
from infc.compiler.backends.cpu.backend import CpuBackend
from infc.compiler.backends.cuda.backend import CudaBackend

BACKENDS: dict[str, Callable[[], Backend[Any]]] = {
    "cpu": CpuBackend,
    "cuda": CudaBackend,
}
"""By the name that `TargetDevice.backend` gives. Builds start in this order."""
Backends = Mapping[str, Backend[Any]]


def open_backends() -> Backends:
    return {name: make() for name, make in BACKENDS.items()}
