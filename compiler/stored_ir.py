"""Reads an artifact's IR, and brings it up to date. It is data, so it is checked before source is made of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from infc.artifact.layout import KERNEL_IR, program_ir
from infc.artifact.reader import REMEDY, Artifact
from infc.artifact.schema.program import Block, Program
from infc.compiler.lowering.kernels import lower
from infc.compiler.planning.program import CompiledProgram, Signature, is_constant, plan_program
from infc.errors import InfcError
from infc.formats.kv_cache import CACHE_FORMATS
from infc.formats.weights import FORMATS
from infc.ir.graph import HIDDEN, PAGED, STATES, Function, IRError, Module, Op, Value
from infc.ir.ops.base import Trait, has_trait, make_op
from infc.ir.parser import parse_module
from infc.ir.verifier import verify
from infc.passes.options import PassOptions
from infc.passes.pipeline import LATE_PASSES
from infc.passes.rewrite import clone

_CHOICES = {
    "by": {"tokens", "positions", "adapters", "sampled"},
    "role": {"keys", "values", "index", HIDDEN},
    "format": {*CACHE_FORMATS, "f32"},
    "dtype": {"f32", *(f"packed.{name}" for name in FORMATS)},
    "axis": {*PAGED, STATES},
}
"""The texts that an attribute may have."""
_INTEGERS = "shape", "multipliers", "lengths", "sizes", "offsets"
"""They are tuples of integers."""
_NAMES = "name", "tensor", "cache"
"""They may be any text. They name memory in the manifest, and a kernel's pointers are only numbered."""


def stored_programs(artifact: Artifact) -> dict[str, CompiledProgram]:
    """Every program of an artifact, as a build of this release would have compiled it."""
    programs = {}
    for name, program in artifact.manifest.programs.items():
        try:
            programs[name] = _recompile(artifact, name, program)
        except (IRError, LookupError, TypeError, ValueError, AssertionError, RecursionError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise InfcError(
                f"{artifact.path} is damaged: the IR of its {name!r} is not valid ({cause}). {REMEDY}"
            ) from None
    return programs


def _recompile(artifact: Artifact, name: str, stored: Program) -> CompiledProgram:
    if stored.task == "draft" and artifact.manifest.format_version == 4:
        module = module_from_calls(stored, _read(artifact, KERNEL_IR))
    else:
        module = _read(artifact, program_ir(name))
    verify(module)
    for transform in LATE_PASSES:
        verify(module := transform(module, PassOptions(stored.model.max_context)))
    signature = Signature(stored.task, tuple(stored.inputs), tuple(stored.outputs))
    compiled = plan_program(module, signature, stored.model)
    new = _with_weights_of(stored, compiled.program)
    if (len(new.blocks), new.caches, new.model) != (len(stored.blocks), stored.caches, stored.model):
        raise IRError("its layers, caches or vocabulary are not the manifest's")
    for kernel in compiled.kernels.functions:
        lower(kernel, stored.model.max_context)
    return replace(compiled, program=new)


def _read(artifact: Artifact, file: str) -> Module:
    module = parse_module(artifact.read(file).decode())
    for function in module.functions:
        for op in function.ops:
            _check(op)
            for inner in op.body:
                if inner.body or has_trait(inner, Trait.DECLARATION):
                    raise IRError(f"a kernel cannot hold a {inner.kind}")
                _check(inner)
    return module


def _check(op: Op) -> None:
    """The verifier knows every kind of op, and the types. This leaves no attribute that could be taken for code."""
    if bool(op.body) != has_trait(op, Trait.GROUP):
        raise IRError(f"only a group has a body, and every group has one, unlike this {op.kind}")
    for name, value in op.attributes.items():
        if not _is_allowed(name, value):
            raise IRError(f"{op.kind} has {name[:40]!r} = {value!r}")


def _is_allowed(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return name in _NAMES or value in _CHOICES.get(name, ())
    if isinstance(value, tuple):
        # Buffers are planned again.
        return name == "buffers" or (name in _INTEGERS and all(isinstance(size, int) for size in value))
    return isinstance(value, int | float)


def _with_weights_of(stored: Program, new: Program) -> Program:
    """The weights stay in their files, so kernels have to read them as what they are."""
    for name, weight in new.weights.items():
        own = stored.weights.get(name)
        if not own or (own.format, own.shape) != (weight.format, weight.shape):
            raise IRError(f"the manifest has no weight {name!r} of that format and shape")
    weights = {name: stored.weights[name] for name in (*new.weights, *stored.weights)}
    # Format 4 does not mark the stacks of experts.
    weights |= {
        name: weights[name].model_copy(update={"is_routed": each.is_routed})
        for name, each in new.weights.items()
    }
    return new.model_copy(update={"weights": weights, "borrowed": stored.borrowed})


def module_from_calls(program: Program, kernels: Module) -> Module:
    """Reverses `plan_program`, but for the buffers. Format 4 holds no other IR of a draft than its kernels."""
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
