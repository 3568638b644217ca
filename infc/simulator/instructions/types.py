"""PTX's types."""

from dataclasses import dataclass, replace
from enum import IntEnum


class Specials(IntEnum):
    """What a format's largest exponent holds."""

    IEEE = 0
    ONE_NAN = 1
    FINITE = 2


class Rounding(IntEnum):
    """By PTX's names. `odd` is the simulator's own."""

    rn = 0
    rz = 1
    rm = 2
    rp = 3
    rna = 4
    odd = 5


@dataclass(frozen=True)
class PtxType:
    name: str
    element_bits: int
    exponent_bits: int = 0
    mantissa_bits: int = 0
    specials: Specials = Specials.IEEE
    count: int = 1
    """How many numbers a register holds."""

    @property
    def bits(self) -> int:
        return self.element_bits * self.count

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def is_signed(self) -> bool:
        return self.name[0] == "s"

    @property
    def element(self) -> "PtxType":
        return TYPES[self.name.removesuffix("x2")]

    @property
    def code(self) -> int:
        """A float's format as the core reads it, or whether an integer is signed."""
        return self.specials << 12 | self.exponent_bits << 8 | self.mantissa_bits | self.is_signed


_SINGLE = (
    PtxType("pred", 1),
    *(PtxType(f"{kind}{bits}", bits) for kind in "bsu" for bits in (4, 8, 16, 32, 64)),
    PtxType("f16", 16, 5, 10),
    PtxType("bf16", 16, 8, 7),
    PtxType("tf32", 32, 8, 10),
    PtxType("f32", 32, 8, 23),
    PtxType("f64", 64, 11, 52),
    PtxType("e4m3", 8, 4, 3, Specials.ONE_NAN),
    PtxType("e5m2", 8, 5, 2),
    PtxType("e3m2", 8, 3, 2, Specials.FINITE),
    PtxType("e2m3", 8, 2, 3, Specials.FINITE),
    PtxType("e2m1", 4, 2, 1, Specials.FINITE),
)
TYPES = {kind.name: kind for kind in _SINGLE}
TYPES |= {
    f"{name}x2": replace(TYPES[name], name=f"{name}x2", count=2)
    for name in ("s16", "u16", "f16", "bf16", "f32", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
}
B32, B64, F16, F32, F64, PREDICATE = (TYPES[name] for name in ("b32", "b64", "f16", "f32", "f64", "pred"))
