"""`infc selftest` on simulated cards. The sample has every arithmetic, and with the other tests every architecture."""

from contextlib import closing

import pytest
from click.testing import CliRunner

import support
from infc.artifact.reader import Artifact
from infc.cli import infc as command_line
from infc.runtime.checks.model import check_model
from infc.runtime.loading.loader import load_executor
from infc.selftest.fixtures.artifacts import ArtifactSpec
from infc.selftest.fixtures.model_cases import CASES
from infc.simulator.driver import SimulatedDriver
from infc.targets.catalog import parse_targets
from support import check_artifact

pytestmark = pytest.mark.slow
SMALL = {case.name: case for case in CASES if not case.full_size}


def assert_runs_every_launch_and_passes(artifact, narrow):
    driver, [kernels] = SimulatedDriver.for_artifact(artifact), artifact.manifest.cards.values()
    [findings] = check_artifact(artifact, driver).values()
    assert set(driver.counters.kernels) == {launch.name for launch in kernels.launches}
    assert narrow <= {launch.arithmetic for launch in kernels.launches}
    with closing(
        load_executor(artifact, driver=driver, max_batch=3, kv_memory=1 << 20, check=False)
    ) as pipeline:
        assert [each for each in (*findings, check_model(artifact, pipeline)) if not each.passed] == []


def test_the_first_case_on_sm_90(toy):
    assert_runs_every_launch_and_passes(toy("h100"), {"int8"})


@pytest.mark.parametrize(
    ("name", "target", "narrow"),
    [
        ("llama-awq-f16", "rtx4090", {"int8", "fp8"}),
        ("llama-nvfp4-f16", "rtx5090", {"fp4"}),
        support.exhaustive("gemma2-q8_0-f16", "rtx3090", {"f16acc"}),
        support.exhaustive("llama-awq-f16", "h100", {"fp8"}),
        support.exhaustive("llama-awq-f16", "rtx5090", {"fp8"}),
    ],
)
def test_a_case_with_narrow_prompts(tmp_path, name, target, narrow):
    ArtifactSpec(SMALL[name], tuple(parse_targets(target))).build(tmp_path / "out")
    assert_runs_every_launch_and_passes(Artifact(tmp_path / "out"), narrow)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["rtx3090", "rtx4090", "h100", "rtx5090"])
@pytest.mark.parametrize("name", SMALL)
def test_every_case_on_every_architecture(name, target):
    flags = "--device", "simulated", "--target", target, "--only", name, "--skip", "ptx-", "--jobs", "0"
    done = CliRunner().invoke(command_line, ["selftest", *flags])
    assert done.exit_code == 0, done.output
