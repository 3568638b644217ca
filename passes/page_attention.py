from infc.ir.graph import Module, Op, Value
from infc.passes.options import PassOptions
from infc.passes.rewrite import Rewriter, rewrite
from infc.passes.sensitivity import score_error

HARMFUL_ERROR = 0.15
"""In attention's scores, which are logarithms. Keys and queries of unit size have 0.03 in fp8."""


def page_attention(module: Module, settings: PassOptions) -> Module:
    """Keep keys and values in paged caches, so that a step holds only the new tokens.

        %3 = attention(%q, %k, %v)       =>   %0 = kv_write(%k) <cache="keys.0", format="fp8">
                                              %1 = kv_gather(%0)
                                              %2 = dequantize(%1)
                                              ... and the same for %v, giving %5
                                              %6 = attend(%q, %2, %5)

    A cache belongs to a value, so layers that share keys share their pages. A layer whose keys
    the format would harm keeps f16. A cache that is read only through windows keeps no more than the longest.
    """
    read, fragile = settings.read_weight, set[Value]()
    attentions = [op for function in module.functions for op in function.ops if op.kind == "attention"]
    if read and settings.kv != "f16":
        harmed = {
            op.operands[1]
            for op in attentions
            if score_error(module, op, settings.kv, read, settings.max_context) > HARMFUL_ERROR
        }
        fragile = {op.result for op in attentions if op.operands[1] in harmed}

    def window(attention: Op) -> int:
        sharers = (op for op in attentions if set(op.operands[1:3]) & set(attention.operands[1:3]))
        longest = max(op["window"] or settings.max_context for op in sharers)
        return longest if longest < settings.max_context and settings.frees_windows else 0

    windows = {op.result: {"window": size} for op in attentions if (size := window(op))}
    caches: dict[str, dict[Value, Value]] = {"keys": {}, "values": {}}

    def context(rewriter: Rewriter, role: str, value: Value, format: str, **kept: int) -> Value:
        written = caches[role]
        if value not in written:
            name = f"{role}.{len(written)}"
            written[value] = rewriter.emit("kv_write", value, cache=name, format=format, role=role, **kept)
        return rewriter.emit("dequantize", rewriter.emit("kv_gather", written[value]))

    def rule(rewriter: Rewriter, op: Op) -> Value | None:
        if op.kind != "attention":
            return None
        (query, keys, values, *sinks), kept = op.operands, windows.get(op.result, {})
        format = "f16" if op.result in fragile else settings.kv
        gathered = (
            context(rewriter, "keys", keys, format, **kept),
            context(rewriter, "values", values, format, **kept),
        )
        return rewriter.emit("attend", query, *gathered, *sinks, **op.attributes)

    return rewrite(module, rule)
