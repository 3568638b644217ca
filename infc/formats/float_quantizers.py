"""Quantises to the float formats, whose scales follow from each group's largest value. Rows are whole blocks."""

from collections.abc import Callable, Iterable

import numpy as np

from infc.formats.dtypes import numpy_type
from infc.formats.packing import QuantizedFields, group_scale_values
from infc.formats.weights import QuantizedFormat

_MAX_FP8, _MAX_ENTRY, _TINY = np.float32(448), np.float32(12), np.float32(1e-30)


def _fp8(format: QuantizedFormat, rows: np.ndarray) -> QuantizedFields:
    blocks = rows.reshape(len(rows), -1, format.block)
    scales = np.maximum(np.abs(blocks).max(-1), _TINY) / _MAX_FP8
    return QuantizedFields(
        (blocks / scales[:, :, None]).astype(numpy_type("fp8")).view("u1").reshape(rows.shape), scales
    )


def _fp4(
    format: QuantizedFormat, rows: np.ndarray, scales: np.ndarray, choices: Iterable[np.ndarray]
) -> QuantizedFields:
    """Each group takes the choice of group scale with the least squared error."""
    entries = np.array(format.codebook[:8], np.float32)
    # Every bound between two entries is a multiple of a half.
    nearest = np.abs((np.arange(25)[:, None] + 0.5) / 2 - entries).argmin(1).astype(np.uint8)
    groups = rows.reshape(len(rows), -1, format.group)
    magnitudes, factors = np.abs(groups), scales.repeat(format.block // format.group, axis=1)

    def rounded(group_scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steps = np.maximum(factors * group_scale_values(format)[group_scales], _TINY)[:, :, None]
        return np.minimum(magnitudes * (2 / steps), 24).astype(np.uint8), steps

    def error(group_scales: np.ndarray) -> np.ndarray:
        halves, steps = rounded(group_scales)
        errors = entries[nearest].take(halves) * steps - magnitudes
        return np.einsum("ijk,ijk->ij", errors, errors)

    choices = list(choices)
    group_scales = np.choose(np.argmin(list(map(error, choices)), axis=0), choices)
    codes = nearest.take(rounded(group_scales)[0]) | np.signbit(groups) * np.uint8(8)
    return QuantizedFields(codes.reshape(rows.shape), scales, group_scales=group_scales)


def _absmax(rows: np.ndarray, size: int) -> np.ndarray:
    return np.maximum(np.abs(rows).reshape(len(rows), -1, size).max(-1), _TINY)


def _nvfp4(format: QuantizedFormat, rows: np.ndarray) -> QuantizedFields:
    """A group's largest value goes to fp4's 6 or to its 4, which has closer neighbours."""
    absmax = _absmax(rows, format.group)
    scales = _absmax(absmax, format.block // format.group) / (8 * _MAX_FP8)
    wanted = absmax / scales.repeat(format.block // format.group, axis=1)
    choices = ((wanted / entry).astype(numpy_type("fp8")).view("u1") for entry in (_MAX_ENTRY, 8))
    return _fp4(format, rows, scales, choices)


def _mxfp4(format: QuantizedFormat, rows: np.ndarray) -> QuantizedFields:
    """Tries the two powers of two around the scale that would just hold the largest value."""
    below = np.frexp(_absmax(rows, format.group) / _MAX_ENTRY)[1] + 127
    ones = np.ones((len(rows), rows.shape[1] // format.block), np.float32)
    return _fp4(format, rows, ones, (below.astype(np.uint8), below.astype(np.uint8) + 1))


FLOAT_QUANTIZERS: dict[str, Callable[[QuantizedFormat, np.ndarray], QuantizedFields]] = {
    "fp8": _fp8,
    "nvfp4": _nvfp4,
    "mxfp4": _mxfp4,
}
