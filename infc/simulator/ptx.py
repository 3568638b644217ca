"""Parses a PTX module that holds one kernel."""

import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple


class PtxError(Exception):
    """PTX that is wrong, or that the simulator does not know."""


class Register(NamedTuple):
    name: str
    bits: int
    negated: bool = False


class Label(NamedTuple):
    name: str
    scopes: tuple[int, ...]
    """The braces around the use, the innermost last."""


class Address(NamedTuple):
    base: "Operand"
    offset: int


Operand = Register | Address | Label | int | float | str | list["Operand"]
"""A string names a variable, a parameter or a special register. A list is a vector, or the pair `a|b`."""


class PtxInstruction(NamedTuple):
    line: int
    guard: Register | None
    opcode: str
    operands: list[Operand]


@dataclass(frozen=True)
class Variable:
    space: str
    size: int
    """0 for dynamic shared memory."""
    alignment: int
    data: bytes = b""


@dataclass
class PtxKernel:
    name: str = ""
    parameters: list[str] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    instructions: list[PtxInstruction] = field(default_factory=list)
    labels: dict[tuple[str, int], int] = field(default_factory=dict)
    """By name and scope, the index of the next instruction."""
    branch_tables: dict[str, list[Label]] = field(default_factory=dict)

    def target_of(self, label: Label) -> int:
        for scope in reversed(label.scopes):
            if (label.name, scope) in self.labels:
                return self.labels[label.name, scope]
        raise PtxError(f"there is no label {label.name}")


