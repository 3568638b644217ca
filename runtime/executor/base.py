"""What an engine needs of its pipeline, whether the stages are in this process or on other machines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from infc.artifact.schema.caches import CacheKind
from infc.artifact.schema.program import Program
from infc.artifact.step import Step
from infc.runtime.cache.tiers import PageCopier
from infc.runtime.devices.base import Pace


@dataclass(frozen=True)
class StageInfo:
    device: str
    is_card: bool
    pace: Pace
    step_tokens: int
    layers: tuple[int, int]
    experts_in_ram: tuple[int, ...]


class Slots(PageCopier, Protocol):
    """A RAM tier. Any thread may load or store a slot that no copy is using."""

    slot_bytes: int

    def load(self, slot: int) -> np.ndarray: ...

    def store(self, slot: int, data: np.ndarray) -> None: ...


class StepHandle(Protocol):
    """One step on its way. It is used again once the step has landed."""

    def prepare(self, step: Step, logit_rows: Sequence[int] = ()) -> None:
        """Host work only. Logits leave the device just for the sampled rows named here."""

    def fill(self, row: int, token: int) -> None:
        """Give a token that was not known when the step was prepared."""

    def submit(self) -> None: ...

    def wait(self) -> list[int]:
        """The token chosen for each sampled row. After `WeightsChanged`, call the pipeline's `check_weights`."""

    def logits(self) -> dict[int, np.ndarray]: ...

    def stage_seconds(self) -> list[float]: ...


class Executor(Protocol):
    program: Program
    facts: list[StageInfo]
    pools: Mapping[CacheKind, int]
    step_tokens: int
    table_words: int
    spare_flights: list[Any]

    @property
    def draft(self) -> "Executor | None":
        """It shares a stage's device, and the page numbers."""

    def flight(self) -> StepHandle: ...

    def mover(self, slots: int, kind: CacheKind) -> Slots: ...

    def check_weights(self) -> None:
        """Hash the mapped files that were touched, and raise if one is no longer right."""

    def close(self) -> None: ...


def slot_bytes(pipeline: Executor, kind: CacheKind) -> int:
    """One page or state, over all the stages."""
    return sum(pipeline.program.page_bytes(*stage.layers, kind) for stage in pipeline.facts)
