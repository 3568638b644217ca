"""Floating-point arithmetic. The approximate instructions give results that are nearer than a card's."""

from collections.abc import Sequence

from infc.simulator.instructions.builder import FLOAT_LOWERINGS, MicroOpBuilder, lowers
from infc.simulator.instructions.integers import EQUAL, UNORDERED
from infc.simulator.instructions.types import F16, F32, F64, TYPES, PtxType, Rounding
from infc.simulator.ptx import Operand, PtxError

FLOATS = "f16 f16x2 bf16 bf16x2 f32 f64"
_EXACT = "add", "sub", "mul", "fma", "div", "sqrt", "from_signed", "from_unsigned"


def take_rounding(b: MicroOpBuilder) -> Rounding:
    return Rounding[b.take("rn", "rz", "rm", "rp") or "rn"]


def elements(b: MicroOpBuilder, operand: Operand, kind: PtxType) -> list[list[int]]:
    """The slots of each number in a register, the lowest first."""
    slots, bits = b.read(operand, kind), kind.element_bits
    if kind.count == 1:
        return [slots]
    if bits == 32:
        return [[slot] for slot in slots]
    return [[b.value("shr_u", *slots, shift, bits=bits)] for shift in (0, bits)]


def packed(b: MicroOpBuilder, numbers: Sequence[list[int]], kind: PtxType) -> list[int]:
    slots = [slot for number in numbers for slot in number]
    return [b.value("pack", *slots, p=[kind.element_bits])] if kind.count == 2 and kind.bits < 64 else slots


def flushed(b: MicroOpBuilder, x: list[int], kind: PtxType) -> list[int]:
    """A subnormal number becomes a zero of its sign."""
    if kind is F64:
        raise PtxError("the simulator lacks .ftz for .f64")
    sign = 1 << kind.exponent_bits + kind.mantissa_bits
    return [b.value("flush", *x, sign - (1 << kind.mantissa_bits), sign)]


def to_f64(b: MicroOpBuilder, x: list[int], kind: PtxType) -> list[int]:
    return x if kind is F64 else b.pair("to_f64", *x, 0, p=[kind.code])


def from_f64(
    b: MicroOpBuilder, x: list[int], kind: PtxType, mode: Rounding, saturates: bool = False
) -> list[int]:
    return x if kind is F64 else [b.value("from_f64", *x, p=[kind.code, mode, saturates])]


def to_f32(b: MicroOpBuilder, x: list[int], kind: PtxType) -> list[int]:
    if kind is F32:
        return x
    if kind is F16:
        return [b.value("f16_to_f32", *x)]
    if kind.name == "bf16":
        return [b.value("shl", *x, 16)]
    return from_f64(b, to_f64(b, x, kind), F32, Rounding.rn)


def from_f32(b: MicroOpBuilder, x: list[int], kind: PtxType) -> list[int]:
    if kind is F32:
        return x
    return [b.value("f32_to_f16", *x)] if kind is F16 else from_f64(b, to_f64(b, x, F32), kind, Rounding.rn)


def exactly(
    b: MicroOpBuilder, name: str, inputs: Sequence[list[int]], kind: PtxType, mode: Rounding
) -> list[int]:
    """A function of 64-bit inputs, rounded once."""
    slots = [slot for each in inputs for slot in each] + [0] * (6 - 2 * len(inputs))
    wide = b.pair("exact", *slots, p=[_EXACT.index(name), mode if kind is F64 else Rounding.odd, mode])
    return from_f64(b, wide, kind, mode)


def clamped(b: MicroOpBuilder, x: list[int], kind: PtxType, how: str) -> list[int]:
    """`sat` keeps a number between 0 and 1, and `relu` above 0."""
    if not how:
        return x
    if kind is F64:
        raise PtxError(f"the simulator lacks .{how} for .f64")
    [wide] = to_f32(b, x, kind)
    wide = b.value("saturate_f32", wide) if how == "sat" else b.value("max_f32", wide, 0, p=[True])
    return from_f32(b, [wide], kind)


def _sources(b: MicroOpBuilder, kind: PtxType, count: int, flushes: bool) -> list[list[list[int]]]:
    """For each number of a register, that number of each source."""
    if len(b.operands) != 1 + count:
        raise PtxError(f"it takes {1 + count} operands")
    numbers = zip(*(elements(b, each, kind) for each in b.operands[1:]), strict=True)
    return [[flushed(b, x, kind.element) if flushes else x for x in each] for each in numbers]


def _half_arithmetic(b: MicroOpBuilder, name: str, kind: PtxType) -> None:
    one, minus_one, minus_zero = 0x3C003C00, 0xBC00BC00, 0x80008000
    x, y, *z = (b.word(each, kind) for each in b.operands[1:])
    terms = {"add": (x, one, y), "sub": (y, minus_one, x), "mul": (x, y, minus_zero), "fma": (x, y, *z)}
    b.result([b.value("fma_f16", *terms[name], p=[kind.count])], kind.bits)


