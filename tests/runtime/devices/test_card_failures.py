"""Cards that have a desktop, refuse memory, fault or hang."""

import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import infc
import support
from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.errors import DeviceError, StuckError
from infc.runtime.checks import kernels
from infc.runtime.devices.cuda.device import CudaDevice
from infc.runtime.devices.cuda.discovery import describe_card
from infc.runtime.devices.cuda.driver import CudaError
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import cards
from infc.targets.memory import reserve
from infc.utils.sizes import GB

MB = 1 << 20
RTX3090, RTX5090 = (simulated_card(cards()[name]) for name in ("rtx3090", "rtx5090"))
STEP = Step((Chunk(np.array([5, 6, 7], np.int32), 0, np.array([0], np.int32), SamplingMetadata()),))


@pytest.fixture(scope="module")
def artifact(cards_artifact):
    return Artifact(cards_artifact)


@pytest.fixture
def driver(artifact):
    return SimulatedDriver([RTX3090, RTX5090], [artifact])


def refuse(*arguments):
    raise CudaError("CUDA_ERROR_OUT_OF_MEMORY", "a call failed.")


def room_on(artifact, card):
    driver = SimulatedDriver([card], [artifact])
    with closing(CudaDevice(driver, driver.cards()[0], artifact, "rtx3090")) as device:
        return device.free_bytes, driver.free_memory() - device.free_bytes


@pytest.mark.parametrize(
    ("desktop", "left_mb"),
    [({}, 512), ({"has_display": True}, 512 + 1024), ({"in_wsl": True}, 512 + 2458)],
)
def test_a_load_leaves_room_for_a_desktop_and_the_planner_counts_with_it(artifact, desktop, left_mb):
    card = replace(RTX3090, **desktop)
    room, left = room_on(artifact, card)
    assert left / MB == pytest.approx(left_mb, abs=2)
    planned = describe_card(card).memory
    # A simulated card has no context, for which the planner allows 0.25 GB and 2%.
    assert (room - (planned - reserve(planned))) / MB == pytest.approx(256 + 492, abs=80)


def test_headroom_gives_way_to_one_context_and_to_a_stated_size(artifact, monkeypatch, caplog):
    driver = SimulatedDriver([replace(RTX3090, has_display=True), RTX5090], [artifact])
    real = driver.free_memory
    monkeypatch.setattr(driver, "free_memory", lambda: min(real(), GB) if driver._context == 1 else real())
    for memory, tokens in (None, 320), (support.kv_memory(artifact.path, 500), 8000):
        with closing(load_executor(artifact, driver=driver, kv_memory=memory, check=False)) as pipeline:
            assert 16 * pipeline.pages == tokens
        assert f"To hold {tokens} tokens, less than usual is left free" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("call", ["allocate", "instantiate_graph"])
def test_when_the_driver_refuses_memory_the_load_takes_a_smaller_pool(
    artifact, driver, monkeypatch, caplog, call
):
    def used():
        return RTX3090.memory - driver.free_memory() if driver._context == 1 else 0

    options = {"driver": driver, "kv_memory": 200 * MB, "check": False}
    with closing(load_executor(artifact, **options)) as pipeline:
        pages, expected = pipeline.pages, pipeline.run(STEP)
        driver.set_context(1)
        limit, real = used() - 20 * MB, getattr(driver, call)

    def limited(argument):
        return refuse() if used() + argument * (call == "allocate") > limit else real(argument)

    monkeypatch.setattr(driver, call, limited)
    with closing(load_executor(artifact, **options)) as pipeline:
        # Half of the pool is on this card, so a tenth less is too little, and a quarter less is enough.
        assert (pipeline.pages, pipeline.run(STEP)) == (int(0.75 * pages), expected)
    assert f"so the load starts again with {16 * int(0.75 * pages)}." in caplog.text and driver.is_idle


