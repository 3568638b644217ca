"""Runs IR in NumPy. It is the oracle for every pass and kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from infc.artifact.step import Step
from infc.ir.graph import STATES, Function, Module, Op, Value, walk
from infc.ir.ops.base import OPS, EvalContext, WeightReader
from infc.ir.rounding import Rounding

_STATE_SLOTS = 8


class Evaluator:
    """Runs each op's reference, and keeps the caches between steps as the floats that read back from them."""

    def __init__(
        self, read_weight: WeightReader | None = None, slots: int = 0, rounding: Rounding | None = None
    ) -> None:
        """A paged cache has room for `slots` tokens. `rounding` applies to what multiplies quantised weights."""
        self.read_weight, self.slots, self.rounding = read_weight, slots, rounding
        self.caches: dict[str, np.ndarray] = {}

    def run(self, module: Module, step: Step) -> list[np.ndarray]:
        values: list[np.ndarray] = []
        for function in module.functions:
            values = self.call(function, values, step)
        return values

    def call(self, function: Function, arguments: Sequence[Any], step: Step) -> list[np.ndarray]:
        values: dict[Value, Any] = dict(zip(function.parameters, arguments, strict=True))
        context = EvalContext(step, self.read_weight, self._cache, self.rounding)
        # A sigmoid's exponential overflows to infinity, as it does in kernels.
        with np.errstate(over="ignore"):
            for op in walk(function.ops):
                operands = (values[operand] for operand in op.operands)
                values[op.result] = OPS[op.kind].evaluate(op, context, *operands)
        return [values[result] for result in function.results]

    def _cache(self, op: Op) -> np.ndarray:
        if op["cache"] not in self.caches:
            slots = _STATE_SLOTS if op.result.type.axis == STATES else self.slots
            self.caches[op["cache"]] = np.full((slots, *op.result.type.shape), np.nan, np.float32)
        return self.caches[op["cache"]]
