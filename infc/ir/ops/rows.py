"""The ops that reduce, rearrange or look up each token's row."""

from dataclasses import replace

import numpy as np

from infc.formats.packing import PackedMatrix
from infc.ir.graph import SAMPLES, TOKENS, Attributes, Op, Shape, Type
from infc.ir.ops.base import EvalContext, OpDef, Tensor, Trait, register, require


@register("sum", Trait.ROW_WISE)
@register("max", Trait.ROW_WISE)
class ReduceOp(OpDef):
    """Reduces the last axis to length 1, as NumPy's function of the same name does."""

    def infer_type(self, attributes: Attributes, row: Type) -> Type:
        require(row.shape, f"{self.name} needs an axis")
        return replace(row, shape=(*row.shape[:-1], 1))

    def evaluate(self, op: Op, context: EvalContext, row: np.ndarray) -> np.ndarray:
        return getattr(np, self.name)(row, -1, keepdims=True)


@register("reshape", Trait.ROW_WISE)
class ReshapeOp(OpDef):
    def infer_type(self, attributes: Attributes, row: Type) -> Type:
        result = replace(row, shape=tuple(attributes["shape"]))
        require(result.size == row.size, "reshape keeps the size")
        return result

    def evaluate(self, op: Op, context: EvalContext, row: np.ndarray) -> np.ndarray:
        return row.reshape(row.shape[: bool(op.result.type.axis)] + op.result.type.shape)


@register("slice", Trait.ROW_WISE)
class SliceOp(OpDef):
    def infer_type(self, attributes: Attributes, row: Type) -> Type:
        axis, taken = attributes["axis"], sliced_range(attributes)
        require(0 <= taken.start < taken.stop <= row.shape[axis] and taken, "a slice lies inside its operand")
        return _resized(row, axis, len(taken))

    def evaluate(self, op: Op, context: EvalContext, row: np.ndarray) -> np.ndarray:
        return row.take(sliced_range(op.attributes), bool(op.result.type.axis) + op["axis"])


@register("broadcast", Trait.ROW_WISE)
class BroadcastOp(OpDef):
    """Repeats an axis of length 1 `count` times."""

    def infer_type(self, attributes: Attributes, row: Type) -> Type:
        require(
            row.shape[attributes["axis"]] == 1 <= attributes["count"], "only an axis of length 1 stretches"
        )
        return _resized(row, attributes["axis"], attributes["count"])

    def evaluate(self, op: Op, context: EvalContext, row: np.ndarray) -> np.ndarray:
        return row.repeat(op["count"], bool(op.result.type.axis) + op["axis"])


@register("index_select", Trait.ROW_WISE, arity=[2])
class IndexSelectOp(OpDef):
    """Takes the places that a fixed table lists, along one axis. All of them are below `limit`."""

    def infer_type(self, attributes: Attributes, row: Type, places: Type) -> Type:
        require(places.axis is None and len(places.shape) == 1, "the places are a fixed list")
        require(0 < attributes["limit"] <= row.shape[attributes["axis"]], "the places lie inside the operand")
        return _resized(row, attributes["axis"], places.size)

    def evaluate(self, op: Op, context: EvalContext, row: np.ndarray, places: np.ndarray) -> np.ndarray:
        return row.take(places.astype(int), bool(op.result.type.axis) + op["axis"])

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        return generator.integers(0, op["limit"], shape) if index == 1 else None


@register("concat", Trait.ROW_WISE, arity=range(1, 2**31))
class ConcatOp(OpDef):
    """Joins its operands along the last axis. One with no leading axis is the same in every row."""

    def infer_type(self, attributes: Attributes, *parts: Type) -> Type:
        axes = {part.axis for part in parts if part.axis}
        require(len(axes) <= 1 and len({part.shape[:-1] for part in parts}) == 1, "parts differ in shape")
        return Type(
            "f32", (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)), min(axes, default=None)
        )

    def evaluate(self, op: Op, context: EvalContext, *parts: np.ndarray) -> np.ndarray:
        outer = max((part.shape[:-1] for part in parts), key=len)
        return np.concatenate([np.broadcast_to(part, (*outer, part.shape[-1])) for part in parts], -1)


@register("gather", Trait.ROW_WISE | Trait.LOOKUP, packed_form="quantized_gather")
@register("quantized_gather", Trait.DECODES, title="embedding")
class GatherOp(OpDef):
    """Looks up a table's rows by the field of the step that `by` names, such as the token ids.

    A table with a `first` holds the rows from that one on, and gives zeros for those that it lacks.
    """

    def infer_type(self, attributes: Attributes, table: Type) -> Type:
        if attributes["by"] == "sampled":
            require(table.axis == TOKENS, "only tokens can be sampled")
            return replace(table, axis=SAMPLES)
        require(table.axis is None and len(table.shape) > 1, "a table has fixed rows")
        require(attributes["by"] in ("tokens", "positions", "adapters"), "rows go by a field of the step")
        return Type("f32", table.shape[1:], TOKENS)

    def evaluate(self, op: Op, context: EvalContext, table: Tensor) -> np.ndarray:
        return table_rows(op, table, getattr(context.step, op["by"]))


