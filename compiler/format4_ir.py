"""Puts a program's IR together again from its calls and their kernels. Format 4 holds no other IR of a draft."""

from collections.abc import Mapping
from dataclasses import replace

from infc.artifact.schema.program import Block, Program
from infc.compiler.planning.program import is_constant
from infc.ir.graph import Function, Module, Op, Value
from infc.ir.ops.base import make_op
from infc.passes.rewrite import clone


def module_from_calls(program: Program, kernels: Module) -> Module:
    """The reverse of `plan_program`, but for the buffers, which `plan_buffers` names again."""
    by_name = {kernel.name: kernel for kernel in kernels.functions}
    names = "embedding", *(f"layer{index}" for index in range(len(program.layers))), "head"
    functions: list[Function] = []
    given: dict[str, Value] = {}
    for name, block in zip(names, program.blocks, strict=True):
        functions.append(function := _function(name, block, given, program, by_name))
        outputs = zip(block.outputs, function.results, strict=True)
        given = {f"buffer:{output.buffer}": Value(result.type) for output, result in outputs}
    return Module(tuple(functions))


def _function(
    name: str, block: Block, given: Mapping[str, Value], program: Program, kernels: Mapping[str, Function]
) -> Function:
    held, ops = dict(given), []
    for call in block.calls:
        kernel = kernels[call.kernel]
        reads, writes = call.arguments[: len(kernel.parameters)], call.arguments[len(kernel.parameters) :]
        for place, parameter in zip(reads, kernel.parameters, strict=True):
            if place not in held:
                ops.append(declaration := _declaration(place, parameter, program))
                held[place] = declaration.result
        ops.append(op := _called(kernel, [held[place] for place in reads], writes))
        held.update(zip(writes, op.results, strict=True))
    results = tuple(held[f"buffer:{output.buffer}"] for output in block.outputs)
    return Function(name, tuple(given.values()), tuple(ops), results)


def _called(kernel: Function, operands: list[Value], writes: tuple[str, ...]) -> Op:
    """The kernel's op with these operands and new results. Its caches get their names back."""
    [op] = kernel.ops
    places = dict(zip(kernel.results, writes, strict=True))
    named = (
        each.with_attributes(cache=places[each.result].removeprefix("cache:"))
        if "cache" in each.attributes
        else each
        for each in op.body or (op,)
    )
    copies, renamed = clone(named, dict(zip(kernel.parameters, operands, strict=True)))
    if not op.body:
        return copies[0]
    reads, results = (tuple(map(renamed.__getitem__, values)) for values in (op.operands, op.results))
    return replace(op, operands=reads, results=results, body=tuple(copies))


def _declaration(place: str, parameter: Value, program: Program) -> Op:
    (kind, _, name), type = place.partition(":"), parameter.type
    if kind == "cache":
        window = {"window": size} if (size := program.caches[name].window) else {}
        return make_op("cache", cache=name, format=type.dtype, shape=type.shape, axis=type.axis, **window)
    weight = program.weights[name]
    origin = {} if is_constant(weight) else {"tensor": name}
    return make_op("weight", name=name, dtype=type.dtype, shape=type.shape, share=weight.share, **origin)
