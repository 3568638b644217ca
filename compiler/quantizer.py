"""Packs rows of a checkpoint into a weight format."""

import ctypes
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from infc.artifact.formats import LANES, Dense, Format, Quantized, packed_shape
from infc.artifact.numbers import numpy_type
from infc.artifact.packing import pack_dense
from infc.compiler.c_compiler import CCompiler, InstructionSet, instruction_sets
from infc.runtime.devices.processor import processor_features
from infc.templates.c_library import render_quantizer

_SOURCES = [numpy_type(name) for name in ("f32", "f16", "bf16")]


class NotFinite(Exception):
    """The rows hold a NaN or an infinity, for which there is no scale."""


class Quantizer:
    """The search is C, generated from the formats' descriptions. Calls release the GIL."""

    def __init__(
        self, formats: Iterable[Format], compiler: CCompiler, instructions: InstructionSet | None = None
    ) -> None:
        quantized = [format for format in formats if isinstance(format, Quantized)]
        if not quantized:
            return
        usable = (option for option in instruction_sets() if processor_features().issuperset(option.features))
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(folder, "quantize.c"), Path(folder, "quantize.so")
            source.write_text(render_quantizer(quantized))
            compiler.build(source, library, instructions or next(usable))
            self._library = ctypes.CDLL(str(library))

    def pack(self, format: Format, rows: np.ndarray) -> np.ndarray:
        """The words of these rows, padded like the end of a matrix."""
        if isinstance(format, Dense):
            return pack_dense(format, rows).words
        if rows.dtype not in _SOURCES:
            rows = rows.astype(np.float32)
        if spare := -len(rows) % LANES:
            rows = np.pad(rows, ((0, spare), (0, 0)))
        rows = np.ascontiguousarray(rows)
        words = np.zeros(packed_shape(format, *rows.shape), np.uint32)
        quantize = self._library[f"quantize_{format.name}"]
        quantize.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_int, ctypes.c_void_p]
        if not quantize(
            rows.ctypes.data, len(rows) // LANES, rows.shape[1], _SOURCES.index(rows.dtype), words.ctypes.data
        ):
            raise NotFinite
        return words
