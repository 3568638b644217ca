"""Matrices in the packed layout, and the NumPy reference for packing and unpacking them."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from infc.formats.dtypes import numpy_type
from infc.formats.weights import (
    LANES,
    DenseFormat,
    GroupPlane,
    Plane,
    QuantizedFormat,
    WeightFormat,
    packed_shape,
)

_CHUNK_ROWS = 2048
_SPREAD = np.array([0, 4, 8, 12, 2, 6, 10, 14], np.uint16)
"""Which two bits of a spread scale each of the first eight bytes holds."""
_NONE = partial(np.empty, (0, 0), np.uint8)


@dataclass(frozen=True)
class QuantizedFields:
    """An unpacked quantised matrix. Each array is [rows, items], and is ignored if the format has no such field.

    Codes, zeros and the groups' fields are bytes as they are stored. A last block may be short.
    """

    codes: np.ndarray
    scales: np.ndarray = field(default_factory=_NONE)
    offsets: np.ndarray = field(default_factory=_NONE)
    group_scales: np.ndarray = field(default_factory=_NONE)
    group_offsets: np.ndarray = field(default_factory=_NONE)
    zeros: np.ndarray = field(default_factory=_NONE)


@dataclass(frozen=True)
class PackedMatrix:
    """A packed matrix. If `words` holds fewer row tiles than the matrix has, they repeat."""

    format: WeightFormat
    rows: int
    columns: int
    words: np.ndarray

    def whole(self) -> np.ndarray:
        """The words of every row tile, as a device reads them."""
        shape = packed_shape(self.format, self.rows, self.columns)
        return self.words if self.words.shape == shape else np.resize(self.words, shape)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Dequantise the chosen rows."""
        tiles, inverse = np.unique(rows // LANES % len(self.words), return_inverse=True)
        return _dequantize(self.format, self.words[tiles])[inverse * LANES + rows % LANES, : self.columns]

    def dense(self) -> np.ndarray:
        return self.take(np.arange(self.rows))

    def multiply(self, inputs: np.ndarray) -> np.ndarray:
        """`inputs @ matrix.T`, without holding the whole matrix as floats."""
        distinct = np.arange(min(self.rows, len(self.words) * LANES))
        chunks = np.split(distinct, range(_CHUNK_ROWS, len(distinct), _CHUNK_ROWS))
        products = np.concatenate([inputs @ self.take(chunk).T for chunk in chunks], axis=1)
        return products[:, np.arange(self.rows) % len(distinct)]


def _padded(array: np.ndarray, rows: int, items: int) -> np.ndarray:
    if array.shape == (rows, items):
        return array
    return np.pad(array, ((0, rows - array.shape[0]), (0, items - array.shape[1])))


def pack_dense(format: DenseFormat, values: np.ndarray) -> PackedMatrix:
    shape = packed_shape(format, *values.shape)
    if format.name == "f16" and values.dtype != np.float16:
        values = values.astype(np.float32).clip(-65504, 65504)
    floats = _padded(values.astype(numpy_type(format.name)), shape[0] * LANES, shape[1] * format.span)
    tiles = np.ascontiguousarray(floats.reshape(shape[0], LANES, -1).swapaxes(1, 2))
    return PackedMatrix(format, values.shape[0], values.shape[1], tiles.reshape(-1).view("u4").reshape(shape))


def _swap_middle(quads: np.ndarray) -> np.ndarray:
    """Converts words of four neighbouring bytes to BYTE_ORDER, or back."""
    moved = (quads ^ quads >> 8) & 0xFF00
    return quads ^ moved * 0x101


def pack(format: QuantizedFormat, fields: QuantizedFields) -> PackedMatrix:
    rows, columns = fields.codes.shape
    tiles, records, _, _ = shape = packed_shape(format, rows, columns)
    packed = np.zeros(shape, np.uint32)

    def lanes(array: np.ndarray, dtype: str, items: int) -> np.ndarray:
        """The words of `items` for each record, with the rows in their lanes."""
        array = _padded(array.astype(dtype, copy=False), tiles * LANES, records * items)
        array = np.ascontiguousarray(array).reshape(tiles, LANES, records, items)
        if short := -items * array.itemsize % 4:
            array = np.pad(array, (*[(0, 0)] * 3, (0, short // array.itemsize)))
        return np.ascontiguousarray(array.view("u4").transpose(0, 2, 3, 1))

    def put(plane: Plane, values: np.ndarray) -> None:
        packed[:, :, plane.first : plane.first + plane.words] |= values.reshape(tiles, records, -1, LANES)

    codes = _swap_middle(lanes(fields.codes, "u1", format.span))
    for plane in format.code_planes:
        parts = codes.reshape(tiles, records, -1, 8 // plane.bits, plane.bits, LANES)
        mask = (2**plane.bits - 1) * 0x01010101
        for index in range(8 // plane.bits):
            put(plane, (parts[:, :, :, index] >> plane.shift & mask) << index * plane.bits)
    for values, place in (
        (fields.group_scales, format.group_scales),
        (fields.group_offsets, format.group_offsets),
    ):
        if place.words:
            put(place, _swap_middle(lanes(values, "u1", 4 * place.words)) << place.shift)
    blocks = format.span // format.block
    if format.scale_type == "spread f16":
        pairs = fields.scales.astype("f2").view("u2")[:, :, None] >> _SPREAD << 6 & 0xC0
        put(Plane(format.group_scales.first, 2), lanes(pairs.reshape(rows, -1), "u1", 8))
    elif format.scale_type == "f32":
        scales = lanes(fields.scales, "f4", blocks)
        if format.zero_points == "in scale" and (scales & 255).any():
            raise ValueError(f"{format.name} has no room for these scales")
        put(format.factors, scales)
    elif format.scale_type == "f16":
        halves = np.stack([fields.scales, fields.offsets], -1) if format.has_offset else fields.scales
        put(format.factors, lanes(halves.reshape(rows, -1), "f2", blocks * (1 + format.has_offset)))
    if format.zeros.words:
        put(format.zeros, lanes(fields.zeros, "u4", blocks))
    return PackedMatrix(format, rows, columns, packed)


def unpack(format: QuantizedFormat, words: np.ndarray) -> QuantizedFields:
    """The fields of some row tiles, padding included."""
    rows, records = len(words) * LANES, words.shape[1]

    def by_row(plane: Plane) -> np.ndarray:
        part = words[:, :, plane.first : plane.first + plane.words].transpose(0, 3, 1, 2)
        return np.ascontiguousarray(part).reshape(rows, records * plane.words)

    def group_bytes(plane: GroupPlane) -> np.ndarray:
        return _swap_middle(by_row(plane)).view("u1") >> plane.shift & plane.mask

    codes = np.zeros((rows, records * format.span), np.uint8)
    for plane in format.code_planes:
        bits = _swap_middle(by_row(plane)).view("u1").reshape(rows, -1, 1, 4 * plane.bits)
        bits = (bits >> np.arange(0, 8, plane.bits, dtype="u1")[:, None]) & (2**plane.bits - 1)
        codes |= bits.reshape(rows, -1) << plane.shift
    scales = offsets = by_row(format.factors)
    if format.scale_type == "spread f16":
        pairs = by_row(Plane(format.group_scales.first, 2)).view("u1").reshape(rows, records, 8) >> 6
        scales = (pairs << _SPREAD).sum(-1, dtype="u2").view("f2")
    elif format.scale_type == "f32":
        scales = (scales >> 8 << 8 if format.zero_points == "in scale" else scales).view("f4")
    elif format.scale_type == "f16":
        each = 1 + format.has_offset
        halves = scales.view("f2").reshape(rows, records, -1)[:, :, : format.span // format.block * each]
        scales, offsets = (halves[:, :, index::each].reshape(rows, -1) for index in (0, each - 1))
    zeros = by_row(format.zeros).astype(np.uint8)
    return QuantizedFields(
        codes, scales, offsets, group_bytes(format.group_scales), group_bytes(format.group_offsets), zeros
    )


def dequantize(format: QuantizedFormat, fields: QuantizedFields) -> np.ndarray:
    """The matrix in fp32."""
    rows, columns = fields.codes.shape
    groups = -(-columns // format.group)

    def per_group(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32).repeat(format.block // format.group, axis=1)[:, :groups]

    codes = _padded(fields.codes, rows, groups * format.group).reshape(rows, groups, format.group)
    if format.is_fp8:
        values = _fp8_values()[codes]
    else:
        values = (
            np.array(format.codebook, "f4")[codes] if format.codebook else codes - np.float32(format.zero)
        )
    if format.zeros.words:
        values -= fields.zeros[:, :groups, None]
    scales = np.ones((1, 1), np.float32) if format.scale_type == "none" else per_group(fields.scales)
    if format.two_level:
        scales = scales * group_scale_values(format)[fields.group_scales[:, :groups]]
    values *= scales[:, :, None]
    if format.has_offset:
        values -= (per_group(fields.offsets) * (fields.group_offsets if format.two_level else 1))[:, :, None]
    return values.reshape(rows, -1)[:, :columns]


def _fp8_values() -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(numpy_type("fp8")).astype(np.float32)


def group_scale_values(format: QuantizedFormat) -> np.ndarray:
    """The value of a group scale for each of the 256 bytes."""
    if format.group_scale_type == "e4m3":
        return _fp8_values()
    if format.group_scale_type == "e8m0":
        return np.ldexp(np.float32(1), np.arange(256) - 128)
    return np.arange(256, dtype=np.float32) - format.scale_zero


def _dequantize(format: WeightFormat, words: np.ndarray) -> np.ndarray:
    if isinstance(format, QuantizedFormat):
        return dequantize(format, unpack(format, words))
    floats = words.reshape(-1).view(numpy_type(format.name)).reshape(len(words), -1, LANES)
    return floats.swapaxes(1, 2).reshape(len(words) * LANES, -1).astype(np.float32)
