"""The interfaces that a back end implements at run time: its platform, devices, queues, events and segments.

A queue's calls take effect in order, at some time before `synchronize` returns, so the host arrays given
to them must be left alone until then. Queues run beside each other and beside the host.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import StagePlan
from infc.errors import DeviceError, StuckError
from infc.files.weight_files import WeightFile
from infc.formats.arithmetic import Arithmetic
from infc.targets.catalog import TargetDevice
from infc.targets.traits import DeviceTraits
from infc.utils.sizes import format_size


def host_bytes(address: int, size: int) -> np.ndarray:
    """A view of host memory that something else owns."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


class DriverError(DeviceError, ABC):
    """A call to a card's driver has failed."""

    is_out_of_memory: bool

    @abstractmethod
    def at(self, place: str) -> "DriverError":
        """The same error, with a sentence that says where it happened."""


class CardsMissing(DeviceError):
    """The free cards do not suit an artifact. Its text is a phrase that names the cards that would."""


class Cleanup(ExitStack):
    """An `ExitStack` that frees nothing once a kernel hangs, since each driver call would wait for that kernel."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if isinstance(error, StuckError):
            self.pop_all()
        return super().__exit__(kind, error, traceback)


@dataclass(frozen=True)
class PhysicalCard:
    """A card in a machine, as its driver describes it."""

    ordinal: int
    title: str
    capability: int
    multiprocessors: int
    shared_bytes_per_block: int
    memory: int
    l2_bytes: int = 0
    clock_khz: int = 0
    bytes_per_second: int = 0
    """These three are 0 where the driver does not tell."""
    machine: str = ""
    """In a cluster, its node's id."""
    machine_name: str = "this machine"
    driver_version: int = 0
    has_display: bool = False
    in_wsl: bool = False

    def __str__(self) -> str:
        return f"{self.title} (sm_{self.capability}, {format_size(self.memory)})"


StageCards = Mapping[StagePlan, PhysicalCard]
"""The card of each stage that has one. The other stages run on the host."""


@dataclass(frozen=True)
class BoundCall:
    kernel: str
    addresses: tuple[int, ...]


@dataclass(frozen=True)
class StoredWeight:
    """A weight that a device is to load."""

    file: str
    """The weights of one file are read by one thread."""
    bytes: int
    read: Callable[[], np.ndarray]
    open: Callable[[], WeightFile | None]
    """Opens its file, unless the weight is random."""
    is_share: bool = False
    """Whether it is one device's part of a weight, which a host then keeps near that device's cores."""


@dataclass(frozen=True)
class PeakRates:
    """The most that a device can read and multiply."""

    bytes_per_second: float
    multiply_adds_per_second: Mapping[str, float]
    """By number type."""


class Segment(Protocol):
    """A list of calls that is started as one, on its device's own queue."""

    def prepare(self, max_rows: int) -> None:
        """Do now what the first run of each size would have to do."""

    def run(self, rows: int) -> None: ...

    def close(self) -> None: ...


class Event(Protocol):
    """A point in one queue's work."""

    def record(self) -> None:
        """Move to the end of the work queued so far."""

    def done(self) -> bool: ...

    def wait(self, seconds: float) -> bool:
        """Whether it is done within that time. The wait keeps no core busy."""

    def synchronize(self) -> None: ...

    def seconds_since(self, earlier: "Event") -> float:
        """Both must be done, and of one queue."""


class Queue(Protocol):
    """A device's work in order: a stream on a card, or a thread on the CPU."""

    def write(self, address: int, data: np.ndarray, pitch: int | None = None) -> None:
        """With a pitch, the rows of a matrix of bytes lie that far apart on the device."""

    def read(self, address: int, into: np.ndarray, pitch: int | None = None) -> None: ...

    def event(self) -> Event: ...

    def wait(self, event: Event) -> None:
        """Make later work wait for any device's event, where it stands now."""

    def synchronize(self) -> None: ...


