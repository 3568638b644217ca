"""Products with weight matrices. A `quantized_` op reads its matrix packed, where the plain one reads floats."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from infc.artifact.step import Step
from infc.formats.packing import PackedMatrix
from infc.formats.weights import (
    FORMATS,
    PLACE_BYTES,
    ROW_MULTIPLE,
    QuantizedFormat,
    WeightFormat,
    packed_bytes,
    round_up,
)
from infc.ir.graph import Attributes, Op, Shape, Type, Value, walk
from infc.ir.ops.base import OPS, EvalContext, OpDef, Tensor, Trait, has_trait, register, require
from infc.ir.ops.rows import random_choices

_PACKED = Trait.PACKED_MATMUL | Trait.DOT | Trait.DECODES


def matrix_of(op: Op) -> Value:
    """The weight matrix of a matmul or the table of a gather."""
    return op.operands[OPS[op.kind].weight_index]


def format_of(op: Op) -> WeightFormat:
    """The format of an op's packed matrix."""
    return FORMATS[matrix_of(op).type.weight_format]


def packed_matmuls(ops: Iterable[Op]) -> list[Op]:
    return [op for op in walk(ops) if has_trait(op, Trait.PACKED_MATMUL)]


@register("dequantize", Trait.DECODES, arity=[1, 2])
class DequantizeOp(OpDef):
    """The floats of a packed matrix or of a cache. A second operand says where each column is stored."""

    def infer_type(self, attributes: Attributes, packed: Type, *places: Type) -> Type:
        _require_places(packed, places)
        return replace(packed, dtype="f32")

    def evaluate(self, op: Op, context: EvalContext, packed: Tensor, *places: np.ndarray) -> np.ndarray:
        values = packed.dense() if isinstance(packed, PackedMatrix) else packed
        return values[:, places[0].astype(int)] if places else values


@register("matmul", arity=[2], packed_form="quantized_matmul")
@register("quantized_matmul", _PACKED, arity=[2, 3], weight_index=1)
class MatmulOp(OpDef):
    """Each token's row times a transposed matrix. A third operand says where each column is stored."""

    def infer_type(self, attributes: Attributes, inputs: Type, matrix: Type, *places: Type) -> Type:
        _require_places(matrix, places)
        require(matrix.axis is None and len(matrix.shape) == 2, "weights are a fixed matrix")
        require(inputs.axis and inputs.shape == matrix.shape[1:], "the columns must agree")
        return replace(inputs, shape=matrix.shape[:1])

    def evaluate(
        self, op: Op, context: EvalContext, inputs: np.ndarray, matrix: Tensor, *places: np.ndarray
    ) -> np.ndarray:
        inputs = _rounded(context, inputs[:, np.argsort(places[0])] if places else inputs, matrix)
        return matrix.multiply(inputs) if isinstance(matrix, PackedMatrix) else inputs @ matrix.T

    def cost(self, op: Op, step: Step, rows: int) -> tuple[int, int]:
        return _cost(op, rows, share=1)

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        return generator.permutation(shape[0]) if index == 2 else None


