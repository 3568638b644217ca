from infc.artifact.formats import format_for
from infc.ir.graph import Module, Op, Value
from infc.passes.rewrite import Rewriter, rewrite
from infc.passes.settings import Settings


def choose_formats(module: Module, settings: Settings) -> Module:
    """Store the matrices of products and token lookups packed, and dequantise them before use.

    %w = weight() : f32[64,256]           %w = weight() : packed.q5_k[64,256]
    %1 = matmul(%0, %w)              =>   %d = dequantize(%w)
                                          %1 = matmul(%0, %d)
    """

    def rule(rewriter: Rewriter, op: Op) -> Value | None:
        if op.kind != "matmul" and op.attributes.get("by") != "tokens":
            return None
        weight = rewriter.source(op.operands[-1], "weight")
        if weight is None or "tensor" not in weight.attributes:
            return None
        wanted = settings.quant or settings.source_formats.get(weight["tensor"], "f32")
        packed = weight.having(dtype="packed." + format_for(wanted, weight["shape"][1]).name)
        matrix = rewriter.emit("dequantize", rewriter.emit("weight", **packed.attributes))
        return rewriter.emit(op.kind, *op.operands[:-1], matrix, **op.attributes)

    return rewrite(module, rule)
