from dataclasses import replace

import numpy as np

from infc.artifact.step import Chunk, Step
from infc.errors import InfcError
from infc.ir.evaluator import Evaluator
from infc.ir.graph import Function, Module, Op, Value, users
from infc.ir.ops import ROW_OPS
from infc.passes.options import PassOptions
from infc.passes.rewrite import Rewriter, backward_slice, forward_slice, rewrite


def tabulate_positions(module: Module, settings: PassOptions) -> Module:
    """Compute ahead of time whatever depends on the position alone, such as rotary angles.

    %0 = positions()                      %0 = weight() <name="positions.0">
    %2 = mul(%0, %frequencies)       =>   %1 = gather(%0) <by="positions">
    %3 = concat(%2, %2)                   %2 = concat(%1, %1)
    %4 = cos(%3)
    """
    [function] = module.functions
    known: set[Value] = set()
    for op in function.ops:
        stored = op.kind == "weight" and op["name"] in module.constants
        foldable = op.kind in ROW_OPS | {"positions"} and op.attributes.get("by") in (None, "positions")
        if stored or (foldable and known.issuperset(op.operands)):
            known.add(op.result)
    positional = known & forward_slice(
        function.ops, [op.result for op in function.ops if op.kind == "positions"]
    )
    used_by = users(function.ops)
    every_position = Step((Chunk(np.zeros(settings.max_context, np.int32), 0, np.empty(0, np.int32)),))
    evaluator = Evaluator(lambda op: module.constants[op["name"]])
    tables: dict[str, np.ndarray] = {}

    def rule(rewriter: Rewriter, op: Op) -> Value | None:
        if (
            op.attributes.get("by") == "positions"
            and (rows := op.operands[0].type.shape[0]) < settings.max_context
        ):
            raise InfcError(
                f"The model has embeddings for {rows} positions. Use --max-context {rows} or less."
            )
        if op.result not in positional or all(user.result in known for user in used_by[op.result]):
            return None
        part = Function("table", (), tuple(backward_slice(function.ops, op.results)), op.results)
        table = evaluator.call(part, [], every_position)[0].reshape(settings.max_context, -1)
        halves = np.array_split(table, 2, axis=1)
        doubled = np.array_equal(halves[0], halves[1])
        name = f"positions.{len(tables)}"
        tables[name] = np.ascontiguousarray(halves[0] if doubled else table)
        weight = rewriter.emit("weight", name=name, dtype="f32", shape=tables[name].shape)
        row = rewriter.emit("gather", weight, by="positions")
        row = rewriter.emit("concat", row, row) if doubled else row
        return (
            row if row.type == op.result.type else rewriter.emit("reshape", row, shape=op.result.type.shape)
        )

    return replace(rewrite(module, rule), constants={**module.constants, **tables})
