from infc.ir.graph import Module, Op, Value
from infc.passes.options import PassOptions
from infc.passes.rewrite import Rewriter, rewrite


def fuse_attention(module: Module, settings: PassOptions) -> Module:
    """Let attention read and decode the cache's pages itself.

    %1 = kv_gather(%keys)
    %2 = dequantize(%1)              =>   %5 = paged_attention(%q, %keys, %values)
    ... and the same for %values
    %5 = attend(%q, %2, %4)
    """

    def cache_behind(rewriter: Rewriter, value: Value) -> Value | None:
        decode = rewriter.source(value, "dequantize")
        gather = decode and rewriter.source(decode.operands[0], "kv_gather")
        return gather.operands[0] if gather else None

    def rule(rewriter: Rewriter, op: Op) -> Value | None:
        if op.kind != "attend":
            return None
        query, sinks = op.operands[0], op.operands[3:]
        keys, values = (cache_behind(rewriter, value) for value in op.operands[1:3])
        if keys is None or values is None:
            return None
        # The kernel finds heads by their width, so it needs no copy in another shape.
        if reshape := rewriter.source(query, "reshape"):
            query = reshape.operands[0]
        return rewriter.emit("paged_attention", query, keys, values, *sinks, **op.attributes)

    return rewrite(module, rule)
