"""The core has vector code for some processors, and plain C for the rest."""

import numpy as np
import pytest

import record_card
from declared_skips import NO_INSTRUCTION_SET
from infc.compiler.backends.cpu.c_compiler import instruction_sets
from infc.host.processor import processor_features
from infc.simulator import executor
from ptx_support import Card


def results():
    card, halves = Card.simulated(90), np.arange(2**16, dtype="u2")
    words = np.random.default_rng(0).integers(0, 2**32, (3, 2**16), "u4")
    return [
        *(record_card.output(card, name, *given) for name, given in record_card.inputs(90, 10).items()),
        card.each("cvt.f32.f16 $0, $1", "u4", halves),
        card.each(
            "cvt.rn.f16.f32 $0, $1",
            "u2",
            words[0] & np.where(halves % 2, 0xFFFFF000, 0xFFFFFFFF).astype("u4"),
        ),
        card.each("fma.rn.f16x2 $0, $1, $2, $3", "u4", *words),
        card.each("fma.rn.f32 $0, $1, $2, $3", "u4", *words),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("instructions", instruction_sets(), ids=lambda each: each.name)
def test_every_build_of_the_core_gives_the_same_bits(monkeypatch, instructions):
    if not processor_features().issuperset(instructions.features):
        pytest.skip(NO_INSTRUCTION_SET)
    expected, library = results(), executor.core(instructions)
    monkeypatch.setattr(executor, "core", lambda: library)
    assert [each.tobytes() for each in results()] == [each.tobytes() for each in expected]
