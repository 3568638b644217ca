"""The executor's interface, which is the same whether the stages are in this process or on other machines."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.schema.caches import CacheKind, CacheSpec
from infc.artifact.schema.program import Program
from infc.artifact.step import Step
from infc.errors import InfcError
from infc.runtime.cache.base import PageCopier
from infc.runtime.executor.experts.statistics import ExpertStatistics
from infc.targets.traits import DeviceTraits


@dataclass(frozen=True)
class StageInfo:
    """A loaded stage, as the engine sees it. `traits` are those of its first device."""

    device: str
    traits: DeviceTraits
    step_tokens: int
    layers: tuple[int, int]
    experts_in_ram: tuple[int, ...]
    expert_miss_seconds: float = 0.0
    """An estimate of what a step that reaches every expert spends on those that the card lacks."""
    caches: tuple[tuple[str, CacheSpec], ...] = ()
    """In the order in which its pages hold them. Each device of a tensor-parallel stage has its own part of one."""
    sharding: str = ""
    """A hash of how its devices share the weights, on which the last bits of its sums depend."""
    weight_bytes: int = 0
    """On all its devices, with a card's expert cache."""
    ranks: int = 1
    """The devices that share its layers."""

    def page_bytes(self, kind: CacheKind = "pages") -> int:
        return sum(cache.page_bytes for _, cache in self.caches if cache.kind == kind)


class StepHandle(Protocol):
    """One step: prepared, then in flight from `submit` to `wait`, and then a holder of its results.

    Unless it is in flight, it lasts only until its executor's next `prepare`. To drop a step, do not submit it.
    """

    def set_token(self, row: int, token: int) -> None:
        """Give a token that was not known when the step was prepared."""

    def submit(self) -> None: ...

    def wait(self) -> list[int]:
        """The token chosen for each sampled row. After `WeightsChanged`, call the executor's `check_weights`."""

    def logits(self) -> dict[int, np.ndarray]:
        """By sampled row, for the step's `logit_rows`."""

    def outputs(self) -> list[np.ndarray]:
        """Of a program with no head: a row for each token, for each of its outputs in order."""

    def stage_seconds(self) -> list[float]: ...


class Executor(Protocol):
    """Runs the steps of one program through its stages, several at a time."""

    program: Program
    stage_infos: list[StageInfo]
    pools: Mapping[CacheKind, int]
    """The pages or states of each kind that the devices hold."""
    step_tokens: int
    table_words: int

    @property
    def draft(self) -> "Executor | None":
        """The draft model's executor, which shares a stage's device and the page numbers."""

    def prepare(
        self, step: Step, logit_rows: Sequence[int] = (), inputs: Mapping[str, np.ndarray] | None = None
    ) -> StepHandle:
        """Do a step's host work. Logits leave the device only for `logit_rows`. `inputs` are the program's, by name."""

    def page_copier(self, slots: int, kind: CacheKind) -> PageCopier: ...

    def expert_statistics(self) -> ExpertStatistics:
        """The sums over the stages that have an expert cache."""

    def check_weights(self) -> None:
        """Hash the mapped files that have changed, and raise if one is no longer right."""

    def close(self) -> None: ...


def input_rows(program: Program, step: Step, inputs: Mapping[str, np.ndarray] | None) -> list[np.ndarray]:
    """A step's inputs in the program's order, after a check of their names and shapes."""
    given = {name: np.ascontiguousarray(rows, np.float32) for name, rows in (inputs or {}).items()}
    shapes = {name: rows.shape for name, rows in given.items()}
    wanted = {name: (len(step.tokens), value.row_bytes // 4) for name, value in program.inputs.items()}
    if shapes != wanted:
        raise InfcError(f"The program takes inputs of the shapes {wanted}, not {shapes}.")
    return [given[name] for name in wanted]


def slot_bytes(executor: Executor, kind: CacheKind) -> int:
    """The size of one page or state, over all the stages."""
    return sum(stage.page_bytes(kind) for stage in executor.stage_infos)


def page_identity(artifact: Artifact, executor: Executor) -> bytes:
    """All that a page's bytes depend on, beside its tokens. The artifact's identity covers weights and settings."""
    stages = executor.stage_infos
    is_invariant, lineage = all(stage.traits.batch_invariant for stage in stages), artifact.manifest.lineage
    in_ram = [layer for stage in stages for layer in stage.experts_in_ram]
    if lineage.cards and lineage.experts_in_ram is not None and not is_invariant:
        in_ram = list(lineage.experts_in_ram)
    placed = [[stage.traits.page_tag, *stage.layers, *filter(None, [stage.sharding])] for stage in stages]
    return json.dumps([artifact.identity(is_invariant), placed, *in_ram]).encode()
