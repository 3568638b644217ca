"""Some consecutive layers on one device, with their weights, buffers and share of every page."""

from bisect import bisect_right
from collections.abc import Callable, Iterable

import numpy as np

from infc.artifact.manifest import Buffer, Call, Program, Value, names_in
from infc.artifact.packing import Matrix
from infc.artifact.reader import Artifact
from infc.artifact.step import MOST_SEQUENCES, table_words
from infc.runtime.devices.base import BoundCall, Device, Segment


def _buffer_bytes(buffer: Buffer, device: Device) -> int:
    return buffer.row_bytes * (device.step_tokens if buffer.axis == "tokens" else MOST_SEQUENCES)


def fixed_bytes(program: Program, layers: tuple[int, int], device: Device) -> int:
    """The room that a stage takes before it has any page."""
    blocks = program.blocks(*layers)
    sizes = [program.weights[name].bytes for name in names_in(blocks, "weight")]
    sizes += [_buffer_bytes(program.buffers[name], device) for name in names_in(blocks, "buffer")]
    return sum(map(device.footprint, sizes))


def pages_that_fit(program: Program, layers: tuple[int, int], device: Device) -> int:
    caches = [program.caches[name] for name in names_in(program.blocks(*layers), "cache")]
    room = device.room - fixed_bytes(program, layers, device)

    def cost(pages: int) -> int:
        return sum(
            map(device.footprint, [4 * table_words(pages), *(pages * cache.page_bytes for cache in caches)])
        )

    # Slots are 32-bit numbers.
    return bisect_right(range(1, 1 << 26), room, key=cost)


def weight_data(weight: Matrix | np.ndarray) -> np.ndarray:
    return weight.whole() if isinstance(weight, Matrix) else weight


class Stage:
    def __init__(
        self,
        artifact: Artifact,
        layers: tuple[int, int],
        device: Device,
        pages: int,
        loaded: Callable[[int], None],
    ) -> None:
        program, (first, end) = artifact.manifest.program, layers
        self.device, self.table = device, device.allocate(4 * table_words(pages))
        blocks = program.blocks(first, end)
        self.addresses: dict[str, int] = {}
        for name in names_in(blocks, "weight"):
            self.addresses["weight:" + name] = device.place(weight_data(artifact.weight(name)))
            loaded(program.weights[name].bytes)
        for name in names_in(blocks, "buffer"):
            self.addresses["buffer:" + name] = device.allocate(_buffer_bytes(program.buffers[name], device))
        for name in names_in(blocks, "cache"):
            self.addresses["cache:" + name] = device.allocate(pages * program.caches[name].page_bytes)
        is_last = end == len(program.layers)
        self.outputs: tuple[Value, ...] = blocks[-1].outputs
        self.body = self.segment(
            call for block in (blocks[:-1] if is_last else blocks) for call in block.calls
        )
        self.head = self.segment(program.head.calls) if is_last else None

    def segment(self, calls: Iterable[Call]) -> Segment:
        bound = [
            BoundCall(call.kernel, tuple(self.addresses[name] for name in call.arguments)) for call in calls
        ]
        return self.device.segment(self.table, bound)

    def address(self, value: Value) -> int:
        return self.addresses["buffer:" + value.buffer]
