"""The energy that this machine's cards use, by NVML's counters.

NVML's power, which `nvidia-smi` shows as `power.draw`, is a mean over the last second. It would count the time before
a short run in place of the run.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import pynvml

_POLL_SECONDS, _MAX_POLLS = 0.005, 200


@contextmanager
def energy_meter(wanted: bool) -> Iterator[Callable[[], float | None]]:
    """Yields a function that gives the joules used so far, or None if a card has no counter, as before Volta."""
    before = None
    with ExitStack() as session:
        if wanted:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                session.callback(pynvml.nvmlShutdown)
                before = _millijoules()
        yield lambda: None if before is None or (now := _millijoules()) is None else (now - before) / 1000


def _millijoules() -> int | None:
    """A counter is updated only every 20 to 100 ms, so this waits until each one includes the present moment."""
    with suppress(pynvml.NVMLError):
        cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        stale = list(map(pynvml.nvmlDeviceGetTotalEnergyConsumption, cards))
        for _ in range(_MAX_POLLS):
            time.sleep(_POLL_SECONDS)
            counts = list(map(pynvml.nvmlDeviceGetTotalEnergyConsumption, cards))
            if all(count > old for count, old in zip(counts, stale, strict=True)):
                return sum(counts)
    return None
