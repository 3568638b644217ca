"""Integer arithmetic, logic, shifts and moves."""

from infc.simulator.instructions.builder import Flag, MicroOpBuilder, MicroOpKind, immediate, lowers
from infc.simulator.instructions.types import PREDICATE, TYPES, PtxType
from infc.simulator.ptx import Operand, PtxError, Register

_NUMBERS = "s16 u16 s32 u32 s64 u64"
_BITS = "b16 b32 b64"
LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8


def _sign(kind: PtxType) -> str:
    return "s" if kind.is_signed else "u"


def _sum(b: MicroOpBuilder, name: str, x: list[int], y: list[int]) -> list[int]:
    return b.pair(f"{name}64", *x, *y) if len(x) == 2 else [b.value(name, *x, *y)]


def compare(b: MicroOpBuilder, kind: PtxType, x: list[int], y: list[int], relations: int) -> int:
    return b.value(f"compare_{_sign(kind)}{'64' * (len(x) == 2)}", *x, *y, p=[relations])


def _on_pairs(b: MicroOpBuilder) -> None:
    kind, (_, left, right) = b.take_type("s16x2 u16x2"), b.operands
    name, is_clamped, halves = "add" if b.name == "add" else f"{b.name}_{_sign(kind)}", b.take("relu"), []
    for start in 0, 16:
        x, y = (b.value(f"bfe_{_sign(kind)}", b.word(each), start, 16) for each in (left, right))
        half = b.value(name, x, y)
        halves.append(b.value("max_s", half, 0 if is_clamped else half, bits=16))
    b.result([b.value("pack", *halves, p=[16])], 32)


@lowers("add", "sub")
def _add(b: MicroOpBuilder) -> None:
    if b.name == "add" and b.peek_type().count == 2:
        _on_pairs(b)
        return
    kind, (_, left, right) = b.take_type(_NUMBERS), b.operands
    x, y = b.read(left, kind), b.read(right, kind)
    if kind.name == "s32" and b.take("sat"):
        b.result([b.value("add_saturated", *x, *y, p=[1 if b.name == "add" else -1])], 32)
    else:
        b.result(_sum(b, b.name, x, y), kind.bits)


@lowers("mul", "mad")
def _multiply(b: MicroOpBuilder) -> None:
    kind, part = b.take_type(_NUMBERS), b.require("lo", "hi", "wide")
    _, left, right, added = b.operands if b.name == "mad" else [*b.operands, 0]
    bits = kind.bits * (1 + (part == "wide"))
    x, y, z = b.number(left, kind), b.number(right, kind), b.read(added, TYPES[f"b{bits}"])
    if part == "hi":
        if bits == 64:
            high = b.pair("high64", *x, *y, p=[kind.is_signed])
        elif bits == 32:
            high = b.pair("mad_wide", *x, *y, 0, 0, p=[kind.is_signed])[1:]
        else:
            high = [b.value("shr_u", b.value("mad", *x, *y, 0), 16)]
        b.result(_sum(b, "add", high, z), bits)
    elif bits < 64:
        b.result([b.value("mad", *x, *y, *z)], bits)
    else:
        b.result(b.pair("mad_wide" if part == "wide" else "mad64", *x, *y, *z, p=[kind.is_signed]), bits)


@lowers("addc", "subc", "madc")
def _with_carry(b: MicroOpBuilder) -> None:
    """Arithmetic with the carry flag, as in libdevice's sine and cosine. After a subtraction it is the borrow."""
    is_product, name = b.name.startswith("mad"), "sub" if b.name.startswith("sub") else "add"
    kind, flag = b.take_type("s32 u32" if is_product else "s32 u32 s64 u64"), b.slot("carry flag")
    inputs = [b.read(operand, kind) for operand in b.operands[1:]]
    if is_product:
        [x], [y], added = inputs
        halves = b.pair("mad_wide", x, y, 0, 0, p=[kind.is_signed])
        inputs = [[halves[b.require("lo", "hi") == "hi"]], added]
    carry, words = flag if b.name.endswith("c") else 0, []
    for left, right in zip(*inputs, strict=True):
        partial = b.value(name, left, right)
        words.append(whole := b.value(name, partial, carry))
        wrapped = ((left, right), (partial, carry)) if name == "sub" else ((partial, left), (whole, partial))
        carry = b.value("or", *(b.value("compare_u", *pair, p=[LESS]) for pair in wrapped), bits=1)
    if b.take("cc"):
        b.emit("mov", [flag], carry)
    b.result(words, kind.bits)


@lowers("div", "rem")
def _divide(b: MicroOpBuilder) -> None:
    kind, (_, left, right) = b.take_type(_NUMBERS), b.operands
    x, y = (b.widened(b.number(each, kind), kind.is_signed) for each in (left, right))
    b.result(b.pair(f"{b.name}_{_sign(kind)}64", *x, *y)[: 1 + (kind.bits == 64)], kind.bits)


