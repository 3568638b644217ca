"""mma and wgmma, and the instructions that move their fragments."""

import re
from typing import NamedTuple

from infc.simulator.instructions.builder import Flag, MicroOpBuilder, MicroOpKind, immediate, lowers, vector
from infc.simulator.instructions.floats import elements, from_f32, packed, to_f32
from infc.simulator.instructions.memory import SHARED, address_of
from infc.simulator.instructions.types import B64, F16, PREDICATE, TYPES, PtxType
from infc.simulator.ptx import Operand, PtxError

_FACTORS = "f16 bf16 tf32 e4m3 e5m2 e3m2 e2m3 e2m1 s8 u8 s4 u4"


class Summation(NamedTuple):
    """How a tensor core adds products. The sizes are those of MMA-Sim (arXiv:2511.10909)."""

    block: int
    """Products that are aligned together."""
    fraction_bits: int
    total_bits: int = 23


def summation_of(capability: int, bits: int, is_wgmma: bool) -> Summation:
    """For factors of some bits. An instruction is 256 bits deep."""
    if bits == 4:
        return Summation(64, 35)
    if bits == 8 and (capability == 89 or is_wgmma):
        return Summation(32 if is_wgmma else 16, 13, 13)
    if bits == 8 and capability == 90:
        return Summation(16, 25)
    return Summation(128 // bits, 24) if capability < 90 else Summation(256 // bits, 25)


def _element(kind: PtxType, bits: int) -> int:
    """As `unpack` in the core reads it. `bits` is the room that a number has."""
    shift = {"tf32": 13, "e2m1": (bits - 4) // 2}.get(kind.name, 0)
    return shift << 22 | bits << 16 | kind.code


def _take_shape(b: MicroOpBuilder) -> tuple[int, int, int]:
    for modifier in "sync", "aligned":
        b.require(modifier)
    b.converge()
    for modifier in b.modifiers:
        if match := re.fullmatch(r"m(\d+)n(\d+)(?:k(\d+))?", modifier):
            b.take(modifier)
            return int(match[1]), int(match[2]), int(match[3] or 0)
    raise PtxError("it needs a shape")


def _fragment(b: MicroOpBuilder, operand: Operand, count: int) -> list[int]:
    if len(vector(operand)) != count:
        raise PtxError(f"a fragment needs {count} registers")
    return [b.word(each) for each in vector(operand)]


def _product(
    b: MicroOpBuilder,
    totals: tuple[Operand, Operand],
    total_kind: PtxType,
    kinds: tuple[PtxType, PtxType],
    bits: int,
    factors: list[int],
    rest: list[int],
    scales: int = 0,
) -> None:
    """`totals` are the result and what is added, and `factors` four registers of A and then B's."""
    is_wgmma, pairs = b.name == "wgmma", TYPES["f16x2"]
    if not total_kind.is_float == kinds[0].is_float == kinds[1].is_float:
        raise PtxError("it mixes integers with floats")
    if total_kind.is_float:
        block, fraction_bits, total_bits = summation_of(b.capability, bits, is_wgmma)
        how = (10 if total_kind is F16 else total_bits) << 16 | fraction_bits << 8 | block
    else:
        how = bool(b.take("satfinite"))
    targets, count = vector(totals[0]), 2 * (len(factors) - 4)
    if total_kind is F16:
        halves = (x for each in vector(totals[1]) for x in elements(b, each, pairs))
        before, outputs = [to_f32(b, x, F16)[0] for x in halves], b.temporaries(2 * len(targets))
    else:
        before = [b.word(each) for each in vector(totals[1])]
        outputs = [b.target(each, 32)[0] for each in targets]
    if len(before) != count or len(outputs) != count:
        raise PtxError("its accumulator has another size")
    p = [_element(kinds[0], bits), _element(kinds[1], bits), how, scales]
    b.emit("product", outputs, *factors, *before, *rest, p=p, flags=Flag.WGMMA * is_wgmma)
    for index, each in enumerate(targets if total_kind is F16 else ()):
        numbers = [from_f32(b, [slot], F16) for slot in outputs[2 * index : 2 * index + 2]]
        b.assign(b.target(each, 32), packed(b, numbers, pairs))


@lowers("mma")
def _mma(b: MicroOpBuilder) -> None:
    rows, columns, depth = _take_shape(b)
    b.require("row")
    b.require("col")
    family = b.take("kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4")
    total_kind, kinds = b.take_type("f32 f16 s32"), (b.take_type(_FACTORS), b.take_type(_FACTORS))
    b.require(total_kind.name)
    bits = 8 if family.endswith("f8f6f4") else kinds[0].bits
    if (rows, columns) != (16, 8) or depth * bits not in (128, 256):
        raise PtxError("the simulator lacks this shape")
    target, left, right, added, *scaling = b.operands
    halves, scales, rest = depth * bits // 128, 0, [1]
    if family.startswith("kind::mx"):
        b.require("block_scale")
        count = int(b.take("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")[-2:-1] or depth // 32)
        scales = count | 8 * (b.require("ue8m0", "ue4m3") == "ue4m3")
        left_scales, left_picks, right_scales, right_picks = scaling
        for data, picks in (left_scales, left_picks), (right_scales, right_picks):
            byte, thread = vector(picks)
            rest += [*_fragment(b, data, 1), b.word(byte, TYPES["u16"]), b.word(thread, TYPES["u16"])]
    elif scaling:
        raise PtxError("it takes 4 operands")
    # Half the depth is the whole with zeros after.
    factors = [*_fragment(b, left, 2 * halves), 0, 0][:4] + [*_fragment(b, right, halves), 0][:2]
    _product(b, (target, added), total_kind, kinds, bits, factors, rest, scales)


def _wgmma_product(b: MicroOpBuilder) -> None:
    rows, columns, depth = _take_shape(b)
    total_kind, kinds = b.take_type("f32 s32"), (b.take_type(_FACTORS), b.take_type(_FACTORS))
    bits, (totals, left, right, adds, *options) = kinds[0].bits, b.operands
    if rows != 64 or columns % 8 or not 0 < columns <= 256 or depth * bits != 256 or bits < 8:
        raise PtxError("there is no such shape")
    in_shared = not isinstance(left, list)
    if len(options) != 2 * total_kind.is_float + (1 + in_shared) * (bits == 16):
        raise PtxError("it has the wrong number of operands")
    signs, turns = [immediate(each) for each in options[:2]], [0, 0, *map(immediate, options[2:])]

    def fetch(descriptor: Operand, count: int, is_transposed: int, is_left: bool) -> list[int]:
        slots, p = b.temporaries(count), [is_transposed, is_left]
        b.emit("wgmma_operand", slots, *b.read(descriptor, B64), p=p, kind=MicroOpKind.SHARED_LOAD)
        return slots

    held = [] if in_shared else _fragment(b, left, 4)
    factors = held or fetch(left, 4, turns[-2], True)
    if signs and signs[0] != signs[1]:
        sign_bits = sum(1 << bit for bit in range(bits - 1, 32, bits))
        factors = [b.value("xor", each, sign_bits) for each in factors]
    factors = factors + fetch(right, columns // 4, turns[-1], False)
    _product(b, (totals, totals), total_kind, kinds, bits, factors, [b.word(adds, PREDICATE)])
    held = [*_fragment(b, totals, columns // 2), *held]
    b.emit("wgmma_hold", [], *held, p=[columns // 2], kind=MicroOpKind.NOTE, flags=Flag.WGMMA)


@lowers("wgmma")
def _wgmma(b: MicroOpBuilder) -> None:
    if b.capability != 90:
        raise PtxError("only sm_90 has it")
    step = b.require("mma_async", "fence", "commit_group", "wait_group")
    if step == "mma_async":
        _wgmma_product(b)
        return
    b.require("sync")
    b.require("aligned")
    b.converge()
    [left] = b.operands if step == "wait_group" else [*b.operands, 0]
    names = {"fence": "wgmma_fence", "commit_group": "commit_wgmmas", "wait_group": "wait_for_wgmmas"}
    b.effect(names[step], p=[immediate(left)])


@lowers("ldmatrix", "stmatrix", "movmatrix")
def _move_matrices(b: MicroOpBuilder) -> None:
    shape, of_bytes = _take_shape(b), b.require("b16", "b8") == "b8"
    if shape != ({"ldmatrix": (16, 16, 0), "stmatrix": (16, 8, 0)}[b.name] if of_bytes else (8, 8, 0)):
        raise PtxError("the simulator lacks this shape")
    if b.name == "movmatrix":
        b.require("trans")
        b.result([b.value("movmatrix", b.word(b.operands[1]))], 32)
        return
    b.require(*SHARED)
    count = int(b.require("x1", "x2", "x4")[1]) * shape[1] // 8
    is_transposed = bool(b.require("trans") if of_bytes else b.take("trans"))
    matrices, address = b.operands if b.name == "ldmatrix" else reversed(b.operands)
    [at], offset = address_of(b, address, "shared")
    p = [is_transposed, offset, of_bytes]
    if b.name == "stmatrix":
        b.emit(b.name, [], at, *_fragment(b, matrices, count), p=p, kind=MicroOpKind.SHARED_STORE)
        return
    outputs = [b.target(each, 32)[0] for each in vector(matrices)]
    if len(outputs) != count:
        raise PtxError(f"a fragment needs {count} registers")
    at = b.value("mov", at) if at in outputs else at
    b.emit(b.name, outputs, at, p=p, kind=MicroOpKind.SHARED_LOAD)


@lowers("tcgen05")
def _tensor_memory(b: MicroOpBuilder) -> None:
    raise PtxError("the simulator has no tensor memory")
