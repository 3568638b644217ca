"""The CPU as a platform. It has no cards, and any number of stages share it."""

from collections.abc import Iterator

from infc.artifact.libraries import usable_libraries
from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import HOST
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.stages import StagePlan
from infc.host.processor import usable_cores
from infc.runtime.devices.base import Platform, StageCards
from infc.runtime.devices.cpu.device import CpuDevice


class CpuPlatform(Platform):
    def stages(self, manifest: Manifest) -> tuple[StagePlan, ...]:
        """An artifact for cards is one stage here."""
        program = manifest.program
        if all(stage.target == HOST for stage in program.stages):
            return program.stages
        return (StagePlan(target=HOST, memory=None, layers=(0, len(program.layers)), kv_tokens=None),)

    def open(
        self, artifact: Artifact, stage: StagePlan, cards: StageCards, threads: int, overlap: bool
    ) -> CpuDevice:
        return CpuDevice(artifact, threads)

    def open_all(self, artifact: Artifact) -> Iterator[CpuDevice]:
        for library in usable_libraries(artifact.manifest.cpu.libraries):
            yield CpuDevice(artifact, usable_cores(), library)
