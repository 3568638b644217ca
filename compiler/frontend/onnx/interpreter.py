"""Walks a graph once, for some new tokens behind some past ones, and builds its IR.

Every input but the token ids and the cache is given real values. So shapes, masks and positions are simply
computed, and whatever depends on the text is traced.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from infc.compiler.frontend.builder import (
    MIXES_TOKENS,
    Parameter,
    TracedTensor,
    UnsupportedOp,
    UntracedValue,
    first_untraced,
)
from infc.compiler.frontend.interface import FLOAT_FORMATS
from infc.compiler.frontend.onnx.graph import OnnxGraph, OnnxNode, type_name
from infc.compiler.frontend.onnx.ops import attention, fused, quantized, rules
from infc.compiler.frontend.onnx.ops.constant_folding import VIEWS, fold, stand_in
from infc.compiler.frontend.onnx.ops.initializers import read
from infc.compiler.frontend.onnx.ops.symbolic import KVOperand, MergedHeads, OnnxBuilder, PastCache
from infc.files.safetensors import StoredTensor
from infc.ir.graph import Function, Module
from infc.passes.rewrite import backward_slice, forward_slice

_RULES = rules.RULES | quantized.RULES | fused.ROTARY | fused.ATTENTION | {"MatMul": attention.matmul}
_ANYWHERE = {"Identity", "Cast"}
_OPS_OF = {
    PastCache: {*_ANYWHERE, *fused.ATTENTION, "Concat"},
    KVOperand: {*_ANYWHERE, *fused.ATTENTION, *VIEWS, "Transpose", "Slice", "Mul", "Div", "MatMul"},
    MergedHeads: {*_ANYWHERE, "Reshape", "LayerNormalization", *rules.RMS_NORMS},
}
"""The ops that can take each of these."""
_EXACT_IN_FLOATS = {*_ANYWHERE, *VIEWS, "Transpose", "Add", "Sub", "Mul", "Neg", "Max", "Min"}
_MAX_FOLDED_WEIGHT = 1 << 22


class GraphInterpreter:
    def __init__(self, build: OnnxBuilder, tables: Mapping[OnnxNode, bool]) -> None:
        """`tables` forces the branch of Ifs that only choose between tables."""
        self.build, self.tables = build, dict(tables)
        self.values: dict[str, Any] = {"": None}
        self._producers: dict[str, OnnxNode] = {}
        self._lifted: dict[str, Any] = {}
        self._folded: dict[object, tuple[list[Any], object]] = {}
        self._opset = 0

    def module(self, graph: OnnxGraph, inputs: Mapping[str, Any]) -> Module:
        """Run the graph on these inputs, and keep the ops that the logits need."""
        self._opset = graph.opset
        self.values |= inputs
        [logits] = self._walk(graph)
        if isinstance(logits, UntracedValue):
            raise UnsupportedOp(logits.reason)
        if not isinstance(logits, TracedTensor) or len(self.build.row_shape(logits.shape)) != 1:
            raise UnsupportedOp("its first output is not a row of logits for each token")
        result = self.build.rows(logits)
        ops = backward_slice(self.build.ops, [result])
        last = forward_slice(ops, self.build.last_rows)
        for op in ops:
            has_all_tokens = any(value.type.axis and value not in last for value in op.operands)
            if (has_all_tokens or op.kind == "attention") and last.intersection(op.operands):
                raise UnsupportedOp(f"a slice of the last token {MIXES_TOKENS}")
        rows, width = (self.build.embedding.shape if self.build.embedding else (0, 0))[:2]
        if result.type.size != rows and (result.type.size == width or result.type.size > rows):
            raise UnsupportedOp("it has no head that gives a logit for each token of its embedding")
        names = [op["name"] for op in ops if op.kind == "weight" and "tensor" not in op.attributes]
        constants = {name: self.build.constants[name] for name in names}
        return Module((Function("model", (), tuple(ops), (result,)),), constants)

    def _walk(self, graph: OnnxGraph) -> list[Any]:
        self.values |= {name: self.build.weights.operand(tensor) for name, tensor in graph.tensors.items()}
        for node in graph.nodes:
            self._producers |= dict.fromkeys(node.outputs, node)
            self.values |= self._results(node, self._apply)
        return [self._value(name) for name in graph.outputs]

    def _value(self, name: str) -> Any:
        return self.values.get(name, UntracedValue(f"no earlier node makes the tensor {name!r}"))

    def _results(self, node: OnnxNode, apply: Callable[[OnnxNode, list[Any]], Any]) -> dict[str, Any]:
        operands = [self._value(name) for name in node.inputs]
        while operands and operands[-1] is None and not node.op.endswith("Attention"):
            operands.pop()
        label = f"{node.op} ({node.name})" if node.name else node.op
        try:
            results = first_untraced(operands) or apply(node, operands)
        except UnsupportedOp as problem:
            results = UntracedValue(f"{label} {problem}")
        except Exception as error:
            # A graph is outside input, and can give any op operands and attributes of any kind.
            cause = str(error)[:120]
            results = UntracedValue(f"{label} has operands or attributes that no kernel takes ({cause})")
        if not isinstance(results, list):
            results = [results] * (len(node.outputs) if isinstance(results, UntracedValue) else 1)
        return {
            name: UntracedValue(f"{label} has no kernel for its output {index}") if result is None else result
            for index, (name, result) in enumerate(zip_longest(node.outputs, results))
            if name
        }

    def _apply(self, node: OnnxNode, operands: list[Any]) -> Any:
        """Compute a node if its inputs are known, and translate it into IR if they are not."""
        build = self.build
        if node.op == "If":
            return self._branch(node, *operands)
        if node.op in ("Shape", "Size"):
            return fold(node, [stand_in(operands[0].shape)], dict(node.attributes), self._opset)
        if any(isinstance(operand, attention.AttentionScores | attention.NeverTrue) for operand in operands):
            if node.op not in attention.ON_SCORES:
                raise UnsupportedOp("has no kernel for attention scores")
            return attention.ON_SCORES[node.op](build, *operands, **node.attributes)
        if not all(isinstance(operand, np.ndarray | Parameter | None) for operand in operands):
            return self._translate(node, operands)
        if operands and isinstance(weight := operands[0], Parameter):
            if node.op == "Reshape" and not build.weights.is_float(weight):
                return Parameter(weight.name, VIEWS["Reshape"](stand_in(weight.shape), operands[1]).shape)
            if self._stays_in_its_file(node, weight, operands):
                return self._translate(node, operands)
        return self._fold(node, operands)

    def _stays_in_its_file(self, node: OnnxNode, weight: Parameter, operands: Sequence[Any]) -> bool:
        if not self.build.weights.is_float(weight):
            return node.op in (*quantized.RULES, "Identity")
        return (
            node.op == "Identity"
            or (node.op == "Cast" and type_name(node.attributes["to"]) in FLOAT_FORMATS)
            or (node.op == "Transpose" and len(weight.shape) == 2 and node.attributes.get("perm") != (0, 1))
            or (node.op == "Gather" and self.build.are_positions(operands[1]))
        )

    def _branch(self, node: OnnxNode, condition: Any) -> list[Any]:
        if not isinstance(condition, np.ndarray):
            raise UnsupportedOp("chooses a branch by the text")
        branches = node.attributes["else_branch"], node.attributes["then_branch"]
        taken = bool(condition.item())
        tensors = (tensor for branch in branches for tensor in branch.tensors.values())
        if not any(branch.nodes for branch in branches) and all(len(each.shape) == 2 for each in tensors):
            taken = self.tables.setdefault(node, taken)
        return self._walk(branches[taken])

    def _translate(self, node: OnnxNode, operands: list[Any]) -> Any:
        if node.op not in _RULES:
            raise UnsupportedOp("has no kernel")
        for operand in operands:
            if node.op not in _OPS_OF.get(type(operand), _RULES):
                raise UnsupportedOp(MIXES_TOKENS)
        if node.op not in fused.ATTENTION:
            operands = list(map(self._lift, node.inputs, operands))
        return first_untraced(operands) or _RULES[node.op](self.build, *operands, **node.attributes)

    def _lift(self, name: str, data: Any) -> Any:
        """Trace a known tensor that has a token axis back to the positions, of which it is a function."""
        build = self.build
        if not isinstance(data, np.ndarray) or build.tokens not in data.shape or not data.size:
            return data
        if build.are_positions(data):
            return TracedTensor(build.positions, data.shape)
        if name not in self._producers:
            return UntracedValue(f"the tensor {name!r} is used outside attention")

        def again(node: OnnxNode, operands: list[Any]) -> Any:
            if data.dtype.kind in "iub" and node.op not in _EXACT_IN_FLOATS:
                raise UnsupportedOp("computes with positions as integers")
            if node.op == "Gather":
                operands[0] = self._whole_table(node.inputs[0])
            return self._translate(node, [self._known(operand) for operand in operands])

        if name not in self._lifted:
            self._lifted |= self._results(self._producers[name], again)
        return self._lifted[name]

    def _whole_table(self, name: str) -> np.ndarray:
        """A rotary table as it was before the graph cut it to the sequence's length, if it did."""
        table = self._known(self.values[name])
        while (node := self._producers.get(name)) and node.op in ("Cast", "Slice"):
            whole = self._known(self.values[name := node.inputs[0]])
            if not np.array_equal(whole[: len(table)].astype(table.dtype), table):
                break
            table = whole.astype(table.dtype, copy=False)
        return table

    def _known(self, operand: Any) -> Any:
        return self.build.weights.values(operand) if isinstance(operand, Parameter) else operand

    def _fold(self, node: OnnxNode, operands: list[Any]) -> list[Any]:
        """Compute a node with known inputs. Every layer repeats the arithmetic on masks, so results are shared."""
        sizes = [math.prod(operand.shape) for operand in operands if isinstance(operand, Parameter)]
        if node.op != "Slice" and max(sizes, default=0) > _MAX_FOLDED_WEIGHT:
            raise UnsupportedOp("computes with a whole weight matrix")
        attributes = {
            name: read(value) if isinstance(value, StoredTensor) else value
            for name, value in node.attributes.items()
        }
        key = node.op, *map(_identity, operands), *attributes, *map(_identity, attributes.values())
        if key not in self._folded:
            results = fold(node, [self._known(operand) for operand in operands], attributes, self._opset)
            self._folded[key] = results, (operands, attributes)
        return self._folded[key][0]


def _identity(operand: object) -> object:
    if not isinstance(operand, np.ndarray):
        return operand
    return id(operand) if operand.size > 16 else (operand.dtype, operand.shape, operand.tobytes())
