"""Packs rows of a checkpoint into a weight format."""

import ctypes
import hashlib
from typing import TypeGuard

import numpy as np

from infc.artifact.libraries import load_library
from infc.formats.dtypes import numpy_type
from infc.formats.float_quantizers import FLOAT_QUANTIZERS
from infc.formats.packing import QuantizedFields, pack, pack_dense
from infc.formats.weights import LANES, DenseFormat, QuantizedFormat, WeightFormat, packed_shape

_INPUT_TYPES = [numpy_type(name) for name in ("f32", "f16", "bf16")]


class NotFinite(Exception):
    """The rows hold a NaN or an infinity, for which there is no scale."""


def needs_search(format: WeightFormat) -> TypeGuard[QuantizedFormat]:
    """Whether quantising to a format searches for its scales, and so needs the C library."""
    return isinstance(format, QuantizedFormat) and format.name not in FLOAT_QUANTIZERS


def repack(format: QuantizedFormat, fields: QuantizedFields) -> np.ndarray:
    """Pack rows that are quantised already."""
    has_nan = format.is_fp8 and (fields.codes & 127 == 127).any()
    if has_nan or not all(np.isfinite(factors).all() for factors in (fields.scales, fields.offsets)):
        raise NotFinite
    return pack(format, fields).words


class Quantizer:
    """Quantises floats. Formats whose scales need a search use a generated C library, which releases the GIL."""

    def __init__(self, library: bytes | None) -> None:
        self.identity = hashlib.sha256(library).hexdigest() if library else None
        if library:
            self._library = load_library(library)

    def pack(self, format: WeightFormat, rows: np.ndarray) -> np.ndarray:
        """Quantise and pack these rows, padded like the end of a matrix."""
        if isinstance(format, DenseFormat):
            return pack_dense(format, rows).words
        if format.name in FLOAT_QUANTIZERS:
            rows = np.pad(rows.astype(np.float32), ((0, 0), (0, -rows.shape[1] % format.block)))
            if not np.isfinite(rows).all():
                raise NotFinite
            return pack(format, FLOAT_QUANTIZERS[format.name](format, rows)).words
        if rows.dtype not in _INPUT_TYPES:
            rows = rows.astype(np.float32)
        if spare := -len(rows) % LANES:
            rows = np.pad(rows, ((0, spare), (0, 0)))
        rows = np.ascontiguousarray(rows)
        words = np.zeros(packed_shape(format, *rows.shape), np.uint32)
        quantize = self._library[f"quantize_{format.name}"]
        quantize.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_int, ctypes.c_void_p]
        bands, input_type = len(rows) // LANES, _INPUT_TYPES.index(rows.dtype)
        if not quantize(rows.ctypes.data, bands, rows.shape[1], input_type, words.ctypes.data):
            raise NotFinite
        return words
