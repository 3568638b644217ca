"""The real CUDA runtime on simulated cards."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import infc
import support
from infc.artifact.reader import Artifact
from infc.artifact.schema.program import argument_names
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.compiler import options
from infc.errors import DeviceError
from infc.runtime.checks.model import check_model
from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda import discovery, queue
from infc.runtime.devices.cuda.device import CudaDevice
from infc.runtime.devices.cuda.driver import CudaError
from infc.runtime.devices.cuda.platform import CudaPlatform
from infc.runtime.executor.stage import weight_data
from infc.runtime.loading import loader
from infc.runtime.loading.loader import load_executor
from infc.selftest.fixtures.model_cases import CASES
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import cards
from infc.utils.sizes import GB
from infc.weights.loader import load_weight

RTX3090, RTX4090, RTX5090, H100 = (
    simulated_card(cards()[name]) for name in ("rtx3090", "rtx4090", "rtx5090", "h100")
)
L40S = PhysicalCard(0, "L40S", 89, 142, 101376, 48 * GB)
ONE_SHORT_STEP = ((3, 1),)


@pytest.fixture(scope="module")
def artifact(cards_artifact):
    return Artifact(cards_artifact)


def loaded(artifact, *found):
    driver = SimulatedDriver(found or [RTX3090, RTX5090], [artifact])
    return closing(load_executor(artifact, driver=driver, max_batch=3, check=False))


def match_cards(manifest, driver):
    return CudaPlatform(lambda: driver).local_cards(manifest)


def short_step(pages=(0,)):
    return Step((Chunk(np.array([5, 6, 7], np.int32), 0, np.array(pages, np.int32), SamplingMetadata()),))


def test_two_different_cards_match_the_evaluator_and_give_everything_back(artifact):
    # The simulator fills fresh pages with NaN, so this also shows that unused slots are never read.
    with loaded(artifact) as pipeline:
        driver = pipeline.stages[0].device.driver
        assert [stage.device.card.capability for stage in pipeline.stages] == [86, 120]
        assert check_model(artifact, pipeline).passed
        assert not driver.is_idle
    assert driver.is_idle


def test_cards_in_reverse_order_and_freed_pages_full_of_nan_change_nothing(artifact):
    with loaded(artifact) as pipeline:
        expected = pipeline.run(short_step()), pipeline.logits(0).tolist()
    with loaded(artifact, H100, RTX5090, RTX3090) as pipeline:
        assert [stage.device.card.ordinal for stage in pipeline.stages] == [2, 1]
        assert (pipeline.run(short_step()), pipeline.logits(0).tolist()) == expected
        for stage in pipeline.stages:
            for name, address in stage.addresses.items():
                if name.startswith("cache:"):
                    stage.device.driver.device_bytes(
                        address, artifact.manifest.program.caches["keys.0"].page_bytes
                    ).fill(0xFF)
        assert (pipeline.run(short_step()), pipeline.logits(0).tolist()) == expected


def test_weights_arrive_whole_in_small_pieces_and_the_first_step_captures_no_graph(artifact, monkeypatch):
    monkeypatch.setattr(queue, "_PIECE_BYTES", 5000)
    with loaded(artifact) as pipeline:
        for stage in pipeline.stages:
            for name in argument_names(stage.program.stage_blocks(*stage.info.layers), "weight"):
                stored = weight_data(load_weight(artifact, name)).tobytes()
                assert (
                    stage.device.driver.device_bytes(stage.addresses["weight:" + name], len(stored)).tobytes()
                    == stored
                )
        monkeypatch.delattr(SimulatedDriver, "begin_capture")
        assert min(pipeline.run(short_step())) >= 0


def test_a_weight_that_cannot_be_read_ends_the_load_and_frees_the_cards(artifact, monkeypatch):
    def fail(artifact, name, program):
        raise infc.InfcError("The disk failed.")

    monkeypatch.setattr("infc.runtime.executor.stage.load_weight", fail)
    driver = SimulatedDriver([RTX3090, RTX5090], [artifact])
    with pytest.raises(infc.InfcError, match="disk failed"):
        load_executor(artifact, driver=driver, max_batch=3, check=False)
    assert driver.is_idle


@pytest.mark.parametrize(
    ("version", "overlap", "allows"), [(13010, True, True), (12020, True, False), (13010, False, False)]
)
def test_launches_overlap_with_one_carveout_where_card_driver_and_user_allow(
    artifact, monkeypatch, version, overlap, allows
):
    driver, flags, carveouts = SimulatedDriver([RTX3090, RTX5090], [artifact]), {86: [], 120: []}, {}
    monkeypatch.setattr("infc.runtime.devices.cuda.platform._check_driver", lambda *_: None)
    monkeypatch.setattr(loader, "_check_first_load", lambda *_: None)
    monkeypatch.setattr(driver, "version", lambda: version)
    monkeypatch.setattr(driver, "prefer_carveout", carveouts.__setitem__)
    monkeypatch.setattr(driver, "launch", lambda *given: flags[driver._enter().capability].append(given[-1]))
    infc.Engine(artifact.path, driver=driver, max_batch=1, overlap=overlap).close()
    # The first launch of a graph follows a copy.
    assert not any(flags[86]) and flags[120][:3] == [False, allows, allows] and any(flags[120]) == allows
    assert list(carveouts.values()) == [100] * len(artifact.manifest.cards["rtx5090"].launches) * allows


def test_of_two_like_cards_the_emptier_one_is_chosen(artifact):
    driver = SimulatedDriver([replace(RTX3090, memory=GB + (1 << 20))] * 2 + [RTX5090], [artifact])
    driver.set_context(driver.retain_context(0))
    driver.allocate(2 << 20)
    assert [card.ordinal for card in match_cards(artifact.manifest, driver).values()] == [1, 2]


def test_cards_of_one_architecture_each_get_the_stage_that_was_planned_for_them(artifact):
    manifest, names = artifact.manifest, ("rtx3090", "rtx3060")
    stages = [
        stage.model_copy(update={"target": name})
        for stage, name in zip(manifest.program.stages, names, strict=True)
    ]
    planned = {
        "programs": {"model": manifest.program.model_copy(update={"stages": stages})},
        "kernels": dict.fromkeys(names, manifest.cards["rtx3090"]),
        "planning": manifest.planning.model_copy(
            update={"cards": [cards()[name].model_dump() for name in names]}
        ),
    }
    for order in names, names[::-1]:
        driver = SimulatedDriver([simulated_card(cards()[name]) for name in order])
        matched = match_cards(manifest.model_copy(update=planned), driver)
        assert [card.multiprocessors for card in matched.values()] == [82, 28]


def test_stages_share_a_card_only_if_they_have_sizes(artifact):
    def matched(memory):
        stages = [
            stage.model_copy(update={"target": "rtx3090", "memory": memory})
            for stage in artifact.manifest.program.stages
        ]
        program = artifact.manifest.program.model_copy(update={"stages": stages})
        # A driver reports a little less than the size on the box.
        driver = SimulatedDriver([replace(RTX3090, memory=int(23.6 * GB))])
        return match_cards(artifact.manifest.model_copy(update={"programs": {"model": program}}), driver)

    assert [card.ordinal for card in matched(12 * GB).values()] == [0, 0]
    with pytest.raises(DeviceError, match="a card for each of"):
        matched(None)


def test_auto_takes_the_nearest_targets_and_leaves_out_a_display_card(monkeypatch, caplog):
    display = PhysicalCard(1, "GT 1030", 61, 3, 49152, 2 * GB)
    monkeypatch.setattr(CudaPlatform, "_cards", lambda self: [L40S, display, RTX5090])
    assert [(slot.name, slot.memory) for slot in options.resolve_targets("auto")] == [
        ("l40s", 48 * GB),
        ("rtx5090", 32 * GB),
    ]
    assert "GT 1030" in caplog.text
    monkeypatch.setattr(CudaPlatform, "_cards", lambda self: [display])
    with pytest.raises(infc.InfcError, match="No target has the architecture"):
        options.resolve_targets("auto")


def test_a_cubin_on_the_wrong_card_fails(artifact, monkeypatch):
    def swapped(self, manifest, free, choose_cards=CudaPlatform.choose_cards):
        matched = choose_cards(self, manifest, free)
        return dict(zip(matched, reversed(matched.values()), strict=True))

    monkeypatch.setattr(CudaPlatform, "choose_cards", swapped)
    with pytest.raises(CudaError, match=r"NO_BINARY_FOR_GPU.*sm_86.*sm_120"):
        loaded(artifact)


def test_a_missing_event_fails(artifact, monkeypatch):
    with loaded(artifact) as pipeline:
        assert check_model(artifact, pipeline, ONE_SHORT_STEP).passed
    monkeypatch.setattr(CudaDevice, "wait", lambda self, event: None)
    with loaded(artifact) as pipeline:
        assert not check_model(artifact, pipeline, ONE_SHORT_STEP).passed


def test_a_page_out_of_range_fails(artifact):
    with loaded(artifact) as pipeline, pytest.raises(CudaError, match=r"ILLEGAL_ADDRESS.*attention_"):
        pipeline.run(short_step(pages=[pipeline.pages]))


@pytest.mark.parametrize(
    ("found", "version", "message"),
    [
        (
            [RTX3090, RTX4090],
            13010,
            r"each of rtx3090 \(sm_86\) and rtx5090 \(sm_120\).*RTX 4090 \(sm_89.*--target auto",
        ),
        ([RTX5090], 13010, "this machine has simulated GeForce RTX 5090"),
        ([RTX3090, RTX5090], 12040, r"rtx5090 need a driver for CUDA 1[23]\.\d.*CUDA 12\.4\. Upgrade"),
        (
            [RTX3090, replace(RTX5090, memory=270 << 20)],
            13010,
            r"Layers 1 to 1 need more than .* RTX 5090 has .* free",
        ),
    ],
)
def test_unsuitable_cards_are_refused_before_any_weight_is_read(
    artifact, monkeypatch, found, version, message
):
    monkeypatch.setattr(
        "infc.runtime.executor.stage.load_weight", lambda *_: pytest.fail("a weight was read")
    )
    driver = SimulatedDriver(found, [artifact], version)
    with pytest.raises(DeviceError, match=message):
        infc.Engine(artifact.path, driver=driver)
    assert driver.is_idle


def test_a_kernel_that_gives_wrong_numbers_stops_the_first_load(artifact, monkeypatch, tmp_path):
    monkeypatch.setenv("INFC_CACHE", str(tmp_path))
    driver = SimulatedDriver([RTX3090, RTX5090], [artifact])
    kernel = artifact.manifest.program.layers[0].calls[0].kernel
    for data, image in driver.images.items():
        if image.cubin.entry.startswith(kernel):
            driver.images[data] = replace(image, ptx=image.ptx.replace(b"add.f32", b"sub.f32"))
    with pytest.raises(
        DeviceError, match=f"kernel {kernel} gives wrong numbers on simulated GeForce RTX 3090"
    ):
        infc.Engine(artifact.path, driver=driver)
    # Nothing is marked as passed. The simulator may have built its own core.
    assert {path.name for path in tmp_path.iterdir()} <= {"builds-v1"}


def test_with_no_hardware_the_cpu_stands_in_but_a_broken_driver_is_an_error(artifact, monkeypatch, caplog):
    def no_library(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(discovery, "ctypes", type("ctypes", (), {"CDLL": no_library}))
    monkeypatch.setattr(discovery, "has_nvidia_hardware", lambda: False)
    infc.Engine(artifact.path).close()
    assert "no NVIDIA card" in caplog.text
    monkeypatch.setattr(discovery, "has_nvidia_hardware", lambda: True)
    with pytest.raises(DeviceError, match=r"driver does not work.*libcuda.*nvidia-smi"):
        infc.Engine(artifact.path)


def test_a_missing_cubin_is_named_and_damaged_cpu_kernels_do_not_matter_to_cards(cards_artifact, copy_of):
    artifact = Artifact(copy_of(cards_artifact))
    driver = SimulatedDriver.for_artifact(artifact)
    for library in artifact.path.glob("kernels/cpu/*.so"):
        library.unlink()
    load_executor(artifact, driver=driver, max_batch=1, check=False).close()
    (artifact.path / (cubin := artifact.manifest.cards["rtx5090"].launches[3].cubin)).unlink()
    with pytest.raises(infc.InfcError, match=f"{cubin} is missing"):
        load_executor(artifact, driver=driver, check=False)


@pytest.mark.slow
def test_the_command_line_runs_through_the_real_bindings_and_checks_kernels_once(artifact, tmp_path):
    request = json.dumps({"prompt": list(range(17)), "max_tokens": 1, "logprobs": 0})

    def run(*targets):
        arguments = "run", artifact.path, "--batch", "-", "--max-batch", 1, "--disk-cache", tmp_path / "disk"
        return support.with_stub_driver(tmp_path, ",".join(targets), *arguments, input=request)

    first, second = run("rtx5090", "rtx3090"), run("rtx3090", "rtx5090")
    assert first.returncode == 0, first.stderr
    assert "Checking kernels" in first.stderr and "Checking kernels" not in second.stderr
    # The second run gets its first page back from the disk, through the driver's strided copies.
    cold, warm = json.loads(first.stdout), json.loads(second.stdout)
    assert (cold["usage"]["cached_tokens"], warm["usage"]["cached_tokens"]) == (0, 16)
    with loaded(artifact) as pipeline:
        tokens, pages = np.arange(17, dtype=np.int32), np.arange(2, dtype=np.int32)
        assert cold["token_ids"] == pipeline.run(Step([Chunk(tokens, 0, pages, SamplingMetadata())]))
        pipeline.run(Step([Chunk(tokens[16:], 16, pages, SamplingMetadata())]))
        logits = pipeline.logits(0).astype(float)
    assert warm["logprobs"][0]["logprob"] == pytest.approx(
        -np.log(np.exp(logits - logits.max()).sum()), abs=1e-9
    )
    support.assert_refused(run("rtx3090", "h100"), "rtx5090 (sm_120)", "H100 SXM (sm_90")


@pytest.mark.slow
def test_a_4090_stage_runs_on_an_l40s_beside_a_3090_and_a_cpu_but_not_on_a_3090(tmp_path):
    model = replace(CASES[0], settings={"num_hidden_layers": 3}).write_config(tmp_path / "model")
    artifact = Artifact(
        infc.compile(
            model,
            "rtx4090,rtx3090,cpu",
            tmp_path / "out",
            quant="q5_k",
            kv="fp8",
            weights="random",
            candidates=1,
        )
    )
    for newer in RTX4090, L40S:
        with loaded(artifact, RTX3090, newer) as pipeline:
            assert [stage.device.name for stage in pipeline.stages[:2]] == [newer.title, RTX3090.title]
            assert check_model(artifact, pipeline, ((4, 2), (1, 1))).passed
    with pytest.raises(
        DeviceError, match=r"each of rtx4090 \(sm_89\).*has simulated GeForce RTX 3090 \(sm_86"
    ):
        loaded(artifact, RTX3090, RTX3090)
