"""The power that this machine's cards draw, as `nvidia-smi` reports it."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from statistics import fmean

_COMMAND = "nvidia-smi", "--query-gpu=index,power.draw", "--format=csv,noheader,nounits", "--loop-ms=100"


@dataclass
class Power:
    watts: float | None = None
    """The mean over all cards together, once the block has ended. None if any card does not report it."""


@contextmanager
def measure_power(wanted: bool) -> Iterator[Power]:
    power, process = Power(), None
    with tempfile.TemporaryFile("w+") as log:
        with suppress(OSError):
            process = subprocess.Popen(_COMMAND, stdout=log, stderr=subprocess.DEVNULL) if wanted else None
        try:
            yield power
        finally:
            if process:
                process.terminate()
                process.wait()
        log.seek(0)
        readings: dict[str, list[float]] = {}
        with suppress(ValueError):
            # The last line may have been cut short.
            for line in log.read().split("\n")[:-1]:
                card, _, watts = line.partition(",")
                readings.setdefault(card, []).append(float(watts))
            power.watts = sum(map(fmean, readings.values())) or None
