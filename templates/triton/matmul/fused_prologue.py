"""Factors a prologue so that a matmul's main loop can do it, a tile of columns at a time.

A norm's factor is one number for each token, so it can multiply the products instead of the operand. The loop then
sees each column once: it makes the operand from it, and adds it to the norm's sum.
"""

from dataclasses import dataclass, replace

from infc.templates.expressions import Apply, Constant, Expression, Load, Row, Sum, subexpressions, varies

_ONE = Constant(1.0)
_MAX_LOADS = 3
"""Each load takes shared memory that would hold weights."""


@dataclass(frozen=True)
class FusedPrologue:
    """The prologue is `operand` times `factor`."""

    operand: Row
    """It has no sums."""
    factor: Expression
    """The same for all columns."""
    sums: dict[Sum, Row]
    """Those in the factor, and their terms."""
    loads: int
    """The tiles of fp32 that a turn reads."""


def fuse_prologue(row: Row) -> FusedPrologue | None:
    """Returns None where a column needs a sum before it can be multiplied, as with a mean that is subtracted."""
    spans = [span for span in row.spans if span.value != Constant(0.0)]
    factored = [_factor_out(span.value) for span in spans]
    if len(factors := {factor for _, factor in factored}) != 1:
        return None
    [factor] = factors
    operand = [replace(span, value=value) for span, (value, _) in zip(spans, factored, strict=True)]
    sums = {each: Row(1, row.width, each.spans) for each in _sums(factor)}
    spans = [*operand, *(span for each in sums for span in each.spans)]
    loads = {
        (span.start, each)
        for span in spans
        for each in subexpressions(span.value)
        if isinstance(each, Load) and each.row_stride and varies(each)
    }
    if (
        len(loads) > _MAX_LOADS
        or any(each.largest for each in sums)
        or any(span.start + span.width > row.width or _sums(span.value) for span in spans)
    ):
        return None
    return FusedPrologue(Row(1, row.width, tuple(operand)), factor, sums, len(loads))


def _sums(expression: Expression) -> list[Sum]:
    return [each for each in subexpressions(expression) if isinstance(each, Sum)]


def _factor_out(value: Expression) -> tuple[Expression, Expression]:
    """Two expressions whose product it is. The second has all the sums that can be taken out."""
    if not _sums(value):
        return value, _ONE
    if not varies(value):
        return _ONE, value
    if isinstance(value, Apply) and value.kind in ("mul", "div"):
        (left, left_factor), (right, right_factor) = map(_factor_out, value.operands)
        return _joined(value, left, right), _joined(value, left_factor, right_factor)
    return value, _ONE


def _joined(op: Apply, left: Expression, right: Expression) -> Expression:
    if right == _ONE:
        return left
    return right if (op.kind, left) == ("mul", _ONE) else replace(op, operands=(left, right))
