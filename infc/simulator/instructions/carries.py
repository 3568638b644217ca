"""Integer arithmetic with the carry flag, which libdevice uses to reduce the arguments of sine and cosine."""

from infc.simulator.instructions.builder import MicroOpBuilder
from infc.simulator.instructions.integers import LESS


def uses_carry(b: MicroOpBuilder) -> bool:
    return b.name in ("addc", "subc", "madc") or (b.name in ("add", "sub", "mad") and "cc" in b.modifiers)


def lower(b: MicroOpBuilder) -> None:
    """After a subtraction, the flag holds the borrow."""
    is_product, name = b.name.startswith("mad"), "sub" if b.name.startswith("sub") else "add"
    kind, flag = b.take_type("s32 u32" if is_product else "s32 u32 s64 u64"), b.slot("carry flag")
    inputs = [b.read(operand, kind) for operand in b.operands[1:]]
    if is_product:
        [x], [y], added = inputs
        halves = b.pair("mad_wide", x, y, b.zero, b.zero, p=[kind.is_signed])
        inputs = [[halves[b.require("lo", "hi") == "hi"]], added]
    carry, words = flag if b.name.endswith("c") else b.zero, []
    for left, right in zip(*inputs, strict=True):
        partial = b.value(name, left, right)
        words.append(whole := b.value(name, partial, carry))
        wrapped = ((left, right), (partial, carry)) if name == "sub" else ((partial, left), (whole, partial))
        carry = b.value("or", *(b.value("compare_u", *pair, p=[LESS]) for pair in wrapped), bits=1)
    if b.take("cc"):
        b.emit("mov", [flag], carry)
    b.result(words, kind.bits)
