"""Collects a kernel's micro-operations. They work on slots: registers of 32 bits, of which a wider register has two."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum, IntFlag
from typing import NamedTuple

from infc.simulator.instructions.types import B32, PREDICATE, TYPES, PtxType
from infc.simulator.ptx import Operand, PtxError, PtxInstruction, PtxKernel, Register

THREAD_REGISTERS = "%tid.x", "%laneid", "%warpid", "%ctaid.x", "%ctaid.y", "%ctaid.z", "%smid"
LAUNCH_REGISTERS = "%ntid.x", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%nsmid", "%dynamic_smem_size"
_FIXED_REGISTERS = {"%tid.y": 0, "%tid.z": 0, "%ntid.y": 1, "%ntid.z": 1, "WARP_SZ": 32}
SHARED_START = 1024
"""The driver keeps the shared memory below this."""
VARIABLES_AT = 1 << 40
"""The address of the module's own global variables."""


class Slot(int):
    """The number of a slot. As the input of an operation, any other integer stands for a constant."""


class MicroOpKind(IntEnum):
    PURE = 0
    """Computes every lane's outputs from registers alone."""
    SHARED_LOAD = 1
    SHARED_STORE = 2
    """Its first input is the address, and the rest may hold unwritten bytes."""
    EFFECT = 3
    """Acts for the active lanes, whose inputs must not depend on unwritten bytes."""
    NOTE = 4
    """Names registers without reading them."""
    BRANCH = 5
    EXIT = 6
    BARRIER = 7


class Flag(IntFlag):
    STARTS_INSTRUCTION = 1
    NEGATED = 2
    """The guard is."""
    COPY = 4
    WGMMA = 8
    """May touch the accumulators of a running wgmma."""


class MicroOp(NamedTuple):
    name: str
    """The core implements it as `op_NAME`."""
    kind: int
    flags: int
    guard: int
    members: int
    line: int
    keep: int
    parameters: tuple[int, ...]
    outputs: Sequence[int]
    inputs: Sequence[int]


