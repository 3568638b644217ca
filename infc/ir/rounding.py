"""How devices round the activations that multiply quantised weights."""

from collections.abc import Callable
from functools import partial

import numpy as np

from infc.formats.arithmetic import ARITHMETIC_BITS, FP4_STEPS, SCALE_BLOCK, Arithmetic
from infc.formats.dtypes import numpy_type
from infc.formats.weights import ACTIVATION_SHIFT, QuantizedFormat

Rounding = Callable[[np.ndarray, QuantizedFormat], np.ndarray]
"""From [tokens, columns] and the weights' format to the values that are really multiplied."""
_FP4_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def tensor_core_rounding(arithmetic: Arithmetic) -> Rounding | None:
    """What tensor cores do to activations in some arithmetic. Rounding to fp16 is left to the tolerances."""
    return None if ARITHMETIC_BITS[arithmetic] == 16 else partial(_round_for_tensor_cores, arithmetic)


def round_to_int8_blocks(inputs: np.ndarray, format: QuantizedFormat) -> np.ndarray:
    """The CPU's rounding. A block shares a scale, which each run of 32 small values may halve a few times."""
    if not (block := format.activation_block):
        return inputs
    rows, columns = inputs.shape
    units = np.pad(inputs, ((0, 0), (0, -columns % block))).reshape(rows, -1, block // 32, 32)
    sizes = np.abs(units).max(-1, keepdims=True)
    peaks = np.maximum(sizes.max(-2, keepdims=True), np.float32(1e-30))
    peaks = np.ldexp(peaks, -sum(sizes * 2**times <= peaks for times in range(1, ACTIVATION_SHIFT + 1)))
    return (np.rint(units * (127 / peaks)) * (peaks / 127)).reshape(rows, -1)[:, :columns]


def _round_for_tensor_cores(
    arithmetic: Arithmetic, inputs: np.ndarray, format: QuantizedFormat
) -> np.ndarray:
    """Each token is first scaled to a peak between 2**13 and 2**14, and rounded to fp16."""
    rows, columns = inputs.shape
    shifts = 14 - np.frexp(np.abs(inputs).max(1, keepdims=True))[1]
    halves = np.pad(np.ldexp(inputs, shifts), ((0, 0), (0, -columns % SCALE_BLOCK))).astype(np.float16)
    blocks = halves.astype(np.float32).reshape(rows, -1, format.group if arithmetic == "fp4" else SCALE_BLOCK)
    peaks = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(2**-14))
    if arithmetic == "int8":
        blocks = np.rint(blocks * (127 / peaks)) * (peaks / 127)
    elif arithmetic == "fp8":
        blocks = _to_fp8((blocks * (448 / peaks)).astype(np.float16)) * (peaks / 448)
    else:
        if format.group_scale_type == "e4m3":
            scales = 8 * _to_fp8(np.maximum(peaks * np.float32(1 / 48), np.float32(2**-9)))
        else:
            scales = np.ldexp(np.float32(1), np.frexp(peaks * np.float32(1 / 7))[1])
        codes = sum(np.abs(blocks) > step * scales for step in FP4_STEPS)
        blocks = np.copysign(_FP4_SIZES[codes], blocks) * scales
    return np.ldexp(blocks.reshape(rows, -1)[:, :columns], -shifts)


def _to_fp8(values: np.ndarray) -> np.ndarray:
    return values.astype(numpy_type("fp8")).astype(np.float32)
