"""Tuning records: one line of JSON for each measured job, so that files are merged by joining them."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field, PositiveInt, ValidationError

from infc.artifact.schema.kernels import TuningRanking
from infc.errors import InfcError, explain_validation_error
from infc.files.records import FrozenModel
from infc.files.safetensors import refuse_lfs_pointer
from infc.targets import catalog
from infc.targets.accelerator import Accelerator
from infc.utils.text import decode_text

RECORD_VERSION = 1
_MAX_LINE_BYTES = 1 << 20
_MIN_GAIN = 0.02

ConfigSettings = dict[str, int]


class TunedDevice(FrozenModel):
    """The device that a record was measured on."""

    title: str
    capability: int | None
    """None for a processor."""
    units: PositiveInt
    """Multiprocessors, or threads."""
    bandwidth_gb_per_second: float = 0
    simulated: bool = False

    def is_like(self, card: Accelerator | None) -> bool:
        """A build does not know its processor, so the record of any processor holds for the host."""
        if card is None:
            return self.capability is None
        return card.is_like(self.capability, self.units, self.bandwidth_gb_per_second)


class ConfigTiming(FrozenModel):
    config: ConfigSettings
    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    """The geometric mean over the job's typical steps."""
    noise: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    """The standard error of its ratio to the estimate's time."""


class TuningRecord(FrozenModel):
    """What `infc tune` measured for one job on one device."""

    version: Literal[1] = 1
    job: str
    """A kernel's name, which is a hash of its ops, shapes and formats, and its token class."""
    device: TunedDevice
    time: AwareDatetime
    templates: str
    """A hash of the back end's templates."""
    toolchain: str
    estimate: ConfigSettings
    """What a build with no record chooses."""
    tried: int
    timings: tuple[ConfigTiming, ...]
    """The finalists. There are none if a fault of the device cut the job short, or if none was right."""
    wrong: tuple[ConfigSettings, ...] = ()

    def ranked(self) -> list[ConfigTiming]:
        """The fastest first. Another choice has to beat the estimate's by 2%, and by twice the noise."""

        def with_margin(timing: ConfigTiming) -> float:
            return timing.seconds * (1 + (timing.config != self.estimate) * max(_MIN_GAIN, 2 * timing.noise))

        return sorted(self.timings, key=with_margin)

    @property
    def gain(self) -> float | None:
        """The time of the estimate's choice, over the best one's."""
        estimated = [each.seconds for each in self.timings if each.config == self.estimate]
        return estimated[0] / self.ranked()[0].seconds if estimated else None

    @property
    def changes(self) -> list[str]:
        """The settings in which the best differs from the estimate's choice."""
        best = self.ranked()[0].config
        return [f"{name}={value}" for name, value in best.items() if self.estimate.get(name) != value]

    @property
    def ranking(self) -> TuningRanking:
        fastest = tuple(timing.config for timing in self.ranked())
        return TuningRanking(templates=self.templates, fastest=fastest, wrong=self.wrong)


def newest_records(records: Iterable[TuningRecord]) -> dict[str, TuningRecord]:
    """Each job's newest record, whatever the order of files and lines."""
    return {each.job: each for each in sorted(records, key=lambda each: (each.time, each.model_dump_json()))}


def rankings_for(records: Iterable[TuningRecord], card: Accelerator | None) -> dict[str, TuningRanking]:
    """The rankings for a card or for the host, by job. A simulated device's times mean nothing."""
    own = (each for each in records if each.device.is_like(card) and not each.device.simulated)
    return {job: record.ranking for job, record in newest_records(own).items()}


def shipped_records() -> list[TuningRecord]:
    return [each for path in catalog.FOLDER.glob("*.jsonl") for each in read_records(path)]


def read_records(path: Path) -> Iterator[TuningRecord]:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
            place = f"Line {number} of {path}"
            try:
                # Files that were joined may have a byte order mark on any line.
                if not (text := decode_text(line).strip()):
                    continue
                document = json.loads(text)
                version = document.get("version") if isinstance(document, dict) else None
                if isinstance(version, int) and version > RECORD_VERSION:
                    raise InfcError(
                        f"{place} has version {version}, and this infc reads {RECORD_VERSION}. Upgrade infc."
                    )
                yield TuningRecord.model_validate(document)
            except (ValueError, RecursionError) as error:
                cause = "it is not one JSON object in UTF-8"
                if isinstance(error, ValidationError):
                    cause = explain_validation_error(error)
                raise InfcError(
                    f"{place} is not a tuning record: {cause}. Delete the line, or give a file from `infc tune`."
                ) from None


def append_record(path: Path, record: TuningRecord) -> None:
    """Appends a line in one write, so that an interruption leaves whole lines, and two tuners can share a file."""
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        unended = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        line = b"\n" * bool(unended) + record.model_dump_json().encode() + b"\n"
        if file.write(line) != len(line):
            file.truncate(size)
            raise InfcError(f"{path} could not grow. Free some space, and run the command again.")
