"""Loads, stores, atomics, asynchronous copies and fences."""

from collections.abc import Iterator

from infc.simulator.instructions.builder import MicroOpBuilder, MicroOpKind, immediate, lowers, vector
from infc.simulator.instructions.conversions import write_integer
from infc.simulator.instructions.integers import EQUAL
from infc.simulator.instructions.types import B32, B64, PREDICATE, PtxType
from infc.simulator.ptx import Address, Operand, PtxError, Register

SHARED = "shared", "shared::cta"
_WINDOWS = {"shared": 1, "local": 2}
"""The upper word of a generic address in these spaces."""
_SCOPES = "cta", "cluster", "gpu", "sys"
_STORED = "b8 u8 s8 b16 u16 s16 b32 u32 s32 f32 b64 u64 s64 f64"
_EVICTIONS = "evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate"
ATOMICS = "add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"
"""The core has the first three again for floats."""


def address_of(b: MicroOpBuilder, operand: Operand, space: str) -> tuple[list[int], int]:
    """The slots and the offset. Shared and local addresses have one word."""
    if not isinstance(operand, Address):
        raise PtxError("it needs an address in brackets")
    slots, offset = b.read(operand.base, B32 if space in _WINDOWS else B64), operand.offset
    if not -(2**31) <= offset < 2**31:
        return b.pair("add64", *b.widened(slots, False), *b.read(offset, B64))[: len(slots)], 0
    return slots, offset


def _take_space(b: MicroOpBuilder, *others: str) -> str:
    space = b.take("global", *SHARED, *others).partition("::")[0]
    return "global" if space == "const" else space


def _in_each_space(b: MicroOpBuilder, operand: Operand, space: str) -> Iterator[tuple[str, list[int], int]]:
    """A generic address may be in any space, so each gets the operations under a guard of its own."""
    if isinstance(operand, Address) and isinstance(operand.base, str) and operand.base in b.kernel.variables:
        space = space or b.kernel.variables[operand.base].space
    slots, offset = address_of(b, operand, space)
    if space:
        yield space, slots, offset
        return
    slots, is_global = [b.value("mov", slot) for slot in slots], 1
    for name, window in _WINDOWS.items():
        with b.only_where(is_here := b.value("compare_u", slots[1], window, p=[EQUAL])):
            yield name, slots[:1], offset
        is_global = b.value("xor", is_global, is_here)
    with b.only_where(is_global):
        yield "global", slots, offset


def _take_hints(b: MicroOpBuilder) -> list[Operand]:
    """Returns the operands, without a cache policy."""
    b.take(*(f"L1::{each}" for each in _EVICTIONS))
    b.take(*(f"L2::{each}" for each in _EVICTIONS))
    b.take("L2::64B", "L2::128B", "L2::256B")
    return b.operands[:-1] if b.take("L2::cache_hint") else b.operands


def _take_order(b: MicroOpBuilder, *orders: str) -> bool:
    b.take(*_SCOPES)
    return b.take("weak", "volatile", "relaxed", *orders) not in ("", "weak")


def _take_vector(b: MicroOpBuilder, operand: Operand, bits: int = 0, space: str = "") -> list[Operand]:
    if len(vector(operand)) != int(b.take("v2", "v4", "v8")[1:] or 1):
        raise PtxError("its vector has another length")
    if bits * len(vector(operand)) > (256 if space == "global" else 128):
        raise PtxError("its vector is too long")
    return vector(operand)


def _load_parameter(b: MicroOpBuilder, kind: PtxType) -> None:
    target, address = b.operands
    if (
        not isinstance(address, Address)
        or address.offset
        or not (isinstance(address.base, Register) or address.base in b.kernel.parameters)
    ):
        raise PtxError("it needs a parameter of the kernel")
    # LLVM turns a choice between two parameters into a choice between their addresses.
    chosen = b.value("mov", b.read(address.base, B64)[0]) if isinstance(address.base, Register) else None
    for index, name in enumerate(b.kernel.parameters):
        halves = [("parameter", 2 * index + half) for half in (0, 1)]
        if chosen is not None:
            with b.only_where(b.value("compare_u", chosen, b.read(name, B64)[0], p=[EQUAL])):
                write_integer(b, target, list(map(b.slot, halves)), kind)
        elif name == address.base:
            write_integer(b, target, list(map(b.slot, halves)), kind)


