"""The passes that make one kernel of attention and its neighbours."""

from dataclasses import replace

from infc.ir.graph import TOKENS, Function, Op, Value, make_group, producers
from infc.ir.ops.base import Trait, has_trait
from infc.passes.rewrite import Rewriter, function_pass, pattern_pass


@pattern_pass
def fuse_attention(rewriter: Rewriter, op: Op) -> Value | None:
    """Let attention read and decode the cache's pages itself.

    %1 = kv_gather(%keys)
    %2 = dequantize(%1)              =>   %5 = paged_attention(%q, %keys, %values)
    ... and the same for %values
    %5 = attend(%q, %2, %4)
    """
    if op.kind != "attend":
        return None
    query, sinks = op.operands[0], op.operands[3:]
    keys, values = (_cache_behind(rewriter, value) for value in op.operands[1:3])
    if keys is None or values is None:
        return None
    # The kernel finds heads by their width, so it needs no copy in another shape.
    if reshape := rewriter.match(query, "reshape"):
        query = reshape.operands[0]
    return rewriter.emit("paged_attention", query, keys, values, *sinks, **op.attributes)


def _cache_behind(rewriter: Rewriter, value: Value) -> Value | None:
    decode = rewriter.match(value, "dequantize")
    gather = decode and rewriter.match(decode.operands[0], "kv_gather")
    return gather.operands[0] if gather else None


@function_pass
def fuse_attention_rows(function: Function) -> Function:
    """Let attention do the row ops just before it: head norms, rotary embedding and the KV writes.

        %q, %keys, %values = rows { ... }             %q, %keys, %values, %5 = rows_attention {
        %5 = paged_attention(%q, %keys, %values)  =>    ...
                                                        %5 = paged_attention(%q, %keys, %values)
                                                      }

    The queries stay a result, since large steps and the CPU compute all rows before any attention.
    Buffers have to be planned afterwards, because attention may no longer write where the row ops read.
    """
    ops: list[Op] = []
    kernels: list[Op] = []
    for op in function.ops:
        if op.kind == "paged_attention" and kernels and _splits_by_head(kernels[-1], op, kernels):
            ops.remove(rows := kernels.pop())
            plain = {name: value for name, value in op.attributes.items() if name != "buffers"}
            body = *rows.body, replace(op, attributes=plain)
            op = make_group("rows_attention", body, (*rows.results, op.result))
        ops.append(op)
        kernels += [op] * (not has_trait(op, Trait.DECLARATION))
    return replace(function, ops=tuple(ops))


def _splits_by_head(rows: Op, attention: Op, kernels: list[Op]) -> bool:
    """Whether a program that has one head of the cache can tell its own share of every result."""
    if rows.kind != "rows" or set(rows.results).isdisjoint(attention.operands):
        return False
    producer, computed = producers(rows.body), producers(kernels)
    # Tables are read while the launch before still runs, so they have to be weights.
    if any(value.type.axis is None and value in computed for value in rows.operands):
        return False
    heads = attention.result.type.shape[0]
    return all(
        value in attention.operands[1:3] and producer[value].operands[0].type.axis == TOKENS
        if producer[value].kind == "kv_write"
        else value.type.axis == TOKENS
        and (value.type.shape[:-1] or (1,)) == (heads,)
        and not has_trait(producer[value], Trait.STORE)
        for value in rows.results
    )
