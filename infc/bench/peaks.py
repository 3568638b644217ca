"""The most that a device can read and multiply: a card's from its target, and the CPU's by measuring."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import get_args

import numpy as np

from infc.artifact.libraries import PROBE_UNITS
from infc.artifact.step import TableHeader
from infc.formats.arithmetic import Arithmetic
from infc.host.processor import last_level_cache_bytes
from infc.runtime.devices.base import BoundCall, Device, Segment
from infc.targets.cuda.card import Card

_ROUNDS, _ARITHMETIC_TASKS = 5, 400


@dataclass(frozen=True)
class PeakRates:
    bytes_per_second: float
    multiply_adds_per_second: Mapping[str, float]
    """By number type."""


def card_peaks(card: Card) -> PeakRates:
    rates = {kind: card.fp16_tflops * 1e12 / 2 * card.speedup(kind) for kind in get_args(Arithmetic)}
    return PeakRates(card.bandwidth_gb_per_second * 1e9, rates)


def time_segment(device: Device, segment: Segment, rows: int, rounds: int) -> list[float]:
    """After one run that does not count."""
    begin, end, times = device.event(), device.event(), []
    for _ in range(1 + rounds):
        begin.record()
        segment.run(rows)
        end.record()
        end.synchronize()
        times.append(max(end.seconds_since(begin), 1e-9))
    return times[1:]


def cpu_peaks(device: Device) -> PeakRates:
    """The best of a few runs of the library's own probes, on all its threads."""
    memory_tasks = min(8 * last_level_cache_bytes(), 1 << 30) // PROBE_UNITS + 1
    data, table = (
        np.full(memory_tasks * PROBE_UNITS // 4, 0.5, np.float32),
        np.zeros(TableHeader.RECORDS, np.int32),
    )
    addresses = device.place(data), device.place(table)

    def rate(probe: str, tasks: int) -> float:
        table[TableHeader.TOKEN_COUNT] = tasks
        with closing(device.segment(addresses[1], [BoundCall(probe, addresses[:1])])) as segment:
            return tasks * PROBE_UNITS / min(time_segment(device, segment, 1, _ROUNDS))

    try:
        rates = {
            "int8": rate("probe_integers", _ARITHMETIC_TASKS),
            "f32": rate("probe_floats", _ARITHMETIC_TASKS),
        }
        return PeakRates(rate("probe_memory", memory_tasks), rates)
    finally:
        for address in addresses:
            device.free(address)
