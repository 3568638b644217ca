"""The passes that simplify a traced model."""

from itertools import count

import numpy as np

from infc.artifact.step import Chunk, Step
from infc.errors import InfcError
from infc.ir.evaluator import Evaluator
from infc.ir.graph import Function, Module, Op, Type, Value, users
from infc.ir.ops.base import Trait, has_trait, make_op
from infc.passes.options import PassOptions
from infc.passes.rewrite import Rewriter, backward_slice, forward_slice, rewrite


def canonicalize(module: Module, options: PassOptions) -> Module:
    """Drop dead ops, repeated ops, chains of reshapes and multiplications by one.

    %1 = reshape(%0) <shape=[9,64]>       %1 = exp(%0)
    %2 = reshape(%1) <shape=[576]>   =>   %2 = add(%1, %1)
    %3 = exp(%2)
    %4 = exp(%0)
    %5 = add(%3, %4)
    """
    seen: dict[tuple[object, ...], Value] = {}

    def pattern(rewriter: Rewriter, op: Op) -> Value:
        if op.kind == "reshape":
            earlier = rewriter.match(op.operands[0], "reshape")
            origin = earlier.operands[0] if earlier else op.operands[0]
            if origin.type == op.result.type:
                return origin
            op = make_op("reshape", origin, **op.attributes)
        factor = op.kind == "mul" and rewriter.match(op.operands[1], "constant")
        if factor and factor["value"] == 1:
            return op.operands[0]
        key = rewriter, op.kind, op.operands, tuple(op.attributes.items())
        return seen.get(key) or seen.setdefault(key, rewriter.add(op))

    return rewrite(module, pattern)


def tabulate_positions(module: Module, options: PassOptions) -> Module:
    """Compute ahead of time whatever depends on the position alone, such as rotary angles.

    %0 = positions()                      %0 = weight() <name="positions.0">
    %2 = mul(%0, %frequencies)       =>   %1 = gather(%0) <by="positions">
    %3 = concat(%2, %2)                   %2 = concat(%1, %1)
    %4 = cos(%3)
    """
    [function] = module.functions
    positions = [op.result for op in function.ops if op.kind == "positions"]
    known = set(positions)
    for op in function.ops:
        stored = op.kind == "weight" and op["name"] in module.constants
        foldable = has_trait(op, Trait.ROW_WISE) and op.attributes.get("by") in (None, "positions")
        if stored or (foldable and known.issuperset(op.operands)):
            known.add(op.result)
    positional = known & forward_slice(function.ops, positions)
    used_by = users(function.ops)
    every_position = Step((Chunk(np.zeros(options.max_context, np.int32), 0, np.empty(0, np.int32)),))
    evaluator = Evaluator(lambda op: module.constants[op["name"]])
    names = (f"{options.prefix}positions.{number}" for number in count())

    def pattern(rewriter: Rewriter, op: Op) -> Value | None:
        is_lookup = op.attributes.get("by") == "positions"
        if is_lookup and (rows := op.operands[0].type.shape[0]) < options.max_context:
            raise InfcError(
                f"The model has embeddings for {rows} positions. Use --max-context {rows} or less."
            )
        if op.result not in positional or all(user.result in known for user in used_by[op.result]):
            return None
        part = Function("table", (), tuple(backward_slice(function.ops, op.results)), op.results)
        table = evaluator.call(part, [], every_position)[0].reshape(options.max_context, -1)
        halves, name = np.array_split(table, 2, axis=1), next(names)
        doubled = np.array_equal(halves[0], halves[1])
        paired = not doubled and np.array_equal(table[:, ::2], table[:, 1::2])
        kept = halves[0] if doubled else table[:, ::2] if paired else table
        row = rewriter.emit("gather", rewriter.new_weight(name, np.ascontiguousarray(kept)), by="positions")
        if doubled:
            row = rewriter.emit("concat", row, row)
        elif paired:
            places = rewriter.new_weight(f"{name}.pairs", np.arange(table.shape[1], dtype=np.float32) // 2)
            row = rewriter.emit("index_select", row, places, axis=0, limit=kept.shape[1])
        return (
            row if row.type == op.result.type else rewriter.emit("reshape", row, shape=op.result.type.shape)
        )

    return rewrite(module, pattern)


def split_matmuls(module: Module, options: PassOptions) -> Module:
    """Turn slices of a matmul into matmuls with slices of the matrix.

    Checkpoints that store Q, K and V, or gate and up, as one tensor then fuse like all the others.

        %1 = matmul(%0, %w)                       %1 = weight() <name="w[0:64]">
        %2 = slice(%1) <start=0, stop=64>    =>   %2 = matmul(%0, %1)
    """
    used_by = users(op for function in module.functions for op in function.ops)

    def is_run(op: Op) -> bool:
        return op.kind == "slice" and "step" not in op.attributes

    def divisible(rewriter: Rewriter, value: Value) -> bool:
        """A matmul, or a matmul with its bias."""
        if not (op := rewriter.match(value, "add")):
            return bool(rewriter.match(value, "matmul"))
        matmul, bias = op.operands
        alone = len(used_by.get(matmul, ())) == 1
        return alone and bias.type == Type("f32", value.type.shape) and divisible(rewriter, matmul)

    def part(rewriter: Rewriter, value: Value, cut: Op) -> Value:
        op = rewriter.producer[value]
        if op.kind == "add":
            bias = rewriter.emit("slice", op.operands[1], **cut.attributes)
            return rewriter.emit("add", part(rewriter, op.operands[0], cut), bias)
        inputs, whole = op.operands[0], rewriter.producer[op.operands[1]]
        first, end = whole["first_row"] + cut["start"], whole["first_row"] + cut["stop"]
        name, shape = f"{whole['name']}[{first}:{end}]", (end - first, *inputs.type.shape)
        rows = rewriter.emit("weight", **dict(whole.attributes, name=name, shape=shape, first_row=first))
        return rewriter.emit("matmul", inputs, rows)

    def pattern(rewriter: Rewriter, op: Op) -> Value | None:
        if op.kind != "slice" or not divisible(rewriter, whole := op.operands[0]):
            return None
        only_sliced = whole in used_by and all(map(is_run, used_by[whole]))
        return part(rewriter, whole, op) if only_sliced else None

    return rewrite(module, pattern)
