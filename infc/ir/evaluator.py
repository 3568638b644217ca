"""Runs IR in NumPy. It is the oracle for every pass and kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from infc.artifact.step import Step
from infc.formats.kv_cache import CACHE_FORMATS
from infc.formats.packing import PackedMatrix
from infc.formats.weights import ROW_MULTIPLE, QuantizedFormat, round_up
from infc.ir.graph import SAMPLES, STATES, WINDOW, Function, Module, Op, Value, walk
from infc.ir.mixers import attend, contexts, convolve, delta_rule, recall
from infc.ir.ops import ELEMENTWISE, IRError
from infc.ir.ops.sampling import sample
from infc.ir.rounding import Rounding, round_to_int8_blocks

WeightReader = Callable[[Op], PackedMatrix | np.ndarray]
"""Gives the data of a `weight` op."""

_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "exp": np.exp,
    "log": np.log,
    "rsqrt": lambda values: 1 / np.sqrt(values),
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
    "cos": np.cos,
    "sin": np.sin,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
}


class Evaluator:
    """Keeps the caches between steps, as the values that read back from them."""

    def __init__(
        self,
        weights: WeightReader,
        slots: int = 0,
        int8_activations: bool = False,
        rounding: Rounding | None = None,
        states: int = 8,
    ) -> None:
        """`rounding` applies to what multiplies quantised weights. `int8_activations` is short for the CPU's."""
        self.weights, self.slots, self.states = weights, slots, states
        self.rounding = round_to_int8_blocks if int8_activations else rounding
        self.caches: dict[str, np.ndarray] = {}

    def run(self, module: Module, step: Step) -> list[np.ndarray]:
        values: list[np.ndarray] = []
        for function in module.functions:
            values = self.call(function, values, step)
        return values

    def call(self, function: Function, arguments: Sequence[Any], step: Step) -> list[np.ndarray]:
        values: dict[Value, Any] = dict(zip(function.parameters, arguments, strict=True))
        # A sigmoid's exponential overflows to infinity, as it does in kernels.
        with np.errstate(over="ignore"):
            for op in walk(function.ops):
                values[op.result] = self._apply(op, [values[operand] for operand in op.operands], step)
        return [values[result] for result in function.results]

    def _apply(self, op: Op, operands: list[Any], step: Step) -> Any:
        result = op.result.type
        leading = 1 if result.axis else 0
        if op.kind in ELEMENTWISE:
            # A per-token scalar has to line up with the leading axis, not the last one.
            stretched = (-1,) + (1,) * len(result.shape)
            operands = [
                data.reshape(stretched) if value.type.axis and not value.type.shape else data
                for value, data in zip(op.operands, operands, strict=True)
            ]
            return _ELEMENTWISE[op.kind](*operands)
        match op.kind, operands:
            case "weight", []:
                return self.weights(op)
            case "cache", []:
                return self._cache(op)
            case "constant", []:
                return np.float32(op["value"])
            case "positions", []:
                return step.positions.astype(np.float32)
            case "gather", [table]:
                return table[getattr(step, op["by"])]
            case "quantized_gather", [matrix]:
                return matrix.take(getattr(step, op["by"]))
            case "matmul", [inputs, weights]:
                return inputs @ weights.T
            case "quantized_matmul", [inputs, matrix, *places]:
                inputs = inputs[:, np.argsort(places[0])] if places else inputs
                return matrix.multiply(self._rounded(inputs, matrix))
            case (("expert_matmul" | "quantized_expert_matmul"), [inputs, choices, stack]):
                return self._by_experts(op["rows"], inputs, choices.astype(int), stack)
            case "top", [scores]:
                return np.argsort(-scores, kind="stable")[:, : op["count"]].astype(np.float32)
            case "take", [table, choices] if op.operands[0].type.axis:
                return table[np.arange(len(table))[:, None], choices.astype(int)]
            case "take", [table, choices]:
                return table[choices.astype(int)]
            case "dequantize", [matrix, places]:
                return matrix.dense()[:, places.astype(int)]
            case "dequantize", [packed]:
                return packed.dense() if isinstance(packed, PackedMatrix) else packed
            case "sum", [values]:
                return values.sum(-1, keepdims=True)
            case "max", [values]:
                return values.max(-1, keepdims=True)
            case "reshape", [values]:
                return values.reshape(values.shape[:leading] + result.shape)
            case "slice", [values]:
                return values.take(range(op["start"], op["stop"]), leading + op["axis"])
            case "concat", parts:
                return np.concatenate(parts, -1)
            case "kv_write", [values]:
                cache, slots = self._cache(op), step.slots(result.axis == WINDOW)
                slots = slots[step.sampled] if op.operands[0].type.axis == SAMPLES else slots
                cache[slots] = CACHE_FORMATS[result.dtype].rounded(values)
                return cache
            case "kv_gather", [cache]:
                return contexts(cache, step, op.operands[0].type.axis == WINDOW)
            case "attention", _:
                if any(chunk.first_position for chunk in step.chunks):
                    raise IRError("attention without a cache needs whole sequences")
                return attend(op, step, *operands)
            case "attend", _:
                return attend(op, step, *operands)
            case "paged_attention", [query, keys, values, *sinks]:
                read = (contexts(cache, step, op.operands[1].type.axis == WINDOW) for cache in (keys, values))
                return attend(op, step, query, *read, *sinks)
            case "convolve", _:
                return convolve(step, *operands)
            case "delta_rule", _:
                return delta_rule(step, *operands)
            case "recall", [cache]:
                return recall(step, cache)
            case "sample", [logits]:
                return np.array(list(map(sample, logits, step.samplings)), np.int32)
        raise IRError(f"cannot evaluate {op.kind}")

    def _cache(self, op: Op) -> np.ndarray:
        if op["cache"] not in self.caches:
            slots = self.states if op.result.type.axis == STATES else self.slots
            self.caches[op["cache"]] = np.full((slots, *op.result.type.shape), np.nan, np.float32)
        return self.caches[op["cache"]]

    def _rounded(self, inputs: np.ndarray, matrix: PackedMatrix | np.ndarray) -> np.ndarray:
        if self.rounding and isinstance(matrix, PackedMatrix) and isinstance(matrix.format, QuantizedFormat):
            return self.rounding(inputs, matrix.format)
        return inputs

    def _by_experts(
        self, rows: int, inputs: np.ndarray, choices: np.ndarray, stack: PackedMatrix | np.ndarray
    ) -> np.ndarray:
        inputs = np.broadcast_to(
            inputs.reshape(len(inputs), -1, inputs.shape[-1]), (*choices.shape, inputs.shape[-1])
        )
        products = np.empty((*choices.shape, rows), np.float32)
        for expert in np.unique(choices):
            own = expert * round_up(rows, ROW_MULTIPLE) + np.arange(rows)
            weights = stack.take(own) if isinstance(stack, PackedMatrix) else stack[own]
            products[choices == expert] = self._rounded(inputs[choices == expert], stack) @ weights.T
        return products
