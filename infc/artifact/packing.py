"""Matrices in the packed layout, and the NumPy reference for packing and unpacking them."""

from dataclasses import dataclass

import numpy as np

from infc.artifact.formats import BYTE_ORDER, LANES, Dense, Format, Plane, Quantized, packed_shape
from infc.artifact.numbers import numpy_type

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Fields:
    """A quantised matrix taken apart. Each array is [rows, items], and empty where the format has none."""

    codes: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray
    group_scales: np.ndarray
    group_offsets: np.ndarray


@dataclass(frozen=True)
class Matrix:
    """A packed matrix. If `words` holds fewer row tiles than the matrix has, they repeat."""

    format: Format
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
        chunks = np.split(distinct, range(_ROWS_AT_ONCE, len(distinct), _ROWS_AT_ONCE))
        products = np.concatenate([inputs @ self.take(chunk).T for chunk in chunks], axis=1)
        return products[:, np.arange(self.rows) % len(distinct)]


def _padded(array: np.ndarray, rows: int, items: int) -> np.ndarray:
    return np.pad(array, ((0, rows - array.shape[0]), (0, items - array.shape[1])))


def pack_dense(format: Dense, values: np.ndarray) -> Matrix:
    shape = packed_shape(format, *values.shape)
    if format.name == "f16" and values.dtype != np.float16:
        values = values.astype(np.float32).clip(-65504, 65504)
    floats = _padded(values.astype(numpy_type(format.name)), shape[0] * LANES, shape[1] * format.span)
    tiles = np.ascontiguousarray(floats.reshape(shape[0], LANES, -1).swapaxes(1, 2))
    return Matrix(format, values.shape[0], values.shape[1], tiles.reshape(-1).view("u4").reshape(shape))


def pack(format: Quantized, fields: Fields) -> Matrix:
    rows, columns = fields.codes.shape
    tiles, records, words, _ = packed_shape(format, rows, columns)

    def by_record(array: np.ndarray, items: int) -> np.ndarray:
        return _padded(array, tiles * LANES, records * items).reshape(tiles * LANES, records, items)

    def quads(array: np.ndarray, items: int) -> np.ndarray:
        return by_record(array, items).reshape(tiles * LANES, records, -1, 4)[..., BYTE_ORDER]

    planes = []
    codes = quads(fields.codes, format.span)
    for plane in format.code_planes:
        bits = (codes >> plane.shift) & (2**plane.bits - 1)
        bits = bits.reshape(tiles * LANES, records, -1, 8 // plane.bits, 4 * plane.bits)
        planes.append(np.bitwise_or.reduce(bits << np.arange(0, 8, plane.bits, dtype="u1")[:, None], axis=3))
    for small, place in (
        (fields.group_scales, format.group_scales),
        (fields.group_offsets, format.group_offsets),
    ):
        if place.words:
            planes.append(quads(small, 4 * place.words))
    halves = np.stack([fields.scales, fields.offsets], -1) if format.has_offset else fields.scales
    halves = by_record(halves.reshape(rows, -1), format.span // format.block * (1 + format.has_offset))
    planes.append(np.pad(halves, ((0, 0), (0, 0), (0, halves.shape[2] % 2))).view("u1"))
    joined = np.concatenate([plane.reshape(tiles * LANES, records, -1) for plane in planes], axis=2)
    by_row = np.ascontiguousarray(joined).view("u4").reshape(tiles, LANES, records, words)
    return Matrix(format, rows, columns, np.ascontiguousarray(by_row.transpose(0, 2, 3, 1)))


def unpack(format: Quantized, words: np.ndarray) -> Fields:
    """The fields of some row tiles, padding included."""
    rows = len(words) * LANES

    def plane_bytes(plane: Plane) -> np.ndarray:
        part = words[:, :, plane.first : plane.first + plane.words].transpose(0, 3, 1, 2)
        return np.ascontiguousarray(part).reshape(rows, -1).view("u1")

    def in_order(quads: np.ndarray) -> np.ndarray:
        return quads.reshape(rows, quads.size // rows // 4, 4)[..., BYTE_ORDER].reshape(rows, -1)

    codes = np.zeros((rows, words.shape[1] * format.span), np.uint8)
    for plane in format.code_planes:
        bits = plane_bytes(plane).reshape(rows, -1, 1, 4 * plane.bits)
        bits = (bits >> np.arange(0, 8, plane.bits, dtype="u1")[:, None]) & (2**plane.bits - 1)
        codes |= bits.reshape(rows, -1) << plane.shift
    per_block = 1 + format.has_offset
    halves = plane_bytes(format.halves).view("f2").reshape(rows, words.shape[1], -1)
    halves = halves[:, :, : format.span // format.block * per_block].reshape(rows, -1, per_block)
    return Fields(
        codes=in_order(codes),
        scales=halves[:, :, 0],
        offsets=halves[:, :, 1:].reshape(rows, -1),
        group_scales=in_order(plane_bytes(format.group_scales)),
        group_offsets=in_order(plane_bytes(format.group_offsets)),
    )


def _dequantize(format: Format, words: np.ndarray) -> np.ndarray:
    rows = len(words) * LANES
    if isinstance(format, Dense):
        floats = words.reshape(-1).view(numpy_type(format.name)).reshape(len(words), -1, LANES)
        return floats.swapaxes(1, 2).reshape(rows, -1).astype(np.float32)
    fields = unpack(format, words)

    def per_group(halves: np.ndarray, small: np.ndarray, zero: int) -> np.ndarray:
        values = halves.astype(np.float32).repeat(format.block // format.group, axis=1)
        return (values * (small.astype(np.float32) - zero) if format.two_level else values)[:, :, None]

    codes = fields.codes.reshape(rows, -1, format.group).astype(np.float32) - format.zero
    values = codes * per_group(fields.scales, fields.group_scales, format.scale_zero)
    if format.has_offset:
        values -= per_group(fields.offsets, fields.group_offsets, 0)
    return values.reshape(rows, -1)
