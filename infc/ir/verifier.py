"""Checks that a module is well formed. It runs after every pass."""

from itertools import pairwise

from infc.ir.graph import Function, IRError, Module, Op, Value, producers
from infc.ir.ops.attention import attention_in
from infc.ir.ops.base import Trait, has_trait, result_type
from infc.ir.printer import print_function


def verify(module: Module) -> None:
    for function in module.functions:
        verify_function(function)
    for before, after in pairwise(module.functions):
        if [value.type for value in before.results] != [value.type for value in after.parameters]:
            raise IRError(f"{after.name} does not take what {before.name} returns")


def verify_function(function: Function) -> None:
    defined: set[Value] = set(function.parameters)

    def fail(op: Op | None, problem: str) -> IRError:
        lines = print_function(function, mark=op).splitlines()
        marked = next((index for index, line in enumerate(lines) if line.endswith("<-- here")), len(lines))
        return IRError(f"in {function.name}: {problem}\n" + "\n".join(lines[max(0, marked - 5) : marked + 2]))

    def check(op: Op, visible: set[Value]) -> None:
        if not visible.issuperset(op.operands):
            raise fail(op, "an operand is not defined before this op")
        if has_trait(op, Trait.GROUP):
            inside = set(op.operands)
            for inner in op.body:
                check(inner, inside)
            if not op.results or not producers(op.body).keys() >= set(op.results):
                raise fail(op, "a group's results must come from its body")
            ends_with_attention = attention_in(op) and op.body[-1].result is op.results[-1]
            if op.kind == "rows_attention" and not ends_with_attention:
                raise fail(op, "this group must end with an attention, which gives its last result")
        else:
            if op.result in defined:
                raise fail(op, "this value is defined twice")
            try:
                expected = result_type(op.kind, op.operands, op.attributes)
            except KeyError as error:
                raise fail(op, f"the attribute {error} is missing") from None
            except IRError as error:
                raise fail(op, str(error)) from None
            if op.result.type != expected:
                raise fail(op, f"the result should be {expected}")
            defined.add(op.result)
        visible.update(op.results)

    outer = set(function.parameters)
    for op in function.ops:
        check(op, outer)
    if not outer.issuperset(function.results):
        raise fail(None, "a result is not defined")
