"""Lowers cvt, which converts between number types."""

from infc.simulator.instructions.builder import MicroOpBuilder, lowers
from infc.simulator.instructions.floats import (
    clamped,
    elements,
    exactly,
    flushed,
    from_f32,
    from_f64,
    packed,
    take_rounding,
    to_f32,
    to_f64,
)
from infc.simulator.instructions.integers import GREATER, LESS, UNORDERED, compare, select
from infc.simulator.instructions.types import B64, F16, F32, F64, TYPES, PtxType, Rounding
from infc.simulator.ptx import PtxError, Register


def _limits(kind: PtxType) -> tuple[int, int]:
    least = -(2 ** (kind.bits - 1)) if kind.is_signed else 0
    return least, least + 2**kind.bits - 1


def _saturated(b: MicroOpBuilder, x: list[int], source: PtxType, to: PtxType) -> list[int]:
    x, wide = b.widened(x, source.is_signed), TYPES["s64" if source.is_signed else "u64"]
    for limit, own, beyond in zip(_limits(to), _limits(source), (LESS, GREATER), strict=True):
        if abs(limit) < abs(own):
            bound = b.read(limit, B64)
            x = select(b, bound, x, compare(b, wide, x, bound, beyond))
    return x


def write_integer(b: MicroOpBuilder, target: object, x: list[int], kind: PtxType) -> None:
    """A register that is wider than the type gets the sign, or zeros."""
    if not isinstance(target, Register) or target.bits < kind.bits:
        raise PtxError(f"it needs a declared register of {kind.bits} bits or more to write")
    if kind.bits < min(target.bits, 32):
        x = [
            b.value("extend", x[0], p=[kind.bits]) if kind.is_signed else b.value("mov", x[0], bits=kind.bits)
        ]
    x = x[: 1 + (kind.bits == 64)]
    x = b.widened(x, kind.is_signed) if target.bits == 64 else x
    b.assign(b.target(target, target.bits), x, target.bits)


def _whole(b: MicroOpBuilder, x: list[int], kind: PtxType, mode: str) -> list[int]:
    """As fp32, or fp64 if it was."""
    p = [Rounding[mode[:2]]]
    return b.pair("whole_f64", *x, p=p) if kind is F64 else [b.value("whole_f32", *to_f32(b, x, kind), p=p)]


def _to_integer(b: MicroOpBuilder, to: PtxType, source: PtxType) -> None:
    target, operand = b.operands
    x = b.number(operand, source)
    if source.is_float:
        b.take("sat")
        x = flushed(b, x, source) if source is F32 and b.take("ftz") else x
        x = _whole(b, x, source, b.require("rni", "rzi", "rmi", "rpi"))
        if source is F64 or to.bits == 64:
            wide = x if source is F64 else to_f64(b, x, F32)
            x = _saturated(b, b.pair("f64_to_long", *wide, p=[to.is_signed]), TYPES[f"{to.name[0]}64"], to)
            if to.bits < 64:
                is_nan = b.value("compare_f64", *wide, *wide, p=[UNORDERED])
                x = [b.value("select", 1 << to.bits - 1, x[0], is_nan)]
        else:
            x = [b.value("f32_to_word", *x, p=[to.is_signed])]
            x = _saturated(b, x, TYPES[f"{to.name[0]}32"], to) if to.bits < 32 else x
    elif b.take("sat"):
        x = _saturated(b, x, source, to)
    write_integer(b, target, b.widened(x, source.is_signed) if to.bits == 64 else x, to)


def _from_integer(b: MicroOpBuilder, to: PtxType, source: PtxType) -> None:
    (_, operand), mode = b.operands, take_rounding(b)
    x = b.number(operand, source)
    # A word that fp32 has to round is beyond fp16's range anyway.
    if mode == Rounding.rn and source.bits < 64 and to in (F32, F16):
        x = from_f32(b, [b.value("s32_to_f32" if source.is_signed else "u32_to_f32", *x)], to)
    else:
        name = "from_signed" if source.is_signed else "from_unsigned"
        x = exactly(b, name, [b.widened(x, source.is_signed)], to, mode)
    b.result(clamped(b, x, to, b.take("sat")), to.bits)


def _between_floats(b: MicroOpBuilder, to: PtxType, source: PtxType) -> None:
    into, given = to.element, source.element
    whole = b.take("rni", "rzi", "rmi", "rpi") if to is source else ""
    mode = Rounding.rna if into.name == "tf32" and b.take("rna") else take_rounding(b)
    saturates, flushes, relu, sat = (b.take(each) for each in ("satfinite", "ftz", "relu", "sat"))
    if into.element_bits <= 8 and not saturates:
        raise PtxError("it needs .satfinite")
    # Of two sources, the first makes the upper number.
    numbers = [x for operand in reversed(b.operands[1:]) for x in elements(b, operand, source)]
    if len(numbers) != to.count:
        raise PtxError(f"it converts {to.count} numbers")
    results = []
    for x in numbers:
        x, kind = flushed(b, x, F32) if flushes and given is F32 else x, given
        if whole or relu:
            x = _whole(b, x, given, whole) if whole else clamped(b, to_f32(b, x, given), F32, relu)
            kind = F64 if given is F64 else F32
        if kind is not F64 and into in (F32, F16) and mode == Rounding.rn and not saturates:
            x = from_f32(b, to_f32(b, x, kind), into)
        else:
            x = from_f64(b, to_f64(b, x, kind), into, mode, bool(saturates))
        if into.name == "tf32":
            x = [b.value("shl", *x, 23 - into.mantissa_bits)]
        results.append(clamped(b, flushed(b, x, F32) if flushes and into is F32 else x, into, sat))
    write_integer(b, b.operands[0], packed(b, results, to), to)


def _pack(b: MicroOpBuilder) -> None:
    b.require("sat")
    to, source = b.take_type("u16 s16 u8 s8 u4 s4"), b.take_type("s32")
    _, high, low, rest = b.operands if to.bits < 16 and b.require("b32") else [*b.operands, 0]
    value = b.word(rest)
    for operand in high, low:
        number = b.value("mov", _saturated(b, b.read(operand, source), source, to)[0], bits=to.bits)
        value = b.value("pack", number, value, p=[to.bits])
    b.result([value], 32)


@lowers("cvt")
def _convert(b: MicroOpBuilder) -> None:
    if b.take("pack"):
        _pack(b)
        return
    to, source = b.take_type(), b.take_type()
    (_to_integer if not to.is_float else _between_floats if source.is_float else _from_integer)(b, to, source)
