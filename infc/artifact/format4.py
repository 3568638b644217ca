"""Reads the manifest of format 4, for `infc inspect` and `infc compile ARTIFACT`.

Its kernels read another step table, and those for sm_90 can give wrong numbers. So all that a launch needs is left out.
"""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from infc.artifact.format4_sources import upgrade_link
from infc.artifact.schema.kernels import HOST, CpuKernels, CudaKernels, TuningRanking
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.program import SAMPLER_OUTPUTS, Task
from infc.files.records import FrozenModel, RelativePath
from infc.formats.arithmetic import Arithmetic


class _OldLaunch(FrozenModel):
    model_config = ConfigDict(extra="ignore")

    name: str
    rows: tuple[int, int]
    cubin: RelativePath
    source: RelativePath
    shared_bytes: int
    registers: int
    scratch_bytes: int
    config: dict[str, int]
    tuned: Literal["estimated", "measured"]
    arithmetic: Arithmetic = "f16"


class _OldCudaKernels(CudaKernels):
    min_driver: int = Field(validation_alias="least_driver")
    kernels: dict[str, tuple[_OldLaunch, ...]]  # type: ignore[assignment]

    @property
    def is_miscompiled(self) -> bool:
        """ptxas may have overwritten an operand of a running wgmma (triton-lang/triton#9433)."""
        return self.capability == 90


class _OldCpuKernels(CpuKernels):
    model_config = ConfigDict(extra="ignore")


class _OldKernels(FrozenModel):
    model_config = ConfigDict(extra="ignore")

    cards: dict[str, _OldCudaKernels]
    cpu: _OldCpuKernels


def read_format4(document: dict[str, Any]) -> Manifest:
    for name, program in document["programs"].items():
        _upgrade_program(program, "draft" if name == "draft" else "generate", document.pop(name))
    document.pop("draft", None)
    for name, link in document["links"].items():
        upgrade_link(link, document["programs"][name]["weights"])
    old = _OldKernels.model_validate(document)
    rest = {name: value for name, value in document.items() if name not in _OldKernels.model_fields}
    manifest = Manifest.model_validate(rest | {"kernels": {HOST: old.cpu, **old.cards}})
    return manifest.model_copy(update={"tuning": _measured(manifest)})


def _upgrade_program(program: dict[str, Any], task: Task, model: dict[str, Any]) -> None:
    """Format 4 has a field for each kind of block, and keeps a program's `model` at the top of the manifest."""
    embedding, head = (program.pop(kind) | {"kind": kind} for kind in ("embedding", "head"))
    outputs = dict(zip(SAMPLER_OUTPUTS, head["outputs"], strict=True))
    program.update(task=task, model=model, blocks=[embedding, *program.pop("layers"), head], outputs=outputs)


def _measured(manifest: Manifest) -> dict[str, dict[str, TuningRanking]]:
    """It kept no tuning records, but it says which choices came from one."""
    chosen = {
        target: {launch.name: launch.config for launch in card.launches if launch.tuned == "measured"}
        for target, card in manifest.cards.items()
    }
    for name, kernel in manifest.cpu.kernels.items():
        for field, value in kernel.config.items() if kernel.tuned == "measured" else ():
            part, _, setting = field.partition("_")
            job, setting = (f"{name}_{part}", setting) if part in ("few", "some", "many") else (name, field)
            chosen.setdefault(HOST, {}).setdefault(job, {})[setting] = value
    return {
        target: {job: TuningRanking(templates="", fastest=(config,)) for job, config in configs.items()}
        for target, configs in chosen.items()
        if configs
    }