def _mixed_precision(b: MicroOpBuilder, name: str, narrow: PtxType, mode: Rounding, clamp: str) -> None:
    """Only the last source is fp32."""
    kinds = [*[narrow] * (1 + (name == "fma")), F32]
    inputs = [to_f64(b, b.read(each, kind), kind) for each, kind in zip(b.operands[1:], kinds, strict=True)]
    b.result(clamped(b, exactly(b, name, inputs, F32, mode), F32, clamp), 32)


@lowers("add", "sub", "mul", "fma", "mad", "div", "sqrt", "rcp", table=FLOAT_LOWERINGS)
def _arithmetic(b: MicroOpBuilder) -> None:
    name = "fma" if b.name == "mad" else b.name
    count = {"fma": 3, "sqrt": 1, "rcp": 1}.get(name, 2)
    kind = b.take_type("f32 f64" if name in ("div", "sqrt", "rcp") else f"{FLOATS} f32x2")
    element, flushes = kind.element, bool(b.take("ftz"))
    how = b.take("approx", "full") if element is F32 and name in ("div", "sqrt", "rcp") else ""
    mode, clamp = Rounding.rn if how else take_rounding(b), b.take("sat", "relu")
    if kind is F32 and name in ("add", "sub", "fma") and (narrow := b.take("f16", "bf16")):
        _mixed_precision(b, name, TYPES[narrow], mode, clamp)
        return
    if element is F16 and mode == Rounding.rn and not (flushes or clamp) and len(b.operands) == 1 + count:
        _half_arithmetic(b, name, kind)
        return
    results = []
    for inputs in _sources(b, kind, count, flushes):
        function = "div" if name == "rcp" else name
        if name == "rcp":
            inputs.insert(0, b.read(1.0, element))
        if name == "div" and how == "approx":
            # The reciprocal of a divisor above 2**126 is flushed.
            inverse = flushed(b, [b.value("div_f32", *b.read(1.0, F32), *inputs[1])], F32)
            huge = b.value("compare_u", b.value("and", *inverse, 2**31 - 1), 0, p=[EQUAL])
            both = (b.value("mul_f32", *inputs[0], *inverse), b.value("div_f32", *inputs[0], *inputs[1]))
            x = [b.value("select", *both, huge)]
        elif element is F32 and mode == Rounding.rn:
            x = [b.value(f"{function}_f32", *(each for [each] in inputs))]
        else:
            x = exactly(b, function, [to_f64(b, each, element) for each in inputs], element, mode)
        results.append(clamped(b, flushed(b, x, element) if flushes else x, element, clamp))
    b.result(packed(b, results, kind), kind.bits)


@lowers("ex2", "lg2", "sin", "cos", "tanh", "rsqrt", table=FLOAT_LOWERINGS)
def _approximate(b: MicroOpBuilder) -> None:
    b.require("approx")
    kind = b.take_type("f32 f16 f16x2 bf16 bf16x2" if b.name in ("ex2", "tanh") else "f32")
    element, flushes, results = kind.element, bool(b.take("ftz")), []
    for [x] in _sources(b, kind, 1, flushes):
        y = from_f32(b, [b.value(f"{b.name}_f32", *to_f32(b, x, element))], element)
        results.append(flushed(b, y, element) if flushes else y)
    b.result(packed(b, results, kind), kind.bits)


@lowers("min", "max", table=FLOAT_LOWERINGS)
def _extreme(b: MicroOpBuilder) -> None:
    kind = b.take_type(FLOATS)
    if kind is F64:
        [[x, y]] = _sources(b, kind, 2, False)
        b.result(b.pair(f"{b.name}_f64", *x, *y), 64)
        return
    count = 3 if kind is F32 and len(b.operands) == 4 else 2
    element, keeps_nan, xors, of_sizes = kind.element, bool(b.take("NaN")), b.take("xorsign"), b.take("abs")
    results = []
    for inputs in _sources(b, kind, count, bool(b.take("ftz"))):
        given = [to_f32(b, x, element)[0] for x in inputs]
        best, *others = (b.value("mov", each, bits=31) if of_sizes else each for each in given)
        for other in others:
            best = b.value(f"{b.name}_f32", best, other, p=[keeps_nan])
        if xors:
            sign = b.value("lop3", *given, 2**31, p=[0x28])
            is_nan = b.value("compare_f32", best, best, p=[UNORDERED])
            best = b.value("select", best, b.value("or", best, sign), is_nan)
        results.append(from_f32(b, [best], element))
    b.result(packed(b, results, kind), kind.bits)


@lowers("neg", "abs", "copysign", table=FLOAT_LOWERINGS)
def _change_sign(b: MicroOpBuilder) -> None:
    kind = b.take_type("f32 f64" if b.name == "copysign" else FLOATS)
    sign, results = 1 << (kind.element_bits - 1) % 32, []
    for inputs in _sources(b, kind, 1 + (b.name == "copysign"), bool(b.take("ftz"))):
        *low, high = inputs[-1]
        if b.name == "copysign":
            high = b.value("lop3", sign, inputs[0][-1], high, p=[0xCA])
        elif b.name == "neg":
            high = b.value("xor", high, sign)
        else:
            high = b.value("lop3", high, sign, sign, p=[0x30])
        results.append([*low, high])
    b.result(packed(b, results, kind), kind.bits)
