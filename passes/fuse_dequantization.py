from infc.ir.graph import Module, Op, Value
from infc.passes.options import PassOptions
from infc.passes.rewrite import Rewriter, rewrite


def fuse_dequantization(module: Module, settings: PassOptions) -> Module:
    """Decode weights inside the kernel that uses them, so that they never exist as floats in memory.

    %d = dequantize(%w)              =>   %1 = quantized_matmul(%0, %w)
    %1 = matmul(%0, %d)
    """

    def rule(rewriter: Rewriter, op: Op) -> Value | None:
        if op.kind in ("matmul", "expert_matmul", "gather") and (
            decode := rewriter.source(op.operands[-1], "dequantize")
        ):
            return rewriter.emit("quantized_" + op.kind, *op.operands[:-1], *decode.operands, **op.attributes)
        return None

    return rewrite(module, rule)
