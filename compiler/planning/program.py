"""Reads the runtime's `Program`, and the distinct kernels that it calls, off the final IR."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from infc.artifact.schema.caches import CacheSpec
from infc.artifact.schema.program import (
    SAMPLER_OUTPUTS,
    Block,
    BlockKind,
    BoundaryValue,
    BufferSpec,
    KernelCall,
    MailboxSpec,
    ModelInfo,
    PlacesSpec,
    Program,
    RowAxis,
    Task,
    WeightSpec,
)
from infc.ir.graph import SAMPLES, Function, Module, Op, Value, producers, walk
from infc.ir.ops.base import OPS, Trait, has_trait
from infc.ir.ops.matmul import matrix_of
from infc.ir.printer import print_function

CONSTANTS = "constants"
"""The weight file of what the model's code computes."""


@dataclass(frozen=True)
class Signature:
    """A program's task, and names for the parameters of its first function and the results of its last."""

    task: Task = "generate"
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = SAMPLER_OUTPUTS


@dataclass(frozen=True)
class CompiledProgram:
    """A program that has been through the passes, and has no stages yet."""

    module: Module
    program: Program
    kernels: Module
    """One function for each kernel. Layers that compute the same thing share one."""
    weight_ops: dict[str, Op]


def is_constant(weight: WeightSpec) -> bool:
    return str(weight.file).endswith(f"/{CONSTANTS}.safetensors")


def plan_program(
    module: Module,
    signature: Signature,
    model: ModelInfo,
    folder: str = "weights",
    random_weights: bool = False,
) -> CompiledProgram:
    """`folder` is where in the artifact the weights will lie. The vocabulary is taken from the logits."""
    builder = _ProgramBuilder(random_weights, folder)
    inputs = builder.inputs(module.functions[0].parameters)
    kinds: list[BlockKind] = ["layer"] * len(module.functions)
    if signature.task != "encode":
        kinds[0], kinds[-1] = "embedding", "head"
        model = model.model_copy(update={"vocabulary": module.functions[-1].results[1].type.size})
    blocks = tuple(map(builder.block, module.functions, kinds))
    program = Program(
        task=signature.task,
        model=model,
        inputs=dict(zip(signature.inputs, inputs, strict=True)),
        blocks=blocks,
        outputs=dict(zip(signature.outputs, blocks[-1].outputs, strict=True)),
        weights=builder.weights,
        buffers=builder.buffers,
        caches=builder.caches,
        stages=(),
    )
    return CompiledProgram(module, program, Module(tuple(builder.kernels.values())), builder.weight_ops)


def plan_shard(module: Module, whole: Program) -> CompiledProgram:
    """The same for what one device runs of a program. Its weights lie in that program's files."""
    builder = _ProgramBuilder(random_weights=False, folder="weights")
    blocks = tuple(map(builder.block, module.functions, (block.kind for block in whole.blocks)))
    weights = {}
    for name, op in builder.weight_ops.items():
        own = {"shape": op["shape"], "whole": op["whole"], "cut": op["cut"]} if "cut" in op.attributes else {}
        weights[name] = whole.weights[own.get("whole", name)].model_copy(update=own)
    parts = {name: getattr(builder, name) for name in ("buffers", "caches", "mailboxes", "places")}
    parts["model"] = whole.model.model_copy(update={"name": ""})
    outputs = dict(zip(whole.outputs, blocks[-1].outputs, strict=False))
    program = whole.model_copy(
        update={"blocks": blocks, "outputs": outputs, "weights": weights, "stages": (), **parts}
    )
    return CompiledProgram(module, program, Module(tuple(builder.kernels.values())), builder.weight_ops)


def _boundary(value: Value, locations: Mapping[Value, str]) -> BoundaryValue:
    return BoundaryValue(buffer=locations[value].removeprefix("buffer:"), row_bytes=4 * value.type.size)


def _without(op: Op, attribute: str) -> Op:
    return replace(op, attributes={name: value for name, value in op.attributes.items() if name != attribute})


def _row_axis(value: Value) -> RowAxis:
    return "samples" if value.type.axis == SAMPLES else "tokens"


