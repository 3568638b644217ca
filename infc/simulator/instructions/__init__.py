"""The meaning of each PTX instruction, as the core's micro-operations. What is not known here is an error."""

# Each module registers its lowerings when it is imported, and these three import the others.
from infc.simulator.instructions import comparisons, control, tensor_cores  # noqa: F401
from infc.simulator.instructions.builder import FLOAT_LOWERINGS, LOWERINGS, MicroOpBuilder, MicroOpKind
from infc.simulator.ptx import PtxError, PtxInstruction, at_line, parse


def _lower(b: MicroOpBuilder, instruction: PtxInstruction) -> None:
    b.begin(instruction)
    if b.name in ("add", "sub", "mad") and "cc" in b.modifiers:
        lowering = LOWERINGS[f"{b.name}c"]
    elif b.name in FLOAT_LOWERINGS and b.peek_type().is_float:
        lowering = FLOAT_LOWERINGS[b.name]
    elif b.name in LOWERINGS:
        lowering = LOWERINGS[b.name]
    else:
        raise PtxError("the simulator does not know this instruction")
    try:
        lowering(b)
    except (ValueError, KeyError, IndexError):
        raise PtxError("the simulator does not know these operands") from None
    if b.modifiers:
        raise PtxError(f"the simulator does not know .{b.modifiers[0]} here")


def lower(source: str, capability: int) -> MicroOpBuilder:
    """For a card of some architecture, which decides how products are summed."""
    kernel = parse(source)
    b, starts = MicroOpBuilder(kernel, capability), []
    for instruction in *kernel.instructions, PtxInstruction(1, None, "exit", []):
        starts.append(len(b.ops))
        try:
            _lower(b, instruction)
        except PtxError as error:
            raise PtxError(f"{error}, at {at_line(source, instruction.line)}") from None
    for index, op in enumerate(b.ops):
        if op.kind == MicroOpKind.BRANCH:
            b.ops[index] = op._replace(parameters=(starts[op.parameters[0]], *op.parameters[1:]))
    return b
