from infc.ir.graph import Module, Op, Value
from infc.ir.ops import make_op
from infc.passes.options import PassOptions
from infc.passes.rewrite import Rewriter, rewrite


def canonicalize(module: Module, settings: PassOptions) -> Module:
    """Drop dead ops, repeated ops, chains of reshapes and multiplications by one.

    %1 = reshape(%0) <shape=[9,64]>       %1 = exp(%0)
    %2 = reshape(%1) <shape=[576]>   =>   %2 = add(%1, %1)
    %3 = exp(%2)
    %4 = exp(%0)
    %5 = add(%3, %4)
    """
    seen: dict[tuple[object, ...], Value] = {}

    def rule(rewriter: Rewriter, op: Op) -> Value:
        if op.kind == "reshape":
            earlier = rewriter.source(op.operands[0], "reshape")
            origin = earlier.operands[0] if earlier else op.operands[0]
            if origin.type == op.result.type:
                return origin
            op = make_op("reshape", origin, **op.attributes)
        if (
            op.kind == "mul"
            and (factor := rewriter.source(op.operands[1], "constant"))
            and factor["value"] == 1
        ):
            return op.operands[0]
        key = rewriter, op.kind, op.operands, tuple(op.attributes.items())
        return seen.get(key) or seen.setdefault(key, rewriter.add(op))

    return rewrite(module, rule)
