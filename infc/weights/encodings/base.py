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


Encoding = Callable[[EncodedMatrix, int, int], QuantizedFields]
"""Gives the fields of the rows from a first to an end. With `g_idx`, the codes stay in the file's order."""
