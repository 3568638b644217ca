from collections.abc import Iterator, Mapping
from dataclasses import replace

from infc.ir.graph import Function, Module, Op, Value, make_group, producers, users
from infc.ir.ops import DECLARATIONS, ELEMENTWISE, PRODUCTS, ROW_OPS
from infc.passes.options import PassOptions
from infc.passes.rewrite import clone, map_functions

_WRITES = frozenset({"kv_write", "top"})
"""They end a row's computation, and their results exist only in memory."""


def fuse_rows(module: Module, settings: PassOptions) -> Module:
    """Compute every remaining row op inside the kernel that needs it.

    Norms become the prologues of linear groups. Rotary embedding and the KV writes share one `rows`
    kernel. A row op is recomputed by each of its users, and is written to memory only where it must be.

        %1 = rsqrt(...)                       %4 = linear {
        %2 = mul(%0, %1)                        %1 = rsqrt(...)
        %4 = linear {                    =>     %2 = mul(%0, %1)
          %4 = quantized_matmul(%2, %w)         %4 = quantized_matmul(%2, %w)
        }                                     }
    """
    return map_functions(module, _fuse)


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
        return make_group(kind, clone(body, {value: value for value in results})[0], results)

    kernels: list[Op] = []
    waiting: list[Op] = []

    def flush() -> None:
        if waiting:
            kernels.append(absorbing("rows", tuple(waiting), tuple(op.result for op in waiting)))
            waiting.clear()

    for op in function.ops:
        if op.kind in ROW_OPS and op.result in loose:
            continue
        if op.kind in ROW_OPS | _WRITES:
            # Neighbours share a kernel unless one reads what another writes. Scores are cheaper to compute twice.
            read = set(absorbing("rows", (op,), op.results).operands) - set(op.operands * (op.kind == "top"))
            if any(other.result in read for other in waiting):
                flush()
            waiting.append(op)
        elif op.kind in DECLARATIONS:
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
            stored.update(_read_by_tiles(op, made))
        elif op.kind not in ROW_OPS | _WRITES:
            stored.update(op.operands)
        elif op.kind in ("gather", "take") or (op.kind == "reshape" and not _is_addressable(op, made)):
            # These address their operands' memory.
            stored.update(value for value in op.operands if value.type.axis)
    return stored


def _read_by_tiles(linear: Op, made: Mapping[Value, Op]) -> Iterator[Value]:
    # An epilogue sees one tile, so it cannot work through the rest of a row. It can look up an expert's bias.
    for value in users(inner for inner in linear.body if inner.kind not in PRODUCTS):
        if value.type.axis and not (value in made and made[value].kind == "take"):
            yield value
    for inner in linear.body:
        if inner.kind == "quantized_expert_matmul":
            inputs, choices, _ = inner.operands
            yield from (inputs, choices) if len(inputs.type.shape) > 1 else (choices,)


def _is_addressable(reshape: Op, made: Mapping[Value, Op]) -> bool:
    """Whether a kernel can find each of its numbers with no copy of its operand in memory."""
    [source] = reshape.operands
    before, after = ([size for size in value.type.shape if size > 1] for value in (source, reshape.result))

    def is_flat(value: Value) -> bool:
        op = made.get(value)
        if op is None or op.kind not in ROW_OPS - {"constant"}:
            return True
        return (
            op.kind in ELEMENTWISE | {"slice"}
            and len(value.type.shape) < 2
            and all(map(is_flat, op.operands))
        )

    is_lookup = source in made and made[source].kind == "gather"
    return before == after or is_lookup or (len(source.type.shape) == 1 and is_flat(source))
