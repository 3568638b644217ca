"""Reads a cubin's machine code (SASS) with the disassembler that Triton bundles."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

_LINE = re.compile(r"^([\w.$]+):|^\s+/\*(\w+)\*/\s+(?:(@!?U?P\w+)\s+)?([\w.]+) *([^;]*?) *;", re.MULTILINE)
_TARGET = re.compile(r"`\(([\w.$]+)\)")
_REGISTER = re.compile(r"\b(U?R)(\d+)")
_RESULT = re.compile(r"(?:U?P\w, )*((?:U?R\d+|U?RZ)(?:, |$))")
"""It comes first, or after the predicates that are set. A store begins with an address."""
_NO_RESULT = re.compile(r".*SETP|BAR|BRXU?|JMXU?|CALL|RET|FCHK|NANOSLEEP|WARPSYNC|R2P|UR2UP|U?PLOP3")
_WGMMA = re.compile(r"\wGMMA\S*?\.64x(\d+)x\d+(\.F16\b)?")
_WIDTHS = {
    8: re.compile(r"\.256"),
    4: re.compile(r"\.128|^LDSM\S*\.4|^[HIQO]MMA"),
    2: re.compile(r"^(?!U?SHF)\S*\.[FSU]?64|WIDE|^LDSM\S*\.2|^CS2U?R$|^D(ADD|MUL|FMA)|^LEPC"),
}


def _registers(first: str, count: int) -> frozenset[str]:
    named = _REGISTER.match(first)
    return frozenset(f"{named[1]}{int(named[2]) + index}" for index in range(count if named else 0) if named)


@dataclass(frozen=True)
class SassInstruction:
    address: int
    guard: str
    """The predicate that it runs under, such as @!P0, if any."""
    name: str
    """With its modifiers: LDG.E.128."""
    operands: str

    @property
    def operation(self) -> str:
        return self.name.partition(".")[0]

    @property
    def is_wgmma(self) -> bool:
        return "GMMA" in self.operation

    @cached_property
    def _result(self) -> re.Match[str] | None:
        return None if _NO_RESULT.fullmatch(self.operation) else _RESULT.match(self.operands)

    @cached_property
    def written(self) -> frozenset[str]:
        """Every register of its result, such as R8 and R9."""
        if not self._result:
            return frozenset()
        if not self.is_wgmma:
            width = next((width for width, names in _WIDTHS.items() if names.search(self.name)), 1)
            return _registers(self._result[1], width)
        if not (shape := _WGMMA.match(self.name)):
            raise ValueError(f"unknown form of wgmma: {self}")
        # 128 threads share 64 rows of sums, and a register holds two if they are fp16.
        return _registers(self._result[1], int(shape[1]) // (4 if shape[2] else 2))

    @cached_property
    def read(self) -> frozenset[str]:
        """The first register of each input. Of a wgmma, its whole left operand and its descriptors."""
        inputs = self.operands[self._result.end() if self._result else 0 :].split(", ")
        if self.is_wgmma:
            # A descriptor is two registers. The left operand's comes first, and is unused if that is in registers.
            [pair] = (each.removeprefix("gdesc[") for each in inputs if each.startswith("gdesc["))
            left = _registers(inputs[0], 4)
            return left | _registers(pair, 4) - _registers(pair, 2 if left else 0)
        return frozenset(kind + number for kind, number in _REGISTER.findall(" ".join(inputs)))

    def __str__(self) -> str:
        return f"{self.name} {self.operands} at {self.address:#x}"


@dataclass(frozen=True)
class SassCode:
    """A kernel's instructions, and the control flow between them."""

    instructions: Sequence[SassInstruction]
    labels: Mapping[str, int]
    """The index of the instruction that follows each."""

    def target(self, index: int) -> int | None:
        named = _TARGET.search(self.instructions[index].operands)
        return self.labels.get(named[1]) if named else None

    @cached_property
    def successors(self) -> list[list[int]]:
        """For each instruction, all that may run next. Where a register decides, that is every possible one."""
        returns = [index + 1 for index, each in enumerate(self.instructions) if each.operation == "CALL"]
        every = []
        for index, each in enumerate(self.instructions):
            target = self.target(index)
            match each.operation:
                case "EXIT":
                    places = []
                case "RET":
                    places = returns
                case "BRA" | "JMP" | "CALL" if target is not None:
                    places = [target]
                case "BRA" | "JMP" | "CALL" | "BRX" | "BRXU" | "JMX" | "JMXU":
                    places = list(self.labels.values())
                case "WARPSYNC" if target is not None:
                    places = [target, index + 1]
                case _:
                    places = [index + 1]
            # A branch's condition may also be its first operand, or that the warp has diverged.
            if each.guard or re.match(r"!?U?P\w\b", each.operands) or re.search(r"\.(DIV|CONV)", each.name):
                places = [*places, index + 1]
            every.append(sorted({place for place in places if place < len(self.instructions)}))
        return every

    def reached(
        self, starts: Iterable[int], stops: Callable[[SassInstruction], bool]
    ) -> list[SassInstruction]:
        """All that may run after one of `starts`, before an instruction that `stops` accepts is sure to have run."""
        seen: set[int] = set()
        todo = list(starts)
        while todo:
            for index in set(self.successors[todo.pop()]) - seen:
                seen.add(index)
                if self.instructions[index].guard or not stops(self.instructions[index]):
                    todo.append(index)
        return [self.instructions[index] for index in sorted(seen)]


def disassemble(cubin: bytes) -> str:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def parse(listing: str) -> SassCode:
    instructions: list[SassInstruction] = []
    labels = {}
    for label, address, guard, name, operands in _LINE.findall(listing):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(SassInstruction(int(address, 16), guard, name, operands))
    if not instructions:
        raise ValueError("nvdisasm listed no instructions")
    return SassCode(instructions, labels)