_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(
    r"""\s*(?:
        (?P<instruction>(?:@(?P<guard>!?\s*[%\w$]+)\s+)?(?P<opcode>[a-z](?:[\w.]|::)*)(?P<operands>\s[^;:]*)?;)
      | (?P<table>[\w$]+):\s*\.branchtargets(?P<targets>[^;]*);
      | (?P<open>\{) | (?P<close>\}) | (?P<label>[\w$]+):
      | (?P<ignored>\.(?:version|loc|file|target|address_size|reqntid|maxntid|maxnreg|minnctapersm)\b[^\n{]*
        |\.pragma[^;]*;)
      | (?:\.visible\s+)?\.entry\s+(?P<entry>[\w$]+)\s*\((?P<parameters>[^)]*)\)
      | \.reg\s*\.(?P<type>\w+)\s+(?P<registers>[^;]+);
      | (?:\.(?:extern|visible|weak)\s+)?\.(?P<space>shared|global|const|local)\s+(?:\.align\s+(?P<align>\d+)\s+)?
        \.[bsuf](?P<bits>\d+)\s+(?P<variable>[\w$]+)(?:\[(?P<count>\d*)\])?\s*(?:=(?P<values>[^;]*))?;
      | (?P<end>\.section\b|\Z)
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_NUMBERED = re.compile(r"(.*?)(\d+)")


def _number(text: str) -> int | float:
    if text[:2] in ("0f", "0F"):
        return int(text[2:], 16)
    if text[:2] in ("0d", "0D"):
        return float(struct.unpack(">d", bytes.fromhex(text[2:]))[0])
    if "." in text:
        return float(text)
    return int(text.rstrip("U"), 8 if re.fullmatch(r"-?0\d+U?", text) else 0)


class _PtxParser:
    def __init__(self) -> None:
        self.kernel = PtxKernel()
        self._scopes: dict[int, dict[str, tuple[int, int]]] = {}
        """The open braces by position, with the bits and the count of each register or range that they declare."""
        self._known: dict[str, Operand] = {}

    def _register(self, name: str) -> Register | None:
        numbered = _NUMBERED.fullmatch(name)
        for depth, declared in reversed(list(enumerate(self._scopes.values()))):
            bits, count = declared.get(name, (0, 0))
            if not bits and numbered:
                bits, count = declared.get(numbered[1] + "<>", (0, 0))
                bits *= int(numbered[2]) < count
            if bits:
                # Blocks side by side may share a register, as none outlives its own.
                return Register(f"{name} {depth}" if depth else name, bits)
        return None

    def _operand(self, text: str) -> Operand:
        if (found := self._known.get(text)) is not None:
            return found
        if text[0] == "{" or "|" in text:
            return [self._operand(each.strip()) for each in re.split("[,|]", text.strip("{}"))]
        if text[0] == "[":
            base, _, offset = text[1:-1].replace(" ", "").partition("+")
            return Address(self._operand(base), int(offset or "0", 0))
        if text[0] == "!" and (predicate := self._register(text[1:].strip())):
            return predicate._replace(negated=True)
        found = _number(text) if text[0] in "-0123456789" else self._register(text) or text
        if len(self._scopes) == 1:
            self._known[text] = found
        return found

    def _instruction(self, match: re.Match[str], line: int) -> None:
        texts, opcode = [each.strip() for each in _OPERAND.findall(match["operands"] or "")], match["opcode"]
        guard = self._operand(match["guard"]) if match["guard"] else None
        if not isinstance(guard, Register | None):
            raise PtxError(f"{match['guard']} is not a register")
        operands: list[Operand] = (
            [Label(text, tuple(self._scopes)) for text in texts]
            if opcode.partition(".")[0] == "bra"
            else [self._operand(text) for text in texts]
        )
        self.kernel.instructions.append(PtxInstruction(line, guard, opcode, operands))

    def _declare_registers(self, kind: str, names: str) -> None:
        bits = 1 if kind == "pred" else 32 if kind.endswith("16x2") else int(kind.lstrip("bsuf"))
        for text in names.split(","):
            name, _, count = text.strip().partition("<")
            self._scopes[max(self._scopes)][name + "<>" * bool(count)] = bits, int(count[:-1] or 0)
            self._known.pop(name, None)
            if count:
                self._known.clear()

    def _declare_variable(self, match: re.Match[str]) -> None:
        size = int(match["bits"]) // 8
        values = re.findall(r"[-\w]+", match["values"] or "")
        data = b"".join((int(_number(text)) % 256**size).to_bytes(size, "little") for text in values)
        count = 1 if match["count"] is None else int(match["count"] or len(values))
        alignment = int(match["align"] or size)
        self.kernel.variables[match["variable"]] = Variable(match["space"], size * count, alignment, data)

    def statement(self, match: re.Match[str], line: int) -> None:
        kernel = self.kernel
        if match["instruction"]:
            self._instruction(match, line)
        elif match["table"]:
            names = match["targets"].replace(",", " ").split()
            kernel.branch_tables[match["table"]] = [Label(name, tuple(self._scopes)) for name in names]
        elif match["open"]:
            self._scopes[match.end()] = {}
        elif match["close"]:
            self._scopes.popitem()
        elif match["label"]:
            kernel.labels[match["label"], max(self._scopes)] = len(kernel.instructions)
        elif match["registers"]:
            self._declare_registers(match["type"], match["registers"])
        elif match["variable"]:
            self._declare_variable(match)
        elif match["entry"]:
            if kernel.name:
                raise PtxError("the module has a second kernel")
            kernel.name = match["entry"]
            kernel.parameters = [each.split()[-1] for each in match["parameters"].split(",") if each.strip()]


def at_line(source: str, line: int) -> str:
    text = " ".join(source.split("\n")[line - 1].split())
    return f"line {line} of its PTX, `{text if len(text) < 140 else text[:137] + '...'}`"


def parse(source: str) -> PtxKernel:
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), source)
    parser, position, line = _PtxParser(), 0, 1
    while (match := _STATEMENT.match(text, position)) and match["end"] is None:
        blank = len(match[0]) - len(match[0].lstrip())
        first_line = line + match[0].count("\n", 0, blank)
        try:
            parser.statement(match, first_line)
        except (PtxError, ValueError, KeyError) as error:
            raise PtxError(f"{error}, at {at_line(source, first_line)}") from None
        position, line = match.end(), line + match[0].count("\n")
    if not match:
        line += text.count("\n", position, len(text) - len(text[position:].lstrip()))
        raise PtxError(f"the simulator does not know the statement at {at_line(source, line)}")
    if not parser.kernel.name:
        raise PtxError("the module has no kernel")
    return parser.kernel