class Device(Queue, Protocol):
    """An open device with an artifact's kernels. It is itself the queue that runs them."""

    name: str
    traits: DeviceTraits
    free_bytes: int
    spare_bytes: int
    """The part of its headroom that a model may take if it has to."""

    def fingerprint(self) -> tuple[object, ...]:
        """What can make kernels that were built elsewhere give wrong results here. If empty, a load checks none."""

    def peak_rates(self) -> PeakRates | None: ...

    def has_kernel(self, kernel: str) -> bool: ...

    def check_sizes(self, kernel: str) -> list[int]:
        """Step sizes that between them reach all of a kernel's code."""

    def launch_names(self, kernel: str, rows: int) -> list[str]: ...

    def arithmetic(self, kernel: str, rows: int) -> Arithmetic:
        """The number type in which a kernel multiplies, for a step of this size."""

    def reset_scratch(self) -> bool:
        """Wipe what kernels left for each other. Returns whether their counters were at zero, as they must be."""

    def allocate(self, size: int) -> int: ...

    def place(self, data: np.ndarray) -> int:
        """Put an array on the device, and return its address. A device that shares host memory makes no copy."""

    def loading(
        self, weights: Sequence[StoredWeight], on_loaded: Callable[[int], None]
    ) -> AbstractContextManager[list[int]]:
        """Gives the weights' addresses at once. They hold the weights when the block ends."""

    def free(self, address: int) -> None: ...

    def allocate_host(self, size: int, must_pin: bool = False) -> np.ndarray:
        """Bytes that any device can copy from and to. Where they can be pinned, the host does other work meanwhile."""

    def map_host(self, memory: np.ndarray) -> int:
        """The address at which its kernels find a whole array from any device's `allocate_host`, which is pinned."""

    def reach(self, other: "Device") -> bool:
        """Lets its kernels use another device's addresses. Returns whether they can."""

    def segment(self, table: int, calls: Sequence[BoundCall]) -> Segment: ...

    def copy_queue(self) -> Queue:
        """A new queue, for copies that overlap the kernels."""

    def drain(self) -> None:
        """Finish the work of every queue, whether or not it fails."""

    def close(self) -> None: ...


def time_segment(device: Device, segment: Segment, rows: int, rounds: int) -> list[float]:
    """The seconds of each round, after one run that does not count."""
    begin, end, times = device.event(), device.event(), []
    for _ in range(1 + rounds):
        begin.record()
        segment.run(rows)
        end.record()
        end.synchronize()
        times.append(max(end.seconds_since(begin), 1e-9))
    return times[1:]


class Platform(ABC):
    """One back end on one machine: it finds devices and opens them. The defaults suit a back end with no cards."""

    vendor = ""
    visibility_variable: str | None = None
    """The environment variable that hides its cards from a process."""

    def is_available(self) -> bool:
        return True

    def kernel_files(self, manifest: Manifest) -> list[str]:
        """The files that only its cards need."""
        return []

    def targets(self) -> list[TargetDevice]:
        """This machine's cards, as the targets of a build."""
        return []

    def bus_bytes_per_second(self) -> float | None:
        """Measures how fast the slowest of this machine's cards takes copies from its RAM."""
        return None

    def stages(self, manifest: Manifest) -> tuple[StagePlan, ...]:
        """The stages that an artifact has when it runs here."""
        return manifest.program.stages

    def free_cards(self, machine: str, name: str, taken: Collection[object]) -> dict[PhysicalCard, int]:
        """This machine's cards that are not `taken`, with their free memory, under its id and name in a cluster."""
        return {}

    def choose_cards(self, manifest: Manifest, free: Mapping[PhysicalCard, int]) -> StageCards:
        """Choose among the cards of any machines, or raise `CardsMissing`. It needs no driver."""
        return {}

    def local_cards(self, manifest: Manifest, ordinals: Collection[int] | None = None) -> StageCards:
        """Choose among this machine's cards, or those of them with these ordinals."""
        return {}

    @abstractmethod
    def open(
        self, artifact: Artifact, stage: StagePlan, cards: StageCards, threads: int, overlap: bool
    ) -> Device:
        """Open a stage's device. `overlap` lets a launch start before the one before it ends."""

    @abstractmethod
    def open_all(self, artifact: Artifact) -> Iterator[Device]:
        """Open a device for each build of the artifact's kernels that this machine would run."""