@register("expert_matmul", Trait.ROUTED, arity=[3], packed_form="quantized_expert_matmul")
@register("quantized_expert_matmul", Trait.ROUTED | _PACKED, arity=[3, 4], weight_index=2)
class ExpertMatmulOp(OpDef):
    """A matmul for each expert that a token chose. One matrix stacks `rows` rows for each of the `experts`.

    A device that holds only some of them has a fourth operand. It gives each expert's place after the start of the
    stack, or -1 for one that is not there, whose products are zero.
    """

    def infer_type(
        self, attributes: Attributes, inputs: Type, choices: Type, stack: Type, *places: Type
    ) -> Type:
        experts, rows = attributes["experts"], round_up(attributes["rows"], ROW_MULTIPLE)
        require(places in ((), (Type("i32", (experts,)),)), "each expert may have a place")
        held = stack.shape[0] // rows if places else experts
        require(stack.shape == (held * rows, inputs.shape[-1]), "a stack holds each expert's rows, padded")
        require(inputs.shape[:-1] in ((), choices.shape), "the choices share a row, or have one each")
        return replace(choices, shape=(*choices.shape, attributes["rows"]))

    def evaluate(
        self,
        op: Op,
        context: EvalContext,
        inputs: np.ndarray,
        choices: np.ndarray,
        stack: Tensor,
        *places: np.ndarray,
    ) -> np.ndarray:
        if places:
            choices = places[0][choices.astype(int)] // _place_stride(op)
        return _stacked_products(context, inputs, choices, stack, op["rows"])

    def cost(self, op: Op, step: Step, rows: int) -> tuple[int, int]:
        """Experts are taken to be chosen evenly."""
        return _cost(op, rows, share=1 - (1 - op.operands[1].type.size / op["experts"]) ** rows)

    def random_operand(
        self, op: Op, index: int, shape: Shape, generator: "np.random.Generator"
    ) -> np.ndarray | None:
        if index == 3:
            held = op.operands[2].type.shape[0] // round_up(op["rows"], ROW_MULTIPLE)
            # The stacks of one kernel lack the same experts.
            places = generator.permutation(op["experts"]) % held * _place_stride(op)
            return np.where(np.arange(op["experts"]) % 3 == 2, -1, places)
        return random_choices(op["experts"], shape, generator) if index == 1 else None


def _place_stride(op: Op) -> int:
    return packed_bytes(format_of(op), op["rows"], matrix_of(op).type.shape[1]) // PLACE_BYTES


@register("grouped_matmul", arity=[2], packed_form="quantized_grouped_matmul")
@register("quantized_grouped_matmul", _PACKED, arity=[2])
class GroupedMatmulOp(OpDef):
    """A matmul for each of a token's groups, such as heads. One matrix stacks `rows` rows for each group."""

    def infer_type(self, attributes: Attributes, inputs: Type, stack: Type) -> Type:
        require(inputs.axis and len(inputs.shape) == 2, "each token has a row for each group")
        (groups, columns), rows = inputs.shape, attributes["rows"]
        require(stack.shape == (groups * round_up(rows, ROW_MULTIPLE), columns), "a stack holds padded rows")
        return replace(inputs, shape=(groups, rows))

    def evaluate(self, op: Op, context: EvalContext, inputs: np.ndarray, stack: Tensor) -> np.ndarray:
        groups = np.broadcast_to(np.arange(inputs.shape[1]), inputs.shape[:2])
        return _stacked_products(context, inputs, groups, stack, op["rows"])

    def cost(self, op: Op, step: Step, rows: int) -> tuple[int, int]:
        return _cost(op, rows, share=1)


# Matmuls of one input, with row-wise ops before them and elementwise ops after them.
register("linear", Trait.GROUP)(OpDef)


def _require_places(matrix: Type, places: tuple[Type, ...]) -> None:
    require(places in ((), (Type("f32", matrix.shape[1:]),)), "each column has a place in the matrix")


def _stacked_products(
    context: EvalContext, inputs: np.ndarray, choices: np.ndarray, stack: Tensor, rows: int
) -> np.ndarray:
    columns = inputs.shape[-1]
    inputs = np.broadcast_to(inputs.reshape(len(inputs), -1, columns), (*choices.shape, columns))
    products = np.zeros((*choices.shape, rows), np.float32)
    for matrix in np.unique(choices[choices >= 0].astype(int)):
        own = matrix * round_up(rows, ROW_MULTIPLE) + np.arange(rows)
        weights = stack.take(own) if isinstance(stack, PackedMatrix) else stack[own]
        products[choices == matrix] = _rounded(context, inputs[choices == matrix], stack) @ weights.T
    return products


def _rounded(context: EvalContext, inputs: np.ndarray, matrix: Tensor) -> np.ndarray:
    if context.rounding and isinstance(matrix, PackedMatrix) and isinstance(matrix.format, QuantizedFormat):
        return context.rounding(inputs, matrix.format)
    return inputs


def _cost(op: Op, rows: int, share: float) -> tuple[int, int]:
    """The cost of a matmul that reads some share of its matrix."""
    shape = matrix_of(op).type.shape
    return int(packed_bytes(format_of(op), *shape) * share), rows * op.result.type.size * shape[1]