class _ProgramBuilder:
    """Turns functions into blocks, and collects what they name. Most methods return an argument of a call."""

    def __init__(self, random_weights: bool, folder: str) -> None:
        self.random_weights, self.folder = random_weights, folder
        self.weights: dict[str, WeightSpec] = {}
        self.weight_ops: dict[str, Op] = {}
        self.buffers: dict[str, BufferSpec] = {}
        self.caches: dict[str, CacheSpec] = {}
        self.mailboxes: dict[str, MailboxSpec] = {}
        self.places: dict[str, PlacesSpec] = {}
        self.kernels: dict[str, Function] = {}
        self.live_outputs: list[str] = []

    def inputs(self, parameters: Sequence[Value]) -> list[BoundaryValue]:
        """Gives each parameter of the first function a buffer of its own."""
        locations = {value: self.buffer(f"input.{index}", value) for index, value in enumerate(parameters)}
        self.live_outputs = list(locations.values())
        return [_boundary(value, locations) for value in parameters]

    def block(self, function: Function, kind: BlockKind) -> Block:
        locations = dict(zip(function.parameters, self.live_outputs, strict=True))
        producer, calls = producers(walk(function.ops)), []
        for op in function.ops:
            if has_trait(op, Trait.DECLARATION):
                locations[op.result] = self.declared(op, function.name)
                continue
            for result, buffer in zip(op.results, op["buffers"], strict=True):
                locations[result] = self.buffer(buffer, result) if buffer else self.cache(producer[result])
            arguments = tuple(locations[value] for value in (*op.operands, *op.results))
            calls.append(KernelCall(kernel=self.kernel(op), arguments=arguments))
        for op in (op for op in walk(function.ops) if has_trait(op, Trait.ROUTED)):
            if (name := producer[matrix_of(op)]["name"]) in self.weights:
                self.weights[name] = self.weights[name].model_copy(update={"is_routed": True})
        self.live_outputs = [locations[result] for result in function.results]
        outputs = tuple(_boundary(result, locations) for result in function.results)
        return Block(kind=kind, calls=tuple(calls), outputs=outputs)

    def declared(self, op: Op, block: str) -> str:
        if op.kind in ("weight", "cache"):
            return self.weight(op, block) if op.kind == "weight" else self.cache(op)
        name, type = op.attributes.get("name", ""), op.result.type
        if op.kind == "mailbox":
            ends = {key: op[key] for key in ("source", "target", "for_experts")}
            self.mailboxes[name] = MailboxSpec(axis=_row_axis(op.result), row_bytes=4 * type.size, **ends)
        elif op.kind == "places":
            choices = op.attributes.get("choices")
            self.places[name] = PlacesSpec(experts=type.size, held=op["held"], choices=choices)
        return f"{op.kind}:{name}"

    def weight(self, op: Op, block: str) -> str:
        type, name = op.result.type, op["name"]
        assert name not in self.weights or self.weights[name].format == type.weight_format, name
        random = self.random_weights and "tensor" in op.attributes
        stem = block if "tensor" in op.attributes else CONSTANTS
        file = None if random else f"{self.folder}/{stem}.safetensors"
        usage = {key: op[key] for key in ("share", "is_mapped") if key in op.attributes}
        self.weights.setdefault(
            name, WeightSpec(format=type.weight_format, shape=type.shape, file=file, **usage)
        )
        self.weight_ops.setdefault(name, op)
        return "weight:" + name

    def buffer(self, name: str, value: Value) -> str:
        row_bytes = max(4 * value.type.size, self.buffers[name].row_bytes if name in self.buffers else 0)
        self.buffers[name] = BufferSpec(axis=_row_axis(value), row_bytes=row_bytes)
        return "buffer:" + name

    def cache(self, op: Op) -> str:
        self.caches[op["cache"]] = OPS[op.kind].cache_spec(op)
        return "cache:" + op["cache"]

    def kernel(self, op: Op) -> str:
        """Names come from a hash of the op, so no text from a model reaches generated source."""
        body = tuple(
            _without(inner.with_attributes(cache=f"cache{index}"), "cut")
            if "cache" in inner.attributes
            else inner
            for index, inner in enumerate(op.body)
        )
        function = Function("kernel", op.operands, (replace(_without(op, "buffers"), body=body),), op.results)
        digest = hashlib.sha256(print_function(function).encode()).hexdigest()[:8]
        name = f"{OPS[op.kind].kernel_prefix or OPS[op.kind].title or op.kind}_{digest}"
        self.kernels.setdefault(name, replace(function, name=name))
        return name
