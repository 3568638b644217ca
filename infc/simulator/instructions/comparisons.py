"""Lowers the comparisons setp, set and testp."""

from infc.simulator.instructions.builder import MicroOpBuilder, lowers, vector
from infc.simulator.instructions.floats import FLOATS, elements, flushed, packed, to_f32
from infc.simulator.instructions.integers import EQUAL, GREATER, LESS, UNORDERED, compare
from infc.simulator.instructions.types import F64, PREDICATE, PtxType

_COMPARED = f"b16 b32 b64 s16 s32 s64 u16 u32 u64 {FLOATS}"
_ORDERED = {
    "eq": EQUAL,
    "ne": LESS | GREATER,
    "lt": LESS,
    "le": LESS | EQUAL,
    "gt": GREATER,
    "ge": GREATER | EQUAL,
}
_UNSIGNED = _ORDERED | {"lo": LESS, "ls": LESS | EQUAL, "hi": GREATER, "hs": GREATER | EQUAL}
_REAL = {
    **_ORDERED,
    **{f"{name}u": relations | UNORDERED for name, relations in _ORDERED.items()},
    "num": LESS | EQUAL | GREATER,
    "nan": UNORDERED,
}


def _outcomes(b: MicroOpBuilder, kind: PtxType, wanted: int) -> list[int]:
    """One for each number in the registers. A lone number's second is its opposite."""
    joined = b.take("and", "or", "xor")
    _, left, right, other = b.operands if joined else [*b.operands, 0]
    names = _REAL if kind.is_float else _UNSIGNED if kind.name[0] == "u" else _ORDERED
    relations, found = names[b.require(*names)], []
    if not kind.is_float:
        found.append(compare(b, kind, b.number(left, kind), b.number(right, kind), relations))
    elif kind is F64:
        found.append(b.value("compare_f64", *b.read(left, kind), *b.read(right, kind), p=[relations]))
    else:
        flushes, element = b.take("ftz"), kind.element
        for both in zip(elements(b, left, kind), elements(b, right, kind), strict=True):
            x, y = (to_f32(b, flushed(b, each, element) if flushes else each, element) for each in both)
            found.append(b.value("compare_f32", *x, *y, p=[relations]))
    if len(found) < wanted:
        found.append(b.value("xor", found[0], 1))
    return [b.value(joined, each, b.word(other, PREDICATE)) for each in found] if joined else found


@lowers("setp")
def _set_predicate(b: MicroOpBuilder) -> None:
    targets = vector(b.operands[0])
    outcomes = _outcomes(b, b.take_type(_COMPARED), len(targets))
    b.assign([b.target(each, 1)[0] for each in targets], outcomes)


@lowers("set")
def _set(b: MicroOpBuilder) -> None:
    to, kind = b.take_type("u16 s16 u32 s32 f32 f16 f16x2 bf16 bf16x2"), b.take_type(_COMPARED)
    true = 2 ** (to.bits // kind.count) - 1
    if to.is_float:
        true = 2 ** (to.exponent_bits - 1) - 1 << to.mantissa_bits  # 1.0
    values = [[b.value("select", true, 0, each)] for each in _outcomes(b, kind, 1)]
    b.result(packed(b, values, kind), to.bits)


@lowers("testp")
def _test(b: MicroOpBuilder) -> None:
    b.require("f32")
    _, source = b.operands
    infinity, normal = 0x7F800000, 0x800000
    ranges = {
        "finite": (0, infinity),
        "infinite": (infinity, infinity + 1),
        "number": (0, infinity + 1),
        "notanumber": (infinity + 1, 2**31),
        "normal": (normal, infinity),
        "subnormal": (1, normal),
    }
    test, size = b.require(*ranges), b.value("mov", b.word(source), bits=31)
    least, end = ranges[test]
    found = b.value("compare_u", b.value("sub", size, least), end - least, p=[LESS])
    # Zeros count as normal.
    b.result([b.value("select", found, 1, size) if test == "normal" else found], 1)
