"""Measures the most that the CPU can read and multiply, with the probes in an artifact's library."""

from contextlib import closing

import numpy as np

from infc.artifact.libraries import PROBE_UNITS
from infc.artifact.step import TableHeader
from infc.host.processor import last_level_cache_bytes
from infc.runtime.devices.base import BoundCall, Device, PeakRates, time_segment

_ROUNDS, _ARITHMETIC_TASKS = 5, 400


def measure_peak_rates(device: Device) -> PeakRates:
    """The best of a few runs of each probe, on all the device's threads."""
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