def table_rows(op: Op, table: Tensor, rows: np.ndarray) -> np.ndarray:
    """The rows of a table that is an op's last operand, and that may start at the op's `first`."""
    rows = rows - op.attributes.get("first", 0)
    held = rows.clip(0, op.operands[-1].type.shape[0] - 1) if "first" in op.attributes else rows
    found = table.take(held) if isinstance(table, PackedMatrix) else table[held]
    found[held != rows] = 0
    return found


@register("top", Trait.STORE)
class TopOp(OpDef):
    """The indices of a row's `count` largest numbers, as floats. Of equal numbers the first wins."""

    def infer_type(self, attributes: Attributes, scores: Type) -> Type:
        require(len(scores.shape) == 1 and attributes["count"] <= scores.size, "top picks from a row")
        return replace(scores, shape=(attributes["count"],))

    def evaluate(self, op: Op, context: EvalContext, scores: np.ndarray) -> np.ndarray:
        return np.argsort(-scores, kind="stable")[:, : op["count"]].astype(np.float32)


@register("sinkhorn", Trait.STORE)
class SinkhornOp(OpDef):
    """Divides a square matrix by its columns' sums, then by its rows', and so on. Each sum has `epsilon` added."""

    def infer_type(self, attributes: Attributes, matrix: Type) -> Type:
        require(matrix.axis and matrix.shape == matrix.shape[:1] * 2, "each token has a square matrix")
        require(attributes["steps"] > 0 <= attributes["epsilon"], "it divides at least once")
        return matrix

    def evaluate(self, op: Op, context: EvalContext, matrix: np.ndarray) -> np.ndarray:
        for step in range(op["steps"]):
            matrix = matrix / (matrix.sum(1 + step % 2, keepdims=True) + np.float32(op["epsilon"]))
        return matrix

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        return generator.uniform(0.01, 1, shape)


@register("take", Trait.ROW_WISE | Trait.LOOKUP, arity=[2])
class TakeOp(OpDef):
    """Looks up the indices that `top` gave, in the token's own row or in a table."""

    def infer_type(self, attributes: Attributes, table: Type, choices: Type) -> Type:
        require(choices.axis and table.shape and len(choices.shape) == 1, "choices are a row of indices")
        require(table.axis in (None, choices.axis), "the leading axes differ")
        return replace(choices, shape=(*choices.shape, *table.shape[1:]))

    def evaluate(self, op: Op, context: EvalContext, table: np.ndarray, choices: np.ndarray) -> np.ndarray:
        if op.operands[0].type.axis:
            return table[np.arange(len(table))[:, None], choices.astype(int)]
        return table[choices.astype(int)]

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        table = op.operands[0].type
        if index == 1:
            return random_choices(table.shape[0], shape, generator)
        # Routers divide by the sum of what they take.
        return generator.uniform(0.1, 1, shape) if table.axis else None


@register("scatter", Trait.ROW_WISE, arity=[3])
class ScatterOp(OpDef):
    """A row with the third operand's numbers at the indices that `top` gave."""

    def infer_type(self, attributes: Attributes, row: Type, choices: Type, values: Type) -> Type:
        require(choices.axis and len(row.shape) == len(choices.shape) == 1, "choices are a row of indices")
        require(values.shape in ((), choices.shape), "there is one value, or one for each choice")
        require({row.axis, values.axis} <= {None, choices.axis}, "the leading axes differ")
        return replace(row, axis=choices.axis)

    def evaluate(
        self, op: Op, context: EvalContext, row: np.ndarray, choices: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        result = np.broadcast_to(row, (len(choices), row.shape[-1])).copy()
        np.put_along_axis(result, choices.astype(int), values.reshape(-1, op.operands[2].type.size), 1)
        return result

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        return random_choices(op.result.type.size, shape, generator) if index == 1 else None


# A kernel of row-wise ops and stores.
register("rows", Trait.GROUP)(OpDef)


def sliced_range(attributes: Attributes) -> range:
    return range(attributes["start"], attributes["stop"], attributes.get("step", 1))


def _resized(row: Type, axis: int, size: int) -> Type:
    return replace(row, shape=(*row.shape[:axis], size, *row.shape[axis + 1 :]))


def random_choices(count: int, shape: Shape, generator: "np.random.Generator") -> np.ndarray:
    """Rows of distinct indices below `count`."""
    return generator.random((shape[0], count)).argsort()[:, : shape[1]]
