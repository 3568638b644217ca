"""The meaning of each PTX instruction, as the core's micro-operations. What is not known here is an error."""

from infc.simulator.instructions import (
    carries,
    comparisons,
    control,
    conversions,
    floats,
    integers,
    memory,
    tensor_cores,
)
from infc.simulator.instructions.builder import MicroOpBuilder, MicroOpKind
from infc.simulator.ptx import PtxError, PtxInstruction, at_line, parse

_LOWERINGS = {
    name: lowering
    for module in (integers, comparisons, conversions, memory, control, tensor_cores)
    for name, lowering in module.LOWERINGS.items()
}


def _lower(b: MicroOpBuilder, instruction: PtxInstruction) -> None:
    b.begin(instruction)
    is_float = b.name in floats.LOWERINGS and b.peek_type().format
    named = (floats.LOWERINGS if is_float else _LOWERINGS).get(b.name)
    if not (lowering := carries.lower if carries.uses_carry(b) else named):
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