@pytest.mark.parametrize("call", ["retain_context", "load_module", "allocate", "instantiate_graph"])
def test_when_even_the_least_does_not_fit_the_error_is_clear_and_nothing_leaks(
    artifact, driver, monkeypatch, call
):
    monkeypatch.setattr(driver, call, refuse)
    with pytest.raises(DeviceError, match=r"does not fit, even with the least KV.*OUT_OF_MEMORY.*Stop other"):
        load_executor(artifact, driver=driver, max_batch=2, check=False)
    assert driver.is_idle


def test_with_no_pinned_memory_steps_give_the_same_logits(artifact, driver, monkeypatch, caplog):
    def logits():
        with closing(load_executor(artifact, driver=driver, max_batch=1, check=False)) as pipeline:
            return pipeline.run(STEP), pipeline.logits(0).tolist()

    expected = logits()
    monkeypatch.setattr(driver, "allocate_pinned", refuse)
    assert logits() == expected and driver.is_idle
    assert caplog.text.count("No more RAM can be pinned") == 1


def test_trials_reach_one_row_and_every_sequence_of_launches_that_a_graph_holds(artifact, driver):
    with closing(CudaDevice(driver, driver.cards()[1], artifact, "rtx5090")) as device:
        for kernel, launches in artifact.manifest.cards["rtx5090"].kernels.items():

            def run_by(rows, launches=launches):
                bucket = next(2**power for power in range(12) if 2**power >= rows)
                return tuple(each.name for each in launches if each.rows[0] <= bucket <= each.rows[1])

            sizes = device.check_sizes(kernel)
            assert sizes[0] == 1
            assert set(map(run_by, sizes)) == set(map(run_by, range(1, 2049))) - {()}


def test_a_kernel_that_hangs_is_named_and_nothing_waits_for_it(artifact, driver, monkeypatch, tmp_path):
    def hang(event):
        for call in "synchronize_stream", "free", "free_pinned", "unload_module", "release_context":
            monkeypatch.setattr(driver, call, lambda handle, call=call: pytest.fail(f"{call} would hang"))
        return False

    monkeypatch.setenv("INFC_CACHE", str(tmp_path))
    monkeypatch.setattr(kernels, "KERNEL_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(driver, "query_event", hang)
    kernel = kernels.kernel_functions(artifact)[0].name
    with pytest.raises(StuckError, match=f"kernel {kernel} hangs on simulated GeForce RTX 3090: with 1 rows"):
        infc.Engine(artifact.path, driver=driver, max_batch=1)
    assert not list(tmp_path.rglob("*"))


def test_a_kernel_that_faults_at_the_first_load_is_named(artifact, driver, monkeypatch, tmp_path):
    def launch(function, grid, threads, shared, stream, arguments, overlapping, real=driver.launch):
        real(function, grid, threads, shared, stream, (arguments[0] + GB, *arguments[1:]), overlapping)

    monkeypatch.setenv("INFC_CACHE", str(tmp_path))
    monkeypatch.setattr(driver, "launch", launch)
    kernel = kernels.kernel_functions(artifact)[0].name
    with pytest.raises(CudaError, match=f"ILLEGAL_ADDRESS.*That was in the kernel {kernel}, with 1 rows"):
        infc.Engine(artifact.path, driver=driver, max_batch=1)


@pytest.mark.slow
def test_the_command_line_survives_the_same_through_the_real_bindings(artifact, tmp_path):
    def run(fault, *flags) -> subprocess.CompletedProcess:
        request = '{"prompt": [5, 6], "max_tokens": 1}'
        arguments = "run", artifact.path, "--batch", "-", "--max-batch", 4, *flags
        return support.with_stub_driver(tmp_path, "rtx3090,rtx5090", *arguments, fault=fault, input=request)

    support.assert_refused(run("hang"), "hangs on simulated GeForce RTX 3090")
    done = run("memory", "--no-overlap")
    assert done.returncode == 0, done.stderr
    assert "so the load starts again" in done.stderr and "No more RAM can be pinned" in done.stderr
