"""Reads an artifact's IR, and brings it up to date. It is data, so it is checked before source is made of it."""

from dataclasses import replace
from typing import Any

from infc.artifact.layout import KERNEL_IR, program_ir
from infc.artifact.reader import REMEDY, Artifact
from infc.artifact.schema.program import Program
from infc.compiler.format4_ir import module_from_calls
from infc.compiler.lowering.kernels import lower
from infc.compiler.planning.program import CompiledProgram, Signature, plan_program
from infc.errors import InfcError
from infc.formats.kv_cache import CACHE_FORMATS
from infc.formats.weights import FORMATS
from infc.ir.graph import HIDDEN, PAGED, STATES, IRError, Module, Op
from infc.ir.ops.base import Trait, has_trait
from infc.ir.parser import parse_module
from infc.ir.verifier import verify
from infc.passes.options import PassOptions
from infc.passes.pipeline import LATE_PASSES

_CHOICES = {
    "by": {"tokens", "positions", "adapters", "sampled"},
    "role": {"keys", "values", HIDDEN},
    "format": {*CACHE_FORMATS, "f32"},
    "dtype": {"f32", *(f"packed.{name}" for name in FORMATS)},
    "axis": {*PAGED, STATES},
}
"""The texts that an attribute may have."""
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
    compiled = plan_program(
        module, Signature(stored.task, (*stored.inputs,), (*stored.outputs,)), stored.model
    )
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
        return name == "buffers" or (name == "shape" and all(isinstance(size, int) for size in value))
    return isinstance(value, int | float)


def _with_weights_of(stored: Program, new: Program) -> Program:
    """The weights stay in their files, so kernels have to read them as what they are."""
    for name, weight in new.weights.items():
        own = stored.weights.get(name)
        if not own or (own.format, own.shape) != (weight.format, weight.shape):
            raise IRError(f"the manifest has no weight {name!r} of that format and shape")
    weights = {name: stored.weights[name] for name in (*new.weights, *stored.weights)}
    return new.model_copy(update={"weights": weights, "borrowed": stored.borrowed})
