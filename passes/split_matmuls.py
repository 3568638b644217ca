from infc.ir.graph import Module, Op, Type, Value, users
from infc.passes.options import PassOptions
from infc.passes.rewrite import Rewriter, rewrite


def split_matmuls(module: Module, settings: PassOptions) -> Module:
    """Turn slices of a product into products with slices of the matrix.

    Checkpoints that store Q, K and V, or gate and up, as one tensor then fuse like all the others.

        %1 = matmul(%0, %w)                       %1 = weight() <name="w[0:64]">
        %2 = slice(%1) <start=0, stop=64>    =>   %2 = matmul(%0, %1)
    """
    used_by = users(op for function in module.functions for op in function.ops)

    def divisible(rewriter: Rewriter, value: Value) -> bool:
        """A product, or a product with its bias."""
        op = rewriter.made[value]
        if op.kind != "add":
            return op.kind == "matmul"
        product, bias = op.operands
        alone = len(used_by.get(product, ())) == 1
        return alone and bias.type == Type("f32", value.type.shape) and divisible(rewriter, product)

    def part(rewriter: Rewriter, value: Value, cut: Op) -> Value:
        op = rewriter.made[value]
        if op.kind == "add":
            bias = rewriter.emit("slice", op.operands[1], **cut.attributes)
            return rewriter.emit("add", part(rewriter, op.operands[0], cut), bias)
        inputs, whole = op.operands[0], rewriter.made[op.operands[1]]
        first, end = whole["first_row"] + cut["start"], whole["first_row"] + cut["stop"]
        name, shape = f"{whole['name']}[{first}:{end}]", (end - first, *inputs.type.shape)
        rows = rewriter.emit(
            "weight", **whole.with_attributes(name=name, shape=shape, first_row=first).attributes
        )
        return rewriter.emit("matmul", inputs, rows)

    def rule(rewriter: Rewriter, op: Op) -> Value | None:
        if op.kind != "slice" or not divisible(rewriter, whole := op.operands[0]):
            return None
        only_sliced = whole in used_by and all(user.kind == "slice" for user in used_by[whole])
        return part(rewriter, whole, op) if only_sliced else None

    return rewrite(module, rule)
