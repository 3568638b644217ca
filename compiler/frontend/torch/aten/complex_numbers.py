"""Complex numbers, in which some models write their rotary embedding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from infc.compiler.frontend.builder import IRBuilder, Operand, PartialValue, RuleTable, Shape, UnsupportedOp
from infc.compiler.frontend.torch.aten import views


@dataclass(frozen=True)
class ComplexTensor(PartialValue):
    real: Operand
    imaginary: Operand
    problem = "computes with complex numbers"


RULES = RuleTable()
"""The rules for ops with a complex operand or result."""
rule = RULES.register


@rule("view_as_complex")
def from_pairs(build: IRBuilder, shape: Shape, x: Operand) -> Operand:
    return ComplexTensor(shape, *views.unbind(build, [shape, shape], x, -1))


@rule("view_as_real")
def to_pairs(build: IRBuilder, shape: Shape, x: ComplexTensor) -> Operand:
    return views.stack(build, shape, [x.real, x.imaginary], -1)


@rule("polar")
def polar(build: IRBuilder, shape: Shape, size: Operand, angle: Operand) -> Operand:
    return ComplexTensor(shape, *(build.mul(build.apply(kind, angle), size) for kind in ("cos", "sin")))


@rule("mul")
def multiply(build: IRBuilder, shape: Shape, x: Any, y: Any) -> Operand:
    x, y = (x, y) if isinstance(x, ComplexTensor) else (y, x)
    if not isinstance(x, ComplexTensor) or isinstance(y, complex):
        raise UnsupportedOp(ComplexTensor.problem)
    if not isinstance(y, ComplexTensor):
        return ComplexTensor(shape, build.mul(x.real, y), build.mul(x.imaginary, y))
    real = build.sub(build.mul(x.real, y.real), build.mul(x.imaginary, y.imaginary))
    return ComplexTensor(
        shape, real, build.add(build.mul(x.real, y.imaginary), build.mul(x.imaginary, y.real))
    )


def _on_both_parts(view: Callable[..., Operand]) -> Callable[..., Operand]:
    def apply(
        build: IRBuilder, shape: Shape, x: ComplexTensor, *arguments: object, **options: object
    ) -> Operand:
        return ComplexTensor(shape, *(view(build, shape, part, *arguments) for part in (x.real, x.imaginary)))

    return apply


for _name in ("view", "unsqueeze", "squeeze", "alias", "expand", "slice", "transpose", "permute"):
    RULES[_name] = _on_both_parts(views.RULES[_name])
RULES["_to_copy"] = RULES["view"]
