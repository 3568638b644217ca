"""Reads the manifest of format 4, for `infc inspect` and `infc compile ARTIFACT`.

Its kernels read another step table, and those for sm_90 can give wrong numbers. So all that a launch needs is left out.
"""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from infc.artifact.schema.kernels import HOST, CpuKernels, CudaKernels, TuningRanking
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.program import SAMPLER_OUTPUTS, Task
from infc.artifact.schema.sources import (
    Concatenate,
    Encoding,
    MapValues,
    Permute,
    Slice,
    Stack,
    TensorRef,
    Transpose,
    WeightSource,
)
from infc.files.records import FrozenModel, RelativePath
from infc.formats.arithmetic import Arithmetic

Json = dict[str, Any]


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


def read_format4(document: Json) -> Manifest:
    for name, program in document["programs"].items():
        _upgrade_program(program, "draft" if name == "draft" else "generate", document.pop(name))
    document.pop("draft", None)
    for name, link in document["links"].items():
        upgrade_link(link, document["programs"][name]["weights"])
    old = _OldKernels.model_validate(document)
    rest = {name: value for name, value in document.items() if name not in _OldKernels.model_fields}
    manifest = Manifest.model_validate(rest | {"kernels": {HOST: old.cpu, **old.cards}})
    return manifest.model_copy(update={"tuning": _measured(manifest)})


def _upgrade_program(program: Json, task: Task, model: Json) -> None:
    """Format 4 has a field for each kind of block, and keeps a program's `model` at the top of the manifest."""
    embedding, head = (program.pop(kind) | {"kind": kind} for kind in ("embedding", "head"))
    for block in embedding, *program["layers"], head:
        block.pop("experts", None)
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


def upgrade_link(link: Json, weights: Json) -> None:
    """Format 4 has "recipes" for linked weights, which are flags that apply in a fixed order."""
    recipes = link["format4_recipes"] = link.pop("recipes")
    link["sources"] = {name: _source(recipe, weights[name]) for name, recipe in recipes.items()}


def _tensor(place: Json) -> TensorRef:
    return TensorRef(file=place["file"], name=place["tensor"], extent=place["extent"])


def _source(recipe: Json, weight: Json) -> WeightSource:
    if recipe["members"]:
        first, *others = (_source(member, weight) for member in recipe["members"])
        return first.then(Stack(rows=recipe["expert_rows"], others=tuple(others)))
    encoding = recipe["encoding"] and Encoding(
        name=recipe["encoding"],
        format=recipe["format"],
        columns=weight["shape"][1],
        parts={name: _tensor(place) for name, place in recipe["parts"].items()},
        settings=recipe["settings"],
    )
    source = WeightSource(tensor=_tensor(recipe), encoding=encoding)
    if recipe["continued"]:
        other = WeightSource(tensor=_tensor(recipe["continued"]), encoding=encoding)
        source = source.then(Concatenate(rows=recipe["extent"]["shape"][0], other=other))
    if recipe["transposed"]:
        source = source.then(Transpose())
    if recipe["rotary_heads"]:
        width = recipe["extent"]["shape"][0] // recipe["rotary_heads"]
        source = source.then(Permute(ranges=((0, width, 2), (1, width, 2))))
    for runs, axis in (recipe["row_runs"], 0), (recipe["column_runs"], 1):
        if runs:
            source = source.then(Permute(ranges=[(*run, 1) for run in runs], axis=axis))  # type: ignore[arg-type]
    # The biases of a layer's experts are a table with a row for each.
    is_bias = recipe["expert_rows"] and weight["format"] == "table"
    source = source.then(Slice(start=recipe["first_row"], step=recipe["row_step"], axis=1 if is_bias else 0))
    if recipe["expert_rows"] and not is_bias:
        source = source.then(Stack(rows=recipe["expert_rows"]))
    if stored_as := recipe["stored_as"]:
        return source.then(MapValues(offset=-1) if stored_as == "plus_one" else MapValues(scale=-1, log=True))
    return source