@lowers("ld", "ldu")
def _load(b: MicroOpBuilder) -> None:
    kind, space = b.take_type(_STORED), _take_space(b, "local", "const", "param", "param::entry")
    if space == "param":
        _load_parameter(b, kind)
        return
    b.waits_for_others |= bool(b.take("sys"))
    is_ordered = _take_order(b, "acquire") | (b.take("ca", "cg", "cs", "lu", "cv") == "cv")
    b.take("nc")
    operand, address = _take_hints(b)
    targets = _take_vector(b, operand, kind.bits, space)
    outputs, staged = [], []
    for each in targets:
        # The address is needed again where the data is unwritten.
        is_address = isinstance(address, Address) and each == address.base
        fits = isinstance(each, Register) and (
            each.bits == kind.bits or (each.bits <= 32 and not kind.is_signed)
        )
        if each == "_" or (fits and not is_address):
            outputs += b.target(each, max(getattr(each, "bits", 0), kind.bits))
        else:
            outputs += (slots := b.target("_", kind.bits))
            staged.append((each, slots))
    for name, slots, offset in _in_each_space(b, address, space):
        how = MicroOpKind.SHARED_LOAD if name == "shared" else MicroOpKind.EFFECT
        p = [min(kind.bits // 8, 4), offset, is_ordered]
        b.emit(f"load_{name}", outputs, *slots, p=p, kind=how)
    for each, slots in staged:
        write_integer(b, each, slots, kind)


@lowers("st")
def _store(b: MicroOpBuilder) -> None:
    kind, space, is_ordered = b.take_type(_STORED), _take_space(b, "local"), _take_order(b, "release")
    b.take("wb", "cg", "cs", "wt")
    address, operand = _take_hints(b)
    values = _take_vector(b, operand, kind.bits, space)
    data = [slot for each in values for slot in b.read(each, kind)]
    for name, slots, offset in _in_each_space(b, address, space):
        how = MicroOpKind.SHARED_STORE if name == "shared" else MicroOpKind.EFFECT
        p = [min(kind.bits // 8, 4), offset, is_ordered]
        b.emit(f"store_{name}", [], *slots, *data, p=p, kind=how)


@lowers("atom", "red")
def _atomic(b: MicroOpBuilder) -> None:
    kind = b.take_type("b16 b32 b64 u32 s32 u64 s64 f32 f64 f16 f16x2 bf16 bf16x2")
    space, name = _take_space(b), b.require(*(ATOMICS[:3] if kind.is_float else ATOMICS))
    _take_order(b, "acquire", "release", "acq_rel")
    if kind.element_bits == 16 and kind.is_float:
        b.require("noftz")
    elif kind.is_float and name != "add":
        raise PtxError(f"it does not take .{kind.name}")
    operands = _take_hints(b)
    target, address, *given = operands if b.name == "atom" else ["_", *operands]
    first, second = given if name == "cas" else [*given, 0]
    values, size = _take_vector(b, first), kind.bits // 8
    function = ATOMICS.index(name) + len(ATOMICS) * kind.is_float
    b.is_ordered |= kind.is_float and name == "add"
    inputs = [
        [*b.widened(b.read(each, kind), False), *b.widened(b.read(second, kind), False)] for each in values
    ]
    olds = [b.temporaries(2) for _ in values]
    for where, slots, offset in _in_each_space(b, address, space):
        for index, (old, arguments) in enumerate(zip(olds, inputs, strict=True)):
            p = [size, offset + index * size, function, kind.code, b.name == "atom"]
            operation = "trap" if where == "local" else f"atomic_{where}"
            b.emit(operation, old, *b.widened(slots, False), *arguments, p=p, kind=MicroOpKind.EFFECT)
    for each, old in zip(vector(target), olds, strict=True) if b.name == "atom" else ():
        b.assign(b.target(each, kind.bits), old[: 1 + (size == 8)], kind.bits)


@lowers("prefetch")
def _prefetch(b: MicroOpBuilder) -> None:
    space, [address] = b.take("global"), b.operands
    b.require("L1", "L2", "L2::evict_last", "L2::evict_normal")
    slots, offset = address_of(b, address, space)
    b.effect("prefetch", *slots, 1, p=[1, offset])


@lowers("cp")
def _copy(b: MicroOpBuilder) -> None:
    b.require("async")
    if b.take("bulk"):
        if "prefetch" not in b.modifiers or "tensor" in b.modifiers:
            raise PtxError("the simulator has no tensor memory accelerator")
        for modifier in "prefetch", "L2", "global":
            b.require(modifier)
        address, size = _take_hints(b)
        slots, offset = address_of(b, address, "global")
        b.effect("prefetch", *slots, b.word(size), p=[16, offset])
        return
    step = b.require("ca", "cg", "commit_group", "wait_group", "wait_all")
    if step in ("commit_group", "wait_all"):
        b.converge()
        b.effect("commit_copies")
    if step in ("wait_group", "wait_all"):
        [left] = b.operands if step == "wait_group" else [0]
        b.effect("wait_for_copies", p=[immediate(left)])
    if step not in ("ca", "cg"):
        return
    b.require(*SHARED)
    b.require("global")
    target, source, size, *rest = _take_hints(b)
    if size not in ((4, 8, 16) if step == "ca" else (16,)):
        raise PtxError(f"it cannot copy {size} bytes")
    [given] = rest or [size]
    is_predicate = isinstance(given, Register) and given.bits == 1
    real = b.value("select", 0, b.word(size), b.word(given, PREDICATE)) if is_predicate else b.word(given)
    (to, to_offset), (origin, offset) = address_of(b, target, "shared"), address_of(b, source, "global")
    b.effect("copy_async", *to, *origin, real, p=[immediate(size), to_offset, offset])


@lowers("cvta")
def _convert_address(b: MicroOpBuilder) -> None:
    b.require("u64")
    is_to_space, space, (_, source) = b.take("to"), _take_space(b, "local", "const"), b.operands
    if not space:
        raise PtxError("it needs a state space")
    low, high = b.read(source, B64)
    b.result([low, high if space == "global" else 0 if is_to_space else _WINDOWS[space]], 64)


@lowers("createpolicy")
def _create_policy(b: MicroOpBuilder) -> None:
    b.require("fractional")
    for _ in range(2):
        b.take(*(f"L2::{each}" for each in _EVICTIONS))
    b.require("b64")
    b.result([0, 0], 64)


@lowers("fence", "membar")
def _fence(b: MicroOpBuilder) -> None:
    if b.take("proxy"):
        b.require("async")
        is_for_shared = b.take("global", *SHARED, "shared::cluster") != "global"
        b.effect("proxy_fence" if is_for_shared else "fence")
        return
    b.take("sc", "acq_rel", "acquire", "release")
    b.require("gl", *_SCOPES)
    b.effect("fence")
