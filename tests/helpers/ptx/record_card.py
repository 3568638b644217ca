"""Records what a real card gives for hard inputs to its tensor cores and its approximate instructions.

    PYTHONPATH=. python tests/helpers/ptx/record_card.py FILE.npz
    PYTHONPATH=. python tests/helpers/ptx/record_card.py --compare FILE.npz

The second command needs no card. It says how far the simulator is from a recording.
"""

import sys

import numpy as np

from ptx_products import hard_product, mma, wgmma
from ptx_support import Card

_KINDS = ("f16", "f16"), ("bf16", "bf16"), ("tf32", "tf32"), ("e4m3", "e4m3"), ("e5m2", "e4m3"), ("s8", "s8")
APPROXIMATE = (
    *(
        f"{name}.approx{flush}.f32"
        for name in ("ex2", "lg2", "rcp", "rsqrt", "sqrt")
        for flush in ("", ".ftz")
    ),
    *("tanh.approx.f32", "sin.approx.f32", "cos.approx.f32", "div.full.f32", "div.approx.f32"),
)


def inputs(capability, programs):
    """By the name of an instruction."""
    found, random = {}, np.random.default_rng(0)
    for kinds in _KINDS:
        if kinds[1] != "e4m3" or capability >= 89:
            found["mma.{}.{}".format(*kinds)] = hard_product(kinds, programs, 16)
        if capability == 90:
            found["wgmma.{}.{}".format(*kinds)] = hard_product(kinds, max(programs // 2, 1), 64)
    special = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, -1e-40, 3e38, -130, -149, 128], "f4")
    for name in APPROXIMATE:
        near = random.uniform(-3, 3, (2, 4 * programs)).astype("f4")
        anywhere = random.integers(0, 2**32, (2, 4 * programs), "u4").view("f4")
        found[name] = np.concatenate([[special, special[::-1]], near, anywhere], 1)[
            : 1 + name.startswith("div")
        ]
    return found


def output(card, name, *given):
    instruction, *kinds = name.split(".")
    if instruction in ("mma", "wgmma"):
        return (mma if instruction == "mma" else wgmma)(card, kinds, *given)
    return card.each(f"{name} $0, $1" + ", $2" * (len(given) - 1), "f4", *given)


def record(card, path, programs=120):
    arrays = {"capability": card.capability, "title": card.driver.cards()[0].title}
    for name, given in inputs(card.capability, programs).items():
        arrays |= {f"{name} {index}": each for index, each in enumerate([output(card, name, *given), *given])}
    np.savez_compressed(path, **arrays)


def differences(path):
    """For each instruction, how many units in the last place each of the simulator's results is from the card's."""
    arrays = np.load(path)
    card = Card.simulated(int(arrays["capability"]))
    for name in (key.removesuffix(" 0") for key in arrays if key.endswith(" 0")):
        recorded, *given = (arrays[key] for key in sorted(arrays) if key.startswith(f"{name} "))
        yield name, np.abs(output(card, name, *given).view("i4").astype("i8") - recorded.view("i4"))


if __name__ == "__main__":
    if sys.argv[1] == "--compare":
        for name, units in differences(sys.argv[2]):
            print(f"{name}: {np.count_nonzero(units)} of {units.size} differ, by up to {units.max()} units")
    else:
        record(Card.real(), sys.argv[1])
