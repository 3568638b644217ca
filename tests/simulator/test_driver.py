"""The simulated driver is only worth its strictness, so each check is shown to fire."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from infc.runtime.devices.cuda.driver import CudaError
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.simulator.modules import ModuleImage
from infc.targets.catalog import cards
from infc.targets.cuda.cubin import Cubin
from ptx_support import module

BODY = """
setp.ne.u32 %p0, %t, 0;
@%p0 ret;
ld.global.v2.b32 {%r0, %r1}, [%a1];
st.global.v2.b32 [%a0], {%r0, %r1};
atom.global.add.u32 %r2, [%a1+12], 1;
mad.wide.u32 %d0, %r2, 4, %a0;
st.global.b32 [%d0+16], %block;
"""
IMAGE = ModuleImage(
    Cubin(86, "probe", 128, 32, 0, (8,) * 4), False, module(BODY, 4, 86).encode(), 60_000, 12000
)


@pytest.fixture
def card():
    driver = SimulatedDriver([simulated_card(cards()[name]) for name in ("rtx3090", "rtx5090")])
    driver.images = {b"cubin": IMAGE, b".version 8.7": replace(IMAGE, is_ptx=True)}
    other = driver.retain_context(1)
    driver.set_context(driver.retain_context(0))
    function, stream = driver.get_function(driver.load_module(b"cubin"), "probe"), driver.create_stream()
    driver.allow_shared_memory(function, 60_000)
    output, source, numbers = driver.allocate(48), driver.allocate(16), np.array([7, 8, 9, 0], np.int32)
    driver.copy_to_device(source, numbers.ctypes.data, 16, stream)

    def launch(
        grid=(8, 1, 1), threads=128, shared=60_000, arguments=(output, source, 0, 0), overlapping=False
    ):
        driver.launch(function, grid, threads, shared, stream, arguments, overlapping)

    return SimpleNamespace(**locals())


def test_work_waits_fresh_memory_is_poison_and_programs_are_shuffled(card):
    result = card.driver.device_bytes(card.output, 48).view(np.int32)
    card.launch()
    assert (result == -1).all()
    card.driver.synchronize_stream(card.stream)
    assert result[:4].tolist() == [7, 8, -1, -1]
    assert result[4:].tolist() != sorted(result[4:]) == list(range(8))


def test_a_pinned_buffer_that_is_reused_too_early_sends_the_later_data(card):
    pinned = card.driver.allocate_pinned(16)
    ctypes.memset(pinned, 1, 16)
    card.driver.copy_to_device(card.output, pinned, 16, card.stream)
    ctypes.memset(pinned, 2, 16)
    card.driver.synchronize_stream(card.stream)
    assert (card.driver.device_bytes(card.output, 16) == 2).all()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda card: card.launch(grid=(1, 65536, 1)), "grid"),
        (lambda card: card.launch(grid=(0, 1, 1)), "grid"),
        (lambda card: card.launch(overlapping=True), "cannot wait for the launch"),
        (lambda card: card.launch(threads=256), "needs 128 threads"),
        (lambda card: card.launch(shared=70_000), "not asked for"),
        (lambda card: card.launch(shared=0), "needs 60000 bytes"),
        (lambda card: card.launch(arguments=(card.output, card.source)), "takes 4 pointers"),
        (lambda card: card.launch(arguments=(card.output + 4, card.source, 0, 0)), "16 divides"),
        (lambda card: (card.driver.set_context(card.other), card.launch()), "another context"),
        (lambda card: (card.driver.set_context(0), card.launch()), "no context"),
        (
            lambda card: (card.driver.set_context(card.other), card.driver.load_module(b"cubin")),
            "NO_BINARY_FOR_GPU",
        ),
        (lambda card: card.driver.allow_shared_memory(card.function, 150_000), "lacks 150000"),
        (lambda card: card.driver.allocate(25 << 30), "OUT_OF_MEMORY"),
        (
            lambda card: card.driver.copy_to_device(card.source, card.numbers.ctypes.data, 17, card.stream),
            "ILLEGAL_ADDRESS",
        ),
    ],
)
def test_misuse_is_refused(card, misuse, message):
    with pytest.raises(CudaError, match=message):
        misuse(card)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda card: card.driver.allocate(16),
        lambda card: card.driver.free(card.output),
        lambda card: card.driver.synchronize_stream(card.stream),
        lambda card: card.driver.copy_to_device(card.source, card.numbers.ctypes.data, 16, card.stream),
        lambda card: card.driver.wait_event(card.stream, card.driver.create_event()),
    ],
)
def test_what_cannot_be_captured_is_refused(card, misuse):
    card.driver.begin_capture(card.stream)
    with pytest.raises(CudaError, match="STREAM_CAPTURE"):
        misuse(card)


def test_an_overrun_is_a_fault_that_sticks(card):
    card.launch(grid=(9, 1, 1))
    for call in lambda: card.driver.synchronize_stream(card.stream), card.driver.free_memory:
        with pytest.raises(CudaError, match=r"ILLEGAL_ADDRESS.*in probe"):
            call()


def test_a_newer_card_takes_older_ptx_if_its_driver_is_new_enough(card):
    card.driver.set_context(card.other)
    assert card.driver.get_function(card.driver.load_module(b".version 8.7"), "probe")
    card.driver._version = 12060
    with pytest.raises(CudaError, match="UNSUPPORTED_PTX_VERSION"):
        card.driver.load_module(b".version 8.7")
