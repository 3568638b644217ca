"""A back end that only the registry knows of is planned for and run by its traits."""

from contextlib import closing
from dataclasses import replace

import pytest

import infc
from infc.artifact.reader import Artifact
from infc.runtime.devices import registry
from infc.runtime.devices.base import PhysicalCard, Platform
from infc.runtime.devices.cpu.device import CpuDevice
from infc.runtime.executor.base import page_identity
from infc.runtime.loading.loader import load_executor
from infc.targets.traits import CPU_TRAITS
from support import kv_memory


class ToyDevice(CpuDevice):
    """It runs the CPU's kernels, in small steps, as a card with memory of its own would."""

    traits = replace(CPU_TRAITS, max_step_tokens=32, shares_host_memory=False, page_tag="toy")

    def __init__(self, artifact):
        super().__init__(artifact, 1)
        self.name, self.free_bytes = "toy", artifact.manifest.program.weight_bytes(0, 2) + (16 << 20)


class ToyPlatform(Platform):
    def local_cards(self, manifest, ordinals=None):
        return dict.fromkeys(manifest.program.stages, PhysicalCard(0, "toy", 0, 1, 0, 0))

    def open(self, artifact, stage, cards, threads, overlap):
        return ToyDevice(artifact)

    def open_all(self, artifact):
        yield ToyDevice(artifact)


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(registry._ACCELERATORS, "cpu", lambda make_driver: ToyPlatform())


def test_the_engine_follows_a_new_back_ends_traits(cpu_artifact, toy):
    found = {}
    for device in "auto", "cpu":
        with infc.Engine(cpu_artifact, device=device, kv_memory=kv_memory(cpu_artifact, 12)) as engine:
            # The second prompt pushes the first out of the device's memory.
            answers = [engine.generate([token] * 150, max_tokens=2) for token in (5, 6, 5)]
            found[device] = [answer.token_ids for answer in answers], engine.statistics()
    (tokens, on_toy), (expected, on_cpu) = found.values()
    assert tokens == expected and on_toy.stages[0].device == "toy"
    assert on_toy.steps > on_cpu.steps
    assert on_toy.pages_restored > 0 == on_cpu.pages_restored


def test_its_pages_are_not_another_back_ends(cpu_artifact, toy):
    artifact, identities = Artifact(cpu_artifact), []
    for device in "auto", "cpu":
        with closing(load_executor(artifact, device=device, max_batch=1)) as executor:
            identities.append(page_identity(artifact, executor).decode())
    assert identities == [f'["{artifact.checksum}", [[{tag}, 0, 2]]]' for tag in ('"toy"', "false")]