class MicroOpBuilder:
    """Also holds the instruction that is being lowered, whose modifiers must all be taken."""

    def __init__(self, kernel: PtxKernel, capability: int) -> None:
        self.kernel, self.capability = kernel, capability
        self.ops: list[MicroOp] = []
        self.slots: dict[object, int] = {name: Slot(slot) for slot, name in enumerate(THREAD_REGISTERS)}
        self.unset: set[int] = set()
        """Slots of registers that the text reads before it has surely written them."""
        self.is_ordered = self.waits_for_others = False
        """Whether results depend on the order of programs, as a sum of floats by atomics does."""
        self.space_bytes = {"shared": 0, "local": 0, "global": 0}
        self.addresses: dict[str, int] = {}
        for name, variable in sorted(kernel.variables.items(), key=lambda item: not item[1].size):
            space = "global" if variable.space == "const" else variable.space
            start = -(-self.space_bytes[space] // variable.alignment) * variable.alignment
            self.addresses[name] = start + {"shared": SHARED_START, "local": 0, "global": VARIABLES_AT}[space]
            self.space_bytes[space] = start + variable.size
        self._registers: dict[tuple[str, int], list[int]] = {}

    def begin(self, instruction: PtxInstruction) -> None:
        self.name, *self.modifiers = instruction.opcode.split(".")
        self.operands, self._line, self._temporaries = instruction.operands, instruction.line, 0
        self._flags = int(Flag.STARTS_INSTRUCTION)
        self._members = -1
        self.guard, self.negated = -1, False
        if guard := instruction.guard:
            self.guard, self.negated = self.word(guard._replace(negated=False), PREDICATE), guard.negated

    # Modifiers.

    def take(self, *choices: str) -> str:
        """The first modifier that is one of these, or nothing."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def require(self, *choices: str) -> str:
        if not (found := self.take(*choices)):
            raise PtxError(f"it needs {' or '.join('.' + each for each in choices)}")
        return found

    def peek_type(self) -> PtxType:
        if name := next((each for each in self.modifiers if each in TYPES), None):
            return TYPES[name]
        raise PtxError("it has no type that the simulator knows")

    def take_type(self, allowed: str = "") -> PtxType:
        """The first type that is left. `allowed` has names with spaces between."""
        kind = self.peek_type()
        if allowed and kind.name not in allowed.split():
            raise PtxError(f"it does not take .{kind.name}")
        self.modifiers.remove(kind.name)
        return kind

    # Operands.

    def slot(self, key: object) -> int:
        """A key that is an integer is the value of a constant."""
        return self.slots.setdefault(key, Slot(len(self.slots)))

    def _as_slot(self, value: int) -> int:
        return value if isinstance(value, Slot) else self.slot(value % 2**32)

    def temporaries(self, count: int) -> list[int]:
        self._temporaries += count
        return [self.slot((index,)) for index in range(self._temporaries - count, self._temporaries)]

    def _register(self, register: Register, is_written: bool) -> list[int]:
        key = register.name, register.bits
        if key not in self._registers:
            self._registers[key] = [self.slot((*key, half)) for half in range(1 + (register.bits == 64))]
            if not is_written:
                self.unset.update(self._registers[key])
        return self._registers[key]

    def target(self, operand: Operand, bits: int) -> list[int]:
        """The slots that an instruction writes."""
        if operand == "_":
            return self.temporaries(1 + (bits == 64))
        if not isinstance(operand, Register) or operand.bits != bits:
            raise PtxError(f"it needs a declared register of {bits} bits to write")
        return self._register(operand, self.guard < 0)

    def read(self, operand: Operand, kind: PtxType) -> list[int]:
        """A wider register gives its low bits."""
        words = 1 + (kind.bits == 64)
        if isinstance(operand, Register) and operand.bits >= kind.bits:
            slots = self._register(operand, False)[:words]
            if operand.negated:
                return [self.value("xor", slots[0], 1)]
            is_cut = kind.bits < min(operand.bits, 32)
            return [self.value("mov", slots[0], bits=kind.bits)] if is_cut else slots
        if isinstance(operand, str):
            if operand in THREAD_REGISTERS or operand in LAUNCH_REGISTERS:
                return [self.slot(operand), 0][:words]
            if operand in self.kernel.parameters:
                return self.read(8 * self.kernel.parameters.index(operand), kind)
            if operand not in self.addresses and operand not in _FIXED_REGISTERS:
                raise PtxError(f"{operand} is not declared")
            operand = (_FIXED_REGISTERS | self.addresses)[operand]
        if isinstance(operand, float) and kind.name in ("f32", "f64", "b64"):
            operand = int.from_bytes(struct.pack("<f" if kind.bits == 32 else "<d", operand), "little")
        if not isinstance(operand, int):
            raise PtxError(f"an operand is not a .{kind.name}")
        operand = bool(operand) if kind is PREDICATE else operand % 2**kind.bits
        return [self._as_slot(operand >> 32 * half) for half in range(words)]

    def word(self, operand: Operand, kind: PtxType = B32) -> int:
        [slot] = self.read(operand, kind)
        return slot

    def number(self, operand: Operand, kind: PtxType) -> list[int]:
        """With the sign of a narrow integer spread over its word."""
        slots = self.read(operand, kind)
        return [self.value("extend", *slots, p=[kind.bits])] if kind.is_signed and kind.bits < 32 else slots

    def widened(self, slots: list[int], is_signed: bool) -> list[int]:
        if len(slots) == 2:
            return slots
        return [slots[0], self.value("shr_s", slots[0], 31) if is_signed else 0]

    # Operations.

    def converge(self, members: int = -1) -> None:
        """These lanes, or the whole warp, must reach the instruction together. Call it before `emit`."""
        self._members = self._as_slot(members)

    @contextmanager
    def only_where(self, predicate: int) -> Iterator[None]:
        """Narrows the instruction's guard."""
        outer = self.guard, self.negated
        if self.guard >= 0:
            self.guard, self.negated = -1, False
            predicate = self.value("lop3", predicate, outer[0], 0, p=[0x10 if outer[1] else 0x40], bits=1)
        self.guard = predicate
        yield
        self.guard, self.negated = outer

    def emit(
        self,
        name: str,
        outputs: Sequence[int],
        *inputs: int,
        p: Sequence[int] = (),
        bits: int = 32,
        kind: MicroOpKind = MicroOpKind.PURE,
        flags: int = 0,
    ) -> None:
        """`p` are the operation's own parameters, and `bits` the width of its result."""
        flags = int(flags) | self._flags | self.negated * Flag.NEGATED.value
        keep, parameters = (1 << min(bits, 32)) - 1, (*p, 0, 0, 0, 0, 0)[:5]
        state, slots = (self.guard, self._members, self._line), list(map(self._as_slot, inputs))
        self.ops.append(MicroOp(name, kind, flags, *state, keep, parameters, outputs, slots))
        self._flags, self._members = 0, -1

    def effect(self, name: str, *inputs: int, p: Sequence[int] = ()) -> None:
        self.emit(name, [], *inputs, p=p, kind=MicroOpKind.EFFECT)

    def value(self, name: str, *inputs: int, p: Sequence[int] = (), bits: int = 32) -> int:
        self.emit(name, outputs := self.temporaries(1), *inputs, p=p, bits=bits)
        return outputs[0]

    def pair(self, name: str, *inputs: int, p: Sequence[int] = ()) -> list[int]:
        self.emit(name, outputs := self.temporaries(2), *inputs, p=p)
        return outputs

    def assign(self, outputs: Sequence[int], values: Sequence[int], bits: int = 32) -> None:
        """Where the last operation has just made the values, it writes the outputs instead."""
        last, values = None if self._flags else self.ops[-1], list(map(self._as_slot, values))
        made_them = last and last.outputs == values and len(values) == len(outputs)
        if last and made_them and last.kind == MicroOpKind.PURE and last.guard == self.guard:
            self.ops[-1] = last._replace(outputs=outputs, keep=last.keep & (1 << min(bits, 32)) - 1)
            return
        for output, value in zip(outputs, values, strict=True):
            self.emit("mov", [output], value, bits=bits)

    def result(self, values: Sequence[int], bits: int) -> None:
        """Writes the instruction's first operand."""
        self.assign(self.target(self.operands[0], bits), values, bits)


Lowering = Callable[[MicroOpBuilder], None]
LOWERINGS: dict[str, Lowering] = {}
FLOAT_LOWERINGS: dict[str, Lowering] = {}
"""They come first for an instruction whose type is a float."""


def lowers(*names: str, table: dict[str, Lowering] = LOWERINGS) -> Callable[[Lowering], None]:
    """A decorator that registers the lowering of some instructions."""
    return lambda lowering: table.update(dict.fromkeys(names, lowering))


def vector(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def immediate(operand: Operand) -> int:
    if not isinstance(operand, int):
        raise PtxError("an operand must be a whole number")
    return operand
