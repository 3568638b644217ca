"""How far a kernel's results are from the evaluator's, and how far rounding explains."""

import numpy as np

from infc.formats.arithmetic import Arithmetic
from infc.formats.weights import QuantizedFormat
from infc.ir.graph import PAGED, Function, Type, Value, walk
from infc.ir.ops.attention import attention_in
from infc.ir.ops.base import Trait, has_trait
from infc.ir.ops.matmul import format_of, packed_matmuls
from infc.targets.traits import DeviceTraits

# The evaluator rounds activations as the device does, but a value on a tie may go either way.
_FP32, _FP16_DOT, _INT8_DOT = 1e-4, 4e-3, 4e-3
_INT8_WEIGHTS = 3e-2
"""An int8 matmul on tensor cores rounds the weights too, and the evaluator does not. Where 127 stands for five
deviations, that is 1.1% of a product's deviation. The worst product has five times that, and a row's largest is
twice it."""
_ONE_CODE = {"f16": 1e-3, "fp8": 32.5 / 448, "int8": 1.1 / 127}
"""The step between two codes of each cache format."""
_MIN_COLUMNS = 16
"""All of a narrower row, such as a gate's or a router's, may be near zero, so it is measured against all rows."""
_MIN_ROWS, _USUAL_SIZE = 4, 0.5
"""In a smaller step all such rows may be, so they are measured against the size that random inputs give."""


def relative_error(
    actual: np.ndarray, expected: np.ndarray, type: Type, rows: int, traits: DeviceTraits
) -> float:
    """The largest error in any row, over that row's largest value. NaNs have to be in the same places."""
    actual, expected = (array.reshape(len(array), -1).astype(np.float64) for array in (actual, expected))
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(actual)):
        return np.inf
    actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    sizes = 1 if type.dtype == "i32" else np.abs(expected).max(1) + 1e-30
    if type.dtype == "f32" and type.size < _MIN_COLUMNS:
        sizes = max(np.max(sizes), _USUAL_SIZE * (traits.f16_dots and rows < _MIN_ROWS))
    return float((np.abs(actual - expected).max(1) / sizes).max())


def allowed_error(kernel: Function, value: Value, arithmetic: Arithmetic, traits: DeviceTraits) -> float:
    """The `relative_error` that one of a kernel's results may have."""
    if value.type.axis in PAGED:
        return _ONE_CODE[value.type.dtype]
    if (attention := attention_in(kernel.ops[0])) and value is not attention.result:
        return _FP32
    if traits.f16_dots and any(has_trait(op, Trait.DOT) for op in walk(kernel.ops)):
        return _INT8_WEIGHTS if arithmetic == "int8" else _FP16_DOT
    quantized = any(isinstance(format_of(op), QuantizedFormat) for op in packed_matmuls(kernel.ops))
    return _INT8_DOT if quantized else _FP32
