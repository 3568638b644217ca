from dataclasses import replace

from infc.ir.graph import TOKENS, Function, Module, Op, make_group, producers
from infc.ir.ops import DECLARATIONS
from infc.passes.options import PassOptions
from infc.passes.rewrite import map_functions


def fuse_attention_rows(module: Module, settings: PassOptions) -> Module:
    """Let attention do the row ops just before it: head norms, rotary embedding and the KV writes.

        %q, %keys, %values = rows { ... }             %q, %keys, %values, %5 = rows_attention {
        %5 = paged_attention(%q, %keys, %values)  =>    ...
                                                        %5 = paged_attention(%q, %keys, %values)
                                                      }

    The queries stay a result, since large steps and the CPU compute all rows before any attention.
    Buffers have to be planned afterwards, because attention may no longer write where the row ops read.
    """
    return map_functions(module, _fuse)


def _fuse(function: Function) -> Function:
    ops: list[Op] = []
    kernels: list[Op] = []
    for op in function.ops:
        if op.kind == "paged_attention" and kernels and _goes_by_head(kernels[-1], op, kernels):
            ops.remove(rows := kernels.pop())
            plain = {name: value for name, value in op.attributes.items() if name != "buffers"}
            body = *rows.body, replace(op, attributes=plain)
            op = make_group("rows_attention", body, (*rows.results, op.result))
        ops.append(op)
        kernels += [op] * (op.kind not in DECLARATIONS)
    return replace(function, ops=tuple(ops))


def _goes_by_head(rows: Op, attention: Op, kernels: list[Op]) -> bool:
    """Whether a program that has one head of the cache can tell its own share of every result."""
    if rows.kind != "rows" or set(rows.results).isdisjoint(attention.operands):
        return False
    made, computed = producers(rows.body), producers(kernels)
    # Tables are read while the launch before still runs, so they have to be weights.
    if any(value.type.axis is None and value in computed for value in rows.operands):
        return False
    heads = attention.result.type.shape[0]
    return all(
        value in attention.operands[1:3] and made[value].operands[0].type.axis == TOKENS
        if made[value].kind == "kv_write"
        else value.type.axis == TOKENS
        and (value.type.shape[:-1] or (1,)) == (heads,)
        and made[value].kind != "top"
        for value in rows.results
    )
