from dataclasses import replace

from infc.ir.graph import Function, Module, Op, Value, fused, producers, users
from infc.ir.ops import ROW_OPS
from infc.passes.rewrite import clone, each_function
from infc.passes.settings import Settings


def fuse_rows(module: Module, settings: Settings) -> Module:
    """Compute every remaining row op inside the kernel that needs it.

    Norms become the prologues of linear groups. Rotary embedding and the KV writes share one `rows`
    kernel. A row op is recomputed by each of its users, and is written to memory only where it must be.

        %1 = rsqrt(...)                       %4 = linear {
        %2 = mul(%0, %1)                        %1 = rsqrt(...)
        %4 = linear {                    =>     %2 = mul(%0, %1)
          %4 = quantized_matmul(%2, %w)         %4 = quantized_matmul(%2, %w)
        }                                     }
    """
    return each_function(module, _fuse)


def _fuse(function: Function) -> Function:
    made = producers(function.ops)
    loose = {op.result for op in function.ops if op.kind in ROW_OPS} - _must_be_stored(function)

    def absorbing(kind: str, ops: tuple[Op, ...], results: tuple[Value, ...]) -> Op:
        available = {value: made[value] for value in loose} | producers(ops)
        body: dict[Op, None] = {}

        # Depth first, so that layers which compute the same thing get the same body, and share a kernel.
        def visit(value: Value) -> None:
            if (op := available.get(value)) and op not in body:
                for operand in op.operands:
                    visit(operand)
                body[op] = None

        for result in results:
            visit(result)
        return fused(kind, clone(body, {value: value for value in results})[0], results)

    kernels: list[Op] = []
    waiting: list[Op] = []

    def flush() -> None:
        if waiting:
            kernels.append(absorbing("rows", tuple(waiting), tuple(op.result for op in waiting)))
            waiting.clear()

    for op in function.ops:
        if op.kind in ROW_OPS and op.result in loose:
            continue
        if op.kind in ROW_OPS or op.kind == "kv_write":
            # Neighbours share a kernel unless one reads what another writes.
            kernel = absorbing("rows", (op,), op.results)
            if any(other.result in kernel.operands for other in waiting):
                flush()
            waiting.append(op)
        elif op.kind == "weight":
            kernels.append(op)
        else:
            flush()
            kernels.append(absorbing("linear", op.body, op.results) if op.kind == "linear" else op)
    flush()
    return replace(function, ops=tuple(kernels))


def _must_be_stored(function: Function) -> set[Value]:
    made = producers(function.ops)
    stored = set(function.results)
    for op in function.ops:
        if op.kind == "linear":
            # An epilogue sees one tile, so it cannot work through the rest of a row.
            epilogue = [inner for inner in op.body if inner.kind != "quantized_matmul"]
            stored.update(value for value in users(epilogue) if value.type.axis)
        elif op.kind not in ROW_OPS | {"kv_write"}:
            stored.update(op.operands)
        elif op.kind == "gather" or (op.kind == "reshape" and _regroups(op)):
            # These address their operand's memory, which a lookup also has.
            source = made.get(op.operands[0])
            if not (op.kind == "reshape" and source and source.kind == "gather"):
                stored.update(value for value in op.operands if value.type.axis)
    return stored


def _regroups(reshape: Op) -> bool:
    before, after = reshape.operands[0].type.shape, reshape.result.type.shape
    return [size for size in before if size > 1] != [size for size in after if size > 1]
