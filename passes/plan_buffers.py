"""The pass that assigns memory to the values between kernels."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from infc.ir.graph import PAGED, Function, Module, Value, users
from infc.ir.ops.base import Trait, has_trait
from infc.passes.options import PassOptions


def plan_buffers(module: Module, options: PassOptions, fixed: Mapping[Value, str] | None = None) -> Module:
    """Name the buffer of every kernel's results. A buffer is reused once its value is dead.

        %4 = linear { ... }              =>   %4 = linear <buffers=["T.0"]> { ... }

    Functions hand their results on through two alternating buffers, so any layer can start a stage.
    A value that is only passed on stays where it is. A result that is a cache has no buffer.
    `fixed` names the buffers of some values.
    """
    functions, held = [], list[str]()
    for index, function in enumerate(module.functions):
        handed_on = dict(zip(function.parameters, held, strict=False))
        for place, value in enumerate(function.results):
            # A value that was passed on for some layers may still be in the buffer whose turn it is.
            names = (
                f"{value.type.axis}.boundary{(index + turn) % 2}.{place + turn // 2}" for turn in count()
            )
            handed_on.setdefault(value, next(name for name in names if name not in handed_on.values()))
        functions.append(_plan(function, handed_on | dict(fixed or {})))
        held = [handed_on[value] for value in function.results]
    return replace(module, functions=tuple(functions))


def _plan(function: Function, handed_on: dict[Value, str]) -> Function:
    last_user = {value: ops[-1] for value, ops in users(function.ops).items()}
    live: dict[Value, str] = {}

    def buffer_for(value: Value) -> str | None:
        if value.type.axis in PAGED:
            return None
        if value in handed_on:
            return handed_on[value]
        names = (f"{value.type.axis}.{number}" for number in count())
        live[value] = next(name for name in names if name not in live.values())
        return live[value]

    ops = []
    for op in function.ops:
        is_kernel = not has_trait(op, Trait.DECLARATION)
        ops.append(op.with_attributes(buffers=tuple(map(buffer_for, op.results))) if is_kernel else op)
        for value in (*op.operands, *op.results):
            if last_user.get(value, op) is op:
                live.pop(value, None)
    return replace(function, ops=tuple(ops))