def select(b: MicroOpBuilder, x: list[int], y: list[int], first: int) -> list[int]:
    return [b.value("select", *both, first) for both in zip(x, y, strict=True)]


@lowers("min", "max")
def _extreme(b: MicroOpBuilder) -> None:
    if b.peek_type().count == 2:
        _on_pairs(b)
        return
    kind, (_, left, right) = b.take_type(_NUMBERS), b.operands
    x, y = b.number(left, kind), b.number(right, kind)
    if kind.bits == 64:
        b.result(select(b, x, y, compare(b, kind, x, y, LESS if b.name == "min" else GREATER)), 64)
        return
    value = b.value(f"{b.name}_{_sign(kind)}", *x, *y)
    b.result([b.value("max_s", value, 0) if kind.name == "s32" and b.take("relu") else value], kind.bits)


@lowers("neg", "abs")
def _negate(b: MicroOpBuilder) -> None:
    kind, (_, source) = b.take_type("s16 s32 s64"), b.operands
    x = b.number(source, kind)
    zero = [0] * len(x)
    value = _sum(b, "sub", zero, x)
    b.result(select(b, value, x, compare(b, kind, x, zero, LESS)) if b.name == "abs" else value, kind.bits)


@lowers("and", "or", "xor", "not")
def _logic(b: MicroOpBuilder) -> None:
    kind = b.take_type(f"pred {_BITS}")
    target, left, right = [*b.operands, -1] if b.name == "not" else b.operands
    halves = zip(b.read(left, kind), b.read(right, kind), b.target(target, kind.bits), strict=True)
    for x, y, output in halves:
        b.emit("xor" if b.name == "not" else b.name, [output], x, y, bits=kind.bits)


@lowers("lop3")
def _lop3(b: MicroOpBuilder) -> None:
    b.require("b32")
    _, first, second, third, table = b.operands
    b.result([b.value("lop3", *map(b.word, (first, second, third)), p=[immediate(table)])], 32)


@lowers("shl", "shr")
def _shift(b: MicroOpBuilder) -> None:
    kind, (_, source, count) = b.take_type(_BITS if b.name == "shl" else f"{_BITS} {_NUMBERS}"), b.operands
    name, x, by = b.name if b.name == "shl" else f"shr_{_sign(kind)}", b.number(source, kind), b.word(count)
    b.result(b.pair(f"{name}64", *x, by, 0) if kind.bits == 64 else [b.value(name, *x, by)], kind.bits)


def _bit_count(b: MicroOpBuilder, operand: Operand, clamps: bool) -> int:
    return b.value("min_u", b.word(operand), 32) if clamps else b.value("and", b.word(operand), 31)


@lowers("shf")
def _funnel_shift(b: MicroOpBuilder) -> None:
    b.require("b32")
    name, clamps = b.require("l", "r"), b.require("clamp", "wrap") == "clamp"
    _, low, high, count = b.operands
    b.result([b.value(f"shf_{name}", b.word(low), b.word(high), _bit_count(b, count, clamps))], 32)


@lowers("prmt")
def _permute(b: MicroOpBuilder) -> None:
    b.require("b32")
    _, low, high, picks = b.operands
    b.result([b.value("prmt", *map(b.word, (low, high, picks)))], 32)


@lowers("bfe")
def _extract(b: MicroOpBuilder) -> None:
    kind, (_, source, start, length) = b.take_type("s32 u32 s64 u64"), b.operands
    x, at, size = b.read(source, kind), b.word(start), b.word(length)
    if kind.bits == 64:
        b.result(b.pair("bfe64", *x, at, 0, size, 0, p=[kind.is_signed]), 64)
    else:
        b.result([b.value(f"bfe_{_sign(kind)}", *x, at, size)], 32)


@lowers("bfi")
def _insert(b: MicroOpBuilder) -> None:
    kind, (_, field, into, start, length) = b.take_type("b32 b64"), b.operands
    inputs = *b.read(field, kind), *b.read(into, kind), b.word(start), b.word(length)
    b.result(b.pair("bfi64", *inputs) if kind.bits == 64 else [b.value("bfi", *inputs)], kind.bits)


def _leading_zeros(b: MicroOpBuilder, x: list[int]) -> int:
    low = b.value("clz", x[0])
    return b.value("select", b.value("clz", x[1]), b.value("add", low, 32), x[1]) if x[1:] else low


@lowers("popc", "clz", "brev")
def _count_bits(b: MicroOpBuilder) -> None:
    kind, (_, source) = b.take_type("b32 b64"), b.operands
    x = b.read(source, kind)
    if b.name == "brev":
        b.result([b.value("brev", half) for half in reversed(x)], kind.bits)
    elif b.name == "clz":
        b.result([_leading_zeros(b, x)], 32)
    else:
        counts = [b.value("popc", half) for half in x]
        b.result([b.value("add", *counts)] if x[1:] else counts, 32)


