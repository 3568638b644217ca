"""The pass that fuses row-wise ops into kernels."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from infc.ir.graph import Function, Op, Value, make_group, producers, users
from infc.ir.ops.base import Trait, has_trait
from infc.passes.rewrite import clone, function_pass


@function_pass
def fuse_rows(function: Function) -> Function:
    """Compute every remaining row op inside the kernel that needs it.

    Norms become the prologues of linear groups. Rotary embedding and the KV writes share one `rows`
    kernel. A row op is recomputed by each of its users, and is written to memory only where it must be.

        %1 = rsqrt(...)                       %4 = linear {
        %2 = mul(%0, %1)                        %1 = rsqrt(...)
        %4 = linear {                    =>     %2 = mul(%0, %1)
          %4 = quantized_matmul(%2, %w)         %4 = quantized_matmul(%2, %w)
        }                                     }
    """
    producer = producers(function.ops)
    inlined = {op.result for op in function.ops if has_trait(op, Trait.ROW_WISE)} - _must_be_stored(function)

    def with_inlined(kind: str, ops: tuple[Op, ...], results: tuple[Value, ...]) -> Op:
        available = {value: producer[value] for value in inlined} | producers(ops)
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
            kernels.append(with_inlined("rows", tuple(waiting), tuple(op.result for op in waiting)))
            waiting.clear()

    for op in function.ops:
        if op.results[0] in inlined:
            continue
        if has_trait(op, Trait.ROW_WISE | Trait.STORE):
            # Neighbours share a kernel unless one reads what another writes. Scores are cheaper to compute twice.
            read = set(with_inlined("rows", (op,), op.results).operands)
            if op.kind == "top":
                read -= set(op.operands)
            if any(other.result in read for other in waiting):
                flush()
            waiting.append(op)
        elif has_trait(op, Trait.DECLARATION):
            kernels.append(op)
        else:
            flush()
            kernels.append(with_inlined("linear", op.body, op.results) if op.kind == "linear" else op)
    flush()
    return replace(function, ops=tuple(kernels))


def _must_be_stored(function: Function) -> set[Value]:
    producer, used_by = producers(function.ops), users(function.ops)
    stored = set(function.results)
    for op in function.ops:
        if op.kind == "linear":
            stored.update(_read_by_tiles(op, producer))
        elif not has_trait(op, Trait.ROW_WISE | Trait.STORE):
            stored.update(op.operands)
        elif has_trait(op, Trait.LOOKUP) or (op.kind == "reshape" and not _is_addressable(op, producer)):
            # These address their operands' memory.
            stored.update(value for value in op.operands if value.type.axis)
        elif _inlines(op.operands[:1], _cannot_feed(op, used_by), producer, stored):
            stored.add(op.operands[0])
    return stored


def _cannot_feed(op: Op, used_by: Mapping[Value, list[Op]]) -> tuple[str, ...]:
    """The kinds of op that cannot be computed at the places where this one asks for its first operand."""
    if op.kind == "index_select":
        return "concat", "index_select", "take"
    # A sum cannot differ from column to column.
    spreads = op.kind == "reshape" and _ends_in_one(op.operands[0]) and not _ends_in_one(op.result)
    return ("sum", "max") if spreads and not _is_regrouped(op.result, used_by) else ()


def _ends_in_one(value: Value) -> bool:
    return value.type.shape[-1:] in ((), (1,))


def _is_regrouped(value: Value, used_by: Mapping[Value, list[Op]]) -> bool:
    """Whether all that is computed from a row gets a last axis of length 1 again, as a head norm's factors do."""
    return value in used_by and all(
        _ends_in_one(op.result)
        if op.kind == "reshape"
        else has_trait(op, Trait.ELEMENTWISE) and _is_regrouped(op.result, used_by)
        for op in used_by[value]
    )


def _inlines(
    values: Iterable[Value], kinds: tuple[str, ...], producer: Mapping[Value, Op], stored: set[Value]
) -> bool:
    """Whether computing some values inside their user would take ops of these kinds."""
    waiting, seen = list(values), set(stored)
    while kinds and waiting:
        if (each := waiting.pop()) in seen or not each.type.axis or each not in producer:
            continue
        seen.add(each)
        if (op := producer[each]).kind in kinds:
            return True
        waiting += op.operands if has_trait(op, Trait.ROW_WISE) else ()
    return False


def _read_by_tiles(linear: Op, producer: Mapping[Value, Op]) -> Iterator[Value]:
    # An epilogue sees one tile, so it cannot work through the rest of a row. It can look up an expert's bias.
    for value in users(inner for inner in linear.body if not has_trait(inner, Trait.PACKED_MATMUL)):
        if value.type.axis and not (value in producer and producer[value].kind == "take"):
            yield value
    for inner in linear.body:
        if has_trait(inner, Trait.PACKED_MATMUL) and len(inner.operands[0].type.shape) > 1:
            yield inner.operands[0]
        if has_trait(inner, Trait.ROUTED):
            yield inner.operands[1]


def _is_addressable(reshape: Op, producer: Mapping[Value, Op]) -> bool:
    """Whether a kernel can find each of its numbers with no copy of its operand in memory."""
    [source] = reshape.operands
    before, after = ([size for size in value.type.shape if size > 1] for value in (source, reshape.result))

    def is_flat(value: Value) -> bool:
        op = producer.get(value)
        if op is None or not (has_trait(op, Trait.ROW_WISE) and op.operands):
            return True
        keeps_order = has_trait(op, Trait.ELEMENTWISE) or op.kind == "slice"
        return keeps_order and len(value.type.shape) < 2 and all(map(is_flat, op.operands))

    is_lookup = source in producer and producer[source].kind == "gather"
    return before == after or is_lookup or (len(source.type.shape) == 1 and is_flat(source))
