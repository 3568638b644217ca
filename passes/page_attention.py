from infc.ir.graph import Module, Op, Value
from infc.passes.rewrite import Rewriter, rewrite
from infc.passes.settings import Settings


def page_attention(module: Module, settings: Settings) -> Module:
    """Keep keys and values in paged caches, so that a step holds only the new tokens.

        %3 = attention(%q, %k, %v)       =>   %0 = kv_write(%k) <cache="keys.0", format="fp8">
                                              %1 = kv_gather(%0)
                                              %2 = dequantize(%1)
                                              ... and the same for %v, giving %5
                                              %6 = attend(%q, %2, %5)

    A cache belongs to a value, so layers that share keys share their pages.
    """
    caches: dict[str, dict[Value, Value]] = {"keys": {}, "values": {}}

    def context(rewriter: Rewriter, role: str, value: Value) -> Value:
        written = caches[role]
        if value not in written:
            name = f"{role}.{len(written)}"
            written[value] = rewriter.emit("kv_write", value, cache=name, format=settings.kv, role=role)
        return rewriter.emit("dequantize", rewriter.emit("kv_gather", written[value]))

    def rule(rewriter: Rewriter, op: Op) -> Value | None:
        if op.kind != "attention":
            return None
        query, keys, values = op.operands
        gathered = context(rewriter, "keys", keys), context(rewriter, "values", values)
        return rewriter.emit("attend", query, *gathered, **op.attributes)

    return rewrite(module, rule)
