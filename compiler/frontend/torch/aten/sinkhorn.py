"""Finds Sinkhorn's iteration, which divides a token's small matrix by its columns' and its rows' sums in turn."""

from functools import reduce
from typing import Any

import numpy as np

from infc.compiler.frontend.builder import IRBuilder, Operand, RuleTable, Shape, TracedTensor
from infc.compiler.frontend.rearranged import Rearranged
from infc.compiler.frontend.torch.aten import arithmetic, products, views
from infc.ir.graph import Value

RULES = RuleTable()
_MAX_SIZE = 16


@RULES.register("div")
def div(build: IRBuilder, shape: Shape, x: Any, y: Any, rounding_mode: str | None = None) -> Operand:
    """A division by the columns' sums starts a `sinkhorn`, and each later turn adds a step to it."""
    is_traced = isinstance(x, TracedTensor) and isinstance(y, TracedTensor) and not rounding_mode
    if is_traced and (found := _divisor(build, x, y)):
        (axis, epsilon), earlier = found, build.match(x.value, "sinkhorn")
        if earlier and earlier["epsilon"] == epsilon and earlier["steps"] % 2 == axis:
            steps = earlier["steps"] + 1
            return TracedTensor(
                build.emit("sinkhorn", *earlier.operands, steps=steps, epsilon=epsilon), shape
            )
        if axis == 0:
            return TracedTensor(build.emit("sinkhorn", x.value, steps=1, epsilon=epsilon), shape)
    return arithmetic.div(build, shape, x, y, rounding_mode)


@RULES.register("matmul")
def matmul(build: IRBuilder, shape: Shape, left: Any, right: Any) -> Operand:
    """A product with the result's transpose reads its rows where they lie, which saves a kernel that would copy it."""
    if not (matrix := _transposed_result(build, left)) or right.shape != shape:
        return products.matmul(build, shape, left, right)

    def term(index: int) -> Operand:
        row = build.emit("slice", matrix, axis=0, start=index, stop=index + 1)
        stream = views.slice_(build, (*shape[:-2], 1, shape[-1]), right, -2, index, index + 1)
        return build.mul(TracedTensor(row, (*left.shape[:-1], 1)), stream)

    return reduce(build.add, map(term, range(left.shape[-1])))


def _transposed_result(build: IRBuilder, operand: Operand) -> Value | None:
    if not isinstance(operand, Rearranged) or not build.match(matrix := operand.sources[0], "sinkhorn"):
        return None
    places = np.arange(matrix.type.size).reshape(matrix.type.shape).T
    is_whole = operand.shape[-2:] == places.shape and np.array_equal(operand.places.ravel(), places.ravel())
    return matrix if is_whole else None


def _divisor(build: IRBuilder, x: TracedTensor, y: TracedTensor) -> tuple[int, float] | None:
    """If y is a square matrix's sums plus a constant: the axis that they run along, and the constant."""
    size, added = x.shape[-1] if x.shape else 0, build.match(y.value, "add")
    is_square = x.value.type.axis and x.value.type.shape == x.shape[-2:] == (size, size)
    if not (is_square and 1 < size <= _MAX_SIZE and added and y.shape[:-2] == x.shape[:-2]):
        return None
    if (epsilon := build.constant(added.operands[1])) is None:
        return None
    total = (
        reshape.operands[0] if (reshape := build.match(added.operands[0], "reshape")) else added.operands[0]
    )
    if y.shape[-2:] == (size, 1) and (summed := build.match(total, "sum")) and summed.operands[0] is x.value:
        return 1, epsilon
    is_of_columns = y.shape[-2:] == (1, size) and _added_rows(build, total, x.value) == list(range(size))
    return (0, epsilon) if is_of_columns else None


def _added_rows(build: IRBuilder, total: Value, matrix: Value) -> list[int]:
    """The rows of a matrix that a chain of additions takes. Any other term gives -1."""
    terms = []
    while added := build.match(total, "add"):
        total, term = added.operands
        terms.append(term)
    cuts = (build.match(term, "slice") for term in (total, *reversed(terms)))
    return [
        cut["start"]
        if cut and cut.operands[0] is matrix and cut["axis"] == 0 and cut["stop"] == cut["start"] + 1
        else -1
        for cut in cuts
    ]
