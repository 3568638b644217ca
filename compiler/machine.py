"""Describes the machine that a build is for: as the user states it, as `--target auto` measures it, or as assumed."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from infc.artifact.schema.stages import HostMachine
from infc.build_cache.check_cache import record_path
from infc.errors import InfcError
from infc.host.bandwidth import ram_bytes_per_second
from infc.host.processor import processor_name, usable_cores, usable_memory
from infc.runtime.devices.registry import local_bus_bytes_per_second
from infc.targets.catalog import TargetDevice

MACHINE_OPTIONS = "cpu_cores", "ram_bandwidth", "bus"
_PCIE_4_LANE_GB_PER_SECOND = 25 / 16
"""What copies reach of the 2 GB/s of a lane. Each generation doubles it."""
_ASSUMED = HostMachine()


def describe_machine(
    targets: Sequence[TargetDevice],
    is_here: bool,
    known: HostMachine = _ASSUMED,
    cpu_cores: int | None = None,
    ram_bandwidth: float | str | None = None,
    bus: float | str | None = None,
) -> dict[str, Any]:
    """The fields of a `HostMachine`. What is stated overrides what is measured, or `known` from an earlier build."""
    if cpu_cores is not None and not (isinstance(cpu_cores, int) and 1 <= cpu_cores <= 4096):
        raise InfcError(f"--cpu-cores must be between 1 and 4096, not {cpu_cores}.")
    stated = {
        "cores": cpu_cores,
        "ram_gb_per_second": None
        if ram_bandwidth is None
        else _rate("--ram-bandwidth", ram_bandwidth, "80GB/s"),
        "bus_gb_per_second": None if bus is None else _bus_rate(bus),
    }
    fields = known.model_dump()
    for origin, values in ("measured", _measured(targets) if is_here else {}), ("stated", stated):
        given = {name: value for name, value in values.items() if value}
        fields |= given | {"origins": fields["origins"] | dict.fromkeys(given, origin)}
    return HostMachine.model_validate(fields).model_dump()


def _rate(flag: str, written: float | str, example: str) -> float:
    number = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:gb(?:/s|ps)?)?", str(written).strip(), re.IGNORECASE)
    if not number or not 0.1 <= float(number[1]) <= 10_000:
        raise InfcError(
            f"{flag} takes gigabytes a second, from 0.1 to 10000, as in {example}, not {written!r}."
        )
    return float(number[1])


def _bus_rate(written: float | str) -> float:
    spelled = re.sub(r"[\s_-]|gen", "", str(written).lower())
    if link := re.fullmatch(r"(?:pcie)?([1-6])(?:\.0)?x(1|2|4|8|16)", spelled):
        return round(_PCIE_4_LANE_GB_PER_SECOND * 2.0 ** (int(link[1]) - 4) * int(link[2]), 2)
    return _rate("--bus", written, "12GB/s, or a link such as pcie4x8")


def _measured(targets: Sequence[TargetDevice]) -> dict[str, Any]:
    """Measured once for each machine, so that its builds have one key."""
    cards = [target.name for target in targets if target.card]
    path = record_path("machines-v1", (processor_name(), usable_cores(), usable_memory() >> 30, cards))
    with suppress(OSError, ValueError):
        return HostMachine.model_validate_json(path.read_bytes()).model_dump(exclude_unset=True)
    rates = {
        "ram_gb_per_second": ram_bytes_per_second(),
        "bus_gb_per_second": cards and local_bus_bytes_per_second(),
    }
    fields = {
        name: float(f"{rate / 1e9:.2g}") for name, rate in rates.items() if rate and math.isfinite(rate)
    }
    fields["cores"] = usable_cores()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(fields))
    return fields
