"""A back end that the compiler has never heard of is registered, and builds a model."""

import json
from dataclasses import dataclass, replace

import pytest
from click.testing import CliRunner

import infc
import support
from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import KernelSet
from infc.cli import infc as cli
from infc.compiler.backends.base import TuningOptions, is_current, measured_configs
from infc.compiler.backends.registry import BACKENDS
from infc.compiler.tuning.search import open_harnesses
from infc.targets.accelerator import Accelerator
from infc.targets.catalog import TargetDevice
from infc.targets.records import TunedDevice, append_record
from infc.targets.traits import CUDA_TRAITS, TRAITS, Throughput
from infc.templates.jobs import KernelConfig, TuningJob


class ToyCard(Accelerator):
    backend = "toy"

    memory_gb: int
    cores: int

    @property
    def memory(self):
        return self.memory_gb << 30

    @property
    def throughput(self):
        return Throughput(1e9 * self.cores, 1e12)

    def is_like(self, capability, units, bandwidth_gb_per_second):
        return (capability, units) == (1, self.cores)


class ToyKernels(KernelSet):
    backend: str = "toy"
    kernels: dict[str, tuple[int, bool]]

    @property
    def architecture(self):
        return "toy1"

    def summary(self):
        return [
            {"name": name, "config": {"unroll": unroll}, "tuned": "measured" if measured else "estimated"}
            for name, (unroll, measured) in self.kernels.items()
        ]


@dataclass(frozen=True)
class ToyConfig(KernelConfig):
    unroll: int


class ToyBackend:
    """Its machine code is a line of text for each kernel."""

    templates, scratch = "toy templates", 0

    def __init__(self):
        self.toolchain = {"toycc": "1.0"}

    def identity(self, store):
        return [str(self.scratch)]

    def jobs(self, kernel, target, deterministic, activation_bits):
        return [TuningJob(kernel, "", (1, 2048), (), (ToyConfig(1), ToyConfig(2)), self.templates)]

    def scratch_bytes(self, work):
        return self.scratch

    def build(self, targets, folder, context):
        [work], kernels = targets, {}
        for job in work.jobs:
            fastest, others = measured_configs(job, record := work.rankings.get(job.name))
            kernels[job.name] = (fastest or others)[0].unroll, is_current(job, record)
        (folder / "kernels/toy.txt").write_text("\n".join(job.kernel.kind for job in work.jobs))
        return lambda: {work.target.name: ToyKernels(kernels=kernels)}

    def harnesses(self, artifact, options, context):
        yield "the toy's harness"


TOY = TargetDevice(ToyCard(name="toy7", title="Toy 7", memory_gb=2, cores=7))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", ToyBackend)
    monkeypatch.setitem(TRAITS, "toy", replace(CUDA_TRAITS, page_tag="toy"))


@pytest.fixture
def built(cpu_artifact, tmp_path):
    return infc.compile(cpu_artifact, [TOY], tmp_path / "built")


def inspected(folder):
    return json.loads(CliRunner().invoke(cli, ["inspect", str(folder), "--json"]).stdout)


def test_it_builds_an_artifact_that_is_read_inspected_and_tuned_through_it(built):
    artifact, summary = Artifact(built), inspected(built)
    [stage] = summary["stages"]
    assert (stage["target"], stage["architecture"], stage["memory_bytes"]) == ("toy7", "toy1", 2 << 30)
    assert {kernel["name"] for kernel in stage["kernels"]} == set(artifact.manifest.cpu.kernels)
    assert {"embedding", "linear", "attention", "sample"} <= set(artifact.text("kernels/toy.txt").split())
    assert summary["toolchain"]["toycc"] == "1.0"
    assert list(open_harnesses(artifact, TuningOptions(), None)) == ["the toy's harness"]


def test_compiling_again_keeps_the_back_end_and_applies_its_tuning_records(built, tmp_path):
    name = next(iter(Artifact(built).manifest.cpu.kernels))
    device, timings = (
        TunedDevice(title="Toy", capability=1, units=7),
        [{"config": {"unroll": 2}, "seconds": 1}],
    )
    record = support.measurement(job=name, device=device, timings=timings, templates=ToyBackend.templates)
    append_record(tmp_path / "tuning.jsonl", record)
    [stage] = inspected(infc.compile(built, output=tmp_path / "tuned", tuning=tmp_path / "tuning.jsonl"))[
        "stages"
    ]
    assert [each for each in stage["kernels"] if each["tuned"] == "measured"] == [
        {"name": name, "config": {"unroll": 2}, "tuned": "measured"}
    ]


def test_the_planner_sets_its_scratch_memory_aside(cpu_artifact, tmp_path, monkeypatch):
    monkeypatch.setattr(ToyBackend, "scratch", TOY.memory)
    with pytest.raises(infc.InfcError, match="toy7"):
        infc.compile(cpu_artifact, [TOY], tmp_path / "built")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda kernels: kernels["toy7"].update(backend="other"), "no back end named 'other'"),
        (lambda kernels: kernels["toy7"]["kernels"].popitem(), "lacks the kernel .* for toy7"),
        (lambda kernels: kernels.pop("toy7"), "lacks the kernel .* for toy7"),
        (lambda kernels: kernels.pop("cpu"), "lacks the kernel .* for cpu"),
    ],
)
def test_a_manifest_that_lacks_a_targets_kernels_is_refused(built, change, message):
    support.rewrite_manifest(built, lambda document: change(document["kernels"]))
    with pytest.raises(infc.InfcError, match=message):
        Artifact(built)
