"""The schema of `manifest.json`: the plan, the kernels and the hash of every file."""

from collections.abc import Mapping
from typing import Final, Literal, cast

from pydantic import field_validator

from infc.artifact.schema.kernels import HOST, BackendKernels, CpuKernels, CpuLibrary, CudaKernels, Rankings
from infc.artifact.schema.program import ModelInfo, Program, find_draft
from infc.artifact.schema.sources import CheckpointRef
from infc.artifact.schema.stages import PlannerSettings, StagePlan
from infc.files.records import FileDigest, FrozenModel, RelativePath

FORMAT_VERSION = 5
WEIGHT_LAYOUT: Final = "interleaved8"


class CacheLineage(FrozenModel):
    """The checksums of older artifacts, under which this one finds and keeps its pages in a disk cache."""

    cpu: str | None = None
    cards: str | None = None
    """The one for pages that any card had a part in."""
    experts_in_ram: tuple[int, ...] | None = None
    """The layers that the keys of those pages name, which an older plan chose."""


class Manifest(FrozenModel):
    """All that `manifest.json` holds but its own checksum."""

    format_version: int = FORMAT_VERSION
    toolchain: dict[str, str]
    weight_layout: Literal["interleaved8"] = WEIGHT_LAYOUT
    programs: dict[RelativePath, Program]
    """The main program comes first. Each of the others runs whole on the device of one of its stages."""
    shards: dict[str, Program] = {}
    """What the devices of a stage run of the main program, where they share its layers. Each has all its blocks."""
    kernels: dict[str, BackendKernels]
    """By target. The host is always among them."""
    files: dict[RelativePath, FileDigest]
    deterministic: bool = False
    """Whether the cards' kernels have one arithmetic at every token count."""
    activation_bits: int = 16
    """The narrowest activations that the cards' kernels were allowed."""
    planning: PlannerSettings
    links: dict[str, CheckpointRef] = {}
    """The checkpoint of each program, with `--weights link`."""
    quantizers: tuple[CpuLibrary, ...] = ()
    """The C libraries that quantise linked weights at the first load."""
    candidates: int = 2
    tuning: Rankings = {}
    """The user's records that bore on the build, by target and job."""
    lineage: CacheLineage = CacheLineage()
    source: str | None = None
    """A hash of the checkpoint and adapters that it was compiled from. Format 4 and random weights have none."""

    @field_validator("programs")
    @classmethod
    def _main_first(cls, programs: dict[str, Program]) -> dict[str, Program]:
        """The checksum ignores the order of keys, so a tool may have sorted them."""
        return dict(sorted(programs.items(), key=lambda item: item[1].task != "generate"))

    @property
    def main_name(self) -> str:
        return next(iter(self.programs))

    @property
    def program(self) -> Program:
        return self.programs[self.main_name]

    @property
    def model(self) -> ModelInfo:
        return self.program.model

    def program_of(self, stage: StagePlan) -> Program:
        """What one device of the main program runs."""
        return self.shards[stage.shard] if stage.shard else self.program

    @property
    def draft_name(self) -> str | None:
        return find_draft(self.programs)

    @property
    def draft(self) -> Program | None:
        return self.programs.get(self.draft_name or "")

    @property
    def cpu(self) -> CpuKernels:
        return cast(CpuKernels, self.kernels[HOST])

    @property
    def cards(self) -> dict[str, CudaKernels]:
        """The CUDA back end's part of `kernels`."""
        return {target: each for target, each in self.kernels.items() if isinstance(each, CudaKernels)}

    @property
    def weight_files(self) -> list[str]:
        return [name for name in self.files if name.startswith("weights/")]


def called_kernels(programs: Mapping[str, Program], shards: Mapping[str, Program], target: str) -> set[str]:
    """The kernels that a target needs. The CPU can run the main program whole, and a card with a shard need not."""
    run: list[Program] = []
    for program in programs.values():
        own = [stage.shard for stage in program.stages if stage.target == target]
        hosted = [stage.host_shard for stage in program.stages if target == HOST]
        run += [shards[name] for name in (*own, *hosted) if name]
        run += [program] * (target == HOST or not (own and all(own)))
    return {call.kernel for program in run for block in program.blocks for call in block.calls}
