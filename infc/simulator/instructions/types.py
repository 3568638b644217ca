"""PTX's types."""

from dataclasses import dataclass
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
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int
    specials: Specials = Specials.IEEE

    @property
    def code(self) -> int:
        return self.specials << 12 | self.exponent_bits << 8 | self.mantissa_bits

    @property
    def sign(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    @property
    def infinity(self) -> int:
        return (1 << self.exponent_bits) - 1 << self.mantissa_bits

    @property
    def one(self) -> int:
        return (1 << self.exponent_bits - 1) - 1 << self.mantissa_bits


@dataclass(frozen=True)
class PtxType:
    name: str
    element_bits: int
    format: FloatFormat | None = None
    count: int = 1
    """How many numbers a register holds."""

    @property
    def bits(self) -> int:
        return self.element_bits * self.count

    @property
    def is_signed(self) -> bool:
        return self.name[0] == "s"

    @property
    def element(self) -> "PtxType":
        return TYPES[self.name.removesuffix("x2")]


_FLOATS = {
    "f16": (16, FloatFormat(5, 10)),
    "bf16": (16, FloatFormat(8, 7)),
    "tf32": (32, FloatFormat(8, 10)),
    "f32": (32, FloatFormat(8, 23)),
    "f64": (64, FloatFormat(11, 52)),
    "e4m3": (8, FloatFormat(4, 3, Specials.ONE_NAN)),
    "e5m2": (8, FloatFormat(5, 2)),
    "e3m2": (8, FloatFormat(3, 2, Specials.FINITE)),
    "e2m3": (8, FloatFormat(2, 3, Specials.FINITE)),
    "e2m1": (4, FloatFormat(2, 1, Specials.FINITE)),
}
TYPES = {
    "pred": PtxType("pred", 1),
    **{f"{kind}{bits}": PtxType(f"{kind}{bits}", bits) for kind in "bsu" for bits in (4, 8, 16, 32, 64)},
    **{f"{kind}16x2": PtxType(f"{kind}16x2", 16, None, 2) for kind in "su"},
    **{name: PtxType(name, *rest) for name, rest in _FLOATS.items()},
    **{
        f"{name}x2": PtxType(f"{name}x2", *rest, 2)
        for name, rest in _FLOATS.items()
        if name not in ("tf32", "f64")
    },
}
B32, B64, F16, F32, F64, PREDICATE = (TYPES[name] for name in ("b32", "b64", "f16", "f32", "f64", "pred"))
ALL_ONES = 2**32 - 1
