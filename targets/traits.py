"""What differs between the back ends' devices. The planner and the runtime ask this, never a back end's name."""

import math
from dataclasses import dataclass

from infc.artifact.schema.stages import HostMachine
from infc.artifact.step import MAX_STEP_TOKENS
from infc.formats.weights import round_up

LARGE_PAGE = 2 << 20


@dataclass(frozen=True, kw_only=True)
class DeviceTraits:
    """The properties that all devices of one back end have in common."""

    max_step_tokens: int
    alignments: tuple[int, int]
    """An allocation is rounded up to the first, or to the second if it takes more than half of that."""
    shares_host_memory: bool
    """Its memory is the host's RAM, so it reads weights from their mapped files and needs no RAM cache."""
    batch_invariant: bool
    """Its results have the same bits whatever a step's size and however its kernels were tuned."""
    transposed_keys: bool
    """Its KV pages hold keys as [head][width][token]."""
    int8_activations: bool
    """It rounds what multiplies quantised weights to blocks of int8."""
    f16_dots: bool
    """Its matmuls, attention and delta rule multiply in fp16 or narrower."""
    can_hang: bool
    """A wrong kernel may never end, so checks wait for it with a time limit."""
    reports_energy: bool
    page_tag: bool | str
    """Stands for the back end in the keys of cached pages. Disk caches depend on it."""
    bytes_per_second: float
    free_rows: int
    """The rows whose arithmetic hides behind reading the weights. Both are estimates, until steps have been timed."""

    def footprint(self, size: int) -> int:
        """The memory that an allocation takes."""
        small, large = self.alignments
        return round_up(size, large if size > large // 2 else small)


CPU_TRAITS = DeviceTraits(
    max_step_tokens=512,
    alignments=(1, 1),
    shares_host_memory=True,
    batch_invariant=True,
    transposed_keys=True,
    int8_activations=True,
    f16_dots=False,
    can_hang=False,
    reports_energy=False,
    page_tag=False,
    bytes_per_second=15e9,
    free_rows=8,
)
CUDA_TRAITS = DeviceTraits(
    max_step_tokens=MAX_STEP_TOKENS,
    alignments=(512, LARGE_PAGE),
    shares_host_memory=False,
    batch_invariant=False,
    transposed_keys=False,
    int8_activations=False,
    f16_dots=True,
    can_hang=True,
    reports_energy=True,
    page_tag=True,
    bytes_per_second=700e9,
    free_rows=64,
)
TRAITS = {"cpu": CPU_TRAITS, "cuda": CUDA_TRAITS}
"""By the back end's name."""


@dataclass(frozen=True)
class Throughput:
    """The rates that the planner expects a device to sustain. No card's figure is measured."""

    bytes_per_second: float
    operations_per_second: float
    call_seconds: float = 0.0
    link_bytes_per_second: float = math.inf
    """Of messages to the other devices of its stage."""


_CORE_OPERATIONS_PER_SECOND, _SHARE_OF_RAM_BANDWIDTH = 0.14e12, 0.8
"""What a Zen 3 core reaches in q5_k, and what decoding reaches of a plain read's rate."""


def cpu_throughput(machine: HostMachine, sharers: int = 1) -> Throughput:
    """The CPU's rates, or those of one of the devices that it is divided into."""
    bandwidth = _SHARE_OF_RAM_BANDWIDTH * machine.ram_gb_per_second * 1e9
    return Throughput(bandwidth / sharers, _CORE_OPERATIONS_PER_SECOND * machine.cores / sharers)
