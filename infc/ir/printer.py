"""The IR's text form, which `parser` reads back."""

import json
from collections.abc import Iterator

from infc.ir.graph import Attributes, Function, Module, Op, Value


def print_module(module: Module) -> str:
    return "\n".join(print_function(function) for function in module.functions)


def print_function(function: Function, mark: Op | None = None) -> str:
    """Values are numbered in order of appearance. The line of `mark` gets an arrow."""
    numbers: dict[Value, int] = {}

    def names(values: tuple[Value, ...]) -> str:
        return ", ".join(f"%{numbers.setdefault(value, len(numbers))}" for value in values)

    def lines(op: Op, indent: str) -> Iterator[str]:
        arrow = "  // <-- here" if op is mark else ""
        if op.body:
            body = [line for inner in op.body for line in lines(inner, indent + "  ")]
            yield f"{indent}{names(op.results)} = {op.kind}{_attributes(op.attributes)} {{{arrow}"
            yield from body
            yield indent + "}"
        else:
            call = f"{op.kind}({names(op.operands)}){_attributes(op.attributes)}"
            yield f"{indent}{names(op.results)} = {call} : {op.result.type}{arrow}"

    parameters = ", ".join(f"{names((value,))}: {value.type}" for value in function.parameters)
    text = [f"func {function.name}({parameters}){_attributes(function.attributes)} {{"]
    text += [line for op in function.ops for line in lines(op, "  ")]
    return "\n".join([*text, f"  return {names(function.results)}", "}", ""])


def _attributes(attributes: Attributes) -> str:
    pairs = ", ".join(
        f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in attributes.items()
    )
    return f" <{pairs}>" if pairs else ""
