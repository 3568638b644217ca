"""The passes that make `linear` kernels of matmuls."""

from dataclasses import replace

from infc.formats.weights import round_up
from infc.ir.graph import Function, Op, Value, make_group, users
from infc.ir.ops.base import OPS, Trait, has_trait
from infc.ir.ops.matmul import format_of, matrix_of
from infc.passes.rewrite import Rewriter, forward_slice, function_pass, pattern_pass, topological_sort


@pattern_pass
def fuse_dequantization(rewriter: Rewriter, op: Op) -> Value | None:
    """Decode weights inside the kernel that uses them, so that they never exist as floats in memory.

    %d = dequantize(%w)              =>   %1 = quantized_matmul(%0, %w)
    %1 = matmul(%0, %d)
    """
    if (kind := OPS[op.kind].packed_form) and (decode := rewriter.match(matrix_of(op), "dequantize")):
        return rewriter.emit(kind, *op.operands[:-1], *decode.operands, **op.attributes)
    return None


@function_pass
def fuse_epilogues(function: Function) -> Function:
    """Group the matmuls of one input, with the elementwise ops after them: biases, gates, residual adds.

        %1 = quantized_matmul(%0, %gate)      %4 = linear {
        %2 = quantized_matmul(%0, %up)          %1 = quantized_matmul(%0, %gate)
        %3 = exp(%1)                     =>     ...
        %4 = mul(%3, %2)                        %4 = mul(%3, %2)
                                              }

    The matrices may differ in format. One that is marked `apart` would hold back the others' low-precision arithmetic.
    """
    apart = {op.result for op in function.ops if op.attributes.get("apart")}
    while first := next((op for op in function.ops if has_trait(op, Trait.PACKED_MATMUL)), None):
        group = _group(function, first, apart)
        ops = [group if op is first else op for op in function.ops if op is first or op not in group.body]
        function = replace(function, ops=topological_sort(ops))
    return function


def _input_form(matmul: Op, apart: set[Value]) -> tuple[object, ...]:
    """What matmuls must share to be in one kernel: their input, its padding, and its order of columns or rows."""
    matrix = matrix_of(matmul)
    padded = round_up(matrix.type.shape[1], format_of(matmul).span)
    return matmul.kind, padded, matrix in apart, *(value for value in matmul.operands if value is not matrix)


def _group(function: Function, first: Op, apart: set[Value]) -> Op:
    """The longest run of ops after which every value is used either inside the group or outside it."""
    packed = (op for op in function.ops if has_trait(op, Trait.PACKED_MATMUL))
    matmuls = [op for op in packed if _input_form(op, apart) == _input_form(first, apart)]
    body = matmuls + _elementwise_after(matmuls, function.ops)
    while True:
        inside = users(body)
        outside = {*function.results, *users(op for op in function.ops if op not in body)}
        results = [op.result for op in body if op.result in outside]
        if not any(result in inside for result in results):
            return make_group("linear", body, results)
        body.pop()


def _elementwise_after(matmuls: list[Op], ops: tuple[Op, ...]) -> list[Op]:
    """The ops that can be computed from one tile of the matmuls' results."""
    inside = {matmul.result for matmul in matmuls}
    later = forward_slice(ops, inside)
    # An epilogue would need these in memory, and the next matmul's prologue looks them up itself.
    gains = {op.result for op in ops if op.attributes.get("by") in ("adapters", "sampled")}
    found = []
    for op in ops:
        tiles = inside.intersection(op.operands)
        if (
            has_trait(op, Trait.ELEMENTWISE)
            and tiles
            and gains.isdisjoint(op.operands)
            and later.intersection(op.operands) == tiles
            and all(value.type == op.result.type for value in tiles)
        ):
            found.append(op)
            inside.add(op.result)
    return found