@lowers("bfind")
def _find_bit(b: MicroOpBuilder) -> None:
    kind, (_, source) = b.take_type("s32 u32 s64 u64"), b.operands
    x = b.read(source, kind)
    if kind.is_signed:
        sign = b.value("shr_s", x[-1], 31)
        x = [b.value("xor", half, sign) for half in x]
    zeros = _leading_zeros(b, x)
    found = zeros if b.take("shiftamt") else b.value("sub", kind.bits - 1, zeros)
    b.result([b.value("select", found, -1, b.value("or", x[0], x[-1]))], 32)


@lowers("szext", "bmsk")
def _low_bits(b: MicroOpBuilder) -> None:
    """szext keeps a number's low bits, and bmsk makes a mask."""
    kind = b.take_type("b32" if b.name == "bmsk" else "s32 u32")
    clamps = b.require("clamp", "wrap") == "clamp"
    _, first, second = b.operands
    length = _bit_count(b, second, clamps)
    if b.name == "bmsk":
        b.result([b.value("bfi", -1, 0, _bit_count(b, first, clamps), length)], 32)
    else:
        b.result([b.value(f"bfe_{_sign(kind)}", b.word(first), 0, length)], 32)


@lowers("dp4a", "dp2a")
def _dot_bytes(b: MicroOpBuilder) -> None:
    kinds, (_, left, right, added) = (b.take_type("s32 u32"), b.take_type("s32 u32")), b.operands
    bits, skipped = (8, 0) if b.name == "dp4a" else (16, 16 * (b.require("lo", "hi") == "hi"))
    total = b.word(added)
    for index in range(32 // bits):
        x = b.value(f"bfe_{_sign(kinds[0])}", b.word(left), index * bits, bits)
        y = b.value(f"bfe_{_sign(kinds[1])}", b.word(right), skipped + 8 * index, 8)
        total = b.value("mad", x, y, total)
    b.result([total], 32)


@lowers("selp")
def _choose(b: MicroOpBuilder) -> None:
    kind, (_, first, second, predicate) = b.take_type(f"{_BITS} {_NUMBERS} f32 f64"), b.operands
    b.result(select(b, b.read(first, kind), b.read(second, kind), b.word(predicate, PREDICATE)), kind.bits)


def _special_register(b: MicroOpBuilder, name: str) -> list[int] | None:
    if name.startswith("%lanemask_"):
        relations = {"lt": LESS, "le": LESS | EQUAL, "eq": EQUAL, "ge": EQUAL | GREATER, "gt": GREATER}
        own = b.value("shl", 1, b.word("%laneid"))
        below, wanted = b.value("sub", own, 1), relations[name[-2:]]
        table = 0x0C * bool(wanted & LESS) | 0x30 * bool(wanted & EQUAL) | 0x03 * bool(wanted & GREATER)
        return [b.value("lop3", own, below, 0, p=[table])]
    halves = {"": slice(2), "64": slice(2), "_lo": slice(1), "_hi": slice(1, 2)}
    for clock in "%globaltimer", "%clock":
        if name.startswith(clock) and name[len(clock) :] in halves:
            b.emit("clock", now := b.temporaries(2), kind=MicroOpKind.EFFECT)
            return now[:1] if name == "%clock" else now[halves[name[len(clock) :]]]
    return None


@lowers("mov")
def _move(b: MicroOpBuilder) -> None:
    kind, (target, source) = b.take_type(f"pred {_BITS} {_NUMBERS} f32 f64"), b.operands
    if isinstance(target, list):
        bits, words = kind.bits // len(target), b.read(source, kind)
        for index, each in enumerate(target):
            word, shift = divmod(index * bits, 32)
            b.emit("shr_u", b.target(each, bits), words[word], shift, bits=bits)
    elif isinstance(source, list):
        bits = kind.bits // len(source)
        parts = [b.word(each, TYPES[f"b{bits}"]) for each in source]
        while bits < min(kind.bits, 32):
            parts = [b.value("pack", *both, p=[bits]) for both in zip(parts[::2], parts[1::2], strict=True)]
            bits *= 2
        b.result(parts, kind.bits)
    elif isinstance(source, str) and (special := _special_register(b, source)):
        b.result(special, kind.bits)
    else:
        if isinstance(source, Register) and source.bits != kind.bits:
            raise PtxError(f"it needs a register of {kind.bits} bits to read")
        for value, output in zip(b.read(source, kind), b.target(target, kind.bits), strict=True):
            b.emit("mov", [output], value, flags=Flag.COPY)
