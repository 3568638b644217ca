"""What an ONNX tensor can stand for while it is traced, beyond the builder's operands."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infc.compiler.frontend.builder import IRBuilder, Parameter, Shape, TracedTensor, UnsupportedOp
from infc.compiler.frontend.onnx.ops.initializers import Initializers
from infc.ir.graph import Value


@dataclass(frozen=True)
class PastCache:
    """An input with the keys or the values of earlier tokens."""

    name: str
    shape: Shape


@dataclass(frozen=True)
class MergedHeads:
    """A tensor whose token axis has been merged with the heads after it, in order to normalise each head."""

    unmerged: TracedTensor
    shape: Shape


@dataclass(frozen=True, eq=False)
class KVOperand:
    """Keys or values before attention, which may have been appended to a cache, repeated, permuted and scaled."""

    new: Value
    index: np.ndarray
    """Which element of a token's row lies where. The token axis has size 1 here."""
    axis: int
    length: int
    scale: float = 1.0

    @property
    def shape(self) -> Shape:
        return (*self.index.shape[: self.axis], self.length, *self.index.shape[self.axis + 1 :])

    def reshaped(self, shape: Shape) -> "KVOperand":
        before = math.prod(self.shape[: self.axis])
        for axis, size in enumerate(shape):
            if size == self.length and math.prod(shape[:axis]) == before:
                index = self.index.reshape(*shape[:axis], 1, *shape[axis + 1 :])
                return replace(self, index=index, axis=axis)
        raise UnsupportedOp("merges the token axis with another")

    def expanded(self, shape: Shape) -> "KVOperand":
        axis = self.axis + len(shape) - self.index.ndim
        index = np.broadcast_to(self.index, (*shape[:axis], 1, *shape[axis + 1 :]))
        return replace(self, index=index, axis=axis)

    def permuted(self, order: Shape) -> "KVOperand":
        return replace(self, index=self.index.transpose(order), axis=order.index(self.axis))


class OnnxBuilder(IRBuilder):
    """Builds the IR of one pass through a graph, with some new tokens behind some past ones."""

    def __init__(self, tokens: int, past: int, weights: Initializers) -> None:
        super().__init__(tokens)
        self.past, self.weights = past, weights
        self.embedding: Parameter | None = None
        self.last_rows: list[Value] = []
        """The values of which the graph keeps only the last token's row."""
        self.caches: dict[str, Value] = {}
        self.has_masks = self.trims_cache = False
        self.memo: dict[object, Any] = {}

    def weight(self, parameter: Parameter, rows: range | None = None) -> Value:
        if not self.weights.is_float(parameter):
            raise UnsupportedOp(f"computes with a tensor of {self.weights.stored[parameter.name].dtype}")
        if parameter.transposed and parameter.name in self.weights.quantized:
            raise UnsupportedOp("uses a matrix that is quantised along its outputs")
        return super().weight(parameter, rows)

    def are_positions(self, data: object) -> bool:
        if not isinstance(data, np.ndarray) or self.tokens not in data.shape:
            return False
        return np.array_equal(data.ravel(), np.arange(self.past, self.past + self.tokens))

    def kv_operand(self, operand: object) -> KVOperand:
        if isinstance(operand, KVOperand):
            return operand
        if not isinstance(operand, TracedTensor) or self.tokens not in operand.shape:
            raise UnsupportedOp("attends to something other than the tokens' keys and values")
        row = [1 if size == self.tokens else size for size in operand.shape]
        index = np.arange(math.prod(row)).reshape(row)
        return KVOperand(operand.value, index, operand.shape.index(self.tokens), self.tokens)

    def append_to_cache(self, past: object, new: object) -> KVOperand:
        """The keys or values of the past, and then the new ones."""
        kv = self.kv_operand(new)
        if past is None:
            return kv
        if not isinstance(past, PastCache) or kv.length != self.tokens or kv.axis != 2:
            raise UnsupportedOp("does not append the new tokens to a cache of [batch, heads, tokens, width]")
        if self.caches.setdefault(past.name, kv.new) is not kv.new:
            raise UnsupportedOp(f"appends to the cache {past.name} a second time")
        return replace(kv, length=self.past + self.tokens)
