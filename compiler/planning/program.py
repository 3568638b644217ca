"""Reads the runtime's `Program`, and the distinct kernels that it calls, off the final IR."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from infc.artifact.schema.caches import CacheSpec
from infc.artifact.schema.program import (
    SAMPLER_OUTPUTS,
    Block,
    BlockKind,
    BoundaryValue,
    BufferSpec,
    ExpertCalls,
    KernelCall,
    ModelInfo,
    Program,
    Task,
    WeightSpec,
)
from infc.ir.graph import SAMPLES, TOKENS, Function, Module, Op, Value, producers, users, walk
from infc.ir.ops.base import OPS, Trait, has_trait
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


def _boundary(value: Value, locations: Mapping[Value, str]) -> BoundaryValue:
    return BoundaryValue(buffer=locations[value].removeprefix("buffer:"), row_bytes=4 * value.type.size)


def _experts(function: Function, locations: Mapping[Value, str]) -> Iterator[ExpertCalls]:
    """The runs of expert matmuls, and the lookups in large tables.

    A run includes the sum over a token's experts, so that less crosses the bus.
    """
    kernels = [op for op in function.ops if not has_trait(op, Trait.DECLARATION)]
    routed = producers(op for op in kernels if any(has_trait(inner, Trait.ROUTED) for inner in op.body))

    def belongs(index: int) -> bool:
        op = kernels[index]
        adds_up = op.kind == "rows" and not routed.keys().isdisjoint(op.operands)
        is_own = op.results[0] in routed or has_trait(op, Trait.READS_FEW_ROWS)
        return is_own or (adds_up and all(value.type.axis == TOKENS for value in op.results))

    for is_run, indices in groupby(range(len(kernels)), belongs):
        first, *others = indices
        end = first + 1 + len(others)
        producer, later = producers(kernels[first:end]), {*users(kernels[end:]), *function.results}
        read = (value for value in users(kernels[first:end]) if value.type.axis and value not in producer)
        if is_run:
            yield ExpertCalls(
                calls=(first, end),
                inputs=tuple(_boundary(value, locations) for value in read),
                outputs=tuple(_boundary(value, locations) for value in producer if value in later),
            )


class _ProgramBuilder:
    """Turns functions into blocks, and collects what they name. Most methods return an argument of a call."""

    def __init__(self, random_weights: bool, folder: str) -> None:
        self.random_weights, self.folder = random_weights, folder
        self.weights: dict[str, WeightSpec] = {}
        self.weight_ops: dict[str, Op] = {}
        self.buffers: dict[str, BufferSpec] = {}
        self.caches: dict[str, CacheSpec] = {}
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
                locations[op.result] = (
                    self.weight(op, function.name) if op.kind == "weight" else self.cache(op)
                )
                continue
            for result, buffer in zip(op.results, op["buffers"], strict=True):
                locations[result] = self.buffer(buffer, result) if buffer else self.cache(producer[result])
            arguments = tuple(locations[value] for value in (*op.operands, *op.results))
            calls.append(KernelCall(kernel=self.kernel(op), arguments=arguments))
        self.live_outputs = [locations[result] for result in function.results]
        outputs = tuple(_boundary(result, locations) for result in function.results)
        return Block(
            kind=kind, calls=tuple(calls), outputs=outputs, experts=tuple(_experts(function, locations))
        )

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
        self.buffers[name] = BufferSpec(
            axis="samples" if value.type.axis == SAMPLES else "tokens", row_bytes=row_bytes
        )
        return "buffer:" + name

    def cache(self, op: Op) -> str:
        self.caches[op["cache"]] = OPS[op.kind].cache_spec(op)
        return "cache:" + op["cache"]

    def kernel(self, op: Op) -> str:
        """Names come from a hash of the op, so no text from a model reaches generated source."""
        body = tuple(
            inner.with_attributes(cache=f"cache{index}") if "cache" in inner.attributes else inner
            for index, inner in enumerate(op.body)
        )
        attributes = {name: value for name, value in op.attributes.items() if name != "buffers"}
        function = Function(
            "kernel", op.operands, (replace(op, attributes=attributes, body=body),), op.results
        )
        digest = hashlib.sha256(print_function(function).encode()).hexdigest()[:8]
        name = f"{OPS[op.kind].kernel_prefix or OPS[op.kind].title or op.kind}_{digest}"
        self.kernels.setdefault(name, replace(function, name=name))
        return name
