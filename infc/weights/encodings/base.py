"""What every encoding's decoder takes and gives."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from infc.formats.packing import QuantizedFields
from infc.formats.weights import QuantizedFormat


@dataclass(frozen=True)
class EncodedMatrix:
    """A matrix of [outputs, inputs], as its files hold it. The arrays are mapped, so read only what is asked."""

    format: QuantizedFormat
    columns: int
    data: np.ndarray
    parts: Mapping[str, np.ndarray]
    settings: Mapping[str, int]


Decoder = Callable[[EncodedMatrix, np.ndarray], QuantizedFields]
"""Gives the fields of the rows with these indices. With `g_idx`, the codes stay in the file's order."""


def unpack_bits(words: np.ndarray, bits: int) -> np.ndarray:
    """Reads the last axis as one little-endian stream of numbers of 2, 3, 4 or 8 bits, which may straddle words."""
    data, run = np.ascontiguousarray(words).view("u1"), bits // math.gcd(bits, 8)
    count = 8 * data.shape[-1] // bits
    if run > 1:
        data = np.pad(data, (*[(0, 0)] * (data.ndim - 1), (0, -data.shape[-1] % run)))
        data = np.bitwise_or.reduce([data[..., byte::run].astype("u4") << 8 * byte for byte in range(run)])
    numbers = np.empty((*data.shape, 8 * run // bits), np.uint8)
    for index in range(numbers.shape[-1]):
        numbers[..., index] = data >> index * bits & (1 << bits) - 1
    return numbers.reshape(*data.shape[:-1], -1)[..., :count]
