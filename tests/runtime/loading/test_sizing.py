"""Loading with less memory free than the plan counted on."""

from contextlib import closing
from dataclasses import replace

import pytest

import infc
from infc.artifact.reader import Artifact
from infc.errors import DeviceError
from infc.runtime.checks.model import check_model
from infc.runtime.loading.loader import load_executor
from infc.selftest.fixtures.model_cases import CASES
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import cards

RTX3090, RTX5090 = (simulated_card(cards()[name]) for name in ("rtx3090", "rtx5090"))


@pytest.fixture
def artifact(once, cards_artifact, shared):
    """Four layers, with the toy's kernels."""

    def build(folder):
        model = replace(CASES[0], settings={"num_hidden_layers": 4}).write_config(shared / "four-layers")
        infc.compile(model, "rtx3090,rtx5090", folder, quant="q5_k", kv="fp8", weights="random", candidates=1)

    return Artifact(once("cards-deep", build))


def loaded(artifact, lacking=None, first=RTX3090):
    """With `lacking`, the 3090 has that many bytes too few for its planned layers and the whole pool."""
    if lacking is not None:
        # Cards of up to 4 GB have one headroom.
        with loaded(artifact, first=replace(RTX3090, memory=1 << 30)) as pipeline:
            first = replace(RTX3090, memory=(1 << 30) - pipeline.stages[0].device.free_bytes - lacking)
    driver = SimulatedDriver([first, RTX5090], [artifact])
    return closing(load_executor(artifact, driver=driver, max_batch=3, check=False))


def split(pipeline):
    return [stage.info.layers for stage in pipeline.stages]


# The pool is 60 pages, of 8,704 bytes over two layers. A layer's weights are about 350 KB.
HALF_THE_POOL, MORE_THAN_THE_POOL = 260_000, 560_000


def test_a_card_with_just_enough_keeps_its_layers(artifact, caplog):
    with loaded(artifact, 0) as pipeline:
        assert (split(pipeline), pipeline.pages) == ([(0, 2), (2, 4)], 60)
    assert not caplog.text


def test_layers_move_off_a_card_that_is_short_and_the_logits_are_right(artifact, caplog):
    with loaded(artifact, MORE_THAN_THE_POOL) as pipeline:
        assert (split(pipeline), pipeline.pages) == ([(0, 1), (1, 4)], 60)
        assert check_model(artifact, pipeline, ((3, 1),)).passed
    assert "split 1,3, not 2,2" in caplog.text


@pytest.mark.parametrize(
    ("planning", "lacking", "first"),
    [
        ({}, HALF_THE_POOL, 2),
        ({"goal": "context"}, HALF_THE_POOL, 1),
        ({"goal": "context", "by_hand": True}, HALF_THE_POOL, 2),
        ({"by_hand": True}, MORE_THAN_THE_POOL, 1),
    ],
)
def test_the_goal_still_holds_and_a_split_by_hand_moves_only_if_it_must(artifact, planning, lacking, first):
    changed = artifact.manifest.planning.model_copy(update=planning)
    artifact.manifest = artifact.manifest.model_copy(update={"planning": changed})
    with loaded(artifact, lacking) as pipeline:
        assert split(pipeline)[0] == (0, first)


def test_a_deterministic_artifact_is_refused_instead(artifact):
    artifact.manifest = artifact.manifest.model_copy(update={"deterministic": True})
    with pytest.raises(DeviceError, match=r"Layers 0 to 1 need more than.*keeps its split"):
        loaded(artifact, MORE_THAN_THE_POOL)
